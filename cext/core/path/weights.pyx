from cext.base.bits cimport lowest_bit
from cext.base.check cimport check
from cext.core.context cimport scaled
from cext.core.packet cimport FIRST_PIPE_PATH
from cext.core.path.paths cimport Path, paths_set_delay
from cext.core.tuning cimport WeightsTuning


cdef public void weights_init(Weights* weights, Paths* paths, const Window* window) noexcept nogil:
    weights.paths = paths
    weights.window = window


cdef public void weights_on_new_pipe(Weights* weights, uint32_t index) noexcept nogil:
    weights.weight[index] = weights.window.core.tuning.weights.usual_share
    # Multiples of the golden ratio spread the pipes' chunks evenly over the turns.
    weights.due[index] = index * 0.618 - <int>(index * 0.618)
    paths_set_delay(weights.paths, FIRST_PIPE_PATH + index, 0)


cdef inline double reaction_ns(const Window* window) noexcept nogil:
    # How long a weight takes to act: a round trip, and the wait for its pipe's next chunk.
    return window.delay.response_ns + PIPES_MAX * window.chunk_gap_ns + 1


cdef public uint32_t weights_choose_path(
    Weights* weights, uint32_t usable, uint32_t idle,
) noexcept nogil:
    check(usable != 0, "a pipe has room")
    if usable & (usable - 1) == 0:
        return FIRST_PIPE_PATH + lowest_bit(usable)
    cdef const Window* window = weights.window
    cdef const WeightsTuning* tuning = &window.core.tuning.weights
    cdef double cut_per_ns = tuning.late_factor / reaction_ns(window)
    cdef const Path* paths = &weights.paths.each[FIRST_PIPE_PATH]
    cdef uint32_t busy = ~idle if idle != 0 else 0
    cdef uint32_t pipe = weights.turn
    cdef int64_t delay_ns
    cdef double share
    cdef float due
    cdef double boost = 1
    cdef uint32_t turns = 0
    while True:
        turns += 1
        if turns > tuning.boost_turns:      # all the shares are small, so raise them alike
            boost *= tuning.boost_factor
        pipe = lowest_bit(usable & (<uint32_t>-2 << pipe) or usable)
        delay_ns = paths[pipe].delay_ns
        share = 1 - cut_per_ns * (delay_ns - window.delay_ns)
        if share < tuning.least_share:
            # Such a pipe is seldom heard from, so its delay must fade for it to be tried again.
            share = tuning.least_share
            paths_set_delay(
                weights.paths, FIRST_PIPE_PATH + pipe,
                delay_ns - scaled(delay_ns, tuning.delay_decay))
        if (busy >> pipe) & 1:
            share *= tuning.busy_share
        due = weights.due[pipe] + min(boost * share * weights.weight[pipe], 1.0)
        if due >= 1:
            weights.due[pipe] = due - 1
            weights.turn = pipe
            return FIRST_PIPE_PATH + pipe
        weights.due[pipe] = due


cdef public void weights_on_delivery(
    Weights* weights, uint32_t path, int64_t delay_ns,
) noexcept nogil:
    cdef const Window* window = weights.window
    cdef const WeightsTuning* tuning = &window.core.tuning.weights
    cdef double weight = weights.weight[path - FIRST_PIPE_PATH]
    cdef double step = tuning.step_gain * (delay_ns - window.delay_ns) / reaction_ns(window)
    weight += (tuning.usual_share - weight) * tuning.weight_decay - min(step, tuning.step_max_share)
    weights.weight[path - FIRST_PIPE_PATH] = min(max(weight, tuning.least_share), 1.0)
    paths_set_delay(weights.paths, path, delay_ns)
