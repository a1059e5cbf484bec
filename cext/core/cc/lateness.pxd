# How late this host reads what its NIC has received. A late host is not congestion: windows and
# budgets grow to cover it, and timeouts wait for it.

from libc.stdint cimport int64_t

from cext.core.context cimport Core

cdef struct Lateness:
    int64_t sum_ns          # a moving sum of 2**lateness_shift samples


cdef inline int64_t lateness_mean(const Lateness* lateness, const Core* core) noexcept nogil:
    return lateness.sum_ns >> core.tuning.delay.lateness_shift


cdef inline void lateness_sample(
    Lateness* lateness, const Core* core, int64_t late_ns,
) noexcept nogil:
    late_ns = min(max(late_ns, <int64_t>0), core.tuning.delay.lateness_max_ns)
    if lateness.sum_ns == 0:
        lateness.sum_ns = late_ns << core.tuning.delay.lateness_shift
    lateness.sum_ns += late_ns - lateness_mean(lateness, core)
