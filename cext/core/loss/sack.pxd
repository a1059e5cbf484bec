# The receiver's record of which chunks have arrived, and of what a route's next ACK reports.
#
# An ACK carries a cumulative and a selective acknowledgement (SACK), and echoes: the arrival times
# of the latest packets, from which the sender learns each path's delay.

from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy

from cext.base.check cimport check
from cext.core.packet cimport (
    ECHO_PROBE, ECHO_SEGMENT, ECHOES_MAX, SEQUENCE_SPAN, Control, Echo, ahead, microseconds)

cdef enum:
    SACK_WORDS = SEQUENCE_SPAN >> 5     # a bit for each sequence number in twice the span

cdef struct Sack:
    uint32_t expected       # lowest missing sequence number
    uint32_t end            # one past the highest that has arrived
    uint64_t arrived[SACK_WORDS]

cdef struct NextAck:
    uint32_t newest         # the highest sequence number that has arrived by this route
    bint more_expected      # that chunk promised another
    uint32_t unacked_chunks  # arrivals since the last ACK
    uint32_t quota          # how many the next ACK may wait for
    bint awaited            # a frame other than a CTS has come since the last ACK
    int64_t doubt_ns        # the most by which an echo's time may be late
    uint32_t echo_count
    Echo echoes[ECHOES_MAX]


cdef inline void sack_init(Sack* sack, uint32_t origin) noexcept nogil:
    sack.expected = sack.end = origin


cdef inline void next_ack_init(NextAck* ack, const Sack* sack) noexcept nogil:
    ack.newest = sack.end - 1


cdef inline uint64_t* sack_word(Sack* sack, uint32_t sequence) noexcept nogil:
    return &sack.arrived[(sequence >> 6) % SACK_WORDS]


cdef inline bint sack_is_in_range(const Sack* sack, uint32_t sequence) noexcept nogil:
    return ahead(sequence, sack.expected) < SEQUENCE_SPAN


cdef inline bint sack_has(Sack* sack, uint32_t sequence) noexcept nogil:
    return (
        ahead(sequence, sack.expected) < 0 or (sack_word(sack, sequence)[0] >> (sequence & 63)) & 1)


cdef inline bint sack_on_chunk(
    Sack* sack, NextAck* ack, uint32_t sequence, bint more,
) noexcept nogil:
    # Records an arrival, and returns False if it is a duplicate. `more` is its FLAG_MORE, which is
    # void if the chunk that it promises has overtaken it.
    ack.unacked_chunks += 1
    if sack_has(sack, sequence):
        return False
    if ack.newest - sequence >= SEQUENCE_SPAN:
        ack.more_expected = more
        ack.newest = sequence
        if ahead(sequence, sack.end) >= 0:
            sack.end = sequence + 1
    sack_word(sack, sequence)[0] |= <uint64_t>1 << (sequence & 63)
    while (sack_word(sack, sack.expected)[0] >> (sack.expected & 63)) & 1:
        if sack.expected & 63 == 63:
            sack_word(sack, sack.expected)[0] = 0
        sack.expected += 1
    check(sack.end - sack.expected <= SEQUENCE_SPAN, "every arrival lies within the bitmap")
    return True


cdef inline void next_ack_set_quota(NextAck* ack, uint32_t chunks) noexcept nogil:
    ack.quota = chunks


cdef inline void next_ack_on_awaited_frame(NextAck* ack) noexcept nogil:
    ack.awaited = True


cdef inline void next_ack_add_echo(
    NextAck* ack, uint32_t name, uint8_t path, uint8_t flags, int64_t arrived_ns, int64_t doubt_ns,
) noexcept nogil:
    # A run of chunks on one path is one sample of that path, so only its last chunk is echoed.
    cdef uint32_t count = ack.echo_count
    if (count != 0 and ack.echoes[count - 1].path == path
            and not (flags | ack.echoes[count - 1].flags) & (ECHO_PROBE | ECHO_SEGMENT)):
        count -= 1
        flags |= ack.echoes[count].flags
    elif count == ECHOES_MAX:
        count -= 1
    cdef Echo* echo = &ack.echoes[count]
    echo.id = name
    echo.clock_ns = <uint32_t>arrived_ns
    echo.path = path
    echo.flags = flags
    ack.echo_count = count + 1
    ack.doubt_ns = max(ack.doubt_ns, doubt_ns)


cdef inline uint32_t sack_word_count(const Sack* sack) noexcept nogil:
    if sack.end == sack.expected:
        return 0
    return <uint32_t>(sack.end - (sack.expected & ~63u) + 63) >> 6


cdef inline uint32_t sack_bytes(const Sack* sack, const NextAck* ack) noexcept nogil:
    return ack.echo_count * sizeof(Echo) + sack_word_count(sack) * sizeof(uint64_t)


cdef inline char* sack_write(
    Sack* sack, NextAck* ack, Control* control, bint selective,
) noexcept nogil:
    # Writes the ACK into and after `control`, and returns its end.
    check(selective or ack.echo_count == 0, "an echo without the SACK would look like loss")
    cdef char* end = <char*>(control + 1)
    cdef uint32_t word
    control.acknowledged = sack.expected
    control.doubt_us = microseconds(ack.doubt_ns)
    control.echoes = ack.echo_count
    control.sack_words = sack_word_count(sack) if selective else 0
    memcpy(end, ack.echoes, ack.echo_count * sizeof(Echo))
    end += ack.echo_count * sizeof(Echo)
    for word in range(control.sack_words):
        memcpy(end, sack_word(sack, sack.expected + 64 * word), sizeof(uint64_t))
        end += sizeof(uint64_t)
    ack.echo_count = ack.unacked_chunks = ack.doubt_ns = 0
    ack.awaited = False
    return end
