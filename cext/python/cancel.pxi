# Cancelling a request. Its buffer is free at once, and no message goes missing unnoticed.
#
# A peer cannot be made to forget a posted buffer, so a cancelled receive carries on in a spare one,
# and its flow keeps it. The next receive with that tag takes it over, and gets a copy.

from cext.core cimport withdrawal

import bisect


cdef char* start_of(spare) except? NULL:
    return <char*><uintptr_t>spare.ctypes.data


cdef bint let_go(Flow flow, Transfer transfer) except -1:
    # Takes an unsettled transfer out of its buffer. True if it is a send that will never go.
    cdef Engine* engine = flow.endpoint.engine
    cdef Core* core
    cdef bint withdrawn = False, moved = False
    # Untouched pages cost nothing, so this is cheap unless something is copied.
    spare = numpy.empty(transfer.request.buffer.length, numpy.uint8)
    cdef char* start = start_of(spare)
    flow.endpoint.enter()
    try:
        core = engine_lock(engine)
        if transfer.request != NULL and not transfer.request.done:
            withdrawn = withdrawal.core_withdraw(core, transfer.request)
            moved = (
                not withdrawn and transfer.passages is None
                and withdrawal.core_move(transfer.request, start))
            if not (withdrawn or moved):
                api.core_abort(
                    core, flow.flow, 0,
                    "a request was cancelled whose memory could be freed only by ending the flow: "
                    "a group, or a buffer that is on a GPU or that the NIC reaches directly")
        engine_unlock(engine, True)
        if moved:
            transfer.spare = spare
        flow.reap([transfer])
    finally:
        flow.endpoint.leave()
    if moved:
        transfer.unpin()
    return withdrawn


cdef bint save_message(Transfer transfer) except -1:
    # Copies what a finished receive got. False if that is not in host memory.
    cdef Transfer pinned = Transfer.__new__(Transfer)
    cdef state.Buffer buffer
    cdef uint64_t size = transfer.sizes[0] if transfer.fault.code == OK else 0
    pinned.pin(transfer.target, 0, False, &buffer)
    if buffer.memory == packet.MEMORY_DEVICE or size > buffer.length:
        return False
    transfer.spare = numpy.empty(size, numpy.uint8)
    memcpy(start_of(transfer.spare), buffer.data, size)
    return True


cdef int keep(Flow flow, Transfer transfer) except -1:
    # Moves a receive that has a spare buffer into a transfer that only its flow knows.
    cdef Transfer kept = Transfer.__new__(Transfer)
    kept.count = 1
    kept.tag, kept.serial, kept.spare = transfer.tag, transfer.serial, transfer.spare
    if flow.kept is None:
        flow.kept = {}
    bisect.insort(flow.kept.setdefault(kept.tag, []), (kept.serial, kept))
    flow.transfers.add(kept)
    flow.endpoint.enter()
    engine_lock(flow.endpoint.engine)
    kept.request, kept.sizes[0], kept.fault = transfer.request, transfer.sizes[0], transfer.fault
    transfer.request = NULL
    engine_ring(flow.endpoint.engine)
    engine_unlock(flow.endpoint.engine, False)
    flow.endpoint.leave()
    transfer.target = transfer.spare = None
    return 0


def cancel(Flow flow not None, Transfer transfer not None):
    """Frees a transfer's buffer. True if the transfer has failed, for this or another reason."""
    cdef bint cancelled = False
    if transfer.request != NULL and transfer.spare is None:
        cancelled = let_go(flow, transfer)
    if (transfer.target is not None and flow.flow != NULL
            and transfer.fault.code in (OK, faults.E_TOO_LARGE)
            and (transfer.spare is not None or save_message(transfer))):
        keep(flow, transfer)
        cancelled = True
    if cancelled:
        fault_set(&transfer.fault, faults.E_CANCELLED, "the request was cancelled")
    flow.forget([transfer])
    return transfer.fault.code != OK


def abort_for_loss(Flow flow not None):
    """For a finished receive that `cancel` could not keep, and whose result nobody will see."""
    if flow.flow != NULL:
        flow.endpoint.enter()
        api.core_abort(
            engine_lock(flow.endpoint.engine), flow.flow, 0,
            "a receive was cancelled after its message had reached a GPU, where it cannot be kept")
        engine_unlock(flow.endpoint.engine, True)
        flow.endpoint.leave()


cdef Transfer take_over(Flow flow, targets, tags):
    # The oldest cancelled receive that a new one stands to inherit, if any.
    cdef Transfer transfer, pinned
    cdef state.Buffer buffer
    for tag in tags:
        tag = tag_of(tag)
        if tag in flow.kept:
            break
    else:
        return None
    pinned = Transfer.__new__(Transfer)
    pinned.pin(targets[0], tag, True, &buffer)
    if len(targets) != 1 or buffer.memory == packet.MEMORY_DEVICE:
        raise _errors.UsageError(
            f"a receive with tag {tag} was cancelled, and its message comes first; take it with "
            "irecv and a buffer in host memory")
    transfer = flow.kept[tag].pop(0)[1]
    if not flow.kept[tag]:
        del flow.kept[tag]
    transfer.target = targets[0]
    return transfer


cdef int hand_over(Flow flow, Transfer transfer) except -1:
    # For a finished transfer that has a spare buffer, as its result is about to be seen.
    cdef Transfer pinned = Transfer.__new__(Transfer)
    cdef state.Buffer buffer
    if transfer.target is not None and transfer.fault.code == OK:
        pinned.pin(transfer.target, 0, True, &buffer)
        if transfer.sizes[0] <= buffer.length:
            memcpy(buffer.data, start_of(transfer.spare), transfer.sizes[0])
        else:
            # Its sender may have been told that it arrived, so it stays for a larger buffer.
            keep(flow, transfer)
            fault_set(
                &transfer.fault, faults.E_TOO_LARGE,
                "a message of %llu bytes from %s, kept from a cancelled receive, does not fit %llu "
                "bytes; receive it again into a larger buffer",
                <unsigned long long>transfer.sizes[0], flow.peer_name,
                <unsigned long long>buffer.length)
    transfer.spare = None
    return 0
