from libc.stdlib cimport calloc, free, malloc, realloc

from cext.base.list cimport list_append, list_pop, list_remove
from cext.sim.dice cimport dice_below, dice_chance, scramble
from cext.sim.events cimport Action, events_add
from cext.sim.faults.port cimport port_enqueue
from cext.sim.faults.verdict cimport verdict_out_of_memory


cdef public int fabric_add_station(Fabric* fabric, const Port* port) noexcept nogil:
    cdef Station** stations = <Station**>realloc(
        fabric.stations, (fabric.station_count + 1) * sizeof(Station*))
    if stations == NULL:
        return -1
    fabric.stations = stations
    cdef Station* station = <Station*>calloc(1, sizeof(Station))
    if station == NULL:
        return -1
    cdef int spine
    for spine in range(SPINES_MAX):
        station.spines[spine] = port[0]
    station.downlink = port[0]
    station.uplink = port[0]
    station.uplink.buffer_bytes = 0
    stations[fabric.station_count] = station
    fabric.station_count += 1
    return fabric.station_count - 1


cdef public uint32_t fabric_spine(
    const Fabric* fabric, uint32_t source, uint32_t destination, uint32_t path
) noexcept nogil:
    cdef uint64_t ends = scramble(fabric.hash_salt ^ (<uint64_t>source << 32 | destination))
    return scramble(ends + path) % fabric.spine_count


cdef public Datagram* fabric_datagram(
    Fabric* fabric, uint32_t source, uint32_t destination, uint32_t path, uint32_t length
) noexcept nogil:
    # The bytes end the allocation, so a sanitizer sees any read past them.
    cdef Datagram* datagram = <Datagram*>malloc(sizeof(Datagram) + length)
    if datagram == NULL:
        verdict_out_of_memory(&fabric.agenda.verdict)
        return NULL
    memset(datagram, 0, sizeof(Datagram))
    datagram.source = source
    datagram.destination = destination
    datagram.path = path
    datagram.length = length
    datagram.bytes = <char*>(datagram + 1)
    list_append(&fabric.datagrams, &datagram.link, datagram)
    return datagram


cdef public void fabric_discard(Fabric* fabric, Datagram* datagram) noexcept nogil:
    list_remove(&fabric.datagrams, &datagram.link)
    free(datagram)


cdef void cross(Fabric* fabric, Port* port, Datagram* datagram, Action then) noexcept nogil:
    cdef int64_t left_ns = port_enqueue(port, fabric.agenda.now_ns, datagram.length)
    if left_ns < 0:
        fabric_discard(fabric, datagram)
    else:
        events_add(fabric.agenda, left_ns + port.delay_ns, then, fabric, datagram)


cdef void reach_station(void* owner, void* subject) noexcept nogil:
    cdef Fabric* fabric = <Fabric*>owner
    cdef Datagram* datagram = <Datagram*>subject
    cdef Station* station = fabric.stations[datagram.destination]
    datagram.arrived_ns = fabric.agenda.now_ns
    if station.unplugged or station.deliver == NULL:
        fabric_discard(fabric, datagram)
    else:
        station.deliver(station.holder, datagram)


cdef void reach_downlink(void* owner, void* subject) noexcept nogil:
    cdef Fabric* fabric = <Fabric*>owner
    cdef Datagram* datagram = <Datagram*>subject
    cross(fabric, &fabric.stations[datagram.destination].downlink, datagram, reach_station)


cdef void reach_spine(void* owner, void* subject) noexcept nogil:
    cdef Fabric* fabric = <Fabric*>owner
    cdef Datagram* datagram = <Datagram*>subject
    cdef uint32_t spine = fabric_spine(fabric, datagram.source, datagram.destination, datagram.path)
    if fabric.faults.dead_spines >> spine & 1:
        fabric_discard(fabric, datagram)
    else:
        cross(
            fabric, &fabric.stations[datagram.destination].spines[spine], datagram, reach_downlink)


cdef bint is_lost(Fabric* fabric, const Datagram* datagram) noexcept nogil:
    cdef const Station* source = fabric.stations[datagram.source]
    return (
        (fabric.tap != NULL and datagram.length != 0 and fabric.tap(fabric.tap_context, datagram))
        or datagram.destination >= fabric.station_count
        or source.unplugged
        or source.severed_paths >> (datagram.path & 63) & 1 != 0
        or 0 < fabric.faults.largest_bytes < datagram.length
        or dice_chance(&fabric.dice, fabric.faults.drop))


cdef void leave_uplink(void* owner, void* subject) noexcept nogil:
    cdef Fabric* fabric = <Fabric*>owner
    cdef Datagram* datagram = <Datagram*>subject
    cdef Datagram* twin
    if is_lost(fabric, datagram):
        fabric_discard(fabric, datagram)
        return
    cdef int64_t at_ns = fabric.agenda.now_ns + fabric.stations[datagram.source].uplink.delay_ns
    if dice_chance(&fabric.dice, fabric.faults.duplicate):
        twin = fabric_datagram(
            fabric, datagram.source, datagram.destination, datagram.path, datagram.length)
        if twin != NULL:
            memcpy(twin.bytes, datagram.bytes, datagram.length)
            memcpy(&twin.cargo, &datagram.cargo, <char*>(twin + 1) - <char*>&twin.cargo)
            events_add(
                fabric.agenda, at_ns + dice_below(&fabric.dice, fabric.faults.delay_ns),
                reach_spine, fabric, twin)
    if dice_chance(&fabric.dice, fabric.faults.delay):
        at_ns += dice_below(&fabric.dice, fabric.faults.delay_ns)
    events_add(fabric.agenda, at_ns, reach_spine, fabric, datagram)


cdef public int64_t fabric_send(Fabric* fabric, Datagram* datagram) noexcept nogil:
    cdef int64_t left_ns = port_enqueue(
        &fabric.stations[datagram.source].uplink, fabric.agenda.now_ns, datagram.length)
    events_add(fabric.agenda, left_ns, leave_uplink, fabric, datagram)
    return left_ns


cdef public void fabric_inject(Fabric* fabric, Datagram* datagram, int64_t at_ns) noexcept nogil:
    events_add(fabric.agenda, at_ns, reach_station, fabric, datagram)


cdef public void fabric_destroy(Fabric* fabric) noexcept nogil:
    cdef uint32_t i
    while fabric.datagrams.first != NULL:
        free(list_pop(&fabric.datagrams))
    for i in range(fabric.station_count):
        free(fabric.stations[i])
    free(fabric.stations)
    fabric.stations = NULL
    fabric.station_count = 0
