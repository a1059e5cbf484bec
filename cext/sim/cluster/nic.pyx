from libc.stdlib cimport calloc, free
from libc.string cimport memcpy

from cext.base.pool cimport pool_destroy, pool_give, pool_init, pool_take
from cext.base.rng cimport scramble
from cext.core.packet cimport ahead
from cext.sim.cluster.clos cimport (
    HOST_UP, LEAF_DOWN, clos_discard, clos_nic, clos_packet, clos_port, clos_wake_port)
from cext.sim.cluster.dcqcn cimport dcqcn_notified, dcqcn_recover
from cext.sim.cluster.process cimport process_complete, process_port
from cext.sim.cluster.sim_packet cimport (
    COMPLETION_ACKED, COMPLETION_DEPARTED, COMPLETION_FAILED, PACKET_ACK, PACKET_ACK_REQUEST,
    PACKET_CNP, PACKET_CONTROL_CLASS, PACKET_DATAGRAM, PACKET_HOLDS_SLOT, PACKET_LAST_SEGMENT,
    PACKET_NAK, PACKET_NEEDS_SLOT, PACKET_PORT_SHIFT, PACKET_RNR_NAK, PACKET_SEGMENT,
    PACKET_TICKETED, packet_header, queue_append, queue_pop)
from cext.sim.events cimport events_add, prefetch
from cext.sim.faults.port cimport FRAMING_BYTES
from cext.sim.violation cimport report_out_of_memory

cdef enum:
    SEGMENT_BYTES = FRAMING_BYTES + 16      # the base transport header and the invariant CRC
    ADDRESS_BYTES = 16                      # the extended header in the first segment of a write
    ACK_BYTES = SEGMENT_BYTES + 4
    CNP_BYTES = SEGMENT_BYTES + 16
    SEGMENTS_PER_ACK = 64                   # at most; a message's last always requests an ACK


cdef inline uint32_t entropy(
    const Process* sender, uint32_t port, uint32_t destination, uint32_t flow_label,
) noexcept nogil:
    cdef uint64_t ends = <uint64_t>sender.job << 56 | <uint64_t>sender.rank << 32 | destination
    return <uint32_t>scramble(scramble(ends) + (<uint64_t>port << 32 | flow_label))


cdef inline void join_round_robin(Nic* nic, Connection* connection) noexcept nogil:
    connection.scheduled = True
    connection.next = NULL
    if nic.first == NULL:
        nic.first = connection
    else:
        nic.last.next = connection
    nic.last = connection


# ---- The sending end of a connection

cdef void on_paced(void* owner, void* connection) noexcept nogil:
    cdef Nic* nic = <Nic*>owner
    join_round_robin(nic, <Connection*>connection)
    clos_wake_port(nic.nics.clos, nic.uplink)


cdef void send_at_once(Nic* nic, Connection* connection) noexcept nogil:
    cdef SimPacket* packet
    while connection.cursor != NULL:
        packet = next_segment(nic.nics, connection)
        if packet == NULL:
            return
        packet.flags |= PACKET_CONTROL_CLASS
        queue_append(&nic.control, packet)
    clos_wake_port(nic.nics.clos, nic.uplink)


cdef inline void schedule(Nics* nics, Connection* connection) noexcept nogil:
    cdef Nic* nic = &nics.each[connection.sender.nic]
    if connection.scheduled or connection.cursor == NULL:
        return
    if connection.control_class:
        send_at_once(nic, connection)
        return
    connection.scheduled = True
    if connection.resume_ns > nics.clos.events.now_ns:
        events_add(nics.clos.events, connection.resume_ns, on_paced, nic, connection)
    elif connection.paced_ns > nics.clos.events.now_ns:
        events_add(nics.clos.events, <int64_t>connection.paced_ns, on_paced, nic, connection)
    else:
        on_paced(nic, connection)


cdef void notify_sender(Nics* nics, Connection* connection, uint8_t kind) noexcept nogil:
    cdef SimPacket* completion = clos_packet(nics.clos, kind, WORK_HEADER_BYTES)
    if completion != NULL:
        completion.subject = connection
        completion.destination = connection.sender.nic
        memcpy(packet_header(completion), connection.oldest.header, WORK_HEADER_BYTES)
        process_complete(connection.sender.process, completion)


cdef void drop_oldest(Nics* nics, Connection* connection) noexcept nogil:
    cdef WorkRequest* work = connection.oldest
    connection.oldest = work.next
    pool_give(&nics.work_requests, work)


cdef void go_back(Nics* nics, Connection* connection) noexcept nogil:
    connection.sending = connection.acknowledged
    connection.cursor = connection.oldest
    schedule(nics, connection)


cdef void on_timer(void* owner, void* subject) noexcept nogil:
    cdef Nics* nics = <Nics*>owner
    cdef Connection* connection = <Connection*>subject
    cdef const Process* process = connection.sender.process
    connection.timer_armed = (
        connection.sender.open and connection.acknowledged != connection.highest)
    if not connection.timer_armed:
        return
    if nics.clos.events.now_ns >= connection.progress_ns + process.retry_ns:
        if connection.retries == process.retries_max:
            notify_sender(nics, connection, COMPLETION_FAILED)
            qp_destroy(nics, &connection.sender)
            return
        connection.retries += 1
        connection.progress_ns = nics.clos.events.now_ns
        go_back(nics, connection)
    events_add(
        nics.clos.events, connection.progress_ns + process.retry_ns, on_timer, nics, connection)


cdef inline SimPacket* cut_segment(Nics* nics, Connection* connection) noexcept nogil:
    cdef WorkRequest* work = connection.cursor
    cdef bint last = connection.sending + 1 == work.stop
    cdef SimPacket* packet = (
        clos_packet(nics.clos, PACKET_LAST_SEGMENT, WORK_HEADER_BYTES) if last
        else clos_packet(nics.clos, PACKET_SEGMENT, 0))
    cdef uint32_t left
    if packet == NULL:
        return NULL
    if ahead(connection.sending, work.first_of_send) < 0:
        left = work.write_bytes - (connection.sending - work.first) * nics.mtu
        packet.wire_bytes = SEGMENT_BYTES + ADDRESS_BYTES * (connection.sending == work.first)
    else:
        left = work.send_bytes - (connection.sending - work.first_of_send) * nics.mtu
        packet.wire_bytes = SEGMENT_BYTES
        if left != 0 and connection.sending == work.first_of_send:
            packet.flags = PACKET_NEEDS_SLOT
    packet.wire_bytes += min(left, nics.mtu)
    packet.subject = connection
    packet.sequence = connection.sending
    packet.entropy = connection.entropy
    packet.destination = connection.receiver.nic
    connection.sending += 1
    if last or (connection.sending - work.first) % SEGMENTS_PER_ACK == 0:
        packet.flags |= PACKET_ACK_REQUEST
    if last:
        packet.length = work.write_bytes + work.send_bytes
        memcpy(packet_header(packet), work.header, WORK_HEADER_BYTES)
        connection.cursor = work.next
    return packet


cdef inline SimPacket* next_segment(Nics* nics, Connection* connection) noexcept nogil:
    cdef int64_t now_ns = nics.clos.events.now_ns
    cdef SimPacket* packet = cut_segment(nics, connection)
    cdef double length_ns
    if packet == NULL:
        return NULL
    if connection.acknowledged == connection.highest:
        connection.progress_ns = now_ns
        if not connection.timer_armed:
            connection.timer_armed = True
            events_add(
                nics.clos.events, now_ns + connection.sender.process.retry_ns, on_timer, nics,
                connection)
    if ahead(connection.sending, connection.highest) > 0:
        connection.highest = connection.sending
        nics.counters.segments += 1
    else:
        nics.counters.segments_resent += 1
    if connection.dcqcn.rate < 1:
        dcqcn_recover(&nics.dcqcn, &connection.dcqcn, now_ns)
        length_ns = (
            packet.wire_bytes * 8e9 / nics.each[connection.sender.nic].uplink.bits_per_second
            / connection.dcqcn.rate)
        connection.paced_ns = max(connection.paced_ns, now_ns - length_ns) + length_ns
    return packet


cdef void on_response(Nics* nics, Connection* connection, const SimPacket* response) noexcept nogil:
    if response.kind == PACKET_CNP:
        dcqcn_notified(&nics.dcqcn, &connection.dcqcn, nics.clos.events.now_ns)
        return
    if ahead(response.sequence, connection.acknowledged) > 0:
        connection.acknowledged = response.sequence
        connection.progress_ns = nics.clos.events.now_ns
        connection.retries = 0
    while connection.oldest != NULL and ahead(connection.acknowledged, connection.oldest.stop) >= 0:
        if not connection.unsignalled:
            notify_sender(nics, connection, COMPLETION_ACKED)
        drop_oldest(nics, connection)
    if response.kind == PACKET_RNR_NAK:
        connection.resume_ns = nics.clos.events.now_ns + connection.receiver.process.rnr_ns
        connection.progress_ns = connection.resume_ns
    if response.kind != PACKET_ACK or ahead(connection.acknowledged, connection.sending) > 0:
        go_back(nics, connection)


# ---- The receiving end of a connection

cdef void respond(Nic* nic, Connection* connection, uint8_t kind) noexcept nogil:
    cdef SimPacket* packet = clos_packet(nic.nics.clos, kind, 0)
    if packet == NULL:
        return
    packet.subject = connection
    packet.sequence = connection.expected
    packet.entropy = ~connection.entropy
    packet.destination = connection.sender.nic
    packet.wire_bytes = CNP_BYTES if kind == PACKET_CNP else ACK_BYTES
    if kind == PACKET_CNP or connection.control_class:
        packet.flags = PACKET_CONTROL_CLASS
        queue_append(&nic.control, packet)
    else:
        queue_append(&nic.acks, packet)
    clos_wake_port(nic.nics.clos, nic.uplink)


cdef inline uint32_t* free_slots(const Qp* qp) noexcept nogil:
    return &qp.process.free_slots[clos_port(qp.process.clos, qp.nic)]


cdef bint take_slot(Nic* nic, Connection* connection) noexcept nogil:
    cdef uint32_t* slots = free_slots(&connection.receiver)
    if slots[0] == 0:
        nic.nics.counters.rnr_naks += 1
        respond(nic, connection, PACKET_RNR_NAK)
        connection.nak_sent = True
        return False
    slots[0] -= 1
    connection.holds_slot = True
    return True


cdef inline bint on_segment(Nic* nic, Connection* connection, SimPacket* packet) noexcept nogil:
    # Returns whether the segment completes a message, of which the process must be told.
    cdef Nics* nics = nic.nics
    cdef int gap = ahead(packet.sequence, connection.expected)
    if packet.marked and nics.clos.events.now_ns >= connection.next_notification_ns:
        connection.next_notification_ns = nics.clos.events.now_ns + nics.dcqcn.decrease_ns
        nics.counters.notifications += 1
        respond(nic, connection, PACKET_CNP)
    if gap > 0:
        if not connection.nak_sent:
            respond(nic, connection, PACKET_NAK)
        connection.nak_sent = True
        return False
    if gap == 0:
        if packet.flags & PACKET_NEEDS_SLOT and not take_slot(nic, connection):
            return False
        connection.expected += 1
        connection.nak_sent = False
    if packet.flags & PACKET_ACK_REQUEST:
        respond(nic, connection, PACKET_ACK)
    return gap == 0 and packet.kind == PACKET_LAST_SEGMENT


# ---- The link

cdef void accept(void* owner, void* subject) noexcept nogil:
    cdef SimPacket* packet = <SimPacket*>subject
    cdef Nic* nic = <Nic*>owner
    cdef Connection* connection = <Connection*>packet.subject
    cdef Process* process
    if packet.kind == PACKET_DATAGRAM:
        process = &(<Process*>packet.subject).ranks[packet.rank]
        if process.datagrams[process_port(process, packet)] < process.capacity:
            process_complete(process, packet)
            return
        nic.nics.counters.overflows += 1
    elif packet.kind == PACKET_SEGMENT or packet.kind == PACKET_LAST_SEGMENT:
        if connection.receiver.open and on_segment(nic, connection, packet):
            packet.flags = PACKET_HOLDS_SLOT if connection.holds_slot else 0
            connection.holds_slot = False
            process_complete(connection.receiver.process, packet)
            return
    elif connection.sender.open:
        on_response(nic.nics, connection, packet)
    clos_discard(nic.nics.clos, packet)


cdef inline SimPacket* next_datagram(Nic* nic) noexcept nogil:
    # Small datagrams share a turn, up to a full packet's worth.
    cdef SimPacket* packet = queue_pop(&nic.datagrams)
    nic.turn_bytes += packet.wire_bytes
    if nic.datagrams.first == NULL or nic.turn_bytes >= nic.nics.mtu:
        nic.turn_bytes = 0
        nic.first = nic.first.next
        nic.datagram_turn.scheduled = False
        if nic.datagrams.first != NULL:
            join_round_robin(nic, &nic.datagram_turn)
    if packet.flags & PACKET_TICKETED:
        nic.leaving = clos_packet(nic.nics.clos, COMPLETION_DEPARTED, 0)
        if nic.leaving != NULL:
            nic.leaving.subject = packet.subject
            nic.leaving.destination = nic - nic.nics.each
            nic.leaving.sequence = packet.sequence
    return packet


cdef SimPacket* pull(void* owner, bint paused) noexcept nogil:
    cdef Nic* nic = <Nic*>owner
    cdef Connection* connection
    cdef SimPacket* packet
    if nic.leaving != NULL:
        process_complete(<Process*>nic.leaving.subject, nic.leaving)
        nic.leaving = NULL
    if nic.control.first != NULL or paused:
        return queue_pop(&nic.control)
    if nic.acks.first != NULL:
        return queue_pop(&nic.acks)
    while nic.first != NULL:
        connection = nic.first
        if connection == &nic.datagram_turn:
            return next_datagram(nic)
        nic.first = connection.next
        prefetch(connection.next)
        connection.scheduled = False
        if connection.resume_ns > nic.nics.clos.events.now_ns:
            schedule(nic.nics, connection)
        elif connection.cursor != NULL:
            packet = next_segment(nic.nics, connection)
            schedule(nic.nics, connection)
            return packet
    return NULL


# ---- The interface for processes

cdef public bint nics_start(Nics* nics) noexcept nogil:
    cdef Clos* clos = nics.clos
    cdef uint32_t i
    pool_init(&nics.connections, sizeof(Connection), 0)
    pool_init(&nics.work_requests, sizeof(WorkRequest), 0)
    nics.each = <Nic*>calloc(clos.tier_sizes[HOST_UP], sizeof(Nic))
    if nics.each == NULL:
        return False
    clos.pull = pull
    clos.accept = accept
    for i in range(clos.tier_sizes[HOST_UP]):
        nics.each[i].nics = nics
        nics.each[i].uplink = &clos.tiers[HOST_UP][i]
        clos.tiers[HOST_UP][i].nic = clos.tiers[LEAF_DOWN][i].nic = &nics.each[i]
    return True


cdef public void nics_destroy(Nics* nics) noexcept nogil:
    pool_destroy(&nics.connections)
    pool_destroy(&nics.work_requests)
    free(nics.each)


cdef public void nics_send(
    Nics* nics, Process* sender, uint32_t port, SimPacket* datagram, uint32_t flow_label,
) noexcept nogil:
    cdef Nic* nic = &nics.each[clos_nic(nics.clos, sender.host, port)]
    datagram.subject = sender
    datagram.flags |= port << PACKET_PORT_SHIFT
    datagram.entropy = entropy(sender, port, datagram.destination, flow_label)
    datagram.wire_bytes = FRAMING_BYTES + nics.datagram_overhead_bytes + datagram.length
    if datagram.flags & PACKET_CONTROL_CLASS:
        queue_append(&nic.control, datagram)
    else:
        queue_append(&nic.datagrams, datagram)
        if not nic.datagram_turn.scheduled:
            join_round_robin(nic, &nic.datagram_turn)
    clos_wake_port(nics.clos, nic.uplink)


cdef public Connection* connection_create(
    Nics* nics, Process* sender, uint32_t sender_port, Process* receiver, uint32_t receiver_port,
    uint32_t flow_label,
) noexcept nogil:
    cdef Connection* connection = <Connection*>pool_take(&nics.connections)
    if connection == NULL:
        report_out_of_memory(&nics.clos.events.violations)
        return NULL
    connection.sender.connection = connection.receiver.connection = connection
    connection.sender.process = sender
    connection.receiver.process = receiver
    connection.sender.nic = clos_nic(nics.clos, sender.host, sender_port)
    connection.receiver.nic = clos_nic(nics.clos, receiver.host, receiver_port)
    connection.entropy = entropy(sender, sender_port, connection.receiver.nic, flow_label)
    connection.dcqcn.rate = 1
    return connection


cdef public void connection_post(
    Nics* nics, Connection* connection, uint32_t write_bytes, uint32_t send_bytes,
    const void* header, uint32_t header_bytes,
) noexcept nogil:
    if not connection.sender.open:
        return
    cdef WorkRequest* work = <WorkRequest*>pool_take(&nics.work_requests)
    if work == NULL:
        report_out_of_memory(&nics.clos.events.violations)
        return
    work.write_bytes = write_bytes
    work.send_bytes = send_bytes
    work.first = connection.posted
    work.first_of_send = work.first + (write_bytes + nics.mtu - 1) // nics.mtu
    work.stop = work.first_of_send + (send_bytes + nics.mtu - 1) // nics.mtu
    work.stop += work.stop == work.first
    memcpy(work.header, header, header_bytes)
    connection.posted = work.stop
    if connection.oldest == NULL:
        connection.oldest = work
    else:
        connection.newest.next = work
    connection.newest = work
    if connection.cursor == NULL:
        connection.cursor = work
    schedule(nics, connection)


cdef public void qp_destroy(Nics* nics, Qp* qp) noexcept nogil:
    qp.open = False
    if qp == &qp.connection.sender:
        qp.connection.cursor = NULL
        while qp.connection.oldest != NULL:
            drop_oldest(nics, qp.connection)
    elif qp.connection.holds_slot:
        qp.connection.holds_slot = False
        free_slots(qp)[0] += 1
