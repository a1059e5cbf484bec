# Lists of those who wait for a request, flow or listener, without a thread of their own.

cdef struct Waiter:
    # Moved only with the engine locked.
    ListNode link
    List* list      # the one that it is in, or NULL
    List* woken     # where it goes when its subject changes
    void* owner


cdef inline void move_waiter(Waiter* waiter, List* target) noexcept nogil:
    list_remove(waiter.list, &waiter.link)
    waiter.list = target
    if target != NULL:
        list_append(target, &waiter.link, waiter)


cdef void wake_waiters(Core* core, void* context) noexcept nogil:
    cdef List* waiters = <List*>context
    cdef Waiter* waiter
    core_note_event(core)
    while waiters.first != NULL:
        waiter = <Waiter*>list_first(waiters)
        move_waiter(waiter, waiter.woken)


cdef void notify_waiters(Core* core, core_api.Request* request) noexcept nogil:
    wake_waiters(core, <List*>request.context)
