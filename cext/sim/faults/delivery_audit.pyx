from libc.stdlib cimport calloc, free, malloc
from libc.string cimport memcmp, memcpy, memset

from cext.base.fault cimport fault_set
from cext.base.list cimport list_append, list_first, list_next, list_pop, list_remove
from cext.base.rng cimport scramble
from cext.core.packet cimport CHUNK_ALIGN, MEMORY_DEVICE, PORTS_MAX
from cext.sim.violation cimport (
    RULE_ALIGNMENT, RULE_BOUNDS, RULE_BYTES, RULE_LATE_READ, RULE_LATE_WRITE, RULE_ONCE,
    RULE_OUTCOME, rule_is_checked)

cdef extern from "<string.h>" nogil:
    void explicit_bzero(void* memory, size_t length)

cdef enum:
    GUARD_BYTES = 128       # after a plain buffer, to catch a write past its end


cdef void report(const Message* message, int rule, const char* what, uint64_t at) noexcept nogil:
    if rule_is_checked(message.audit.violations, rule):
        fault_set(
            &message.audit.violations.first, rule,
            "%s %llu (message %llu: %llu bytes for a buffer of %llu, %llu placed)", what,
            <unsigned long long>at, <unsigned long long>message.key,
            <unsigned long long>message.length, <unsigned long long>message.capacity,
            <unsigned long long>message.placed)


cdef inline uint64_t word_at(uint64_t salt, uint64_t offset) noexcept nogil:
    return (salt + offset) * 0x9e3779b97f4a7c15ULL | 0x0101010101010101ULL


cdef void write_pattern(uint64_t key, char* memory, size_t length) noexcept nogil:
    cdef uint64_t salt = scramble(key), word
    cdef size_t whole = length - length % 8, i
    for i in range(0, whole, 8):
        word = word_at(salt, i)
        memcpy(memory + i, &word, 8)
    word = word_at(salt, whole)
    memcpy(memory + whole, &word, length % 8)


cdef bint is_pattern(
    uint64_t key, uint64_t offset, const char* memory, size_t length
) noexcept nogil:
    cdef uint64_t salt = scramble(key), word = 0, difference = 0
    cdef size_t whole = length - length % 8, i
    for i in range(0, whole, 8):
        memcpy(&word, memory + i, 8)
        difference |= word ^ word_at(salt, offset + i)
    word = word_at(salt, offset + whole)
    return difference == 0 and memcmp(memory + whole, &word, length % 8) == 0


cdef bint is_zero(const char* memory, size_t length) noexcept nogil:
    return length == 0 or (memory[0] == 0 and memcmp(memory, memory + 1, length - 1) == 0)


cdef public Message* delivery_message(DeliveryAudit* audit, uint64_t key) noexcept nogil:
    cdef Message* message = <Message*>calloc(1, sizeof(Message))
    if message != NULL:
        message.audit = audit
        message.key = key
        list_append(&audit.messages, &message.node, message)
    return message


cdef public bint delivery_send(Message* message, Buffer* buffer) noexcept nogil:
    # An empty message's pointer must never be used, so it gets NULL.
    if buffer.length > 0:
        message.source = <char*>malloc(buffer.length)
        if message.source == NULL:
            return False
        write_pattern(message.key, message.source, buffer.length)
        list_append(&message.audit.readable, &message.readable, message)
    message.send = PHASE_PENDING
    message.length = buffer.length
    message.unready_bytes = buffer.unready_bytes
    buffer.data = message.source
    return True


cdef public bint delivery_post(Message* message, Buffer* buffer, bint plain) noexcept nogil:
    message.receive = PHASE_PENDING
    message.capacity = buffer.length
    if plain:
        message.memory = <char*>calloc(1, buffer.length + GUARD_BYTES)
        buffer.data = message.memory if buffer.length > 0 else NULL
        return message.memory != NULL
    message.lines = <uint8_t*>calloc(1, buffer.length // CHUNK_ALIGN + 1)
    buffer.data = <char*>CHUNK_ALIGN    # a core that bypasses `place` crashes here
    buffer.place = delivery_place
    if buffer.memory == MEMORY_DEVICE:
        buffer.place = NULL
    buffer.context = message
    cdef int port
    for port in range(PORTS_MAX):
        buffer.rkeys[port] = message.key * PORTS_MAX + port
    return message.lines != NULL


cdef void check_write(
    Message* message, uint64_t offset, const char* source, size_t length, bint may_repeat
) noexcept nogil:
    cdef uint64_t line, end = offset + length
    cdef bint repeats = False
    if message.receive != PHASE_PENDING:
        report(message, RULE_LATE_WRITE, "a finished receive was written at", offset)
    elif offset > message.capacity or length > message.capacity - offset:
        report(message, RULE_BOUNDS, "a write left its buffer, from", offset)
    elif offset % CHUNK_ALIGN != 0:
        report(message, RULE_ALIGNMENT, "a write began at", offset)
    else:
        for line in range(offset // CHUNK_ALIGN, (end + CHUNK_ALIGN - 1) // CHUNK_ALIGN):
            repeats = message.lines[line]
            if repeats and not may_repeat:
                report(message, RULE_ONCE, "a second write reached", line * CHUNK_ALIGN)
            message.lines[line] = True
        if end > message.length or not is_pattern(message.key, offset, source, length):
            report(message, RULE_BYTES, "wrong bytes were written at", offset)
        message.placed += 0 if repeats and may_repeat else length


cdef public void delivery_place(
    const Buffer* buffer, uint64_t offset, const char* source, size_t length
) noexcept nogil:
    check_write(<Message*>buffer.context, offset, source, length, False)


cdef public void delivery_write(
    DeliveryAudit* audit, uint32_t rkey, uint64_t address, const char* source, size_t length,
) noexcept nogil:
    cdef ListNode* node = audit.messages.last
    while (<Message*>node.owner).key != rkey // PORTS_MAX:
        node = node.previous
    (<Message*>node.owner).written = True
    if length != 0:
        check_write(<Message*>node.owner, address - CHUNK_ALIGN, source, length, True)


cdef bint is_whole(Message* message) noexcept nogil:
    if message.send == PHASE_ABSENT or message.receive == PHASE_ABSENT:
        return False
    if message.length > message.capacity:
        return False
    if message.memory != NULL and message.receive == PHASE_PENDING:
        if is_pattern(message.key, 0, message.memory, message.length):
            message.placed = message.length
    return message.placed == message.length


cdef inline bint may_fail_alone(const Message* message) noexcept nogil:
    # Whether the receive may fail although the send succeeds.
    return message.written and message.given_up


cdef public void delivery_send_done(Message* message, bint succeeded) noexcept nogil:
    cdef bint refused = message.receive == PHASE_FAILED and not may_fail_alone(message)
    if succeeded and (refused or not is_whole(message)):
        report(message, RULE_OUTCOME, "a send succeeded undelivered, of length", message.length)
    message.send = PHASE_SUCCEEDED if succeeded else PHASE_FAILED
    if message.source != NULL:
        list_remove(&message.audit.readable, &message.readable)
        explicit_bzero(message.source, message.length)
        free(message.source)
        message.source = NULL


cdef public void delivery_receive_done(
    Message* message, bint succeeded, uint64_t size
) noexcept nogil:
    if succeeded and (not is_whole(message) or size != message.length):
        report(message, RULE_OUTCOME, "a receive succeeded unfilled, reporting a size of", size)
    if not succeeded and message.send == PHASE_SUCCEEDED and not may_fail_alone(message):
        report(message, RULE_OUTCOME, "a receive failed though its send succeeded, of", size)
    message.receive = PHASE_SUCCEEDED if succeeded else PHASE_FAILED
    if message.memory == NULL:
        return
    cdef uint64_t end = min(message.length, message.capacity)
    if not is_zero(message.memory + message.capacity, GUARD_BYTES):
        report(message, RULE_BOUNDS, "a write left its buffer, at", message.capacity)
    elif not is_zero(message.memory + end, message.capacity - end):
        report(message, RULE_BYTES, "bytes were written past the message's end at", end)
    memset(message.memory, 0, message.capacity)


cdef public const Message* delivery_check_read(
    DeliveryAudit* audit, const char* payload, size_t length
) noexcept nogil:
    cdef ListNode* node = audit.readable.last
    cdef Message* message
    while node != NULL:
        message = <Message*>node.owner
        if (message.source <= payload
                and payload + length <= message.source + message.length - message.unready_bytes):
            list_remove(&audit.readable, node)
            list_append(&audit.readable, node, message)
            return message
        node = node.previous
    if rule_is_checked(audit.violations, RULE_LATE_READ):
        fault_set(
            &audit.violations.first, RULE_LATE_READ,
            "a chunk of %zu bytes came from memory that no unfinished send covers", length)
    return NULL


cdef public void delivery_check_finished(DeliveryAudit* audit) noexcept nogil:
    cdef Message* message = <Message*>list_first(&audit.messages)
    while message != NULL:
        if message.memory != NULL and message.receive != PHASE_PENDING:
            if not is_zero(message.memory, message.capacity + GUARD_BYTES):
                report(message, RULE_LATE_WRITE, "a finished receive was written after", 0)
        message = <Message*>list_next(&message.node)


cdef public void delivery_destroy(DeliveryAudit* audit) noexcept nogil:
    cdef Message* message
    while audit.messages.first != NULL:
        message = <Message*>list_pop(&audit.messages)
        list_remove(&audit.readable, &message.readable)
        free(message.source)
        free(message.lines)
        free(message.memory)
        free(message)
