# What a wire with pipes adds to api.pxd. api_pipes.pyx implements it.
#
# A pipe is a one-way, reliable, ordered connection that the NIC keeps: an RC queue pair (QP) at
# each end. Where Config.pipes_per_peer is not 0, every chunk goes by one, and everything else goes
# as datagrams on Config.paths paths, which are at most FIRST_PIPE_PATH. Config.packet_bytes is then
# a chunk and its header, and may exceed PACKET_BYTES_MAX. The core decides which pipes exist, and
# the wire carries out its commands, for as long as that takes.
#
# A chunk with Packet.writes is an RDMA write of the payload and then a send of the header, which
# arrives with Arrival.placed. Any other is one send of both. The wire must neither drop nor reorder
# the chunks of a pipe without reporting it broken. It copies a plain payload before the engine is
# unlocked, and may read any other until core_pipe_released, or until it has destroyed the QP.

from libc.stdint cimport uint32_t, uint64_t

from cext.core.context cimport Core
from cext.core.packet cimport QpInfo
from cext.core.pipe.commands cimport (  # no-cython-lint: part of this interface
    FLOW_LABEL_MAX, QP_ACCEPT, QP_CONNECT, QP_CREATE, QP_DESTROY, QpCommand)

cdef extern bint core_has_qp_commands(const Core* core, uint32_t port) noexcept nogil
# Takes the port's next command. A pipe has one at a time. A port has at most Config.pipes_total
# QPs in either direction, provided that no other command overtakes a QP_DESTROY.
cdef extern bint core_next_qp_command(Core* core, uint32_t port, QpCommand* command) noexcept nogil
# Reports a command done, or failed for the reason in `error`, which is otherwise NULL. `qp` and
# `local` are read only after a QP_CREATE or QP_ACCEPT that succeeded; one that failed leaves
# nothing behind. QP_DESTROY cannot fail.
cdef extern void core_qp_command_done(
    Core* core, uint64_t pipe, void* qp, const QpInfo* local, const char* error) noexcept nogil
# The peer's NIC has acknowledged this many more of the pipe's chunks, oldest first, so their sends
# may succeed. In turn, a wire must hand over each chunk that its own NIC has acknowledged before
# it reports that QP destroyed, and before any port hands over a later datagram for which
# packet_may_end_flows holds.
# Destroying a sending QP releases the rest of its chunks. Any id is safe, here and below.
cdef extern void core_pipe_released(Core* core, uint64_t pipe, uint32_t chunks) noexcept nogil
# Either end has failed. The core fences the pipe, and sends its chunks again by another.
cdef extern void core_pipe_broke(Core* core, uint64_t pipe) noexcept nogil
# The pipe broke because a NIC refused the chunk that follows `preceding` unreleased ones, for a
# reason that may last. If that chunk keeps being refused, its flow fails at both ends. `why`
# continues "peer NAME (seen from NAME)".
cdef extern void core_pipe_refused(
    Core* core, uint64_t pipe, uint32_t preceding, const char* why) noexcept nogil
# Treats the port's pipes as broken, as when the address that they were made with has changed.
cdef extern void core_pipes_broke(Core* core, uint32_t port) noexcept nogil
# The port's wire has died, and has destroyed its QPs. Its pipes are broken, and the commands that
# it had taken are given out again, for whatever stands in for it to report.
cdef extern void core_port_died(Core* core, uint32_t port) noexcept nogil

# When a flow ends, the NIC may still be able to touch the memory of its requests, until some QPs
# have been destroyed. A DMA ticket stands for that wait. Tickets are numbered from 1, and need no
# help from the peer. A request is not done while its flow's ticket is pending. A caller that
# releases such a request, or deregisters its memory, must wait before it gives the memory back.

cdef extern bint core_dma_pending(const Core* core, uint64_t ticket) noexcept nogil
# The latest ticket, which is pending for as long as any other is.
cdef extern uint64_t core_dma_ticket(const Core* core) noexcept nogil
