# Sessions: how two engines meet, and how one gives the other up.
#
# Each end picks a random id that the other puts in every packet. A session is never resumed: once
# either end has dropped it, a reset tells the other, and a later connection starts a new one.

from libc.stdint cimport uint8_t, uint64_t

from cext.base.fault cimport Fault
from cext.core.api cimport Packet
from cext.core.packet cimport Address, Greeting, Handle, Header
from cext.core.state cimport Core, Peer

# The peer that a handle names, greeted if it is new. NULL when memory is short.
cdef extern Peer* session_open(Core* core, const Handle* handle) noexcept nogil
cdef extern void session_greeted(
    Core* core, const Header* header, const Greeting* greeting) noexcept nogil
cdef extern void session_write_greeting(Core* core, Peer* peer, Packet* packet) noexcept nogil
cdef extern void session_reset(
    Core* core, const Address* address, uint64_t session, uint8_t flags) noexcept nogil
# Ends all the peer's flows with the fault, and frees it.
cdef extern void session_drop(Core* core, Peer* peer, const Fault* fault) noexcept nogil
# The same for a session that the peer has forgotten, but flows not yet accepted go on in a new one.
cdef extern void session_replace(Core* core, Peer* peer, const Fault* fault) noexcept nogil
# Drops a peer as failed, and tells it so. `why` continues a sentence that starts with its name.
cdef extern void session_fail(Core* core, Peer* peer, int code, const char* why) noexcept nogil
# Has the peer failed by its next timer, for callers that are still using it.
cdef extern void session_doom(Core* core, Peer* peer, int code) noexcept nogil
# Copies untrusted text, keeping only what is safe to print.
cdef extern void copy_printable(
    char* target, size_t room, const char* source, size_t length) noexcept nogil
