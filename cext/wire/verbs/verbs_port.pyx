from libc.errno cimport EINVAL, errno
from libc.stdint cimport uint16_t
from libc.stdio cimport snprintf
from libc.stdlib cimport getenv
from libc.string cimport memcpy, memset, strcmp, strstr
from posix.mman cimport (
    MADV_DONTFORK, MAP_ANONYMOUS, MAP_FAILED, MAP_PRIVATE, PROT_READ, PROT_WRITE, madvise, mmap,
    munmap)
from posix.unistd cimport readlink

from cext.base.fault cimport E_DEVICE, E_MEMORY, E_SETTING, OK, fault_set
from cext.core.packet cimport DATA_HEADER_BYTES, PACKET_BYTES_MIN
from cext.wire.interface cimport sysfs_read
from cext.wire.verbs.verbs cimport (
    IBV_ACCESS_LOCAL_WRITE, IBV_LINK_LAYER_ETHERNET, IBV_LINK_LAYER_INFINIBAND, IBV_PORT_ACTIVE,
    IBV_QP_PKEY_INDEX, IBV_QP_PORT, IBV_QP_QKEY, IBV_QP_SQ_PSN, IBV_QP_STATE, IBV_QPF_GRH_REQUIRED,
    IBV_QPS_INIT, IBV_QPS_RESET, IBV_QPS_RTR, IBV_QPS_RTS, IBV_QPT_UD, IBV_TRANSPORT_IB, ibv_device,
    ibv_qp_attr, verbs_fault, verbs_load)

cdef extern from "<unistd.h>" nogil:
    int getpagesize()

cdef extern from "<endian.h>" nogil:
    uint16_t be16toh(uint16_t)

cdef enum:
    FULL_MEMBER = 0x8000        # the top bit of a P_Key; its other bits name the partition
    HOP_LIMIT = 255             # the most, so that no number of routers is too many


cdef int open_by_name(Port* port, ibv_device** devices, Fault* fault) noexcept nogil:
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
    cdef char parent[32]
    cdef int status
    snprintf(port.name, sizeof(port.name), "%s", name)
    port.is_software = sysfs_read(parent, sizeof(parent), "/sys/class/infiniband/%s/parent", name)
    port.verbs = verbs_load(fault)
    if port.verbs == NULL:
        return fault.code
    devices = port.verbs.get_device_list(NULL)
    if devices == NULL:
        return verbs_fault(fault, name, "list the RDMA devices", errno)
    status = open_by_name(port, devices, fault)
    port.verbs.free_device_list(devices)
    if status != OK:
        return status
    status = port.verbs.query_device(port.context, &port.device_attr)
    if status != 0:
        return verbs_fault(fault, name, "query the device", status)
    port.pd = port.verbs.alloc_pd(port.context)
    if port.pd == NULL:
        return verbs_fault(fault, name, "allocate a protection domain", errno)
    return OK


cdef int select_pkey(Port* port, int index, Fault* fault) noexcept nogil:
    cdef uint16_t pkey = 0
    if index < port.attr.pkey_tbl_len:
        port.verbs.query_pkey(port.context, port.number, index, &pkey)
    if be16toh(pkey) & ~FULL_MEMBER == 0:
        return fault_set(
            fault, E_DEVICE, "%s:%d has no partition key at index %d; set UCCL_PY_PKEY or "
            "NCCL_IB_PKEY to the name of a file in /sys/class/infiniband/%s/ports/%d/pkeys that "
            "holds one", port.name, port.number, index, port.name, port.number)
    port.pkey_index = index
    port.is_limited_member = be16toh(pkey) & FULL_MEMBER == 0
    return OK


cdef public int port_select(
    Port* port, int number, const WireOptions* options, Fault* fault,
) noexcept nogil:
    cdef int error
    port.number = number
    port.pkey_index = port.is_limited_member = 0
    port.service_level = max(options.service_level, 0)
    port.use_inline = options.use_inline
    port.use_chains = options.use_chains
    memset(&port.attr, 0, sizeof(ibv_port_attr))
    error = port.verbs.query_port(port.context, number, &port.attr)
    if error != 0:
        return verbs_fault(fault, port.name, "query a port", error)
    port.is_ethernet = port.attr.link_layer == IBV_LINK_LAYER_ETHERNET
    port.needs_grh = port.is_ethernet or port.attr.flags & IBV_QPF_GRH_REQUIRED != 0
    port.mtu = 128 << port.attr.active_mtu
    if not port.is_ethernet and port.attr.link_layer != IBV_LINK_LAYER_INFINIBAND:
        return fault_set(
            fault, E_DEVICE, "%s:%d is neither a RoCE nor an InfiniBand port", port.name, number)
    if port.attr.state != IBV_PORT_ACTIVE:
        return fault_set(
            fault, E_DEVICE, "%s:%d is down; check its link with `rdma link`", port.name, number)
    if port.mtu < PACKET_BYTES_MIN:
        return fault_set(
            fault, E_DEVICE, "%s:%d has a verbs MTU of %d, and %d is the least that works; raise "
            "its interface's MTU to 1500 or more, and ideally to 4200",
            port.name, number, port.mtu, PACKET_BYTES_MIN)
    return OK if port.is_ethernet else select_pkey(port, options.pkey_index, fault)


cdef public void port_close(Port* port) noexcept nogil:
    if port.pd != NULL:
        port.verbs.dealloc_pd(port.pd)
    if port.context != NULL:
        port.verbs.close_device(port.context)
    memset(port, 0, sizeof(Port))


cdef bint has_driver(const Port* port, const char* name_prefix) noexcept nogil:
    # Devices can be renamed, so this looks at the name of the kernel's driver.
    cdef char link[128]
    cdef char driver[256]
    snprintf(link, sizeof(link), "/sys/class/infiniband/%s/device/driver", port.name)
    memset(driver, 0, sizeof(driver))
    if readlink(link, driver, sizeof(driver) - 1) < 0:
        return False
    return strstr(driver, name_prefix) != NULL


cdef public bint port_is_mlx5(const Port* port) noexcept nogil:
    return has_driver(port, "/mlx5")


cdef public bint port_has_one_udp_port(const Port* port) noexcept nogil:
    # irdma's devices belong to Intel's Ethernet drivers.
    return has_driver(port, "/ionic") or has_driver(port, "/ice") or has_driver(port, "/idpf")


cdef public bint port_uses_flow_labels(const Port* port) noexcept nogil:
    return port_is_mlx5(port) or has_driver(port, "/hns")


cdef public int port_check_threads(const Port* port, Fault* fault) noexcept nogil:
    # With this set, the provider has no locks, and aborts if it catches two threads in one queue.
    cdef const char* value = getenv("MLX5_SINGLE_THREADED")
    if value != NULL and strcmp(value, "1") == 0 and port_is_mlx5(port):
        return fault_set(
            fault, E_SETTING, "%s: the engine calls verbs from several threads; unset "
            "MLX5_SINGLE_THREADED", port.name)
    return OK


cdef public int port_allocate(
    const Port* port, size_t size, char** memory, ibv_mr** mr, Fault* fault,
) noexcept nogil:
    cdef size_t page = getpagesize()
    size += (page - size % page) % page
    cdef void* pages = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
    if pages == MAP_FAILED:
        return fault_set(fault, E_MEMORY, "no memory for %zu bytes of packet buffers", size)
    madvise(pages, size, MADV_DONTFORK)
    mr[0] = port.verbs.reg_mr(port.pd, pages, size, IBV_ACCESS_LOCAL_WRITE)
    if mr[0] == NULL:
        verbs_fault(fault, port.name, "register its packet buffers", errno)
        munmap(pages, size)
        return fault.code
    memory[0] = <char*>pages
    return OK


cdef public void port_free(const Port* port, size_t size, char* memory, ibv_mr* mr) noexcept nogil:
    port.verbs.dereg_mr(mr)
    munmap(memory, size)


cdef public void port_fill_ah_attr(
    const Port* port, const Address* address, int gid_index, int traffic_class,
    uint32_t flow_label, ibv_ah_attr* attr,
) noexcept nogil:
    memset(attr, 0, sizeof(ibv_ah_attr))
    attr.port_num = port.number
    attr.sl = port.service_level
    attr.dlid = address.lid
    attr.is_global = port.needs_grh
    memcpy(attr.grh.dgid.raw, address.ip, 16)
    attr.grh.sgid_index = gid_index
    attr.grh.hop_limit = HOP_LIMIT
    attr.grh.traffic_class = traffic_class
    attr.grh.flow_label = flow_label


cdef int modify_ud_qp(const Port* port, ibv_qp* qp, int state, int attr_mask) noexcept nogil:
    cdef ibv_qp_attr attr
    memset(&attr, 0, sizeof(attr))
    attr.qp_state = state
    attr.port_num = port.number
    attr.pkey_index = port.pkey_index
    attr.qkey = QKEY
    return port.verbs.modify_qp(qp, &attr, IBV_QP_STATE | attr_mask)


cdef int modify_to_rts(const Port* port, ibv_qp* qp, Fault* fault) noexcept nogil:
    cdef int error = (
        modify_ud_qp(port, qp, IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY)
        or modify_ud_qp(port, qp, IBV_QPS_RTR, 0)
        or modify_ud_qp(port, qp, IBV_QPS_RTS, IBV_QP_SQ_PSN))
    if error != 0:
        return verbs_fault(fault, port.name, "start a UD queue pair", error)
    return OK


cdef public ibv_qp* port_create_qp(const Port* port, ibv_qp_init_attr* init_attr) noexcept nogil:
    # Verbs cannot be asked for a NIC's limit on inline data, so this halves it until it works. Less
    # than a chunk's header is of no use.
    cdef uint32_t room = init_attr.cap.max_inline_data if port.use_inline else 0
    cdef ibv_qp* qp
    while True:
        init_attr.cap.max_inline_data = room
        qp = port.verbs.create_qp(port.pd, init_attr)
        if qp != NULL or errno != EINVAL or room == 0:
            init_attr.cap.max_inline_data = min(init_attr.cap.max_inline_data, room)
            return qp
        room = room // 2 if room // 2 >= DATA_HEADER_BYTES else 0


cdef public int port_create_ud_qp(
    const Port* port, ibv_cq* cq, uint32_t max_send_wr, uint32_t max_recv_wr,
    uint32_t* inline_bytes, ibv_qp** qp, Fault* fault,
) noexcept nogil:
    cdef ibv_qp_init_attr attr
    memset(&attr, 0, sizeof(attr))
    attr.qp_type = IBV_QPT_UD
    attr.send_cq = cq
    attr.recv_cq = cq
    attr.cap.max_send_wr = max_send_wr
    attr.cap.max_recv_wr = max_recv_wr
    attr.cap.max_send_sge = 1
    attr.cap.max_recv_sge = 1
    attr.cap.max_inline_data = inline_bytes[0]
    qp[0] = port_create_qp(port, &attr)
    inline_bytes[0] = attr.cap.max_inline_data
    if qp[0] == NULL:
        return verbs_fault(fault, port.name, "create a UD queue pair", errno)
    return modify_to_rts(port, qp[0], fault)


cdef public int port_restart_ud_qp(const Port* port, ibv_qp* qp, Fault* fault) noexcept nogil:
    cdef int error = modify_ud_qp(port, qp, IBV_QPS_RESET, 0)
    if error != 0:
        return verbs_fault(fault, port.name, "reset a UD queue pair", error)
    return modify_to_rts(port, qp, fault)
