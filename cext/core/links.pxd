# Intrusive doubly linked lists. All-zero memory is an empty list and an unlinked link.

cdef struct Link:
    Link* previous
    Link* next
    void* owner     # the object that holds this link; NULL while it is in no list

cdef struct List:
    Link* first
    Link* last


cdef inline void list_append(List* items, Link* link, void* owner) noexcept nogil:
    link.owner = owner
    link.previous = items.last
    link.next = NULL
    if items.last != NULL:
        items.last.next = link
    else:
        items.first = link
    items.last = link


cdef inline void list_insert(List* items, Link* previous, Link* link, void* owner) noexcept nogil:
    # After `previous`, or first if that is NULL.
    cdef Link** forward = &previous.next if previous != NULL else &items.first
    link.owner = owner
    link.previous = previous
    link.next = forward[0]
    forward[0] = link
    if link.next != NULL:
        link.next.previous = link
    else:
        items.last = link


cdef inline void list_remove(List* items, Link* link) noexcept nogil:
    # Does nothing to an unlinked link.
    if link.owner == NULL:
        return
    if link.previous != NULL:
        link.previous.next = link.next
    else:
        items.first = link.next
    if link.next != NULL:
        link.next.previous = link.previous
    else:
        items.last = link.previous
    link.owner = NULL


cdef inline void* list_first(const List* items) noexcept nogil:
    return items.first.owner if items.first != NULL else NULL


cdef inline void* list_next(const Link* link) noexcept nogil:
    return link.next.owner if link.next != NULL else NULL


cdef inline void* list_pop(List* items) noexcept nogil:
    cdef void* owner = list_first(items)
    if owner != NULL:
        list_remove(items, items.first)
    return owner
