# listen, connect, accept and the three closes. No call here waits for a peer: NCCL repeats connect
# and accept until they give a comm, and the engine finishes the handshake even if NCCL stops.
#
# NCCL's handle holds the core's Handle, and then the digest of the tuner policy (policy_check.pxd).

from libc.stdint cimport uint64_t
from libc.string cimport memcpy, memset

from cext.base.check cimport check
from cext.base.fault cimport E_CLOSED, OK, Fault
from cext.core.api cimport (
    FLOW_CONNECTING, FLOW_OPEN, Core, Flow, core_accept, core_close, core_connect, core_listen)
from cext.core.packet cimport Handle, handle_bytes
from cext.engine.engine cimport Engine, engine_lock, engine_poll, engine_transmit, engine_unlock
from cext.nccl.abi cimport NCCL_NET_HANDLE_MAXSIZE, ncclResult_t, ncclSuccess
from cext.nccl.net.net_context cimport (
    CLOSED_COMM, CONNECTING_COMM, LISTEN_COMM, SEND_COMM, Comm, Context, comm_adopt_flow,
    comm_close, comm_find_connecting, comm_inherited, comm_open, comm_open_accepted, comm_validate)
from cext.nccl.net.net_report cimport report_fault, report_misuse, report_no_memory
from cext.nccl.net.policy_check cimport policy_check_compare, policy_check_stamp

cdef enum:
    HANDLE_PORTS = 2        # there is room for no more; the peer learns the rest from a hello
    # NCCL's copy of the handle is all that links one call of connect to the next, so meanwhile the
    # digest's place names the comm. That is an id and not a pointer, because a handle may be junk.
    STAMP_OFFSET = NCCL_NET_HANDLE_MAXSIZE - 8


cdef Handle read_handle(const void* handle) noexcept nogil:
    cdef Handle theirs
    memset(&theirs, 0, sizeof(theirs))
    memcpy(&theirs, handle, handle_bytes(HANDLE_PORTS))
    if theirs.ports > HANDLE_PORTS:
        theirs.ports = 0    # which the core refuses
    return theirs


cdef ncclResult_t report_and_close(
    Comm* comm, const char* action, const Fault* fault,
) noexcept nogil:
    cdef ncclResult_t result = report_fault(action, comm.ref.nic.name, fault)
    comm_close(comm)
    return result


cdef public ncclResult_t net_listen(
    void* ctx, int dev, void* handle, void** listenComm,
) noexcept nogil:
    check(handle_bytes(HANDLE_PORTS) <= <size_t>STAMP_OFFSET, "a handle's parts fit in it")
    cdef Comm* comm = NULL
    cdef Handle ours
    cdef Fault fault
    listenComm[0] = NULL
    if handle == NULL:
        return report_misuse("listen needs room for a handle")
    cdef ncclResult_t result = comm_open(<Context*>ctx, dev, NULL, LISTEN_COMM, &comm)
    if result != ncclSuccess:
        return result
    cdef Engine* engine = comm.ref.engine
    cdef int code = core_listen(engine_lock(engine), &comm.listener, &ours, &fault)
    engine_unlock(engine)
    if code != OK:
        return report_and_close(comm, "listen", &fault)
    memset(handle, 0, NCCL_NET_HANDLE_MAXSIZE)
    ours.ports = min(ours.ports, HANDLE_PORTS)
    ours.striped = min(ours.striped, HANDLE_PORTS)
    memcpy(handle, &ours, handle_bytes(ours.ports))
    policy_check_stamp(<char*>handle + STAMP_OFFSET)
    listenComm[0] = comm
    return ncclSuccess


cdef int poll_connect(Comm* comm, bint* connected, Fault* fault) noexcept nogil:
    # Starts the flow on the first call, and finds out whether the listener has accepted it.
    cdef Engine* engine = comm.ref.engine
    cdef Core* core = engine_lock(engine)
    cdef int code = OK
    cdef Flow* flow = comm.flow
    if flow == NULL:
        code = core_connect(core, &comm.handle, 0, &flow, fault)
        if code == OK:
            comm_adopt_flow(comm, flow)
    if code == OK and flow.state == FLOW_CONNECTING:
        engine_poll(engine)
    if code == OK and flow.state != FLOW_CONNECTING:
        # A receiver may accept and close before this end looks again. That fails only a later send.
        connected[0] = flow.state == FLOW_OPEN or (
            flow.remote_id != 0 and flow.fault.code == E_CLOSED)
        if not connected[0]:
            fault[0] = flow.fault
            code = fault.code
    engine_unlock(engine)
    return code


cdef public ncclResult_t net_connect(
    void* ctx, int dev, void* config, void* handle, void** sendComm,
) noexcept nogil:
    cdef uint64_t comm_id
    cdef bint connected = False
    cdef Fault fault
    cdef ncclResult_t result
    sendComm[0] = NULL
    if handle == NULL:
        return report_misuse("connect needs a handle")
    cdef char* stamp = <char*>handle + STAMP_OFFSET
    cdef Handle theirs = read_handle(handle)
    memcpy(&comm_id, stamp, sizeof(comm_id))
    cdef Comm* comm = comm_find_connecting(comm_id, <Context*>ctx, &theirs)
    if comm == NULL:
        result = comm_open(<Context*>ctx, dev, config, CONNECTING_COMM, &comm)
        if result != ncclSuccess:
            return result
        comm.handle = theirs
    else:
        policy_check_stamp(stamp)       # the first call found the two digests equal

    # The policies are compared last, once the handle has proved to be one of ours.
    if (poll_connect(comm, &connected, &fault) != OK
            or policy_check_compare(stamp, theirs.name, &fault) != OK):
        return report_and_close(comm, "connect", &fault)
    if connected:
        comm.kind = SEND_COMM
        sendComm[0] = comm
    else:
        memcpy(stamp, &comm.id, sizeof(comm_id))
    return ncclSuccess


cdef public ncclResult_t net_accept(
    void* listenComm, void** recvComm, void** recvDevComm,
) noexcept nogil:
    cdef Comm* listening = <Comm*>listenComm
    cdef Fault fault
    recvComm[0] = NULL
    cdef ncclResult_t result = comm_validate(listening, LISTEN_COMM, "accept")
    if result != ncclSuccess:
        return result
    cdef Engine* engine = listening.ref.engine
    cdef Core* core = engine_lock(engine)
    cdef Flow* flow = NULL
    fault.code = engine.fault.code
    if fault.code != OK:
        fault = engine.fault
    else:
        flow = core_accept(core, listening.listener)
        if flow == NULL:
            engine_poll(engine)
            flow = core_accept(core, listening.listener)
    engine_unlock(engine)
    if fault.code != OK:
        return report_fault("accept", listening.ref.nic.name, &fault)
    if flow == NULL:
        return ncclSuccess

    cdef Comm* comm = comm_open_accepted(listening)
    if comm == NULL:
        core_close(engine_lock(engine), flow, True)
        engine_transmit(engine)
        engine_unlock(engine)
        return report_no_memory("accept")
    engine_lock(engine)
    comm_adopt_flow(comm, flow)
    engine_unlock(engine)
    recvComm[0] = comm
    return ncclSuccess


cdef public ncclResult_t net_close(void* anyComm) noexcept nogil:
    # closeSend, closeRecv and closeListen. NCCL passes NULL after a failed set-up. This never
    # fails, because NCCL would then skip the rest of its clean-up.
    cdef Comm* comm = <Comm*>anyComm
    if comm != NULL and comm.kind != CLOSED_COMM and not comm_inherited(comm):
        comm_close(comm)
    return ncclSuccess
