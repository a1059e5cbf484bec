# Waiting from an event loop: a descriptor that becomes readable when the engine has news.
#
# Nothing here drives the engine, so its thread stays asleep on the wire and answers at once.

from posix cimport unistd

from cext.runtime.engine cimport Alarm, engine_arm, engine_ring


cdef bint is_ready(Core* core, subject) noexcept:
    if type(subject) is Transfer:
        return is_done(core, &(<Transfer>subject).request)
    if type(subject) is Flow:
        return is_connected(core, &(<Flow>subject).flow)
    return can_accept(core, &(<Listener>subject).listener)


@cython.no_gc
@cython.final
@cython.auto_pickle(False)
cdef class Bell(Child):
    cdef Alarm alarm

    def __cinit__(self, Child beside not None):
        self.alarm.fd = -1
        self.alarm.fd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self.endpoint = beside.endpoint
        if not self.endpoint.closed:
            self.endpoint.enter()
            try:
                self.attach(beside.endpoint)
            finally:
                self.endpoint.leave()

    def __dealloc__(self):
        Bell.shut(self)
        if self.alarm.fd >= 0:
            unistd.close(self.alarm.fd)

    cdef int shut(self) except -1:
        if self.detach():
            engine_lock(self.endpoint.engine)
            engine_ring(self.endpoint.engine)   # which also takes this one off the engine's list
            engine_unlock(self.endpoint.engine, False)
        return 0

    def fileno(self):
        return self.alarm.fd

    def ready(self, list subjects):
        """Which transfers are done, flows open and listeners able to accept, as a flag for each.

        The descriptor becomes readable when that may have changed.
        """
        cdef Py_ssize_t i
        cdef bytearray flags = bytearray(b"\1") * len(subjects)
        cdef char* flag = flags
        cdef Core* core
        if self.endpoint.closed:
            return flags
        core = engine_lock(self.endpoint.engine)
        for i in range(len(subjects)):
            flag[i] = is_ready(core, subjects[i])
            if flag[i] and type(subjects[i]) is Transfer:
                (<Transfer>subjects[i]).settle(core)
        engine_arm(self.endpoint.engine, &self.alarm)
        engine_unlock(self.endpoint.engine, False)
        return flags
