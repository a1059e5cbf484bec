from libc.string cimport memset

from cext.base.fault cimport OK
from cext.core.packet cimport WIRE_DIRECT, WIRE_UD
from cext.wire.direct.direct cimport direct_open
from cext.wire.direct.direct_mr cimport direct_detect_gpudirect
from cext.wire.ud.ud cimport ud_open
from cext.wire.verbs.verbs_devices cimport verbs_devices
from cext.wire.verbs.verbs_port cimport Port, port_close, port_open


cdef public int rdma_devices(
    int wire, const WireOptions* options, Device* devices, int* count, Fault* fault,
) noexcept nogil:
    cdef Port port
    cdef int i, status
    if verbs_devices(wire, options, devices, count, fault) != OK:
        return fault.code
    for i in range(count[0] if wire != WIRE_UD else 0):
        memset(&port, 0, sizeof(port))
        status = port_open(&port, devices[i].name, fault)
        if status == OK and devices[i].wire == WIRE_DIRECT:
            direct_detect_gpudirect(&port, &devices[i])
        port_close(&port)
        if status != OK:
            return status
    return OK


cdef public int rdma_open(
    const Device* device, const WireOptions* options, Wire** wire, Fault* fault,
) noexcept nogil:
    if device.wire == WIRE_DIRECT:
        return direct_open(device, options, wire, fault)
    return ud_open(device, options, wire, fault)
