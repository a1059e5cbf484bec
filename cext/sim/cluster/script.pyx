from cext.sim.events cimport events_add


cdef void on_local(void* script, void* move) noexcept nogil:
    script_done(<Script*>script, <Move*>move)


cdef void advance(Script* script, End* end) noexcept nogil:
    cdef Move* move
    while end.next != script.move_count and end.flying < end.depth:
        move = &script.moves[end.next]
        if move.waiting != 0:
            return
        end.next = move.next
        end.flying += 1
        if script_is_local(script, move.end):
            events_add(script.agenda, 0, on_local, script, move)
        else:
            script.carry(script.transport, move)


cdef void count_down(void* owner, void* subject) noexcept nogil:
    cdef Script* script = <Script*>owner
    cdef Move* move = <Move*>subject
    move.waiting -= 1
    if move.waiting == 0:
        advance(script, &script.ends[move.end])
    elif move.waiting == 1 and move.delay_ns != 0:
        events_add(script.agenda, script.agenda.now_ns + move.delay_ns, count_down, script, move)


cdef inline bint waits_for_start(const Move* move) noexcept nogil:
    return move.waits == 0 and (move.end % 2 == 0 or move.delay_ns != 0)


cdef public void script_prepare(Script* script) noexcept nogil:
    cdef uint32_t i
    cdef Move* move
    script.unfinished += script.move_count
    for i in range(script.move_count):
        move = &script.moves[i]
        move.waiting = move.waits + (move.delay_ns != 0) + waits_for_start(move)
    for i in range(script.end_count):
        script.ends[i].next = script.ends[i].first
        advance(script, &script.ends[i])


cdef public void script_start(Script* script) noexcept nogil:
    cdef uint32_t i
    for i in range(script.move_count):
        if waits_for_start(&script.moves[i]):
            count_down(script, &script.moves[i])


cdef public void script_done(Script* script, Move* move) noexcept nogil:
    cdef End* end = &script.ends[move.end]
    cdef uint32_t i
    end.flying -= 1
    end.finished_ns = script.agenda.now_ns
    for i in range(move.first_follower, (move + 1).first_follower):
        count_down(script, &script.moves[script.followers[i]])
    advance(script, end)
    script_count_finished(script, end.rank)
