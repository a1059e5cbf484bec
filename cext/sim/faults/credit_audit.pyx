from libc.stdlib cimport calloc, free

from cext.base.fault cimport Fault, fault_set
from cext.base.list cimport list_append, list_pop, list_remove
from cext.core.packet cimport (
    CHUNK_ALIGN, CREDIT_BYTES, DATA_HEADER_BYTES, FLAG_CANCELLED, FLAG_MOVED, KIND_CONTROL,
    KIND_HELLO, KIND_WELCOME, MEMORY_PLAIN, Control, Data, Header, Hello, ahead, header_port,
    hello_bytes, pair_of)
from cext.sim.violation cimport RULE_CREDIT, RULE_WIRE, report_out_of_memory, rule_is_checked


cdef Account* account_of(CreditAudit* audit, uint64_t session) noexcept nogil:
    cdef ListNode* node = audit.accounts.last
    cdef Account* account
    while node != NULL and (<Account*>node.owner).session != session:
        node = node.previous
    if node != NULL:
        account = <Account*>node.owner
        list_remove(&audit.accounts, node)
    else:
        account = <Account*>calloc(1, sizeof(Account))
        if account == NULL:
            report_out_of_memory(audit.violations)
            return NULL
        account.session = session
    list_append(&audit.accounts, &account.node, account)
    return account


cdef void note_hello(CreditAudit* audit, const Hello* hello) noexcept nogil:
    cdef const Config* config = audit.config
    cdef Account* account = account_of(audit, hello.session)
    if account == NULL:
        return
    account.copy_bytes = min(
        hello.copy_bytes, config.copy_bytes, hello.packet_bytes - DATA_HEADER_BYTES,
        config.packet_bytes - DATA_HEADER_BYTES)
    account.credit_bytes = account.copy_bytes - account.copy_bytes % CHUNK_ALIGN
    if config.pipes_per_peer != 0:
        account.credit_bytes = min(account.credit_bytes, <uint32_t>CREDIT_BYTES)


cdef void note_grant(CreditAudit* audit, uint32_t pair, const Control* control) noexcept nogil:
    cdef Account* account = account_of(audit, control.reply_session)
    cdef uint32_t granted = control.grant - audit.config.origin
    if account != NULL and ahead(granted, account.granted[pair]) > 0:
        account.granted[pair] = granted


cdef public void audit_arrival(
    CreditAudit* audit, uint32_t port, const char* packet, size_t length
) noexcept nogil:
    cdef const Header* header = <const Header*>packet
    if not rule_is_checked(audit.violations, RULE_CREDIT):
        return
    if length >= sizeof(Header) + sizeof(Control) and header.kind == KIND_CONTROL:
        note_grant(
            audit, pair_of(port, header_port(header) % PORTS_MAX), <const Control*>(header + 1))
    elif length >= sizeof(Header) + hello_bytes(1) and header.kind in (KIND_HELLO, KIND_WELCOME):
        note_hello(audit, <const Hello*>(header + 1))


cdef public void audit_chunk(CreditAudit* audit, const Packet* packet) noexcept nogil:
    if not rule_is_checked(audit.violations, RULE_CREDIT):
        return
    cdef const Header* header = <const Header*>packet.header
    cdef const Data* data = <const Data*>(header + 1)
    cdef Account* account = account_of(audit, header.session)
    cdef Fault* fault = &audit.violations.first
    if account == NULL:
        return
    cdef uint32_t pair = data.delay_ns if header.flags & FLAG_MOVED else packet.route.pair
    cdef uint32_t place = data.sequence % SEQUENCE_SPAN
    cdef uint32_t cost = data.offset if header.flags & FLAG_CANCELLED else max(
        1u, (packet.payload_bytes + account.credit_bytes - 1) // account.credit_bytes)
    if account.seen[place] != <uint64_t>data.sequence + 1:
        account.seen[place] = <uint64_t>data.sequence + 1
        account.costs[place] = cost
        account.spent[pair] += cost
    if cost != account.costs[place]:
        fault_set(
            fault, RULE_CREDIT, "a chunk that cost %u credits went again at a cost of %u",
            account.costs[place], cost)
    elif ahead(account.spent[pair], account.granted[pair]) > 0:
        fault_set(
            fault, RULE_CREDIT, "%u credits of a route were spent on a grant of %u",
            account.spent[pair], account.granted[pair])
    elif packet.payload_bytes > account.copy_bytes and (
            packet.qp == NULL or MEMORY_PLAIN in (packet.memory, packet.remote_memory)):
        fault_set(
            fault, RULE_WIRE, "a chunk of %u bytes must be copied, but one end copies only %u",
            packet.payload_bytes, account.copy_bytes)


cdef public void audit_destroy(CreditAudit* audit) noexcept nogil:
    while audit.accounts.first != NULL:
        free(list_pop(&audit.accounts))
