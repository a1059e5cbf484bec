# Formats a snapshot as a JSON report for uccl-bench. That holds no payload, memory address, rkey or
# session's id.

from libc.stdint cimport int64_t, uint64_t

from cext.core.packet cimport NAME_BYTES
from cext.engine.engine cimport Engine
from cext.monitor.report_file cimport BOOT_BYTES
from cext.monitor.snapshot cimport Snapshot
from cext.wire.interface cimport DeviceSet

cdef struct Origin:
    # Says whose report it is. It holds copies, because writing a report can outlast the engine.
    char name[NAME_BYTES]
    DeviceSet devices
    int pid
    int64_t peer_timeout_ns
    long rank                   # as the launcher says; negative if there is none
    uint64_t pid_namespace
    char boot[BOOT_BYTES]

# Fills in an origin. This reads the environment, so only the application's own thread may call it.
cdef extern void report_origin(Origin* origin, const Engine* engine) noexcept nogil
# Writes a report, and returns 0 or an errno. `active` promises the reader another report within
# about a second. `error` may be empty.
cdef extern int report_write(
    int fd, const Origin* origin, const Snapshot* snapshot, bint active, const char* error,
) noexcept nogil
