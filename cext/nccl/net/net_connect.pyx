# Making and closing connections. No call here waits for a peer: NCCL repeats connect and accept
# until they give a comm, and the engine finishes the exchange whether or not it does.

from libc.stdint cimport uint64_t
from libc.string cimport memcpy, memset

from cext.base.fault cimport E_CLOSED, OK, Fault
from cext.core.api cimport (
    FLOW_CONNECTING, FLOW_OPEN, Core, Flow, core_accept, core_close, core_connect, core_listen)
from cext.core.packet cimport Handle
from cext.engine.engine cimport Engine, engine_lock, engine_poll, engine_transmit, engine_unlock
from cext.nccl.abi cimport NCCL_HANDLE_BYTES, NCCL_SUCCESS
from cext.nccl.net.net_context cimport (
    ROLE_CLOSED, ROLE_CONNECTING, ROLE_LISTENING, ROLE_RECEIVING, ROLE_SENDING, Comm, Context,
    comm_beside, comm_check, comm_close, comm_connecting, comm_inherited, comm_open)
from cext.nccl.net.net_report cimport report_fault, report_misuse, report_no_memory
from cext.nccl.net.policy_check cimport policy_check_compare, policy_check_stamp

cdef enum:
    # NCCL's copy of the handle is all that links one attempt at connect to the next. Its last bytes
    # hold the comm's id rather than a pointer, because a handle comes from outside and may be junk.
    ATTEMPT_OFFSET = NCCL_HANDLE_BYTES - 8


cdef int give_up(Comm* comm, const char* action, const Fault* fault) noexcept nogil:
    cdef int result = report_fault(action, comm.port.nic.name, fault)
    comm_close(comm)
    return result


cdef public int net_listen(
    void* context, int device, int traffic_class, void* handle, void** out,
) noexcept nogil:
    cdef Comm* comm = NULL
    cdef Handle ours
    cdef Fault fault
    out[0] = NULL
    if handle == NULL:
        return report_misuse("listen needs room for a handle")
    cdef int result = comm_open(<Context*>context, device, traffic_class, ROLE_LISTENING, &comm)
    if result != NCCL_SUCCESS:
        return result
    cdef Engine* engine = comm.port.engine
    cdef int code = core_listen(engine_lock(engine), &comm.listener, &ours, &fault)
    engine_unlock(engine)
    if code != OK:
        return give_up(comm, "listen", &fault)
    memset(handle, 0, NCCL_HANDLE_BYTES)
    memcpy(handle, &ours, sizeof(ours))
    policy_check_stamp(handle)
    out[0] = comm
    return NCCL_SUCCESS


cdef int advance(Comm* comm, bint* connected, Fault* fault) noexcept nogil:
    cdef Engine* engine = comm.port.engine
    cdef Core* core = engine_lock(engine)
    cdef int code = OK
    if comm.flow == NULL:
        code = core_connect(core, &comm.handle, 0, &comm.flow, fault)
    cdef Flow* flow = comm.flow
    if code == OK and flow.state == FLOW_CONNECTING:
        engine_poll(engine)
    if code == OK and flow.state != FLOW_CONNECTING:
        # A receiver may accept and close before this end looks again. That is no failure yet.
        connected[0] = flow.state == FLOW_OPEN or (
            flow.remote_id != 0 and flow.fault.code == E_CLOSED)
        if not connected[0]:
            fault[0] = flow.fault
            code = fault.code
    engine_unlock(engine)
    return code


cdef public int net_connect(
    void* context, int device, int traffic_class, void* handle, void** out,
) noexcept nogil:
    cdef uint64_t attempt
    cdef bint connected = False
    cdef Fault fault
    cdef int result
    out[0] = NULL
    if handle == NULL:
        return report_misuse("connect needs a handle")
    cdef char* note = <char*>handle + ATTEMPT_OFFSET
    memcpy(&attempt, note, sizeof(attempt))
    cdef Comm* comm = comm_connecting(attempt, <Context*>context, handle)
    if comm == NULL:
        result = comm_open(<Context*>context, device, traffic_class, ROLE_CONNECTING, &comm)
        if result != NCCL_SUCCESS:
            return result
        memcpy(&comm.handle, handle, sizeof(Handle))

    # The policies are compared last, once the handle has proved to be one of ours.
    if advance(comm, &connected, &fault) != OK or policy_check_compare(handle, &fault) != OK:
        memset(note, 0, sizeof(attempt))
        return give_up(comm, "connect", &fault)
    if connected:
        memset(note, 0, sizeof(attempt))
        comm.role = ROLE_SENDING
        out[0] = comm
    else:
        memcpy(note, &comm.id, sizeof(attempt))
    return NCCL_SUCCESS


cdef public int net_accept(void* listen_comm, void** out) noexcept nogil:
    cdef Comm* listening = <Comm*>listen_comm
    cdef Fault fault
    out[0] = NULL
    cdef int result = comm_check(listening, ROLE_LISTENING, "accept")
    if result != NCCL_SUCCESS:
        return result
    cdef Engine* engine = listening.port.engine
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
        return report_fault("accept", listening.port.nic.name, &fault)
    if flow == NULL:
        return NCCL_SUCCESS

    cdef Comm* comm = comm_beside(listening, ROLE_RECEIVING)
    if comm == NULL:
        core_close(engine_lock(engine), flow, True)
        engine_transmit(engine)
        engine_unlock(engine)
        return report_no_memory("accept")
    comm.flow = flow
    out[0] = comm
    return NCCL_SUCCESS


cdef public int net_close(void* opaque) noexcept nogil:
    # NCCL passes NULL after a failed set-up, and skips the rest of its clean-up after any error.
    cdef Comm* comm = <Comm*>opaque
    if comm != NULL and comm.role != ROLE_CLOSED and not comm_inherited(comm):
        comm_close(comm)
    return NCCL_SUCCESS
