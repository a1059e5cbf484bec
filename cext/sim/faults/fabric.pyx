from libc.stdlib cimport calloc, free, malloc, realloc

from cext.base.list cimport list_append, list_pop, list_remove
from cext.base.rng cimport scramble
from cext.sim.events cimport Handler, events_add
from cext.sim.faults.port cimport port_enqueue
from cext.sim.rng cimport rng_below, rng_chance
from cext.sim.violation cimport report_out_of_memory

cdef enum:
    NIC_PACKET_BYTES = 4096


cdef public int fabric_add_host(Fabric* fabric, const Port* port) noexcept nogil:
    cdef HostPorts** hosts = <HostPorts**>realloc(
        fabric.hosts, (fabric.host_count + 1) * sizeof(HostPorts*))
    if hosts == NULL:
        return -1
    fabric.hosts = hosts
    cdef HostPorts* host = <HostPorts*>calloc(1, sizeof(HostPorts))
    if host == NULL:
        return -1
    cdef int spine
    for spine in range(SPINES_MAX):
        host.spines[spine] = port[0]
    host.downlink = port[0]
    host.uplink = port[0]
    host.uplink.buffer_bytes = 0
    hosts[fabric.host_count] = host
    fabric.host_count += 1
    return fabric.host_count - 1


cdef uint32_t choose_spine(const Fabric* fabric, const Datagram* datagram) noexcept nogil:
    cdef uint64_t ends = scramble(
        fabric.hash_salt ^ (<uint64_t>datagram.source << 32 | datagram.destination))
    return scramble(ends + datagram.path) % fabric.spine_count


cdef public Datagram* fabric_datagram(
    Fabric* fabric, uint32_t source, uint32_t destination, uint32_t path, uint32_t length
) noexcept nogil:
    # The bytes end the allocation, so a sanitizer sees any read past them.
    cdef Datagram* datagram = <Datagram*>malloc(sizeof(Datagram) + length)
    if datagram == NULL:
        report_out_of_memory(&fabric.events.violations)
        return NULL
    memset(datagram, 0, sizeof(Datagram))
    datagram.source = source
    datagram.destination = destination
    datagram.path = path
    datagram.length = length
    datagram.bytes = <char*>(datagram + 1)
    list_append(&fabric.datagrams, &datagram.node, datagram)
    return datagram


cdef public void fabric_discard(Fabric* fabric, Datagram* datagram) noexcept nogil:
    list_remove(&fabric.datagrams, &datagram.node)
    free(datagram)


cdef void cross_port(Fabric* fabric, Port* port, Datagram* datagram, Handler then) noexcept nogil:
    # A NIC cuts a large chunk into packets, and the first of those went on while the rest came in.
    cdef int64_t start_ns = fabric.events.now_ns
    if datagram.qp_number != 0 and datagram.length > NIC_PACKET_BYTES:
        start_ns -= <int64_t>((datagram.length - NIC_PACKET_BYTES) * 8e9
                              / fabric.hosts[datagram.source].uplink.bits_per_second)
    cdef int64_t left_ns = port_enqueue(port, start_ns, datagram.length)
    if left_ns < 0:
        fabric_discard(fabric, datagram)
    else:
        events_add(fabric.events, left_ns + port.delay_ns, then, fabric, datagram)


cdef void reach_host(void* owner, void* subject) noexcept nogil:
    cdef Fabric* fabric = <Fabric*>owner
    cdef Datagram* datagram = <Datagram*>subject
    cdef HostPorts* host = fabric.hosts[datagram.destination]
    datagram.arrived_ns = fabric.events.now_ns
    if host.unplugged or host.deliver == NULL:
        fabric_discard(fabric, datagram)
    else:
        host.deliver(host.context, datagram)


cdef void reach_downlink(void* owner, void* subject) noexcept nogil:
    cdef Fabric* fabric = <Fabric*>owner
    cdef Datagram* datagram = <Datagram*>subject
    cross_port(fabric, &fabric.hosts[datagram.destination].downlink, datagram, reach_host)


cdef void reach_spine(void* owner, void* subject) noexcept nogil:
    cdef Fabric* fabric = <Fabric*>owner
    cdef Datagram* datagram = <Datagram*>subject
    cdef uint32_t spine = choose_spine(fabric, datagram)
    if fabric.faults.dead_spines >> spine & 1:
        fabric_discard(fabric, datagram)
    else:
        cross_port(
            fabric, &fabric.hosts[datagram.destination].spines[spine], datagram, reach_downlink)


cdef bint is_lost(Fabric* fabric, const Datagram* datagram) noexcept nogil:
    cdef const HostPorts* source = fabric.hosts[datagram.source]
    return (
        (fabric.tap != NULL and datagram.length != 0 and fabric.tap(fabric.tap_context, datagram))
        or datagram.destination >= fabric.host_count
        or source.unplugged
        or source.rail != fabric.hosts[datagram.destination].rail
        or source.severed_paths >> (datagram.path & 63) & 1 != 0
        or 0 < fabric.faults.largest_bytes < datagram.length
        or rng_chance(&fabric.rng, fabric.faults.drop))


cdef void leave_uplink(void* owner, void* subject) noexcept nogil:
    cdef Fabric* fabric = <Fabric*>owner
    cdef Datagram* datagram = <Datagram*>subject
    cdef Datagram* copy
    if is_lost(fabric, datagram):
        fabric_discard(fabric, datagram)
        return
    cdef const HostPorts* source = fabric.hosts[datagram.source]
    cdef int64_t at_ns = fabric.events.now_ns + source.uplink.delay_ns + source.hold_ns
    datagram.marked = rng_chance(&fabric.rng, fabric.faults.mark)
    if rng_chance(&fabric.rng, fabric.faults.duplicate):
        copy = fabric_datagram(
            fabric, datagram.source, datagram.destination, datagram.path, datagram.length)
        if copy != NULL:
            memcpy(copy.bytes, datagram.bytes, datagram.length)
            memcpy(&copy.opcode, &datagram.opcode, <char*>(copy + 1) - <char*>&copy.opcode)
            events_add(
                fabric.events, at_ns + rng_below(&fabric.rng, fabric.faults.delay_ns),
                reach_spine, fabric, copy)
    if rng_chance(&fabric.rng, fabric.faults.delay):
        at_ns += rng_below(&fabric.rng, fabric.faults.delay_ns)
    events_add(fabric.events, at_ns, reach_spine, fabric, datagram)


cdef public int64_t fabric_send(Fabric* fabric, Datagram* datagram) noexcept nogil:
    cdef int64_t left_ns = port_enqueue(
        &fabric.hosts[datagram.source].uplink, fabric.events.now_ns, datagram.length)
    events_add(fabric.events, left_ns, leave_uplink, fabric, datagram)
    return left_ns


cdef public void fabric_inject(Fabric* fabric, Datagram* datagram, int64_t at_ns) noexcept nogil:
    events_add(fabric.events, at_ns, reach_host, fabric, datagram)


cdef public void fabric_destroy(Fabric* fabric) noexcept nogil:
    cdef uint32_t i
    while fabric.datagrams.first != NULL:
        free(list_pop(&fabric.datagrams))
    for i in range(fabric.host_count):
        free(fabric.hosts[i])
    free(fabric.hosts)
