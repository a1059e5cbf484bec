from libc.stdlib cimport calloc, free
from libc.string cimport memcpy, memset

from cext.base.fault cimport Fault
from cext.base.list cimport ListNode, list_append, list_insert, list_pop
from cext.core.api cimport (
    NEVER, Arrival, Packet, core_add_port, core_advance, core_create, core_deadline, core_departed,
    core_destroy, core_dispatch, core_is_drained, core_leave, core_receive, core_shutdown,
    core_transmit)
from cext.core.packet cimport Address
from cext.core.pipe_api cimport core_dma_pending, core_port_died
from cext.engine.loop cimport Pass, loop_control_first, loop_pass, loop_transmit
from cext.sim.events cimport events_add, events_run
from cext.sim.faults.assertions cimport assertions_collect
from cext.sim.faults.credit_audit cimport audit_arrival, audit_chunk, audit_destroy
from cext.sim.faults.delivery_audit cimport delivery_check_read
from cext.sim.faults.fabric cimport (
    Datagram, fabric_datagram, fabric_discard, fabric_send, host_address, host_number)
from cext.sim.faults.rc_nic cimport (
    OPCODE_DATAGRAM, OPCODE_PLACED, nic_arrive, nic_destroy, nic_fail, nic_report, nic_send,
    nic_take_commands, report_misuse)
from cext.sim.rng cimport rng_below
from cext.sim.violation cimport OVERDUE_PASSES_MAX, report_out_of_memory
from cext.wire.dead_port cimport dead_port_transmit

cdef enum:
    BURST_MAX = 100000      # packets from one pass; more means that the core will never stop
    LINGER_NS = 1000000000  # the most that core/api.pxd asks for

cdef struct Departure:
    ListNode node
    uint32_t ticket
    int64_t left_ns
    bint has_left


cdef inline int64_t clock_at(const SimHost* host, int64_t time_ns) noexcept nogil:
    return host.clock_offset_ns + time_ns + <int64_t>(time_ns * host.clock_drift)


cdef void wake_within(SimHost* host, int64_t wait_ns) noexcept nogil:
    cdef int64_t at_ns = host.fabric.events.now_ns + wait_ns
    if at_ns + host.lateness_ns < host.wake_ns:
        if host.lateness_ns != 0:
            at_ns += rng_below(&host.fabric.rng, host.lateness_ns)
        host.wake_ns = at_ns
        events_add(host.fabric.events, at_ns, on_wake, host, NULL)


cdef void react(SimHost* host) noexcept nogil:
    host.unwatched_ns = min(host.unwatched_ns, host.fabric.events.now_ns)
    wake_within(host, host.reaction_ns)


cdef int64_t reported_time(const SimHost* host, int64_t time_ns) noexcept nogil:
    return clock_at(host, time_ns) if host.timestamps else host.core.now_ns


cdef int64_t doubt(const SimHost* host) noexcept nogil:
    # Without timestamps, all that a pass finds may be as old as the oldest of it.
    return 0 if host.timestamps else host.core.now_ns - clock_at(host, host.unwatched_ns)


cdef void on_arrival(void* context, Datagram* datagram) noexcept nogil:
    cdef SimPort* port = <SimPort*>context
    cdef SimHost* host = port.host
    cdef bint piped = datagram.opcode != OPCODE_DATAGRAM
    cdef bint has_room = port.arrival_counts[piped] < (
        host.core.config.pipe_capacity if piped else host.core.config.capacity)
    if not (nic_arrive(&port.nic, datagram, has_room) if piped else has_room):
        host.overflows += not piped
        fabric_discard(host.fabric, datagram)
        return
    list_insert(
        &host.arrivals, host.arrivals.last if piped or host.keeps_order else NULL, &datagram.queued,
        datagram)
    datagram.receiver = port
    port.arrival_counts[piped] += 1
    react(host)


cdef void on_nic_completion(void* context) noexcept nogil:
    wake_within(<SimHost*>context, (<SimHost*>context).reaction_ns)


cdef void on_departure(void* owner, void* subject) noexcept nogil:
    cdef SimPort* port = <SimPort*>owner
    (<Departure*>subject).has_left = True
    port.queued -= 1
    react(port.host)


cdef void take_arrivals(SimHost* host) noexcept nogil:
    cdef Arrival arrival
    cdef Datagram* datagram
    memset(&arrival, 0, sizeof(arrival))
    while host.arrivals.first != NULL:
        datagram = <Datagram*>list_pop(&host.arrivals)
        arrival.port = (<SimPort*>datagram.receiver).nic.port
        arrival.bytes = datagram.bytes
        arrival.length = datagram.length + datagram.placed_bytes
        arrival.placed = datagram.opcode == OPCODE_PLACED
        arrival.pipe = datagram.pipe
        arrival.marked = datagram.marked
        arrival.arrived_ns = reported_time(host, datagram.arrived_ns)
        arrival.doubt_ns = doubt(host)
        host_address(datagram.source, &arrival.source)
        audit_arrival(&host.audit, arrival.port, datagram.bytes, datagram.length)
        core_receive(host.core, &arrival)
        fabric_discard(host.fabric, datagram)


cdef void report_departures(SimPort* port) noexcept nogil:
    cdef SimHost* host = port.host
    cdef Departure* departure
    while port.departures.first != NULL and (<Departure*>port.departures.first.owner).has_left:
        departure = <Departure*>list_pop(&port.departures)
        core_departed(
            host.core, port.nic.port, departure.ticket, reported_time(host, departure.left_ns),
            doubt(host))
        free(departure)


cdef void send_packet(SimPort* port, const Packet* packet) noexcept nogil:
    cdef SimHost* host = port.host
    cdef uint32_t length = packet.header_bytes + packet.payload_bytes
    if length > host.core.config.packet_bytes or (
            packet.qp == NULL and packet.path >= host.core.config.paths):
        report_misuse(
            &port.nic, "made a packet too large for its wire, or for a path that it lacks")
    if packet.is_data:
        audit_chunk(&host.audit, packet)
    if packet.qp != NULL:
        nic_send(&port.nic, packet)
        return
    cdef Datagram* datagram = fabric_datagram(
        host.fabric, port.nic.number, host_number(&packet.to), packet.path, length)
    if datagram == NULL:
        return
    memcpy(datagram.bytes, packet.header, packet.header_bytes)
    if packet.payload_bytes > 0:
        if delivery_check_read(host.deliveries, packet.payload, packet.payload_bytes) != NULL:
            memcpy(datagram.bytes + packet.header_bytes, packet.payload, packet.payload_bytes)
        else:
            memset(datagram.bytes + packet.header_bytes, 0, packet.payload_bytes)
    cdef int64_t left_ns = fabric_send(host.fabric, datagram)
    port.slots_free_ns[port.next_slot] = left_ns
    port.next_slot = (port.next_slot + 1) % SEND_SLOTS
    if not packet.is_data:
        return
    cdef Departure* departure = <Departure*>calloc(1, sizeof(Departure))
    if departure == NULL:
        report_out_of_memory(&host.fabric.events.violations)
        return
    departure.ticket = packet.ticket
    departure.left_ns = left_ns
    list_append(&port.departures, &departure.node, departure)
    events_add(host.fabric.events, left_ns, on_departure, port, departure)
    port.queued += 1
    host.queued_max = max(host.queued_max, port.queued)


cdef int wire_receive(Wire* wire, Core* core, Fault* fault) noexcept nogil:
    cdef SimHost* host = <SimHost*>wire
    cdef SimPort* port
    cdef uint32_t index
    cdef int count = 0
    take_arrivals(host)
    for index in range(host.port_count):
        port = &host.ports[index]
        count += port.arrival_counts[False] + port.arrival_counts[True]
        port.arrival_counts[False] = port.arrival_counts[True] = 0
        report_departures(port)
        if not port.nic.failed:
            nic_report(&port.nic)
    host.unwatched_ns = NEVER
    return count


cdef int transmit_by(SimPort* port, Core* core) noexcept nogil:
    cdef SimHost* host = port.host
    cdef Packet packet
    cdef int count
    cdef int64_t wait_ns
    if port.nic.failed:
        return dead_port_transmit(core, port.nic.port)
    for count in range(BURST_MAX):
        wait_ns = port.slots_free_ns[port.next_slot] - host.fabric.events.now_ns
        if wait_ns > 0:
            wake_within(host, wait_ns)
        if wait_ns > 0 or not core_transmit(core, port.nic.port, &packet):
            nic_take_commands(&port.nic)
            return count
        send_packet(port, &packet)
    return BURST_MAX


cdef int wire_transmit(Wire* wire, Core* core, Fault* fault) noexcept nogil:
    # Unlike a real wire, this sends all that it has room for, so one call is always enough. What
    # one port does can give another work, so several ports take turns until a whole round is idle.
    cdef SimHost* host = <SimHost*>wire
    cdef uint32_t index = 0
    cdef uint32_t idle = 0
    cdef int count
    cdef int total = 0
    while idle < (2 * host.port_count - 1) and total < BURST_MAX:
        count = transmit_by(&host.ports[index % host.port_count], core)
        idle = 1 if count != 0 else idle + 1
        total += count
        index += 1
    if total >= BURST_MAX:
        report_misuse(&host.ports[0].nic, "never runs out of packets")
    return total


cdef void sleep_to_deadline(SimHost* host) noexcept nogil:
    cdef int64_t deadline_ns = core_deadline(host.core)
    cdef int64_t wait_ns = deadline_ns - host.core.now_ns
    host.overdue_passes = host.overdue_passes + 1 if wait_ns <= 0 else 0
    if host.overdue_passes > OVERDUE_PASSES_MAX:
        report_misuse(&host.ports[0].nic, "keeps a deadline in the past")
    if deadline_ns != NEVER:
        wake_within(host, <int64_t>(max(wait_ns, 0) / (1 + host.clock_drift)) + 1)
    if host.state == HOST_LINGERING:
        wake_within(host, host.leave_ns - host.fabric.events.now_ns)


cdef void on_wake(void* owner, void* subject) noexcept nogil:
    cdef SimHost* host = <SimHost*>owner
    cdef int64_t now_ns = host.fabric.events.now_ns
    if now_ns != host.wake_ns:      # an earlier wake has replaced this one
        return
    host.wake_ns = NEVER
    if host.stopped or host.state == HOST_GONE:
        return

    cdef Core* core = host_enter(host)
    cdef Fault* fault = &host.fabric.events.violations.first
    host.passes += 1
    if host.poll_ns != 0:
        loop_control_first(core, &host.wire, fault)
    cdef Pass result = loop_pass(core, &host.wire, host.poll_ns != 0, fault)
    if result.busy and core.mailboxes.first != NULL:
        wake_within(host, 0)        # a pass takes only a batch from each
    if core.callbacks.first != NULL:
        host_exit(host)             # sending has queued them, and an engine runs them at once
    if result.ack_held:
        host.acks_held += 1
        wake_within(host, host.poll_ns)     # the polls that would find nothing are not simulated
    if host.state == HOST_LINGERING and (core_is_drained(core) or now_ns >= host.leave_ns):
        core_leave(core)
        loop_transmit(core, &host.wire, fault)
        host_kill(host)
    else:
        sleep_to_deadline(host)
    assertions_collect(&host.fabric.events.violations)
    if core.events != host.events_seen or host.state == HOST_GONE:
        host.events_seen = core.events
        host.fabric.events.interrupted = True       # lets the script react


cdef bint start_port(SimHost* host, uint32_t index) noexcept nogil:
    cdef SimPort* port = &host.ports[index]
    cdef Address address
    port.host = host
    port.nic.fabric = host.fabric
    port.nic.deliveries = host.deliveries
    port.nic.core = host.core
    port.nic.port = index
    port.nic.on_completion = on_nic_completion
    port.nic.host = host
    host.fabric.hosts[port.nic.number].deliver = on_arrival
    host.fabric.hosts[port.nic.number].context = port
    host_address(port.nic.number, &address)
    address.rail = index
    return index == 0 or core_add_port(
        host.core, &address, port.link_bits_per_ns, index >= host.striped)


cdef public bint host_start(SimHost* host, const Config* config) noexcept nogil:
    cdef uint32_t index
    host.core = core_create(config, clock_at(host, host.fabric.events.now_ns))
    if host.core == NULL:
        return False
    host.wire.receive = wire_receive
    host.wire.transmit = wire_transmit
    host.wake_ns = host.unwatched_ns = NEVER
    host.audit.violations = &host.fabric.events.violations
    host.audit.config = &host.core.config
    for index in range(host.port_count):
        if not start_port(host, index):
            return False
    return True


cdef public Core* host_enter(SimHost* host) noexcept nogil:
    core_advance(host.core, clock_at(host, host.fabric.events.now_ns))
    return host.core


cdef public void host_exit(SimHost* host) noexcept nogil:
    core_dispatch(host.core)
    wake_within(host, 0)


cdef public void host_wake(SimHost* host) noexcept nogil:
    wake_within(host, host.reaction_ns)


cdef public void host_quiesce(SimHost* host, uint64_t dma_ticket) noexcept nogil:
    while (core_dma_pending(host.core, dma_ticket) and host.state != HOST_GONE
            and host.fabric.events.violations.first.code == 0):
        events_run(host.fabric.events, NEVER)


cdef public void host_stop(SimHost* host, bint stopped) noexcept nogil:
    host.stopped = stopped
    wake_within(host, 0)


cdef public void host_shutdown(SimHost* host) noexcept nogil:
    core_shutdown(host_enter(host))
    host.state = HOST_LINGERING
    host.leave_ns = host.fabric.events.now_ns + LINGER_NS
    host_exit(host)


cdef void detach(SimPort* port) noexcept nogil:
    if port.host.fabric.hosts[port.nic.number].context == port:
        port.host.fabric.hosts[port.nic.number].deliver = NULL


cdef public void host_fail_port(SimHost* host, uint32_t index) noexcept nogil:
    cdef Core* core = host_enter(host)
    wire_receive(&host.wire, core, NULL)    # as `direct` does, it first hands over what has come
    detach(&host.ports[index])
    nic_fail(&host.ports[index].nic)
    core_port_died(core, index)
    host_exit(host)


cdef public void host_kill(SimHost* host) noexcept nogil:
    cdef uint32_t index
    host.state = HOST_GONE
    for index in range(host.port_count):
        host.ports[index].nic.dead = True
        detach(&host.ports[index])


cdef public void host_destroy(SimHost* host) noexcept nogil:
    cdef uint32_t index
    if host.core != NULL:
        core_destroy(host.core)
    audit_destroy(&host.audit)
    for index in range(host.port_count):
        nic_destroy(&host.ports[index].nic)
        while host.ports[index].departures.first != NULL:
            free(list_pop(&host.ports[index].departures))
