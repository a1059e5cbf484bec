# What happens when nothing does: probes, keep-alives, and giving up.
#
# No timer declares a chunk lost. It only sends a probe, whose answer is evidence, so a peer that is
# merely descheduled costs a few headers. Time counts against a peer only from one probe to the
# next, so an engine that was itself stopped blames nobody.

from cext.core.state cimport Core, Peer

# Sets the peer's timer for its present state. Call it after any change that could bring that
# nearer.
cdef extern void watchdog_arm(Core* core, Peer* peer) noexcept nogil
# The same, and the wait for an answer starts again.
cdef extern void watchdog_progress(Core* core, Peer* peer) noexcept nogil
# May free the peer.
cdef extern void watchdog_fire(Core* core, Peer* peer) noexcept nogil
