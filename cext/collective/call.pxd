# What the executor shares with the parts that start runs and compare signatures.
#
# A function that returns False or NULL has failed the comm, and the run may be gone.

from libc.stdint cimport uint64_t

from cext.collective.comm cimport Call, Comm
from cext.collective.program cimport Program
from cext.core.api cimport Buffer, Core, Request

# Appends a run to a lane. `extra` bytes follow it in its allocation.
cdef extern Call* call_create(
    Core* core, Comm* comm, const Program* program, int lane, size_t extra) noexcept nogil
# Starts every step that may start.
cdef extern bint call_advance(Core* core, Call* run) noexcept nogil
# Counts one of the things in Call.unfinished, and ends the run with the last.
cdef extern void call_count_finished(Core* core, Call* run) noexcept nogil
# `buffer.priority` is the planned one, which the run's urgency then changes.
cdef extern Request* call_post(
    Core* core, Call* run, int peer, bint sending, Buffer* buffer,
    void (*notify)(Core*, Request*) noexcept nogil, void* context,
) noexcept nogil
# Releases a done request, and notes its size and capacity in the run.
cdef extern bint call_collect(Core* core, Call* run, int peer, Request* request) noexcept nogil

# Starts to compare the run's signature with the other ranks'.
cdef extern bint agreement_start(Core* core, Call* run) noexcept nogil

# Starts the messages with this key, in order, as far as they may.
cdef extern void messages_start(Core* core, Comm* comm, uint64_t key) noexcept nogil
# Starts those that waited for this peer's flow, now that it is here or never will be.
cdef extern void messages_resume(Core* core, Comm* comm, int peer) noexcept nogil
