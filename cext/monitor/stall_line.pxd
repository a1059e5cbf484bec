# The line that the log gets when a request has stalled.

from libc.stdint cimport int64_t

from cext.monitor.report cimport Origin
from cext.monitor.snapshot cimport Snapshot

cdef enum:
    # How severe a stall is, in rising order
    STALL_NONE
    STALL_APPLICATION           # the peer's program has not sent, or has not posted a buffer
    STALL_TRANSPORT             # both programs are ready, but the data does not move
    STALL_SILENT_PEER

# Describes in `text` the most severe wait of at least `least_ns`, and returns its STALL_ level.
cdef extern int stall_line(
    const Origin* origin, const Snapshot* snapshot, int64_t least_ns, char* text, size_t room,
) noexcept nogil
