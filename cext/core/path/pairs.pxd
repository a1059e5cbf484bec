# Which pairs of ports connect this engine to one peer, and which of them to send by.
#
# A pair is tried by a hello, and works if the welcome comes back. Enough pairs are chosen to use
# every striped port at both ends that can be used. A spare is chosen only if no such pair works.
#
# Silence alone never condemns a pair, because the peer may only be paused. While a route is
# suspect, the other pairs are greeted in rounds. It has failed once they have answered in two
# rounds, a grace period apart, and it has not. Pairs that would improve the choice are greeted for
# as long as there is traffic. One that has failed must answer three rounds in a row, in time.
#
# Every set of pairs is a word with a bit for each; see pair_of in packet.pxd.

from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t

from cext.core.conn.session cimport Session
from cext.core.packet cimport PORTS_MAX, pair_of

cdef struct Pairs:
    const Session* session
    bint several            # there is more than one pair, and so anything to choose
    bint striping           # more than one is chosen
    int64_t round_ns        # when the next round of greetings is due; 0 if none is needed
    uint32_t rounds         # since the last change
    uint8_t round           # counts all of them
    uint64_t all
    uint64_t striped        # between two striped ports
    uint64_t same_rail
    uint64_t alive          # believed to work
    uint64_t fallen         # found to have failed, and not yet trusted again
    uint64_t chosen
    uint64_t heard[3]       # those that have answered in this round, and in the two before
    uint64_t suspects       # as of the last round
    uint64_t accused        # suspects that will have failed if another pair now answers

# Takes the peer's ports, again if more of them become known. At first it assumes that the best pair
# works, and chooses it.
cdef extern void pairs_set_ports(Pairs* pairs, const Session* session) noexcept nogil
# Starts a round, given the routes that are suspect now. Returns the pairs to greet.
cdef extern uint64_t pairs_start_round(Pairs* pairs, uint64_t suspects) noexcept nogil
# Takes the welcome for a hello of that round, and chooses afresh. Returns the suspects that have
# now failed.
cdef extern uint64_t pairs_on_welcome(
    Pairs* pairs, uint32_t pair, uint8_t round, uint64_t suspects) noexcept nogil


cdef inline uint64_t pair_bit(uint32_t pair) noexcept nogil:
    return <uint64_t>1 << pair


cdef inline void pairs_on_doubt(Pairs* pairs, int64_t suspect_ns) noexcept nogil:
    # A route will be suspect from this time. Rounds that are under way for others will see to it.
    if pairs.suspects == 0:
        pairs.round_ns = min(pairs.round_ns or suspect_ns, suspect_ns)


cdef inline bint pairs_strand(const Pairs* pairs, uint32_t port) noexcept nogil:
    # Whether the peer answers, but has never done so to this local port.
    cdef uint64_t own = (pair_bit(PORTS_MAX) - 1) << pair_of(port, 0)
    return pairs.suspects == 0 and (pairs.alive | pairs.fallen) & own == 0


cdef inline bint pairs_await_witness(const Pairs* pairs) noexcept nogil:
    # Whether the next welcome will start the suspects' grace period.
    return pairs.suspects != 0 and pairs.accused == 0 and pairs.heard[0] == 0
