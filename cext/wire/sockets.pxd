# The parts of Linux's socket interface that the wires use, and its calls that wait on descriptors.

from libc.stdint cimport uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset
from posix.time cimport timespec
from posix.uio cimport iovec

from cext.core.packet cimport Address, address_is_ipv4

cdef extern from "<sys/socket.h>" nogil:
    ctypedef unsigned socklen_t
    struct sockaddr:
        int sa_family
    struct msghdr:
        void* msg_name
        socklen_t msg_namelen
        iovec* msg_iov
        size_t msg_iovlen
        void* msg_control
        size_t msg_controllen
        int msg_flags
    struct mmsghdr:
        msghdr msg_hdr
        unsigned msg_len
    struct cmsghdr:
        size_t cmsg_len
        int cmsg_level
        int cmsg_type
    enum:
        AF_INET, AF_INET6, SOCK_DGRAM, SOCK_NONBLOCK, SOCK_CLOEXEC, SOL_SOCKET, SO_RCVBUF
        SO_RCVBUFFORCE, SO_SNDBUF, SO_TIMESTAMPNS, SO_TIMESTAMPING, MSG_ERRQUEUE, AF_NETLINK
        SO_BINDTODEVICE, SO_REUSEPORT, AF_UNIX, SOCK_SEQPACKET, SO_PEERCRED, SCM_RIGHTS
        MSG_NOSIGNAL, MSG_CMSG_CLOEXEC, MSG_CTRUNC
    struct ucred:
        int pid
        unsigned uid
    int socket(int, int, int)
    int bind(int, const sockaddr*, socklen_t)
    int listen(int, int)
    int accept4(int, sockaddr*, socklen_t*, int)
    int connect(int, const sockaddr*, socklen_t)
    ssize_t send(int, const void*, size_t, int)
    ssize_t recv(int, void*, size_t, int)
    int getsockname(int, sockaddr*, socklen_t*)
    int setsockopt(int, int, int, const void*, socklen_t)
    int getsockopt(int, int, int, void*, socklen_t*)
    ssize_t sendmsg(int, const msghdr*, int)
    ssize_t recvmsg(int, msghdr*, int)
    int recvmmsg(int, mmsghdr*, unsigned, int, timespec*)
    cmsghdr* CMSG_FIRSTHDR(msghdr*)
    cmsghdr* CMSG_NXTHDR(msghdr*, cmsghdr*)
    unsigned char* CMSG_DATA(cmsghdr*)
    size_t CMSG_LEN(size_t)
    size_t CMSG_SPACE(size_t)

cdef extern from "<sys/un.h>" nogil:
    struct sockaddr_un:
        int sun_family
        char sun_path[108]

cdef extern from "<netinet/in.h>" nogil:
    struct in_addr:
        pass
    struct in_pktinfo:
        in_addr ipi_spec_dst
    struct in6_addr:
        pass
    struct sockaddr_in:
        int sin_family
        uint16_t sin_port
        in_addr sin_addr
    struct sockaddr_in6:
        int sin6_family
        uint16_t sin6_port
        in6_addr sin6_addr
    enum:
        IPPROTO_IP, IPPROTO_IPV6, IPPROTO_UDP, IP_TOS, IP_RECVTOS, IP_MTU_DISCOVER, IP_PMTUDISC_DO
        IPV6_TCLASS, IPV6_RECVTCLASS, IPV6_MTU_DISCOVER, IPV6_PMTUDISC_DO, IP_PKTINFO
    uint16_t htons(uint16_t)
    uint16_t ntohs(uint16_t)

# Linux's own numbers, which older C libraries lack.
cdef enum:
    UDP_SEGMENT = 103
    UDP_GRO = 104

cdef extern from "<arpa/inet.h>" nogil:
    const char* inet_ntop(int, const void*, char*, socklen_t)
    int inet_pton(int, const char*, void*)

cdef extern from "<ifaddrs.h>" nogil:
    struct ifaddrs:
        ifaddrs* ifa_next
        char* ifa_name
        unsigned ifa_flags
        sockaddr* ifa_addr
        sockaddr* ifa_netmask
    int getifaddrs(ifaddrs**)
    void freeifaddrs(ifaddrs*)

cdef extern from "<sys/epoll.h>" nogil:
    ctypedef union epoll_data_t:
        uint32_t u32
        void* ptr
    struct epoll_event:
        uint32_t events
        epoll_data_t data
    enum:
        EPOLLIN, EPOLL_CLOEXEC, EPOLL_CTL_ADD, EPOLL_CTL_DEL
    int epoll_create1(int)
    int epoll_ctl(int, int, int, epoll_event*)
    int epoll_wait(int, epoll_event*, int, int)

cdef extern from "<poll.h>" nogil:
    enum:
        POLLIN
    struct pollfd:
        int fd
        short events, revents
    int poll(pollfd*, int, int)
    int ppoll(pollfd*, unsigned long, const timespec*, const void*)

cdef extern from "<sys/eventfd.h>" nogil:
    enum:
        EFD_CLOEXEC, EFD_NONBLOCK
    int eventfd(unsigned int, int)
    int eventfd_read(int, uint64_t*)
    int eventfd_write(int, uint64_t)

cdef union SocketAddress:
    sockaddr any
    sockaddr_in v4
    sockaddr_in6 v6


cdef inline void address_from_socket(Address* address, const sockaddr* source) noexcept nogil:
    cdef const SocketAddress* either = <const SocketAddress*>source
    memset(address, 0, sizeof(Address))
    if source.sa_family == AF_INET:
        address.ip[10] = address.ip[11] = 0xff
        memcpy(address.ip + 12, &either.v4.sin_addr, 4)
        address.port = ntohs(either.v4.sin_port)
    else:
        memcpy(address.ip, &either.v6.sin6_addr, 16)
        address.port = ntohs(either.v6.sin6_port)


cdef inline socklen_t address_to_socket(
    const Address* address, SocketAddress* target,
) noexcept nogil:
    memset(target, 0, sizeof(SocketAddress))
    if address_is_ipv4(address):
        target.v4.sin_family = AF_INET
        target.v4.sin_port = htons(address.port)
        memcpy(&target.v4.sin_addr, <const uint8_t*>address.ip + 12, 4)
        return sizeof(sockaddr_in)
    target.v6.sin6_family = AF_INET6
    target.v6.sin6_port = htons(address.port)
    memcpy(&target.v6.sin6_addr, <const uint8_t*>address.ip, 16)
    return sizeof(sockaddr_in6)


cdef inline bint socket_set(int fd, int level, int option, int value) noexcept nogil:
    return setsockopt(fd, level, option, &value, sizeof(value)) == 0
