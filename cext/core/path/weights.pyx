from libc.stdint cimport uint64_t

from cext.base.bits cimport lowest_bit
from cext.base.check cimport check
from cext.core.cc.delay cimport Delay
from cext.core.packet cimport FIRST_PIPE_PATH
from cext.core.path.paths cimport paths_set_delay
from cext.core.tuning cimport WeightsTuning

cdef enum:
    FULL_WEIGHT = 256       # a pipe of this weight uses every one of its turns
    GOLDEN_STEP = 158       # multiples of this spread evenly, so that pipes skip different turns


cdef public void weights_init(Weights* weights, Paths* paths, const Window* window) noexcept nogil:
    weights.window = window
    weights.paths = paths
    weights.usual = FULL_WEIGHT * paths.delay.core.tuning.weights.usual_share
    weights.least = max(FULL_WEIGHT * paths.delay.core.tuning.weights.min_share, 1.0)


cdef public void weights_add_pipe(Weights* weights, uint32_t index) noexcept nogil:
    paths_set_delay(weights.paths, FIRST_PIPE_PATH + index, 0)
    weights.deficit[index] = (FIRST_PIPE_PATH + index) * GOLDEN_STEP % FULL_WEIGHT
    weights.bias[index] = 0
    weights.measured &= ~(1u << index)


cdef inline double lateness(const Weights* weights, uint32_t index) noexcept nogil:
    if not (weights.measured >> index) & 1:
        return 0
    cdef int64_t delay_ns = weights.paths.each[FIRST_PIPE_PATH + index].delay_ns
    return (delay_ns - weights.mean_delay_ns) * weights.lateness_per_ns


cdef inline int weight(const Weights* weights, uint32_t index) noexcept nogil:
    cdef double wanted = weights.usual * (1 - lateness(weights, index) - weights.bias[index])
    return <int>min(max(wanted, weights.least), <double>FULL_WEIGHT)


cdef public uint32_t weights_choose_path(Weights* weights, uint32_t usable) noexcept nogil:
    check(usable != 0, "some pipe has room for the chunk")
    cdef uint32_t later = usable & <uint32_t>(<uint64_t>-2 << weights.turn_path >> FIRST_PIPE_PATH)
    cdef uint32_t index = 0
    cdef int deficit = 0
    while deficit < FULL_WEIGHT:
        later = later if later != 0 else usable
        index = lowest_bit(later)
        later &= later - 1
        deficit = weights.deficit[index] + weight(weights, index)
        weights.deficit[index] = deficit & (FULL_WEIGHT - 1)
    weights.turn_path = FIRST_PIPE_PATH + index
    return FIRST_PIPE_PATH + index


cdef public void weights_on_delivery(
    Weights* weights, uint32_t path, int64_t delay_ns,
) noexcept nogil:
    cdef const Delay* delay = weights.paths.delay
    cdef const WeightsTuning* tuning = &delay.core.tuning.weights
    cdef uint32_t index = path - FIRST_PIPE_PATH
    weights.samples = min(weights.samples + 1, tuning.mean_samples)
    weights.mean_delay_ns += (delay_ns - weights.mean_delay_ns) // weights.samples
    weights.lateness_per_ns = 1.0 / (tuning.late_targets * weights.window.target_ns + 1)
    weights.measured |= 1u << index
    paths_set_delay(weights.paths, path, delay_ns)
    cdef double bias = weights.bias[index] + tuning.bias_gain * lateness(weights, index)
    weights.bias[index] = min(max(bias, tuning.bias_min_share), tuning.bias_max_share)


cdef public void weights_on_overtaken(
    Weights* weights, uint32_t path, int64_t by_ns,
) noexcept nogil:
    cdef uint32_t bit = 1u << (path - FIRST_PIPE_PATH)
    if weights.measured & bit:
        paths_set_delay(weights.paths, path, max(weights.paths.each[path].delay_ns, by_ns))
    elif weights.samples != 0:
        paths_set_delay(weights.paths, path, weights.mean_delay_ns + by_ns)
        weights.measured |= bit
