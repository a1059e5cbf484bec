from libc.stdint cimport uint64_t
from libc.stdio cimport snprintf
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy, memset

from cext.base.fault cimport E_PROTOCOL, OK, Fault, fault_set
from cext.core.api cimport (
    NEVER, Arrival, Buffer, Flow, Packet, Request, core_accept, core_add_port, core_advance,
    core_connect, core_create, core_deadline, core_departed, core_destroy, core_explain,
    core_is_drained, core_listen, core_receive, core_recv, core_release, core_send, core_transmit)
from cext.core.packet cimport MEMORY_DEVICE, MEMORY_PLAIN, NAME_BYTES, Address
from cext.core.stats cimport core_has_baselines
from cext.engine.loop cimport loop_control_first, loop_pass
from cext.nccl.net.posting_order cimport posting_order_add, posting_order_remove
from cext.sim.cluster.clos cimport clos_discard, clos_nic, clos_packet
from cext.sim.cluster.collectives cimport sim_calls_collect
from cext.sim.cluster.nic cimport nics_send
from cext.sim.cluster.process cimport (
    port_at, process_address, process_poll, process_port, process_wake, rank_at)
from cext.sim.cluster.rc_model cimport rc_is_idle, rc_on_completion, rc_run_commands, rc_send
from cext.sim.cluster.script cimport End, script_done, script_is_local
from cext.sim.cluster.sim_packet cimport (
    COMPLETION_DEPARTED, PACKET_CONTROL_CLASS, PACKET_DATAGRAM, PACKET_PORT_SHIFT, PACKET_TICKETED,
    SimPacket, packet_header)
from cext.sim.events cimport events_add
from cext.sim.rng cimport rng_next
from cext.sim.violation cimport OVERDUE_PASSES_MAX


cdef inline Fault* failure(const Engines* engines) noexcept nogil:
    # A fault written here ends the run.
    return &engines.script.events.violations.first


# ---- A pass

cdef void on_completion(
    SimEngine* engine, const SimPacket* completion, int64_t unwatched_ns,
) noexcept nogil:
    # Without timestamps, a wire knows only when it looked, and for how long it had not.
    cdef bint timed = engine.engines.timestamps
    cdef Arrival arrival
    memset(&arrival, 0, sizeof(arrival))
    arrival.port = process_port(engine.process, completion)
    arrival.arrived_ns = completion.time_ns if timed else engine.core.now_ns
    arrival.doubt_ns = 0 if timed else unwatched_ns
    if completion.kind == PACKET_DATAGRAM:
        arrival.bytes = packet_header(completion)
        arrival.length = completion.length
        arrival.marked = completion.marked
        process_address(
            <Process*>completion.subject, completion.flags >> PACKET_PORT_SHIFT, &arrival.source)
        core_receive(engine.core, &arrival)
    elif completion.kind == COMPLETION_DEPARTED:
        core_departed(
            engine.core, arrival.port, completion.sequence, arrival.arrived_ns, arrival.doubt_ns)
    else:
        rc_on_completion(&engine.rc[arrival.port], completion, &arrival)


cdef void send_datagram(SimEngine* engine, uint32_t port, const Packet* packet) noexcept nogil:
    cdef SimPacket* datagram = clos_packet(
        engine.process.clos, PACKET_DATAGRAM, packet.header_bytes)
    if datagram == NULL:
        return
    memcpy(packet_header(datagram), packet.header, packet.header_bytes)
    datagram.length = packet.header_bytes + packet.payload_bytes
    datagram.rank = rank_at(&packet.to)
    datagram.destination = clos_nic(
        engine.process.clos, engine.process.ranks[datagram.rank].host, port_at(&packet.to))
    if packet.is_data:
        datagram.flags = PACKET_TICKETED
        datagram.sequence = packet.ticket
    elif engine.engines.control_class:
        datagram.flags = PACKET_CONTROL_CLASS
    nics_send(engine.engines.nics, engine.process, port, datagram, packet.path)


cdef void accept_flows(SimEngine* engine) noexcept nogil:
    cdef Flow* flow
    while engine.listener.flows.first != NULL:
        flow = core_accept(engine.core, engine.listener)
        engine.engines.script.ends[flow.label + 1].state = flow
        engine.engines.unaccepted -= 1


cdef void set_timer(SimEngine* engine) noexcept nogil:
    cdef int64_t deadline_ns = core_deadline(engine.core)
    if deadline_ns < engine.timer_ns:
        engine.timer_ns = max(deadline_ns, engine.core.now_ns + 1)
        events_add(engine.engines.script.events, engine.timer_ns, on_timer, engine, NULL)


cdef void on_timer(void* owner, void* subject) noexcept nogil:
    cdef SimEngine* engine = <SimEngine*>owner
    if engine.timer_ns != engine.engines.script.events.now_ns:
        return
    engine.timer_ns = NEVER
    if core_deadline(engine.core) <= engine.engines.script.events.now_ns:
        process_wake(engine.process, 0)
    else:
        set_timer(engine)


cdef int wire_receive(Wire* wire, Core* core, Fault* fault) noexcept nogil:
    cdef SimEngine* engine = <SimEngine*>wire
    cdef SimPacket* completion = process_poll(engine.process)
    cdef int64_t unwatched_ns = core.now_ns - completion.time_ns if completion != NULL else 0
    cdef int count = 0
    cdef uint32_t port
    while completion != NULL:
        on_completion(engine, completion, unwatched_ns)
        clos_discard(engine.process.clos, completion)
        completion = process_poll(engine.process)
        count += 1
    for port in range(engine.engines.ports):
        rc_run_commands(&engine.rc[port])
    accept_flows(engine)
    return count


cdef int transmit_by(SimEngine* engine, uint32_t port, const Fault* fault) noexcept nogil:
    cdef Packet packet
    cdef int count = 0
    while fault.code == OK and core_transmit(engine.core, port, &packet):
        if packet.qp != NULL:
            rc_send(&engine.rc[port], &packet)
        else:
            send_datagram(engine, port, &packet)
        count += 1
    rc_run_commands(&engine.rc[port])
    return count


cdef int wire_transmit(Wire* wire, Core* core, Fault* fault) noexcept nogil:
    # Unlike a real wire, this sends all that the core has, so one call is always enough. What one
    # port does can give another work, so several take turns until two whole rounds are idle.
    cdef SimEngine* engine = <SimEngine*>wire
    cdef uint32_t ports = engine.engines.ports
    cdef uint32_t turn = 0
    cdef uint32_t idle = 0
    cdef int count
    cdef int total = 0
    while idle < 2 * ports - 1:
        count = transmit_by(engine, turn % ports, fault)
        idle = 1 if count != 0 else idle + 1
        total += count
        turn += 1
    return total


cdef void serve(Process* process) noexcept nogil:
    cdef SimEngine* engine = <SimEngine*>process.software
    cdef Core* core = engine.core
    cdef Fault* fault = failure(engine.engines)
    core_advance(core, process.clos.events.now_ns)
    loop_control_first(core, &engine.wire, fault)
    if loop_pass(core, &engine.wire, engine.engines.poll_ns != 0, fault).ack_held:
        process_wake(process, core.now_ns + engine.engines.poll_ns)
    sim_calls_collect(engine.calls)
    set_timer(engine)
    engine.overdue_passes = engine.overdue_passes + 1 if engine.timer_ns == core.now_ns + 1 else 0
    if engine.overdue_passes > OVERDUE_PASSES_MAX:
        fault_set(fault, E_PROTOCOL, "%s keeps a deadline in the past", core.config.name)


cdef Core* enter(SimEngine* engine) noexcept nogil:
    # Makes the core ready for calls, and schedules the pass that follows them.
    core_advance(engine.core, engine.engines.script.events.now_ns)
    process_wake(engine.process, 0)
    return engine.core


# ---- Scripted messages

cdef void place_nothing(
    const Buffer* buffer, uint64_t offset, const char* source, size_t length,
) noexcept nogil:
    pass


cdef void on_done(Core* core, Request* request) noexcept nogil:
    cdef Engines* engines = <Engines*>request.context
    cdef ScriptStep* step = <ScriptStep*>request.buffer.context
    if request.status != OK:
        core_explain(request, failure(engines))
        return
    core_release(core, request)
    cdef uint32_t rank = engines.script.ends[step.end].rank
    posting_order_remove(&engines.by_rank[rank].posted, step.end % 2 == 0)
    script_done(engines.script, step)


cdef public void engines_start_step(void* transport, ScriptStep* step) noexcept nogil:
    cdef Engines* engines = <Engines*>transport
    cdef const End* end = &engines.script.ends[step.end]
    cdef SimEngine* engine = &engines.by_rank[end.rank]
    cdef Core* core = enter(engine)
    cdef Flow* flow = <Flow*>end.state
    cdef Request* request
    cdef Buffer buffer
    memset(&buffer, 0, sizeof(buffer))
    buffer.data = engines.memory
    buffer.length = step.size
    cdef int by_posting = posting_order_add(&engine.posted, step.end % 2 == 0)
    buffer.priority = by_posting if engines.posting_order else step.priority
    # Chunks must never touch the buffer, so on a wire with pipes it passes for a GPU's.
    buffer.place = place_nothing
    buffer.memory = MEMORY_DEVICE if core.config.pipes_per_peer != 0 else MEMORY_PLAIN
    buffer.context = step
    if (core_send(core, flow, &buffer, &request, failure(engines)) if flow.sending
            else core_recv(core, flow, &buffer, 1, &request, failure(engines))) == OK:
        request.notify = on_done
        request.context = engines


# ---- Life cycle

cdef bint start_port(Engines* engines, SimEngine* engine, uint32_t port) noexcept nogil:
    cdef Address address
    engine.process.free_slots[port] = engines.slots
    engine.rc[port].core = engine.core
    engine.rc[port].nics = engines.nics
    engine.rc[port].process = engine.process
    engine.rc[port].port = port
    process_address(engine.process, port, &address)
    address.rail = port
    return port == 0 or core_add_port(
        engine.core, &address, engines.link_bits_per_ns[port], port >= engines.striped)


cdef bint start_engine(Engines* engines, SimEngine* engine, Process* process) noexcept nogil:
    cdef Config config = engines.config
    cdef uint32_t i
    process_address(process, 0, &config.address)
    config.link_bits_per_ns = engines.link_bits_per_ns[0]
    snprintf(config.name, NAME_BYTES, "rank %u", process.rank)
    for i in range(4):
        config.seed[i] = rng_next(&process.clos.rng)
    process.serve = serve
    process.software = engine
    process.capacity = config.capacity
    process.retry_ns = engines.retry_ns
    process.retries_max = engines.retries_max
    process.rnr_ns = engines.rnr_ns
    engine.wire.receive = wire_receive
    engine.wire.transmit = wire_transmit
    engine.engines = engines
    engine.process = process
    engine.timer_ns = NEVER
    engine.core = core_create(&config, process.clos.events.now_ns)
    for i in range(engines.ports):
        if engine.core == NULL or not start_port(engines, engine, i):
            return False
    return core_listen(engine.core, &engine.listener, &engine.handle, failure(engines)) == OK


cdef public bint engines_start(Engines* engines, uint32_t ranks) noexcept nogil:
    cdef End* ends = engines.script.ends
    cdef uint32_t i
    engines.by_rank = <SimEngine*>calloc(ranks, sizeof(SimEngine))
    if engines.by_rank == NULL:
        return False
    engines.count = ranks
    for i in range(ranks):
        if not start_engine(engines, &engines.by_rank[i], &engines.script.processes[i]):
            return False
    for i in range(0, engines.script.end_count, 2):
        if script_is_local(engines.script, i):
            continue
        engines.unaccepted += 1
        if core_connect(
                enter(&engines.by_rank[ends[i].rank]), &engines.by_rank[ends[i + 1].rank].handle,
                i, <Flow**>&ends[i].state, failure(engines)) != OK:
            return False
    return True


cdef public void engines_destroy(Engines* engines) noexcept nogil:
    cdef uint32_t i
    for i in range(engines.count):
        if engines.by_rank[i].core != NULL:
            core_destroy(engines.by_rank[i].core)
    free(engines.by_rank)


cdef bint is_idle(const SimEngine* engine) noexcept nogil:
    cdef uint32_t port
    for port in range(engine.engines.ports):
        if not rc_is_idle(&engine.rc[port]):
            return False
    return core_has_baselines(engine.core) and core_is_drained(engine.core)


cdef public bint engines_are_idle(const Engines* engines) noexcept nogil:
    cdef uint32_t i
    if engines.unaccepted != 0:
        return False
    for i in range(engines.count):
        if not is_idle(&engines.by_rank[i]):
            return False
    return True
