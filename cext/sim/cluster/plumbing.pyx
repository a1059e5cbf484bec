from libc.stdint cimport uint32_t
from libc.string cimport memcpy, memset

from cext.base.pool cimport SLOT_BITS, pool_at
from cext.core.api cimport Arrival, core_receive
from cext.core.packet cimport DATA_HEADER_BYTES, QpInfo
from cext.core.pipe.commands cimport QP_ACCEPT, QP_CREATE, QP_DESTROY, QpCommand
from cext.core.pipe_api cimport (
    core_has_qp_commands, core_next_qp_command, core_pipe_broke, core_pipe_released,
    core_qp_command_done)
from cext.sim.cluster.fleet cimport member_enter, rank_at
from cext.sim.cluster.nic cimport Nics, Pair, PairEnd, pair_close, pair_create, pair_post
from cext.sim.cluster.parcel cimport NOTICE_COMPLETED, PARCEL_MESSAGE, parcel_header
from cext.sim.events cimport events_add

cdef struct Envelope:
    char header[DATA_HEADER_BYTES]
    bint written


cdef void carry_out(Member* member, const QpCommand* order) noexcept nogil:
    # A queue pair's number is its connection's slot in the pool.
    cdef Nics* nics = member.fleet.nics
    cdef PairEnd* end = <PairEnd*>order.qp
    cdef Pair* pair
    cdef QpInfo local
    if order.kind == QP_CREATE:
        pair = pair_create(
            nics, member.process, &nics.processes[rank_at(&order.address)], order.flow_label)
        if pair == NULL:
            return
        end = &pair.sender
    elif order.kind == QP_ACCEPT:
        end = &(<Pair*>pool_at(&nics.pairs, order.remote.number)).receiver
    end.name = order.pipe
    end.open = order.kind != QP_CREATE
    if order.kind == QP_DESTROY:
        pair_close(nics, end)
    local.number = end.pair.id & ((1 << SLOT_BITS) - 1)
    local.sequence = 0
    local.mtu = nics.mtu
    core_qp_command_done(member.core, order.pipe, end, &local, NULL)


cdef void on_order_done(void* member, void* subject) noexcept nogil:
    member_enter(<Member*>member)


cdef public void plumbing_serve(Member* member) noexcept nogil:
    if member.order.kind != 0:
        if member.core.now_ns < member.order_done_ns:
            return
        carry_out(member, &member.order)
        member.order.kind = 0
    if core_has_qp_commands(member.core) and core_next_qp_command(member.core, &member.order):
        member.order_done_ns = member.core.now_ns + member.fleet.order_ns[member.order.kind]
        events_add(member.fleet.script.agenda, member.order_done_ns, on_order_done, member, NULL)


cdef public bint plumbing_idle(const Member* member) noexcept nogil:
    return member.order.kind == 0 and not core_has_qp_commands(member.core)


cdef public void plumbing_send(Member* member, const Packet* packet) noexcept nogil:
    cdef uint32_t written = packet.payload_bytes if packet.writes else 0
    cdef Envelope envelope
    memcpy(envelope.header, packet.header, DATA_HEADER_BYTES)
    envelope.written = packet.writes
    pair_post(
        member.fleet.nics, (<PairEnd*>packet.qp).pair, written,
        packet.header_bytes + packet.payload_bytes - written, &envelope, sizeof(envelope))


cdef public void plumbing_notice(Member* member, const Parcel* notice) noexcept nogil:
    cdef const Pair* pair = <const Pair*>notice.subject
    cdef Arrival arrival
    if notice.kind == PARCEL_MESSAGE:
        # A completion on a reliable connection does not show ECN marks: the NIC acts on them.
        memset(&arrival, 0, sizeof(arrival))
        arrival.bytes = parcel_header(notice)
        arrival.length = notice.length
        arrival.placed = (<const Envelope*>arrival.bytes).written
        arrival.pipe = pair.receiver.name
        arrival.arrived_ns = member.core.now_ns
        core_receive(member.core, &arrival)
    elif notice.kind == NOTICE_COMPLETED:
        core_pipe_released(member.core, pair.sender.name, 1)
    else:
        core_pipe_broke(member.core, pair.sender.name)
