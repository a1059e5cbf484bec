from libc.stdint cimport uint8_t, uint16_t, uint32_t
from libc.string cimport memcpy, memset
from posix.unistd cimport close, read, write

from cext.core.packet cimport address_is_ipv4
from cext.wire.sockets cimport (
    AF_INET, AF_INET6, AF_NETLINK, SOCK_CLOEXEC, SOCK_DGRAM, SOCK_NONBLOCK, socket)

cdef extern from "<linux/rtnetlink.h>" nogil:
    struct nlmsghdr:
        uint32_t nlmsg_len
        uint16_t nlmsg_type
        uint16_t nlmsg_flags
    struct rtmsg:
        uint8_t rtm_family
        uint8_t rtm_dst_len
        uint8_t rtm_src_len
        uint8_t rtm_type
        unsigned rtm_flags
    struct rtattr:
        uint16_t rta_len
        uint16_t rta_type
    enum:
        NETLINK_ROUTE, NLM_F_REQUEST, RTM_GETROUTE, RTM_NEWROUTE, RTM_F_FIB_MATCH
        RTA_DST, RTA_SRC, RTA_OIF, RTN_LOCAL
    bint RTA_OK(rtattr*, int)
    rtattr* RTA_NEXT(rtattr*, int)
    void* RTA_DATA(rtattr*)

cdef struct RouteMessage:
    nlmsghdr header
    rtmsg route
    char attributes[4096]

cdef enum:
    # What get_route returns if not an interface's index.
    NO_ROUTE = -1
    THIS_HOST = -2
    MULTIPATH = 0


cdef void add_attribute(
    RouteMessage* message, int kind, const void* value, size_t size,
) noexcept nogil:
    cdef rtattr* attribute = <rtattr*>(<char*>message + message.header.nlmsg_len)
    attribute.rta_type = kind
    attribute.rta_len = sizeof(rtattr) + size
    memcpy(RTA_DATA(attribute), value, size)
    message.header.nlmsg_len += attribute.rta_len


cdef int get_route(int fd, const Address* to, const Address* source, int oif) noexcept nogil:
    # The interface that `ip route get TO [from SOURCE] [oif OIF] fibmatch` would show.
    cdef RouteMessage message
    cdef int size = 4 if address_is_ipv4(to) else 16
    memset(&message, 0, sizeof(nlmsghdr) + sizeof(rtmsg))
    message.header.nlmsg_len = sizeof(nlmsghdr) + sizeof(rtmsg)
    message.header.nlmsg_type = RTM_GETROUTE
    message.header.nlmsg_flags = NLM_F_REQUEST
    message.route.rtm_family = AF_INET if size == 4 else AF_INET6
    message.route.rtm_flags = RTM_F_FIB_MATCH
    message.route.rtm_dst_len = 8 * size
    add_attribute(&message, RTA_DST, <const uint8_t*>to.ip + 16 - size, size)
    if source != NULL:
        message.route.rtm_src_len = 8 * size
        add_attribute(&message, RTA_SRC, <const uint8_t*>source.ip + 16 - size, size)
    if oif != 0:
        add_attribute(&message, RTA_OIF, &oif, sizeof(oif))
    # The kernel has replied by the time that `write` returns.
    if write(fd, &message, message.header.nlmsg_len) < 0:
        return NO_ROUTE
    cdef int left = read(fd, &message, sizeof(message)) - sizeof(nlmsghdr) - sizeof(rtmsg)
    if left < 0 or message.header.nlmsg_type != RTM_NEWROUTE:
        return NO_ROUTE
    if message.route.rtm_type == RTN_LOCAL:
        return THIS_HOST
    cdef rtattr* attribute = <rtattr*>message.attributes
    while RTA_OK(attribute, left):
        if attribute.rta_type == RTA_OIF:
            return (<int*>RTA_DATA(attribute))[0]
        attribute = RTA_NEXT(attribute, left)
    return MULTIPATH


cdef public int udp_classify_route(
    const Address* source, int interface, const Address* to,
) noexcept nogil:
    cdef int fd = socket(AF_NETLINK, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, NETLINK_ROUTE)
    cdef int preferred = get_route(fd, to, source, 0)
    cdef int route = ROUTE_DEFAULT
    if preferred >= 0 and preferred != interface:
        # Given a source, IPv6 takes the interface as a mere preference.
        if get_route(fd, to, source if address_is_ipv4(to) else NULL, interface) >= 0:
            route = ROUTE_IF_NAMED
        else:
            route = ROUTE_ELSEWHERE
    close(fd)
    return route
