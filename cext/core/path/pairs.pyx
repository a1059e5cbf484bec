from cext.base.bits cimport count_bits, lowest_bit
from cext.core.context cimport Core
from cext.core.packet cimport PORTS_MAX, PortList, pair_of
from cext.core.tuning cimport FailoverTuning

cdef enum:
    DOUBLINGS_MAX = 16      # keeps the shift in range


cdef uint32_t spare_distance(const Pairs* pairs, uint32_t pair) noexcept nogil:
    # Each engine lists its spares nearest first.
    cdef uint32_t local = pairs.session.core.ports.striped
    cdef uint32_t remote = pairs.session.ports.striped
    return max(pair // PORTS_MAX + 1, local) - local + max(pair % PORTS_MAX + 1, remote) - remote


cdef uint64_t nearest(const Pairs* pairs, uint64_t candidates) noexcept nogil:
    # Of equals, the one that is in use stays.
    cdef uint32_t best = lowest_bit(candidates & pairs.chosen or candidates)
    while candidates != 0:
        if spare_distance(pairs, lowest_bit(candidates)) < spare_distance(pairs, best):
            best = lowest_bit(candidates)
        candidates &= candidates - 1
    return pair_bit(best)


cdef uint64_t choose(const Pairs* pairs, uint64_t alive) noexcept nogil:
    # Takes the pairs on one rail, then others that bring a new port at both ends, and then at one.
    cdef uint64_t chosen = 0
    cdef uint32_t local_used = 0
    cdef uint32_t remote_used = 0
    cdef uint64_t candidates
    cdef uint32_t local, remote, step
    if alive & pairs.striped == 0:
        return nearest(pairs, alive) if alive != 0 else 0
    for step in range(3):
        candidates = alive & pairs.striped & (pairs.same_rail if step == 0 else pairs.all)
        while candidates != 0:
            local = 1 << (lowest_bit(candidates) // PORTS_MAX)
            remote = 1 << (lowest_bit(candidates) % PORTS_MAX)
            if (local & local_used != 0) + (remote & remote_used != 0) <= (step == 2):
                chosen |= pair_bit(lowest_bit(candidates))
                local_used |= local
                remote_used |= remote
            candidates &= candidates - 1
    return chosen


cdef uint64_t improvements(const Pairs* pairs) noexcept nogil:
    # The pairs that would be chosen if they were found to work.
    cdef uint64_t ideal = choose(pairs, pairs.all)
    cdef uint64_t candidates = pairs.all & ~pairs.alive
    cdef uint64_t found = 0
    cdef uint64_t bit
    if pairs.chosen == ideal or (pairs.rounds == 0 and pairs.fallen == 0):
        return ideal & candidates       # these usually work, so the rest need never be tried
    while candidates != 0:
        bit = pair_bit(lowest_bit(candidates))
        found |= choose(pairs, pairs.alive | bit) & bit
        candidates &= ~bit
    return found


cdef void set_chosen(Pairs* pairs, uint64_t chosen) noexcept nogil:
    pairs.chosen = chosen
    pairs.striping = count_bits(chosen) > 1


cdef public void pairs_set_ports(Pairs* pairs, const Session* session) noexcept nogil:
    cdef const PortList* ours = &session.core.ports
    cdef const PortList* theirs = &session.ports
    cdef uint32_t local, remote
    cdef uint64_t bit
    pairs.session = session
    for local in range(ours.count):
        for remote in range(theirs.count):
            bit = pair_bit(pair_of(local, remote))
            pairs.all |= bit
            if local < ours.striped and remote < theirs.striped:
                pairs.striped |= bit
            if ours.each[local].rail == theirs.each[remote].rail:
                pairs.same_rail |= bit
    pairs.several = count_bits(pairs.all) > 1
    if pairs.alive == 0:
        pairs.alive = pair_bit(lowest_bit(pairs.striped & pairs.same_rail or pairs.striped))
        set_chosen(pairs, pairs.alive)
    if count_bits(pairs.striped) > 1 and pairs.suspects == 0:
        pairs.round_ns = session.core.now_ns
        pairs.rounds = 0


cdef public uint64_t pairs_start_round(Pairs* pairs, uint64_t suspects) noexcept nogil:
    cdef const FailoverTuning* tuning = &pairs.session.core.tuning.failover
    if suspects & ~pairs.suspects != 0:
        pairs.rounds = 0
    if suspects != 0 and pairs.suspects == 0:
        pairs.alive &= pairs.chosen     # the others were last heard long ago
    pairs.accused = suspects & pairs.suspects if pairs.heard[0] != 0 else 0
    pairs.suspects = suspects
    pairs.heard[2] = pairs.heard[1]
    pairs.heard[1] = pairs.heard[0]
    pairs.heard[0] = 0
    cdef uint64_t greeted = pairs.all & ~suspects if suspects != 0 else improvements(pairs)
    cdef int64_t wait_ns = min(
        tuning.grace_ns << min(pairs.rounds, <uint32_t>DOUBLINGS_MAX),
        tuning.round_max_ns if suspects | (greeted & pairs.fallen) != 0
        else tuning.stranger_round_max_ns)
    pairs.round_ns = pairs.session.core.now_ns + wait_ns if greeted | suspects != 0 else 0
    pairs.rounds += 1
    pairs.round += 1
    return greeted


cdef public uint64_t pairs_on_welcome(
    Pairs* pairs, uint32_t pair, uint8_t round, uint64_t suspects,
) noexcept nogil:
    cdef uint64_t bit = pair_bit(pair)
    cdef uint64_t failed = pairs.accused & suspects & ~bit
    cdef const Core* core = pairs.session.core
    if (round != pairs.round or core.now_ns > pairs.round_ns) and pairs.suspects == 0:
        return 0        # a port that holds packets up for so long is no improvement
    if pairs_await_witness(pairs) or failed != 0:
        pairs.round_ns = core.now_ns + core.tuning.failover.grace_ns
    elif pairs.fallen & bit and pairs.suspects == 0:
        pairs.round_ns = core.now_ns + core.tuning.failover.trial_ns
    pairs.heard[0] |= bit
    pairs.accused = 0
    pairs.alive &= ~failed
    pairs.fallen |= failed
    pairs.suspects &= ~failed
    if not pairs.fallen & bit or pairs.heard[1] & pairs.heard[2] & bit or pairs.alive == 0:
        pairs.alive |= bit
        pairs.fallen &= ~bit
    set_chosen(pairs, choose(pairs, pairs.alive))
    return failed
