# Cancelling a request. Its buffer is free at once, and no message is lost or put out of order.
#
# A send is easy: either the peer knows nothing of it yet, or it goes on from a copy. A receive is
# harder, because the sender may already have matched its post, which is the request that the core
# holds for it. So the post stays, as a placeholder that receives into a bounce buffer, and the tag
# gets a TagQueue of its posts and of its receives, each in order.
#
# The first post's message goes to the first receive. If the message came into a placeholder it is
# copied, and that receive's own post becomes a placeholder in turn. A post that failed takes its
# turn too, so that no receive gets the message after a lost one in its stead.
#
# If a receive is waiting behind a placeholder, the sender is asked to cancel the placeholder, which
# ends such copying within a round trip. Otherwise the placeholder is idle: a late message can still
# land in it, and the next receive claims it instead of making a post of its own.
#
# A queue changes only under the GIL, with the endpoint retained, when somebody looks at one of its
# receives. No sender waits for that, since every receive has a post.
#
# This part uses Endpoint of endpoint.pxi, and Flow and Request of flow.pxi.

from cext.base.index cimport index_list
from cext.python.bounce cimport bounce_write, place_in_bounce

cdef enum:
    # A flow keeps at most this many idle placeholders, and asks the sender to cancel older ones.
    IDLE_PLACEHOLDERS_MAX = 1024
    # How long a new receive waits for the sender to confirm a cancel. That takes one round trip.
    CANCEL_TIMEOUT_NS = 1_000_000_000

# The reasons with which a flow is aborted.
cdef const char* ABANDONED = "a send or receive timed out, or was interrupted or cancelled"
cdef const char* IMMOVABLE = (
    "a request was cancelled that could be undone only by ending the flow: it, or a later receive "
    "with its tag, is a group, or has a buffer that is on a GPU or that the NIC reaches directly")


def cancel(Flow flow not None, Request request not None, buffer=None):
    """Frees a request's buffer. Returns True if the request has failed, for any reason.

    Given its `buffer`, even a receive that is marked as seen leaves its message to the next.
    """
    if flow.raw == NULL:
        flow.tear_down()
    elif request.posted and flow.endpoint.try_retain():
        try:
            if flow.sending:
                cancel_send(flow, request)
            else:
                if buffer is not None:
                    mark_unseen(flow, request, buffer)
                cancel_receive(flow, request)
        finally:
            flow.endpoint.release()
    return request.fault.code != OK


def abandon(Flow flow not None, Request request not None, buffer, bint blocking):
    """Cleans up after a call that raises, so that no message is sent or swallowed unnoticed.

    A receive is cancelled. The flow is aborted if that is not enough, if the request is a send, or
    if the call was `blocking` and its receive has not finished.
    """
    if not request.posted:
        request.release_buffers()
    elif flow.sending:
        if request.fault.code == OK:
            flow.abort(request, ABANDONED)
    else:
        if blocking and request.fault.code == OK:
            flow.abort(request, ABANDONED, unless_finished=True)
        if not cancel(flow, request, buffer):
            flow.abort(request, ABANDONED)


cdef int cancel_send(Flow flow, Request send) except -1:
    cdef Core* core = engine_lock(flow.endpoint.engine)
    cdef bint freed = request_is_done(core, &send.raw) or send.bounce.data != NULL
    if not freed:
        freed = core_api.core_cancel_send(core, send.raw)
    if not freed and send.stagings is None:
        # The message has begun to leave, so it goes on from a copy.
        send.bounce.data = <char*>malloc(send.raw.buffer.length + 1)
        freed = send.bounce.data != NULL
        if freed:
            core_api.core_move_send(send.raw, send.bounce.data)
    transmit_and_unlock(flow.endpoint.engine)
    if freed:
        flow.collect([send])
    if send.raw != NULL and send.bounce.data == NULL:
        flow.abort(send, IMMOVABLE)
    send.release_buffers()
    return 0


cdef int cancel_receive(Flow flow, Request receive) except -1:
    cdef uint64_t tag = receive.tags[0].key
    cdef bint blocked = False
    if receive.unseen != NULL:
        flow.collect([receive])
    if receive.queued or (receive.unseen != NULL and can_move(receive)):
        # Once collected, a later receive that the NIC wrote in place can be given a copy too.
        flow.collect(unseen_since(flow, tag, receive.serial))
        blocked = queue_unseen(flow, tag, receive.serial)
    if receive.queued:
        queue_of(flow, receive).cancel(flow, receive)
        if blocked:
            flow.abort(receive, IMMOVABLE)
    elif receive.raw != NULL:
        flow.abort(receive, IMMOVABLE, unless_finished=True)
    receive.mark_seen()
    return 0


cdef int mark_unseen(Flow flow, Request receive, buffer) except -1:
    # Undoes mark_seen, for a result that an interruption kept from reaching the caller.
    cdef core_api.Buffer unused
    if (receive.movable and receive.fault.code == OK and receive.unseen == NULL
            and not receive.queued and flow.raw != NULL):
        receive.count = 0
        receive.add_buffer(buffer, receive.tags[0].key, True, &unused)
        receive.return_to_index(&flow.unseen)
    return 0


@cython.no_gc
@cython.final
cdef class TagQueue:
    cdef void* flow             # not a counted reference; a flow outlives its queues
    cdef uint64_t tag
    cdef set members            # keeps the requests in the lists alive
    cdef List posts, receives
    cdef List idle              # the idle placeholders, in the order of their posts
    cdef Py_ssize_t unclaimed   # how many of the placeholders no receive has claimed
    cdef uint64_t newest        # the highest serial that has joined
    cdef Waiter waiter          # waits for the first post, or is in the endpoint's `due_queues`

    cdef int add(self, Request receive, bint in_front) except -1:
        self.members.add(receive)
        receive.leave_index()
        receive.queued = True
        self.newest = max(self.newest, receive.serial)
        list_insert(
            &self.receives, NULL if in_front else self.receives.last, &receive.as_receive,
            <void*>receive)
        if receive.claimed is None:
            list_insert(
                &self.posts, NULL if in_front else self.posts.last, &receive.as_post,
                <void*>receive)
        return 0

    cdef int remove(self, Flow flow, Request member) except -1:
        # The queue itself goes with its last post.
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
        # Makes every thread or task that waits for one of the queue's receives look again.
        cdef Core* core = engine_lock(flow.endpoint.engine)
        flow.reorders += 1
        core_note_event(core)
        if flow.raw != NULL and self.posts.first != NULL:
            move_waiter(&self.waiter, self.waiter.woken)
        engine_unlock(flow.endpoint.engine)

    # ---- Placeholders

    cdef Request detach_post(self, Flow flow, Request receive):
        # Separates a receive from its post, and returns the post as an unclaimed placeholder.
        cdef Request placeholder = receive.claimed
        if placeholder is None:
            placeholder = Request.__new__(Request)
            self.members.add(placeholder)
            flow.requests.add(placeholder)
            move_post(flow, receive, placeholder)
            flow.requests.discard(receive)
            list_insert(&self.posts, &receive.as_post, &placeholder.as_post, <void*>placeholder)
            list_remove(&self.posts, &receive.as_post)
        receive.claimed = None
        self.unclaimed += 1
        return placeholder

    cdef void end_idling(self, Flow flow, Request placeholder) noexcept:
        flow.idle_count -= placeholder.idle_in_flow.owner != NULL
        list_remove(&flow.idle, &placeholder.idle_in_flow)
        list_remove(&self.idle, &placeholder.idle_in_queue)

    cdef void cancel_at_sender(self, Flow flow, Request placeholder) noexcept:
        self.end_idling(flow, placeholder)
        if placeholder.raw != NULL:
            core_api.core_cancel_recv(engine_lock(flow.endpoint.engine), placeholder.raw)
            transmit_and_unlock(flow.endpoint.engine)

    cdef int drop(self, Flow flow, Request placeholder) except -1:
        self.end_idling(flow, placeholder)
        self.unclaimed -= 1
        return self.remove(flow, placeholder)

    cdef int claim(self, Flow flow, Request receive, Request placeholder) except -1:
        # Makes the placeholder serve as the post of a new receive.
        check(placeholder.is_placeholder and self.unclaimed > 0, "a claim takes a free placeholder")
        self.end_idling(flow, placeholder)
        self.unclaimed -= 1
        receive.claimed = placeholder
        receive.posted = True
        flow.add_unseen(receive)
        self.add(receive, in_front=False)
        self.mark_due(flow)
        return 0

    cdef int cancel(self, Flow flow, Request receive) except -1:
        cdef Request oldest, placeholder = self.detach_post(flow, receive)
        if receive.as_receive.next != NULL:
            self.cancel_at_sender(flow, placeholder)
        else:
            list_insert(&self.idle, NULL, &placeholder.idle_in_queue, <void*>placeholder)
            list_append(&flow.idle, &placeholder.idle_in_flow, <void*>placeholder)
            flow.idle_count += 1
        if flow.idle_count > IDLE_PLACEHOLDERS_MAX:
            oldest = <Request>list_first(&flow.idle)
            queue_of(flow, oldest).cancel_at_sender(flow, oldest)
        fault_set(&receive.fault, faults.E_CANCELLED, "the request was cancelled")
        self.remove(flow, receive)
        self.mark_due(flow)
        return 0

    # ---- Delivering

    cdef Request advance(self, Flow flow, Request wanted):
        # Delivers messages in order, and stops early once `wanted`, which may be None, has left the
        # queue. Returns the unfinished post that holds delivery up, if there is one.
        cdef Request post, receive
        cdef list keep_alive = []   # Freeing a buffer can run any code, so that waits for the end.
        while self.posts.first != NULL:
            post = <Request>list_first(&self.posts)
            keep_alive.append(post)
            if not self.poll_post(flow, post):
                return post if wanted is None or wanted.queued else None
            if wanted is not None and not wanted.queued:
                self.mark_due(flow)
                break
            if post.cancel_confirmed:
                self.drop(flow, post)
                continue
            if self.receives.first == NULL:
                break
            receive = <Request>list_first(&self.receives)
            keep_alive.append(receive)
            if receive is post:
                self.remove(flow, receive)
                receive.return_to_index(&flow.unseen)
            else:
                self.deliver_copy(flow, post, receive)
        return None

    cdef bint poll_post(self, Flow flow, Request post) except -1:
        # Returns whether the post is done. If it is not, the queue falls due once it is.
        cdef Core* core = engine_lock(flow.endpoint.engine)
        post.take_result(core)
        move_waiter(
            &self.waiter, post.arm_waiters() if post.raw != NULL and flow.raw != NULL else NULL)
        engine_unlock(flow.endpoint.engine)
        if post.raw == NULL:
            flow.requests.discard(post)
        return post.raw == NULL

    cdef int deliver_copy(self, Flow flow, Request placeholder, Request receive) except -1:
        # Gives a receive the message, or the failure, of a placeholder that is done.
        cdef uint64_t size = placeholder.sizes[0], capacity = receive.views[0].len
        self.cancel_at_sender(flow, self.detach_post(flow, receive))
        self.remove(flow, receive)
        if placeholder.fault.code == OK and size > capacity:
            # The sender may believe that the message arrived, so keep it for a larger buffer.
            fault_set(
                &receive.fault, faults.E_TOO_LARGE,
                "a message of %llu bytes from %s, kept from a cancelled receive, does not fit %llu "
                "bytes; receive it again into a larger buffer",
                <unsigned long long>size, flow.peer_name, <unsigned long long>capacity)
            if queue_unseen(flow, self.tag, receive.serial):
                flow.abort(receive, IMMOVABLE)
            return 0
        receive.sizes[0], receive.fault = size, placeholder.fault
        if placeholder.bounce.failed:
            fault_set(
                &receive.fault, faults.E_MEMORY,
                "there was no memory to keep the message of a cancelled receive, and it is lost")
        elif placeholder.fault.code == OK and size != 0:
            check(size <= placeholder.bounce.size, "a bounce buffer holds its whole message")
            memcpy(receive.views[0].buf, placeholder.bounce.data, size)
        receive.return_to_index(&flow.unseen)
        return self.drop(flow, placeholder)


cdef inline TagQueue queue_of(Flow flow, Request member):
    return flow.queues[member.tags[0].key]


cdef inline bint can_move(Request receive) noexcept:
    return receive.movable and receive.stagings is None


cdef void move_post(Flow flow, Request receive, Request placeholder) noexcept:
    # Hands a receive's post to a new placeholder, with whatever has arrived of its message.
    cdef Core* core = engine_lock(flow.endpoint.engine)
    receive.take_result(core)
    placeholder.raw, receive.raw = receive.raw, NULL
    if placeholder.raw != NULL:
        placeholder.raw.notify = NULL
        core_api.core_move_recv(placeholder.raw, place_in_bounce, &placeholder.bounce)
    engine_unlock(flow.endpoint.engine)
    placeholder.is_placeholder = placeholder.queued = True
    placeholder.count = 1
    placeholder.tags[0].key = receive.tags[0].key
    placeholder.capacity = receive.views[0].len
    placeholder.sizes[0], placeholder.fault = receive.sizes[0], receive.fault
    if placeholder.raw == NULL and placeholder.fault.code == OK:
        bounce_write(
            &placeholder.bounce, placeholder.capacity, 0, <char*>receive.views[0].buf,
            placeholder.sizes[0])


cdef list unseen_since(Flow flow, uint64_t tag, uint64_t serial):
    # Returns the tag's unseen receives from `serial` on. If the tag has a queue, that must stay
    # without gaps, so the result starts no later than just after the queue's newest receive.
    cdef list found = []
    cdef const ListNode* node = NULL
    cdef TagQueue queue = flow.queues.get(tag)
    if queue is not None:
        serial = min(serial, queue.newest + 1)
    # Searching also turns a long index into a hash table, which keeps the walk below short.
    if index_last(&flow.unseen, tag) != NULL:
        node = index_list(&flow.unseen, tag).last
    while node != NULL:
        if (<const Entry*>node).key == tag:
            if (<Request>node.owner).highest_serial < serial:
                break
            if (<Request>node.owner).serial >= serial:
                found.append(<Request>node.owner)
        node = node.previous
    return found


def serial_of(Request receive not None):
    return receive.serial


cdef bint queue_unseen(Flow flow, uint64_t tag, uint64_t serial) except -1:
    # Moves the receives that unseen_since finds into the tag's queue, which it makes if need be.
    # Returns True if one from `serial` on cannot be moved. The caller must then abort the flow.
    cdef Request receive
    cdef list receives = sorted(unseen_since(flow, tag, serial), key=serial_of), earlier = []
    cdef bint blocked = False
    cdef TagQueue queue = TagQueue.__new__(TagQueue)
    queue.flow, queue.tag, queue.members = <void*>flow, tag, set()
    queue.waiter.owner, queue.waiter.woken = <void*>queue, &flow.endpoint.due_queues
    queue = flow.queues.get(tag, queue)
    for receive in receives:
        if receive.unseen == NULL:
            continue
        if not can_move(receive):
            receive.movable = False     # It has missed its place in the queue for good.
            if receive.serial >= serial:
                blocked = True
                if receive.fault.code == OK:    # It may have finished, with the wrong message.
                    fault_set(&receive.fault, faults.E_ABORTED, "%s", IMMOVABLE)
                receive.leave_index()   # Later cancels then need not walk over it.
        elif receive.serial <= queue.newest:
            earlier.append(receive)
        else:
            queue.add(receive, in_front=False)
    for receive in reversed(earlier):
        queue.add(receive, in_front=True)
    if queue.posts.first != NULL:
        flow.queues[tag] = queue
        queue.mark_due(flow)
    return blocked


cdef int advance_due_queues(Endpoint endpoint) except -1:
    cdef Waiter* waiter
    cdef TagQueue queue
    cdef Flow flow
    while True:
        engine_lock(endpoint.engine)
        waiter = <Waiter*>list_first(&endpoint.due_queues)
        if waiter != NULL:
            move_waiter(waiter, NULL)
        engine_unlock(endpoint.engine)
        if waiter == NULL:
            return 0
        queue = <TagQueue>waiter.owner
        flow = <Flow>queue.flow
        queue.advance(flow, None)
        # Dropping these can run any code, so it must happen before the next waiter is taken.
        queue, flow = None, None


# ---- Posting a receive on a flow that has tag queues

cdef bint has_ended(Flow flow) noexcept:
    engine_lock(flow.endpoint.engine)
    cdef bint ended = flow.raw == NULL or flow.raw.state == core_api.FLOW_ENDED
    engine_unlock(flow.endpoint.engine)
    return ended


cdef int require_no_placeholder(Flow flow, TagQueue queue) except -1:
    # A receive that cannot be given a copy must not get behind a placeholder. If the sender has
    # been asked to cancel that, it is better to wait a round trip than to raise.
    cdef int64_t deadline_ns = clock_ns() + CANCEL_TIMEOUT_NS
    cdef Request post = queue.advance(flow, None)
    while (post is not None and queue.unclaimed != 0 and queue.idle.first == NULL
            and flow.endpoint.wait(request_is_done, &post.raw, deadline_ns)):
        post = queue.advance(flow, None)
    if queue.unclaimed != 0 and not has_ended(flow):
        raise errors.UsageError(
            f"a receive with tag {queue.tag} was cancelled, and its message comes first; take it "
            "with irecv and a buffer in host memory")
    return 0


cdef bint prepare_receive(Flow flow, Request receive) except -1:
    # Returns whether a receive that is about to be posted has a placeholder ahead of it. If the
    # receive can claim one, it does, and then counts as posted already.
    cdef TagQueue queue = None
    cdef Request placeholder
    cdef int i
    for i in range(receive.count):
        queue = flow.queues.get(receive.tags[i].key)
        if queue is not None and not receive.movable:
            require_no_placeholder(flow, queue)
    # A flow that has ended takes no posts, but the messages that it has kept can still be received.
    if queue is not None and (queue.receives.first == NULL or has_ended(flow)):
        queue.advance(flow, None)
    if queue is None or queue.unclaimed == 0 or flow.raw == NULL or not receive.movable:
        return False
    placeholder = <Request>list_first(&queue.posts)
    if queue.receives.first == NULL and placeholder.raw == NULL:
        if not placeholder.has_message() and has_ended(flow):
            queue.drop(flow, placeholder)   # Posting the receive will give the same error.
            return False
        queue.claim(flow, receive, placeholder)
        queue.advance(flow, receive)
    while queue.idle.first != NULL and not receive.posted:
        placeholder = <Request>list_first(&queue.idle)
        if placeholder.capacity >= <uint64_t>receive.views[0].len or (
                placeholder.raw == NULL and placeholder.has_message()):
            queue.claim(flow, receive, placeholder)
        else:
            queue.cancel_at_sender(flow, placeholder)
    return True


cdef int queue_behind_placeholders(Flow flow, Request receive) except -1:
    # Puts a receive that was just posted into its tag's queue, if a placeholder is ahead of it.
    # This looks afresh, since another thread may have cancelled a receive after prepare_receive.
    cdef TagQueue queue
    cdef int i
    for i in range(receive.count):
        queue = flow.queues.get(receive.tags[i].key)
        if queue is not None and queue.unclaimed != 0:
            if queue_unseen(flow, queue.tag, receive.serial):
                flow.abort(receive, IMMOVABLE)
    return 0
