from cext.core.deadlines cimport deadlines_update_all
from cext.core.sending cimport next_stripe, schedule_backlog


cdef public void carrier_choose(State* state, Peer* peer) noexcept nogil:
    # A send can succeed once the peer's NIC has its last chunk. A Close must not overtake that.
    cdef bint frames_by_mailbox = peer.by_mailbox and (
        peer.sequence.acknowledged == peer.sequence.next)
    control_tx_move(&peer.control_tx, &peer.mailbox.due if frames_by_mailbox else &peer.lead.due)
    if peer.control_tx.unsent.first != NULL:
        schedule_control(peer.control_tx.due)


cdef public void carrier_set_mailbox(State* state, Peer* peer, bint by_mailbox) noexcept nogil:
    cdef Route* route = next_stripe(peer, NULL)
    state.peers_by_mailbox += by_mailbox - peer.by_mailbox
    peer.by_mailbox = by_mailbox
    peer.tried_mailbox = True
    while route != NULL:
        allowance_set_backlog(&route.allowance, route_backlog(peer))
        schedule_set_backlogged(&route.due, False)
        schedule_probes(&route.due, 1)      # it tells of our demand, and its ACK of our credit
        route = next_stripe(peer, route)
    carrier_choose(state, peer)
    schedule_backlog(&state.core, peer, 0)
    deadlines_update_all(state, peer)
