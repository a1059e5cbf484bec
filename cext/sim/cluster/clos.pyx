from libc.stdlib cimport calloc, free

from cext.sim.cluster.parcel cimport PARCEL_URGENT, depot_destroy, parcels_append, parcels_pop
from cext.sim.dice cimport dice_chance, dice_roll, scramble
from cext.sim.events cimport events_add, prefetch

cdef enum:
    PAUSED_BY_PEER = 1
    PAUSED_BY_FAULT = 2


# ---- Priority flow control

cdef void set_paused(Clos* clos, Egress* egress, uint8_t reasons) noexcept nogil:
    cdef int64_t now_ns = clos.agenda.now_ns
    if egress.paused:
        egress.tally.paused_ns += now_ns - egress.paused_since_ns
    elif reasons:
        egress.tally.pauses += 1
    egress.paused_since_ns = now_ns
    egress.paused = reasons
    if not reasons:
        clos_ring(clos, egress)


cdef void on_pause(void* clos, void* egress) noexcept nogil:
    set_paused(<Clos*>clos, <Egress*>egress, (<Egress*>egress).paused | PAUSED_BY_PEER)


cdef void on_resume(void* clos, void* egress) noexcept nogil:
    set_paused(<Clos*>clos, <Egress*>egress, (<Egress*>egress).paused & ~PAUSED_BY_PEER)


cdef inline double pause_threshold(const Clos* clos, const Switch* switch) noexcept nogil:
    return (switch.pool_bytes - switch.used_bytes) * clos.plan.pause_share


cdef inline void hold(Clos* clos, Switch* switch, const Parcel* parcel) noexcept nogil:
    cdef Egress* via = <Egress*>parcel.via
    switch.used_bytes += parcel.wire_bytes
    via.held_bytes += parcel.wire_bytes
    if not via.pausing and via.held_bytes > pause_threshold(clos, switch):
        via.pausing = True
        events_add(clos.agenda, clos.agenda.now_ns + clos.plan.delay_ns, on_pause, clos, via)


cdef inline void let_go(Clos* clos, Switch* switch, const Parcel* parcel) noexcept nogil:
    cdef Egress* via = <Egress*>parcel.via
    switch.used_bytes -= parcel.wire_bytes
    via.held_bytes -= parcel.wire_bytes
    if via.pausing and (via.held_bytes == 0 or (
            via.held_bytes + 2 * clos.plan.frame_bytes < pause_threshold(clos, switch))):
        via.pausing = False
        events_add(clos.agenda, clos.agenda.now_ns + clos.plan.delay_ns, on_resume, clos, via)


# ---- Sending

cdef inline int64_t round_up(double time_ns) noexcept nogil:
    return <int64_t>(time_ns + 0.999)


cdef inline void launch(Clos* clos, Egress* egress, Parcel* parcel, double lag_ns) noexcept nogil:
    # Events fall on whole nanoseconds, so a busy port makes up for `lag_ns`.
    cdef int64_t now_ns = clos.agenda.now_ns
    egress.free_ns = (
        max(egress.free_ns, now_ns - lag_ns - clos.burst_ns) + parcel.wire_bytes * egress.byte_ns)
    if egress.impaired and dice_chance(&clos.dice, egress.loss):
        egress.tally.losses += 1
        clos_discard(clos, parcel)
        return
    egress.tally.bytes += parcel.wire_bytes
    egress.tally.packets += 1
    parcel.via = egress
    now_ns = max(now_ns, round_up(egress.free_ns)) + clos.plan.delay_ns
    if egress.far != NULL:
        events_add(clos.agenda, now_ns, on_switch, egress.far, parcel)
    else:
        events_add(clos.agenda, now_ns, clos.accept, egress.nic, parcel)


cdef inline bint deserves_mark(Clos* clos, int64_t queued_bytes) noexcept nogil:
    cdef const Blueprint* plan = &clos.plan
    if plan.ecn_max_bytes == 0 or queued_bytes <= plan.ecn_min_bytes:
        return False
    return queued_bytes > plan.ecn_max_bytes or dice_chance(
        &clos.dice, plan.ecn_probability * (queued_bytes - plan.ecn_min_bytes)
        / (plan.ecn_max_bytes - plan.ecn_min_bytes))


cdef inline Parcel* dequeue(Clos* clos, Egress* egress) noexcept nogil:
    if egress.urgent.first != NULL or egress.paused or egress.ordinary.first == NULL:
        return parcels_pop(&egress.urgent)
    cdef Parcel* parcel = parcels_pop(&egress.ordinary)
    prefetch(egress.ordinary.first)
    egress.queued_bytes -= parcel.wire_bytes
    egress.tally.queued_sum += egress.queued_bytes
    if clos.plan.shared_bytes != 0:
        let_go(clos, egress.near, parcel)
    if deserves_mark(clos, egress.queued_bytes):
        parcel.marked = True
        egress.tally.marks += 1
    return parcel


cdef void on_free(void* owner, void* subject) noexcept nogil:
    cdef Clos* clos = <Clos*>owner
    cdef Egress* egress = <Egress*>subject
    cdef Parcel* parcel = (
        dequeue(clos, egress) if egress.near != NULL else clos.pull(egress.nic, egress.paused))
    egress.busy = False
    if parcel == NULL:
        return
    launch(clos, egress, parcel, 1)
    if egress.near == NULL or egress.ordinary.first != NULL or egress.urgent.first != NULL:
        clos_ring(clos, egress)


cdef public void clos_ring(Clos* clos, Egress* uplink) noexcept nogil:
    if not uplink.busy:
        uplink.busy = True
        uplink.free_ns = max(uplink.free_ns, clos.agenda.now_ns - clos.burst_ns)
        events_add(clos.agenda, round_up(uplink.free_ns), on_free, clos, uplink)


# ---- Receiving

cdef inline Egress* route(Clos* clos, const Switch* switch, const Parcel* parcel) noexcept nogil:
    cdef const Seat* seat = &clos.seats[parcel.destination]
    if switch.tier == LEAF_DOWN:
        if switch.number == seat.leaf:
            return &clos.tiers[LEAF_DOWN][parcel.destination]
    elif switch.tier == CORE_DOWN:
        return &switch.downlinks[seat.pod * clos.plan.cores]
    elif switch.pod == seat.pod:
        return &switch.downlinks[seat.leaf * clos.plan.spines]
    return &switch.uplinks[
        (scramble(switch.salt + parcel.entropy) >> 32) * switch.uplink_count >> 32]


cdef inline bint has_room(const Clos* clos, const Egress* egress, uint32_t size) noexcept nogil:
    if clos.plan.shared_bytes != 0:
        return egress.near.used_bytes + size <= clos.plan.shared_bytes
    return egress.queued_bytes + size <= clos.plan.buffer_bytes


cdef void on_switch(void* owner, void* subject) noexcept nogil:
    cdef Switch* switch = <Switch*>owner
    cdef Clos* clos = switch.clos
    cdef Parcel* parcel = <Parcel*>subject
    cdef Egress* egress = route(clos, switch, parcel)
    if not egress.busy and not egress.paused and egress.free_ns <= clos.agenda.now_ns:
        launch(clos, egress, parcel, 0)
        return
    if parcel.flags & PARCEL_URGENT:
        parcels_append(&egress.urgent, parcel)
    elif has_room(clos, egress, parcel.wire_bytes):
        parcels_append(&egress.ordinary, parcel)
        egress.queued_bytes += parcel.wire_bytes
        egress.tally.queued_max = max(egress.tally.queued_max, egress.queued_bytes)
        if clos.plan.shared_bytes != 0:
            hold(clos, switch, parcel)
    else:
        egress.tally.drops += 1
        clos_discard(clos, parcel)
        return
    clos_ring(clos, egress)


# ---- Building and watching

cdef void join(Clos* clos, int up, uint32_t index, Switch* lower, Switch* upper) noexcept nogil:
    # A port's headroom takes what arrives while a pause is on its way.
    cdef const Blueprint* plan = &clos.plan
    cdef int64_t headroom_bytes = (
        <int64_t>(3 * plan.bits_per_second / 8e9 * plan.delay_ns) + 2 * plan.frame_bytes)
    cdef Egress* uplink = &clos.tiers[up][index]
    cdef Egress* downlink = &clos.tiers[up + 1][index]
    uplink.near = downlink.far = lower
    uplink.far = downlink.near = upper
    uplink.byte_ns = downlink.byte_ns = 8e9 / plan.bits_per_second
    upper.pool_bytes -= headroom_bytes
    if lower != NULL:
        lower.pool_bytes -= headroom_bytes
        if lower.uplink_count == 0:
            lower.uplinks = uplink
        lower.uplink_count += 1


cdef void name_switches(Clos* clos, Switch* switches, uint32_t count, int tier) noexcept nogil:
    cdef uint32_t number
    for number in range(count):
        switches[number].clos = clos
        switches[number].salt = dice_roll(&clos.dice)
        switches[number].tier = tier
        switches[number].number = number
        switches[number].pool_bytes = clos.plan.shared_bytes


cdef public bint clos_build(Clos* clos) noexcept nogil:
    cdef const Blueprint* plan = &clos.plan
    cdef uint32_t fan = plan.cores // plan.spines
    cdef uint32_t i, leaf, spine
    clos.burst_ns = plan.burst_bytes * 8e9 / plan.bits_per_second
    clos.tier_sizes[HOST_UP] = clos.tier_sizes[LEAF_DOWN] = plan.hosts
    clos.tier_sizes[LEAF_UP] = clos.tier_sizes[SPINE_DOWN] = plan.leaves * plan.spines
    clos.tier_sizes[SPINE_UP] = clos.tier_sizes[CORE_DOWN] = plan.pods * plan.cores
    for i in range(TIERS):
        clos.tiers[i] = <Egress*>calloc(clos.tier_sizes[i] + 1, sizeof(Egress))
        if clos.tiers[i] == NULL:
            return False
    clos.switches = <Switch*>calloc(
        plan.leaves + plan.pods * plan.spines + plan.cores, sizeof(Switch))
    clos.seats = <Seat*>calloc(plan.hosts, sizeof(Seat))
    if clos.switches == NULL or clos.seats == NULL:
        return False
    cdef Switch* leaves = clos.switches
    cdef Switch* spines = leaves + plan.leaves
    cdef Switch* cores = spines + plan.pods * plan.spines
    name_switches(clos, leaves, plan.leaves, LEAF_DOWN)
    name_switches(clos, spines, plan.pods * plan.spines, SPINE_DOWN)
    name_switches(clos, cores, plan.cores, CORE_DOWN)
    for i in range(plan.pods * plan.spines):
        spines[i].pod = i // plan.spines
        spines[i].downlinks = &clos.tiers[SPINE_DOWN][i % plan.spines]
    for i in range(plan.cores):
        cores[i].downlinks = &clos.tiers[CORE_DOWN][i % plan.spines * fan + i // plan.spines]
    for i in range(plan.hosts):
        clos.seats[i].leaf = i % plan.leaves
        clos.seats[i].pod = i % plan.pods
        join(clos, HOST_UP, i, NULL, &leaves[i % plan.leaves])
    for i in range(clos.tier_sizes[LEAF_UP]):
        leaf = i // plan.spines
        spine = leaf % plan.pods * plan.spines + i % plan.spines
        join(clos, LEAF_UP, i, &leaves[leaf], &spines[spine])
    for i in range(clos.tier_sizes[SPINE_UP]):
        spine = i // fan
        join(clos, SPINE_UP, i, &spines[spine], &cores[i % fan * plan.spines + spine % plan.spines])
    return True


cdef public void clos_destroy(Clos* clos) noexcept nogil:
    cdef int tier
    for tier in range(TIERS):
        free(clos.tiers[tier])
    free(clos.switches)
    free(clos.seats)
    depot_destroy(&clos.depot)


cdef public void clos_impair(Clos* clos, Egress* egress, double speed, double loss) noexcept nogil:
    egress.loss = loss
    egress.impaired = loss > 0
    if speed > 0:
        egress.byte_ns = 8e9 / (speed * clos.plan.bits_per_second)
    set_paused(clos, egress, egress.paused & PAUSED_BY_PEER | (0 if speed > 0 else PAUSED_BY_FAULT))


cdef public void clos_update_tallies(Clos* clos) noexcept nogil:
    cdef uint32_t tier, i
    for tier in range(TIERS):
        for i in range(clos.tier_sizes[tier]):
            if clos.tiers[tier][i].paused:
                set_paused(clos, &clos.tiers[tier][i], clos.tiers[tier][i].paused)
