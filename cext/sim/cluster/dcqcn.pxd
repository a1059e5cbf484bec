# DCQCN at the sender (Zhu et al., SIGCOMM 2015), in the timer-driven form that NICs have. Its
# timers are caught up on whenever the rate is used, so an idle connection costs no events.

from libc.math cimport pow
from libc.stdint cimport int64_t

cdef struct DcqcnConfig:
    double gain                 # of alpha
    int64_t alpha_ns            # between updates of alpha
    int64_t decrease_ns         # between decreases, and between a receiver's notifications
    int64_t increase_ns         # between increases
    double additive_step        # of additive increase, as a share of the link's rate
    double hyper_step           # of hyper increase, as such a share
    double rate_min             # as such a share

cdef struct Dcqcn:
    double rate                 # as a share of the link's
    double target
    double alpha                # 0 before the first notification
    int stage                   # increases since the last decrease
    int64_t notified_ns
    int64_t increase_ns         # of the next increase


cdef inline void dcqcn_recover(
    const DcqcnConfig* config, Dcqcn* state, int64_t now_ns,
) noexcept nogil:
    while state.rate < 1 and state.increase_ns <= now_ns:
        if state.stage > 0:     # after one step of fast recovery
            state.target += config.additive_step if state.stage == 1 else config.hyper_step
            state.target = min(state.target, 1.0)
        state.rate = (state.rate + state.target) / 2
        if state.rate > 0.9999:     # halving the distance would never reach the full rate
            state.rate = 1
        state.stage += 1
        state.increase_ns += config.increase_ns


cdef inline void dcqcn_notified(
    const DcqcnConfig* config, Dcqcn* state, int64_t now_ns,
) noexcept nogil:
    cdef int64_t ticks = now_ns // config.alpha_ns - state.notified_ns // config.alpha_ns
    cdef bint first = state.alpha == 0
    dcqcn_recover(config, state, now_ns)
    if first:
        state.alpha = state.target = 1
    elif ticks > 0:
        state.alpha = state.alpha * pow(1 - config.gain, ticks) + config.gain
    if first or now_ns // config.decrease_ns != state.notified_ns // config.decrease_ns:
        if state.stage != 0:
            state.target = state.rate
        state.rate = max(state.rate * (1 - state.alpha / 2), config.rate_min)
        state.stage = 0
        state.increase_ns = now_ns + config.increase_ns
    state.notified_ns = now_ns
