# The engines of this process. The registry chooses a wire, starts one engine and one monitor for
# each set of devices and settings, shares them among their users, and handles exit and fork.

from cext.base.fault cimport Fault
from cext.engine.engine cimport Engine
from cext.settings.settings cimport Settings
from cext.wire.interface cimport Device, DeviceSet

# Lists the usable devices of the chosen wire, in a stable order. If the wire is `auto` and that
# means udp, it logs the reason once.
cdef extern int engine_devices(
    const Settings* settings, Device* devices, int* count, Fault* fault) noexcept nogil
# Gives the process's engine for these devices and settings, and starts it if there is none. If the
# settings allow failover, it takes spares from among the `count` others.
cdef extern int engine_acquire(
    const Settings* settings, const DeviceSet* striped, const Device* others, int count,
    Engine** engine, Fault* fault) noexcept nogil
# The last release lingers for at most a second, and then frees the engine with all its flows and
# requests.
cdef extern void engine_release(Engine* engine) noexcept nogil
# Ends every flow of every engine and lingers, but frees nothing, so that other threads stay safe.
# It also runs by itself at exit and on dlclose, and does nothing in a forked child.
cdef extern void engine_shutdown_all() noexcept nogil
# Lets each engine dump its state, before an error reaches the application. No engine may be locked.
cdef extern void engine_note_error(const Fault* fault) noexcept nogil
# True in a forked child, which must make no other call on the engine, except to release it.
cdef extern bint engine_inherited(const Engine* engine) noexcept nogil
