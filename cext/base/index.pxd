# An intrusive multimap from 64-bit keys, which keeps the entries of each key in order.
#
# It is one plain list for as long as that is short, or searches hit its head. Only then does it
# become a hash table, so the usual in-order traffic pays for no hashing and no allocation. If
# memory is short it is merely slower. All-zero memory is an empty index and an entry in no index.

from libc.stdint cimport uint32_t, uint64_t

from cext.base.list cimport List, ListNode, list_append, list_remove

cdef struct Entry:
    ListNode node
    uint64_t key

cdef struct Index:
    List all                # unless there are buckets
    List* buckets
    uint32_t mask           # one less than their number
    uint32_t count

# The owner of the first or last entry with this key, or NULL.
cdef extern void* index_search(Index* index, uint64_t key, bint last) noexcept nogil
# Frees the buckets, and leaves every entry in `all`.
cdef extern void index_flatten(Index* index) noexcept nogil


cdef inline List* index_list(Index* index, uint64_t key) noexcept nogil:
    if index.buckets == NULL:
        return &index.all
    key *= 0x9e3779b97f4a7c15ULL
    return &index.buckets[((key ^ key >> 32) * 0x9e3779b97f4a7c15ULL >> 32) & index.mask]


cdef inline void index_add(Index* index, Entry* entry, uint64_t key, void* owner) noexcept nogil:
    entry.key = key
    list_append(index_list(index, key), &entry.node, owner)
    index.count += 1


cdef inline void index_remove(Index* index, Entry* entry) noexcept nogil:
    # Does nothing to an entry in no index.
    if entry.node.owner != NULL:
        list_remove(index_list(index, entry.key), &entry.node)
        index.count -= 1


cdef inline void* index_first(Index* index, uint64_t key) noexcept nogil:
    cdef const ListNode* head = index.all.first
    if head != NULL and (<const Entry*>head).key == key:
        return head.owner
    return index_search(index, key, False) if index.count != 0 else NULL


cdef inline void* index_last(Index* index, uint64_t key) noexcept nogil:
    return index_search(index, key, True) if index.count != 0 else NULL
