# Making peers, and the exchange of hello and welcome that establishes their sessions.

from cext.core.state cimport *

# The peer that a handle names. A new one is sent a hello. NULL if memory is short.
cdef extern Peer* peer_for_handle(State* state, const Handle* handle) noexcept nogil
# Asks the peer to accept a sending flow.
cdef extern void peer_connect_flow(State* state, Peer* peer, Flow* flow) noexcept nogil
# Takes a hello or a welcome that came to this port.
cdef extern Rare handshake_on_hello(
    State* state, uint32_t port, const Header* header, const Hello* hello) noexcept nogil
# Drops a session that the peer has forgotten. Flows not yet accepted go on in a new one, a few
# times at most.
cdef extern void peer_replace(State* state, Peer* peer, const Fault* fault) noexcept nogil
