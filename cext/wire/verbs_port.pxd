# An open port of an RDMA device, and the objects that every RDMA wire makes on one.
# All these functions may block.

from libc.stdint cimport uint32_t

from cext.core.fault cimport Fault
from cext.wire.verbs cimport (
    Verbs, ibv_context, ibv_cq, ibv_device_attr, ibv_mr, ibv_pd, ibv_port_attr, ibv_qp)

cdef enum:
    QUEUE_KEY = 0x55435059      # of every datagram; its top bit must be clear

cdef struct Port:
    const Verbs* verbs
    char name[64]
    ibv_context* context
    ibv_device_attr limits
    ibv_pd* domain

    # Set by port_select
    int number
    ibv_port_attr attributes
    bint is_ethernet
    int mtu

# Opens the device. `port` starts zeroed, and must be closed even after a failure.
cdef extern int port_open(Port* port, const char* name, Fault* fault) noexcept nogil
# Fails unless that port of the device can carry our packets now.
cdef extern int port_select(Port* port, int number, Fault* fault) noexcept nogil
cdef extern void port_close(Port* port) noexcept nogil

# Whether an address handle's flow label sets the UDP source port of its datagrams.
cdef extern bint port_labels_datagrams(const Port* port) noexcept nogil
cdef extern bint port_is_software(const Port* port) noexcept nogil
# Fails if the driver has been told that only one thread will call it.
cdef extern int port_check_threads(const Port* port, Fault* fault) noexcept nogil

# Maps and registers zeroed memory, which a forked child does not inherit.
cdef extern int port_allocate(
    const Port* port, size_t size, char** memory, ibv_mr** region, Fault* fault) noexcept nogil
cdef extern void port_free(
    const Port* port, size_t size, char* memory, ibv_mr* region) noexcept nogil

# Makes a UD queue pair that is ready to send. If `queue_pair` is set, it must be destroyed.
cdef extern int port_create_datagram_pair(
    const Port* port, ibv_cq* completions, uint32_t sends, uint32_t receives, ibv_qp** queue_pair,
    Fault* fault) noexcept nogil
# Takes one from any state to ready. It keeps its number, and loses all its work requests.
cdef extern int port_restart_datagram_pair(
    const Port* port, ibv_qp* queue_pair, Fault* fault) noexcept nogil
