from libc.stdint cimport uint64_t
from libc.string cimport memset
from posix.ioctl cimport ioctl

from cext.base.check cimport check
from cext.base.log cimport LOG_WARN, log_write
from cext.core.api cimport TX_QUEUE_MAX, core_departed
from cext.core.packet cimport PATHS_MAX
from cext.wire.sockets cimport (
    CMSG_DATA, CMSG_FIRSTHDR, CMSG_NXTHDR, MSG_ERRQUEUE, SO_TIMESTAMPING, SOL_SOCKET, cmsghdr,
    epoll_event, epoll_wait, msghdr, recvmsg)
from cext.wire.udp.udp_state cimport RECEIVE_FD_TAG, Departure, timestamp_ns

cdef extern from "<linux/sockios.h>" nogil:
    enum:
        SIOCOUTQ

cdef enum:
    OVERDUE_NS = 5000000    # while timestamps are coming, a send waits this long for its own
    MISSES_MAX = 16         # missed timestamps, net of those that came, show that there are none


cdef void report_departure(
    Udp* udp, Core* core, Departure* departure, int64_t left_ns,
) noexcept nogil:
    cdef uint32_t chunk
    check(departure.sent_ns != 0, "a send is reported to have left only once")
    for chunk in range(departure.chunks):
        core_departed(core, udp.wire.port, departure.ticket + chunk, left_ns, 0)
    departure.sent_ns = 0
    while (udp.departure_first != udp.departure_next
           and udp.departures[udp.departure_first % TX_QUEUE_MAX].sent_ns == 0):
        udp.departure_first += 1


cdef public void udp_track_departure(
    Udp* udp, Core* core, const Packet* first, uint32_t chunks, int64_t sent_ns,
) noexcept nogil:
    cdef Departure* departure = &udp.departures[udp.departure_next % TX_QUEUE_MAX]
    if udp.departure_next - udp.departure_first == TX_QUEUE_MAX:
        report_departure(udp, core, departure, sent_ns)
    udp.departure_next += 1
    departure.sent_ns = sent_ns
    departure.ticket = first.ticket
    departure.chunks = chunks
    departure.path = first.path


cdef Departure* oldest_on_path(Udp* udp, uint32_t path) noexcept nogil:
    cdef uint32_t index = udp.departure_first
    cdef Departure* departure
    while index != udp.departure_next:
        departure = &udp.departures[index % TX_QUEUE_MAX]
        if departure.sent_ns != 0 and departure.path == path:
            return departure
        index += 1
    return NULL


cdef bint read_timestamp(
    Udp* udp, Core* core, uint32_t path, int64_t wall_offset_ns,
) noexcept nogil:
    cdef uint64_t ancillary[32]
    cdef msghdr message
    memset(&message, 0, sizeof(message))
    message.msg_control = ancillary
    message.msg_controllen = sizeof(ancillary)
    if recvmsg(udp.send_fds[path], &message, MSG_ERRQUEUE) < 0:
        return False
    cdef cmsghdr* cmsg = CMSG_FIRSTHDR(&message)
    while cmsg != NULL and (cmsg.cmsg_level != SOL_SOCKET or cmsg.cmsg_type != SO_TIMESTAMPING):
        cmsg = CMSG_NXTHDR(&message, cmsg)
    cdef Departure* departure = oldest_on_path(udp, path)
    if cmsg != NULL and departure != NULL:
        udp.timestamps_missed = max(udp.timestamps_missed - 1, -MISSES_MAX)
        report_departure(udp, core, departure, timestamp_ns(core, CMSG_DATA(cmsg), wall_offset_ns))
    return True


cdef bint expire_oldest(Udp* udp, Core* core, int64_t wall_offset_ns) noexcept nogil:
    # Stops waiting for the oldest send's timestamp if its socket's queue is empty. Returns whether
    # it did.
    cdef Departure* oldest = &udp.departures[udp.departure_first % TX_QUEUE_MAX]
    cdef int queued = 1
    if udp.departure_first == udp.departure_next or (
            udp.timestamps_missed < 0 and core.now_ns - oldest.sent_ns < OVERDUE_NS):
        return False
    ioctl(udp.send_fds[oldest.path], SIOCOUTQ, &queued)
    if queued != 0:
        return False
    if not read_timestamp(udp, core, oldest.path, wall_offset_ns):
        udp.timestamps_missed += 1
        report_departure(udp, core, oldest, oldest.sent_ns)
    return True


cdef public int udp_collect_departures(Udp* udp, Core* core, int64_t wall_offset_ns) noexcept nogil:
    cdef epoll_event events[PATHS_MAX + 1]
    cdef uint32_t path
    cdef int count = 0
    cdef int i
    for i in range(epoll_wait(udp.epoll_fd, events, PATHS_MAX + 1, 0)):
        path = events[i].data.u32
        while path != RECEIVE_FD_TAG and read_timestamp(udp, core, path, wall_offset_ns):
            count += 1
            if oldest_on_path(udp, path) == NULL:
                break
    while expire_oldest(udp, core, wall_offset_ns):
        count += 1
    if udp.timestamps_missed > MISSES_MAX and udp.departure_first == udp.departure_next:
        udp.timestamping = False
        log_write(
            LOG_WARN,
            "%s gives no transmit timestamps, so only the window limits this host's own queue",
            udp.wire.config.name)
    return count
