# Moving a peer's traffic between routes, as path/pairs.pxd chooses them.
#
# A route that is left hands its segments and chunks to the lead route, which sends them again. A
# chunk in a pipe waits for that pipe's fence, whose frames go by the lead route. So nothing that
# was sent by a failed port can land after its copy.

from cext.core.state cimport *

# Sends by the pairs that are chosen, and by no others.
cdef extern void failover_apply(State* state, Peer* peer) noexcept nogil
# Hands over what a route that has been left no longer needs to keep.
cdef extern void failover_hand_over(State* state, Route* route) noexcept nogil
# Greets the pairs that are in question, now that Pairs.round_ns has come.
cdef extern void failover_start_round(State* state, Peer* peer) noexcept nogil
cdef extern void failover_on_welcome(
    State* state, Peer* peer, uint32_t pair, uint8_t round,
) noexcept nogil
# A hello in an established session shows that the peer doubts a route, so this tests ours too.
cdef extern void failover_on_hello(State* state, Peer* peer) noexcept nogil
