# Intrusive doubly linked lists. All-zero memory is an empty list and a node in no list.

cdef struct ListNode:
    ListNode* previous
    ListNode* next
    void* owner     # the object that holds this node; NULL while it is in no list

cdef struct List:
    ListNode* first
    ListNode* last


cdef inline void list_append(List* items, ListNode* node, void* owner) noexcept nogil:
    node.owner = owner
    node.previous = items.last
    node.next = NULL
    if items.last != NULL:
        items.last.next = node
    else:
        items.first = node
    items.last = node


cdef inline void list_insert(
    List* items, ListNode* previous, ListNode* node, void* owner,
) noexcept nogil:
    # After `previous`, or first if that is NULL.
    cdef ListNode** forward = &previous.next if previous != NULL else &items.first
    node.owner = owner
    node.previous = previous
    node.next = forward[0]
    forward[0] = node
    if node.next != NULL:
        node.next.previous = node
    else:
        items.last = node


cdef inline void list_remove(List* items, ListNode* node) noexcept nogil:
    # Does nothing to a node in no list.
    if node.owner == NULL:
        return
    if node.previous != NULL:
        node.previous.next = node.next
    else:
        items.first = node.next
    if node.next != NULL:
        node.next.previous = node.previous
    else:
        items.last = node.previous
    node.owner = NULL


cdef inline void* list_first(const List* items) noexcept nogil:
    return items.first.owner if items.first != NULL else NULL


cdef inline void* list_next(const ListNode* node) noexcept nogil:
    return node.next.owner if node.next != NULL else NULL


cdef inline void* list_pop(List* items) noexcept nogil:
    cdef void* owner = list_first(items)
    if owner != NULL:
        list_remove(items, items.first)
    return owner
