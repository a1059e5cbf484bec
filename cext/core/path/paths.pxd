# The health of each path of one route; spraying chooses among them. A path that loses
# a packet is quarantined, and probed at doubling intervals until a probe gets through. Pipes have
# the paths from FIRST_PIPE_PATH on.

from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t

from cext.base.check cimport check
from cext.core.cc.delay cimport Delay
from cext.core.packet cimport PATHS_MAX

cdef struct Path:
    uint64_t chunks         # sent, resends included
    uint64_t losses
    int64_t delay_ns        # latest queueing delay
    int64_t retry_ns        # when a quarantined path is next probed; 0 if it is healthy
    uint64_t newest         # packet number of the latest chunk known to have arrived by it
    uint8_t failures        # losses and unanswered probes since it last delivered

cdef struct Paths:
    const Delay* delay
    uint32_t quarantined
    int64_t retry_ns        # the earliest of theirs
    Path each[PATHS_MAX]

# Quarantines a datagram path.
cdef extern void paths_on_loss(Paths* paths, uint32_t path) noexcept nogil
# Ends every quarantine, and forgets every delay.
cdef extern void paths_restart(Paths* paths) noexcept nogil
# Returns a bit for each quarantined path whose time for a probe has come.
cdef extern uint64_t paths_take_probes(Paths* paths) noexcept nogil


cdef inline void paths_init(Paths* paths, const Delay* delay) noexcept nogil:
    paths.delay = delay


cdef inline bint path_is_healthy(const Paths* paths, uint32_t path) noexcept nogil:
    return paths.each[path].retry_ns == 0


cdef inline void paths_on_sent(Paths* paths, uint32_t path) noexcept nogil:
    paths.each[path].chunks += 1


cdef inline void paths_on_echo(Paths* paths, uint32_t path) noexcept nogil:
    # The peer has received something by this path, so it is healthy.
    if not path_is_healthy(paths, path):
        check(paths.quarantined != 0, "quarantined paths are counted")
        paths.quarantined -= 1
        paths.each[path].retry_ns = paths.each[path].failures = 0
        paths.each[path].delay_ns = 0       # its lost chunks made it look late


cdef inline void paths_on_delivery(Paths* paths, uint32_t path, uint64_t number) noexcept nogil:
    paths.each[path].newest = max(paths.each[path].newest, number)


cdef inline void paths_on_fence(Paths* paths, uint32_t path) noexcept nogil:
    paths.each[path].losses += 1


cdef inline void paths_set_delay(Paths* paths, uint32_t path, int64_t delay_ns) noexcept nogil:
    paths.each[path].delay_ns = delay_ns
