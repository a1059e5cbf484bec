from libc.stdint cimport INT64_MAX
from libc.string cimport memset

from cext.base.clock cimport clock_ns, timespec_ns
from cext.wire.verbs.verbs cimport (
    IBV_VALUES_MASK_RAW_CLOCK, ibv_device_attr_ex, ibv_query_rt_values_ex, ibv_values_ex,
    verbs_get_ctx)

cdef enum:
    READING_INTERVAL_NS = 10000000  # a rate that is 20 parts in a million out is then worth 200 ns
    READS_MAX = 3                   # for one reading, since a thread can lose its CPU during a read
    SLOW_READ_FACTOR = 2            # a read that takes this many times the quickest is tried again
    # Clocks that differ by more than 1/500 have been stepped or reset. A crystal is within 1/10000,
    # and Linux slews its clock by up to 1/2000.
    DRIFT_SHARE = 500

cdef struct Reading:
    uint64_t ticks
    int64_t began_ns
    int64_t took_ns


cdef bint read_counter(NicClock* clock, const Port* port, Reading* reading) noexcept nogil:
    cdef ibv_values_ex values
    values.comp_mask = IBV_VALUES_MASK_RAW_CLOCK
    reading.began_ns = clock_ns()
    if ibv_query_rt_values_ex(port.context, &values) != 0:
        return False
    reading.took_ns = clock_ns() - reading.began_ns
    reading.ticks = timespec_ns(&values.raw_clock)      # the field holds ticks, whatever its type
    clock.quickest_read_ns = min(clock.quickest_read_ns, reading.took_ns)
    return values.comp_mask & IBV_VALUES_MASK_RAW_CLOCK != 0


cdef inline void start_afresh(NicClock* clock, const Reading* reading) noexcept nogil:
    clock.steady = False
    clock.anchor_ticks = reading.ticks
    clock.anchor_ns = reading.began_ns + reading.took_ns // 2
    clock.ns_per_tick = clock.nominal_ns_per_tick


cdef void correct(NicClock* clock, const Reading* reading) noexcept nogil:
    # The quickest read is taken to see the counter halfway through. A slower one was held up before
    # or after that moment, so it gives only a range, and the estimate moves no further than it must
    # to lie within that range. So neither a busy PCIe link nor a lost CPU disturbs it.
    cdef double ticks = (reading.ticks - clock.anchor_ticks) & clock.mask
    cdef double least_ns = reading.began_ns + clock.quickest_read_ns // 2 - clock.anchor_ns
    cdef double most_ns = least_ns + (reading.took_ns - clock.quickest_read_ns)
    cdef double elapsed_ns = min(max(ticks * clock.ns_per_tick, least_ns), most_ns)
    if abs(ticks * clock.nominal_ns_per_tick - elapsed_ns) >= elapsed_ns / <double>DRIFT_SHARE:
        start_afresh(clock, reading)
        return
    # A longer interval measures the rate better, so it counts for more.
    cdef double weight = elapsed_ns / (elapsed_ns + <double>READING_INTERVAL_NS)
    clock.ns_per_tick += weight * (elapsed_ns / ticks - clock.ns_per_tick)
    clock.anchor_ticks = reading.ticks
    clock.anchor_ns += <int64_t>elapsed_ns
    clock.steady = True


cdef public void nic_clock_follow(NicClock* clock) noexcept nogil:
    cdef Reading reading
    clock.next_reading_ns = clock_ns() + READING_INTERVAL_NS
    for _ in range(READS_MAX):
        if not read_counter(clock, clock.port, &reading):
            clock.steady = False
            return
        if reading.took_ns <= SLOW_READ_FACTOR * clock.quickest_read_ns:
            break
    correct(clock, &reading)


cdef public void nic_clock_start(NicClock* clock, const Port* port) noexcept nogil:
    cdef ibv_device_attr_ex device
    cdef Reading reading
    clock.quickest_read_ns = INT64_MAX
    for _ in range(READS_MAX):
        if not read_counter(clock, port, &reading):
            return
    # The header's ibv_query_device_ex needs a symbol of the library, so this calls the provider as
    # it would. A provider's table that has the call above also has this older one.
    memset(&device, 0, sizeof(device))
    if (verbs_get_ctx(port.context).query_device_ex(
                port.context, NULL, &device, sizeof(device)) != 0
            or device.completion_timestamp_mask == 0 or device.hca_core_clock == 0):
        return
    clock.port = port
    clock.mask = device.completion_timestamp_mask
    clock.nominal_ns_per_tick = 1e6 / device.hca_core_clock     # which is in kHz
    clock.next_reading_ns = reading.began_ns + READING_INTERVAL_NS
    start_afresh(clock, &reading)
