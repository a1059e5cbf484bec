# Letting an engine be watched from outside. docs/monitoring.md describes what this writes.
#
# A thread of its own samples the core about once a second, holding the engine's lock for only a few
# records at a time, and does all formatting and writing without it. Once nothing is pending or
# moving it sleeps until watch_rouse.

from cext.core.fault cimport Fault
from cext.runtime.engine cimport Engine

# For a started engine. Fails if the user named a folder or group that cannot be used.
cdef extern int watch_start(Engine* engine, Fault* fault) noexcept nogil
# Call it with the engine locked, while `engine.watch_asleep`.
cdef extern void watch_rouse(Engine* engine) noexcept nogil
# Dumps, if that is wanted. Call it with the engine unlocked.
cdef extern void watch_note_error(Engine* engine, const Fault* fault) noexcept nogil
# Stops the thread and removes the live report. It can be repeated.
cdef extern void watch_stop(Engine* engine) noexcept nogil
cdef extern void watch_free(Engine* engine) noexcept nogil
# In a forked child, which must not make its parent seem alive.
cdef extern void watch_disown(Engine* engine) noexcept nogil
