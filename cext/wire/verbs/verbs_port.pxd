# An open port of an RDMA device, and the verbs objects that every RDMA wire makes on one. Only
# port_fill_ah_attr and port_post_send are sure not to block.

from libc.stdint cimport uint32_t

from cext.base.fault cimport Fault
from cext.core.packet cimport Address
from cext.wire.interface cimport WireOptions
from cext.wire.verbs.verbs cimport (
    Verbs, ibv_ah_attr, ibv_context, ibv_cq, ibv_device_attr, ibv_mr, ibv_pd, ibv_port_attr,
    ibv_post_send, ibv_qp, ibv_qp_init_attr, ibv_send_wr)

cdef enum:
    QKEY = 0x55435059           # the Q_Key of every datagram; its top bit must be clear

cdef struct Port:
    const Verbs* verbs
    char name[64]
    ibv_context* context
    ibv_device_attr device_attr
    ibv_pd* pd
    bint is_software            # the device is Soft-RoCE

    # Set by port_select
    int number
    ibv_port_attr attr
    bint is_ethernet
    bint needs_grh              # packets are addressed by GID, and not by LID alone
    int mtu
    int service_level
    int pkey_index
    bint is_limited_member      # the P_Key at pkey_index lacks full membership
    bint use_inline
    bint use_chains

# Opens the device. `port` starts zeroed, and must be closed even after a failure.
cdef extern int port_open(Port* port, const char* name, Fault* fault) noexcept nogil
# Chooses one of the device's ports. Fails unless it can carry our packets now.
cdef extern int port_select(
    Port* port, int number, const WireOptions* options, Fault* fault) noexcept nogil
cdef extern void port_close(Port* port) noexcept nogil

# Whether an address handle's flow label sets the UDP source port of its datagrams.
cdef extern bint port_uses_flow_labels(const Port* port) noexcept nogil
# Whether all datagrams have the same UDP source port, whatever QP they leave by.
cdef extern bint port_has_one_udp_port(const Port* port) noexcept nogil
cdef extern bint port_is_mlx5(const Port* port) noexcept nogil
# Fails if the driver has been told that only one thread will call it.
cdef extern int port_check_threads(const Port* port, Fault* fault) noexcept nogil

# Maps and registers zeroed memory, which a forked child does not inherit.
cdef extern int port_allocate(
    const Port* port, size_t size, char** memory, ibv_mr** mr, Fault* fault) noexcept nogil
cdef extern void port_free(const Port* port, size_t size, char* memory, ibv_mr* mr) noexcept nogil

# Fills in the address vector from this port to `address`, for an AH or an RC QP.
cdef extern void port_fill_ah_attr(
    const Port* port, const Address* address, int gid_index, int traffic_class,
    uint32_t flow_label, ibv_ah_attr* attr) noexcept nogil
# Like ibv_create_qp, but it lowers max_inline_data in `init_attr` until the NIC accepts it.
cdef extern ibv_qp* port_create_qp(const Port* port, ibv_qp_init_attr* init_attr) noexcept nogil
# Creates a UD QP and takes it to RTS. The caller must destroy `qp` if it is set, even after a
# failure. `inline_bytes` is the max_inline_data that is wanted, and then the one that was given.
cdef extern int port_create_ud_qp(
    const Port* port, ibv_cq* cq, uint32_t max_send_wr, uint32_t max_recv_wr,
    uint32_t* inline_bytes, ibv_qp** qp, Fault* fault) noexcept nogil
# Takes a UD QP from any state through RESET to RTS. It keeps its number, and loses its WRs.
cdef extern int port_restart_ud_qp(const Port* port, ibv_qp* qp, Fault* fault) noexcept nogil


cdef inline int port_post_send(
    const Port* port, ibv_qp* qp, ibv_send_wr* wr, ibv_send_wr** bad_wr,
) noexcept nogil:
    # Like ibv_post_send, but it posts the WRs one at a time if the settings forbid chains.
    cdef ibv_send_wr* following
    cdef int error = 0
    bad_wr[0] = wr
    if port.use_chains:
        return ibv_post_send(qp, wr, bad_wr)
    while wr != NULL and error == 0:
        following = wr.next
        wr.next = NULL
        error = ibv_post_send(qp, wr, bad_wr)
        wr.next = following
        wr = following
    return error
