# The receiver's record of which chunks have arrived, and when the latest packets did.

from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t

from cext.core.packet cimport ECHO_BLOCK, ECHO_NUMBER, ECHOES_MAX, SEQUENCE_SPAN, Echo, ahead
from cext.core.state cimport ARRIVED_WORDS, Peer


cdef inline uint64_t* ledger_word(Peer* peer, uint32_t sequence) noexcept nogil:
    return &peer.arrived[(sequence >> 6) % ARRIVED_WORDS]


cdef inline bint ledger_in_range(const Peer* peer, uint32_t sequence) noexcept nogil:
    return ahead(sequence, peer.expected) < SEQUENCE_SPAN


cdef inline bint ledger_has(Peer* peer, uint32_t sequence) noexcept nogil:
    return (
        ahead(sequence, peer.expected) < 0
        or (ledger_word(peer, sequence)[0] >> (sequence & 63)) & 1)


cdef inline void ledger_add(Peer* peer, uint32_t sequence) noexcept nogil:
    ledger_word(peer, sequence)[0] |= <uint64_t>1 << (sequence & 63)
    if ahead(sequence, peer.horizon) >= 0:
        peer.horizon = sequence + 1
    while ledger_has(peer, peer.expected):
        if peer.expected & 63 == 63:
            ledger_word(peer, peer.expected)[0] = 0
        peer.expected += 1


cdef inline uint32_t ledger_sack_words(const Peer* peer) noexcept nogil:
    if peer.horizon == peer.expected:
        return 0
    return <uint32_t>(peer.horizon - (peer.expected & ~63u) + 63) >> 6


cdef inline void ledger_echo(
    Peer* peer, uint32_t name, uint8_t path, uint8_t flags, int64_t arrived_ns,
) noexcept nogil:
    # A run of chunks on one path is one sample of that path, so its last stands for it.
    cdef uint32_t count = peer.echo_count
    if (count != 0 and peer.echoes[count - 1].path == path
            and not (flags | peer.echoes[count - 1].flags) & (ECHO_NUMBER | ECHO_BLOCK)):
        count -= 1
        flags |= peer.echoes[count].flags
    elif count == ECHOES_MAX:
        count -= 1
    cdef Echo* echo = &peer.echoes[count]
    echo.id = name
    echo.clock_ns = <uint32_t>arrived_ns
    echo.path = path
    echo.flags = flags
    peer.echo_count = count + 1
