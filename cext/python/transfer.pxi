# The binding's side of a request, and the memory that it pins.

from libc.stdlib cimport realloc

from cext.base.index cimport Entry, Index, index_add, index_last, index_remove

cdef struct Spare:
    # The memory that a request uses once its caller has taken the buffer back.
    char* data
    uint64_t size
    bint failed     # there was none for a part of the message


cdef void spare_write(
    Spare* spare, uint64_t capacity, uint64_t offset, const char* source, size_t length,
) noexcept nogil:
    # It grows with what arrives, so a receive that nobody answers costs none.
    cdef uint64_t size = min(max(offset + length, 2 * spare.size), capacity)
    cdef char* data
    if offset + length > spare.size and not spare.failed:
        data = <char*>realloc(spare.data, size)
        spare.failed = data == NULL
        if data != NULL:
            spare.data, spare.size = data, size
    if length != 0 and not spare.failed:
        memcpy(spare.data + offset, source, length)


cdef void place_in_spare(
    const core_api.Buffer* buffer, uint64_t offset, const char* source, size_t length,
) noexcept nogil:
    spare_write(<Spare*>buffer.context, buffer.length, offset, source, length)


@cython.no_gc
@cython.final
@cython.auto_pickle(False)
cdef class Transfer:
    # The caller makes it before it is posted, so as to hold it wherever Ctrl-C strikes. Its flow
    # keeps it until it has been settled.
    cdef core_api.Request* request     # NULL once settled
    cdef bint posted, grouped
    cdef int count
    cdef Py_buffer views[GROUP_MAX]
    cdef uint64_t sizes[GROUP_MAX]
    cdef Fault fault
    cdef tuple passages             # None if its buffers are plain
    cdef List waiters

    # For cancel.pxi
    cdef Spare spare
    cdef Entry tags[GROUP_MAX]
    cdef Index* unseen              # its flow's, while it is in that
    cdef uint64_t serial            # the order of a flow's receives
    cdef uint64_t highest           # of the serials with its tag in `unseen`, up to its own entry
    cdef bint movable               # a receive of one buffer on the host, which can take a copy
    cdef bint queued                # in a tag queue, as a receive, a post or both
    cdef ListNode as_receive, as_post
    cdef Transfer adopted           # the orphan that serves as this receive's post, if any
    cdef bint orphan, withdrawn     # the latter if the sender has forgotten it
    cdef uint64_t capacity          # an orphan's
    cdef ListNode idle_in_queue, idle_in_flow

    def __dealloc__(self):
        self.mark_seen()
        free(self.spare.data)

    @property
    def buffer(self):
        """That of a receive whose message could still be left to another; else None."""
        return <object>self.views[0].obj if self.movable and self.unseen != NULL else None

    cdef int pin(self, source, tag, bint writable, core_api.Buffer* buffer) except -1:
        cdef Py_buffer* view = &self.views[self.count]
        self.count += 1
        borrow(source, view, writable, "the buffer")
        memset(buffer, 0, sizeof(core_api.Buffer))
        buffer.data = <char*>view.buf
        buffer.length = view.len
        buffer.priority = PRIORITY_DEFAULT
        buffer.tag = self.tags[self.count - 1].key = tag_of(tag)
        if gpu_array(view) is not None:
            buffer.memory = packet.MEMORY_DEVICE
        return 0

    cdef void unpin(self) noexcept:
        cdef int i
        self.passages = None
        for i in range(self.count):
            PyBuffer_Release(&self.views[i])

    cdef void enter_index(self, Index* unseen) noexcept:
        cdef int i
        self.unseen = unseen
        for i in range(self.count):
            index_add(unseen, &self.tags[i], self.tags[i].key, <void*>self)

    cdef void return_to_index(self, Index* unseen) noexcept:
        # Later receives with its tag may be there already.
        cdef void* last = index_last(unseen, self.tags[0].key)
        self.highest = max(self.serial, (<Transfer>last).highest if last != NULL else 0)
        self.enter_index(unseen)

    cdef void leave_index(self) noexcept:
        cdef int i
        for i in range(self.count):
            index_remove(self.unseen, &self.tags[i])
        self.unseen = NULL

    cdef void mark_seen(self) noexcept:
        # Its result is final from now on.
        self.leave_index()
        self.unpin()

    cdef bint has_message(self) noexcept:
        # Or may yet get one. A message that was too large counts.
        return self.fault.code == OK or self.fault.code == faults.E_TOO_LARGE

    cdef bint is_finished(self, Core* core) noexcept:
        # With the engine locked.
        return not self.queued and is_done(core, &self.request)

    cdef void settle(self, Core* core) noexcept:
        # With the engine locked: if the request is done, takes its results and frees it.
        cdef core_api.Request* member = self.request
        cdef int i
        if member == NULL or not member.done:
            return
        if member.status != OK:
            core_api.core_explain(member, &self.fault)
            self.withdrawn = member.cancelling and member.status == faults.E_CANCELLED
        for i in range(self.count):
            self.sizes[i] = member.size
            member = member.next_in_group
        core_api.core_release(core, self.request)
        self.request = NULL
        if self.waiters.first != NULL:
            wake_waiters(core, &self.waiters)

    cdef object result(self):
        if self.grouped:
            return [self.sizes[i] for i in range(self.count)]
        return self.sizes[0]


cdef bint is_done(Core* core, void* context) noexcept nogil:
    cdef core_api.Request* request = (<core_api.Request**>context)[0]
    return request == NULL or request.done
