# Everything that a core remembers: each mechanism's struct, for the engine and for each peer.
#
# The mechanisms, in the folders below this one, never see these two structs. Each writes only its
# own, and calls only mechanisms beneath it. The modules of this folder join them.

from libc.stdint cimport uint32_t, uint64_t

from cext.base.pool cimport Pool, pool_at
from cext.core.cc.budget cimport Budget
from cext.core.cc.credit cimport Credit, Grants
from cext.core.cc.delay cimport Delay
from cext.core.cc.pacer cimport Pacer
from cext.core.cc.tx_queue cimport TxQueue
from cext.core.cc.window cimport Window
from cext.core.conn.control_rx cimport ControlRx
from cext.core.conn.control_tx cimport ControlTx
from cext.core.conn.flow cimport Flow
from cext.core.conn.liveness cimport Liveness
from cext.core.conn.schedule cimport Due, Schedule
from cext.core.conn.session cimport Session, Sessions
from cext.core.context cimport Core
from cext.core.loss.recovery cimport Recovery
from cext.core.loss.sack cimport Sack
from cext.core.message.recv_queue cimport RecvQueue
from cext.core.message.request cimport Requests
from cext.core.message.send_queue cimport SendQueue
from cext.core.path.paths cimport Paths
from cext.core.path.spray cimport Spray
from cext.core.pipe.pipe_pool cimport PipePool
from cext.core.pipe.pipes cimport PeerPipes, Pipes
from cext.core.stats cimport Counters

cdef struct Peer:
    Session session         # first, so that a Session* is also a Peer*
    Due due
    Liveness liveness
    ControlTx control_tx
    ControlRx control_rx
    SendQueue send_queue
    RecvQueue recv_queue
    Delay delay
    Window window
    Grants grants
    Sack sack
    Recovery recovery
    Spray spray
    PipePool pipe_pool
    PeerPipes* pipes        # follows this struct in its record; NULL on a wire without pipes
    uint64_t chunks_received, duplicates, control_sent
    Paths paths

cdef struct State:
    Core core               # first, so that a Core* is also a State*
    Counters counters
    Sessions sessions
    Schedule schedule
    Requests requests
    Budget budget
    Credit credit
    Pacer pacer
    Pipes pipes
    Pool flows, listeners, posted_buffers, unexpected_messages, segments, sents
    Pool former_peers       # PeerStats
    uint32_t former_count
    bint leaving            # it has shut down, and now says goodbye to each peer
    uint32_t leaving_slot   # of the next peer to be told
    TxQueue tx_queue


cdef inline Peer* peer_at(const State* state, uint32_t slot) noexcept nogil:
    # NULL if the slot, which is below state.sessions.records.slots, is empty.
    return <Peer*>pool_at(&state.sessions.records, slot)


cdef inline Peer* peer_of(const Flow* flow) noexcept nogil:
    return <Peer*>flow.session
