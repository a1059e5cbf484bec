# Letting an engine be watched from outside. docs/monitoring.md describes what this writes.
#
# A thread of its own samples the core about once a second, holding the engine's lock for only a few
# records at a time, and does all formatting and writing without it. Once nothing is pending or
# moving it sleeps until monitor_wake.
#
# Only that thread touches files, because a file system can hang. The functions here wait for it,
# but not once it has been writing for two seconds.

from cext.base.fault cimport Fault
from cext.engine.engine cimport Engine

# For a started engine. Fails if the user named a folder or group that cannot be used.
cdef extern int monitor_start(Engine* engine, Fault* fault) noexcept nogil
# Call it with the engine locked, while `engine.on_unlock` points to it.
cdef extern void monitor_wake(Engine* engine) noexcept nogil
# Asks for a dump, if dumps are wanted. Wait for it with the engine unlocked.
cdef extern void monitor_note_error(Engine* engine, const Fault* fault) noexcept nogil
cdef extern void monitor_wait_for_dump(Engine* engine) noexcept nogil
# Tells the thread to remove the live report and end.
cdef extern void monitor_begin_stop(Engine* engine) noexcept nogil
# The same, after which the thread no longer uses the engine. It can be repeated.
cdef extern void monitor_stop(Engine* engine) noexcept nogil
cdef extern void monitor_free(Engine* engine) noexcept nogil
# In a forked child, which must not make its parent seem alive.
cdef extern void monitor_disown(Engine* engine) noexcept nogil
