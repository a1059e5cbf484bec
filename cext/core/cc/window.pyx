from cext.core.cc.standing cimport standing_end_round_trip, standing_on_ack, standing_restart
from cext.core.context cimport scaled
from cext.core.packet cimport WINDOW_MAX
from cext.core.tuning cimport WindowTuning


cdef inline void resize(Window* window, double credits) noexcept nogil:
    cdef double chunk = window.session.chunk_credits
    cdef double most = min(chunk * window.core.tuning.window.max_chunks, <double>WINDOW_MAX)
    window.credits = min(max(credits, chunk), most)
    window.chunks = window.credits / chunk
    window.limit = <uint32_t>(window.credits if window.core.config.use_window else most)


cdef public void window_init(
    Window* window, const Session* session, const Delay* delay,
) noexcept nogil:
    window.core = session.core
    window.session = session
    window.delay = delay


cdef public void window_set_target(Window* window, int64_t gap_ns) noexcept nogil:
    cdef const Core* core = window.core
    cdef const WindowTuning* tuning = &core.tuning.window
    window.gap_ns = gap_ns
    window.chunk_gap_ns = gap_ns * window.session.chunk_credits
    window.idle_ns = max(
        scaled(gap_ns, tuning.idle_gaps), scaled(window.chunk_gap_ns, tuning.idle_chunks))
    window.target_ns = 1 + core.config.noise_ns + max(
        scaled(window.delay.base_rtt_ns, tuning.target_rtts),
        scaled(gap_ns * core.queue_credits, tuning.target_chunks),
        burst_delay(core, window.chunk_gap_ns))
    window.target_ns = min(window.target_ns, tuning.target_max_ns)


cdef public void window_restart(Window* window) noexcept nogil:
    cdef const WindowTuning* tuning = &window.core.tuning.window
    cdef double credits = tuning.start_chunks * window.core.queue_credits
    if window.gap_ns != 0:
        credits += (
            tuning.start_bdps * window.delay.base_rtt_ns
            + tuning.start_latenesses * window.delay.late_ns) / window.gap_ns
    window.delay_ns = window.foreign_ns = 0
    window.fullness = 0
    standing_restart(&window.standing)
    resize(window, max(window.credits, credits))
    window.uncut_credits = window.credits


cdef void cut(Window* window, double factor, int64_t sent_ns) noexcept nogil:
    # A chunk that left before the last cut describes the old window.
    if sent_ns > window.cut_ns:
        resize(window, window.credits * factor)
        window.cut_ns = window.core.now_ns


cdef void give_way(Window* window, double factor, int64_t sent_ns) noexcept nogil:
    cdef const WindowTuning* tuning = &window.core.tuning.window
    # Once there has been a foreign queue, fewer cuts without effect show that it has grown.
    cdef bint in_vain = window.chunks <= tuning.least_chunks or (
        window.foreign_ns != 0 and window.credits < tuning.vain_cut_factor * window.uncut_credits)
    if not (in_vain and window.limited):
        cut(window, factor, sent_ns)
    elif sent_ns > window.cut_ns:
        window.foreign_ns = scaled(window.delay_ns, tuning.foreign_factor)
        resize(window, window.uncut_credits)


cdef public void window_on_ack(Window* window, const Samples* samples) noexcept nogil:
    cdef const Core* core = window.core
    cdef const WindowTuning* tuning = &core.tuning.window
    cdef int64_t target = window.target_ns + window.foreign_ns
    cdef int64_t delay_ns = samples.delay_sum_ns // samples.count
    cdef double weight = min(tuning.delay_gain * samples.count, tuning.delay_max_gain)
    window.last_delay_ns = delay_ns
    window.peak_delay_ns = max(samples.most_delay_ns, scaled(
        window.peak_delay_ns, 1 - core.tuning.delay.peak_decay * samples.count))
    window.delay_ns += scaled(delay_ns - window.delay_ns, weight)
    if window.foreign_ns != 0:
        # The others may have left, and the queue be our own by now, so what is borne keeps falling.
        window.foreign_ns = min(scaled(window.delay_ns, tuning.foreign_factor), scaled(
            window.foreign_ns, 1 - tuning.foreign_decay * min(samples.count / window.chunks, 1.0)))
    window.fullness = min(max(window.delay_ns - window.idle_ns, 0) / <double>target, 1.0)
    standing_on_ack(
        &window.standing, samples.credits, samples.least_delay_ns, samples.most_delay_ns)
    if samples.sent_ns > window.standing.since_ns:
        standing_end_round_trip(&window.standing, core, window.idle_ns, window.gap_ns)
    window.marked = samples.marked and window.foreign_ns == 0
    if window.delay_ns <= target and not samples.marked:
        window.uncut_credits = window.credits
    # Until the receiver has timed some arrivals, the target of a slow link is not known.
    if window.delay_ns > target and delay_ns > target and window.gap_ns != 0:
        # The part of the window that covers late hosts stands in no queue.
        give_way(window, max(tuning.cut_min_factor, 1.0 - tuning.cut_gain * (
            window.delay_ns - target) / (window.delay_ns + window.delay.late_ns)), samples.sent_ns)
    elif window.marked:
        give_way(window, tuning.cut_min_factor, samples.sent_ns)


cdef public void window_grow(Window* window, uint32_t credits) noexcept nogil:
    cdef const WindowTuning* tuning = &window.core.tuning.window
    cdef double step = window.session.chunk_credits    # for each round trip
    if window.delay_ns < scaled(window.target_ns, tuning.slow_start_targets):
        step = max(step, tuning.slow_start_gain * window.credits)
    elif window.delay_ns < window.target_ns and window.gap_ns != 0:
        step += tuning.increase_gain * (window.target_ns - window.delay_ns) / window.gap_ns
    elif window.foreign_ns != 0:
        step *= tuning.foreign_step_chunks
    resize(window, window.credits + step * credits / window.credits)


cdef public void window_on_loss(Window* window, int64_t sent_ns) noexcept nogil:
    cdef const WindowTuning* tuning = &window.core.tuning.window
    cdef int64_t full_ns = min(
        scaled(window.target_ns, tuning.overflow_targets),
        scaled(window.peak_delay_ns, tuning.overflow_peaks))
    if window.delay_ns > max(full_ns, scaled(window.delay.base_rtt_ns, tuning.overflow_min_rtts)):
        cut(window, tuning.overflow_cut_factor, sent_ns)
