# Opening an engine's ports, and logging how its traffic moves among them.

from cext.base.fault cimport Fault
from cext.engine.engine cimport Engine
from cext.wire.interface cimport DeviceSet

# Sets the engine's devices and wires, given its settings. Every striped device must open. Of the
# spares it takes the first few that open and fit, and logs why it passes over any.
cdef extern int engine_open_ports(
    Engine* engine, const DeviceSet* wanted, Fault* fault) noexcept nogil
# Logs each port, once the engine has started.
cdef extern void engine_log_ports(const Engine* engine) noexcept nogil
