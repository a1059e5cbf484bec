# Shared memory between two simulated hosts. The script opens each end when it likes.

from libc.stdlib cimport calloc, free
from libc.string cimport memcpy

from cext.core cimport mailbox_api
from cext.sim.events cimport events_add
from cext.sim.rng cimport rng_below

cdef struct MailboxEnd:
    mailbox_api.Receipt receipt
    char* memory                # that it reads
    hosts.SimHost* host
    MailboxEnd* other
    uint64_t session            # 0 unless it is open
    int64_t can_pull
    uint32_t refusals_percent


cdef bint pull_payload(void* owner, char* target, uint64_t address, size_t length) noexcept nogil:
    cdef MailboxEnd* end = <MailboxEnd*>owner
    if (end.other.host.state == hosts.HOST_GONE
            or rng_below(&end.host.fabric.rng, 100) < end.refusals_percent
            or audit.delivery_check_read(end.host.deliveries, <char*>address, length) == NULL):
        return False
    memcpy(target, <char*>address, length)
    return True


cdef void wake_other(void* owner) noexcept nogil:
    hosts.host_wake((<MailboxEnd*>owner).other.host)


cdef void on_hang_up(void* owner, void* subject) noexcept nogil:
    cdef MailboxEnd* end = <MailboxEnd*>owner
    if end.session != 0 and end.host.state != hosts.HOST_GONE and not end.host.stopped:
        mailbox_api.core_mailbox_hung_up(hosts.host_enter(end.host), end.session)
        hosts.host_exit(end.host)


cdef void close_end(void* owner) noexcept nogil:
    cdef MailboxEnd* end = <MailboxEnd*>owner
    cdef EventQueue* events = end.host.fabric.events
    end.session = 0
    events_add(events, events.now_ns + end.other.host.reaction_ns, on_hang_up, end.other, NULL)


cdef class SharedMemory:
    cdef MailboxEnd ends[2]
    cdef uint32_t size

    def __cinit__(
        self, Host first not None, Host second not None, uint32_t size, *, bint can_pull=True,
        refusals_percent=0,
    ):
        cdef Host host
        cdef int side
        if size < mailbox_api.FIFO_BYTES_MIN or size & (size - 1):
            raise ValueError("a FIFO's size is a power of two, and not too small")
        self.size = size
        for side, host in enumerate((first, second)):
            self.ends[side].memory = <char*>calloc(1, size)
            self.ends[side].host = &host.host
            self.ends[side].other = &self.ends[side if first is second else 1 - side]
            self.ends[side].can_pull = can_pull
            self.ends[side].refusals_percent = refusals_percent
            if self.ends[side].memory == NULL:
                raise MemoryError
        first.network.hosts.append(self)

    def __dealloc__(self):
        free(self.ends[0].memory)
        free(self.ends[1].memory)

    def open(self, int side, uint64_t session):
        cdef MailboxEnd* end = &self.ends[side & 1]
        cdef mailbox_api.MailboxEnds ends = mailbox_api.MailboxEnds(
            mailbox_api.fifo_at(&end.receipt, end.memory, self.size),
            mailbox_api.fifo_at(&end.other.receipt, end.other.memory, self.size),
            &end.other.can_pull, end, pull_payload, wake_other, close_end)
        if mailbox_api.core_open_mailbox(hosts.host_enter(end.host), session, &ends):
            end.session = session
        hosts.host_exit(end.host)
        return end.session != 0

    def scribble(self, int side, uint32_t offset, bytes content not None):
        """Overwrites part of the FIFO that this side reads."""
        if offset + len(content) > self.size:
            raise ValueError("that is outside the FIFO")
        memcpy(self.ends[side & 1].memory + offset, <char*>content, len(content))
        hosts.host_wake(self.ends[side & 1].host)
