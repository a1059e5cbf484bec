# Everything that a core remembers: each mechanism's struct, for the engine and for each peer.
#
# The mechanisms, in the folders below this one, never see these two structs. Each writes only its
# own, and calls only mechanisms beneath it. The modules of this folder join them, and
# import them all through this file. A function's first word names its mechanism.

from libc.stdint cimport *

from cext.base.check cimport *
from cext.base.fault cimport *
from cext.base.list cimport *
from cext.base.pool cimport *
from cext.core.cc.budget cimport *
from cext.core.cc.credit cimport *
from cext.core.cc.delay cimport *
from cext.core.cc.lateness cimport *
from cext.core.cc.pacer cimport *
from cext.core.cc.tx_queue cimport *
from cext.core.cc.window cimport *
from cext.core.conn.control_rx cimport *
from cext.core.conn.control_tx cimport *
from cext.core.conn.flow cimport *
from cext.core.conn.liveness cimport *
from cext.core.conn.schedule cimport *
from cext.core.conn.session cimport *
from cext.core.conn.timers cimport *
from cext.core.context cimport *
from cext.core.loss.recovery cimport *
from cext.core.loss.sack cimport *
from cext.core.message.priority_rr cimport *
from cext.core.message.recv_queue cimport *
from cext.core.message.request cimport *
from cext.core.message.send_queue cimport *
from cext.core.packet cimport *
from cext.core.path.paths cimport *
from cext.core.path.spray cimport *
from cext.core.path.weights cimport *
from cext.core.pipe.commands cimport *
from cext.core.pipe.pipe_pool cimport *
from cext.core.pipe.pipes cimport *
from cext.core.stats cimport *
from cext.core.tuning cimport *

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
    Lateness lateness
    Pacer pacer
    Pipes pipes
    Pool flows, listeners, posted_buffers, unexpected_messages, segments, sents
    Pool former_peers       # PeerStats
    uint32_t former_count
    int64_t next_search_reply_ns    # no peer's search gets a reply on every path before this
    bint leaving            # it has shut down, and now says goodbye to each peer
    uint32_t leaving_slot   # of the next peer to be told
    TxQueue tx_queue


cdef inline Peer* peer_at(const State* state, uint32_t slot) noexcept nogil:
    # NULL if the slot, which is below state.sessions.records.slots, is empty.
    return <Peer*>pool_at(&state.sessions.records, slot)


cdef inline Peer* peer_of(const Flow* flow) noexcept nogil:
    return <Peer*>flow.session
