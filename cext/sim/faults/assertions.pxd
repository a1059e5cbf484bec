# Turns on the assertions of cext/base/check.pxd, by defining its two functions in place of
# check_off.pyx. A failed assertion becomes a violation of the network whose core was running.

from cext.sim.violation cimport Violations

# Records the first assertion that has failed since the last call, if any has.
cdef extern void assertions_collect(Violations* violations) noexcept nogil
