# Waiting from an event loop: a descriptor that becomes readable when the engine has news.
#
# Nothing here drives the engine, so its thread stays asleep on the wire and answers at once. Each
# subject has a list of waiters, which the core wakes, so only what has changed is looked at.

from cext.engine.engine cimport EventFd, engine_arm_eventfd, engine_signal_eventfds
from posix cimport unistd


cdef List* waiters_of(subject) noexcept:
    # With the engine locked, for a subject that is not ready. Has the core wake them.
    cdef core_api.Request* request
    cdef core_api.Callback* callback
    cdef List* waiters
    if type(subject) is Transfer:
        request, waiters = (<Transfer>subject).request, &(<Transfer>subject).waiters
        if request != NULL:
            request.notify = notify_waiters
            request.context = waiters
        return waiters
    if type(subject) is Flow:
        callback, waiters = &(<Flow>subject).bell, &(<Flow>subject).waiters
        (<Flow>subject).flow.on_open = callback
    else:
        callback, waiters = &(<Listener>subject).bell, &(<Listener>subject).waiters
        (<Listener>subject).listener.on_flow = callback
    callback.function = wake_waiters
    callback.context = waiters
    return waiters


cdef bint is_ready(Core* core, subject) noexcept:
    if type(subject) is Transfer:
        (<Transfer>subject).settle(core)
        return (<Transfer>subject).is_finished(core)
    if type(subject) is Flow:
        return is_connected(core, &(<Flow>subject).flow)
    return can_accept(core, &(<Listener>subject).listener)


@cython.no_gc
@cython.final
@cython.auto_pickle(False)
cdef class Subscription:
    cdef Waiter waiter
    cdef object subject


@cython.no_gc
@cython.final
@cython.auto_pickle(False)
cdef class Bell(Child):
    cdef EventFd alarm
    cdef dict subscriptions     # by subject
    cdef List woken
    cdef List found             # ready when last looked at; the core leaves these alone
    cdef bint is_open

    def __cinit__(self, Child beside not None):
        self.alarm.fd = -1
        self.subscriptions = {}
        self.alarm.fd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self.endpoint = beside.endpoint
        if not self.endpoint.closed:
            self.endpoint.enter()
            try:
                self.attach(beside.endpoint)
                self.is_open = True
            finally:
                self.endpoint.leave()

    def __dealloc__(self):
        Bell.shut(self)
        if self.alarm.fd >= 0:
            unistd.close(self.alarm.fd)

    cdef int shut(self) except -1:
        self.is_open = False
        if self.detach():
            engine_lock(self.endpoint.engine)
            for subscription in self.subscriptions.values():
                move_waiter(&(<Subscription>subscription).waiter, NULL)
            engine_signal_eventfds(self.endpoint.engine)   # which also takes this one off the engine's list
            engine_unlock(self.endpoint.engine)
        return 0

    def fileno(self):
        return self.alarm.fd

    cdef bint look_at(self, Core* core, Waiter* waiter) noexcept:
        cdef bint ready = is_ready(core, <object>waiter.owner)
        move_waiter(waiter, &self.found if ready else waiters_of(<object>waiter.owner))
        return ready

    cdef void arm_and_unlock(self) noexcept:
        engine_arm_eventfd(self.endpoint.engine, &self.alarm)
        if self.woken.first != NULL or self.endpoint.queues_due.first != NULL:
            engine_signal_eventfds(self.endpoint.engine)
        engine_unlock(self.endpoint.engine)

    def watch(self, subject):
        """Whether a transfer is done, a flow open or a listener able to accept.

        Until `forget`, the descriptor becomes readable when it may be so.
        """
        cdef Subscription subscription = Subscription.__new__(Subscription)
        subscription.subject = subject
        subscription.waiter.owner, subscription.waiter.woken = <void*>subject, &self.woken
        subscription = self.subscriptions.setdefault(subject, subscription)
        if not self.is_open:
            return True
        ready = self.look_at(engine_lock(self.endpoint.engine), &subscription.waiter)
        self.arm_and_unlock()
        return ready

    def forget(self, subject):
        cdef Subscription subscription = self.subscriptions.pop(subject, None)
        if subscription is not None and self.is_open and self.endpoint.try_enter():
            engine_lock(self.endpoint.engine)
            move_waiter(&subscription.waiter, NULL)
            engine_unlock(self.endpoint.engine)
            self.endpoint.leave()

    def ready(self):
        """The watched subjects that are ready."""
        cdef list subjects = []
        cdef Waiter* waiter
        if self.is_open and self.endpoint.try_enter():
            try:
                advance_due_queues(self.endpoint)
            finally:
                self.endpoint.leave()
        if not self.is_open:
            return list(self.subscriptions)
        cdef Core* core = engine_lock(self.endpoint.engine)
        cdef bint closing = core.closing.code != OK
        while self.found.first != NULL:
            move_waiter(<Waiter*>list_first(&self.found), &self.woken)
        while self.woken.first != NULL:
            self.look_at(core, <Waiter*>list_first(&self.woken))
        self.arm_and_unlock()
        if closing:
            return list(self.subscriptions)
        waiter = <Waiter*>list_first(&self.found)
        while waiter != NULL:
            subjects.append(<object>waiter.owner)
            waiter = <Waiter*>list_next(&waiter.link)
        return subjects
