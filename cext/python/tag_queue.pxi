# Which receive gets which message, after one with their tag has been cancelled.
#
# The sender may already have matched the cancelled receive's post. So the post stays, as an orphan
# with spare memory, and the tag gets a queue of its posts and its receives, each in order. The
# first message goes to the first receive. If it came by an orphan it is copied, and that receive's
# own post becomes an orphan in turn. A post that failed takes its turn too, so that no receive gets
# the message after a lost one in its stead.
#
# An orphan with a receive behind it is withdrawn, which ends such copying within a round trip. One
# without is idle: a late message can still land in it, and the next receive adopts it.
#
# A queue changes only under the GIL, between `enter` and `leave`, when somebody looks at one of its
# receives. No sender waits for that, since every receive has a post.

from cext.base.index cimport index_list

cdef enum:
    IDLE_MAX = 1024     # orphans of one flow; older ones are withdrawn
    WITHDRAWAL_WAIT_NS = 1_000_000_000


@cython.no_gc
@cython.final
@cython.auto_pickle(False)
cdef class TagQueue:
    cdef void* flow         # which outlives its queues
    cdef uint64_t tag
    cdef set members        # keeps them alive
    cdef List posts, receives, idle
    cdef Py_ssize_t unclaimed   # orphans that no receive has adopted
    cdef uint64_t newest    # the highest serial that has joined
    cdef Waiter waiter      # for the first post, or in the endpoint's `queues_due`

    cdef int join(self, Transfer receive, bint first) except -1:
        self.members.add(receive)
        receive.leave_index()
        receive.queued = True
        self.newest = max(self.newest, receive.serial)
        list_insert(
            &self.receives, NULL if first else self.receives.last, &receive.as_receive,
            <void*>receive)
        if receive.adopted is None:
            list_insert(
                &self.posts, NULL if first else self.posts.last, &receive.as_post, <void*>receive)
        return 0

    cdef int remove(self, Flow flow, Transfer member) except -1:
        list_remove(&self.receives, &member.as_receive)
        list_remove(&self.posts, &member.as_post)
        member.queued = False
        self.members.discard(member)
        cdef Core* core = engine_lock(flow.endpoint.engine)
        wake_waiters(core, &member.waiters)
        if self.posts.first == NULL:
            move_waiter(&self.waiter, NULL)
        engine_unlock(flow.endpoint.engine)
        if self.posts.first == NULL:
            flow.queues.pop(self.tag, None)
        return 0

    cdef void mark_due(self, Flow flow) noexcept:
        # Has whoever waits for one of its receives look again.
        cdef Core* core = engine_lock(flow.endpoint.engine)
        flow.reorders += 1
        core_note_event(core)
        if flow.flow != NULL and self.posts.first != NULL:
            move_waiter(&self.waiter, self.waiter.woken)
        engine_unlock(flow.endpoint.engine)

    # ---- Orphans

    cdef Transfer take_post(self, Flow flow, Transfer receive):
        # Parts a receive from its post, and returns the orphan.
        cdef Transfer orphan = receive.adopted
        if orphan is None:
            orphan = Transfer.__new__(Transfer)
            self.members.add(orphan)
            flow.transfers.add(orphan)
            move_to_spare(flow, receive, orphan)
            flow.transfers.discard(receive)
            list_insert(&self.posts, &receive.as_post, &orphan.as_post, <void*>orphan)
            list_remove(&self.posts, &receive.as_post)
        receive.adopted = None
        self.unclaimed += 1
        return orphan

    cdef void end_idling(self, Flow flow, Transfer orphan) noexcept:
        flow.idle_count -= orphan.idle_in_flow.owner != NULL
        list_remove(&flow.idle, &orphan.idle_in_flow)
        list_remove(&self.idle, &orphan.idle_in_queue)

    cdef void withdraw(self, Flow flow, Transfer orphan) noexcept:
        self.end_idling(flow, orphan)
        if orphan.request != NULL:
            core_api.core_cancel_recv(engine_lock(flow.endpoint.engine), orphan.request)
            engine_transmit(flow.endpoint.engine)
            engine_unlock(flow.endpoint.engine)

    cdef int drop(self, Flow flow, Transfer orphan) except -1:
        self.end_idling(flow, orphan)
        self.unclaimed -= 1
        return self.remove(flow, orphan)

    cdef int adopt(self, Flow flow, Transfer receive, Transfer orphan) except -1:
        self.end_idling(flow, orphan)
        self.unclaimed -= 1
        receive.adopted = orphan
        receive.posted = True
        flow.enrol(receive)
        self.join(receive, False)
        self.mark_due(flow)
        return 0

    cdef int cancel(self, Flow flow, Transfer receive) except -1:
        cdef Transfer orphan = self.take_post(flow, receive)
        if receive.as_receive.next != NULL:
            self.withdraw(flow, orphan)
        else:
            list_insert(&self.idle, NULL, &orphan.idle_in_queue, <void*>orphan)
            list_append(&flow.idle, &orphan.idle_in_flow, <void*>orphan)
            flow.idle_count += 1
        if flow.idle_count > IDLE_MAX:
            orphan = <Transfer>list_first(&flow.idle)
            queue_of(flow, orphan).withdraw(flow, orphan)
        fault_set(&receive.fault, faults.E_CANCELLED, "the request was cancelled")
        self.remove(flow, receive)
        self.mark_due(flow)
        return 0

    # ---- Delivering

    cdef Transfer advance(self, Flow flow, Transfer wanted):
        # Delivers as much as it can, or until `wanted` has left. Returns the post that holds it up.
        cdef Transfer post, receive
        cdef list gone = []     # Freeing a buffer can run any code, so that comes last.
        while self.posts.first != NULL:
            post = <Transfer>list_first(&self.posts)
            gone.append(post)
            if not self.settle(flow, post):
                return post if wanted is None or wanted.queued else None
            if wanted is not None and not wanted.queued:
                self.mark_due(flow)
                break
            if post.withdrawn:
                self.drop(flow, post)
                continue
            if self.receives.first == NULL:
                break
            receive = <Transfer>list_first(&self.receives)
            gone.append(receive)
            if receive is post:
                self.remove(flow, receive)
                receive.return_to_index(&flow.unseen)
            else:
                self.hand_over(flow, post, receive)
        return None

    cdef bint settle(self, Flow flow, Transfer post) except -1:
        # False if the post is not done, and then the queue falls due once it is.
        cdef Core* core = engine_lock(flow.endpoint.engine)
        post.settle(core)
        move_waiter(
            &self.waiter, waiters_of(post) if post.request != NULL and flow.flow != NULL else NULL)
        engine_unlock(flow.endpoint.engine)
        if post.request == NULL:
            flow.transfers.discard(post)
        return post.request == NULL

    cdef int hand_over(self, Flow flow, Transfer orphan, Transfer receive) except -1:
        cdef uint64_t size = orphan.sizes[0], capacity = receive.views[0].len
        self.withdraw(flow, self.take_post(flow, receive))
        self.remove(flow, receive)
        if orphan.fault.code == OK and size > capacity:
            # Its sender may have been told that it arrived, so it stays for a larger buffer.
            fault_set(
                &receive.fault, faults.E_TOO_LARGE,
                "a message of %llu bytes from %s, kept from a cancelled receive, does not fit %llu "
                "bytes; receive it again into a larger buffer",
                <unsigned long long>size, flow.peer_name, <unsigned long long>capacity)
            if queue_unseen(flow, self.tag, receive.serial):
                flow.abort(receive, IMMOVABLE, False)
            return 0
        receive.sizes[0], receive.fault = size, orphan.fault
        if orphan.spare.failed:
            fault_set(
                &receive.fault, faults.E_MEMORY,
                "there was no memory to keep the message of a cancelled receive, and it is lost")
        elif orphan.fault.code == OK and size != 0:
            memcpy(receive.views[0].buf, orphan.spare.data, size)
        receive.return_to_index(&flow.unseen)
        return self.drop(flow, orphan)


cdef inline TagQueue queue_of(Flow flow, Transfer member):
    return flow.queues[member.tags[0].key]


cdef inline bint can_move(Transfer receive) noexcept:
    return receive.movable and receive.passages is None


cdef void move_to_spare(Flow flow, Transfer receive, Transfer orphan) noexcept:
    cdef Core* core = engine_lock(flow.endpoint.engine)
    receive.settle(core)
    orphan.request, receive.request = receive.request, NULL
    if orphan.request != NULL:
        orphan.request.notify = NULL
        core_api.core_move_recv(orphan.request, place_in_spare, &orphan.spare)
    engine_unlock(flow.endpoint.engine)
    orphan.orphan = orphan.queued = True
    orphan.count = 1
    orphan.tags[0].key = receive.tags[0].key
    orphan.capacity = receive.views[0].len
    orphan.sizes[0], orphan.fault = receive.sizes[0], receive.fault
    if orphan.request == NULL and orphan.fault.code == OK:
        spare_write(
            &orphan.spare, orphan.capacity, 0, <char*>receive.views[0].buf, orphan.sizes[0])


cdef list unseen_since(Flow flow, uint64_t tag, uint64_t serial):
    # The unseen receives with a tag from `serial` on, and any between its queue and those.
    cdef list found = []
    cdef const ListNode* link = NULL
    cdef TagQueue queue = flow.queues.get(tag)
    if queue is not None:
        serial = min(serial, queue.newest + 1)
    if index_last(&flow.unseen, tag) != NULL:    # which also keeps the walk short
        link = index_list(&flow.unseen, tag).last
    while link != NULL:
        if (<const Entry*>link).key == tag:
            if (<Transfer>link.owner).highest < serial:
                break
            if (<Transfer>link.owner).serial >= serial:
                found.append(<Transfer>link.owner)
        link = link.previous
    return found


def serial_of(Transfer receive not None):
    return receive.serial


cdef bint queue_unseen(Flow flow, uint64_t tag, uint64_t serial) except -1:
    # Moves those receives to the tag's queue, which it makes if need be. True if one from `serial`
    # on cannot be moved, and then the caller must abort the flow.
    cdef Transfer receive
    cdef list receives = sorted(unseen_since(flow, tag, serial), key=serial_of), earlier = []
    cdef bint blocked = False
    cdef TagQueue queue = TagQueue.__new__(TagQueue)
    queue.flow, queue.tag, queue.members = <void*>flow, tag, set()
    queue.waiter.owner, queue.waiter.woken = <void*>queue, &flow.endpoint.queues_due
    queue = flow.queues.get(tag, queue)
    for receive in receives:
        if receive.unseen == NULL:
            continue
        if not can_move(receive):
            receive.movable = False     # for good, since its place in the queue is lost
            if receive.serial >= serial:
                blocked = True
                if receive.fault.code == OK:    # It may have finished, with the wrong message.
                    fault_set(&receive.fault, faults.E_ABORTED, "%s", IMMOVABLE)
                receive.leave_index()   # so that later cancels need not walk over it
        elif receive.serial <= queue.newest:
            earlier.append(receive)
        else:
            queue.join(receive, False)
    for receive in reversed(earlier):
        queue.join(receive, True)
    if queue.posts.first != NULL:
        flow.queues[tag] = queue
        queue.mark_due(flow)
    return blocked


cdef int require_no_orphan(Flow flow, TagQueue queue) except -1:
    # A withdrawal that is under way takes only a round trip, which is better than an error.
    cdef int64_t deadline_ns = clock_ns() + WITHDRAWAL_WAIT_NS
    cdef Transfer post = queue.advance(flow, None)
    while (post is not None and queue.unclaimed != 0 and queue.idle.first == NULL
            and flow.endpoint.wait(is_done, &post.request, deadline_ns)):
        post = queue.advance(flow, None)
    if queue.unclaimed != 0 and not has_ended(flow):
        raise _errors.UsageError(
            f"a receive with tag {queue.tag} was cancelled, and its message comes first; take it "
            "with irecv and a buffer in host memory")
    return 0


cdef bint prepare_receive(Flow flow, Transfer receive) except -1:
    # Before a receive is posted: True if an orphan is ahead of it. It may adopt one instead.
    cdef TagQueue queue = None
    cdef Transfer orphan
    cdef int i
    for i in range(receive.count):
        queue = flow.queues.get(receive.tags[i].key)
        if queue is not None and not receive.movable:
            require_no_orphan(flow, queue)
    # A flow that has ended takes no posts, but what it has kept is still to be had.
    if queue is not None and (queue.receives.first == NULL or has_ended(flow)):
        queue.advance(flow, None)
    if queue is None or queue.unclaimed == 0 or flow.flow == NULL or not receive.movable:
        return False
    orphan = <Transfer>list_first(&queue.posts)
    if queue.receives.first == NULL and orphan.request == NULL:
        if not orphan.has_message() and has_ended(flow):
            queue.drop(flow, orphan)    # Posting gives the same error.
            return False
        queue.adopt(flow, receive, orphan)
        queue.advance(flow, receive)
    while queue.idle.first != NULL and not receive.posted:
        orphan = <Transfer>list_first(&queue.idle)
        if orphan.capacity >= <uint64_t>receive.views[0].len or (
                orphan.request == NULL and orphan.has_message()):
            queue.adopt(flow, receive, orphan)
        else:
            queue.withdraw(flow, orphan)
    return True


cdef bint has_ended(Flow flow) noexcept:
    engine_lock(flow.endpoint.engine)
    cdef bint ended = flow.flow == NULL or flow.flow.state == core_api.FLOW_ENDED
    engine_unlock(flow.endpoint.engine)
    return ended


cdef int queue_behind_orphans(Flow flow, Transfer receive) except -1:
    # After a receive was posted. Another thread may have cancelled one meanwhile.
    cdef TagQueue queue
    cdef int i
    for i in range(receive.count):
        queue = flow.queues.get(receive.tags[i].key)
        if queue is not None and queue.unclaimed != 0:
            if queue_unseen(flow, queue.tag, receive.serial):
                flow.abort(receive, IMMOVABLE, False)
    return 0


cdef int advance_due_queues(Endpoint endpoint) except -1:
    cdef Waiter* waiter
    cdef TagQueue queue
    cdef Flow flow
    while True:
        engine_lock(endpoint.engine)
        waiter = <Waiter*>list_first(&endpoint.queues_due)
        if waiter != NULL:
            move_waiter(waiter, NULL)
        engine_unlock(endpoint.engine)
        if waiter == NULL:
            return 0
        queue = <TagQueue>waiter.owner
        flow = <Flow>queue.flow
        queue.advance(flow, None)
        queue, flow = None, None    # This can run any code, so not with the next one in hand.
