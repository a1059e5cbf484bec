# Three cores joined by a wire in memory, with or without pipes, and with one to three ports each.
# No socket is ever opened.
#
# What passes between TARGET and ROGUE waits in a queue, where the input may tamper with it.
# BYSTANDER's packets are always delivered.

from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t

from cext.core.api cimport Core, Flow, Listener, Request
from cext.core.packet cimport Handle

cdef enum:
    TARGET = 0
    ROGUE = 1
    BYSTANDER = 2
    HOSTS = 3
    DATAGRAMS_MAX = 256
    QPS_MAX = 128
    FLOWS_MAX = 4
    TRANSFERS_MAX = 12      # the last two of each host are for the bystander's traffic
    HONEST = TRANSFERS_MAX - 2

cdef struct Datagram:
    int source
    int to
    char* bytes
    uint32_t length
    uint32_t qp             # the number of the pipe's sending QP, or 0
    bint writes
    bint marked
    uint64_t address
    uint32_t source_port
    uint32_t to_port

cdef struct Queue:
    Datagram datagrams[DATAGRAMS_MAX]
    uint32_t count

cdef struct Qp:
    uint64_t pipe           # 0 if this slot is free
    int host
    uint32_t number
    uint32_t remote
    uint32_t unreleased     # chunks that the other end's NIC has acknowledged
    uint32_t port

cdef struct Transfer:
    Request* request
    char* data
    uint64_t length
    uint8_t memory

cdef struct Host:
    Core* core
    uint32_t cut_ports      # a bit for each at which all between TARGET and ROGUE is lost
    Listener* listener
    Handle handle
    Flow* flows[FLOWS_MAX]
    Transfer transfers[TRANSFERS_MAX]

cdef struct Net:
    Host hosts[HOSTS]
    Queue hostile
    Queue honest
    Qp qps[QPS_MAX]
    uint32_t qps_made
    int64_t now_ns
    bint has_pipes
    bint commands_held      # the wire is slow to make and close pipes
    bint commands_fail

# The low byte of `shape` chooses the hosts' configuration, and the next their ports.
cdef extern void net_open(Net* net, uint32_t shape) noexcept nogil
# Closes everything, and requires that no record is left.
cdef extern void net_close(Net* net) noexcept nogil
# One pass of each core, a little later.
cdef extern void net_step(Net* net) noexcept nogil
# Makes passes in which every packet is delivered.
cdef extern void net_run(Net* net, int steps) noexcept nogil
cdef extern void net_deliver(Net* net, const Datagram* datagram) noexcept nogil
cdef extern void queue_remove(Queue* queue, uint32_t index) noexcept nogil
cdef extern void transfer_start(
    Host* host, Transfer* transfer, Flow* flow, uint64_t length, uint64_t tag, uint8_t memory,
) noexcept nogil
cdef extern void transfer_end(Net* net, int host, Transfer* transfer) noexcept nogil
