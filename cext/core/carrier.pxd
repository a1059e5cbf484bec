# Choosing what carries a peer's chunks and frames: its routes, or its mailbox.

from cext.core.state cimport *

# Applies Peer.by_mailbox. Call it when that or the peer's sending routes have changed.
cdef extern void carrier_choose(State* state, Peer* peer) noexcept nogil
cdef extern void carrier_set_mailbox(State* state, Peer* peer, bint by_mailbox) noexcept nogil
