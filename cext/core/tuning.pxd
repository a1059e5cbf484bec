# Every tuning constant of the protocol. tuning.pyx gives each one's default and the reason for it.
#
# A name ends in its unit: _ns, _bytes, _chunks, _rtts (base round trips), _bdps (bandwidth-delay
# products), _gaps (times between two chunks) and so on. A _share, _gain, _decay or _factor is a
# plain ratio.

from libc.stdint cimport int64_t, uint32_t

cdef struct DelayTuning:
    int64_t first_timeout_ns, response_max_ns, drift_period_ns, base_rtt_lifetime_ns
    int64_t base_rtt_growth_factor, response_max_timeouts, timeout_spreads, baseline_probes
    int64_t lateness_shift, lateness_max_ns
    double response_gain, spread_gain, peak_decay, timeout_targets, timeout_latenesses

cdef struct WindowTuning:
    uint32_t start_chunks, max_chunks, small_chunk_bytes
    int64_t target_max_ns, target_bursts, idle_gaps, idle_rtts
    double start_bdps, start_latenesses, target_rtts, target_chunks
    double delay_gain, delay_max_gain, cut_gain, cut_min_factor
    double slow_start_targets, slow_start_gain, increase_gain
    double least_chunks, vain_cut_factor, foreign_factor, foreign_decay, foreign_step_chunks
    double overflow_targets, overflow_peaks, overflow_min_rtts, overflow_cut_factor
    double idle_chunks

cdef struct StandingTuning:
    double greedy_share, alike_share, first_share, growth_factor, most_share, return_share
    double idle_factor
    uint32_t vain_rtts

cdef struct BudgetTuning:
    uint32_t round_min_chunks
    int64_t first_gap_max_ns, pause_gaps, pause_rtts, idle_rtts
    double start_chunks, start_bdps, start_latenesses, min_chunks, capacity_share
    double gap_gain, wrong_gap_factor, peer_gain, target_chunks, target_bdps
    double rival_cut_factor
    double busy_gap_factor, slower_gap_gain, rival_chunks, cut_gain, floor_bdps, idle_decay
    double growth_gain, growth_max_share, excess_factor
    double overflow_peaks, overflow_cut_factor, tolerance_gain

cdef struct CreditTuning:
    uint32_t share_spare_chunks, window_spare_chunks, reclaim_rounds, turns_per_shared
    uint32_t span_min_segments
    double less_urgent_share, speculative_share, one_packet_factor, eager_share, segments_share

cdef struct PacerTuning:
    int64_t lead_min_ns, lead_max_ns
    uint32_t packet_overhead_bytes, chunk_overhead_bytes
    double lead_decay, slowdown_max_share, low_chunks, quicken_gain, refuted_factor, relax_gain
    double quickest_share

cdef struct TxQueueTuning:
    int64_t write_off_ns, latenesses
    uint32_t low_chunks
    double min_chunks, max_chunks, step_chunks

cdef struct SprayTuning:
    uint32_t explore_one_in, explore_windows, ack_explore_one_in, stale_explore_one_in
    uint32_t explore_draws, healthy_draws, recycled_min_paths, quarantine_max_doublings
    uint32_t search_stride, least_paths, chunks_per_load, chunk_min_credits
    int64_t chunk_min_ns, quarantine_max_ns
    double chunk_min_latenesses, late_gaps, late_rtts, late_delay_share, early_lateness
    double rivals_move_share, very_late_lateness
    double move_share, delay_decay, recycled_window_share, lagging_window_share, burst_share

cdef struct WeightsTuning:
    double usual_share, least_share, step_gain, step_max_share, weight_decay, late_factor
    double delay_decay, busy_share, boost_factor
    uint32_t boost_turns

cdef struct RecoveryTuning:
    int64_t first_reorder_rtts, reorder_rtts, reorder_max_timeouts, stall_reorder_windows
    int64_t probe_wait_gaps
    double reorder_delays, reorder_factor, reorder_decay

cdef struct AckTuning:
    uint32_t every_bytes, every_max_bursts, every_min_chunks, per_window, per_refill
    int64_t fast_responses_per_jitter, fast_gaps_per_jitter, holds_per_span
    double hold_max_jitters

cdef struct LivenessTuning:
    int64_t keepalive_ns, probe_interval_max_ns, black_hole_ns, idle_peer_ns, idle_peers_kept
    int64_t search_silence_ns, counted_max_intervals, silent_peer_stalls, dead_peer_ns
    int64_t revived_peer_ns
    double check_timeout_share
    int probes_per_doubling, backoff_max_probes, distrust_path_probes, probe_copies

cdef struct FailoverTuning:
    uint32_t suspect_probes, last_probes, stranded_rounds
    int64_t suspect_ns, first_suspect_ns, grace_ns, round_max_ns, stranger_round_max_ns, vain_ns
    int64_t trial_ns

cdef struct MailboxTuning:
    uint32_t chunk_bytes, part_bytes, pull_min_bytes, unacked_bytes, pass_bytes

cdef struct PipesTuning:
    uint32_t refusals_max, shared_max, crowded_max_doublings, growth_factor, backoff_max_doublings
    int64_t turn_stalls, usage_shift, backoff_max_ns
    double backoff_first_stalls, peer_room_share, evict_factor

cdef struct Tuning:
    DelayTuning delay
    WindowTuning window
    StandingTuning standing
    BudgetTuning budget
    CreditTuning credit
    PacerTuning pacer
    TxQueueTuning tx_queue
    SprayTuning spray
    WeightsTuning weights
    RecoveryTuning recovery
    AckTuning ack
    LivenessTuning liveness
    FailoverTuning failover
    MailboxTuning mailbox
    PipesTuning pipes

cdef extern void tuning_defaults(Tuning* tuning) noexcept nogil
