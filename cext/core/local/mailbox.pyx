from libc.stdint cimport uintptr_t
from libc.string cimport memcpy

from cext.base.atomic cimport atomic_fence, atomic_get, atomic_set
from cext.base.check cimport check
from cext.core.local.fifo cimport (
    LINE_BYTES, RECORD_COPIED, RECORD_PULLED, RECORD_SEGMENT, Record, fifo_publish, fifo_reserve)
from cext.core.message.send_queue cimport chunk_drop_payload
from cext.core.packet cimport FLAG_LAST, FLAG_MORE
from cext.core.tuning cimport MailboxTuning


cdef inline const MailboxTuning* tuning_of(const Mailbox* mailbox) noexcept nogil:
    return &mailbox.due.session.core.tuning.mailbox


cdef inline Mailed* mailed_at(Mailbox* mailbox, uint32_t number) noexcept nogil:
    return &mailbox.mailed[number % MAILED_MAX]


cdef public bint mailbox_write_segment(Mailbox* mailbox, const Segment* segment) noexcept nogil:
    cdef uint32_t length = sizeof(Record) + segment.length
    cdef Record* record = fifo_reserve(&mailbox.ends.outgoing, length)
    if record != NULL:
        memcpy(record + 1, segment.bytes, segment.length)
        fifo_publish(&mailbox.ends.outgoing, RECORD_SEGMENT, length)
    return record != NULL


# ---- Sending chunks

cdef public bint mailbox_wants_chunk(const Mailbox* mailbox) noexcept nogil:
    return (
        mailbox.written == mailbox.cut and mailbox.cut - mailbox.acknowledged < MAILED_MAX
        and mailbox.unacked_bytes < tuning_of(mailbox).unacked_bytes)


cdef inline void append(Mailbox* mailbox, Chunk chunk, bint may_pull) noexcept nogil:
    check(mailbox.cut - mailbox.acknowledged < MAILED_MAX, "a mailbox has a place for each chunk")
    mailed_at(mailbox, mailbox.cut)[0] = Mailed(chunk, may_pull, NULL, 0)
    mailbox.cut += 1
    mailbox.unacked_bytes += chunk.length


cdef public void mailbox_add(Mailbox* mailbox, const Chunk* chunk) noexcept nogil:
    # What the sender has just made is in its own cache, and so is quicker for it to copy.
    cdef const Request* request = chunk.request
    append(
        mailbox, chunk[0], chunk.length >= tuning_of(mailbox).pull_min_bytes
        and request.cts.address != 0 and not request.buffer.just_made
        and atomic_get(mailbox.ends.peer_can_pull))


cdef inline void finish_writing(Mailbox* mailbox, Mailed* mailed) noexcept nogil:
    mailed.end = mailbox.ends.outgoing.position
    mailbox.written += 1
    mailbox.written_bytes = 0


cdef inline void forget_dropped(Mailbox* mailbox) noexcept nogil:
    cdef const Chunk* chunk = mailbox_take_acknowledged(mailbox)
    check(chunk != NULL and chunk.request == NULL, "a receipt has dealt with all other chunks")


cdef public bint mailbox_write_part(Mailbox* mailbox) noexcept nogil:
    if mailbox.written == mailbox.cut:
        return False
    cdef Fifo* fifo = &mailbox.ends.outgoing
    cdef Mailed* mailed = mailed_at(mailbox, mailbox.written)
    cdef const Request* request = mailed.chunk.request
    if request == NULL:
        finish_writing(mailbox, mailed)
        if mailed.end == fifo.read:     # so no receipt will come for it
            forget_dropped(mailbox)
        return True
    cdef uint32_t left = mailed.chunk.length - mailbox.written_bytes
    cdef uint32_t length = left if mailed.may_pull else min(
        left, tuning_of(mailbox).part_bytes, fifo.size // 4)
    cdef uint32_t record_bytes = LINE_BYTES + (0 if mailed.may_pull else length)
    cdef Part* part = <Part*>fifo_reserve(fifo, record_bytes)
    cdef uint64_t offset = mailed.chunk.offset + mailbox.written_bytes
    if part == NULL:
        return False
    if mailed.may_pull:
        mailed.pulled = part
        part.address = <uintptr_t>request.buffer.data + offset
        part.refused = False
    elif length != 0:
        memcpy(<char*>part + LINE_BYTES, request.buffer.data + offset, length)
    part.buffer = request.cts.buffer
    part.offset = offset
    part.length = length
    part.flags = (FLAG_LAST if offset + length == request.size else 0) | (
        FLAG_MORE if length != left else 0)
    fifo_publish(fifo, RECORD_PULLED if mailed.may_pull else RECORD_COPIED, record_bytes)
    mailbox.written_bytes += length
    if length == left:
        finish_writing(mailbox, mailed)
    return True


cdef public const Chunk* mailbox_take_acknowledged(Mailbox* mailbox) noexcept nogil:
    cdef Mailed* mailed
    while mailbox.acknowledged != mailbox.written:
        mailed = mailed_at(mailbox, mailbox.acknowledged)
        if mailed.end > mailbox.ends.outgoing.read:
            break
        mailbox.acknowledged += 1
        mailbox.unacked_bytes -= mailed.chunk.length
        if mailed.pulled == NULL or not atomic_get(&mailed.pulled.refused):
            return &mailed.chunk
        append(mailbox, mailed.chunk, False)
    return NULL


# ---- Pulling. The sender never waits for a pull to end, since its peer may be stopped. It changes
# the address instead, and the receiver believes only what it read while that stayed the same.

cdef public bint mailbox_pull(
    Mailbox* mailbox, Part* part, char* target, uint32_t length,
) noexcept nogil:
    cdef int64_t address = atomic_get(&part.address)
    cdef int64_t before
    cdef bint pulled
    while address != 0:
        pulled = target != NULL and mailbox.ends.pull(mailbox.ends.owner, target, address, length)
        atomic_fence()
        before, address = address, atomic_get(&part.address)
        if address == before:
            atomic_set(&part.refused, not pulled)
            return pulled
    return False


cdef public void mailbox_drop_payloads(Mailbox* mailbox, const void* flow) noexcept nogil:
    cdef Mailed* mailed
    cdef uint32_t i
    for i in range(mailbox.cut - mailbox.acknowledged):
        mailed = mailed_at(mailbox, mailbox.acknowledged + i)
        if mailed.chunk.request != NULL and mailed.chunk.request.flow == flow:
            chunk_drop_payload(&mailed.chunk)
            if mailed.pulled != NULL:
                atomic_set(&mailed.pulled.address, 0)
    atomic_fence()


cdef public void mailbox_on_moved(Mailbox* mailbox, const Request* request) noexcept nogil:
    cdef Mailed* mailed
    cdef uint32_t i
    for i in range(mailbox.cut - mailbox.acknowledged):
        mailed = mailed_at(mailbox, mailbox.acknowledged + i)
        if mailed.chunk.request == request and mailed.pulled != NULL:
            atomic_set(
                &mailed.pulled.address, <uintptr_t>request.buffer.data + mailed.chunk.offset)
    atomic_fence()
