# What the executor shares with the parts that start runs and compare signatures.
#
# A function that returns False or NULL has failed the team, and the run may be gone.

from libc.stdint cimport uint64_t

from cext.collective.program cimport Program
from cext.collective.team cimport Run, Team
from cext.core.state cimport Buffer, Core, Request

# Appends a run to a lane. `extra` bytes follow it in its allocation.
cdef extern Run* run_create(
    Core* core, Team* team, const Program* program, int lane, size_t extra) noexcept nogil
# Starts every step that may start.
cdef extern bint run_advance(Core* core, Run* run) noexcept nogil
# Counts one of the things in Run.unfinished, and ends the run with the last.
cdef extern void run_count_finished(Core* core, Run* run) noexcept nogil
# `buffer.priority` is the planned one, which the run's urgency then changes.
cdef extern Request* run_post(
    Core* core, Run* run, int peer, bint sending, Buffer* buffer,
    void (*notify)(Core*, Request*) noexcept nogil, void* context,
) noexcept nogil
# Releases a done request, and notes its size and capacity in the run.
cdef extern bint run_collect(Core* core, Run* run, int peer, Request* request) noexcept nogil

# Starts to compare the run's signature with the other ranks'.
cdef extern bint agreement_start(Core* core, Run* run) noexcept nogil

# Starts the messages with this key, in order, as far as they may.
cdef extern void messages_start(Core* core, Team* team, uint64_t key) noexcept nogil
# Starts those that waited for this peer's flow, now that it is here or never will be.
cdef extern void messages_resume(Core* core, Team* team, int peer) noexcept nogil
