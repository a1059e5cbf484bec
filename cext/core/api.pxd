# The protocol core as its drivers see it. It has no sockets, clock or threads: time and packets go
# in; packets, completions and a deadline come out. One pass of a driver is
#
#     core_advance(now); core_receive(each packet); core_departed(each chunk that left);
#     core_expire(); core_dispatch(); core_transmit() until it has nothing; sleep to core_deadline()
#
# Functions that return int give OK or a fault code, and fill `fault` with the latter.

from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t

from cext.base.fault cimport Fault
from cext.core.packet cimport PACKET_BYTES_MIN, Address, Handle
from cext.core.state cimport Buffer, Config, Core, Flow, Listener, Peer, Request

cdef struct Arrival:
    const char* bytes
    uint32_t length
    bint placed             # the wire put a chunk's payload in place itself; `length` includes it
    uint64_t pipe           # the one that it came by, or 0
    bint marked             # ECN congestion mark
    int64_t arrived_ns      # at this host, as early as the wire can tell; not after now
    Address source          # `port` is unused

cdef struct Packet:
    Address to
    Peer* peer              # NULL in a reset; valid only until the next call to the core
    uint32_t path
    bint is_data            # without `pipe`, the wire owes core_departed(ticket), even for a drop
    uint32_t ticket
    uint32_t header_bytes
    uint32_t payload_bytes
    const char* payload     # follows the header; readable until the core's driver lets others in
    void* pipe              # the wire's state for the pipe that must carry it (piping.pxd), or NULL
    uint8_t memory          # of the payload; unless that is plain, `key` is its registration
    uint8_t remote_memory   # of the buffer that it is for
    bint writes             # the payload is to be written to remote_address, not sent
    uint32_t key
    uint32_t remote_key
    uint64_t remote_address
    char header[PACKET_BYTES_MIN]

# ---- Life cycle

cdef extern Core* core_create(const Config* config, int64_t now_ns) noexcept nogil
# Ends every flow and listener. Keep driving until core_settled, or for a second, so that peers
# learn what arrived; then call core_leave and transmit once more to say goodbye.
cdef extern void core_shutdown(Core* core) noexcept nogil
cdef extern bint core_settled(const Core* core) noexcept nogil
cdef extern void core_leave(Core* core) noexcept nogil
# Ends every flow with this fault, for when the wire itself has died and touches no more memory.
cdef extern void core_fail(Core* core, const Fault* fault) noexcept nogil
# Frees everything, whether or not it was closed or released.
cdef extern void core_destroy(Core* core) noexcept nogil

# ---- Driving

# Times are positive and never go back.
cdef extern void core_advance(Core* core, int64_t now_ns) noexcept nogil
# Any bytes are safe.
cdef extern void core_receive(Core* core, const Arrival* arrival) noexcept nogil
# A ticket that is not reported within about 100 ms is written off.
cdef extern void core_departed(Core* core, uint32_t ticket, int64_t departed_ns) noexcept nogil
cdef extern void core_expire(Core* core) noexcept nogil
# Runs the `notify` of each request that has become done.
cdef extern void core_dispatch(Core* core) noexcept nogil
# Fills in the next packet, which counts as sent. A wire that cannot send it may drop it.
cdef extern bint core_transmit(Core* core, Packet* packet) noexcept nogil
# When core_expire next has work, or NEVER.
cdef extern int64_t core_deadline(const Core* core) noexcept nogil

# ---- Flows

cdef extern int core_listen(
    Core* core, Listener** listener, Handle* handle, Fault* fault) noexcept nogil
# The next receiving flow, or NULL. A listener takes any number, and they outlive it.
cdef extern Flow* core_accept(Core* core, Listener* listener) noexcept nogil
# Undoes core_accept, for a flow that has not been used.
cdef extern void core_put_back(Core* core, Listener* listener, Flow* flow) noexcept nogil
# Refuses the flows that were not accepted.
cdef extern void core_unlisten(Core* core, Listener* listener) noexcept nogil
# Starts a sending flow, which opens or ends with no further call at either end. `handle` is
# sizeof(Handle) untrusted bytes, of any alignment, and may be this engine's own.
cdef extern int core_connect(
    Core* core, const void* handle, uint64_t label, Flow** flow, Fault* fault) noexcept nogil
# Ends the flow at both ends with E_ABORTED. Does nothing to one that has ended.
cdef extern void core_abort(Core* core, Flow* flow, int64_t detail, const char* text) noexcept nogil
# Ends the flow and gives it up. Unfinished requests fail, with E_CANCELLED here and E_CLOSED at the
# other end. With `release` all its requests are released; otherwise each stays valid until it is.
# Returns the flow's exposure (piping.pxd).
cdef extern uint64_t core_close(Core* core, Flow* flow, bint release) noexcept nogil

# ---- Messages. The k-th send with a tag fills the k-th buffer posted with it.

# Done once the message has been placed in a posted buffer and acknowledged, whatever its size.
cdef extern int core_send(
    Core* core, Flow* flow, const Buffer* buffer, Request** request, Fault* fault) noexcept nogil
# Lowers a send's Buffer.withheld, so that a message can start while its end is still being made.
cdef extern void core_supply(Core* core, Request* request, uint64_t withheld) noexcept nogil
# Posts 1 to GROUP_MAX buffers as one request. `place` may run, and the request be done, on return;
# `notify` still runs if it is set then.
cdef extern int core_recv(
    Core* core, Flow* flow, const Buffer* buffers, int count, Request** request, Fault* fault,
) noexcept nogil
# Describes the status of a done request.
cdef extern int core_explain(const Request* request, Fault* fault) noexcept nogil
# Frees a request. If it is not done, its flow is aborted first, and may have an exposure.
cdef extern void core_release(Core* core, Request* request) noexcept nogil
# Ends each flow that has an unfinished request in `region`, so that the memory is not used again
# after the exposure that this returns.
cdef extern uint64_t core_deregister(Core* core, void* region) noexcept nogil
