# Putting a peer in line to transmit. Being in line with nothing to send is harmless.

from cext.base.list cimport list_append
from cext.core.state cimport Core, Peer


cdef inline void due_control(Core* core, Peer* peer) noexcept nogil:
    if peer.control_due.owner == NULL:
        list_append(&core.control_due, &peer.control_due, peer)


cdef inline void due_ack(Core* core, Peer* peer) noexcept nogil:
    peer.ack_due = True
    due_control(core, peer)


cdef inline void due_probes(Core* core, Peer* peer, int count) noexcept nogil:
    peer.probes_due = max(peer.probes_due, count)
    due_control(core, peer)


cdef inline void due_data(Core* core, Peer* peer) noexcept nogil:
    if peer.data_due.owner == NULL:
        list_append(&core.data_due, &peer.data_due, peer)
