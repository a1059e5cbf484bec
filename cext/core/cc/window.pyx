from cext.base.check cimport check
from cext.core.context cimport scaled
from cext.core.tuning cimport WindowTuning


cdef inline void resize(Window* window, double chunks) noexcept nogil:
    check(chunks >= 1, "the window always admits one chunk")
    window.chunks = chunks
    window.limit = (
        <uint32_t>chunks if window.core.config.use_window else window.core.tuning.window.max_chunks)


cdef public void window_init(
    Window* window, const Session* session, const Delay* delay,
) noexcept nogil:
    window.core = session.core
    window.session = session
    window.delay = delay
    resize(window, session.core.tuning.window.start_chunks)


cdef public void window_set_target(Window* window) noexcept nogil:
    cdef const Core* core = window.core
    cdef const WindowTuning* tuning = &core.tuning.window
    if core.link_rate_is_known:
        window.target_ns = max(
            tuning.known_target_rtts * window.delay.base_rtt_ns,
            tuning.known_target_gaps * window.gap_ns,
            scaled(tuning.target_chunks, window.session.link_gap_ns))
    else:
        window.target_ns = core.config.noise_ns + max(
            window.delay.base_rtt_ns, tuning.target_chunks * window.gap_ns,
            burst_delay(core, window.gap_ns))


cdef inline double largest(const Window* window, int ready_pipes) noexcept nogil:
    cdef const WindowTuning* tuning = &window.core.tuning.window
    if not window.core.link_rate_is_known:
        return tuning.max_chunks
    cdef int64_t base_rtt_ns = window.delay.base_rtt_ns
    cdef double link_gap_ns = window.session.link_gap_ns
    cdef double covered_ns = max(
        tuning.known_max_rtts * base_rtt_ns,
        scaled(window.delay.response_ns - window.delay_ns, tuning.known_max_responses))
    cdef double chunks = covered_ns / link_gap_ns + tuning.start_chunks
    # The first few pipes collide, and a NIC that sees ECN marks slows them for milliseconds.
    if ready_pipes != NOT_OPENING:
        chunks = min(chunks, max(
            base_rtt_ns / link_gap_ns + tuning.opening_spare_chunks,
            tuning.opening_chunks_per_pipe * ready_pipes))
    return min(chunks, <double>tuning.max_chunks)


cdef public void window_restart(Window* window, int ready_pipes) noexcept nogil:
    cdef const WindowTuning* tuning = &window.core.tuning.window
    window.delay_ns = 0
    resize(window, min(
        tuning.known_start_bdps * window.delay.base_rtt_ns / window.session.link_gap_ns
        + tuning.start_chunks, largest(window, ready_pipes)))


cdef void cut(Window* window, double factor) noexcept nogil:
    # It cuts only once a round trip, since samples until then describe the old window.
    check(0 < factor <= 1, "a cut never grows the window")
    if window.core.now_ns - window.cut_ns >= window.delay.base_rtt_ns + window.delay_ns:
        resize(window, max(window.chunks * factor, 1.0))
        window.cut_ns = window.core.now_ns


cdef public void window_on_delay(Window* window, int64_t delay_ns, bint marked) noexcept nogil:
    cdef const Core* core = window.core
    cdef const WindowTuning* tuning = &core.tuning.window
    cdef int64_t target = window.target_ns
    cdef int64_t error
    window.last_delay_ns = delay_ns
    window.peak_delay_ns = max(
        delay_ns, window.peak_delay_ns - scaled(window.peak_delay_ns, core.tuning.delay.peak_decay))
    if core.link_rate_is_known:
        # ECN marks are ignored, because they begin at queues that spraying alone makes.
        error = min(delay_ns - window.delay_ns, scaled(target, tuning.known_step_max_targets))
    else:
        delay_ns = max(delay_ns, tuning.mark_targets * target if marked else 0)
        error = delay_ns - window.delay_ns
    window.delay_ns += scaled(error, tuning.delay_gain)
    # Until the receiver has timed some arrivals, the target of a slow link is not known.
    if window.delay_ns > target and delay_ns > target and window.gap_ns != 0:
        cut(window, max(
            1.0 - tuning.cut_gain * (window.delay_ns - target) / window.delay_ns,
            tuning.cut_min_factor))


cdef public void window_grow(Window* window, uint32_t chunks, int ready_pipes) noexcept nogil:
    cdef const WindowTuning* tuning = &window.core.tuning.window
    cdef double step = tuning.slow_start_step_chunks
    if window.delay_ns >= scaled(window.target_ns, tuning.slow_start_targets):
        step = 1.0 / window.chunks
        if window.core.link_rate_is_known:
            step *= 1 + tuning.known_increase_gain * (
                window.target_ns - window.delay_ns) / window.session.link_gap_ns
    resize(window, min(window.chunks + step * chunks, largest(window, ready_pipes)))


cdef public void window_on_loss(Window* window) noexcept nogil:
    cdef const WindowTuning* tuning = &window.core.tuning.window
    cdef int64_t full_ns = min(
        scaled(window.target_ns, tuning.overflow_targets),
        scaled(window.peak_delay_ns, tuning.overflow_peaks))
    if window.delay_ns > max(full_ns, scaled(window.delay.base_rtt_ns, tuning.overflow_min_rtts)):
        cut(window, tuning.overflow_cut_factor)
