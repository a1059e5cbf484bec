from libc.stdint cimport uint32_t
from libc.stdio cimport snprintf

from cext.core.stats cimport (
    WAIT_ARRIVAL, WAIT_BUFFER, WAIT_CREDIT, WAIT_DELIVERY, WAIT_HELLO, WAIT_MESSAGE, WAIT_NONE,
    WAIT_PIPE)
from cext.monitor.group cimport CALL_TEXT_BYTES, call_name_format
from cext.monitor.snapshot cimport PeerView, Wait, is_silent, wait_weight
from cext.wire.interface cimport ADDRESS_TEXT_BYTES, address_format

cdef enum:
    RANK_TEXT_BYTES = 32


cdef const char* explanation(const Snapshot* snapshot, const PeerView* peer) noexcept nogil:
    cdef int kind = peer.wait.kind
    if snapshot.device_error[0] != 0:
        return snapshot.device_error
    if not peer.stats.established:
        return (
            "it has never answered. Check that it is running, and that both ends use devices on "
            "one network")
    if is_silent(peer):
        return "it is silent: its process is stopped or dead, or its link is down"
    if kind == WAIT_MESSAGE and peer.wait.early:
        return (
            "it answers, but its program has not sent the message. Nor has this rank sent any, so "
            "its own GPU may be the slow one")
    if kind == WAIT_MESSAGE:
        return "it answers, but its program has not sent the message. It is slow, not failed"
    if kind == WAIT_BUFFER:
        return "it answers, but its program has not posted a buffer. It is slow, not failed"
    if kind == WAIT_CREDIT:
        return "it answers, but grants no credit: other senders or more urgent messages have it all"
    if kind == WAIT_PIPE:
        return "it answers, but no queue pair to it can be connected; see both logs"
    if kind == WAIT_DELIVERY or kind == WAIT_ARRIVAL:
        return (
            "it answers, but the data does not get through. A link may be dropping large packets: "
            "check its MTU")
    return "it answers, but has not accepted the flow"


cdef inline int severity(const PeerView* peer) noexcept nogil:
    if is_silent(peer):
        return STALL_SILENT_PEER
    return STALL_TRANSPORT if peer.wait.kind >= WAIT_CREDIT else STALL_APPLICATION


cdef void describe_request(const Wait* wait, char* text) noexcept nogil:
    if wait.group.call.call != NULL:
        call_name_format(&wait.group.call, wait.group.name, text)
    elif wait.kind == WAIT_HELLO:
        snprintf(text, CALL_TEXT_BYTES, "a new flow")
    else:
        snprintf(
            text, CALL_TEXT_BYTES,
            'a %s %llu bytes (tag %llu in group "%s")' if wait.group.name[0] != 0
            else "a %s %llu bytes (tag %llu)",
            <const char*>"receive of up to" if wait.kind in (WAIT_MESSAGE, WAIT_ARRIVAL)
            else <const char*>"send of",
            <unsigned long long>wait.length, <unsigned long long>wait.tag, wait.group.name)


cdef public int stall_line(
    const Origin* origin, const Snapshot* snapshot, int64_t least_ns, char* text, size_t room,
) noexcept nogil:
    cdef const PeerView* worst = NULL
    cdef const PeerView* peer
    cdef char address[ADDRESS_TEXT_BYTES]
    cdef char subject[CALL_TEXT_BYTES]
    cdef char own_rank[RANK_TEXT_BYTES]
    cdef char peer_rank[RANK_TEXT_BYTES]
    cdef char others[64]
    cdef uint32_t slot, stalled = 0
    for slot in range(snapshot.peer_slots):
        peer = &snapshot.peers[slot]
        if peer.wait.kind == WAIT_NONE or peer.wait.waited_ns < least_ns:
            continue
        stalled += 1
        if worst == NULL or severity(peer) > severity(worst) or (
                severity(peer) == severity(worst)
                and wait_weight(&peer.wait) > wait_weight(&worst.wait)):
            worst = peer
    if worst == NULL:
        return STALL_NONE
    address_format(&worst.stats.address, address)
    describe_request(&worst.wait, subject)
    # Ranks are those in the group, if it knows them. Otherwise ours is the launcher's.
    cdef bint has_ranks = worst.wait.group.size != 0
    cdef long rank = worst.wait.group.rank if has_ranks else origin.rank
    snprintf(own_rank, RANK_TEXT_BYTES, " on rank %ld" if rank >= 0 else "", rank)
    snprintf(peer_rank, RANK_TEXT_BYTES, "rank %d at " if has_ranks else "", worst.wait.peer_rank)
    snprintf(
        others, sizeof(others), ". Requests also wait for %u more peers" if stalled > 2 else
        ". Requests also wait for one more peer" if stalled == 2 else "", stalled - 1)
    snprintf(
        text, room, "%s: %s%s has waited %lld s for %s%s (%s): %s%s", origin.name, subject,
        own_rank, <long long>((worst.wait.waited_ns + 500000000) // 1000000000), peer_rank,
        worst.stats.name, address, explanation(snapshot, worst), others)
    return severity(worst)
