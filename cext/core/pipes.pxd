# The life of a pipe (piping.pxd): making it, and fencing it.
#
# Software cannot filter a write that the NIC places, so a chunk never goes a second time until the
# receiver has closed the pipe that it went by and said how many chunks came through. A pipe keeps
# its order, so that count tells exactly which ones to send again.
#
#     sender:   open, OFFER ->          connect, ...chunks...  FENCE ->, close           resend
#     receiver:            join, JOIN ->                                close, FENCED ->
#
# The receiver may fence or refuse a pipe unasked. Frames keep their order, so a sender always hears
# that a buffer was dropped before it can use a pipe that was not closed on that buffer's account.

from libc.stdint cimport uint32_t, uint64_t

from cext.core.packet cimport Frame
from cext.core.state cimport Core, Flow, Peer, Pipe, Sent

cdef extern void pipes_open(Core* core, Peer* peer) noexcept nogil
cdef extern void pipes_on_frame(Core* core, Peer* peer, const Frame* frame) noexcept nogil
cdef extern void pipes_end(Core* core, Pipe* pipe) noexcept nogil
# Ends one that can touch the memory of a flow's requests, which are about to finish.
cdef extern void pipes_expose(Core* core, Pipe* pipe, Flow* flow) noexcept nogil
# The pipe that the chunk is still waiting in, if it is.
cdef extern Pipe* pipes_holder(Core* core, const Sent* sent) noexcept nogil
cdef extern void pipes_stalled(Core* core, Pipe* pipe) noexcept nogil
# Ends those that hold chunks, so that a silent peer does not keep the wire's room from others.
cdef extern void pipes_flush(Core* core, Peer* peer) noexcept nogil
# Ends the incoming ones, because they can write to buffers of the flow, which are about to finish.
cdef extern void pipes_shut_out(Core* core, Flow* flow) noexcept nogil
cdef extern void pipes_forget(Core* core, Peer* peer) noexcept nogil
# For a wire that has died, and so touches no memory and takes no orders.
cdef extern void pipes_abandon(Core* core) noexcept nogil

# Puts the chunk in the pipe of that path, and returns the wire's state for the pipe.
cdef extern void* pipes_enter(Core* core, Peer* peer, Sent* sent, uint32_t path) noexcept nogil
# Counts a chunk that came by a pipe. False if it must be ignored.
cdef extern bint pipes_admit(Core* core, Peer* peer, uint64_t pipe) noexcept nogil


cdef inline bint pipes_have_room(const Core* core, const Peer* peer) noexcept nogil:
    return (
        peer.pipes.usable != 0 and core.pipes.queued < core.config.pipe_chunks
        and 4 * peer.pipes.queued < 3 * core.config.pipe_chunks)
