from libc.stdlib cimport calloc, free

from cext.base.rng cimport scramble
from cext.sim.cluster.sim_packet cimport (
    PACKET_CONTROL_CLASS, packet_pool_destroy, queue_append, queue_pop)
from cext.sim.events cimport events_add, prefetch
from cext.sim.rng cimport rng_chance, rng_next

cdef enum:
    PAUSED_BY_PEER = 1
    PAUSED_BY_FAULT = 2


# ---- Priority flow control

cdef void set_paused(Clos* clos, Egress* egress, uint8_t reasons) noexcept nogil:
    cdef int64_t now_ns = clos.events.now_ns
    if egress.paused:
        egress.counters.paused_ns += now_ns - egress.paused_since_ns
    elif reasons:
        egress.counters.pauses += 1
    egress.paused_since_ns = now_ns
    egress.paused = reasons
    if not reasons:
        clos_wake_port(clos, egress)


cdef void on_pause(void* clos, void* egress) noexcept nogil:
    set_paused(<Clos*>clos, <Egress*>egress, (<Egress*>egress).paused | PAUSED_BY_PEER)


cdef void on_resume(void* clos, void* egress) noexcept nogil:
    set_paused(<Clos*>clos, <Egress*>egress, (<Egress*>egress).paused & ~PAUSED_BY_PEER)


cdef inline double pause_threshold(const Clos* clos, const Switch* switch) noexcept nogil:
    return (switch.pool_bytes - switch.used_bytes) * clos.config.pause_share


cdef inline void pfc_admit(Clos* clos, Switch* switch, const SimPacket* packet) noexcept nogil:
    cdef Egress* via = <Egress*>packet.via
    switch.used_bytes += packet.wire_bytes
    via.held_bytes += packet.wire_bytes
    if not via.pausing and via.held_bytes > pause_threshold(clos, switch):
        via.pausing = True
        events_add(clos.events, clos.events.now_ns + clos.config.delay_ns, on_pause, clos, via)


cdef inline void pfc_release(Clos* clos, Switch* switch, const SimPacket* packet) noexcept nogil:
    cdef Egress* via = <Egress*>packet.via
    switch.used_bytes -= packet.wire_bytes
    via.held_bytes -= packet.wire_bytes
    # The link resumes two frames below the threshold, so that it does not flap.
    if via.pausing and (via.held_bytes == 0 or (
            via.held_bytes + 2 * clos.config.frame_bytes < pause_threshold(clos, switch))):
        via.pausing = False
        events_add(clos.events, clos.events.now_ns + clos.config.delay_ns, on_resume, clos, via)


# ---- Sending

cdef inline int64_t round_up(double time_ns) noexcept nogil:
    return <int64_t>(time_ns + 0.999)


cdef inline void serialize(
    Clos* clos, Egress* egress, SimPacket* packet, double lag_ns,
) noexcept nogil:
    # Events fall on whole nanoseconds, so a busy port makes up for `lag_ns`.
    cdef int64_t now_ns = clos.events.now_ns
    egress.free_ns = (
        max(egress.free_ns, now_ns - lag_ns - clos.burst_ns) + packet.wire_bytes * egress.byte_ns)
    if egress.impaired and rng_chance(&clos.rng, egress.loss):
        egress.counters.losses += 1
        clos_discard(clos, packet)
        return
    egress.counters.bytes += packet.wire_bytes
    egress.counters.packets += 1
    packet.via = egress
    now_ns = max(now_ns, round_up(egress.free_ns)) + clos.config.delay_ns
    if egress.far != NULL:
        events_add(clos.events, now_ns, on_switch, egress.far, packet)
    else:
        events_add(clos.events, now_ns, clos.accept, egress.nic, packet)


cdef inline bint should_mark(Clos* clos, int64_t queued_bytes) noexcept nogil:
    cdef const ClosConfig* config = &clos.config
    if config.ecn_max_bytes == 0 or queued_bytes <= config.ecn_min_bytes:
        return False
    return queued_bytes > config.ecn_max_bytes or rng_chance(
        &clos.rng, config.ecn_probability * (queued_bytes - config.ecn_min_bytes)
        / (config.ecn_max_bytes - config.ecn_min_bytes))


cdef inline SimPacket* dequeue(Clos* clos, Egress* egress) noexcept nogil:
    if egress.control.first != NULL or egress.paused or egress.data.first == NULL:
        return queue_pop(&egress.control)
    cdef SimPacket* packet = queue_pop(&egress.data)
    prefetch(egress.data.first)
    egress.queued_bytes -= packet.wire_bytes
    egress.counters.queued_sum += egress.queued_bytes
    if clos.config.shared_bytes != 0:
        pfc_release(clos, egress.near, packet)
    if should_mark(clos, egress.queued_bytes):
        packet.marked = True
        egress.counters.marks += 1
    return packet


cdef void on_port_free(void* owner, void* subject) noexcept nogil:
    cdef Clos* clos = <Clos*>owner
    cdef Egress* egress = <Egress*>subject
    cdef SimPacket* packet = (
        dequeue(clos, egress) if egress.near != NULL else clos.pull(egress.nic, egress.paused))
    egress.busy = False
    if packet == NULL:
        return
    serialize(clos, egress, packet, 1)
    if egress.near == NULL or egress.data.first != NULL or egress.control.first != NULL:
        clos_wake_port(clos, egress)


cdef public void clos_wake_port(Clos* clos, Egress* egress) noexcept nogil:
    if not egress.busy:
        egress.busy = True
        egress.free_ns = max(egress.free_ns, clos.events.now_ns - clos.burst_ns)
        events_add(clos.events, round_up(egress.free_ns), on_port_free, clos, egress)


# ---- Receiving

cdef inline Egress* choose_egress(
    Clos* clos, const Switch* switch, const SimPacket* packet,
) noexcept nogil:
    cdef const HostPosition* position = &clos.positions[packet.destination]
    if switch.tier == LEAF_DOWN:
        if switch.number == position.leaf:
            return &clos.tiers[LEAF_DOWN][packet.destination]
    elif switch.tier == CORE_DOWN:
        return &switch.downlinks[position.pod * clos.config.cores]
    elif switch.pod == position.pod:
        return &switch.downlinks[position.leaf * clos.config.spines]
    return &switch.uplinks[
        (scramble(switch.salt + packet.entropy) >> 32) * switch.uplink_count >> 32]


cdef inline bint has_room(const Clos* clos, const Egress* egress, uint32_t size) noexcept nogil:
    if clos.config.shared_bytes != 0:
        return egress.near.used_bytes + size <= clos.config.shared_bytes
    return egress.queued_bytes + size <= clos.config.buffer_bytes


cdef inline bint crosses_rails(const Clos* clos, const SimPacket* packet) noexcept nogil:
    cdef Egress* via = <Egress*>packet.via
    return via.near == NULL and (
        clos_port(clos, via - clos.tiers[HOST_UP]) != clos_port(clos, packet.destination))


cdef void on_switch(void* owner, void* subject) noexcept nogil:
    cdef Switch* switch = <Switch*>owner
    cdef Clos* clos = switch.clos
    cdef SimPacket* packet = <SimPacket*>subject
    cdef Egress* egress = choose_egress(clos, switch, packet)
    if clos.config.isolated and crosses_rails(clos, packet):
        clos_discard(clos, packet)
        return
    if not egress.busy and not egress.paused and egress.free_ns <= clos.events.now_ns:
        serialize(clos, egress, packet, 0)
        return
    if packet.flags & PACKET_CONTROL_CLASS:
        queue_append(&egress.control, packet)
    elif has_room(clos, egress, packet.wire_bytes):
        queue_append(&egress.data, packet)
        egress.queued_bytes += packet.wire_bytes
        egress.counters.queued_max = max(egress.counters.queued_max, egress.queued_bytes)
        if clos.config.shared_bytes != 0:
            pfc_admit(clos, switch, packet)
    else:
        egress.counters.drops += 1
        clos_discard(clos, packet)
        return
    clos_wake_port(clos, egress)


# ---- Building, impairing and measuring

cdef void add_link(Clos* clos, int up, uint32_t index, Switch* lower, Switch* upper) noexcept nogil:
    # A port's headroom takes what arrives while a pause is on its way: a round trip, with one more
    # delay as a margin, and a frame in progress at each end.
    cdef const ClosConfig* config = &clos.config
    cdef double rate = (
        config.port_bits_per_second[clos_port(clos, index)] if up == HOST_UP
        else config.bits_per_second)
    cdef int64_t headroom_bytes = (
        <int64_t>(3 * rate / 8e9 * config.delay_ns) + 2 * config.frame_bytes)
    cdef Egress* uplink = &clos.tiers[up][index]
    cdef Egress* downlink = &clos.tiers[up + 1][index]
    uplink.near = downlink.far = lower
    uplink.far = downlink.near = upper
    uplink.byte_ns = downlink.byte_ns = 8e9 / rate
    uplink.bits_per_second = downlink.bits_per_second = rate
    upper.pool_bytes -= headroom_bytes
    if lower != NULL:
        lower.pool_bytes -= headroom_bytes
        if lower.uplink_count == 0:
            lower.uplinks = uplink
        lower.uplink_count += 1


cdef void init_switches(Clos* clos, Switch* switches, uint32_t count, int tier) noexcept nogil:
    cdef uint32_t number
    for number in range(count):
        switches[number].clos = clos
        switches[number].salt = rng_next(&clos.rng)
        switches[number].tier = tier
        switches[number].number = number
        switches[number].pool_bytes = clos.config.shared_bytes


cdef public bint clos_build(Clos* clos, const uint32_t* host_leaves) noexcept nogil:
    cdef const ClosConfig* config = &clos.config
    cdef uint32_t fan = config.cores // config.spines
    cdef uint32_t i, leaf, spine, core
    clos.burst_ns = config.burst_bytes * 8e9 / config.bits_per_second
    clos.tier_sizes[HOST_UP] = clos.tier_sizes[LEAF_DOWN] = config.hosts * config.ports
    clos.tier_sizes[LEAF_UP] = clos.tier_sizes[SPINE_DOWN] = config.leaves * config.spines
    clos.tier_sizes[SPINE_UP] = clos.tier_sizes[CORE_DOWN] = config.pods * config.cores
    for i in range(TIERS):
        clos.tiers[i] = <Egress*>calloc(clos.tier_sizes[i] + 1, sizeof(Egress))
        if clos.tiers[i] == NULL:
            return False
    clos.switches = <Switch*>calloc(
        config.leaves + config.pods * config.spines + config.cores, sizeof(Switch))
    clos.positions = <HostPosition*>calloc(clos.tier_sizes[HOST_UP], sizeof(HostPosition))
    if clos.switches == NULL or clos.positions == NULL:
        return False
    cdef Switch* leaves = clos.switches
    cdef Switch* spines = leaves + config.leaves
    cdef Switch* cores = spines + config.pods * config.spines
    init_switches(clos, leaves, config.leaves, LEAF_DOWN)
    init_switches(clos, spines, config.pods * config.spines, SPINE_DOWN)
    init_switches(clos, cores, config.cores, CORE_DOWN)
    for i in range(config.pods * config.spines):
        spines[i].pod = i // config.spines
        spines[i].downlinks = &clos.tiers[SPINE_DOWN][i % config.spines]
    for i in range(config.cores):
        cores[i].downlinks = &clos.tiers[CORE_DOWN][i % config.spines * fan + i // config.spines]
    for i in range(clos.tier_sizes[HOST_UP]):
        leaf = host_leaves[i % config.hosts]
        clos.positions[i].leaf = leaf
        clos.positions[i].pod = leaf % config.pods
        add_link(clos, HOST_UP, i, NULL, &leaves[leaf])
    for i in range(clos.tier_sizes[LEAF_UP]):
        leaf = i // config.spines
        spine = leaf % config.pods * config.spines + i % config.spines
        add_link(clos, LEAF_UP, i, &leaves[leaf], &spines[spine])
    for i in range(clos.tier_sizes[SPINE_UP]):
        spine = i // fan
        core = i % fan * config.spines + spine % config.spines
        add_link(clos, SPINE_UP, i, &spines[spine], &cores[core])
    return True


cdef public void clos_destroy(Clos* clos) noexcept nogil:
    cdef int tier
    for tier in range(TIERS):
        free(clos.tiers[tier])
    free(clos.switches)
    free(clos.positions)
    packet_pool_destroy(&clos.pool)


cdef public void clos_impair(Clos* clos, Egress* egress, double speed, double loss) noexcept nogil:
    egress.loss = loss
    egress.impaired = loss > 0
    if speed > 0:
        egress.byte_ns = 8e9 / (speed * egress.bits_per_second)
    set_paused(clos, egress, egress.paused & PAUSED_BY_PEER | (0 if speed > 0 else PAUSED_BY_FAULT))


cdef public void clos_update_counters(Clos* clos) noexcept nogil:
    cdef uint32_t tier, i
    for tier in range(TIERS):
        for i in range(clos.tier_sizes[tier]):
            if clos.tiers[tier][i].paused:
                set_paused(clos, &clos.tiers[tier][i], clos.tiers[tier][i].paused)
