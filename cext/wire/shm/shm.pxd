# Shared memory: finds the peers that are on this host, and gives the core a mailbox for each.
#
# An engine listens on an abstract Unix socket, named after its id. Only its own network namespace
# sees that, and it has no file to leave behind. When a session starts, the engine with the lower id
# tries to connect to the other, and offers it a region (shm_region.pxd). Both must be one user's,
# and the offer must name the session. The connection then stays: a byte on it wakes an engine that
# sleeps, and its end tells of the peer's.
#
# Whatever fails here, the peer goes by the network. All of this runs with the engine locked.

from libc.stdint cimport int64_t, uint32_t, uint64_t

from cext.base.list cimport List
from cext.core.api cimport Core

cdef struct Shm:
    Core* core
    uint64_t engine         # this engine's id
    int fd                  # readable when a socket is; -1 if there is no shared memory
    int listener            # or -1
    List locals             # a Local for each connection
    uint32_t count, limit   # of those
    bint crowded            # this engine and its local peers outnumber their CPUs
    bint warned, told_of_copies
    int64_t next_look_ns    # at the sockets
    int64_t expecting_until_ns  # a session has just started, so an offer or its answer may come

# NULL if memory is short.
cdef extern Shm* shm_start(Core* core) noexcept nogil
# Does its part of a pass, and says whether a socket had anything.
cdef extern bint shm_poll(Shm* shm) noexcept nogil
# Asks the peers to make `fd` readable at the next event. False if one has come already.
cdef extern bint shm_arm(Shm* shm) noexcept nogil
cdef extern void shm_close(Shm* shm) noexcept nogil


cdef inline void shm_on_readable(Shm* shm) noexcept nogil:
    shm.next_look_ns = 0
