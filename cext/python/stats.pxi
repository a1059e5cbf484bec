# The engine's counters as dictionaries. They are copied first, because making a Python object with
# the engine locked could run a destructor that locks it again.

from cext.core.packet cimport FIRST_PIPE_PATH


cdef dict path_stats(int index, const state.Path* path):
    return {
        "path": index,
        "chunks": path.chunks,
        "losses": path.losses,
        "delay_ns": path.delay_ns,
        "quarantined": path.retry_ns != 0,
    }


cdef dict peer_stats(const state.Peer* peer, list paths, bint connected):
    cdef dict counters = peer.counters
    return {
        "name": text_of(peer.name),
        "address": address_text(&peer.address),
        "engine": peer.engine,
        "connected": connected,
        **counters,
        "chunk_bytes": peer.chunk_bytes,
        "window_chunks": peer.window,
        "base_rtt_ns": peer.base_rtt_ns,
        "delay_ns": peer.delay_ns,
        "paths": [path_stats(i, &peer.paths[i]) for i in paths],
    }


cdef uint32_t copy_peers(const Pool* pool, state.Peer* copies) noexcept nogil:
    cdef const state.Peer* peer
    cdef uint32_t slot, count = 0
    for slot in range(pool.slots):
        peer = <const state.Peer*>pool_at(pool, slot)
        if peer != NULL:
            copies[count] = peer[0]
            count += 1
    return count


cdef dict engine_stats(Engine* engine):
    cdef Core* core = engine_lock(engine)
    cdef state.Counters counters = core.counters
    cdef double budget = core.budget.chunks
    cdef uint64_t send_errors = engine.wire.send_errors
    cdef uint32_t queue_pairs = engine.wire.queue_pairs
    cdef uint32_t former = core.former_peers.used
    cdef uint32_t count = former + core.peers.used
    cdef state.Peer* peers = <state.Peer*>malloc((count + 1) * sizeof(state.Peer))
    if peers != NULL:
        copy_peers(&core.former_peers, peers)
        copy_peers(&core.peers, peers + former)
    engine_unlock(engine)
    if peers == NULL:
        raise MemoryError()
    cdef dict totals
    try:
        totals = counters
        # Those of datagrams, then those of pipes.
        paths = [*range(core.config.paths)]
        paths += range(FIRST_PIPE_PATH, FIRST_PIPE_PATH + core.config.pipes_per_peer)
        return {
            "address": address_text(&engine.device.address),
            "engine": core.engine,
            "queue_pairs": queue_pairs,
            "packet_bytes": core.config.packet_bytes,
            "budget_chunks": budget,
            **totals,
            "send_errors": send_errors,
            "peers": [peer_stats(&peers[i], paths, i >= former) for i in range(count)],
        }
    finally:
        free(peers)
