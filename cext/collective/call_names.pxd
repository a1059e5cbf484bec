# Says which call a communicator is in, for stall lines, reports and errors. Nothing here runs while
# calls go well. The engine must be locked.

from cext.base.fault cimport Fault
from cext.collective.comm_state cimport Call, Comm
from cext.core.stats cimport RequestStats
from cext.monitor.group cimport CallName, Group

cdef extern CallName call_name(const Call* call) noexcept nogil
# A communicator's Group.name_call.
cdef extern CallName comm_name_call(const Group* group, const RequestStats* request) noexcept nogil
# Adds to a fault's text which call this rank is in, if it is in any.
cdef extern void comm_add_call_to_fault(const Comm* comm, Fault* fault) noexcept nogil
