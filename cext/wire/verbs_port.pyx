from libc.errno cimport errno
from libc.stdint cimport uint32_t
from libc.stdio cimport snprintf
from libc.stdlib cimport getenv
from libc.string cimport memset, strcmp, strstr
from posix.mman cimport (
    MADV_DONTFORK, MAP_ANONYMOUS, MAP_FAILED, MAP_PRIVATE, PROT_READ, PROT_WRITE, madvise, mmap,
    munmap)
from posix.unistd cimport readlink

from cext.core.fault cimport E_DEVICE, E_MEMORY, E_SETTING, OK, Fault, fault_set
from cext.core.packet cimport PACKET_BYTES_MIN
from cext.wire.interface cimport sysfs_read
from cext.wire.verbs cimport (
    IBV_ACCESS_LOCAL_WRITE, IBV_LINK_LAYER_ETHERNET, IBV_LINK_LAYER_INFINIBAND, IBV_PORT_ACTIVE,
    IBV_QP_PKEY_INDEX, IBV_QP_PORT, IBV_QP_QKEY, IBV_QP_SQ_PSN, IBV_QP_STATE, IBV_QPS_INIT,
    IBV_QPS_RESET, IBV_QPS_RTR, IBV_QPS_RTS, IBV_QPT_UD, IBV_TRANSPORT_IB, ibv_cq, ibv_device,
    ibv_mr, ibv_port_attr, ibv_qp, ibv_qp_attr, ibv_qp_init_attr, verbs_fault, verbs_load)

cdef extern from "<unistd.h>" nogil:
    int getpagesize()


cdef int open_listed(Port* port, ibv_device** devices, Fault* fault) noexcept nogil:
    while devices[0] != NULL and strcmp(devices[0].name, port.name) != 0:
        devices += 1
    if devices[0] == NULL:
        return fault_set(fault, E_DEVICE, "%s has been removed", port.name)
    if devices[0].transport_type != IBV_TRANSPORT_IB:
        return fault_set(fault, E_DEVICE, "%s is neither a RoCE nor an InfiniBand NIC", port.name)
    port.context = port.verbs.open_device(devices[0])
    if port.context == NULL:
        return verbs_fault(fault, port.name, "open the device", errno)
    return OK


cdef public int port_open(Port* port, const char* name, Fault* fault) noexcept nogil:
    cdef ibv_device** devices
    cdef int status
    snprintf(port.name, sizeof(port.name), "%s", name)
    port.verbs = verbs_load(fault)
    if port.verbs == NULL:
        return fault.code
    devices = port.verbs.get_device_list(NULL)
    if devices == NULL:
        return verbs_fault(fault, name, "list the RDMA devices", errno)
    status = open_listed(port, devices, fault)
    port.verbs.free_device_list(devices)
    if status != OK:
        return status
    status = port.verbs.query_device(port.context, &port.limits)
    if status != 0:
        return verbs_fault(fault, name, "query the device", status)
    port.domain = port.verbs.alloc_pd(port.context)
    if port.domain == NULL:
        return verbs_fault(fault, name, "allocate a protection domain", errno)
    return OK


cdef public int port_select(Port* port, int number, Fault* fault) noexcept nogil:
    cdef int error
    port.number = number
    memset(&port.attributes, 0, sizeof(ibv_port_attr))
    error = port.verbs.query_port(port.context, number, &port.attributes)
    if error != 0:
        return verbs_fault(fault, port.name, "query a port", error)
    port.is_ethernet = port.attributes.link_layer == IBV_LINK_LAYER_ETHERNET
    port.mtu = 128 << port.attributes.active_mtu
    if not port.is_ethernet and port.attributes.link_layer != IBV_LINK_LAYER_INFINIBAND:
        return fault_set(
            fault, E_DEVICE, "%s:%d is neither a RoCE nor an InfiniBand port", port.name, number)
    if port.attributes.state != IBV_PORT_ACTIVE:
        return fault_set(
            fault, E_DEVICE, "%s:%d is down; check its link with `rdma link`", port.name, number)
    if port.mtu < PACKET_BYTES_MIN:
        return fault_set(
            fault, E_DEVICE, "%s:%d has a verbs MTU of %d, and %d is the least that works; raise "
            "its interface's MTU to 1500 or more, and ideally to 4200",
            port.name, number, port.mtu, PACKET_BYTES_MIN)
    return OK


cdef public void port_close(Port* port) noexcept nogil:
    if port.domain != NULL:
        port.verbs.dealloc_pd(port.domain)
    if port.context != NULL:
        port.verbs.close_device(port.context)
    memset(port, 0, sizeof(Port))


cdef bint has_driver(const Port* port, const char* start) noexcept nogil:
    # Devices can be renamed, so this asks for the driver.
    cdef char link[128]
    cdef char driver[256]
    snprintf(link, sizeof(link), "/sys/class/infiniband/%s/device/driver", port.name)
    memset(driver, 0, sizeof(driver))
    if readlink(link, driver, sizeof(driver) - 1) < 0:
        return False
    return strstr(driver, start) != NULL


cdef public bint port_labels_datagrams(const Port* port) noexcept nogil:
    return has_driver(port, "/mlx5") or has_driver(port, "/hns")


cdef public int port_check_threads(const Port* port, Fault* fault) noexcept nogil:
    # With this set, the provider has no locks, and aborts if it catches two threads in one queue.
    cdef const char* value = getenv("MLX5_SINGLE_THREADED")
    if value != NULL and strcmp(value, "1") == 0 and has_driver(port, "/mlx5"):
        return fault_set(
            fault, E_SETTING, "%s: the engine calls verbs from several threads; unset "
            "MLX5_SINGLE_THREADED", port.name)
    return OK


cdef public bint port_is_software(const Port* port) noexcept nogil:
    cdef char parent[32]
    return sysfs_read(parent, sizeof(parent), "/sys/class/infiniband/%s/parent", port.name)


cdef public int port_allocate(
    const Port* port, size_t size, char** memory, ibv_mr** region, Fault* fault,
) noexcept nogil:
    cdef size_t page = getpagesize()
    size += (page - size % page) % page
    cdef void* pages = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
    if pages == MAP_FAILED:
        return fault_set(fault, E_MEMORY, "no memory for %zu bytes of packet buffers", size)
    madvise(pages, size, MADV_DONTFORK)
    region[0] = port.verbs.reg_mr(port.domain, pages, size, IBV_ACCESS_LOCAL_WRITE)
    if region[0] == NULL:
        verbs_fault(fault, port.name, "register its packet buffers", errno)
        munmap(pages, size)
        return fault.code
    memory[0] = <char*>pages
    return OK


cdef public void port_free(
    const Port* port, size_t size, char* memory, ibv_mr* region,
) noexcept nogil:
    port.verbs.dereg_mr(region)
    munmap(memory, size)


cdef int enter_state(const Port* port, ibv_qp* queue_pair, int state, int fields) noexcept nogil:
    cdef ibv_qp_attr attributes
    memset(&attributes, 0, sizeof(attributes))
    attributes.qp_state = state
    attributes.port_num = port.number
    attributes.qkey = QUEUE_KEY
    return port.verbs.modify_qp(queue_pair, &attributes, IBV_QP_STATE | fields)


cdef int make_ready(const Port* port, ibv_qp* queue_pair, Fault* fault) noexcept nogil:
    cdef int error = (
        enter_state(port, queue_pair, IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY)
        or enter_state(port, queue_pair, IBV_QPS_RTR, 0)
        or enter_state(port, queue_pair, IBV_QPS_RTS, IBV_QP_SQ_PSN))
    if error != 0:
        return verbs_fault(fault, port.name, "start a UD queue pair", error)
    return OK


cdef public int port_create_datagram_pair(
    const Port* port, ibv_cq* completions, uint32_t sends, uint32_t receives, ibv_qp** queue_pair,
    Fault* fault,
) noexcept nogil:
    cdef ibv_qp_init_attr attributes
    memset(&attributes, 0, sizeof(attributes))
    attributes.qp_type = IBV_QPT_UD
    attributes.send_cq = completions
    attributes.recv_cq = completions
    attributes.cap.max_send_wr = sends
    attributes.cap.max_recv_wr = receives
    attributes.cap.max_send_sge = 1
    attributes.cap.max_recv_sge = 1
    queue_pair[0] = port.verbs.create_qp(port.domain, &attributes)
    if queue_pair[0] == NULL:
        return verbs_fault(fault, port.name, "create a UD queue pair", errno)
    return make_ready(port, queue_pair[0], fault)


cdef public int port_restart_datagram_pair(
    const Port* port, ibv_qp* queue_pair, Fault* fault,
) noexcept nogil:
    cdef int error = enter_state(port, queue_pair, IBV_QPS_RESET, 0)
    if error != 0:
        return verbs_fault(fault, port.name, "reset a UD queue pair", error)
    return make_ready(port, queue_pair, fault)
