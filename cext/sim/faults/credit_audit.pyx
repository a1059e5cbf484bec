from libc.stdlib cimport calloc, free

from cext.base.fault cimport fault_set
from cext.base.list cimport list_append, list_pop, list_remove
from cext.core.packet cimport KIND_CONTROL, Control, Data, Header, ahead
from cext.sim.violation cimport RULE_CREDIT, report_out_of_memory, rule_is_checked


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


cdef public void audit_arrival(
    CreditAudit* audit, const char* packet, size_t length
) noexcept nogil:
    if length < sizeof(Header) + sizeof(Control) or (<Header*>packet).kind != KIND_CONTROL:
        return
    if not rule_is_checked(audit.violations, RULE_CREDIT):
        return
    cdef const Control* control = <const Control*>(packet + sizeof(Header))
    cdef Account* account = account_of(audit, control.reply_session)
    if account != NULL and ahead(control.grant - audit.origin, account.granted) > 0:
        account.granted = control.grant - audit.origin


cdef public void audit_chunk(CreditAudit* audit, const char* packet) noexcept nogil:
    if not rule_is_checked(audit.violations, RULE_CREDIT):
        return
    cdef uint32_t sequence = (<const Data*>(packet + sizeof(Header))).sequence
    cdef Account* account = account_of(audit, (<const Header*>packet).session)
    if account == NULL or account.seen[sequence % SEQUENCE_SPAN] == <uint64_t>sequence + 1:
        return
    account.seen[sequence % SEQUENCE_SPAN] = <uint64_t>sequence + 1
    account.spent += 1
    if ahead(account.spent, account.granted) > 0:
        fault_set(
            &audit.violations.first, RULE_CREDIT, "chunk %u of a session was sent on a grant of %u",
            account.spent, account.granted)


cdef public void audit_destroy(CreditAudit* audit) noexcept nogil:
    while audit.accounts.first != NULL:
        free(list_pop(&audit.accounts))
