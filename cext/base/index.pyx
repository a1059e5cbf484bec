from libc.stdlib cimport calloc, free

from cext.base.list cimport list_first

cdef enum:
    WALK_MAX = 16           # entries that are cheaper to walk than to hash


cdef void move_entries(Index* index, List* source) noexcept nogil:
    cdef ListNode* node
    cdef void* owner
    while source.first != NULL:
        node, owner = source.first, list_first(source)
        list_remove(source, node)
        list_append(index_list(index, (<Entry*>node).key), node, owner)


cdef public void index_flatten(Index* index) noexcept nogil:
    cdef List* buckets = index.buckets
    cdef uint32_t i
    if buckets == NULL:
        return
    index.buckets = NULL
    for i in range(index.mask + 1):
        move_entries(index, &buckets[i])
    free(buckets)
    index.mask = 0


cdef void grow(Index* index) noexcept nogil:
    cdef uint32_t size = WALK_MAX
    while size < 2 * index.count:
        size *= 2
    cdef List* buckets = <List*>calloc(size, sizeof(List))
    if buckets != NULL:
        index_flatten(index)
        index.buckets = buckets
        index.mask = size - 1
        move_entries(index, &index.all)


cdef public void* index_search(Index* index, uint64_t key, bint last) noexcept nogil:
    if index.count > max(index.mask, <uint32_t>WALK_MAX):
        grow(index)
    cdef const List* entries = index_list(index, key)
    cdef const ListNode* node = entries.last if last else entries.first
    while node != NULL and (<const Entry*>node).key != key:
        node = node.previous if last else node.next
    return node.owner if node != NULL else NULL
