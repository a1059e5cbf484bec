# Requests: a send or a receive, from its submission until the caller releases it.
#
# The send and receive queues move a request through its stages, so the three modules of this folder
# all write its fields. Callers may read any field, and write those marked "caller's".

from libc.stdint cimport uint8_t, uint32_t, uint64_t

from cext.base.fault cimport Fault
from cext.base.index cimport Entry
from cext.base.list cimport List, ListNode
from cext.base.pool cimport Pool
from cext.core.conn.flow cimport Flow
from cext.core.context cimport Callback, Core
from cext.core.packet cimport EAGER_OVERHEAD_BYTES, PORTS_MAX, Cts

cdef enum:
    GROUP_MAX = 8           # buffers in one receive

# Puts `length` bytes of a message, found at `source`, at `offset` in the posted buffer. Called once
# for each byte, in any order. `offset` is a multiple of CHUNK_ALIGN; `source` may be unaligned.
ctypedef public void (*Place)(
    const Buffer* buffer, uint64_t offset, const char* source, size_t length) noexcept nogil

cdef struct Buffer:
    char* data              # never used if `length` is 0
    uint64_t length
    uint64_t unready_bytes  # send only: bytes at the end not there yet; see core_send_ready
    uint64_t tag
    int priority            # 0 to PRIORITIES - 1; a message takes the more urgent of its two ends
    uint8_t memory          # MEMORY_PLAIN on a wire without pipes
    uint8_t just_made       # send only: this CPU has just written the bytes
    bint to_host            # send only: the buffer that it will fill is not in a GPU
    uint32_t lkeys[PORTS_MAX]   # by port, unless the memory is plain
    uint32_t rkeys[PORTS_MAX]   # likewise, for a receive
    uint32_t note           # receive only: the send that fills it finds this in its Request.cts
    void* region            # caller's name for the memory, for core_deregister
    Place place             # receive only; NULL copies. An RDMA write bypasses it
    void* context           # caller's, for `place`

# Runs from core_dispatch, after the request is done. It may call anything in the core.
ctypedef void (*Notify)(Core* core, Request* request) noexcept nogil

cdef enum Stage:
    STAGE_UNMATCHED         # a send that waits for a buffer, or a posted buffer
    STAGE_MATCHED           # a send that has a buffer, or a buffer that a message has claimed
    STAGE_CONFIRMING        # a send that waits for its eager frame's ACK, or for announced closes
    STAGE_FINISHED

cdef struct Request:
    # A send, or one buffer of a receive. The first buffer stands for its whole group.
    uint64_t id
    bint done               # nothing will touch the memory again; set on the first buffer only
    int status              # once done: OK, or the group's first fault code
    uint64_t size           # once done: the length of this buffer's message
    Request* next_in_group
    Notify notify           # caller's; set it before the next call to the core
    void* context           # caller's
    Buffer buffer
    Flow* flow

    Request* leader         # the first buffer of the group
    int unfinished          # buffers of the group
    Stage stage
    ListNode node           # in its flow's list for that stage, or in Requests.dma_pending
    Entry entry             # in its flow's `by_tag` while unmatched; later perhaps in `by_buffer`
    ListNode flow_node      # in flow.requests
    Callback completion     # runs `notify`
    int outcome             # of this buffer alone
    uint64_t progress       # bytes cut into chunks, or bytes placed
    bint has_end            # the last chunk has been cut, or has arrived
    bint all_cut            # a matched send has no chunk to cut, for now or for good
    bint eager              # sent in a frame, ahead of any match
    bint cancelling         # a receive that the sender was asked to forget, unless its flow ended
    uint32_t unacked_chunks
    uint32_t awaited_credits  # receive: what the rest of its buffer would cost
    uint64_t index          # receive: its place among the flow's posts; eager send: its segment
    Cts cts                 # send: the buffer that it matched

cdef struct Requests:
    Core* core
    Pool records
    List dma_pending        # finished requests whose memory the NIC can still touch
    uint64_t quiesced       # every DMA ticket up to this one is over

cdef extern void requests_init(Requests* requests, Core* core, uint64_t stamp) noexcept nogil
# Checks the buffers, and makes a group of requests that are not yet in any queue.
cdef extern int request_create(
    Requests* requests, Flow* flow, const Buffer* buffers, int count, Request** leader,
    Fault* fault) noexcept nogil
# Finishes a request that has left its queue. The group is done with its last member, or later if
# the NIC can still touch its memory.
cdef extern void request_finish(Requests* requests, Request* request, int outcome) noexcept nogil
# Makes done the requests that waited only for the DMA tickets up to `ticket`.
cdef extern void requests_on_quiesced(Requests* requests, uint64_t ticket) noexcept nogil
# Frees a finished group, and with it the flow, if that was closed and has no other request.
cdef extern void request_free(Requests* requests, Pool* flows, Request* leader) noexcept nogil


cdef inline bint request_is_live(const Request* request) noexcept nogil:
    return request.stage != STAGE_FINISHED


cdef inline uint32_t eager_cost(uint64_t length) noexcept nogil:
    # What an eager message counts for against its sender's allowance.
    return length + EAGER_OVERHEAD_BYTES
