# Ranks whose tuners apply different policies would hang, so each handle carries the digest of the
# listener's policy, or 0 for none, and connect compares it.

from cext.base.fault cimport Fault
from cext.settings.settings cimport Settings

# Asks the tuner that NCCL is going to load. Call it while no connection is being made.
cdef extern int policy_check_start(const Settings* settings, Fault* fault) noexcept nogil
# `handle` is NCCL's, and starts with the core's.
cdef extern void policy_check_stamp(void* handle) noexcept nogil
cdef extern int policy_check_compare(const void* handle, Fault* fault) noexcept nogil
