# What a wire with pipes adds to api.pxd.
#
# A pipe is a one-way, reliable, ordered connection that the NIC keeps: an RC queue pair at each
# end. Where Config.pipes_per_peer is not 0, every chunk goes by one, and everything else goes as
# datagrams on Config.paths paths, which are at most FIRST_PIPE_PATH. Config.packet_bytes is then a
# chunk and its header, and may exceed PACKET_BYTES_MAX. The core decides which pipes exist, and the
# wire carries out its orders, for as long as that takes.
#
# A chunk with Packet.writes is a write of the payload and then a send of the header, which arrives
# with Arrival.placed. Any other is one send of both. The wire must neither drop nor reorder the
# chunks of a pipe without reporting it broken. It copies a plain payload before it lets others in,
# and reads any other until core_pipe_released, or until it has closed the pipe.

from libc.stdint cimport uint32_t, uint64_t

from cext.base.list cimport list_first
from cext.core.packet cimport Address, PipeEnd
from cext.core.state cimport Core, Pipe

cdef enum:
    ORDER_OPEN = 1      # make a sending end; report `held` and `local`
    ORDER_JOIN = 2      # make a receiving end, connected to `remote`; report `held` and `local`
    ORDER_CONNECT = 3   # connect the sending end to `remote`
    ORDER_CLOSE = 4     # destroy the end; once that is reported, it touches no memory

cdef enum:
    LABEL_MAX = 16383   # flow labels from 1 to this give distinct UDP source ports

cdef struct PipeOrder:
    int kind
    uint64_t pipe       # never used again, so it also tells generations apart
    void* held          # as reported; NULL for ORDER_OPEN and ORDER_JOIN
    Address address     # the peer's
    PipeEnd remote
    uint32_t label      # the same at both ends
    bint first          # of its peer's, in its direction, so traffic may be waiting for it

# Takes the next order. A pipe has one at a time. No more than Config.pipes_total ends exist in
# either direction, provided that no other order overtakes an ORDER_CLOSE.
cdef extern bint core_pipe_order(Core* core, PipeOrder* order) noexcept nogil
# Reports an order done, or failed for the reason in `trouble`, which is otherwise NULL. `held` and
# `local` are read only after an ORDER_OPEN or ORDER_JOIN that succeeded; one that failed leaves
# nothing behind. ORDER_CLOSE cannot fail.
cdef extern void core_pipe_done(
    Core* core, uint64_t pipe, void* held, const PipeEnd* local, const char* trouble,
) noexcept nogil
# The NIC has finished with this many more of the pipe's chunks, oldest first. Closing a pipe
# releases the rest. Any id is safe, here and below.
cdef extern void core_pipe_released(Core* core, uint64_t pipe, uint32_t chunks) noexcept nogil
# Either end has failed. The core closes it, and sends its chunks again by another.
cdef extern void core_pipe_broke(Core* core, uint64_t pipe) noexcept nogil
# The same, because a NIC refused the chunk that follows `ahead` unreleased ones, for a reason that
# may last. If that chunk keeps being refused, its flow fails at both ends. `why` continues
# "peer NAME (seen from NAME)".
cdef extern void core_pipe_refused(
    Core* core, uint64_t pipe, uint32_t ahead, const char* why) noexcept nogil
# Treats every pipe as broken, as when the address that they were made with has changed.
cdef extern void core_pipes_broke(Core* core) noexcept nogil


cdef inline bint core_has_orders(const Core* core) noexcept nogil:
    return core.pipes.orders.first != NULL


# When a flow ends, pipes may still be able to touch the memory of its requests, until the wire has
# closed them. That is an exposure. They are numbered from 1, and end without the peer's help.
# A request is not done during its flow's exposure. A caller that releases one which is not done,
# or deregisters its memory, must wait for that exposure before it gives the memory back.

cdef inline uint64_t core_exposure(const Core* core) noexcept nogil:
    # The latest, which ends no sooner than any other.
    return core.pipes.exposures


cdef inline bint core_exposed(const Core* core, uint64_t exposure) noexcept nogil:
    cdef const Pipe* oldest = <const Pipe*>list_first(&core.pipes.exposing)
    return oldest != NULL and oldest.exposure <= exposure
