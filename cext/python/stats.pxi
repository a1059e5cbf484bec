# The engine's counters as dictionaries. They are copied first, because making a Python object with
# the engine locked could run a destructor that locks it again.

from cext.core.packet cimport FIRST_PIPE_PATH
from cext.core.stats cimport CoreStats, PeerStats, core_former_peer, core_peer_stats, core_stats


cdef dict peer_stats(const PeerStats* peer, list paths, bint connected):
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
        "paths": [dict({"path": i}, **peer.paths[<int>i]) for i in paths],
    }


cdef dict engine_stats(Engine* engine):
    cdef Core* core = engine_lock(engine)
    cdef CoreStats stats
    core_stats(core, &stats)
    cdef uint64_t send_errors = engine.wire.send_errors
    cdef uint32_t queue_pairs = engine.wire.queue_pairs
    cdef uint32_t slot, count = stats.former_slots
    cdef PeerStats* peers = <PeerStats*>malloc(
        (count + stats.records.peers + 1) * sizeof(PeerStats))
    if peers != NULL:
        for slot in range(stats.former_slots):
            peers[slot] = core_former_peer(core, slot)[0]
        for slot in range(stats.peer_slots):
            count += core_peer_stats(core, slot, &peers[count])
    engine_unlock(engine)
    if peers == NULL:
        raise MemoryError()
    cdef dict totals
    try:
        totals = stats.counters
        # Those of datagrams, then those of pipes.
        paths = [*range(core.config.paths)]
        paths += range(FIRST_PIPE_PATH, FIRST_PIPE_PATH + core.config.pipes_per_peer)
        return {
            "address": address_text(&engine.device.address),
            "engine": stats.engine,
            "queue_pairs": queue_pairs,
            "packet_bytes": core.config.packet_bytes,
            "budget_chunks": stats.budget,
            **totals,
            "send_errors": send_errors,
            "peers": [peer_stats(&peers[i], paths, i >= stats.former_slots) for i in range(count)],
        }
    finally:
        free(peers)
