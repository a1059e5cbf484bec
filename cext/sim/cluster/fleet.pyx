from libc.stdint cimport uint64_t
from libc.stdio cimport snprintf
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy, memset

from cext.base.fault cimport E_PROTOCOL, OK, Fault, fault_set
from cext.core.api cimport (
    NEVER, Arrival, Buffer, Flow, Packet, Request, core_accept, core_advance, core_connect,
    core_create, core_deadline, core_departed, core_destroy, core_explain, core_is_drained,
    core_listen, core_receive, core_recv, core_release, core_send, core_transmit)
from cext.core.packet cimport MEMORY_DEVICE, MEMORY_PLAIN, NAME_BYTES
from cext.core.stats cimport core_has_baselines
from cext.engine.loop cimport loop_control_first, loop_pass
from cext.nccl.net.posting_order cimport lineup_join, lineup_leave
from cext.sim.cluster.clos cimport clos_discard, clos_parcel
from cext.sim.cluster.nic cimport nics_send
from cext.sim.cluster.parcel cimport (
    NOTICE_DEPARTED, PARCEL_DATAGRAM, PARCEL_TICKETED, PARCEL_URGENT, Parcel, parcel_header)
from cext.sim.cluster.parts cimport parts_review
from cext.sim.cluster.plumbing cimport plumbing_idle, plumbing_notice, plumbing_send, plumbing_serve
from cext.sim.cluster.process cimport process_notice, process_wake
from cext.sim.cluster.script cimport End, script_done, script_is_local
from cext.sim.dice cimport dice_roll
from cext.sim.events cimport events_add

cdef enum:
    RESTLESS_MAX = 1000


cdef inline Fault* failure(const Fleet* fleet) noexcept nogil:
    # A fault written here ends the run.
    return &fleet.script.agenda.verdict.breach


cdef inline void write_address(const Process* process, Address* address) noexcept nogil:
    memset(address, 0, sizeof(Address))
    address.ip[0] = 0xfd
    memcpy(&address.ip[12], &process.host, 4)
    address.port = process.rank + 1


# ---- A pass

cdef void take_notice(Member* member, const Parcel* notice) noexcept nogil:
    cdef int64_t time_ns = notice.time_ns if member.fleet.timestamps else member.core.now_ns
    cdef Arrival arrival
    if notice.kind == PARCEL_DATAGRAM:
        memset(&arrival, 0, sizeof(arrival))
        arrival.bytes = parcel_header(notice)
        arrival.length = notice.length
        arrival.marked = notice.marked
        arrival.arrived_ns = time_ns
        write_address(<Process*>notice.subject, &arrival.source)
        core_receive(member.core, &arrival)
    elif notice.kind == NOTICE_DEPARTED:
        core_departed(member.core, notice.sequence, time_ns)
    else:
        plumbing_notice(member, notice)


cdef void send_datagram(Member* member, const Packet* packet) noexcept nogil:
    cdef Parcel* datagram = clos_parcel(member.process.clos, PARCEL_DATAGRAM, packet.header_bytes)
    if datagram == NULL:
        return
    memcpy(parcel_header(datagram), packet.header, packet.header_bytes)
    datagram.length = packet.header_bytes + packet.payload_bytes
    datagram.rank = rank_at(&packet.to)
    if packet.is_data:
        datagram.flags = PARCEL_TICKETED
        datagram.sequence = packet.ticket
    elif member.fleet.urgent_control:
        datagram.flags = PARCEL_URGENT
    nics_send(member.fleet.nics, member.process, datagram, packet.path)


cdef void accept_flows(Member* member) noexcept nogil:
    cdef Flow* flow
    while member.listener.flows.first != NULL:
        flow = core_accept(member.core, member.listener)
        member.fleet.script.ends[flow.label + 1].state = flow
        member.fleet.unaccepted -= 1


cdef void set_timer(Member* member) noexcept nogil:
    cdef int64_t deadline_ns = core_deadline(member.core)
    if deadline_ns < member.timer_ns:
        member.timer_ns = max(deadline_ns, member.core.now_ns + 1)
        events_add(member.fleet.script.agenda, member.timer_ns, on_timer, member, NULL)


cdef void on_timer(void* owner, void* subject) noexcept nogil:
    cdef Member* member = <Member*>owner
    if member.timer_ns != member.fleet.script.agenda.now_ns:
        return
    if core_deadline(member.core) <= member.timer_ns:
        process_wake(member.process, 0)
        member.timer_ns = NEVER
    else:
        member.timer_ns = NEVER
        set_timer(member)


cdef int wire_receive(Wire* wire, Core* core, Fault* fault) noexcept nogil:
    cdef Member* member = <Member*>wire
    cdef Parcel* notice = process_notice(member.process)
    cdef int count = 0
    while notice != NULL:
        take_notice(member, notice)
        clos_discard(member.process.clos, notice)
        notice = process_notice(member.process)
        count += 1
    plumbing_serve(member)
    accept_flows(member)
    return count


cdef int wire_transmit(Wire* wire, Core* core, Fault* fault) noexcept nogil:
    # Unlike a real wire, this sends all that the core has, so one call is always enough.
    cdef Member* member = <Member*>wire
    cdef Packet packet
    cdef int count = 0
    while fault.code == OK and core_transmit(core, &packet):
        if packet.qp != NULL:
            plumbing_send(member, &packet)
        else:
            send_datagram(member, &packet)
        count += 1
    plumbing_serve(member)
    return count


cdef void serve(Process* process) noexcept nogil:
    cdef Member* member = <Member*>process.software
    cdef Core* core = member.core
    core_advance(core, process.clos.agenda.now_ns)
    loop_control_first(core, &member.wire, failure(member.fleet))
    if loop_pass(core, &member.wire, member.fleet.poll_ns != 0, failure(member.fleet)).ack_held:
        process_wake(process, core.now_ns + member.fleet.poll_ns)
    parts_review(member)
    set_timer(member)
    member.restless = member.restless + 1 if member.timer_ns == core.now_ns + 1 else 0
    if member.restless > RESTLESS_MAX:
        fault_set(
            failure(member.fleet), E_PROTOCOL, "%s keeps a deadline in the past", core.config.name)


cdef public Core* member_enter(Member* member) noexcept nogil:
    core_advance(member.core, member.fleet.script.agenda.now_ns)
    process_wake(member.process, 0)
    return member.core


# ---- Scripted messages

cdef void place_nothing(
    const Buffer* buffer, uint64_t offset, const char* source, size_t length,
) noexcept nogil:
    pass


cdef public void fleet_hollow(const Core* core, Buffer* buffer) noexcept nogil:
    buffer.place = place_nothing
    buffer.memory = MEMORY_DEVICE if core.config.pipes_per_peer != 0 else MEMORY_PLAIN


cdef void on_done(Core* core, Request* request) noexcept nogil:
    cdef Fleet* fleet = <Fleet*>request.context
    cdef Move* move = <Move*>request.buffer.context
    if request.status != OK:
        core_explain(request, failure(fleet))
        return
    core_release(core, request)
    lineup_leave(&fleet.members[fleet.script.ends[move.end].rank].lineup, move.end % 2 == 0)
    script_done(fleet.script, move)


cdef public void fleet_carry(void* transport, Move* move) noexcept nogil:
    cdef Fleet* fleet = <Fleet*>transport
    cdef const End* end = &fleet.script.ends[move.end]
    cdef Core* core = member_enter(&fleet.members[end.rank])
    cdef Flow* flow = <Flow*>end.state
    cdef Request* request
    cdef Buffer buffer
    memset(&buffer, 0, sizeof(buffer))
    buffer.data = fleet.memory
    buffer.length = move.size
    cdef int place = lineup_join(&fleet.members[end.rank].lineup, move.end % 2 == 0)
    buffer.priority = place if fleet.posting_order else move.priority
    fleet_hollow(core, &buffer)
    buffer.context = move
    if (core_send(core, flow, &buffer, &request, failure(fleet)) if flow.sending
            else core_recv(core, flow, &buffer, 1, &request, failure(fleet))) == OK:
        request.notify = on_done
        request.context = fleet


# ---- Life cycle

cdef bint member_start(Fleet* fleet, Member* member, Process* process) noexcept nogil:
    cdef Config config = fleet.config
    cdef int i
    write_address(process, &config.address)
    snprintf(config.name, NAME_BYTES, "rank %u", process.rank)
    for i in range(4):
        config.seed[i] = dice_roll(&process.clos.dice)
    process.serve = serve
    process.software = member
    process.capacity = config.capacity
    member.wire.receive = wire_receive
    member.wire.transmit = wire_transmit
    member.fleet = fleet
    member.process = process
    member.timer_ns = NEVER
    member.core = core_create(&config, process.clos.agenda.now_ns)
    return member.core != NULL and core_listen(
        member.core, &member.listener, &member.handle, failure(fleet)) == OK


cdef public bint fleet_start(Fleet* fleet, uint32_t ranks) noexcept nogil:
    cdef End* ends = fleet.script.ends
    cdef uint32_t i
    fleet.members = <Member*>calloc(ranks, sizeof(Member))
    if fleet.members == NULL:
        return False
    fleet.member_count = ranks
    for i in range(ranks):
        if not member_start(fleet, &fleet.members[i], &fleet.nics.processes[i]):
            return False
    for i in range(0, fleet.script.end_count, 2):
        if script_is_local(fleet.script, i):
            continue
        fleet.unaccepted += 1
        if core_connect(
                member_enter(&fleet.members[ends[i].rank]), &fleet.members[ends[i + 1].rank].handle,
                i, <Flow**>&ends[i].state, failure(fleet)) != OK:
            return False
    return True


cdef public void fleet_destroy(Fleet* fleet) noexcept nogil:
    cdef uint32_t i
    for i in range(fleet.member_count):
        if fleet.members[i].core != NULL:
            core_destroy(fleet.members[i].core)
    free(fleet.members)


cdef bint member_settled(const Member* member) noexcept nogil:
    return (
        core_has_baselines(member.core) and core_is_drained(member.core) and plumbing_idle(member))


cdef public bint fleet_settled(const Fleet* fleet) noexcept nogil:
    cdef uint32_t i
    if fleet.unaccepted != 0:
        return False
    for i in range(fleet.member_count):
        if not member_settled(&fleet.members[i]):
            return False
    return True
