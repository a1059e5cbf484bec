# DCQCN at the sender (Zhu et al., SIGCOMM 2015), in the timer-driven form that NICs have. Its
# timers are caught up on whenever the rate is used, so an idle connection costs no events.

from libc.math cimport pow
from libc.stdint cimport int64_t

# The constants are those of the HPCC paper's simulator, whose steps at 100 Gbit/s are 20 and 200
# Mbit/s.
cdef enum:
    ALPHA_NS = 1000             # between updates of alpha
    DECREASE_NS = 4000          # between decreases, and between a receiver's notifications
    INCREASE_NS = 300000        # between increases

cdef extern from *:
    const double ALPHA_GAIN "(1.0 / 256)"
    const double ADDITIVE_STEP "0.0002"     # of additive increase, as a share of the link's rate
    const double HYPER_STEP "0.002"         # of hyper increase, as such a share
    const double RATE_MIN "0.001"           # as such a share

cdef struct Dcqcn:
    double rate                 # as a share of the link's
    double target
    double alpha                # 0 before the first notification
    int stage                   # increases since the last decrease
    int64_t notified_ns
    int64_t increase_ns         # of the next increase


cdef inline void dcqcn_recover(Dcqcn* state, int64_t now_ns) noexcept nogil:
    while state.rate < 1 and state.increase_ns <= now_ns:
        if state.stage > 0:     # after one step of fast recovery
            state.target += ADDITIVE_STEP if state.stage == 1 else HYPER_STEP
            state.target = min(state.target, 1.0)
        state.rate = (state.rate + state.target) / 2
        if state.rate > 0.9999:     # halving the distance would never reach the full rate
            state.rate = 1
        state.stage += 1
        state.increase_ns += INCREASE_NS


cdef inline void dcqcn_notified(Dcqcn* state, int64_t now_ns) noexcept nogil:
    cdef int64_t ticks = now_ns // ALPHA_NS - state.notified_ns // ALPHA_NS
    cdef bint first = state.alpha == 0
    dcqcn_recover(state, now_ns)
    if first:
        state.alpha = state.target = 1
    elif ticks > 0:
        state.alpha = state.alpha * pow(1 - ALPHA_GAIN, ticks) + ALPHA_GAIN
    if first or now_ns // DECREASE_NS != state.notified_ns // DECREASE_NS:
        if state.stage != 0:
            state.target = state.rate
        state.rate = max(state.rate * (1 - state.alpha / 2), RATE_MIN)
        state.stage = 0
        state.increase_ns = now_ns + INCREASE_NS
    state.notified_ns = now_ns
