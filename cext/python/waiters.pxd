# A way to wait for a request, flow or listener without blocking a thread.
#
# Each of those keeps a list of its waiters. When it changes, the core moves every waiter to the
# `woken` list of the waiter's owner, which then has to look only at what has changed. Call
# everything here with the engine locked.

from cext.base.list cimport List, ListNode, list_append, list_first, list_remove
from cext.core.api cimport Core, Request, core_note_event

cdef struct Waiter:
    ListNode node
    List* list      # the list that the waiter is in now, or NULL
    List* woken     # the list that it moves to when its subject changes
    void* owner


cdef inline void move_waiter(Waiter* waiter, List* target) noexcept nogil:
    # A `target` of NULL leaves the waiter in no list.
    list_remove(waiter.list, &waiter.node)
    waiter.list = target
    if target != NULL:
        list_append(target, &waiter.node, waiter)


cdef inline void wake_waiters(Core* core, void* context) noexcept nogil:
    # `context` is the list of waiters, so that this can be the function of a Callback.
    cdef List* waiters = <List*>context
    cdef Waiter* waiter
    core_note_event(core)
    while waiters.first != NULL:
        waiter = <Waiter*>list_first(waiters)
        move_waiter(waiter, waiter.woken)


cdef inline void wake_request_waiters(Core* core, Request* request) noexcept nogil:
    wake_waiters(core, request.context)
