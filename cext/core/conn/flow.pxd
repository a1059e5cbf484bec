# Flows and listeners. A flow is a one-way queue of messages to a peer, and a listener accepts
# flows. Callers may read any field, and write those marked "caller's".

from libc.stdint cimport int64_t, uint32_t, uint64_t

from cext.base.check cimport check
from cext.base.fault cimport Fault
from cext.base.list cimport List, ListNode, list_append, list_insert, list_pop, list_remove
from cext.base.pool cimport Pool, pool_give
from cext.core.conn.control_tx cimport ControlTx
from cext.core.conn.session cimport Session, session_remove_flow
from cext.core.context cimport Callback, Core, core_call_soon, core_note_event
from cext.core.packet cimport NAME_BYTES, Close, Handle

cdef enum FlowState:
    FLOW_CONNECTING         # sends may be queued already
    FLOW_OPEN
    FLOW_ENDED              # `fault` says why

cdef struct Flow:
    # The start of a SendFlow or a RecvFlow, which hold its messages.
    uint64_t id
    FlowState state
    bint sending
    uint64_t label          # given by the end that connects, such as its rank
    void* context           # caller's
    void* group             # caller's; the communicator that reports name, or NULL
    int peer_rank           # caller's; the other end's rank in that, or -1
    Callback* on_open       # caller's; runs when the flow stops connecting, for better or worse
    Callback* on_close      # caller's; runs when the other end has ended the flow
    bint carries_nothing    # caller's; no message will be sent, so the flow needs no pipe
    Fault fault
    Session* session        # NULL once the flow has ended
    char peer_name[NAME_BYTES]
    uint64_t remote_id      # the other end's id for the flow; 0 until it is accepted
    uint64_t token          # names the listener
    bint closed             # the caller has given it up, so it is freed with its last request
    ListNode node           # in session.flows
    ListNode listener_node  # in listener.flows, until it is accepted
    List requests           # every request that has not been released
    uint64_t dma_ticket     # its requests are not done while this is pending; see pipe_api.pxd
    uint32_t retries        # how often it has gone on connecting in a new session

cdef struct Listener:
    uint64_t id             # the token in its handle
    List flows              # waiting to be accepted
    Callback* on_flow       # caller's; runs when there are flows to accept

# NULL if memory is short.
cdef extern Flow* flow_create(
    Pool* flows, Session* session, bint sending, uint64_t token, uint64_t label) noexcept nogil
# Asks the peer's listener to accept a sending flow. The flow may come from an earlier session.
cdef extern void flow_connect(Flow* flow, ControlTx* control) noexcept nogil
# Whether a connecting flow may go on in yet another session. Counts that try.
cdef extern bint flow_take_retry(Flow* flow) noexcept nogil
# Notes the other end's id for the flow, which is then open.
cdef extern void flow_on_open(Flow* flow, uint64_t remote_id) noexcept nogil
# Marks the flow as ended. It stays with its session until flow_detach.
cdef extern void flow_on_end(Flow* flow, const Fault* fault) noexcept nogil
# Tells the other end of a flow, which it calls `remote_id`, why the flow has ended.
cdef extern void flow_send_close(
    ControlTx* control, uint64_t remote_id, int code, int64_t detail, const char* text,
) noexcept nogil
# Turns the other end's Close frame into a fault.
cdef extern void flow_read_close(
    const Flow* flow, const Close* close, uint32_t text_bytes, Fault* fault) noexcept nogil
# Says why this core cannot connect with a handle, which may be any bytes; or returns OK.
cdef extern int handle_check(const Core* core, const Handle* handle, Fault* fault) noexcept nogil


cdef inline void flow_detach(Flow* flow) noexcept nogil:
    session_remove_flow(flow.session, &flow.node)
    flow.session = NULL


cdef inline void flow_await_dma(Flow* flow, uint64_t ticket) noexcept nogil:
    flow.dma_ticket = max(flow.dma_ticket, ticket)


cdef inline void flow_add_request(Flow* flow, ListNode* node, void* request) noexcept nogil:
    list_append(&flow.requests, node, request)


cdef inline void flow_remove_request(Pool* flows, Flow* flow, ListNode* node) noexcept nogil:
    list_remove(&flow.requests, node)
    if flow.closed and flow.requests.first == NULL:
        pool_give(flows, flow)


cdef inline void flow_release(Pool* flows, Flow* flow) noexcept nogil:
    # Frees an ended flow, now or with its last request.
    check(flow.state == FLOW_ENDED, "a flow ends before it is released")
    flow.closed = True
    if flow.requests.first == NULL:
        pool_give(flows, flow)


cdef inline void listener_add(
    Core* core, Listener* listener, Flow* flow, bint first,
) noexcept nogil:
    list_insert(&listener.flows, NULL if first else listener.flows.last, &flow.listener_node, flow)
    core_call_soon(core, listener.on_flow)
    core_note_event(core)


cdef inline Flow* listener_take(Listener* listener) noexcept nogil:
    return <Flow*>list_pop(&listener.flows)
