# Everything that a core remembers: each mechanism's struct, for the engine, each of its ports,
# each peer, and each route to a peer.
#
# The mechanisms, in the folders below this one, never see these four structs. Each writes only its
# own, and calls only mechanisms beneath it. The modules of this folder join them, and
# import them all through this file. A function's first word names its mechanism.

from libc.stdint cimport *

from cext.base.check cimport *
from cext.base.fault cimport *
from cext.base.list cimport *
from cext.base.pool cimport *
from cext.base.rare cimport *
from cext.core.cc.allowance cimport *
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
from cext.core.conn.route_ends cimport *
from cext.core.conn.schedule cimport *
from cext.core.conn.session cimport *
from cext.core.conn.timers cimport *
from cext.core.context cimport *
from cext.core.local.fifo cimport *
from cext.core.local.mailbox cimport *
from cext.core.loss.recovery cimport *
from cext.core.loss.sack cimport *
from cext.core.message.priority_rr cimport *
from cext.core.message.recv_queue cimport *
from cext.core.message.request cimport *
from cext.core.message.send_queue cimport *
from cext.core.packet cimport *
from cext.core.path.pairs cimport *
from cext.core.path.paths cimport *
from cext.core.path.spray cimport *
from cext.core.path.weights cimport *
from cext.core.pipe.commands cimport *
from cext.core.pipe.pipe_pool cimport *
from cext.core.pipe.pipes cimport *
from cext.core.stats cimport *
from cext.core.tuning cimport *

cdef struct Port:
    uint32_t index
    PortCounters counters
    Schedule schedule
    List greetings          # peers that are due one on a pair that has no route
    RouteEnds greeting_ends  # of the last such greeting
    Resets resets
    Budget budget
    Credit credit
    Pacer pacer
    Pipes pipes
    Port* next
    int64_t next_search_reply_ns    # no peer's search gets a reply on every path before this
    uint32_t leaving_slot   # of the next peer to be told goodbye
    TxQueue tx_queue

cdef struct Route:
    # One pair of ports in use, with a congestion controller of its own in each direction.
    RouteEnds ends          # first, so that a RouteEnds* is also a Route*
    Peer* peer
    Port* port
    Route* next
    Due due
    Liveness liveness
    Allowance allowance
    Delay delay
    Window window
    Grants grants
    NextAck ack
    Recovery recovery
    Spray spray
    PipePool pipe_pool
    RoutePipes* pipes       # follows this struct in its record; NULL on a wire without pipes
    Paths paths

cdef struct Peer:
    Session session         # first, so that a Session* is also a Peer*
    Route* routes           # all that either end has used; they last as long as the session
    Route* lead             # the sending route that carries the segments
    ControlTx control_tx
    ControlRx control_rx
    SendQueue send_queue
    RecvQueue recv_queue
    Sequence sequence
    uint64_t chunks_received, duplicates, control_sent
    uint64_t left           # the pairs that traffic has been reported to have left
    Pairs pairs
    Sack sack
    uint64_t greetings[2]   # pairs without a route that are due a hello, and a welcome
    uint8_t hello_rounds[PORTS_MAX * PORTS_MAX]     # by pair, for its welcome
    ListNode greeting_nodes[PORTS_MAX]
    ListNode newcomer_node
    Mailbox* mailbox        # NULL unless it is on this host
    bint by_mailbox         # its chunks go by that, and not by its routes
    bint tried_mailbox      # they have done so, or must never

cdef struct State:
    Core core               # first, so that a Core* is also a State*
    Counters counters
    Sessions sessions
    Requests requests
    Lateness lateness
    DmaTickets dma
    Port* ports[PORTS_MAX]
    Pool routes, pipes, flows, listeners, posted_buffers, unexpected_messages, segments, sents
    Pool former_peers       # PeerStats
    uint32_t former_count
    List newcomers          # peers that the wire has yet to hear of
    Pool mailbox_records
    Schedule mailbox_schedule
    uint32_t peers_by_mailbox
    uint64_t mail_read      # times that a mailbox had something
    bint leaving            # it has shut down, and now says goodbye to each peer


cdef inline Peer* peer_at(const State* state, uint32_t slot) noexcept nogil:
    # NULL if the slot, which is below state.sessions.records.slots, is empty.
    return <Peer*>pool_at(&state.sessions.records, slot)


cdef inline Peer* peer_of(const Flow* flow) noexcept nogil:
    return <Peer*>flow.session


cdef inline Route* route_of(const Pipe* pipe) noexcept nogil:
    return <Route*>pipe.route.due.ends


cdef inline Route* peer_find_route(const Peer* peer, uint32_t pair) noexcept nogil:
    cdef Route* route = peer.routes
    while route != NULL and route.ends.pair != pair:
        route = route.next
    return route


cdef inline bint peer_has_several_routes(const Peer* peer) noexcept nogil:
    return peer.routes.next != NULL


cdef inline const uint64_t* route_backlog(const Peer* peer) noexcept nogil:
    # What the peer's sending routes may spend their credit on, for allowance_set_backlog.
    return NULL if peer.by_mailbox else &peer.send_queue.backlog
