# A communicator, as reports and errors name it.
#
# Its owner puts it in Engine.groups, and points each of its flows at it. The monitor asks for the
# name of a call only when it writes about one, so calls pay nothing for being named. All of it is
# guarded by the engine's lock.

from libc.stdint cimport int64_t

from cext.base.list cimport ListNode
from cext.core.stats cimport RequestStats

cdef enum:
    GROUP_NAME_BYTES = 64
    CALL_TEXT_BYTES = 160       # more than call_name_format writes

cdef public struct CallName:
    const char* call            # a static string such as "all_reduce"; NULL if there is none
    bint is_message             # a send or a receive, and not a collective
    int64_t number              # of a collective, how many came before it; of a message, its tag

cdef struct Group:
    ListNode node
    void* owner
    char name[GROUP_NAME_BYTES]
    int rank                    # -1 under NCCL, which tells a plugin no ranks
    int size                    # 0 under NCCL
    # Names the call that made a request. Without a request, it names the oldest call in progress,
    # or the one that a failure ended. It is NULL under NCCL, which tells a plugin no calls.
    CallName (*name_call)(const Group* group, const RequestStats* request) noexcept nogil
    # NCCL posts receives while its GPU is still computing. From this time on, the group's receives
    # are taken to be early, and so not to hold it up. It is 0 if they are not.
    int64_t early_from_ns

# Writes a phrase such as `all_reduce (collective 41 of group "data")`.
cdef extern void call_name_format(
    const CallName* name, const char* group_name, char* text) noexcept nogil


cdef inline bint group_is_early(const Group* group, int64_t now_ns) noexcept nogil:
    return group != NULL and 0 != group.early_from_ns <= now_ns
