from libc.stdint cimport uint8_t
from libc.stdio cimport snprintf
from libc.string cimport memcmp, memcpy, memset, strcmp, strstr

from cext.base.fault cimport E_DEVICE, OK, fault_set
from cext.core.packet cimport address_is_ipv4
from cext.wire.interface cimport options_allow, sysfs_read
from cext.wire.sockets cimport (
    AF_INET, AF_INET6, address_from_socket, freeifaddrs, getifaddrs, ifaddrs)
from cext.wire.verbs.verbs cimport ibv_gid

cdef extern from "<glob.h>" nogil:
    ctypedef struct glob_t:
        pass
    int glob(const char*, int, void*, glob_t*)
    void globfree(glob_t*)

cdef enum:
    GIDS_MAX = 256      # an address handle has one byte for the index


cdef int table_length(const Port* port) noexcept nogil:
    return min(port.attr.gid_tbl_len, <int>GIDS_MAX)


cdef bint is_hole(const uint8_t* raw) noexcept nogil:
    # Drivers leave free entries as zeros, or as the bare link-local prefix.
    cdef int i
    for i in range(2, 16):
        if raw[i] != 0:
            return False
    return True


cdef public bint gid_read(const Port* port, int index, Gid* gid) noexcept nogil:
    cdef ibv_gid entry
    cdef char kind[16]
    memset(gid, 0, sizeof(Gid))
    if index >= table_length(port):
        return False
    if port.verbs.query_gid(port.context, port.number, index, &entry) != 0 or is_hole(entry.raw):
        return False
    gid.index = index
    memcpy(gid.address.ip, entry.raw, 16)
    if not port.is_ethernet:
        gid.address.lid = port.attr.lid
        return True
    if not sysfs_read(
            kind, sizeof(kind), "/sys/class/infiniband/%s/ports/%d/gid_attrs/types/%d",
            port.name, port.number, index):
        return False
    gid.roce_version = 2 if strstr(kind, "v2") != NULL else 1
    if not sysfs_read(
            gid.interface, sizeof(gid.interface),
            "/sys/class/infiniband/%s/ports/%d/gid_attrs/ndevs/%d", port.name, port.number, index):
        gid.interface[0] = 0
    return True


cdef int preference(const Gid* gid, const WireOptions* options) noexcept nogil:
    # Higher is better: IPv4, then IPv6, then link-local. It is 0 if the settings rule it out.
    cdef int family = AF_INET if address_is_ipv4(&gid.address) else AF_INET6
    if gid.roce_version != options.roce_version or not options_allow(options, &gid.address):
        return 0
    if options.rdma_family != 0 and options.rdma_family != family:
        return 0
    if gid_is_link_local(gid):
        return 1
    return 3 if family == AF_INET else 2


cdef public int gid_choose(
    const Port* port, const WireOptions* options, Gid* gid, Fault* fault,
) noexcept nogil:
    cdef Gid candidate
    cdef int best = 0
    cdef int index = options.gid_index if port.is_ethernet else 0
    cdef const char* family = ""
    cdef const char* within = ""
    if index >= 0:
        if gid_read(port, index, gid):
            return OK
        return fault_set(
            fault, E_DEVICE, "%s:%d has no GID at index %d; unset UCCL_PY_GID_INDEX and "
            "NCCL_IB_GID_INDEX to have one chosen", port.name, port.number, index)
    for index in range(table_length(port)):
        if gid_read(port, index, &candidate) and preference(&candidate, options) > best:
            best = preference(&candidate, options)
            gid[0] = candidate
    if best > 0:
        return OK
    if options.rdma_family == AF_INET:
        family = " IPv4"
    elif options.rdma_family == AF_INET6:
        family = " IPv6"
    if options.range_bits > 0:
        within = " in the address range that is set"
    return fault_set(
        fault, E_DEVICE, "%s:%d has no RoCEv%d%s GID%s; give its interface such an address "
        "(`ibv_devinfo -v` lists the GIDs)",
        port.name, port.number, options.roce_version, family, within)


cdef void find_netmask(const Gid* gid, Address* mask) noexcept nogil:
    # The mask is all ones if no interface has the GID's address.
    cdef int family = AF_INET if address_is_ipv4(&gid.address) else AF_INET6
    cdef Address address
    cdef ifaddrs* entries
    memset(mask, 0xff, sizeof(Address))
    if getifaddrs(&entries) != 0:
        return
    cdef const ifaddrs* entry = entries
    while entry != NULL:
        if (entry.ifa_addr != NULL and entry.ifa_netmask != NULL
                and entry.ifa_addr.sa_family == family):
            address_from_socket(&address, entry.ifa_addr)
            if memcmp(address.ip, gid.address.ip, 16) == 0:
                address_from_socket(mask, entry.ifa_netmask)
                break
        entry = entry.ifa_next
    freeifaddrs(entries)


cdef bint same_interface_and_version(const Gid* a, const Gid* b) noexcept nogil:
    return a.roce_version == b.roce_version and strcmp(a.interface, b.interface) == 0


cdef bint same_subnet(const Gid* a, const Gid* b, const Address* mask) noexcept nogil:
    cdef int i
    for i in range(16):
        if (a.address.ip[i] ^ b.address.ip[i]) & mask.ip[i]:
            return False
    return True


cdef public int gid_add_siblings(
    const Port* port, const WireOptions* options, Gid* gids, int limit,
) noexcept nogil:
    cdef Address mask
    cdef Gid gid
    cdef int index
    cdef int count = 1
    if options.gid_index >= 0 or gids.roce_version != 2:
        return count
    find_netmask(gids, &mask)
    for index in range(table_length(port)):
        if (count < limit and index != gids.index and gid_read(port, index, &gid)
                and same_interface_and_version(&gid, gids) and same_subnet(&gid, gids, &mask)
                and preference(&gid, options) == preference(gids, options)):
            gids[count] = gid
            count += 1
    return count


cdef public bint gid_update_indexes(const Port* port, Gid* gids, int count) noexcept nogil:
    cdef Gid table[GIDS_MAX]
    cdef int entries = 0
    cdef bint changed = False
    cdef int i, j, index
    for index in range(table_length(port)):
        entries += gid_read(port, index, &table[entries])
    for i in range(count):
        index = -1
        for j in range(entries):
            if (same_interface_and_version(&table[j], &gids[i])
                    and memcmp(table[j].address.ip, gids[i].address.ip, 16) == 0):
                index = table[j].index
                break
        changed = changed or index != gids[i].index
        gids[i].index = index
    return changed


cdef public bint any_file_matches(const char* pattern) noexcept nogil:
    cdef glob_t matches
    cdef bint found = glob(pattern, 0, NULL, &matches) == 0
    globfree(&matches)
    return found


cdef public bint gid_is_bonded(const Gid* gid) noexcept nogil:
    cdef char own[64]
    cdef char below[64]
    snprintf(own, sizeof(own), "/sys/class/net/%s/bonding", gid.interface)
    snprintf(below, sizeof(below), "/sys/class/net/%s/lower_*/bonding", gid.interface)
    return any_file_matches(own) or any_file_matches(below)
