# Ranks whose tuners apply different policies would hang, so each handle carries the digest of the
# listener's policy, or 0 for none, and connect compares it.

from cext.base.fault cimport Fault
from cext.settings.settings cimport Settings

# Gets this process's digest from the tuner that NCCL is going to load. Call it while no connection
# is being made.
cdef extern int policy_check_init(const Settings* settings, Fault* fault) noexcept nogil
# Writes the digest's 8 bytes.
cdef extern void policy_check_stamp(void* stamp) noexcept nogil
# Fails with E_SETTING if the digest in a listener's handle differs from this process's.
cdef extern int policy_check_compare(
    const void* stamp, const char* peer, Fault* fault,
) noexcept nogil
