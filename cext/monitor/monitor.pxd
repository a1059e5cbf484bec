# The monitor writes an engine's live report and dumps, and logs stalls. docs/monitoring.md
# describes them. The registry starts and stops it; the engine knows nothing of it.
#
# A thread of its own samples the core about once a second, holding the engine's lock for only a few
# records at a time, and does all formatting and writing without it. While data moves, it also
# glances at the flows many times a second (waits.pxd). Once nothing is pending or moving, the
# thread sleeps until the engine's `on_unlock` callback finds new activity.
#
# Only that thread touches files, because a file system can hang. The functions here wait for the
# thread, but give up once it has been writing for two seconds.

from cext.base.fault cimport Fault
from cext.engine.engine cimport Engine

# Starts monitoring an engine that is running, unless its settings turn all monitoring off. Fails if
# the user named a folder or group that cannot be used.
cdef extern int monitor_start(Engine* engine, Fault* fault) noexcept nogil
# Asks the thread for a dump, if dumps are wanted and the error is not the caller's own mistake.
cdef extern void monitor_note_error(Engine* engine, const Fault* fault) noexcept nogil
# Waits until that dump is written. The engine must be unlocked.
cdef extern void monitor_wait_for_dump(Engine* engine) noexcept nogil
# Tells the thread to remove the live report and end, without waiting for it.
cdef extern void monitor_begin_stop(Engine* engine) noexcept nogil
# Stops the thread. Once this returns, the thread no longer uses the engine. It can be repeated.
cdef extern void monitor_stop(Engine* engine) noexcept nogil
cdef extern void monitor_free(Engine* engine) noexcept nogil
# Closes a forked child's copy of the live report, whose lock would make a dead parent seem alive.
cdef extern void monitor_disown(Engine* engine) noexcept nogil
