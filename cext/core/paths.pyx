from libc.stdint cimport uint64_t

from cext.base.bits cimport count_bits, lowest_bit
from cext.base.rng cimport random_below
from cext.core.due cimport due_control
from cext.core.lane cimport link_is_known
from cext.core.packet cimport FIRST_PIPE_PATH
from cext.core.shares cimport has_shares, shares_delivered, shares_next, shares_overtaken
from cext.core.state cimport NEVER, TOKENS_MAX, Path

cdef enum:
    EXPLORE_ONE_IN = 32
    # Where the link's rate is known, a round trip holds dozens of chunks and few answers.
    FAST_EXPLORE_ONE_IN = 256
    FAST_ANSWER_ONE_IN = 8
    FAST_STAY_NS = 1000
    LATE_CHUNKS = 9
    DRAWS_MAX = 3
    TOKENS_MIN = 8
    TOKEN_LAGGING = 128     # added to the path of a token that is kept although the path is late
    LAGGING_ONE_IN = 16     # of the window
    STRIKES_MAX = 16
    RETRY_MAX_NS = 1000000000


cdef uint32_t draw_datagram_path(Core* core, Peer* peer, uint32_t avoid) noexcept nogil:
    cdef uint32_t count = core.config.paths
    cdef uint32_t path = 0
    cdef uint32_t _
    # Draw again rather than scan, which would favour the paths that follow quarantined ones.
    for _ in range(4):
        path = random_below(core.random, count)
        if path != avoid and peer.paths[path].retry_ns == 0:
            return path
    for _ in range(count):
        path = (path + 1) % count
        if path != avoid and peer.paths[path].retry_ns == 0:
            return path
    return path if path != avoid else (path + 1) % count


cdef uint32_t draw_pipe(Core* core, Peer* peer) noexcept nogil:
    cdef uint32_t usable = peer.pipes.usable
    cdef uint32_t _
    for _ in range(random_below(core.random, count_bits(usable))):
        usable &= usable - 1
    return FIRST_PIPE_PATH + lowest_bit(usable)


cdef inline uint32_t draw(Core* core, Peer* peer, uint32_t avoid, bint piped) noexcept nogil:
    return draw_pipe(core, peer) if piped else draw_datagram_path(core, peer, avoid)


cdef public uint32_t paths_other(Core* core, Peer* peer, uint32_t avoid) noexcept nogil:
    # Of a few, the one that delivered last: another may have died unnoticed with the same link.
    cdef uint32_t best = draw(core, peer, avoid, peer.pipes != NULL)
    cdef uint32_t path
    cdef int _
    for _ in range(DRAWS_MAX):
        path = draw(core, peer, avoid, peer.pipes != NULL)
        if peer.paths[path].newest > peer.paths[best].newest:
            best = path
    return best


cdef inline bint takes_chunks(const Peer* peer, uint32_t path) noexcept nogil:
    if peer.pipes != NULL:
        return (peer.pipes.usable >> (path - FIRST_PIPE_PATH)) & 1
    return peer.paths[path].retry_ns == 0


cdef inline double lateness(const Peer* peer, int64_t delay_ns) noexcept nogil:
    # 0 for a path as prompt as the average, and 1 for one that is clearly worse.
    if peer.link_gap_ns != 0:
        return (delay_ns - peer.delay_ns) / (0.5 * peer.base_rtt_ns + 0.25 * peer.delay_ns + 1)
    return <double>(delay_ns - peer.delay_ns) / max(
        LATE_CHUNKS * peer.gap_ns, peer.base_rtt_ns // 2, <int64_t>1)


cdef inline bint is_very_late(const Core* core, double late) noexcept nogil:
    return link_is_known(core) and late >= 1.5


cdef uint32_t next_in_turn(Core* core, Peer* peer) noexcept nogil:
    cdef uint32_t _
    for _ in range(core.config.paths):
        peer.turn_path = peer.turn_path + 1 if peer.turn_path + 1u < core.config.paths else 0
        if peer.paths[peer.turn_path].retry_ns == 0:
            return peer.turn_path
    return random_below(core.random, core.config.paths)


cdef uint32_t explore(Core* core, Peer* peer, uint32_t avoid, bint piped) noexcept nogil:
    # Any path, passing over those that were late until that memory has faded. A first window of
    # many chunks has no tokens yet, and taking paths in turn loads links more evenly than chance.
    cdef bint in_turn = link_is_known(core) and avoid == NO_PATH
    cdef uint32_t path = 0
    cdef int _
    for _ in range(DRAWS_MAX):
        path = next_in_turn(core, peer) if in_turn else draw(core, peer, avoid, piped)
        if lateness(peer, peer.paths[path].delay_ns) < 1:
            break
        peer.paths[path].delay_ns -= peer.paths[path].delay_ns >> 4
    return path


cdef inline uint32_t take_token(Peer* peer) noexcept nogil:
    cdef uint32_t token = peer.tokens[peer.token_first % TOKENS_MAX]
    peer.token_first += 1
    peer.token_count -= 1
    peer.lagging -= token >= TOKEN_LAGGING
    return token


cdef inline void note_lagging(Peer* peer, Sent* sent) noexcept nogil:
    peer.lagging += not sent.lagging
    sent.lagging = True


cdef uint32_t spend_token(Core* core, Peer* peer, Sent* sent) noexcept nogil:
    cdef uint32_t one_in = FAST_EXPLORE_ONE_IN if link_is_known(core) else EXPLORE_ONE_IN
    cdef uint32_t token, path
    if random_below(core.random, one_in) != 0:
        while peer.token_count != 0:
            token = take_token(peer)
            path = token % TOKEN_LAGGING
            if not takes_chunks(peer, path):
                continue
            if token >= TOKEN_LAGGING:
                note_lagging(peer, sent)
                return path
            if not is_very_late(core, lateness(peer, peer.paths[path].delay_ns)):
                return path
    return explore(core, peer, NO_PATH, peer.pipes != NULL)


cdef public uint32_t paths_for_chunk(Core* core, Peer* peer, Sent* sent) noexcept nogil:
    if has_shares(peer):
        return shares_next(peer)
    # Where the CPU is the limit, the host's queue and the window grow large, and chunks go in
    # bursts that the wire can send in one call. Where links are, each chunk picks its own path.
    if peer.burst_left == 0 or not takes_chunks(peer, peer.burst_path):
        peer.burst_path = spend_token(core, peer, sent)
        peer.burst_left = max(
            1u, min(<uint32_t>(min(core.lane.limit, peer.window) / 4), core.config.burst_max))
    peer.burst_left -= 1
    return peer.burst_path


cdef public uint32_t paths_for_control(Core* core, Peer* peer, bint fresh) noexcept nogil:
    # Staying on a path for a moment keeps its socket or queue pair warm in the CPU's cache.
    cdef int64_t stay_ns = FAST_STAY_NS if link_is_known(core) else core.config.refill_ns
    if (not fresh and core.now_ns - peer.control_path_ns < stay_ns
            and peer.paths[peer.control_path].retry_ns == 0):
        return peer.control_path
    # Nothing acknowledges an acknowledgement, so the peer names paths that it has heard on. Once it
    # has stopped doing so, the last one is as likely dead as the best there is.
    cdef uint32_t proven = peer.proven_path - 1
    cdef uint32_t one_in = (
        FAST_ANSWER_ONE_IN if link_is_known(core) and peer.more_expected else EXPLORE_ONE_IN)
    if (peer.proven_path != 0 and not (fresh and proven == peer.control_path)
            and random_below(core.random, one_in if peer.proof_fresh else 2) != 0):
        peer.control_path = proven
    else:
        peer.control_path = explore(core, peer, peer.control_path, False)
    peer.proof_fresh = False
    peer.control_path_ns = core.now_ns
    return peer.control_path


cdef public void paths_delivered(
    Core* core, Peer* peer, uint32_t path, int64_t delay_ns, bint marked,
) noexcept nogil:
    if has_shares(peer):
        shares_delivered(peer, path, delay_ns)
        return
    cdef double late = 1 if marked and not link_is_known(core) else lateness(peer, delay_ns)
    peer.paths[path].delay_ns = delay_ns
    # A slow link that everybody leaves at once stands idle, so a few chunks stay on it.
    if is_very_late(core, late) and peer.lagging * LAGGING_ONE_IN < peer.window:
        path += TOKEN_LAGGING
        peer.lagging += 1
    elif late < -0.125:
        peer.early_path = path + 1
    # Every sender sees a queue a round trip late, and all at once. Moving each token that met it
    # would overshoot, so below the limit only a share move, in proportion.
    elif late >= 1 or (late > 0 and random_below(core.random, 1024) < 288 * late):
        if peer.early_path == 0:
            return
        path = peer.early_path - 1
        peer.early_path = 0
    # Tokens that would wait for long are stale by the time they are spent.
    if peer.token_count >= min(max(<uint32_t>peer.window // 4, <uint32_t>TOKENS_MIN), TOKENS_MAX):
        take_token(peer)
    peer.tokens[(peer.token_first + peer.token_count) % TOKENS_MAX] = path
    peer.token_count += 1


cdef public void paths_overtaken(Peer* peer, Sent* sent, int64_t by_ns) noexcept nogil:
    if has_shares(peer):
        shares_overtaken(peer, sent.path, by_ns)
        return
    if by_ns > peer.base_rtt_ns:
        note_lagging(peer, sent)
    cdef Path* path = &peer.paths[sent.path]
    path.delay_ns = max(path.delay_ns, peer.delay_ns + by_ns)       # the other was late too


cdef public void paths_answered(Peer* peer, uint32_t path) noexcept nogil:
    peer.quarantined -= peer.paths[path].retry_ns != 0
    peer.paths[path].retry_ns = 0
    peer.paths[path].strikes = 0


cdef void strike(Core* core, Peer* peer, Path* path) noexcept nogil:
    path.strikes = min(path.strikes + 1, STRIKES_MAX)
    path.retry_ns = core.now_ns + min(
        peer.timeout_ns << path.strikes, <int64_t>RETRY_MAX_NS)


cdef public void paths_lost(Core* core, Peer* peer, uint32_t path) noexcept nogil:
    cdef Path* lossy = &peer.paths[path]
    lossy.losses += 1
    if lossy.retry_ns != 0:
        return
    strike(core, peer, lossy)
    if peer.quarantined == 0 or lossy.retry_ns < peer.path_retry_ns:
        peer.path_retry_ns = lossy.retry_ns
    peer.quarantined += 1


cdef public void paths_probe(Core* core, Peer* peer) noexcept nogil:
    cdef Path* path
    cdef uint32_t i
    peer.path_retry_ns = NEVER
    for i in range(core.config.paths):
        path = &peer.paths[i]
        if path.retry_ns == 0:
            continue
        if path.retry_ns <= core.now_ns:
            strike(core, peer, path)
            peer.path_probes |= <uint64_t>1 << i
            due_control(core, peer)
        peer.path_retry_ns = min(peer.path_retry_ns, path.retry_ns)
