from libc.stdint cimport uint64_t
from libc.stdio cimport snprintf, sscanf
from libc.stdlib cimport atoi, qsort
from libc.string cimport memset, strcmp, strlen

from cext.base.fault cimport E_DEVICE, FAULT_TEXT_BYTES, OK, fault_set
from cext.base.log cimport LOG_WARN, log_write
from cext.base.threads cimport pthread_mutex_lock, pthread_mutex_t, pthread_mutex_unlock
from cext.core.packet cimport WIRE_DIRECT, WIRE_UD
from cext.wire.interface cimport DEVICES_MAX, device_find_pci_path, filter_selects, sysfs_read
from cext.wire.verbs.verbs cimport Verbs, ibv_device, verbs_load
from cext.wire.verbs.verbs_gids cimport (
    Gid, any_file_matches, gid_choose, gid_is_bonded, gid_is_link_local)
from cext.wire.verbs.verbs_port cimport Port, port_close, port_open, port_select

cdef extern from "<string.h>" nogil:
    int strverscmp(const char*, const char*)

cdef enum:
    PORTS_MAX = 8       # the filter is tried with so many, before a device is opened to ask

cdef struct Scan:
    # The state of one call of verbs_devices.
    int wire
    const WireOptions* options
    Device* devices
    int count
    bint link_local[DEVICES_MAX]
    char skipped[DEVICES_MAX][FAULT_TEXT_BYTES]     # the reasons
    int skipped_count

# Devices are listed many times in a process, so this remembers a hash of each warning given.
cdef pthread_mutex_t warned_lock
cdef uint64_t warned[DEVICES_MAX]


cdef void warn_once(const char* action, const char* reason) noexcept nogil:
    cdef uint64_t digest = 1
    cdef int i
    for i in range(<int>strlen(reason)):
        digest = digest * 1099511628211ULL + reason[i]
    i = 0
    pthread_mutex_lock(&warned_lock)
    while i < DEVICES_MAX and warned[i] != 0 and warned[i] != digest:
        i += 1
    if i < DEVICES_MAX and warned[i] == 0:
        warned[i] = digest
        log_write(LOG_WARN, "%s %s", action, reason)
    pthread_mutex_unlock(&warned_lock)


cdef void skip_port(Scan* scan, const Fault* fault) noexcept nogil:
    if scan.skipped_count < DEVICES_MAX:
        snprintf(scan.skipped[scan.skipped_count], FAULT_TEXT_BYTES, "%s", fault.text)
        scan.skipped_count += 1


cdef int read_speed_mbps(const Port* port, const Gid* gid) noexcept nogil:
    # The kernel's own figure, such as "2.5 Gb/sec (1X SDR)", covers speeds newer than our headers.
    cdef char text[64]
    cdef int whole = 0
    cdef int tenths = 0
    cdef int netdev_mbps = 0
    if sysfs_read(text, sizeof(text), "/sys/class/net/%s/speed", gid.interface):
        netdev_mbps = atoi(text)
    # A bond's RDMA port may report one member's rate, where its interface has their sum.
    if netdev_mbps > 0 and gid_is_bonded(gid):
        return netdev_mbps
    if sysfs_read(
            text, sizeof(text), "/sys/class/infiniband/%s/ports/%d/rate", port.name, port.number):
        sscanf(text, "%d.%1d", &whole, &tenths)
    # A kernel that has no InfiniBand name for an Ethernet speed reports a lower one.
    return max(whole * 1000 + tenths * 100, netdev_mbps)


cdef int choose_wire(const Scan* scan, const Port* port, int* wire, Fault* fault) noexcept nogil:
    wire[0] = scan.wire or (WIRE_UD if port.is_software else WIRE_DIRECT)
    if wire[0] == WIRE_UD or port.device_attr.max_srq != 0:
        return OK
    fault_set(
        fault, E_DEVICE, "%s has no shared receive queues, which the direct wire needs; set "
        "UCCL_PY_WIRE=ud on every host", port.name)
    if scan.wire != 0:
        return fault.code
    warn_once("using the ud wire, which copies all data through host memory:", fault.text)
    wire[0] = WIRE_UD
    return OK


cdef void add_port(Scan* scan, const Port* port, const Gid* gid, int wire) noexcept nogil:
    cdef Device* device = &scan.devices[scan.count]
    cdef char link[128]
    memset(device, 0, sizeof(Device))
    device.wire = wire
    snprintf(device.name, sizeof(device.name), "%s", port.name)
    snprintf(device.interface, sizeof(device.interface), "%s", gid.interface)
    device.port = port.number
    device.gid_index = gid.index
    device.address = gid.address
    device.mtu = port.mtu
    # Verbs MTUs are powers of two. Rounding down to one also leaves room for the headers, if the
    # setting is a link's MTU.
    while 0 < scan.options.mtu < device.mtu:
        device.mtu //= 2
    device.speed_mbps = max(scan.options.link_mbps, 0) or read_speed_mbps(port, gid)
    device.guid = port.device_attr.sys_image_guid
    snprintf(link, sizeof(link), "/sys/class/infiniband/%s/device", port.name)
    device_find_pci_path(device, link)
    scan.link_local[scan.count] = gid_is_link_local(gid)
    scan.count += 1


cdef bint filter_selects_any_port(const Scan* scan, const char* name) noexcept nogil:
    cdef int number
    for number in range(1, PORTS_MAX + 1):
        if filter_selects(scan.options.hca, name, number):
            return True
    return False


cdef void scan_device(Scan* scan, const char* name) noexcept nogil:
    cdef Port port
    cdef Gid gid
    cdef Fault fault
    cdef int number
    cdef int wire = 0
    memset(&port, 0, sizeof(port))
    if port_open(&port, name, &fault) != OK:
        skip_port(scan, &fault)
    else:
        for number in range(1, port.device_attr.phys_port_cnt + 1):
            if scan.count == DEVICES_MAX or not filter_selects(scan.options.hca, name, number):
                continue
            if (port_select(&port, number, scan.options, &fault) != OK
                    or gid_choose(&port, scan.options, &gid, &fault) != OK
                    or choose_wire(scan, &port, &wire, &fault) != OK):
                skip_port(scan, &fault)
            else:
                add_port(scan, &port, &gid, wire)
    port_close(&port)


cdef void skip_link_local(Scan* scan) noexcept nogil:
    # Beside NICs that have addresses, one with only its default GID is not part of the fabric.
    cdef Fault fault
    cdef int kept = 0
    cdef int i
    for i in range(scan.count):
        kept += not scan.link_local[i]
    if kept == 0 or scan.options.gid_index >= 0:
        return
    kept = 0
    for i in range(scan.count):
        if scan.link_local[i]:
            fault_set(
                &fault, E_DEVICE, "%s:%d has only a link-local GID; give %s an address to use it",
                scan.devices[i].name, scan.devices[i].port, scan.devices[i].interface)
            skip_port(scan, &fault)
        else:
            scan.devices[kept] = scan.devices[i]
            kept += 1
    scan.count = kept


cdef int compare_devices(const void* left, const void* right) noexcept nogil:
    # By PCI path first, as NCCL does: names can differ between hosts that are otherwise alike.
    cdef const Device* a = <const Device*>left
    cdef const Device* b = <const Device*>right
    return strcmp(a.pci_path, b.pci_path) or strverscmp(a.name, b.name) or a.port - b.port


cdef int explain_none_listed(Fault* fault) noexcept nogil:
    if not any_file_matches("/sys/class/infiniband/*"):
        return fault_set(fault, E_DEVICE, "this machine has no RDMA device")
    if not any_file_matches("/dev/infiniband/uverbs*"):
        return fault_set(
            fault, E_DEVICE, "the kernel has RDMA devices, but /dev/infiniband has none; pass "
            "them into the container, or load the ib_uverbs module")
    return fault_set(
        fault, E_DEVICE,
        "the kernel has RDMA devices, but libibverbs has no driver for them; install "
        "ibverbs-providers")


cdef void append_text(Fault* fault, const char* separator, const char* text) noexcept nogil:
    cdef size_t used = strlen(fault.text)
    snprintf(fault.text + used, FAULT_TEXT_BYTES - used, "%s%s", separator, text)


cdef int explain_none_usable(const Scan* scan, ibv_device** listed, Fault* fault) noexcept nogil:
    cdef int i
    if scan.skipped_count > 0:
        fault_set(fault, E_DEVICE, "no usable RDMA device: %s", scan.skipped[0])
        for i in range(1, scan.skipped_count):
            append_text(fault, ". ", scan.skipped[i])
        return fault.code
    fault_set(
        fault, E_DEVICE, "no RDMA port matches \"%.200s\" (UCCL_PY_HCA or NCCL_IB_HCA); the "
        "devices are %s", scan.options.hca, listed[0].name)
    while listed[1] != NULL:
        listed += 1
        append_text(fault, ", ", listed[0].name)
    return fault.code


cdef int scan_devices(Scan* scan, ibv_device** listed, Fault* fault) noexcept nogil:
    cdef int i = 0
    if listed[0] == NULL:
        return explain_none_listed(fault)
    while listed[i] != NULL:
        if filter_selects_any_port(scan, listed[i].name):
            scan_device(scan, listed[i].name)
        i += 1
    if scan.count == 0:
        return explain_none_usable(scan, listed, fault)
    skip_link_local(scan)
    for i in range(scan.skipped_count):
        warn_once("skipping a NIC:", scan.skipped[i])
    qsort(scan.devices, scan.count, sizeof(Device), compare_devices)
    return OK


cdef public int verbs_devices(
    int wire, const WireOptions* options, Device* devices, int* count, Fault* fault,
) noexcept nogil:
    cdef const Verbs* verbs = verbs_load(fault)
    cdef ibv_device** listed
    cdef Scan scan
    cdef int status
    count[0] = 0
    if verbs == NULL:
        if any_file_matches("/sys/class/infiniband/*"):
            return fault.code
        return explain_none_listed(fault)
    listed = verbs.get_device_list(NULL)
    if listed == NULL:
        return explain_none_listed(fault)
    memset(&scan, 0, sizeof(scan))
    scan.wire = wire
    scan.options = options
    scan.devices = devices
    status = scan_devices(&scan, listed, fault)
    verbs.free_device_list(listed)
    count[0] = scan.count
    return status
