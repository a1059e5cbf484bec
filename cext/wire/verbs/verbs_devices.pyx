from libc.stdint cimport uint64_t
from libc.stdio cimport snprintf, sscanf
from libc.stdlib cimport atoi, qsort
from libc.string cimport memset, strcmp, strlen

from cext.base.fault cimport E_DEVICE, FAULT_TEXT_BYTES, OK, Fault, fault_set
from cext.base.log cimport LOG_WARN, log_write
from cext.base.threads cimport pthread_mutex_lock, pthread_mutex_t, pthread_mutex_unlock
from cext.core.packet cimport WIRE_DIRECT, WIRE_UD
from cext.wire.interface cimport (
    DEVICES_MAX, Device, WireOptions, device_locate, filter_selects, sysfs_read)
from cext.wire.verbs.verbs cimport Verbs, ibv_device, verbs_load
from cext.wire.verbs.verbs_gids cimport Gid, any_file, gid_choose, gid_is_bonded, gid_is_link_local
from cext.wire.verbs.verbs_port cimport Port, port_close, port_open, port_select

cdef extern from "<string.h>" nogil:
    int strverscmp(const char*, const char*)

cdef enum:
    PORTS_MAX = 8       # of a device that cannot be opened to ask

cdef struct Survey:
    int wire
    const WireOptions* options
    Device* devices
    int count
    bint link_local[DEVICES_MAX]
    char skipped[DEVICES_MAX][FAULT_TEXT_BYTES]
    int skipped_count

# Devices are listed many times in a process, and each warning is worth one line.
cdef pthread_mutex_t warning
cdef uint64_t warned[DEVICES_MAX]


cdef void warn_once(const char* action, const char* reason) noexcept nogil:
    cdef uint64_t digest = 1
    cdef int i
    for i in range(<int>strlen(reason)):
        digest = digest * 1099511628211ULL + reason[i]
    i = 0
    pthread_mutex_lock(&warning)
    while i < DEVICES_MAX and warned[i] != 0 and warned[i] != digest:
        i += 1
    if i < DEVICES_MAX and warned[i] == 0:
        warned[i] = digest
        log_write(LOG_WARN, "%s %s", action, reason)
    pthread_mutex_unlock(&warning)


cdef void skip(Survey* survey, const Fault* fault) noexcept nogil:
    if survey.skipped_count < DEVICES_MAX:
        snprintf(survey.skipped[survey.skipped_count], FAULT_TEXT_BYTES, "%s", fault.text)
        survey.skipped_count += 1


cdef int read_speed_mbps(const Port* port, const Gid* gid) noexcept nogil:
    # The kernel's own figure, such as "2.5 Gb/sec (1X SDR)", covers speeds newer than our headers.
    cdef char text[64]
    cdef int whole = 0
    cdef int tenths = 0
    cdef int interface = 0
    if sysfs_read(text, sizeof(text), "/sys/class/net/%s/speed", gid.interface):
        interface = atoi(text)
    # A bond's RDMA port may report one member's rate, where its interface has their sum.
    if interface > 0 and gid_is_bonded(gid):
        return interface
    if sysfs_read(
            text, sizeof(text), "/sys/class/infiniband/%s/ports/%d/rate", port.name, port.number):
        sscanf(text, "%d.%1d", &whole, &tenths)
    # A kernel that has no InfiniBand name for an Ethernet speed reports a lower one.
    return max(whole * 1000 + tenths * 100, interface)


cdef int choose_wire(
    const Survey* survey, const Port* port, int* wire, Fault* fault,
) noexcept nogil:
    wire[0] = survey.wire or (WIRE_UD if port.is_software else WIRE_DIRECT)
    if wire[0] == WIRE_UD or port.limits.max_srq != 0:
        return OK
    fault_set(
        fault, E_DEVICE, "%s has no shared receive queues, which the direct wire needs; set "
        "UCCL_PY_WIRE=ud on every host", port.name)
    if survey.wire != 0:
        return fault.code
    warn_once("using the ud wire, which copies all data through host memory:", fault.text)
    wire[0] = WIRE_UD
    return OK


cdef void add(Survey* survey, const Port* port, const Gid* gid, int wire) noexcept nogil:
    cdef Device* device = &survey.devices[survey.count]
    cdef char link[128]
    memset(device, 0, sizeof(Device))
    device.wire = wire
    snprintf(device.name, sizeof(device.name), "%s", port.name)
    snprintf(device.interface, sizeof(device.interface), "%s", gid.interface)
    device.port = port.number
    device.gid_index = gid.index
    device.address = gid.address
    device.mtu = port.mtu
    # Down to a verbs MTU, which also leaves room for the headers when a link's MTU was given.
    while 0 < survey.options.mtu < device.mtu:
        device.mtu //= 2
    device.speed_mbps = max(survey.options.link_mbps, 0) or read_speed_mbps(port, gid)
    device.guid = port.limits.sys_image_guid
    snprintf(link, sizeof(link), "/sys/class/infiniband/%s/device", port.name)
    device_locate(device, link)
    survey.link_local[survey.count] = gid_is_link_local(gid)
    survey.count += 1


cdef bint is_wanted(const Survey* survey, const char* name) noexcept nogil:
    cdef int number
    for number in range(1, PORTS_MAX + 1):
        if filter_selects(survey.options.hca, name, number):
            return True
    return False


cdef void examine(Survey* survey, const char* name) noexcept nogil:
    cdef Port port
    cdef Gid gid
    cdef Fault fault
    cdef int number
    cdef int wire = 0
    memset(&port, 0, sizeof(port))
    if port_open(&port, name, &fault) != OK:
        skip(survey, &fault)
    else:
        for number in range(1, port.limits.phys_port_cnt + 1):
            if survey.count == DEVICES_MAX or not filter_selects(survey.options.hca, name, number):
                continue
            if (port_select(&port, number, survey.options, &fault) != OK
                    or gid_choose(&port, survey.options, &gid, &fault) != OK
                    or choose_wire(survey, &port, &wire, &fault) != OK):
                skip(survey, &fault)
            else:
                add(survey, &port, &gid, wire)
    port_close(&port)


cdef void skip_unaddressed(Survey* survey) noexcept nogil:
    # Beside NICs that have addresses, one with only its default GID is not part of the fabric.
    cdef Fault fault
    cdef int kept = 0
    cdef int i
    for i in range(survey.count):
        kept += not survey.link_local[i]
    if kept == 0 or survey.options.gid_index >= 0:
        return
    kept = 0
    for i in range(survey.count):
        if survey.link_local[i]:
            fault_set(
                &fault, E_DEVICE, "%s:%d has only a link-local GID; give %s an address to use it",
                survey.devices[i].name, survey.devices[i].port, survey.devices[i].interface)
            skip(survey, &fault)
        else:
            survey.devices[kept] = survey.devices[i]
            kept += 1
    survey.count = kept


cdef int compare(const void* left, const void* right) noexcept nogil:
    # By PCI path first, as NCCL does: names can differ between hosts that are otherwise alike.
    cdef const Device* a = <const Device*>left
    cdef const Device* b = <const Device*>right
    return strcmp(a.pci_path, b.pci_path) or strverscmp(a.name, b.name) or a.port - b.port


cdef int explain_none_listed(Fault* fault) noexcept nogil:
    if not any_file("/sys/class/infiniband/*"):
        return fault_set(fault, E_DEVICE, "this machine has no RDMA device")
    if not any_file("/dev/infiniband/uverbs*"):
        return fault_set(
            fault, E_DEVICE, "the kernel has RDMA devices, but /dev/infiniband has none; pass "
            "them into the container, or load the ib_uverbs module")
    return fault_set(
        fault, E_DEVICE,
        "the kernel has RDMA devices, but libibverbs has no driver for them; install "
        "ibverbs-providers")


cdef void append(Fault* fault, const char* separator, const char* text) noexcept nogil:
    cdef size_t used = strlen(fault.text)
    snprintf(fault.text + used, FAULT_TEXT_BYTES - used, "%s%s", separator, text)


cdef int explain_none_usable(
    const Survey* survey, ibv_device** listed, Fault* fault,
) noexcept nogil:
    cdef int i
    if survey.skipped_count > 0:
        fault_set(fault, E_DEVICE, "no usable RDMA device: %s", survey.skipped[0])
        for i in range(1, survey.skipped_count):
            append(fault, ". ", survey.skipped[i])
        return fault.code
    fault_set(
        fault, E_DEVICE, "no RDMA port matches \"%.200s\" (UCCL_PY_HCA or NCCL_IB_HCA); the "
        "devices are %s", survey.options.hca, listed[0].name)
    while listed[1] != NULL:
        listed += 1
        append(fault, ", ", listed[0].name)
    return fault.code


cdef int survey_listed(Survey* survey, ibv_device** listed, Fault* fault) noexcept nogil:
    cdef int i = 0
    if listed[0] == NULL:
        return explain_none_listed(fault)
    while listed[i] != NULL:
        if is_wanted(survey, listed[i].name):
            examine(survey, listed[i].name)
        i += 1
    if survey.count == 0:
        return explain_none_usable(survey, listed, fault)
    skip_unaddressed(survey)
    for i in range(survey.skipped_count):
        warn_once("skipping a NIC:", survey.skipped[i])
    qsort(survey.devices, survey.count, sizeof(Device), compare)
    return OK


cdef public int verbs_devices(
    int wire, const WireOptions* options, Device* devices, int* count, Fault* fault,
) noexcept nogil:
    cdef const Verbs* verbs = verbs_load(fault)
    cdef ibv_device** listed
    cdef Survey survey
    cdef int status
    count[0] = 0
    if verbs == NULL:
        if any_file("/sys/class/infiniband/*"):
            return fault.code
        return explain_none_listed(fault)
    listed = verbs.get_device_list(NULL)
    if listed == NULL:
        return explain_none_listed(fault)
    memset(&survey, 0, sizeof(survey))
    survey.wire = wire
    survey.options = options
    survey.devices = devices
    status = survey_listed(&survey, listed, fault)
    verbs.free_device_list(listed)
    count[0] = survey.count
    return status
