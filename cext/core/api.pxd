# The interface of the protocol core. It has no sockets, clock or threads: time and packets go in;
# packets, completions and a deadline come out. One thread at a time may use a core. One pass is
#
#     core_advance(now); core_receive(each packet); core_departed(each chunk that left);
#     core_expire(); core_dispatch(); core_transmit() until it has nothing; sleep to core_deadline()
#
# A core has one port or several, each with a wire that receives and transmits for it alone.
#
# Functions that return int give OK or a fault code, and fill `fault` with the latter. Code outside
# the core imports only this, pipe_api.pxd, stats.pxd, packet.pxd and tuning.pxd.

from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t

from cext.base.fault cimport Fault
from cext.core.conn.route_ends cimport RouteEnds
from cext.core.packet cimport (
    FRAME_CLOSE, KIND_CONTROL, KIND_HELLO, KIND_RESET, KIND_WELCOME, PACKET_BYTES_MIN, Address,
    Control, Echo, Frame, Handle, Header)
from cext.core.cc.tx_queue cimport TX_QUEUE_MAX  # no-cython-lint: part of this interface
from cext.core.conn.flow cimport (  # no-cython-lint: part of this interface
    FLOW_CONNECTING, FLOW_ENDED, FLOW_OPEN, Flow, Listener)
from cext.core.context cimport (  # no-cython-lint: part of this interface
    NEVER, OUTAGE_BYTES, Callback, Config, Core, Move, core_advance, core_call_soon,
    core_cancel_call, core_cancel_deferred, core_defer, core_dispatch, core_note_event,
    core_run_deferred)
from cext.core.message.request cimport (  # no-cython-lint: part of this interface
    GROUP_MAX, Buffer, Place, Request, request_is_live)

cdef struct Arrival:
    const char* bytes
    uint32_t port
    uint32_t length
    bint placed             # the wire put a chunk's payload in place itself; `length` includes it
    uint64_t pipe           # the one that it came by, or 0
    bint marked             # ECN congestion mark
    int64_t arrived_ns      # at this host, as early as the wire can tell; not after now
    int64_t doubt_ns        # it may have come this much earlier, while the host was not looking
    Address source          # `port` is unused

cdef struct Packet:
    Address to
    RouteEnds* route        # NULL in a reset; valid only until the next call to the core
    uint32_t path
    bint is_data            # without `qp`, the wire owes core_departed(ticket), even for a drop
    uint32_t ticket
    uint32_t header_bytes
    uint32_t payload_bytes
    const char* payload     # follows the header; readable until the engine is unlocked
    void* qp                # the wire's state for the QP that must carry it (pipe_api.pxd), or NULL
    bint writes             # the payload is to be written to remote_address, not sent
    # These five are set only with `qp`.
    uint8_t memory          # of the payload; unless that is plain, `lkey` is its registration
    uint8_t remote_memory   # of the buffer that it is for
    uint32_t lkey
    uint32_t rkey
    uint64_t remote_address
    char header[PACKET_BYTES_MIN]

cdef public struct PeerHealth:
    int64_t timeout_ns      # how long an ACK may reasonably take
    int64_t backed_off_ns   # that, doubled as probes go unanswered; 0 if no ACK is awaited
    int64_t delivered_ns    # when the newest packet that is known to have arrived was sent
    int64_t silence_ns      # for how long the peer has been probed and sent nothing

# ---- Life cycle, in api_lifecycle.pyx

cdef extern Core* core_create(const Config* config, int64_t now_ns) noexcept nogil
# Adds a port to the first, before any flow. Striped ports come before spares, and spares nearest
# first. False if memory is short.
cdef extern bint core_add_port(
    Core* core, const Address* address, double link_bits_per_ns, bint spare) noexcept nogil
# Ends every flow, and refuses new ones. Keep making passes until core_is_drained, or for a second,
# so that peers learn what arrived; then call core_leave and transmit once more to say goodbye.
cdef extern void core_shutdown(Core* core) noexcept nogil
# Whether every peer has confirmed all our frames.
cdef extern bint core_is_drained(const Core* core) noexcept nogil
cdef extern void core_leave(Core* core) noexcept nogil
# Ends every flow with this fault, for when every port's wire has died and touches no more memory.
cdef extern void core_fail(Core* core, const Fault* fault) noexcept nogil
# Tells of the death of another engine's process. That peer then fails unless it soon answers.
cdef extern void core_peer_died(Core* core, uint64_t engine) noexcept nogil
# Frees everything, whether or not it was closed or released.
cdef extern void core_destroy(Core* core) noexcept nogil

# ---- A pass, in receive.pyx, timeouts.pyx and transmit.pyx

# Takes one packet. Any bytes are safe.
cdef extern void core_receive(Core* core, const Arrival* arrival) noexcept nogil
# Acts on every deadline that has passed.
cdef extern void core_expire(Core* core) noexcept nogil
# When core_expire or core_transmit next has work, or NEVER.
cdef extern int64_t core_deadline(const Core* core) noexcept nogil
# Fills in the port's next packet, which counts as sent. A wire that cannot send it may drop it.
cdef extern bint core_transmit(Core* core, uint32_t port, Packet* packet) noexcept nogil
# Reports that a chunk left the host at `departed_ns`, or up to `doubt_ns` earlier. A ticket that is
# never reported is written off.
cdef extern void core_departed(
    Core* core, uint32_t port, uint32_t ticket, int64_t departed_ns, int64_t doubt_ns,
) noexcept nogil
# Whether a pass would find something to do now, even if nothing arrives.
cdef extern bint core_has_output(const Core* core) noexcept nogil
# Whether the port has a packet to send, or a command for its wire, even if it must wait its turn.
cdef extern bint core_port_has_work(const Core* core, uint32_t port) noexcept nogil
# Whether a control packet is due, for which a peer may be waiting.
cdef extern bint core_has_control(const Core* core) noexcept nogil
# Whether all that is due is the ACK of a small message. A caller that is about to reply may put off
# transmitting, so that its reply carries that ACK.
cdef extern bint core_ack_can_wait(const Core* core) noexcept nogil
# Tells a wire how the destination of a packet is doing.
cdef extern PeerHealth core_peer_health(const Packet* packet) noexcept nogil

# ---- Flows, in api_flows.pyx

cdef extern int core_listen(
    Core* core, Listener** listener, Handle* handle, Fault* fault) noexcept nogil
# The next receiving flow, or NULL. A listener takes any number, and they outlive it.
cdef extern Flow* core_accept(Core* core, Listener* listener) noexcept nogil
# Undoes core_accept, for a flow that has not been used.
cdef extern void core_put_back(Core* core, Listener* listener, Flow* flow) noexcept nogil
# Frees a listener, and refuses the flows that were not accepted.
cdef extern void core_unlisten(Core* core, Listener* listener) noexcept nogil
# Starts a sending flow, which opens or ends with no further call at either end. `handle` is
# untrusted, of any alignment, and may be this engine's own. It has all its handle_bytes.
cdef extern int core_connect(
    Core* core, const void* handle, uint64_t label, Flow** flow, Fault* fault) noexcept nogil
# Ends the flow at both ends with E_ABORTED. Does nothing to one that has ended.
cdef extern void core_abort(Core* core, Flow* flow, int64_t detail, const char* text) noexcept nogil
# Ends the flow and gives it up. Unfinished requests fail, with E_CANCELLED here and E_CLOSED at the
# other end. With `release` all its requests are released; otherwise each stays valid until it is.
# Returns the flow's DMA ticket (pipe_api.pxd).
cdef extern uint64_t core_close(Core* core, Flow* flow, bint release) noexcept nogil

# ---- Messages, in api_messages.pyx and message/

# The k-th send with a tag fills the k-th buffer posted with it. It is done once the message
# has been placed and acknowledged.
cdef extern int core_send(
    Core* core, Flow* flow, const Buffer* buffer, Request** request, Fault* fault) noexcept nogil
# Lowers a send's Buffer.unready_bytes, so that a message can start while its end is being made.
cdef extern void core_send_ready(
    Core* core, Request* request, uint64_t unready_bytes) noexcept nogil
# Posts 1 to GROUP_MAX buffers as one request. `place` may run, and the request be done, on return;
# `notify` still runs if it is set then.
cdef extern int core_recv(
    Core* core, Flow* flow, const Buffer* buffers, int count, Request** request, Fault* fault,
) noexcept nogil
# Describes the status of a done request.
cdef extern int core_explain(const Request* request, Fault* fault) noexcept nogil
# Frees a request. If it is not done, its flow is ended first, and may get a DMA ticket.
cdef extern void core_release(Core* core, Request* request) noexcept nogil
# Ends each flow that has an unfinished request in `region`. The memory is not used again once the
# DMA ticket that this returns is over.
cdef extern uint64_t core_deregister(Core* core, void* region) noexcept nogil
# Ends a send with E_CANCELLED and returns True, if the peer knows nothing of it yet.
cdef extern bint core_cancel_send(Core* core, Request* request) noexcept nogil
# Asks the sender to forget a receive of one buffer, which then ends with E_CANCELLED. If the sender
# has already matched it, it gets its message as usual.
cdef extern void core_cancel_recv(Core* core, Request* request) noexcept nogil
# Lets an unfinished send of plain memory carry on from a copy, which this makes at `data`.
cdef extern void core_move_send(Request* request, char* data) noexcept nogil
# Lets an unfinished receive of one plain buffer carry on into `place`. That first gets whatever has
# arrived already, with the gaps between.
cdef extern void core_move_recv(Request* request, Place place, void* context) noexcept nogil


cdef inline bint packet_is_trial(const Packet* packet) noexcept nogil:
    # Whether it only asks if two ports connect. It is no fault if it cannot be sent.
    return packet.route != NULL and packet.route.id == 0


cdef inline uint32_t segment_offset(const Control* control) noexcept nogil:
    return (
        sizeof(Header) + sizeof(Control) + control.echoes * sizeof(Echo)
        + control.sack_words * sizeof(uint64_t))


cdef inline bint packet_may_end_flows(const char* packet, uint32_t length) noexcept nogil:
    # Whether a packet may close a flow, or end or replace a session. Any bytes are safe. A Close
    # that comes early counts when it arrives, and not when a later segment lets it take effect.
    cdef const Header* header = <const Header*>packet
    cdef const Frame* frame
    if length < sizeof(Header):
        return False
    if header.kind != KIND_CONTROL or length < sizeof(Header) + sizeof(Control):
        return header.kind in (KIND_HELLO, KIND_WELCOME, KIND_RESET)
    # A segment's frames follow its index.
    cdef uint64_t offset = segment_offset(<const Control*>(header + 1)) + sizeof(uint32_t)
    while offset + sizeof(Frame) <= length:
        frame = <const Frame*>(packet + offset)
        if frame.kind == FRAME_CLOSE:
            return True
        offset += sizeof(Frame) + frame.length
    return False
