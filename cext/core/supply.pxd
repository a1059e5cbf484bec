# How many pipes each peer gets.
#
# A peer's pool grows with its traffic. Once the engine's total is reached, a peer takes pipes from
# those that have more, so the pools of busy peers even out, and any peer can always get one.

from cext.core.state cimport Core, Peer

# Opens what the peer's traffic calls for.
cdef extern void supply_open(Core* core, Peer* peer) noexcept nogil
# The same for a peer with chunks waiting, and says whether a pipe can take one now. If not, the
# peer is put in line again when that may have changed.
cdef extern bint supply_serve(Core* core, Peer* peer) noexcept nogil
# For when peer.pipes.retry_ns has come.
cdef extern void supply_retry(Core* core, Peer* peer) noexcept nogil
# Whether the peer may have another pipe in that direction, at another peer's cost if need be.
cdef extern bint supply_make_room(Core* core, Peer* peer, bint outgoing) noexcept nogil
# A pipe was refused or could not be made, so wait before the next. Dooms a peer that can get none.
cdef extern void supply_setback(Core* core, Peer* peer) noexcept nogil
