# Checks what happens to memory. The script says which send must fill which buffer, by giving both
# the same Message; its bytes are a function of its key, and none of them is zero.
#
# A receive buffer is either watched or plain. A watched one has no memory, and each write to it is
# checked as it happens. A plain one is real memory, which is checked when its receive is done.
#
# A send may succeed only once its whole message is in the buffer, and the receive must then succeed
# too. There is one exception: a NIC goes on writing, and acknowledging, for a moment after its host
# has given a receive up.

from libc.stdint cimport uint8_t, uint32_t, uint64_t

from cext.base.list cimport List, ListNode
from cext.core.api cimport Buffer
from cext.sim.violation cimport Violations

cdef enum Phase:
    PHASE_ABSENT
    PHASE_PENDING
    PHASE_FAILED
    PHASE_SUCCEEDED

cdef struct Message:
    DeliveryAudit* audit
    ListNode node           # in audit.messages
    uint64_t key

    Phase send
    uint64_t length
    uint64_t unready_bytes
    char* source            # wiped and freed once the send is done
    ListNode readable       # in audit.readable while it has a source

    Phase receive
    uint64_t capacity
    uint64_t placed         # bytes
    bint written            # by a NIC
    bint given_up           # the receiver ended the receive, or lost its peer; set by the script
    uint8_t* lines          # watched buffers: a flag for each CHUNK_ALIGN bytes that were placed
    char* memory            # plain buffers: zero, except where the message has been placed

cdef struct DeliveryAudit:
    Violations* violations
    List messages
    List readable           # most recently read last

# Returns a new message, or NULL when memory is short.
cdef extern Message* delivery_message(DeliveryAudit* audit, uint64_t key) noexcept nogil
# These two give memory to a buffer whose length is set. They return False when memory is short.
cdef extern bint delivery_send(Message* message, Buffer* buffer) noexcept nogil
cdef extern bint delivery_post(Message* message, Buffer* buffer, bint plain) noexcept nogil
# These two check a request's outcome. From then on, its memory is not the core's.
cdef extern void delivery_send_done(Message* message, bint succeeded) noexcept nogil
cdef extern void delivery_receive_done(
    Message* message, bint succeeded, uint64_t size) noexcept nogil
# Checks the core's write to a watched buffer. It is such a buffer's `place`.
cdef extern void delivery_place(
    const Buffer* buffer, uint64_t offset, const char* source, size_t length) noexcept nogil
# Checks a NIC's write to a watched buffer, which may repeat one whose header never arrived.
cdef extern void delivery_write(
    DeliveryAudit* audit, uint32_t rkey, uint64_t address, const char* source, size_t length,
) noexcept nogil
# Returns the unfinished send whose source holds this payload. If there is none, it records a
# violation and returns NULL.
cdef extern const Message* delivery_check_read(
    DeliveryAudit* audit, const char* payload, size_t length) noexcept nogil
# Looks for writes to plain buffers since their receives were done.
cdef extern void delivery_check_finished(DeliveryAudit* audit) noexcept nogil
cdef extern void delivery_destroy(DeliveryAudit* audit) noexcept nogil
