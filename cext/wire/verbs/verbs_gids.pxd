# A port's GID table, which may have holes: containers see only their own entries.

from cext.base.fault cimport Fault
from cext.core.packet cimport Address
from cext.wire.interface cimport WireOptions
from cext.wire.verbs.verbs_port cimport Port

cdef struct Gid:
    int index
    Address address         # `port` is 0
    int roce_version        # 0 on InfiniBand
    char interface[16]

# Reads one entry of the table. Returns False if it is a hole.
cdef extern bint gid_read(const Port* port, int index, Gid* gid) noexcept nogil
# Finds the GID that the settings name, or else the best one that they allow.
cdef extern int gid_choose(
    const Port* port, const WireOptions* options, Gid* gid, Fault* fault) noexcept nogil
# Given the chosen GID in gids[0], adds those that may stand in for it as a packet's source: RoCEv2,
# on the same interface and subnet. Returns how many there are in all, at most `limit`.
cdef extern int gid_add_siblings(
    const Port* port, const WireOptions* options, Gid* gids, int limit) noexcept nogil
# Finds each GID's present index, or -1 if it is gone. Returns whether any changed.
cdef extern bint gid_update_indexes(const Port* port, Gid* gids, int count) noexcept nogil
# Whether the GID's interface is a bond (LAG), or a VLAN on one.
cdef extern bint gid_is_bonded(const Gid* gid) noexcept nogil
# Whether a shell pattern matches anything.
cdef extern bint any_file_matches(const char* pattern) noexcept nogil


cdef inline bint gid_is_link_local(const Gid* gid) noexcept nogil:
    return gid.roce_version != 0 and gid.address.ip[0] == 0xfe and gid.address.ip[1] >> 6 == 2
