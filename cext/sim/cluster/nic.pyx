from libc.stdlib cimport calloc, free
from libc.string cimport memcpy

from cext.base.pool cimport pool_destroy, pool_give, pool_init, pool_take
from cext.core.packet cimport ahead
from cext.sim.cluster.clos cimport HOST_UP, LEAF_DOWN, clos_discard, clos_parcel, clos_ring
from cext.sim.cluster.dcqcn cimport dcqcn_notified, dcqcn_recover
from cext.sim.cluster.parcel cimport (
    NOTICE_BROKEN, NOTICE_COMPLETED, NOTICE_DEPARTED, PARCEL_ACK, PARCEL_ASKS, PARCEL_CONGESTION,
    PARCEL_DATAGRAM, PARCEL_MESSAGE, PARCEL_NAK, PARCEL_SEGMENT, PARCEL_TICKETED, PARCEL_URGENT,
    parcel_header, parcels_append, parcels_pop)
from cext.sim.cluster.process cimport process_notify
from cext.sim.dice cimport scramble
from cext.sim.events cimport events_add, prefetch
from cext.sim.faults.port cimport FRAMING_BYTES
from cext.sim.faults.verdict cimport verdict_out_of_memory

cdef enum:
    SEGMENT_BYTES = FRAMING_BYTES + 16      # the base transport header and the invariant CRC
    ADDRESS_BYTES = 16                      # in the first segment of a write
    ACK_BYTES = SEGMENT_BYTES + 4
    CONGESTION_BYTES = SEGMENT_BYTES + 16
    SEGMENTS_PER_ACK = 64                   # at most; the last of a message always asks


cdef inline uint32_t entropy(const Process* sender, uint32_t host, uint32_t label) noexcept nogil:
    return <uint32_t>scramble(scramble(<uint64_t>sender.rank << 32 | host) + label)


cdef inline void join_round(Nic* nic, Pair* pair) noexcept nogil:
    pair.waiting = True
    pair.next = NULL
    if nic.first == NULL:
        nic.first = pair
    else:
        nic.last.next = pair
    nic.last = pair


# ---- The sending end of a connection

cdef void on_paced(void* owner, void* pair) noexcept nogil:
    cdef Nic* nic = <Nic*>owner
    join_round(nic, <Pair*>pair)
    clos_ring(nic.nics.clos, nic.uplink)


cdef void send_at_once(Nic* nic, Pair* pair) noexcept nogil:
    cdef Parcel* parcel
    while pair.cursor != NULL:
        parcel = next_segment(nic.nics, pair)
        if parcel == NULL:
            return
        parcel.flags |= PARCEL_URGENT
        parcels_append(&nic.urgent, parcel)
    clos_ring(nic.nics.clos, nic.uplink)


cdef inline void want_turn(Nics* nics, Pair* pair) noexcept nogil:
    cdef Nic* nic = &nics.by_host[pair.sender.process.host]
    if pair.waiting or pair.cursor == NULL:
        return
    if pair.urgent:
        send_at_once(nic, pair)
        return
    pair.waiting = True
    if pair.paced_ns > nics.clos.agenda.now_ns:
        events_add(nics.clos.agenda, <int64_t>pair.paced_ns, on_paced, nic, pair)
    else:
        on_paced(nic, pair)


cdef void notify_sender(Nics* nics, Pair* pair, uint8_t kind) noexcept nogil:
    cdef Parcel* notice = clos_parcel(nics.clos, kind, WORK_HEADER_BYTES)
    if notice != NULL:
        notice.subject = pair
        memcpy(parcel_header(notice), pair.oldest.header, WORK_HEADER_BYTES)
        process_notify(pair.sender.process, notice)


cdef void drop_oldest(Nics* nics, Pair* pair) noexcept nogil:
    cdef Work* work = pair.oldest
    pair.oldest = work.next
    pool_give(&nics.works, work)


cdef void go_back(Nics* nics, Pair* pair) noexcept nogil:
    pair.sending = pair.acknowledged
    pair.cursor = pair.oldest
    want_turn(nics, pair)


cdef void on_timer(void* owner, void* subject) noexcept nogil:
    cdef Nics* nics = <Nics*>owner
    cdef Pair* pair = <Pair*>subject
    pair.timing = pair.sender.open and pair.acknowledged != pair.highest
    if not pair.timing:
        return
    if nics.clos.agenda.now_ns >= pair.progress_ns + nics.retry_ns:
        if pair.retries == nics.retries_max:
            notify_sender(nics, pair, NOTICE_BROKEN)
            pair_close(nics, &pair.sender)
            return
        pair.retries += 1
        pair.progress_ns = nics.clos.agenda.now_ns
        go_back(nics, pair)
    events_add(nics.clos.agenda, pair.progress_ns + nics.retry_ns, on_timer, nics, pair)


cdef inline Parcel* cut_segment(Nics* nics, Pair* pair) noexcept nogil:
    cdef Work* work = pair.cursor
    cdef bint last = pair.sending + 1 == work.stop
    cdef Parcel* parcel = (
        clos_parcel(nics.clos, PARCEL_MESSAGE, WORK_HEADER_BYTES) if last
        else clos_parcel(nics.clos, PARCEL_SEGMENT, 0))
    cdef uint32_t left
    if parcel == NULL:
        return NULL
    if ahead(pair.sending, work.first_of_send) < 0:
        left = work.write_bytes - (pair.sending - work.first) * nics.mtu
        parcel.wire_bytes = SEGMENT_BYTES + ADDRESS_BYTES * (pair.sending == work.first)
    else:
        left = work.send_bytes - (pair.sending - work.first_of_send) * nics.mtu
        parcel.wire_bytes = SEGMENT_BYTES
    parcel.wire_bytes += min(left, nics.mtu)
    parcel.subject = pair
    parcel.sequence = pair.sending
    parcel.entropy = pair.entropy
    parcel.destination = pair.receiver.process.host
    pair.sending += 1
    if last or (pair.sending - work.first) % SEGMENTS_PER_ACK == 0:
        parcel.flags = PARCEL_ASKS
    if last:
        parcel.length = work.write_bytes + work.send_bytes
        memcpy(parcel_header(parcel), work.header, WORK_HEADER_BYTES)
        pair.cursor = work.next
    return parcel


cdef inline Parcel* next_segment(Nics* nics, Pair* pair) noexcept nogil:
    cdef int64_t now_ns = nics.clos.agenda.now_ns
    cdef Parcel* parcel = cut_segment(nics, pair)
    cdef double length_ns
    if parcel == NULL:
        return NULL
    if pair.acknowledged == pair.highest:
        pair.progress_ns = now_ns
        if not pair.timing:
            pair.timing = True
            events_add(nics.clos.agenda, now_ns + nics.retry_ns, on_timer, nics, pair)
    if ahead(pair.sending, pair.highest) > 0:
        pair.highest = pair.sending
        nics.tally.segments += 1
    else:
        nics.tally.segments_resent += 1
    if pair.dcqcn.rate < 1:
        dcqcn_recover(&pair.dcqcn, &nics.dcqcn, now_ns)
        length_ns = parcel.wire_bytes * 8e9 / nics.clos.plan.bits_per_second / pair.dcqcn.rate
        pair.paced_ns = max(pair.paced_ns, now_ns - length_ns) + length_ns
    return parcel


cdef void on_answer(Nics* nics, Pair* pair, const Parcel* answer) noexcept nogil:
    if answer.kind == PARCEL_CONGESTION:
        dcqcn_notified(&pair.dcqcn, &nics.dcqcn, nics.clos.agenda.now_ns)
        return
    if ahead(answer.sequence, pair.acknowledged) > 0:
        pair.acknowledged = answer.sequence
        pair.progress_ns = nics.clos.agenda.now_ns
        pair.retries = 0
    while pair.oldest != NULL and ahead(pair.acknowledged, pair.oldest.stop) >= 0:
        notify_sender(nics, pair, NOTICE_COMPLETED)
        drop_oldest(nics, pair)
    if answer.kind == PARCEL_NAK or ahead(pair.acknowledged, pair.sending) > 0:
        go_back(nics, pair)


# ---- Its receiving end

cdef void answer(Nic* nic, Pair* pair, uint8_t kind) noexcept nogil:
    cdef Parcel* parcel = clos_parcel(nic.nics.clos, kind, 0)
    if parcel == NULL:
        return
    parcel.subject = pair
    parcel.sequence = pair.expected
    parcel.entropy = ~pair.entropy
    parcel.destination = pair.sender.process.host
    parcel.wire_bytes = CONGESTION_BYTES if kind == PARCEL_CONGESTION else ACK_BYTES
    if kind == PARCEL_CONGESTION or pair.urgent:
        parcel.flags = PARCEL_URGENT
        parcels_append(&nic.urgent, parcel)
    else:
        parcels_append(&nic.answers, parcel)
    clos_ring(nic.nics.clos, nic.uplink)


cdef inline bint on_segment(Nic* nic, Pair* pair, Parcel* parcel) noexcept nogil:
    # Returns whether the process is to be told.
    cdef Nics* nics = nic.nics
    cdef int early = ahead(parcel.sequence, pair.expected)
    if parcel.marked and nics.dcqcn.enabled and (
            nics.clos.agenda.now_ns >= pair.next_notification_ns):
        pair.next_notification_ns = nics.clos.agenda.now_ns + nics.dcqcn.decrease_ns
        nics.tally.notifications += 1
        answer(nic, pair, PARCEL_CONGESTION)
    if early > 0:
        if not pair.refused:
            answer(nic, pair, PARCEL_NAK)
        pair.refused = True
        return False
    if early == 0:
        pair.expected += 1
        pair.refused = False
    if parcel.flags & PARCEL_ASKS:
        answer(nic, pair, PARCEL_ACK)
    return early == 0 and parcel.kind == PARCEL_MESSAGE


# ---- The link

cdef void accept(void* owner, void* subject) noexcept nogil:
    cdef Parcel* parcel = <Parcel*>subject
    cdef Nic* nic = <Nic*>owner
    cdef Pair* pair = <Pair*>parcel.subject
    cdef Process* process
    if parcel.kind == PARCEL_DATAGRAM:
        process = &nic.nics.processes[parcel.rank]
        if process.datagrams < process.capacity:
            process_notify(process, parcel)
            return
        nic.nics.tally.overflows += 1
    elif parcel.kind == PARCEL_SEGMENT or parcel.kind == PARCEL_MESSAGE:
        if pair.receiver.open and on_segment(nic, pair, parcel):
            process_notify(pair.receiver.process, parcel)
            return
    elif pair.sender.open:
        on_answer(nic.nics, pair, parcel)
    clos_discard(nic.nics.clos, parcel)


cdef inline Parcel* next_datagram(Nic* nic) noexcept nogil:
    # Small datagrams share a turn, up to a full packet's worth.
    cdef Parcel* parcel = parcels_pop(&nic.datagrams)
    nic.turn_bytes += parcel.wire_bytes
    if nic.datagrams.first == NULL or nic.turn_bytes >= nic.nics.mtu:
        nic.turn_bytes = 0
        nic.first = nic.first.next
        nic.datagram_turn.waiting = False
        if nic.datagrams.first != NULL:
            join_round(nic, &nic.datagram_turn)
    if parcel.flags & PARCEL_TICKETED:
        nic.leaving = clos_parcel(nic.nics.clos, NOTICE_DEPARTED, 0)
        if nic.leaving != NULL:
            nic.leaving.subject = parcel.subject
            nic.leaving.sequence = parcel.sequence
    return parcel


cdef Parcel* pull(void* owner, bint paused) noexcept nogil:
    cdef Nic* nic = <Nic*>owner
    cdef Pair* pair
    cdef Parcel* parcel
    if nic.leaving != NULL:
        process_notify(<Process*>nic.leaving.subject, nic.leaving)
        nic.leaving = NULL
    if nic.urgent.first != NULL or paused:
        return parcels_pop(&nic.urgent)
    if nic.answers.first != NULL:
        return parcels_pop(&nic.answers)
    while nic.first != NULL:
        pair = nic.first
        if pair == &nic.datagram_turn:
            return next_datagram(nic)
        nic.first = pair.next
        prefetch(pair.next)
        pair.waiting = False
        if pair.cursor != NULL:
            parcel = next_segment(nic.nics, pair)
            want_turn(nic.nics, pair)
            return parcel
    return NULL


# ---- What software calls

cdef public bint nics_start(Nics* nics) noexcept nogil:
    cdef Clos* clos = nics.clos
    cdef uint32_t host
    pool_init(&nics.pairs, sizeof(Pair), 0)
    pool_init(&nics.works, sizeof(Work), 0)
    nics.by_host = <Nic*>calloc(clos.plan.hosts, sizeof(Nic))
    if nics.by_host == NULL:
        return False
    clos.pull = pull
    clos.accept = accept
    for host in range(clos.plan.hosts):
        nics.by_host[host].nics = nics
        nics.by_host[host].uplink = &clos.tiers[HOST_UP][host]
        clos.tiers[HOST_UP][host].nic = clos.tiers[LEAF_DOWN][host].nic = &nics.by_host[host]
    return True


cdef public void nics_destroy(Nics* nics) noexcept nogil:
    pool_destroy(&nics.pairs)
    pool_destroy(&nics.works)
    free(nics.by_host)


cdef public void nics_send(
    Nics* nics, Process* sender, Parcel* datagram, uint32_t label
) noexcept nogil:
    cdef Nic* nic = &nics.by_host[sender.host]
    datagram.subject = sender
    datagram.destination = nics.processes[datagram.rank].host
    datagram.entropy = entropy(sender, datagram.destination, label)
    datagram.wire_bytes = FRAMING_BYTES + nics.datagram_overhead_bytes + datagram.length
    if datagram.flags & PARCEL_URGENT:
        parcels_append(&nic.urgent, datagram)
    else:
        parcels_append(&nic.datagrams, datagram)
        if not nic.datagram_turn.waiting:
            join_round(nic, &nic.datagram_turn)
    clos_ring(nics.clos, nic.uplink)


cdef public Pair* pair_create(
    Nics* nics, Process* sender, Process* receiver, uint32_t label
) noexcept nogil:
    cdef Pair* pair = <Pair*>pool_take(&nics.pairs)
    if pair == NULL:
        verdict_out_of_memory(&nics.clos.agenda.verdict)
        return NULL
    pair.sender.pair = pair.receiver.pair = pair
    pair.sender.process = sender
    pair.receiver.process = receiver
    pair.entropy = entropy(sender, receiver.host, label)
    pair.dcqcn.rate = 1
    return pair


cdef public void pair_post(
    Nics* nics, Pair* pair, uint32_t write_bytes, uint32_t send_bytes, const void* header,
    uint32_t header_bytes,
) noexcept nogil:
    if not pair.sender.open:
        return
    cdef Work* work = <Work*>pool_take(&nics.works)
    if work == NULL:
        verdict_out_of_memory(&nics.clos.agenda.verdict)
        return
    work.write_bytes = write_bytes
    work.send_bytes = send_bytes
    work.first = pair.posted
    work.first_of_send = work.first + (write_bytes + nics.mtu - 1) // nics.mtu
    work.stop = work.first_of_send + (send_bytes + nics.mtu - 1) // nics.mtu
    work.stop += work.stop == work.first
    memcpy(work.header, header, header_bytes)
    pair.posted = work.stop
    if pair.oldest == NULL:
        pair.oldest = work
    else:
        pair.newest.next = work
    pair.newest = work
    if pair.cursor == NULL:
        pair.cursor = work
    want_turn(nics, pair)


cdef public void pair_close(Nics* nics, PairEnd* end) noexcept nogil:
    end.open = False
    if end == &end.pair.sender:
        end.pair.cursor = NULL
        while end.pair.oldest != NULL:
            drop_oldest(nics, end.pair)
