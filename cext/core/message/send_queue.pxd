# The sender's queues: matching sends with the receiver's buffers, and cutting them into chunks.
#
# Only the sender matches, from the receiver's CTS frames, with one exception. A small message may
# go ahead in a frame ("eager"), which names the first buffer that could be meant for it. Frames
# keep their order, so the receiver reaches the same match by itself.

from libc.stdint cimport uint32_t, uint64_t

from cext.base.index cimport Entry, Index
from cext.base.list cimport List, ListNode, list_first
from cext.base.pool cimport Pool
from cext.core.conn.control_tx cimport ControlTx
from cext.core.conn.flow cimport Flow
from cext.core.conn.session cimport Session
from cext.core.message.priority_rr cimport PriorityRr, RrNode
from cext.core.message.request cimport Request, Requests
from cext.core.packet cimport EAGER_ALLOWANCE_MAX, PRIORITIES, Cts

cdef struct Chunk:
    Request* request        # NULL once its flow has ended; it then only fills its sequence number
    uint64_t offset
    uint32_t length
    uint32_t credits        # what it cost

cdef struct PostedBuffer:
    # A CTS that no send has matched yet.
    uint64_t id
    Entry by_tag
    Entry by_buffer
    Cts cts
    uint64_t index          # its place among the flow's CTS frames
    int priority

cdef struct SendFlow:
    Flow flow
    RrNode turn             # in SendQueue.ready, while `matched` is not empty
    List unmatched          # sends, in the order of submission
    Index by_tag            # the same sends
    List matched            # sends with chunks to cut, by priority and then in matching order
    ListNode* last_matched[PRIORITIES]  # the last of each priority in that list, or NULL
    List awaiting           # matched sends that wait for ACKs or for more bytes
    Index posted            # PostedBuffers by tag
    Index by_buffer         # by the receiver's id: PostedBuffers or, once `dropping`, matched sends
    bint dropping           # the receiver has begun to list the buffers that it will not fill
    uint64_t cts_count

cdef struct SendQueue:
    # All sends to one peer.
    Session* session
    ControlTx* control
    Requests* requests
    Pool* posted_buffers
    PriorityRr ready        # flows that have chunks to cut
    List confirming         # sends at STAGE_CONFIRMING
    uint64_t backlog        # the cost of what is matched and not yet cut
    uint32_t eager_allowance
    uint32_t eager_bytes    # of eager sends that are not finished
    uint64_t bytes_sent, chunks_sent, eager_sent

cdef extern void send_queue_init(
    SendQueue* queue, ControlTx* control, Requests* requests, Pool* posted_buffers) noexcept nogil
# Takes a new send. This and the next two may add to the backlog.
cdef extern void send_queue_submit(SendQueue* queue, Request* request) noexcept nogil
cdef extern void send_queue_on_cts(
    SendQueue* queue, SendFlow* flow, const Cts* cts, int priority) noexcept nogil
# Lowers a send's unready_bytes.
cdef extern void send_queue_on_ready(
    SendQueue* queue, Request* request, uint64_t unready_bytes) noexcept nogil
# Cuts the next chunk of the backlog, which must not be empty. It costs at most `credit` and, unless
# its message is long, at most `most`.
cdef extern void send_queue_cut(
    SendQueue* queue, Chunk* chunk, uint32_t most, uint32_t credit) noexcept nogil
# Cuts a chunk of about `length` bytes for the CPU to copy. False if the next has GPU memory.
cdef extern bint send_queue_cut_for_cpu(
    SendQueue* queue, Chunk* chunk, uint32_t length) noexcept nogil
cdef extern void send_queue_on_ack(SendQueue* queue, const Chunk* chunk) noexcept nogil
# Finishes the sends whose delivery is now certain.
cdef extern void send_queue_confirm(SendQueue* queue) noexcept nogil
# Finishes a send with E_CANCELLED, if the peer knows nothing of it yet.
cdef extern bint send_queue_cancel(SendQueue* queue, Request* request) noexcept nogil
# The receiver asks us to forget a buffer, which we do unless a send has matched it.
cdef extern void send_queue_on_cancel(
    SendQueue* queue, SendFlow* flow, uint64_t buffer) noexcept nogil
# The receiver is closing the flow, and will not fill this buffer.
cdef extern void send_queue_on_dropped(
    SendQueue* queue, SendFlow* flow, uint64_t buffer) noexcept nogil
# The receiver has closed the flow, so every message that it did not list as dropped has arrived.
cdef extern void send_queue_on_close(SendQueue* queue, SendFlow* flow) noexcept nogil
# Fails the unfinished sends of an ended flow. True if the peer may hold credit for any of them.
cdef extern bint send_queue_end_flow(SendQueue* queue, SendFlow* flow) noexcept nogil
# Has a send carry on from a copy, which this makes at `data`.
cdef extern void send_move(Request* request, char* data) noexcept nogil
cdef extern void send_flow_free_indexes(SendFlow* flow) noexcept nogil


cdef inline void send_queue_allow_eager(SendQueue* queue, uint32_t length) noexcept nogil:
    queue.eager_allowance = min(length, <uint32_t>EAGER_ALLOWANCE_MAX)


cdef inline bint chunk_has_successor(const Chunk* chunk) noexcept nogil:
    # Whether the chunk's flow has another message under way that is no less urgent. If so, its
    # caller loses little by waiting for an ACK that the two share.
    cdef const Request* following = <const Request*>list_first(
        &(<const SendFlow*>chunk.request.flow).matched)
    return following != NULL and following.buffer.priority <= chunk.request.buffer.priority


cdef inline void chunk_drop_payload(Chunk* chunk) noexcept nogil:
    chunk.request = NULL
