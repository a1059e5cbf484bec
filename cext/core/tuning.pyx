# The default of each tuning constant, and why it is what it is. They were chosen in the simulator
# and the lab. None has met a real NIC.

cdef enum:
    US = 1000
    MS = 1000000
    SECOND = 1000000000


cdef void delay_defaults(DelayTuning* t) noexcept nogil:
    t.first_timeout_ns = 10 * MS        # until an ACK is timed; far beyond a cluster's round trip
    t.response_max_ns = SECOND          # an ACK later than this came from a stopped process
    t.response_max_timeouts = 2         # so that one late backlog cannot inflate the timeout
    t.response_gain = 1 / 8.0           # as for TCP's smoothed round trip (RFC 6298)
    t.spread_gain = 1 / 4.0             # as for TCP's round-trip variation
    t.timeout_spreads = 4               # as in TCP's retransmission timeout
    t.drift_period_ns = 10 * US         # two clocks drift by under 1 ns in this time: 100 ppm
    t.base_rtt_lifetime_ns = 30LL * SECOND  # a longer route is believed after one or two
    t.base_rtt_growth_factor = 3        # or the base would creep up under unbroken load
    t.baseline_probes = 4               # the first often finds the peer asleep, or its caches cold
    t.peak_decay = 1 / 512.0            # for each chunk, so a peak fades over some 500 chunks
    t.lateness_shift = 5                # a mean over 32 arrivals, since each one's is a lottery
    t.lateness_max_ns = 4 * MS          # no buffer could cover a host that is later than this
    t.timeout_targets = 1               # a queue of the target's length can form at any moment
    t.timeout_latenesses = 2            # a host can be twice as late as it is on average


cdef void window_defaults(WindowTuning* t) noexcept nogil:
    t.start_chunks = 8                  # few enough for a slow link's buffer
    t.start_bdps = 1.75                 # a short message is over before a window could grow
    t.start_latenesses = 2              # a host can be twice as late as it is on average
    t.max_chunks = 1024                 # half of SEQUENCE_SPAN, which leaves room for reordering
    t.idle_rtts = 8                     # after such a pause the window says nothing of the fabric
    t.target_chunks = 8                 # on a slow link a few chunks take longer than a round trip
    t.small_chunk_bytes = 4096          # these get longer queues, so that each ACK can serve more
    t.idle_gaps = 8                     # each switch on an empty path stores a packet whole
    t.idle_chunks = 2                   # chunks that meet by chance on a link with room
    t.target_max_ns = SECOND            # timeouts follow the target, and an outage inflates the gap
    t.target_bursts = 4                 # the wire's own bursts queue, and that is not congestion
    t.target_rtts = 2.5                 # spraying at full load queues for about one by itself
    t.delay_gain = 1 / 8.0              # averages several paths, yet reacts within a window
    t.delay_max_gain = 0.75             # for one ACK, however many chunks it serves
    t.cut_gain = 0.5                    # of the excess delay's share, since other senders cut too
    t.cut_min_factor = 0.7              # as in CUBIC: the deepest cut, and that for an ECN mark
    t.slow_start_targets = 1 / 8.0      # below this much delay the path is all but empty
    t.slow_start_gain = 0.5             # of the window each round trip; doubling would overshoot
    t.increase_gain = 0.2               # of the unused target each round trip, for large windows
    t.least_chunks = 1.5                # so small a window cannot be the cause of a long queue
    t.vain_cut_factor = 0.75            # a queue that is ours would have shrunk by then
    t.foreign_factor = 2                # TCP's queue swings between half of a buffer and all of it
    t.foreign_decay = 1 / 256.0         # each round trip; a collapse to find out again is costly
    t.foreign_step_chunks = 2           # each round trip; with less, CUBIC regrows far sooner
    t.overflow_targets = 7 / 8.0        # loss at this much delay is a full buffer
    t.overflow_peaks = 0.75             # a shallow buffer is full near the peak, below the target
    t.overflow_min_rtts = 0.5           # loss with less delay than this is a lossy link
    t.overflow_cut_factor = 0.8         # gentle, because it repeats each round trip


cdef void standing_defaults(StandingTuning* t) noexcept nogil:
    t.greedy_share = 0.5                # a sender with less of the link is not the one in the way
    t.idle_factor = 2                   # a full pace queues a little more than that in our own NIC
    t.alike_share = 0.6                 # of the most delay; in spraying's queues some path has less
    t.first_share = 0.01                # so that a queue that soon passes costs little
    t.growth_factor = 2                 # room is made within the 300 us that DCQCN waits to rise
    t.most_share = 0.4                  # beyond this it is for the window to share the link
    t.vain_rtts = 8                     # a queue of the target's length would have drained by then
    t.return_share = 0.002              # each round trip; about DCQCN's fastest increase


cdef void budget_defaults(BudgetTuning* t) noexcept nogil:
    t.start_chunks = 8                  # one sender's first window
    t.start_bdps = 3                    # credit is held through the queues in both directions
    t.start_latenesses = 2              # a host can be twice as late as it is on average
    t.rival_chunks = 4                  # each rival's turn is a chunk, but they come unevenly
    t.idle_rtts = 2                     # by then the queues have drained
    t.min_chunks = 2                    # one chunk on the link while the next is being granted
    t.capacity_share = 0.4              # speculation takes as much, and control packets the rest
    t.round_min_chunks = 8              # fewer samples are too noisy to act on
    t.gap_gain = 1 / 4.0                # follows a change of rate within a few rounds
    t.slower_gap_gain = 1 / 128.0       # a slow round is usually the fabric's doing, and passes
    t.busy_gap_factor = 1.1             # arrivals within this of the best rate fill the link
    t.wrong_gap_factor = 8              # no oversubscription explains this, so the rate was wrong
    t.peer_gain = 1 / 8.0               # so that one late or distant peer does not size the budget
    t.first_gap_max_ns = 10 * MS        # a packet's time on a link of about 1 Mbit/s
    t.pause_gaps = 8                    # a longer silence is a descheduled process, not the link
    t.pause_rtts = 2                    # though waiting for credit can explain this much silence
    t.target_chunks = 5                 # the least queue that keeps a slow link busy
    t.target_bdps = 1                   # below the window's target, so that credit acts first
    t.cut_gain = 0.5                    # of the excess queue, since the samples are a round old
    t.floor_bdps = 1.25                 # many senders' stale samples would cut below a BDP
    t.idle_decay = 1 / 32.0             # a budget that nobody needs slowly returns to its start
    t.growth_gain = 0.5                 # of the unused target, since the samples are a round old
    t.growth_max_share = 0.25           # bounds the overshoot of one round
    t.excess_factor = 2                 # a budget so far above its start, and not needed, is halved
    t.overflow_peaks = 0.5              # loss while every chunk waits this long is a full buffer
    t.overflow_cut_factor = 0.75        # harder than the window's cut, since all senders lose
    t.rival_cut_factor = 0.4            # harder still, as the rivals may be what shares the buffer
    t.tolerance_gain = 1 / 128.0        # tries the buffer again slowly, so overflows stay rare


cdef void credit_defaults(CreditTuning* t) noexcept nogil:
    t.share_spare_chunks = 1            # rounds a sender's share up, so that no credit lies idle
    t.window_spare_chunks = 2           # lets a sender's window grow before we hear of it
    t.reclaim_rounds = 2                # a sender may have to wait a round for the others' chunks
    t.turns_per_shared = 8              # a turn in 8 ignores priority, so no peer or flow starves
    t.less_urgent_share = 0.75          # the rest would queue ahead of a lone urgent sender
    t.speculative_share = 1             # of the budget, which so fills the link from the start
    t.one_packet_factor = 2             # on average such messages fill half of their credits
    t.eager_share = 0.25                # of the budget; bounds an incast of small messages
    t.segments_share = 0.25             # of the wire's room, which a full budget seldom shares
    t.span_min_segments = 2             # so that one segment can go while another is acknowledged


cdef void pacer_defaults(PacerTuning* t) noexcept nogil:
    t.lead_min_ns = 700                 # about one pass of the engine
    t.lead_max_ns = 200 * US            # ACKs and urgent chunks wait behind the lead
    t.lead_decay = 1 / 64.0             # slow, because a host that woke late will do so again
    t.packet_overhead_bytes = 60        # the Ethernet, IP, UDP and transport headers
    t.chunk_overhead_bytes = 64         # our own header, and its share of a packet's
    t.slowdown_max_share = 0.18         # at the target delay; more is for the window to correct
    t.low_chunks = 2                    # with fewer booked, the link idles before credit is used
    t.quicken_gain = 1 / 16.0           # doubles the pace within a window or two
    t.refuted_factor = 1.5              # a chunk also waits at each hop, which hides the last of it
    t.relax_gain = 1 / 128.0            # slower, so that a quickened pace keeps the link busy
    t.quickest_share = 1 / 1024.0       # of the first estimate's time; no port is more wrong


cdef void tx_queue_defaults(TxQueueTuning* t) noexcept nogil:
    t.min_chunks = 2                    # one on the link and one behind it; ACKs wait for them all
    t.max_chunks = 512                  # half the ring of tickets, since reports come out of order
    t.step_chunks = 0.5                 # for each departure, so the limit follows within a queue
    t.latenesses = 1                    # more would only delay ACKs, since the pacer has a lead too
    t.write_off_ns = 100 * MS           # a report that is this late was lost
    t.low_chunks = 2                    # with fewer queued, the link idles before credit is used


cdef void spray_defaults(SprayTuning* t) noexcept nogil:
    t.explore_one_in = 32               # finds paths that have recovered, at little cost
    t.explore_windows = 4               # and more rarely where a round trip holds dozens of chunks
    t.ack_explore_one_in = 8            # a stream has few ACKs, so more of them must explore
    t.stale_explore_one_in = 2          # a path that the peer no longer names may well be dead
    t.explore_draws = 3                 # enough to pass over late paths, or dead ones on resend
    t.healthy_draws = 4                 # if all these are quarantined, a scan is quicker
    t.delay_decay = 1 / 16.0            # each time a late path is passed over, so it is retried
    t.late_gaps = 9                     # a path this far behind the average is clearly worse
    t.late_rtts = 0.5                   # or this far, where round trips are long
    t.late_delay_share = 0.25           # paths differ more by chance when all queues are long
    t.early_lateness = 0.125            # a path this far ahead can take another's chunk
    t.move_share = 0.28                 # all senders see a queue at once, so only some may move
    t.rivals_move_share = 0.1           # with several peers, more of their chunks see that queue
    t.very_late_lateness = 1.5          # such a path crosses a slow link, not a passing queue
    t.lagging_window_share = 1 / 16.0   # stays on such paths, or the slow link would stand idle
    t.least_paths = 12                  # so that a small window still sprays
    t.recycled_min_paths = 16           # room for the chunks that one ACK serves
    t.recycled_window_share = 0.25      # paths that wait longer are stale when they are used
    t.burst_share = 0.25                # of the window or TX queue, so that four paths share it
    t.search_stride = 4                 # new paths for each retry of the last one that worked
    t.chunks_per_load = 8               # a short transfer over fewer paths suffers from collisions
    t.chunk_min_credits = 2             # the headers of a smaller chunk would cost over 3%
    t.chunk_min_ns = 400                # about what a chunk takes the CPU at either end
    t.chunk_min_latenesses = 0.05       # spreading so short a chunk would not be noticed
    t.quarantine_max_ns = SECOND        # the longest that a healed path stays unused
    t.quarantine_max_doublings = 16     # keeps the shift in range


cdef void weights_defaults(WeightsTuning* t) noexcept nogil:
    t.usual_share = 0.5                 # leaves room for a pipe to carry twice the average
    t.least_share = 0.005               # so that every pipe is tried now and then
    t.step_gain = 0.25                  # all senders see a queue at once, so more would overshoot
    t.step_max_share = 0.125            # so that one held chunk does not take all of a weight
    t.weight_decay = 1 / 128.0          # for each delivery, or noise would drive the weights apart
    t.late_factor = 2                   # with more, traffic swings from link to link
    t.delay_decay = 1 / 16.0            # at each turn of a pipe so late that it has no share
    t.boost_turns = 128                 # sooner, and a pipe that DCQCN has stopped would get chunks
    t.boost_factor = 1.25               # for each further turn, so that a choice takes under 200
    t.busy_share = 0.3                  # a pipe that DCQCN has slowed stays busy, and must rest


cdef void recovery_defaults(RecoveryTuning* t) noexcept nogil:
    t.first_reorder_rtts = 4            # generous, until the receiver has timed some arrivals
    t.reorder_rtts = 2                  # how far paths differ under an even load
    t.reorder_delays = 1.5              # they differ more as the queues grow
    t.reorder_factor = 1.25             # a margin over the usual delay or worst reordering
    t.reorder_decay = 1 / 256.0         # for each sample, so that rare reordering is remembered
    t.reorder_max_timeouts = 4          # one packet held for seconds must not slow recovery
    t.stall_reorder_windows = 2         # a needless fence costs far more than a needless resend
    t.probe_wait_gaps = 2               # a chunk serves as well as a probe, so let one leave


cdef void ack_defaults(AckTuning* t) noexcept nogil:
    t.every_bytes = 32768               # keeps ACKs near one percent of a stream of small chunks
    t.every_max_bursts = 6              # with fewer ACKs, the sender learns too late of each path
    t.every_min_chunks = 2              # as with TCP's delayed ACK
    t.per_window = 3                    # with fewer, the sender would stop and wait for each
    t.per_refill = 2                    # more often than the wire can react only costs CPU
    t.fast_responses_per_jitter = 8     # holding an ACK for so short a round trip fires no timer
    t.fast_gaps_per_jitter = 32         # chunks this close show that the CPU is the limit
    t.holds_per_span = 4                # so that the peer never waits to send a segment
    t.hold_max_jitters = 0.5            # well within the peer's shortest timeout


cdef void liveness_defaults(LivenessTuning* t) noexcept nogil:
    t.keepalive_ns = SECOND             # costs nothing, and is short beside any peer timeout
    t.probe_interval_max_ns = 100 * MS  # the longest that a healed link stays unused
    t.probes_per_doubling = 2           # it can take many tries to find a path that works
    t.backoff_max_probes = 40           # keeps the shift in range
    t.probe_copies = 2                  # on different paths, since one may be dead
    t.distrust_path_probes = 2          # after more have failed, the last good path is suspect
    t.search_silence_ns = 20 * MS       # beyond a busy host's usual delay, so searches are rare
    t.check_timeout_share = 1 / 8.0     # so that a few lost probes never fail a peer
    t.counted_max_intervals = 2         # a longer wait means that this process was stopped
    t.black_hole_ns = 30LL * SECOND     # about as long as NCCL's own transport retries
    t.silent_peer_stalls = 8            # after such silence, a peer's busy pipes are fenced
    t.idle_peer_ns = 10LL * SECOND      # a peer without flows may have been killed by then
    t.idle_peers_kept = 16              # so few cost no memory worth reclaiming
    t.dead_peer_ns = 250 * MS           # lets a dead peer's last packets come, and checks the news
    t.revived_peer_ns = 2 * SECOND      # an exiting engine answers for one; later, news was wrong


cdef void failover_defaults(FailoverTuning* t) noexcept nogil:
    t.suspect_probes = 2                # rounds of them; one can be lost by chance
    t.suspect_ns = 20 * MS              # beyond a busy host's usual delay, as for a search
    t.first_suspect_ns = 100 * MS       # a new route may be waiting for its next hop's address
    t.grace_ns = 20 * MS                # a peer that has just woken answers on every route by then
    t.last_probes = 8                   # so that a few dead paths do not pass for a dead port
    t.round_max_ns = 100 * MS           # the longest that a healed port goes unnoticed
    t.trial_ns = 100 * MS               # between its three answers, so a flapping one stays out
    t.stranger_round_max_ns = SECOND    # a pair that never answered is probably on two rails
    t.stranded_rounds = 7               # over a second, after which an unused port is worth a word
    t.vain_ns = 250 * MS                # a route that we only answer on has been suspect by then


cdef void mailbox_defaults(MailboxTuning* t) noexcept nogil:
    t.chunk_bytes = 512 << 10           # tens of microseconds of copying; flows take turns by it
    t.part_bytes = 32 << 10             # the reader starts on one while the next is written
    t.pull_min_bytes = 32 << 10         # below this, a system call costs more than a second copy
    t.unacked_bytes = 2 << 20           # an urgent message waits behind no more than this
    t.pass_bytes = 512 << 10            # so that one mailbox does not hold up other work


cdef void pipes_defaults(PipesTuning* t) noexcept nogil:
    t.shared_max = 1024                 # each way, which bounds the QP state that a NIC must cache
    t.usage_shift = 22                  # 16 GiB, which is more than a training step sends
    t.evict_factor = 4                  # so that peers with like traffic never swap pipes
    t.growth_factor = 2                 # every peer's first pipes come before one peer's last
    t.peer_room_share = 0.75            # of the wire's room, so a stalled peer blocks no other
    t.turn_stalls = 8                   # time for a new pipe to be used before it is evicted
    t.refusals_max = 3                  # by then the chunk is at fault, and not the pipes
    t.backoff_first_stalls = 1 / 16.0   # short beside a stall, since each failure doubles it
    t.backoff_max_ns = SECOND           # the longest that a freed place stays unused
    t.crowded_max_doublings = 8         # under a minute, so that shares follow a change of traffic
    t.backoff_max_doublings = 16        # keeps the shift in range


cdef public void tuning_defaults(Tuning* tuning) noexcept nogil:
    delay_defaults(&tuning.delay)
    window_defaults(&tuning.window)
    standing_defaults(&tuning.standing)
    budget_defaults(&tuning.budget)
    credit_defaults(&tuning.credit)
    pacer_defaults(&tuning.pacer)
    tx_queue_defaults(&tuning.tx_queue)
    spray_defaults(&tuning.spray)
    weights_defaults(&tuning.weights)
    recovery_defaults(&tuning.recovery)
    ack_defaults(&tuning.ack)
    liveness_defaults(&tuning.liveness)
    failover_defaults(&tuning.failover)
    mailbox_defaults(&tuning.mailbox)
    pipes_defaults(&tuning.pipes)
