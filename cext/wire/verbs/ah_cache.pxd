# The cache of address handles (AHs) for UD sends.
#
# An entry is made when a remote port is first sent to. It lasts as long as the cache, because
# routes keep pointers to it. Its AHs are replaced when one of our GIDs changes its index, and when
# nothing reaches the peer any more, since on RoCE an AH holds the next hop's MAC address. Creating
# an AH can block for a second, so a resolver thread does it while control packets wait in the
# entry's backlog.

from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.string cimport memcpy

from cext.base.check cimport check
from cext.base.list cimport List, ListNode
from cext.core.api cimport Packet
from cext.core.packet cimport PACKET_BYTES_MIN, PATHS_MAX, Address
from cext.wire.verbs.control_thread cimport (
    PRIORITY_BACKGROUND, ControlThread, WorkItem, control_thread_submit)
from cext.wire.verbs.verbs cimport ibv_ah

cdef enum:
    AH_BUCKETS = 1024           # of the hash table; chains stay short up to thousands of NICs

cdef struct QueuedPacket:
    # A control packet that waits for its AH.
    ListNode node
    uint32_t remote_qpn
    uint32_t path
    uint32_t length
    char bytes[PACKET_BYTES_MIN]

cdef struct AhSet:
    # The AHs from one resolution of an address. A NIC may read an AH until the send that uses it
    # completes, so the set is destroyed only when its last reference has gone.
    WorkItem work               # destroys the AHs

    # Written by the thread that is creating or destroying the AHs
    int64_t gid_epoch           # ControlThread.gid_epoch when the first was created
    int count
    ibv_ah* ahs[2 * PATHS_MAX]  # for each path, one for each traffic class: control, then data

    # The data path's
    ListNode node               # in AhCache.sets
    uint32_t paths              # how many paths' AHs may be used
    uint32_t references         # one from its entry, and one from each send that is inflight

cdef struct AhEntry:
    # One remote port, which all the peers behind it share.
    WorkItem work               # creates AHs
    Address address             # `port` is unused

    # The resolver thread's while `work` is pending
    AhSet* resolving            # a new set, or `current` if that still lacks paths
    int gid_indexes[PATHS_MAX]  # a copy of the source GIDs' indexes
    int error                   # the errno of the last attempt, or 0

    # The data path's
    AhSet* current              # NULL until an attempt has succeeded
    int64_t resolved_ns
    AhEntry* next_in_bucket
    ListNode sendable           # in AhCache.sendable
    List backlog                # of QueuedPacket
    int backlog_length
    bint is_needed              # by more than a trial of whether the two ports connect
    bint has_warned             # since it last had AHs
    int failures                # attempts that have failed in a row
    int64_t retry_ns            # no attempt starts before this

cdef struct AhCache:
    # The owner sets these before the first use.
    ControlThread* control
    uint64_t* send_errors       # counts the packets that are dropped for want of an AH
    const Address* address      # of this port
    uint32_t local_qpn          # decides the first flow label
    int paths                   # path p has its own flow label, and source GID p % source_count
    int classes                 # AHs for each path: 2 if chunks have their own traffic class, or 1
    int control_class
    int data_class

    AhEntry* buckets[AH_BUCKETS]
    List sets
    List sendable               # entries that have both usable AHs and a backlog

# Returns the AHs for the packet's destination. If there are none yet, it starts to resolve the
# address, queues or drops the packet, and returns NULL. A reset never starts a resolution, since
# anyone can provoke one.
cdef extern AhSet* ah_cache_lookup(
    AhCache* cache, const Packet* packet, int64_t now_ns) noexcept nogil
# Takes the next queued packet that can now be sent, and gives its AHs. The caller frees the packet.
# AhCache.sendable must not be empty.
cdef extern QueuedPacket* ah_cache_dequeue(AhCache* cache, AhSet** ah_set) noexcept nogil
# Frees everything. The control thread must have stopped, and the QPs must have been destroyed.
cdef extern void ah_cache_destroy(AhCache* cache) noexcept nogil


cdef inline ibv_ah* ah_acquire(
    const AhCache* cache, AhSet* ah_set, uint32_t path, bint is_data,
) noexcept nogil:
    # Returns the AH for one send, and takes a reference to its set.
    ah_set.references += 1
    return ah_set.ahs[path % ah_set.paths * cache.classes + (cache.classes - 1 if is_data else 0)]


cdef inline void ah_release(AhCache* cache, AhSet* ah_set) noexcept nogil:
    check(ah_set.references > 0, "a set of AHs is released once for each reference")
    ah_set.references -= 1
    if ah_set.references == 0:
        control_thread_submit(cache.control, &ah_set.work, PRIORITY_BACKGROUND)


cdef inline uint32_t packet_copy(const Packet* packet, char* bytes) noexcept nogil:
    # Writes the header and the payload one after the other, and returns their length.
    memcpy(bytes, packet.header, packet.header_bytes)
    if packet.payload_bytes > 0:
        memcpy(bytes + packet.header_bytes, packet.payload, packet.payload_bytes)
    return packet.header_bytes + packet.payload_bytes
