# The core's tuning constants as Python sees them. Both simulators' extension modules include this.

from cext.core.tuning cimport Tuning, tuning_defaults


def default_tuning():
    cdef Tuning tuning
    tuning_defaults(&tuning)
    return tuning


cdef dict tuning_with(dict changes):
    # Returns the defaults with these changes, which have the same shape. Values are not checked.
    cdef dict tuning = default_tuning()
    for group, values in changes.items():
        for name, value in values.items():
            if name not in tuning.get(group, ()):
                raise ValueError(f"cext/core/tuning.pxd has no {group}.{name}")
            tuning[group][name] = value
    return tuning
