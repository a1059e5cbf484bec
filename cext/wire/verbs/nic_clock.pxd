# Converts the timestamps in a NIC's completions to the engine's clock.
#
# A timestamp is a count of the NIC's own ticks. The two clocks drift apart by up to a few hundred
# parts in a million, so the data path reads both every few milliseconds, and corrects the offset
# and the rate. A reading crosses PCIe and takes a few microseconds, which is less than it would
# cost to wake the control thread for it. An engine that sleeps takes no readings.

from libc.stdint cimport int64_t, uint64_t

from cext.wire.verbs.verbs_port cimport Port

cdef struct NicClock:
    const Port* port            # NULL if the NIC's timestamps are not used
    uint64_t mask               # the bits that its counter has
    double nominal_ns_per_tick
    int64_t quickest_read_ns

    # The counter stood at anchor_ticks when the engine's clock stood at anchor_ns.
    uint64_t anchor_ticks
    int64_t anchor_ns
    double ns_per_tick
    bint steady                 # the clocks kept pace between the last two readings
    int64_t next_reading_ns

# Starts a zeroed clock, and sets `port` only if the NIC has timestamps and its clock can be read.
cdef extern void nic_clock_start(NicClock* clock, const Port* port) noexcept nogil
# Takes a reading. It is due at next_reading_ns.
cdef extern void nic_clock_follow(NicClock* clock) noexcept nogil


cdef inline bint nic_clock_convert(
    const NicClock* clock, uint64_t ticks, int64_t earliest_ns, int64_t latest_ns, int64_t* time_ns,
) noexcept nogil:
    # Sets `time_ns` and returns True, if the timestamp can be believed and lies between the bounds.
    cdef uint64_t ahead = (ticks - clock.anchor_ticks) & clock.mask
    cdef uint64_t behind = (clock.anchor_ticks - ticks) & clock.mask
    cdef double after_ns = clock.ns_per_tick * (
        <double>ahead if ahead < behind else -<double>behind)
    if not (clock.steady
            and earliest_ns - clock.anchor_ns <= after_ns <= latest_ns - clock.anchor_ns):
        return False
    time_ns[0] = clock.anchor_ns + <int64_t>after_ns
    return True
