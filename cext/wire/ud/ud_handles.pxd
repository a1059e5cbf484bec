# Address handles. Each function but the first may block, on RoCE for a second.

from libc.stdint cimport uint32_t

from cext.core.packet cimport Address
from cext.wire.ud.ud_state cimport HandleSet, Resolver, Ud
from cext.wire.verbs.verbs cimport ibv_ah_attr

cdef extern void handles_describe(
    const Ud* ud, const Address* address, int gid_index, int traffic_class, uint32_t label,
    ibv_ah_attr* attributes) noexcept nogil
# Makes those that the resolver's route wants next: its first path's, or else the rest. Returns 0 or
# an errno.
cdef extern int handles_make(const Resolver* resolver) noexcept nogil
cdef extern void handles_destroy(Ud* ud, HandleSet* handles) noexcept nogil
