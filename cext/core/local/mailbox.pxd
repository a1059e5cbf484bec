# A mailbox joins this engine to a peer on the same host, by a FIFO each way.
#
# It loses nothing and cannot be overrun, so what it carries needs no credit, window or resending.
# A chunk is copied through it in parts. A large one that the receiver only copies is instead pulled
# straight from the sender's memory, if the kernel allows that.

from libc.stdint cimport int64_t, uint32_t, uint64_t

from cext.base.list cimport ListNode
from cext.core.conn.control_tx cimport Segment
from cext.core.conn.schedule cimport Due
from cext.core.local.fifo cimport Fifo, Part
from cext.core.message.request cimport Request
from cext.core.message.send_queue cimport Chunk

cdef enum:
    MAILED_MAX = 64

cdef struct MailboxEnds:
    # What the wire provides. Its functions must not call the core.
    Fifo incoming, outgoing
    const int64_t* peer_can_pull    # atomic
    void* owner
    # Copies from the peer's memory. False if it cannot.
    bint (*pull)(void* owner, char* target, uint64_t address, size_t length) noexcept nogil
    # Wakes the peer if it sleeps, since something has been written for it.
    void (*wake)(void* owner) noexcept nogil
    # The session has ended, and the memory will not be touched again.
    void (*close)(void* owner) noexcept nogil

cdef struct Mailed:
    # A chunk from when it is cut until a receipt covers it.
    Chunk chunk
    bint may_pull
    Part* pulled            # its record, if it is to be pulled
    uint64_t end            # the FIFO's position after its last part

cdef struct Mailbox:
    uint64_t id
    ListNode node
    MailboxEnds ends
    Due due
    bint hung_up            # the peer has closed its end, or died
    # These count chunks, each of which is in `mailed` at its number modulo MAILED_MAX.
    uint32_t acknowledged, written, cut
    uint32_t written_bytes  # of the chunk that is being written
    uint64_t unacked_bytes
    Mailed mailed[MAILED_MAX]

# False if there is no room for it yet.
cdef extern bint mailbox_write_segment(Mailbox* mailbox, const Segment* segment) noexcept nogil
# Writes the next part of the chunks that have been added. False if there is none, or no room.
cdef extern bint mailbox_write_part(Mailbox* mailbox) noexcept nogil
# The next chunk that the peer has placed, or NULL. It lasts until another is added.
cdef extern const Chunk* mailbox_take_acknowledged(Mailbox* mailbox) noexcept nogil
# Pulls a part to `target`. False if its sender withdrew it, or must now copy it.
cdef extern bint mailbox_pull(
    Mailbox* mailbox, Part* part, char* target, uint32_t length) noexcept nogil
# Withdraws the chunks of a flow that has ended, whose memory may then be reused at once.
cdef extern void mailbox_drop_payloads(Mailbox* mailbox, const void* flow) noexcept nogil
# Tells the peer where a send's memory has moved to. The old may then be reused at once.
cdef extern void mailbox_on_moved(Mailbox* mailbox, const Request* request) noexcept nogil
cdef extern void mailbox_add(Mailbox* mailbox, const Chunk* chunk) noexcept nogil
cdef extern bint mailbox_wants_chunk(const Mailbox* mailbox) noexcept nogil


cdef inline void mailbox_init(Mailbox* mailbox, const MailboxEnds* ends) noexcept nogil:
    mailbox.ends = ends[0]


cdef inline void mailbox_on_hang_up(Mailbox* mailbox) noexcept nogil:
    mailbox.hung_up = True
