# Collectives in the simulator. The real executor runs each rank's call, on that rank's core.

from libc.stdint cimport int64_t

from cext.collective.comm cimport Call, Comm
from cext.collective.program cimport Program
from cext.collective.signature cimport Signature
from cext.core.api cimport Core
from cext.sim.cluster.process cimport Process
from cext.sim.cluster.script cimport Script

cdef struct SimCall:
    # Set before sim_call_prepare, except the comm's flows, which are set before sim_call_start
    Core* core
    Process* process
    Script* script
    Comm comm
    Signature signature
    Program* program
    char* memory            # as long as its input and its output. Only small messages touch it
    int64_t delay_ns
    SimCall* next           # of its rank

    Call* running           # NULL before it starts, and once it has finished
    int64_t finished_ns

# Rewrites the program, so that it sends the same messages and moves no bytes in memory.
cdef extern void sim_call_prepare(SimCall* call) noexcept nogil
# Starts the call after its delay. The script counts it as unfinished from now on.
cdef extern void sim_call_start(SimCall* call) noexcept nogil
# Tells the script of each call in a rank's list that has just finished or failed.
cdef extern void sim_calls_collect(SimCall* call) noexcept nogil
