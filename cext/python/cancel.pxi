# Cancelling a request. Its buffer is free at once, and no message is lost or put out of order.

cdef const char* ABANDONED = "a send or receive timed out, or was interrupted or cancelled"
cdef const char* IMMOVABLE = (
    "a request was cancelled that could be undone only by ending the flow: it, or a later receive "
    "with its tag, is a group, or has a buffer that is on a GPU or that the NIC reaches directly")


cdef int cancel_send(Flow flow, Transfer send) except -1:
    # One that has begun to leave carries on from a copy.
    cdef Core* core = engine_lock(flow.endpoint.engine)
    cdef bint freed = is_done(core, &send.request) or send.spare.data != NULL
    if not freed:
        freed = core_api.core_cancel_send(core, send.request)
    if not freed and send.passages is None:
        send.spare.data = <char*>malloc(send.request.buffer.length + 1)
        freed = send.spare.data != NULL
        if freed:
            core_api.core_move_send(send.request, send.spare.data)
    engine_transmit(flow.endpoint.engine)
    engine_unlock(flow.endpoint.engine)
    if freed:
        flow.reap([send])
    if send.request != NULL and send.spare.data == NULL:
        flow.abort(send, IMMOVABLE, False)
    send.unpin()
    return 0


cdef int cancel_receive(Flow flow, Transfer receive) except -1:
    cdef uint64_t tag = receive.tags[0].key
    cdef bint blocked = False
    if receive.unseen != NULL:
        flow.reap([receive])
    if receive.queued or (receive.unseen != NULL and can_move(receive)):
        # Those that the NIC has finished writing can take a copy like any other.
        flow.reap(unseen_since(flow, tag, receive.serial))
        blocked = queue_unseen(flow, tag, receive.serial)
    if receive.queued:
        queue_of(flow, receive).cancel(flow, receive)
        if blocked:
            flow.abort(receive, IMMOVABLE, False)
    elif receive.request != NULL:
        flow.abort(receive, IMMOVABLE, True)
    receive.mark_seen()
    return 0


cdef int restore(Flow flow, Transfer receive, buffer) except -1:
    # For a result that was taken, but did not reach the caller.
    cdef core_api.Buffer unused
    if (receive.movable and receive.fault.code == OK and receive.unseen == NULL
            and not receive.queued and flow.flow != NULL):
        receive.count = 0
        receive.pin(buffer, receive.tags[0].key, True, &unused)
        receive.return_to_index(&flow.unseen)
    return 0


def cancel(Flow flow not None, Transfer transfer not None, buffer=None):
    """Frees a transfer's buffer. True if the transfer has failed, for this or another reason.

    Given its `buffer`, even a receive whose result was taken leaves its message to the next.
    """
    if flow.flow == NULL:
        flow.shut()
    elif transfer.posted and flow.endpoint.try_enter():
        try:
            if flow.sending:
                cancel_send(flow, transfer)
            else:
                if buffer is not None:
                    restore(flow, transfer, buffer)
                cancel_receive(flow, transfer)
        finally:
            flow.endpoint.leave()
    return transfer.fault.code != OK


def abandon(Flow flow not None, Transfer transfer not None, buffer, bint aborts):
    """For a transfer whose result nobody will see, which must not send or swallow a message unseen.

    Cancels a receive, and ends the flow where that is not enough. With `aborts`, it also does so
    for a receive that has not finished.
    """
    if not transfer.posted:
        transfer.unpin()
        return
    if aborts and not flow.sending and transfer.fault.code == OK:
        flow.abort(transfer, ABANDONED, True)
    if transfer.fault.code == OK if flow.sending else not cancel(flow, transfer, buffer):
        flow.abort(transfer, ABANDONED, False)
