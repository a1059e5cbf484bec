# The input is a script of calls, delays and tampering for two cores that have a session and
# transfers running. Whatever it does, TARGET's messages to and from BYSTANDER must arrive intact.

from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memset

from cext.base.fault cimport OK, Fault
from cext.core.api cimport (
    Core, Flow, core_abort, core_accept, core_close, core_connect, core_deadline, core_deregister,
    core_leave, core_shutdown)
from cext.core.packet cimport MEMORY_PLAIN, MEMORY_REGISTERED
from cext.core.pipe_api cimport core_pipe_broke, core_pipes_broke
from cext.core.state cimport Peer, State, peer_at
from forgery cimport FORGED_BYTES, forge
from fuzzing cimport Input, require, take, take_bytes
from network cimport (
    BYSTANDER, FLOWS_MAX, HONEST, QPS_MAX, ROGUE, TARGET, Datagram, Host, Net, Qp, Transfer,
    net_close, net_deliver, net_open, net_run, net_step, queue_remove, transfer_end, transfer_start)

cdef extern from "<string.h>" nogil:
    void* memmem(const void*, size_t, const void*, size_t)
    int memcmp(const void*, const void*, size_t)

cdef enum:
    HONEST_BYTES = 2500
    ORDERS_MAX = 200
    SETTLING_STEPS = 2000
    OUTAGE_ROUNDS = 10

cdef Net net
cdef Flow* honest[2][2]         # from TARGET and from BYSTANDER: the sending and receiving ends
cdef uint64_t secrets[3]        # whoever knows one of these can speak for the bystander
cdef bint impersonated


cdef bint honest_round(int way, bint again) noexcept nogil:
    # Checks the message that went one way, and says whether it has finished.
    cdef int source = BYSTANDER if way else TARGET
    cdef int to = TARGET if way else BYSTANDER
    cdef Transfer* send = &net.hosts[source].transfers[HONEST]
    cdef Transfer* receive = &net.hosts[to].transfers[HONEST + 1]
    cdef uint8_t memory = MEMORY_REGISTERED if net.has_pipes and way else MEMORY_PLAIN
    if impersonated:
        return True
    if send.request != NULL:
        if not (send.request.done and receive.request.done):
            return False
        require(
            send.request.status == OK and receive.request.status == OK
            and memcmp(send.data, receive.data, HONEST_BYTES) == 0,
            "one peer cannot harm the messages of another")
        transfer_end(&net, source, send)
        transfer_end(&net, to, receive)
    if again:
        transfer_start(&net.hosts[source], send, honest[way][0], HONEST_BYTES, 0, memory)
        transfer_start(&net.hosts[to], receive, honest[way][1], HONEST_BYTES, 0, memory)
        require(send.request != NULL and receive.request != NULL, "one peer cannot end another")
    return True


cdef Flow* connect(int source, int to) noexcept nogil:
    cdef Flow* flow = NULL
    cdef Fault fault
    core_connect(net.hosts[source].core, &net.hosts[to].handle, 0, &flow, &fault)
    return flow


cdef Flow* accept(int host) noexcept nogil:
    return core_accept(net.hosts[host].core, net.hosts[host].listener)


cdef void set_up(uint32_t shape) noexcept nogil:
    global impersonated
    cdef Host* host
    cdef int i
    net_open(&net, shape)
    honest[0][0] = connect(TARGET, BYSTANDER)
    honest[1][0] = connect(BYSTANDER, TARGET)
    net_run(&net, 5)
    honest[0][1], honest[1][1] = accept(BYSTANDER), accept(TARGET)
    secrets[0] = net.hosts[BYSTANDER].handle.engine
    secrets[1], secrets[2] = honest[0][0].session.id, honest[1][0].session.id
    impersonated = False
    for i in range(2):
        net.hosts[i].flows[0] = connect(i, 1 - i)
    net_run(&net, 5)
    for i in range(2):
        host = &net.hosts[i]
        host.flows[1] = accept(i)
        require(host.flows[1] != NULL, "the script starts with a session")
        transfer_start(host, &host.transfers[0], host.flows[0], 30000, 0, net.has_pipes * i)
        transfer_start(host, &host.transfers[1], host.flows[1], 30000, 0, net.has_pipes * i)
    net_run(&net, 8 if net.has_pipes else 2)


cdef void tamper(Input* source, Datagram* datagram, int changes) noexcept nogil:
    global impersonated
    cdef uint32_t offset
    cdef int i
    for _ in range(changes if datagram.length != 0 else 0):
        offset = take(source, 1)
        if offset == 255:
            datagram.length -= take(source, 2) % datagram.length
        else:
            datagram.bytes[offset % datagram.length] ^= take(source, 1)
    for i in range(3):
        impersonated |= memmem(datagram.bytes, datagram.length, &secrets[i], 8) != NULL


cdef void send_forged(Input* source, int to, uint8_t how) noexcept nogil:
    cdef char packet[FORGED_BYTES]
    cdef Datagram datagram = Datagram(
        1 - to, to, &packet[0], 0, 0, how & 8 != 0, how & 16 != 0, 0, 0, 0)
    cdef const State* state = <const State*>net.hosts[to].core
    cdef uint32_t slots = state.sessions.records.slots
    cdef const Peer* peer = peer_at(state, slots - 1 - (how >> 5) // 3 % slots)
    cdef Qp* qp
    memset(packet, 0, FORGED_BYTES)
    if how == 255 or peer == NULL or peer.session.engine == secrets[0]:
        datagram.length = take(source, 1)
        take_bytes(source, packet, datagram.length)
    else:
        datagram.length = forge(source, state, peer, packet, &datagram.to_port)
    if net.has_pipes and how & 4:
        qp = &net.qps[take(source, 1) % (net.qps_made + 1) % QPS_MAX]
        datagram.qp = qp.number if qp.host == 1 - to else 0
        if qp.host == TARGET and net.qps[qp.remote % QPS_MAX].host == BYSTANDER:
            datagram.qp = 0
    tamper(source, &datagram, how & 3 if how & 2 else 0)
    net_deliver(&net, &datagram)


cdef void meddle(Input* source, uint8_t how) noexcept nogil:
    if net.hostile.count == 0:
        return
    cdef uint32_t index = take(source, 1) % net.hostile.count
    if how & 3:
        net.hostile.datagrams[index].marked = how & 64
        tamper(source, &net.hostile.datagrams[index], how >> 2 & 3)
        net_deliver(&net, &net.hostile.datagrams[index])
    if how & 3 != 3:        # else it stays, to be replayed
        queue_remove(&net.hostile, index)


cdef void call(Input* source, int index, uint8_t how) noexcept nogil:
    cdef Host* host = &net.hosts[index]
    cdef Flow** flow = &host.flows[how % FLOWS_MAX]
    cdef Transfer* transfer = &host.transfers[take(source, 1) % HONEST]
    cdef uint32_t detail = take(source, 2)
    how >>= 2
    if flow[0] == NULL:
        flow[0] = connect(index, 1 - index) if how & 1 else accept(index)
    elif how == 63:
        core_close(host.core, flow[0], False)
        flow[0] = NULL
    elif how == 62:
        core_abort(host.core, flow[0], detail, "aborted")
    elif transfer.request == NULL:
        transfer_start(
            host, transfer, flow[0], detail >> (how & 7), how >> 3 & 1,
            (how >> 4) % 3 if net.has_pipes else MEMORY_PLAIN)
    elif how == 61:
        core_deregister(host.core, transfer.data)
    elif how == 60 or transfer.request.done:
        transfer_end(&net, index, transfer)


cdef void trouble_pipes(uint8_t how) noexcept nogil:
    cdef Qp* qp = &net.qps[(how >> 2) % (net.qps_made + 1) % QPS_MAX]
    cdef Core* core = net.hosts[how & 1].core
    if how >= 252:
        core_pipes_broke(core, (how >> 1 & 1) % core.ports.count)
    elif how & 3 == 0:
        net.commands_held = not net.commands_held
    elif how & 3 == 1:
        net.commands_fail = not net.commands_fail
    elif qp.pipe != 0:
        core_pipe_broke(net.hosts[qp.host].core, qp.pipe)


cdef void cut_or_restore(Host* host, uint8_t how) noexcept nogil:
    # Then up to 640 ms pass, which may or may not be enough for the traffic to move.
    host.cut_ports ^= 1 << (how & 3) % host.core.ports.count
    for _ in range(OUTAGE_ROUNDS):
        net.now_ns += 500000 << (how >> 2 & 7) if not net.commands_held else 1000
        net_run(&net, 3)


cdef void follow(Input* source) noexcept nogil:
    cdef uint8_t order = take(source, 1)
    cdef uint8_t how = take(source, 1)
    cdef int host = ROGUE if order & 1 else TARGET
    order = order >> 1 & 15
    if order < 5:
        send_forged(source, host, how)
    elif order < 8:
        meddle(source, how)
    elif order < 11:
        call(source, host, how)
    elif order == 11 and net.has_pipes:
        trouble_pipes(how)
    elif order == 12 and how == 255:
        core_leave(net.hosts[ROGUE].core)
    elif order == 12 and how == 254:
        core_shutdown(net.hosts[ROGUE].core)
    elif order == 12:
        net.now_ns += <int64_t>1 << (10 + how % 21) if not net.commands_held else 1000
        net_step(&net)
    elif order == 15 and how & 32 and net.hosts[host].core.ports.count > 1:
        cut_or_restore(&net.hosts[host], how)
    else:
        honest_round(how & 1, True)
        if order == 13:
            net_step(&net)
        else:
            net_run(&net, 1 + (how >> 6))


cdef void heal_and_finish() noexcept nogil:
    # The rogue falls silent, with whatever credit and pipes it has.
    net.commands_held = net.commands_fail = False
    for _ in range(SETTLING_STEPS):
        if honest_round(0, False) & honest_round(1, False):
            return
        net_step(&net)
        if net.honest.count == 0:
            net.now_ns = max(net.now_ns, min(
                core_deadline(net.hosts[TARGET].core), core_deadline(net.hosts[BYSTANDER].core),
                net.now_ns + 100000000))
    require(False, "one peer cannot stall the messages of another")


cdef public int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) noexcept nogil:
    cdef Input source = Input(data, size)
    set_up(take(&source, 2))
    for _ in range(ORDERS_MAX):
        if source.left == 0:
            break
        follow(&source)
    honest_round(0, True)
    honest_round(1, True)
    heal_and_finish()
    net_close(&net)
    return 0
