from libc.stdint cimport uint32_t

from cext.core.state cimport NEVER


cdef inline void put(Core* core, Peer* peer, uint32_t index) noexcept nogil:
    core.heap[index] = peer
    peer.heap_index = index + 1


cdef void settle(Core* core, Peer* peer, uint32_t index) noexcept nogil:
    cdef uint32_t child
    while index > 0 and core.heap[(index - 1) // 2].timer_ns > peer.timer_ns:
        put(core, core.heap[(index - 1) // 2], index)
        index = (index - 1) // 2
    while 2 * index + 1 < core.heap_count:
        child = 2 * index + 1
        if (child + 1 < core.heap_count
                and core.heap[child + 1].timer_ns < core.heap[child].timer_ns):
            child += 1
        if core.heap[child].timer_ns >= peer.timer_ns:
            break
        put(core, core.heap[child], index)
        index = child
    put(core, peer, index)


cdef public void timer_set(Core* core, Peer* peer, int64_t when_ns) noexcept nogil:
    if when_ns == NEVER or (peer.heap_index != 0 and peer.timer_ns <= when_ns):
        return
    if peer.heap_index == 0:
        core.heap_count += 1
        peer.heap_index = core.heap_count
    peer.timer_ns = when_ns
    settle(core, peer, peer.heap_index - 1)


cdef public void timer_clear(Core* core, Peer* peer) noexcept nogil:
    if peer.heap_index == 0:
        return
    core.heap_count -= 1
    if core.heap[core.heap_count] != peer:
        settle(core, core.heap[core.heap_count], peer.heap_index - 1)
    peer.heap_index = 0
