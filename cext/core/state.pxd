# Everything the protocol remembers. One thread at a time may use a Core and what hangs from it.
#
# Code outside core/ may read any field, and writes only those marked "caller's". Credit, windows
# and queues are counted in chunks; a chunk is one data packet.

from libc.stdint cimport int64_t, uint8_t, uint16_t, uint32_t, uint64_t

from cext.base.fault cimport Fault
from cext.base.index cimport Entry, Index
from cext.base.list cimport List, ListNode
from cext.base.pool cimport Pool
from cext.core.packet cimport (
    BLOCK_BYTES, CONTROL_SPAN, ECHOES_MAX, NAME_BYTES, PATHS_MAX, PIPES_MAX, SEQUENCE_SPAN, Address,
    Echo, PipeEnd, Post)
from cext.core.turns cimport PRIORITIES, Turn, Turns

cdef extern from *:
    const int64_t NEVER "INT64_MAX"

cdef enum:
    GROUP_MAX = 8           # buffers in one receive
    ARRIVED_WORDS = SEQUENCE_SPAN >> 5
    TOKENS_MAX = 64
    RESETS_MAX = 8
    PROBES_KEPT = 8
    FORMER_PEERS_MAX = 256
    PIPE_TROUBLE_BYTES = 192
    LANE_MAX = 1024         # chunks that can wait in this host for the link

cdef struct Config:
    int wire
    Address address
    char name[NAME_BYTES]
    uint32_t packet_bytes       # the largest packet the wire carries, without the wire's headers
    uint32_t paths              # 1 to PATHS_MAX
    uint32_t capacity           # packets the wire can hold while nobody receives; at least 4
    uint32_t burst_max          # chunks that the wire sends more cheaply together, on one path
    double link_bits_per_ns     # of real hardware; 0 if unknown, and then everything is measured
    int64_t refill_ns           # how long the wire may take to notice that its queue has drained
    int64_t jitter_ns           # delays below this can be scheduling noise; no timer is shorter
    int64_t noise_ns            # what seems to be queueing, where arrivals are timed late
    int64_t peer_timeout_ns     # 0: never
    int64_t connect_timeout_ns  # 0: never
    uint32_t pipes_per_peer     # up to PIPES_MAX; 0 on a wire without pipes. See piping.pxd
    uint32_t pipes_total        # in each direction
    uint32_t pipe_depth         # chunks that the wire can hold for one pipe
    uint32_t pipe_chunks        # and for all together
    int64_t stall_ns            # well beyond both a PFC pause and the time to rebuild a pipe
    bint use_fence              # off only for tests to show the corruption that follows
    bint use_credit             # off only to measure what the mechanism is worth
    bint use_window
    uint32_t origin             # first value of every wrapping counter; any value works
    uint64_t seed[4]            # all randomness, ids included, comes from this

# Puts `length` bytes of a message, found at `source`, at `offset` in the posted buffer. Called once
# for each byte, in any order. `offset` is a multiple of CHUNK_ALIGN; `source` may be unaligned.
ctypedef void (*Place)(
    const Buffer* buffer, uint64_t offset, const char* source, size_t length) noexcept nogil

cdef struct Buffer:
    char* data              # never used if `length` is 0
    uint64_t length
    uint64_t withheld       # send only: bytes at the end that are not there yet; see core_supply
    uint64_t tag
    int priority            # 0 to PRIORITIES - 1; a message takes the more urgent of its two ends
    uint8_t memory          # MEMORY_PLAIN on a wire without pipes
    uint32_t key            # the wire's registration, unless the memory is plain
    uint32_t remote_key     # receive only
    void* region            # caller's name for the memory, for core_deregister
    Place place             # receive only; NULL copies. A pipe's writes go round it
    void* context           # caller's, for `place`

# Runs after the request is done, from core_dispatch. It may call anything in the core.
ctypedef void (*Notify)(Core* core, Request* request) noexcept nogil

cdef enum Stage:
    STAGE_UNMATCHED         # a send that waits for a buffer, or a posted buffer
    STAGE_MATCHED           # a send that has a buffer, or a buffer that a message has claimed
    STAGE_SETTLING          # a send that waits only for the peer's frames to catch up
    STAGE_FINISHED

cdef struct Request:
    # A send, or one buffer of a receive. The first buffer stands for its whole group.
    uint64_t id
    bint done               # nothing will touch the memory again; set on the first buffer only
    int status              # once done: OK, or the group's first fault code
    uint64_t size           # once done: the length of this buffer's message
    Request* next_in_group
    Notify notify           # caller's; set it before the next call to the core
    void* context           # caller's
    Buffer buffer
    Flow* flow

    Request* leader
    int unfinished          # buffers of the group
    Stage stage
    ListNode link           # in the list for `stage`; once finished, in core.exposed or core.done
    Entry entry             # in flow.by_tag while unmatched, or else perhaps flow.by_buffer
    ListNode owned              # in flow.requests
    int outcome             # of this buffer alone
    uint64_t progress       # bytes cut into chunks, or bytes placed
    bint has_end            # the last chunk has been cut, or has arrived
    bint starving           # a matched send with no chunk to cut, for now or for good
    bint eager              # sent in a frame, ahead of any match
    bint withdrawing        # a receive that the sender was asked to forget, unless its flow ended
    uint32_t unacknowledged  # chunks
    uint64_t index          # receive: its place among the flow's posts; eager send: its block
    uint64_t remote_buffer
    uint64_t remote_address
    uint64_t remote_capacity
    uint32_t remote_key
    uint8_t remote_memory

cdef enum FlowState:
    FLOW_CONNECTING         # sends may be queued already
    FLOW_OPEN
    FLOW_ENDED              # `fault` says why; every request is done once `exposure` is over

cdef struct Flow:
    uint64_t id
    FlowState state
    bint sending
    uint64_t label          # the connector's, such as its rank
    void* context           # caller's
    Request* bell           # caller's; its `notify` runs when the other end has ended the flow
    Request* opening_bell   # caller's; its `notify` runs when the flow stops connecting
    Fault fault
    Peer* peer              # NULL once ended
    char peer_name[NAME_BYTES]

    uint64_t remote_id      # 0 until accepted
    uint64_t token          # of the listener
    bint closed             # the caller has let go; freed with its last request
    ListNode link               # in peer.flows
    ListNode queued             # in listener.flows, until accepted
    Turn turn               # in peer.ready, while `matched` has chunks to cut
    List requests           # every request not yet released
    List unmatched          # in posting order
    Index by_tag            # the same, less buffers that no eager message can be for
    List matched            # sends with chunks still to cut, by priority and matching order
    ListNode* last_matched[PRIORITIES]  # of each priority, or NULL
    List flying             # starving sends, and claimed buffers
    Index notes             # by tag. Sender: unmatched posts; receiver: unmatched eager messages
    Index by_buffer         # sender: those posts by id, or once `dropping` the matched sends
    bint dropping           # the receiver has begun to list the buffers that it will not fill
    uint64_t posts          # made, or seen
    uint64_t exposure       # the latest of the pipes that were closed on its account, or 0

cdef struct Listener:
    uint64_t id             # the token in its handle
    List flows
    Request* bell           # caller's; its `notify` runs when there are flows to accept

cdef struct PostNote:
    uint64_t id
    Entry by_tag            # in flow.notes
    Entry by_buffer
    Post post
    uint64_t index          # its place among the flow's posts
    int priority

cdef struct Block:
    # Frames on their way out, frames that came early, or an eager message without a buffer.
    uint64_t id
    ListNode link
    Entry by_tag            # in flow.notes
    uint64_t index
    uint32_t length
    char bytes[BLOCK_BYTES]

cdef struct Sent:
    # An unacknowledged chunk or block.
    uint64_t id
    ListNode link               # in peer.sent or peer.sent_blocks, by sequence number
    Request* request        # NULL for a block or a cancelled chunk
    Block* block
    uint64_t offset
    uint32_t length
    uint32_t sequence       # or a block's index
    uint64_t number         # of the packet that last carried it
    int64_t sent_ns         # when that left the host, or joined the host's queue
    int64_t first_sent_ns   # the same, for the copy before a resend
    uint32_t ticket         # in the lane, while in_host
    uint32_t booked_ns      # how much of sent_ns is a wait in this host that was only predicted
    uint64_t pipe           # id of the one that it last went by, or 0
    uint64_t ordinal        # chunks that went by that pipe before it
    uint8_t path
    uint8_t refusals        # times that a NIC has refused it
    bint in_host
    bint lost               # and waiting to go again
    bint resent
    bint lagging            # counted in peer.lagging

cdef struct Path:
    uint64_t chunks         # sent, resends included
    uint64_t losses
    int64_t delay_ns        # latest queueing delay
    int64_t retry_ns        # when a quarantined path is next probed; 0 if it is healthy
    uint64_t newest         # number of the latest chunk known to have arrived by it
    float lean              # how late it has been over many chunks; see shares.pyx
    uint8_t owed            # shares that have not yet added up to a turn
    uint8_t strikes         # losses and unanswered probes since it last delivered

cdef enum PipeState:
    PIPE_OPENING            # the wire is making this end
    PIPE_OFFERED            # outgoing: waits for the peer to make the other
    PIPE_CONNECTING         # outgoing: the wire is joining them
    PIPE_READY
    PIPE_ENDING             # until the wire has closed it and, if outgoing, the peer has fenced it

cdef struct Pipe:
    uint64_t id
    Peer* peer              # NULL once the session is over
    PipeState state
    bint outgoing
    uint8_t index           # in its peer's `outgoing` or `incoming`
    uint32_t label
    uint64_t remote_id      # incoming: the sender's id for it
    Address address
    PipeEnd remote
    void* held              # the wire's state for it; NULL before it is made, and once it is closed
    int order               # the one that the wire has, or is about to get; or 0
    ListNode ordering           # in core.pipes.orders
    uint64_t exposure       # not 0 if, until closed, it can touch memory that is being given back
    ListNode exposing           # in core.pipes.exposing
    bint fenced             # outgoing: the peer's end is gone, or was never made
    uint64_t chunks         # that went, or came, by it
    uint32_t queued         # of those, with the wire
    uint64_t landed         # once fenced: of those, how many the peer got
    int64_t used_ns

cdef struct Pipes:
    Pool records
    List orders
    uint32_t count[2]       # incoming and outgoing ends, until their closing is ordered
    uint32_t queued         # chunks with the wire
    List exposing           # pipes that have an exposure, in its order
    uint64_t exposures      # ever
    List blocked            # peers that wait for the wire to finish with a chunk
    char trouble[PIPE_TROUBLE_BYTES]    # why the wire last failed to make one

cdef struct PeerPipes:
    Pipe* outgoing[PIPES_MAX]
    Pipe* incoming[PIPES_MAX]
    uint32_t count[2]       # incoming and outgoing ones that are not ending
    uint32_t taken          # places in `outgoing`
    uint32_t ready          # bit i: outgoing[i] is ready
    uint32_t usable         # and has room
    uint32_t queued
    uint32_t measured       # bit i: the delay of outgoing[i] is from after the last long pause
    uint32_t samples        # behind mean_delay_ns, up to a few
    int64_t mean_delay_ns   # a double would decay into denormals, which are slow
    double lateness_per_ns
    ListNode blocked            # in core.pipes.blocked
    int setbacks            # pipes in a row that were refused, or could not be made
    int64_t retry_ns        # no pipe is opened before this; 0 if any time will do
    int64_t lacking_ns      # time spent so, with no pipe ready

cdef struct Probe:
    uint64_t number
    int64_t sent_ns

cdef struct PeerCounters:
    uint64_t bytes_sent     # payload, first transmissions
    uint64_t bytes_received
    uint64_t chunks_sent
    uint64_t chunks_received
    uint64_t chunks_resent
    uint64_t duplicates
    uint64_t eager_sent
    uint64_t control_sent
    uint64_t control_resent
    uint64_t probes_sent
    uint64_t credit_waits   # times the backlog ran out of credit
    uint64_t credit_reclaims
    uint64_t pipes_opened
    uint64_t pipes_fenced   # because they stalled or broke
    uint64_t pipes_evicted

cdef struct Peer:
    uint64_t id             # our session id, which the peer puts in its packets
    uint64_t engine
    Address address
    char name[NAME_BYTES]
    void* route             # the wire's, for whatever it keeps about this address; starts as NULL
    PeerCounters counters
    bint established
    uint32_t chunk_bytes    # from the smaller packet size of the two ends
    double link_gap_ns      # a chunk's time on this engine's link, or 0 if its rate is not known

    # Session
    uint64_t incarnation
    uint64_t remote_session
    uint64_t remote_incarnation
    Peer* same_bucket
    List flows
    uint32_t pending        # unfinished requests
    int failure             # set where failing at once is unsafe; acted on by the next timer
    uint64_t number         # of the next packet
    uint32_t newest_state   # numbers of the latest packets whose demand and grant were taken
    uint32_t newest_grant

    # Timers
    int64_t timer_ns
    uint32_t heap_index     # plus one; 0 when no timer is set
    int64_t heard_ns
    int64_t probed_ns       # the later of the last probe and the start of the wait
    int64_t silence_ns      # probed time without a packet
    int64_t stuck_ns        # time in which it spoke, but did not acknowledge stuck_sequence
    int64_t stuck_checked_ns
    uint32_t stuck_sequence
    int backoff
    bint waiting            # for an acknowledgement or a grant

    # What to transmit
    ListNode control_due        # in core.control_due
    ListNode data_due           # in core.data_due
    bint hello_due
    bint welcome_due
    bint ack_due
    bint answer_awaited     # an unacknowledged frame was more than a post
    uint32_t unanswered     # chunks since the last acknowledgement
    int probes_due
    uint64_t path_probes    # bit i: path i is to be probed
    int baseline_probes     # still to be answered before the idle round trip is known

    # Frames
    List blocks             # not yet sent; the last may have room
    List sent_blocks
    uint64_t blocks_made
    uint64_t blocks_confirmed
    uint32_t blocks_applied
    uint32_t close_barrier
    uint32_t remote_close_barrier
    Block* early[CONTROL_SPAN]
    uint32_t blocks_early   # as in a control packet

    # Sending
    Turns ready             # flows
    List settling           # sends
    uint64_t backlog        # chunks matched and not yet cut
    uint32_t spent          # chunks cut
    uint32_t credit         # the peer's latest grant
    bint starved
    bint in_line            # the peer knows that we want more credit
    uint32_t eager_allowance
    uint32_t eager_bytes    # of eager sends not yet complete
    List sent               # chunks
    uint32_t sequence       # next
    uint32_t flying         # chunks sent, neither acknowledged nor lost
    uint32_t lost_chunks
    uint32_t lost_blocks
    uint64_t newest_arrived  # number of the latest packet known to have arrived
    int64_t arrived_sent_ns  # the latest time at which one of those was sent
    int64_t last_chunk_ns   # when one was last sent, or a probe in its place
    int64_t loss_ns         # when a probe could prove an overtaken packet lost; 0 if there is none
    Probe probes[PROBES_KEPT]

    # Delay and window
    int64_t response_ns     # smoothed time from sending to the answer, all waits included
    int64_t response_spread_ns
    int64_t timeout_ns      # how long an answer may reasonably take
    int64_t base_rtt_ns
    int64_t next_base_rtt_ns
    int64_t least_rtt_ns    # ever
    int64_t base_rtt_expiry_ns
    uint32_t base_transit   # least one-way time, offset by the difference between the clocks
    int64_t base_transit_ns  # when that was last adjusted; 0 before the first sample
    int64_t delay_ns        # smoothed one-way queueing delay
    int64_t last_delay_ns
    int64_t peak_delay_ns   # of recent chunks
    int64_t reorder_ns      # recent worst lateness of a packet that did arrive
    int64_t gap_ns          # the peer's
    double window
    bint window_limited
    int64_t window_cut_ns
    int64_t window_target_ns  # the queueing delay to aim for

    # Paths
    Path paths[PATHS_MAX]
    uint8_t tokens[TOKENS_MAX]  # ring of paths that lately delivered promptly
    uint32_t token_first
    uint32_t token_count
    uint32_t lagging        # chunks on very late paths, and tokens kept for more of them
    uint32_t quarantined
    int64_t path_retry_ns   # the earliest retry_ns
    uint8_t early_path      # one more than a path that was lately ahead of the average; or 0
    uint8_t turn_path       # the last to have its turn
    uint8_t burst_path
    uint32_t burst_left
    uint8_t heard_path      # to report, as in the header
    uint8_t proven_path     # the peer's latest such report
    bint proof_fresh        # no control packet has been sent on the strength of it
    uint8_t control_path
    int64_t control_path_ns  # when it was chosen

    PeerPipes* pipes        # NULL on a wire without pipes

    # Receiving
    uint32_t expected       # lowest missing sequence number
    uint32_t horizon        # one past the highest that arrived
    uint64_t arrived[ARRIVED_WORDS]  # bitmap of twice the span, indexed by sequence number
    Echo echoes[ECHOES_MAX]
    uint32_t echo_count
    bint more_expected      # the chunk before the horizon promised another
    uint32_t eager_held     # bytes of its eager messages that wait for buffers

    # Granting
    Turn turn               # in core.hungry
    ListNode speculating        # in core.speculating
    uint32_t demand
    uint32_t granted
    uint32_t received
    uint32_t outstanding    # granted for declared demand, and not yet arrived
    uint32_t speculative    # granted beyond demand
    uint64_t posted         # chunks that its posted buffers could take
    uint16_t remote_window
    uint8_t remote_priority
    int active_level        # priority under which core.active counts it, plus one
    bint parked             # credit was reclaimed; it gets no more until it speaks
    int64_t granted_ns      # last sign that its credit is in use

cdef struct Round:
    # Measurements over a budget's worth of arrivals.
    uint32_t arrivals
    uint32_t timed_arrivals  # those that did not follow an idle time
    int64_t busy_ns         # the time that those took
    int64_t delay_sum_ns
    uint32_t least_delay_ns
    int64_t base_rtt_ns     # of the farthest sender
    uint64_t sender         # of the first chunk
    bint shared             # there were other senders
    bint resent             # some chunk had been lost
    bint exhausted          # demand went unmet because the budget was spent
    bint starved            # some sender's link went idle for want of credit

cdef struct Budget:
    double chunks           # how much credit may be outstanding
    double rest             # what it starts at, and returns to while nobody needs more
    double tolerance        # the share of the usual queue that the network has room for
    int64_t gap_ns          # smoothed time between chunks
    int64_t last_arrival_ns  # 0 while nothing is expected
    uint32_t peak_delay_ns  # of recent chunks
    bint draining           # the last round ended with a cut, so this one's delays are stale
    Round round

cdef struct Queued:
    uint64_t sent           # id of the Sent
    uint64_t number
    bint departed
    int64_t queued_ns

cdef struct Lane:
    # Chunks handed to the wire that have not left this host.
    Queued ring[LANE_MAX]
    uint32_t first          # tickets
    uint32_t next
    uint32_t waiting
    double limit
    bint limited
    # Where the link's rate is known, instead:
    int64_t epoch_ns        # kept recent, since a double cannot hold months of nanoseconds
    double free_ns          # after that, when the link will have carried them all
    int64_t lead_ns         # how long before that the next may join them
    int64_t least_lead_ns

cdef struct Reset:
    Address address
    uint64_t session
    uint8_t flags

cdef struct Counters:
    uint64_t packets_sent
    uint64_t packets_received
    uint64_t packets_malformed
    uint64_t packets_unknown    # without a live peer's id
    uint64_t resets_sent
    uint64_t peers_failed

cdef struct Core:
    Config config
    Counters counters
    char outage[128]        # the wire's: why its own port cannot send now, or empty
    int64_t now_ns
    uint64_t events         # grows whenever a request is done, or a flow opens or ends
    uint64_t engine
    uint64_t random[4]
    uint64_t secrets[4]     # a second generator, whose output never shows in path choices
    uint64_t incarnations
    Fault closing           # why no flow can be opened any more; its code is OK until then
    bint leaving            # closing, and lingering is over
    uint32_t leaving_slot   # of the next peer to be told

    Pool peers
    Pool former_peers       # copies of the latest to go, for their counters; no pointer is valid
    uint32_t former_count   # ever
    Pool flows
    Pool listeners
    Pool requests
    Pool post_notes
    Pool blocks
    Pool sents
    Peer** buckets          # peers by engine id
    Peer** heap             # peers by timer_ns
    uint32_t heap_count
    uint32_t table_size     # of both; a power of two, at least the number of peers

    List exposed            # finished requests whose memory a pipe can still touch
    List done               # requests to notify
    List deferred           # caller's; requests of which the driver notifies one in each pass
    List control_due        # peers
    List data_due
    Reset resets[RESETS_MAX]
    uint32_t reset_count
    Lane lane
    Pipes pipes

    Budget budget
    Turns hungry            # peers that want credit and may have more
    List speculating        # peers, by age of their speculative grant
    uint32_t outstanding
    uint32_t speculative
    uint32_t active[PRIORITIES]     # peers with unmet demand
    uint8_t active_levels   # bit i: active[i] is not 0
