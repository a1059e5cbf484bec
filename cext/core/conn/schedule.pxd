# Which of a port's routes have something to transmit, in round-robin order. It is harmless for a
# route to be listed with nothing to send.

from libc.stdint cimport uint32_t, uint64_t

from cext.base.list cimport List, ListNode, list_append, list_remove
from cext.core.conn.route_ends cimport RouteEnds
from cext.core.conn.session cimport Session

cdef struct Schedule:
    List control            # routes that may have a control packet or a hello to send
    List data               # routes that may have a chunk to send
    uint32_t backlogged     # routes that have chunks waiting, whether or not those may go

cdef struct Due:
    # What is due on one route.
    Schedule* schedule
    RouteEnds* ends
    Session* session
    ListNode control_node
    ListNode data_node
    bint hello
    bint welcome
    bint ack
    bint backlogged         # it is counted in the schedule
    int probes
    uint64_t path_probes    # bit i: path i is to be probed


cdef inline void schedule_init(Due* due, Schedule* schedule, RouteEnds* ends) noexcept nogil:
    due.schedule = schedule
    due.ends = ends
    due.session = ends.session


cdef inline void schedule_control(Due* due) noexcept nogil:
    if due.control_node.owner == NULL:
        list_append(&due.schedule.control, &due.control_node, due.ends)


cdef inline void schedule_data(Due* due) noexcept nogil:
    if due.data_node.owner == NULL:
        list_append(&due.schedule.data, &due.data_node, due.ends)


cdef inline void schedule_greeting(Due* due, bint welcome) noexcept nogil:
    due.hello |= not welcome
    due.welcome |= welcome
    schedule_control(due)


cdef inline void schedule_ack(Due* due) noexcept nogil:
    due.ack = True
    schedule_control(due)


cdef inline void schedule_probes(Due* due, int count) noexcept nogil:
    due.probes = max(due.probes, count)
    schedule_control(due)


cdef inline void schedule_path_probes(Due* due, uint64_t paths) noexcept nogil:
    if paths != 0:
        due.path_probes |= paths
        schedule_control(due)


cdef inline void schedule_set_backlogged(Due* due, bint backlogged) noexcept nogil:
    due.schedule.backlogged += backlogged - due.backlogged
    due.backlogged = backlogged


cdef inline void unschedule_control(Due* due) noexcept nogil:
    list_remove(&due.schedule.control, &due.control_node)


cdef inline void unschedule_data(Due* due) noexcept nogil:
    list_remove(&due.schedule.data, &due.data_node)


cdef inline void unschedule_greeting(Due* due, bint welcome) noexcept nogil:
    due.hello &= welcome
    due.welcome &= not welcome


cdef inline void unschedule_ack(Due* due) noexcept nogil:
    due.ack = False


cdef inline bint schedule_take_probe(Due* due) noexcept nogil:
    cdef bint taken = due.probes != 0
    due.probes -= taken
    return taken


cdef inline uint32_t schedule_take_path_probe(Due* due) noexcept nogil:
    # Returns the lowest path that is to be probed. There must be one.
    cdef uint32_t path = 0
    while not (due.path_probes >> path) & 1:
        path += 1
    due.path_probes &= due.path_probes - 1
    return path


cdef inline bint schedule_has_one_sender(const Schedule* schedule) noexcept nogil:
    return schedule.data.first == schedule.data.last
