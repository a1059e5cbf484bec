from libc.errno cimport EADDRNOTAVAIL, EINVAL, errno
from libc.stdint cimport uint32_t
from libc.string cimport memcpy, memset

from cext.core.packet cimport Address
from cext.core.pipe.commands cimport FLOW_LABEL_MAX
from cext.wire.ud.ud_state cimport HandleSet, Resolver, Ud
from cext.wire.verbs.verbs cimport ibv_ah, ibv_ah_attr


cdef public void handles_describe(
    const Ud* ud, const Address* address, int gid_index, int traffic_class, uint32_t label,
    ibv_ah_attr* attributes,
) noexcept nogil:
    memset(attributes, 0, sizeof(ibv_ah_attr))
    attributes.port_num = ud.port.number
    attributes.sl = ud.service_level
    attributes.dlid = address.lid
    attributes.is_global = ud.port.needs_gids
    memcpy(attributes.grh.dgid.raw, address.ip, 16)
    attributes.grh.sgid_index = gid_index
    attributes.grh.hop_limit = 255
    attributes.grh.traffic_class = traffic_class
    attributes.grh.flow_label = label


cdef ibv_ah* create_handle(const Resolver* resolver, int index) noexcept nogil:
    cdef const Ud* ud = resolver.ud
    cdef int path = index // ud.classes
    cdef int source = resolver.gid_indexes[path % ud.source_count]
    cdef ibv_ah_attr attributes
    # Engines that share a NIC start from different labels, so that they do not share paths too.
    handles_describe(
        ud, &resolver.route.address, source if source >= 0 else resolver.gid_indexes[0],
        ud.data_class if index % ud.classes else ud.control_class,
        1 + (ud.wire.config.address.port * 67 + path) % FLOW_LABEL_MAX, &attributes)
    return ud.port.verbs.create_ah(ud.port.domain, &attributes)


cdef public int handles_make(const Resolver* resolver) noexcept nogil:
    cdef HandleSet* handles = resolver.route.making
    cdef int wanted = resolver.ud.classes * (resolver.ud.handles if handles.made != 0 else 1)
    if resolver.gid_indexes[0] < 0:
        return EADDRNOTAVAIL
    while handles.made < wanted:
        handles.handles[handles.made] = create_handle(resolver, handles.made)
        if handles.handles[handles.made] == NULL:
            return errno or EINVAL      # some providers fail without setting it
        handles.made += 1
    return 0


cdef public void handles_destroy(Ud* ud, HandleSet* handles) noexcept nogil:
    while handles.made > 0:
        handles.made -= 1
        ud.port.verbs.destroy_ah(handles.handles[handles.made])
