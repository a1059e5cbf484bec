from libc.stdlib cimport calloc, free

from cext.base.fault cimport fault_set
from cext.base.list cimport list_append, list_pop, list_remove
from cext.core.packet cimport KIND_CONTROL, Control, Data, Header, ahead
from cext.sim.faults.verdict cimport RULE_CREDIT, verdict_out_of_memory, verdict_wants


cdef Account* account_of(CreditAudit* audit, uint64_t session) noexcept nogil:
    cdef ListNode* link = audit.accounts.last
    cdef Account* account
    while link != NULL and (<Account*>link.owner).session != session:
        link = link.previous
    if link != NULL:
        account = <Account*>link.owner
        list_remove(&audit.accounts, link)
    else:
        account = <Account*>calloc(1, sizeof(Account))
        if account == NULL:
            verdict_out_of_memory(audit.verdict)
            return NULL
        account.session = session
    list_append(&audit.accounts, &account.link, account)
    return account


cdef public void audit_arrival(
    CreditAudit* audit, const char* packet, size_t length
) noexcept nogil:
    if length < sizeof(Header) + sizeof(Control) or (<Header*>packet).kind != KIND_CONTROL:
        return
    if not verdict_wants(audit.verdict, RULE_CREDIT):
        return
    cdef const Control* control = <const Control*>(packet + sizeof(Header))
    cdef Account* account = account_of(audit, control.reply_session)
    if account != NULL and ahead(control.grant - audit.origin, account.granted) > 0:
        account.granted = control.grant - audit.origin


cdef public void audit_chunk(CreditAudit* audit, const char* packet) noexcept nogil:
    if not verdict_wants(audit.verdict, RULE_CREDIT):
        return
    cdef uint32_t sequence = (<const Data*>(packet + sizeof(Header))).sequence
    cdef Account* account = account_of(audit, (<const Header*>packet).session)
    if account == NULL or account.seen[sequence % SEQUENCE_SPAN] == <uint64_t>sequence + 1:
        return
    account.seen[sequence % SEQUENCE_SPAN] = <uint64_t>sequence + 1
    account.spent += 1
    if ahead(account.spent, account.granted) > 0:
        fault_set(
            &audit.verdict.breach, RULE_CREDIT, "chunk %u of a session was sent on a grant of %u",
            account.spent, account.granted)


cdef public void audit_destroy(CreditAudit* audit) noexcept nogil:
    while audit.accounts.first != NULL:
        free(list_pop(&audit.accounts))
