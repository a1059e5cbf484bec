# A plan from uccl_scheduler in the form that the executor runs. It never changes, so any number of
# calls may share it. uccl_scheduler.Step says what a step means.

from libc.stdint cimport uint32_t, uint64_t

from cext.collective.kernels cimport Weights

cdef enum:
    ACTION_SEND = 0
    ACTION_RECEIVE = 1
    ACTION_REDUCE = 2
    ACTION_REDUCE_LAST = 3
    ACTION_COPY = 4         # this action and the later ones are local: they use no message
    ACTION_COMBINE = 5
    ACTION_COMBINE_LAST = 6
    ACTION_WIDEN = 7
    ACTION_NARROW = 8

cdef enum:
    AREA_INPUT = 0
    AREA_OUTPUT = 1
    AREA_SCRATCH = 2
    AREAS = 3

cdef struct Step:
    int action
    int peer
    int source              # an area
    int target              # an area
    int priority
    uint32_t channel
    uint64_t offset         # bytes, in `target`
    uint64_t source_offset
    uint64_t length         # bytes; of the narrow side if the step widens or narrows
    Weights weights         # of the operands, if the step is part of an average
    uint32_t queue
    uint32_t next           # the following step of its queue; step_count if it is the last
    uint32_t after_first    # the step waits for Program.after[after_first:after_stop]
    uint32_t after_stop

cdef struct Program:
    # A queue holds the steps with one channel, peer and direction, and starts them in order.
    Step* steps
    uint32_t step_count
    uint32_t* after         # indexes of the steps that others wait for
    uint32_t* heads         # the first step of each queue; those that send come last
    uint32_t queue_count
    uint32_t queue_depth    # how many steps of one queue may be inflight; at least 1
    bint sends_to_all       # it has a send to every other rank
    uint64_t sizes[AREAS]   # bytes


cdef inline bint step_is_local(const Step* step) noexcept nogil:
    return step.action >= ACTION_COPY
