from libc.stdint cimport uint32_t
from libc.string cimport memcpy

from cext.base.pool cimport pool_at, pool_slot
from cext.core.api cimport NEVER, core_receive
from cext.core.packet cimport DATA_HEADER_BYTES, QpInfo
from cext.core.pipe_api cimport (
    QP_ACCEPT, QP_CREATE, QP_DESTROY, QpCommand, core_has_qp_commands, core_next_qp_command,
    core_pipe_broke, core_pipe_released, core_qp_command_done)
from cext.sim.cluster.clos cimport clos_packet
from cext.sim.cluster.nic cimport (
    Connection, Nics, Qp, connection_create, connection_post, qp_destroy)
from cext.sim.cluster.process cimport port_at, process_complete, process_wake, rank_at
from cext.sim.cluster.sim_packet cimport (
    COMPLETION_ACKED, COMPLETION_DRAINED, PACKET_LAST_SEGMENT, packet_header)
from cext.sim.events cimport events_add

cdef struct ChunkHeader:
    char header[DATA_HEADER_BYTES]
    bint written            # the payload came as an RDMA write


cdef void finish_command(RcModel* rc, const QpCommand* command) noexcept nogil:
    # A QP's number is its connection's slot in the pool.
    cdef Nics* nics = rc.nics
    cdef Qp* qp = <Qp*>command.qp
    cdef Connection* connection
    cdef SimPacket* drained
    cdef QpInfo local
    if command.kind == QP_CREATE:
        connection = connection_create(
            nics, rc.process, rc.port, &rc.process.ranks[rank_at(&command.address)],
            port_at(&command.address), command.flow_label)
        if connection == NULL:
            return
        qp = &connection.sender
    elif command.kind == QP_ACCEPT:
        qp = &(<Connection*>pool_at(&nics.connections, command.remote.number)).receiver
    qp.pipe = command.pipe
    qp.open = command.kind != QP_CREATE
    if command.kind == QP_DESTROY:
        # As on the real wire, the core first gets every completion that the QP has made.
        qp_destroy(nics, qp)
        drained = clos_packet(nics.clos, COMPLETION_DRAINED, 0)
        if drained != NULL:
            drained.destination = qp.nic
            process_complete(rc.process, drained)
        rc.command_done_ns = NEVER
        return
    local.number = pool_slot(qp.connection.id)
    local.sequence = 0
    local.mtu = nics.mtu
    rc.command.kind = 0
    core_qp_command_done(rc.core, command.pipe, qp, &local, NULL)


cdef void on_command_due(void* rc, void* subject) noexcept nogil:
    process_wake((<RcModel*>rc).process, 0)


cdef public void rc_run_commands(RcModel* rc) noexcept nogil:
    if rc.command.kind != 0 and rc.core.now_ns >= rc.command_done_ns:
        finish_command(rc, &rc.command)
    if rc.command.kind == 0 and core_next_qp_command(rc.core, rc.port, &rc.command):
        rc.command_done_ns = rc.core.now_ns + rc_command_ns(rc.command.kind)
        events_add(rc.nics.clos.events, rc.command_done_ns, on_command_due, rc, NULL)


cdef public bint rc_is_idle(const RcModel* rc) noexcept nogil:
    return rc.command.kind == 0 and not core_has_qp_commands(rc.core, rc.port)


cdef public void rc_send(RcModel* rc, const Packet* packet) noexcept nogil:
    cdef uint32_t written = packet.payload_bytes if packet.writes else 0
    cdef ChunkHeader chunk
    memcpy(chunk.header, packet.header, DATA_HEADER_BYTES)
    chunk.written = packet.writes
    connection_post(
        rc.nics, (<Qp*>packet.qp).connection, written,
        packet.header_bytes + packet.payload_bytes - written, &chunk, sizeof(chunk))


cdef public void rc_on_completion(
    RcModel* rc, const SimPacket* completion, Arrival* arrival,
) noexcept nogil:
    cdef const Connection* connection = <const Connection*>completion.subject
    if completion.kind == PACKET_LAST_SEGMENT:
        # A completion on a reliable connection does not show ECN marks: the NIC acts on them.
        arrival.bytes = packet_header(completion)
        arrival.length = completion.length
        arrival.placed = (<const ChunkHeader*>arrival.bytes).written
        arrival.pipe = connection.receiver.pipe
        core_receive(rc.core, arrival)
    elif completion.kind == COMPLETION_ACKED:
        core_pipe_released(rc.core, connection.sender.pipe, 1)
    elif completion.kind == COMPLETION_DRAINED:
        rc.command.kind = 0
        core_qp_command_done(rc.core, rc.command.pipe, NULL, NULL, NULL)
    else:
        core_pipe_broke(rc.core, connection.sender.pipe)
