# An open port of an RDMA device, and the objects that every RDMA wire makes on one.
# All these functions but port_post may block.

from libc.stdint cimport uint32_t

from cext.base.fault cimport Fault
from cext.wire.interface cimport WireOptions
from cext.wire.verbs.verbs cimport (
    Verbs, ibv_context, ibv_cq, ibv_device_attr, ibv_mr, ibv_pd, ibv_port_attr, ibv_post_send,
    ibv_qp, ibv_qp_init_attr, ibv_send_wr)

cdef enum:
    QUEUE_KEY = 0x55435059      # of every datagram; its top bit must be clear
    DATAGRAM_INLINE_BYTES = 188  # holds most control packets, in 256 bytes of mlx5's send queue

cdef struct Port:
    const Verbs* verbs
    char name[64]
    ibv_context* context
    ibv_device_attr limits
    ibv_pd* domain
    bint is_software

    # Set by port_select
    int number
    ibv_port_attr attributes
    bint is_ethernet
    bint needs_gids             # its packets carry GIDs, and not just LIDs
    int mtu
    int pkey_index
    bint is_limited_member      # of that partition
    bint use_inline
    bint use_chains

# Opens the device. `port` starts zeroed, and must be closed even after a failure.
cdef extern int port_open(Port* port, const char* name, Fault* fault) noexcept nogil
# Fails unless that port of the device can carry our packets now.
cdef extern int port_select(
    Port* port, int number, const WireOptions* options, Fault* fault) noexcept nogil
cdef extern void port_close(Port* port) noexcept nogil

# Whether an address handle's flow label sets the UDP source port of its datagrams.
cdef extern bint port_labels_datagrams(const Port* port) noexcept nogil
# Whether all its datagrams have the same UDP source port, whatever queue pair they leave by.
cdef extern bint port_has_one_udp_port(const Port* port) noexcept nogil
cdef extern bint port_is_mlx5(const Port* port) noexcept nogil
# Fails if the driver has been told that only one thread will call it.
cdef extern int port_check_threads(const Port* port, Fault* fault) noexcept nogil

# Maps and registers zeroed memory, which a forked child does not inherit.
cdef extern int port_allocate(
    const Port* port, size_t size, char** memory, ibv_mr** region, Fault* fault) noexcept nogil
cdef extern void port_free(
    const Port* port, size_t size, char* memory, ibv_mr* region) noexcept nogil

# As ibv_create_qp, but it settles for less inline room, and says how much in `wanted`.
cdef extern ibv_qp* port_create_pair(const Port* port, ibv_qp_init_attr* wanted) noexcept nogil
# Makes a UD queue pair that is ready to send. If `queue_pair` is set, it must be destroyed.
# `inline_bytes` is the room wanted, and then the room given.
cdef extern int port_create_datagram_pair(
    const Port* port, ibv_cq* completions, uint32_t sends, uint32_t receives,
    uint32_t* inline_bytes, ibv_qp** queue_pair, Fault* fault) noexcept nogil
# Takes one from any state to ready. It keeps its number, and loses all its work requests.
cdef extern int port_restart_datagram_pair(
    const Port* port, ibv_qp* queue_pair, Fault* fault) noexcept nogil


cdef inline int port_post(
    const Port* port, ibv_qp* queue_pair, ibv_send_wr* first, ibv_send_wr** refused,
) noexcept nogil:
    # As ibv_post_send.
    cdef ibv_send_wr* following
    cdef int error = 0
    refused[0] = first
    if port.use_chains:
        return ibv_post_send(queue_pair, first, refused)
    while first != NULL and error == 0:
        following = first.next
        first.next = NULL
        error = ibv_post_send(queue_pair, first, refused)
        first.next = following
        first = following
    return error
