# A snapshot in words: as JSON for uccl-bench, and as one line for the log.

from libc.stdint cimport int64_t, uint64_t

from cext.core.packet cimport NAME_BYTES, Address
from cext.engine.engine cimport Engine
from cext.monitor.snapshot cimport Snapshot

cdef struct Origin:
    # Whose report it is. It is a copy, because writing a report can outlast the engine.
    char name[NAME_BYTES]
    Address address
    int wire
    int pid
    int64_t peer_timeout_ns
    long rank                   # as the launcher says; negative if there is none
    uint64_t pid_namespace

# Reads the environment, so it is for the application's own thread.
cdef extern void report_origin(Origin* origin, const Engine* engine) noexcept nogil
# `active` promises another report within about a second. `error` may be empty. Returns 0 or an
# errno.
cdef extern int report_write(
    int fd, const Origin* origin, const Snapshot* snapshot, bint active, const char* error,
) noexcept nogil
# Describes the gravest wait of at least `least_ns`. Returns 0 if there is none, and otherwise a
# number that grows with how grave it is.
cdef extern int report_stall(
    const Engine* engine, const Snapshot* snapshot, int64_t least_ns, char* text, size_t room,
) noexcept nogil
