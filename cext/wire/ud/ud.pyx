from libc.stdlib cimport calloc

from cext.base.fault cimport E_MEMORY, OK, fault_set
from cext.core.packet cimport PATHS_MAX, WIRE_UD
from cext.wire.interface cimport memlock_budget
from cext.wire.ud.ud_packets cimport ud_arm, ud_drain_sends, ud_receive, ud_transmit
from cext.wire.ud.ud_setup cimport UdNeeds, ud_destroy, ud_start
from cext.wire.ud.ud_state cimport Ud
from cext.wire.verbs.verbs_devices cimport verbs_devices


cdef public int ud_devices(
    const WireOptions* options, Device* devices, int* count, Fault* fault,
) noexcept nogil:
    return verbs_devices(WIRE_UD, options, devices, count, fault)


cdef void close_wire(Wire* wire) noexcept nogil:
    ud_drain_sends(<Ud*>wire)
    ud_destroy(<Ud*>wire)


cdef public int ud_open(
    const Device* device, const WireOptions* options, Wire** wire, Fault* fault,
) noexcept nogil:
    cdef Ud* ud = <Ud*>calloc(1, sizeof(Ud))
    if ud == NULL:
        return fault_set(fault, E_MEMORY, "no memory for the ud wire")
    ud.wire.receive = ud_receive
    ud.wire.transmit = ud_transmit
    ud.wire.arm = ud_arm
    ud.wire.close = close_wire
    cdef UdNeeds needs = UdNeeds(bytes_max=memlock_budget(), paths_max=PATHS_MAX, sends_data=True)
    if ud_start(ud, device, options, &needs, fault) != OK:
        ud_destroy(ud)
        return fault.code
    wire[0] = &ud.wire
    return OK
