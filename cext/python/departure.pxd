# How a rank leaves a communicator, when it closes it or exits with it open. This uses no Python,
# because the interpreter has gone by the time that exit handlers run.

from cext.base.list cimport ListNode
from cext.collective.comm cimport Comm
from cext.engine.engine cimport Engine

cdef struct Departure:
    Engine* engine
    Comm* comm
    ListNode node

# Ends the communicator's calls and flows, and waits briefly until the other ranks know of it. Call
# it with the engine unlocked.
cdef extern void depart(Engine* engine, Comm* comm) noexcept nogil

# Call these two with the GIL held, which guards the list of departures.

# Makes the process depart from `comm` when it exits. `departure` must stay in place until then.
cdef extern void depart_at_exit(Departure* departure, Engine* engine, Comm* comm) noexcept nogil
# Undoes depart_at_exit, if that was called.
cdef extern void departure_cancel(Departure* departure) noexcept nogil
