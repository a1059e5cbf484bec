# The life of one rank's communicator: joining the other ranks, accepting their flows, and leaving.
# A rank that leaves in good order fails only the collectives and messages that need it.
#
# comm_state.pxd lists this folder's modules. Call everything here but comm_init and comm_free with
# the engine locked.

from cext.base.fault cimport Fault
from cext.core.api cimport Core
from cext.core.packet cimport Handle
from cext.collective.call cimport comm_abort  # no-cython-lint: part of this interface
from cext.collective.comm_state cimport Call, Comm  # no-cython-lint: part of this interface

# Returns False if there is no memory. Call comm_free even then.
cdef extern bint comm_init(Comm* comm, int rank, int size) noexcept nogil
cdef extern void comm_free(Comm* comm) noexcept nogil
# Makes the listener whose handle the other ranks need.
cdef extern int comm_listen(Core* core, Comm* comm, Handle* handle, Fault* fault) noexcept nogil
# Starts to accept flows, and to open those that carry signatures. `handles` must outlive `comm`.
cdef extern void comm_join(Core* core, Comm* comm, const Handle* handles) noexcept nogil
# Whether the flows that carry signatures are there, or the communicator has failed.
cdef extern bint comm_joined(Core* core, void* comm) noexcept nogil
# Ends every call and flow, and starts to say goodbye to the ranks that had no flow with this one.
cdef extern void comm_leave(Core* core, Comm* comm) noexcept nogil
# Whether every goodbye has arrived or failed.
cdef extern bint comm_has_left(Core* core, void* comm) noexcept nogil
# Closes the flows that carry the goodbyes.
cdef extern void comm_close(Core* core, Comm* comm) noexcept nogil
