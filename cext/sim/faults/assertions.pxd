# Turns on the assertions of cext/base/check.pxd, by defining its two functions in place of
# check_off.pyx. A failed assertion becomes a violation of the network whose core was running.

from cext.sim.faults.verdict cimport Verdict

# Records the first assertion that has failed since the last call, if any has.
cdef extern void assertions_collect(Verdict* verdict) noexcept nogil
