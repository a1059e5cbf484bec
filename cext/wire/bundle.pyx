from libc.errno cimport errno
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.stdio cimport snprintf
from libc.stdlib cimport calloc, free
from libc.string cimport memset, strerror
from posix.unistd cimport close

from cext.base.fault cimport E_DEVICE, E_MEMORY, OK, fault_set
from cext.base.log cimport LOG_WARN, log_write
from cext.base.threads cimport atomic_get, atomic_set
from cext.core.api cimport OUTAGE_BYTES, Config, Core, core_note_event, core_port_has_work
from cext.core.packet cimport PORTS_MAX
from cext.core.pipe_api cimport core_port_died
from cext.wire.dead_port cimport dead_port_transmit
from cext.wire.interface cimport MemoryRange, Registration
from cext.wire.sockets cimport (
    EPOLL_CLOEXEC, EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLLIN, epoll_create1, epoll_ctl, epoll_event)

cdef enum:
    LOOK_NS = 1000000           # between looks at an idle spare; far below a failover's pause
    IDLE_NS = 20000000          # a spare that has carried nothing for this long is idle

cdef struct Member:
    int64_t dead                # atomic
    bint idle
    int64_t busy_ns             # when it last had anything to do
    uint64_t flush_ticket       # its own, of the latest flush

cdef struct Bundle:
    Wire wire
    Wire* wires[PORTS_MAX + 1]
    Member members[PORTS_MAX]
    uint32_t count
    uint32_t alive
    int64_t next_look_ns
    bint has_received           # since it was last armed
    uint64_t flush_ticket       # of the latest flush


# ---- A pass

cdef inline void note_busy(Member* member, const Core* core) noexcept nogil:
    member.idle = False
    member.busy_ns = core.now_ns


cdef void on_death(Bundle* bundle, Wire* wire, Core* core, const Fault* fault) noexcept nogil:
    atomic_set(&bundle.members[wire.port].dead, True)
    bundle.alive -= 1
    epoll_ctl(bundle.wire.fd, EPOLL_CTL_DEL, wire.fd, NULL)
    snprintf(core.outages[wire.port], OUTAGE_BYTES, "%.*s", OUTAGE_BYTES - 1, fault.text)
    core_port_died(core, wire.port)
    core_note_event(core)           # flushes no longer wait for it
    if bundle.alive != 0 and not atomic_get(&wire.condemned):
        log_write(LOG_WARN, "%s; %s goes on with its other ports", fault.text, core.config.name)


cdef void add_up(Bundle* bundle) noexcept nogil:
    # Every live wire takes part in every flush, and finishes them in order.
    cdef uint64_t unfinished = 0
    cdef uint32_t port
    bundle.wire.queue_pairs = bundle.wire.send_errors = 0
    for port in range(bundle.count):
        bundle.wire.queue_pairs += bundle.wires[port].queue_pairs
        bundle.wire.send_errors += bundle.wires[port].send_errors
        if not bundle.members[port].dead:
            unfinished = max(
                unfinished, bundle.members[port].flush_ticket - bundle.wires[port].flushed)
    if bundle.alive != 0:
        bundle.wire.flushed = max(bundle.wire.flushed, bundle.flush_ticket - unfinished)


cdef int bundle_receive(Wire* base, Core* core, Fault* fault) noexcept nogil:
    cdef Bundle* bundle = <Bundle*>base
    cdef bint looking = core.now_ns >= bundle.next_look_ns
    cdef Fault cause
    cdef Member* member
    cdef Wire* wire
    cdef uint32_t port
    cdef int count
    cdef int total = 0
    if looking:
        bundle.next_look_ns = core.now_ns + LOOK_NS
    for port in range(bundle.count):
        member = &bundle.members[port]
        wire = bundle.wires[port]
        if member.dead or (member.idle and not looking):
            continue
        member.idle = looking and wire.is_spare and core.now_ns - member.busy_ns > IDLE_NS
        if member.idle and wire.arm != NULL:
            wire.arm(wire)
        wire.woke_ns = atomic_get(&base.woke_ns)
        count = wire.receive(wire, core, &cause)
        if count < 0:
            on_death(bundle, wire, core, &cause)
        elif count > 0:
            note_busy(member, core)
        total += max(count, -count)
    add_up(bundle)
    if bundle.alive == 0:
        fault[0] = cause
        return -1
    bundle.has_received |= total != 0
    return total


cdef int bundle_transmit(Wire* base, Core* core, Fault* fault) noexcept nogil:
    cdef Bundle* bundle = <Bundle*>base
    cdef Member* member
    cdef uint32_t port
    cdef int count
    cdef int total = 0
    for port in range(bundle.count):
        member = &bundle.members[port]
        if member.dead:
            total += dead_port_transmit(core, port)
        elif not member.idle or core_port_has_work(core, port):
            count = bundle.wires[port].transmit(bundle.wires[port], core, fault)
            if count < 0:
                return count
            if count > 0:
                note_busy(member, core)
            total += count
    return total


cdef void bundle_arm(Wire* base) noexcept nogil:
    cdef Bundle* bundle = <Bundle*>base
    cdef Wire* wire
    cdef uint32_t port
    if not bundle.has_received:
        bundle.next_look_ns = 0     # an idle spare may be what ended the last sleep
    bundle.has_received = False
    for port in range(bundle.count):
        wire = bundle.wires[port]
        if wire.arm != NULL and not bundle.members[port].dead and not bundle.members[port].idle:
            wire.arm(wire)


# ---- Memory

cdef void bundle_deregister(Wire* base, Registration* registration) noexcept nogil:
    cdef Bundle* bundle = <Bundle*>base
    cdef uint32_t port
    for port in range(bundle.count):
        bundle.wires[port].deregister_memory(bundle.wires[port], registration)


cdef int bundle_register(
    Wire* base, const MemoryRange* memory, Registration* registration, Fault* fault,
) noexcept nogil:
    # A spare is registered with now, because that would take too long once it was needed. But one
    # that has never been needed is given up sooner than fail a job.
    cdef Bundle* bundle = <Bundle*>base
    cdef Wire* wire
    cdef Fault cause
    cdef uint32_t port
    for port in range(bundle.count):
        wire = bundle.wires[port]
        if (atomic_get(&bundle.members[port].dead) or atomic_get(&wire.condemned)
                or wire.register_memory(wire, memory, registration, &cause) == OK):
            continue
        if not wire.is_spare or atomic_get(&wire.has_piped):
            bundle_deregister(base, registration)
            fault[0] = cause
            return fault.code
        atomic_set(&wire.condemned, True)
        log_write(LOG_WARN, "%s will not fail over to %s", base.config.name, cause.text)
    return OK


cdef int bundle_flush(
    Wire* base, const char* address, const Registration* registration, uint64_t* ticket,
    Fault* fault,
) noexcept nogil:
    # A read orders only the writes of its own NIC, so each port is asked for one.
    cdef Bundle* bundle = <Bundle*>base
    cdef Member* member
    cdef Wire* wire
    cdef uint32_t port
    bundle.flush_ticket += 1
    ticket[0] = bundle.flush_ticket
    for port in range(bundle.count):
        member = &bundle.members[port]
        wire = bundle.wires[port]
        if member.dead:
            continue
        if wire.flush(wire, address, registration, &member.flush_ticket, fault) != OK:
            return fault.code
        member.idle &= member.flush_ticket == wire.flushed
    add_up(bundle)
    return OK


# ---- Life cycle

cdef public bint bundle_can_spare(const Wire* first, const Wire* spare) noexcept nogil:
    return (
        spare.config.packet_bytes >= first.config.packet_bytes
        and spare.config.copy_bytes >= first.config.copy_bytes
        and spare.config.pipe_depth >= first.config.pipe_depth
        and spare.config.pipe_chunks >= first.config.pipe_chunks)


cdef void lower_limits(Config* config, const Config* other) noexcept nogil:
    config.packet_bytes = min(config.packet_bytes, other.packet_bytes)
    config.copy_bytes = min(config.copy_bytes, other.copy_bytes)
    config.capacity = min(config.capacity, other.capacity)
    config.burst_max = min(config.burst_max, other.burst_max)
    config.pipes_total = min(config.pipes_total, other.pipes_total)
    config.pipes_per_peer = min(config.pipes_per_peer, other.pipes_per_peer)
    config.pipe_depth = min(config.pipe_depth, other.pipe_depth)
    config.pipe_chunks = min(config.pipe_chunks, other.pipe_chunks)
    config.pipe_capacity = min(config.pipe_capacity, other.pipe_capacity)


cdef void close_all(Wire** wires, uint32_t count) noexcept nogil:
    cdef uint32_t port
    for port in range(count):
        wires[port].close(wires[port])


cdef void bundle_close(Wire* base) noexcept nogil:
    close_all((<Bundle*>base).wires, (<Bundle*>base).count)
    if base.fd >= 0:
        close(base.fd)
    free(base)


cdef bint watch_all(Bundle* bundle) noexcept nogil:
    cdef epoll_event event
    cdef uint32_t port
    memset(&event, 0, sizeof(event))
    event.events = EPOLLIN
    bundle.wire.fd = epoll_create1(EPOLL_CLOEXEC)
    for port in range(bundle.count):
        if bundle.wire.fd < 0 or epoll_ctl(
                bundle.wire.fd, EPOLL_CTL_ADD, bundle.wires[port].fd, &event) != 0:
            return False
    return True


cdef public int bundle_open(
    Wire** wires, int count, int striped, Wire** wire, Fault* fault,
) noexcept nogil:
    cdef Bundle* bundle = <Bundle*>calloc(1, sizeof(Bundle))
    cdef int port
    if bundle == NULL:
        close_all(wires, count)
        return fault_set(fault, E_MEMORY, "out of memory for an engine's ports")
    cdef Wire* base = &bundle.wire
    base.config = wires[0].config
    bundle.count = bundle.alive = count
    for port in range(count):
        bundle.wires[port] = wires[port]
        wires[port].port = port
        wires[port].siblings = bundle.wires
        wires[port].is_spare = port >= striped
        if port < striped:
            lower_limits(&base.config, &wires[port].config)
    base.receive = bundle_receive
    base.transmit = bundle_transmit
    base.arm = bundle_arm
    base.close = bundle_close
    if wires[0].register_memory != NULL:
        base.register_memory = bundle_register
        base.deregister_memory = bundle_deregister
        base.flush = bundle_flush
    if not watch_all(bundle):
        fault_set(fault, E_DEVICE, "cannot watch an engine's ports: %s", strerror(errno))
        bundle_close(base)
        return fault.code
    add_up(bundle)
    wire[0] = base
    return OK
