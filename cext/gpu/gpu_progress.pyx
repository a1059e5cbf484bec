from libc.stdint cimport int64_t
from libc.stdlib cimport calloc, free
from libc.string cimport strerror
from posix.time cimport nanosleep, timespec

from cext.base.check cimport check
from cext.base.clock cimport clock_ns, ns_timespec
from cext.base.fault cimport E_DEVICE, OK, Fault, fault_set
from cext.base.list cimport list_append, list_first, list_next, list_pop, list_remove
from cext.base.threads cimport (
    condition_init, pthread_cond_broadcast, pthread_cond_destroy, pthread_cond_wait, pthread_join,
    sched_yield, thread_start)
from cext.collective.call cimport comm_fail
from cext.collective.call_steps cimport call_finish_step
from cext.collective.comm_state cimport GpuHooks
from cext.collective.executor cimport call_post_gpu_step
from cext.collective.program cimport ACTION_SEND, step_is_local
from cext.core.api cimport Core, core_note_event, core_send_ready
from cext.engine.engine cimport engine_lock, engine_transmit, engine_unlock, engine_wait
from cext.engine.mr_cache cimport mr_flush
from cext.gpu.buffer_pool cimport buffer_pool_free
from cext.gpu.cuda cimport cuda_check, cuda_enter, cuda_leave
from cext.gpu.gpu_call cimport (
    BATCH_COLLECTED, BATCH_COMPLETE, BATCH_FLUSHING, BATCH_NONE, BATCH_ON_STREAM, GpuStep,
    gpu_call_enqueue, gpu_call_free_buffers, gpu_call_free_scratch)
from cext.gpu.slices cimport slices_pending
from cext.gpu.streams cimport STREAM_POLL_NS, STREAM_SPIN_NS, stream_await

cdef enum:
    # The longest that the thread waits in the engine at a time. Any new work wakes it sooner.
    WAIT_NS = 50_000_000
    # The most waiting steps that join one batch. None of its messages is posted until the stream
    # has done the copies of all, so a deep queue takes several.
    BATCH_STEPS_MAX = 32


# ---- What the executor calls

cdef void schedule(Core* core, GpuCall* gpu_call) noexcept nogil:
    cdef GpuProgress* progress = <GpuProgress*>gpu_call.progress
    core_note_event(core)
    if progress != NULL and gpu_call.node.owner == NULL:
        list_append(&progress.calls, &gpu_call.node, gpu_call)
        pthread_cond_broadcast(&progress.changed)


cdef inline void count_posted(GpuCall* gpu_call, int64_t change) noexcept nogil:
    gpu_call.posted += change
    (<GpuProgress*>gpu_call.progress).posted += change


cdef void on_step_ready(Core* core, GpuHooks* hooks, uint32_t index) noexcept nogil:
    cdef GpuCall* gpu_call = <GpuCall*>hooks
    list_append(&gpu_call.pending, &gpu_call.steps[index].node, &gpu_call.steps[index])
    schedule(core, gpu_call)


cdef void on_message_done(
    Core* core, GpuHooks* hooks, uint32_t index, uint64_t size,
) noexcept nogil:
    cdef GpuCall* gpu_call = <GpuCall*>hooks
    cdef GpuStep* gpu_step = &gpu_call.steps[index]
    check(gpu_step.posted and not gpu_step.message_done, "a posted message ends once")
    gpu_step.message_done = True
    gpu_step.size = size
    gpu_step.request = NULL
    count_posted(gpu_call, -1)
    schedule(core, gpu_call)
    if not gpu_step.in_batch:
        list_remove(&gpu_call.streaming, &gpu_step.node)
        list_append(&gpu_call.pending, &gpu_step.node, gpu_step)


cdef public GpuCall* gpu_call_create(BufferPool* pool, uint32_t steps) noexcept nogil:
    cdef GpuCall* gpu_call = <GpuCall*>calloc(1, sizeof(GpuCall) + steps * sizeof(GpuStep))
    if gpu_call != NULL:
        gpu_call.pool = pool
        gpu_call.steps = <GpuStep*>(gpu_call + 1)
        gpu_call.hooks.on_step_ready = on_step_ready
        gpu_call.hooks.on_message_done = on_message_done
    return gpu_call


# ---- With the engine locked

cdef void report_step(Core* core, GpuCall* gpu_call, GpuStep* gpu_step) noexcept nogil:
    # Acts on a step whose work on the stream is over: finishes it, posts its message, or lets the
    # core send the slices that have been staged.
    cdef uint32_t index = gpu_step - gpu_call.steps
    if gpu_step.finishing or step_is_local(gpu_step.step):
        buffer_pool_free(gpu_call.pool, gpu_step.staging)
        gpu_step.staging = NULL
        gpu_call.finished_steps += 1
        if gpu_call.finished_steps == gpu_call.call.program.step_count:
            gpu_call_free_scratch(gpu_call)
        call_finish_step(core, gpu_call.call, index)
        return
    if not gpu_step.posted:
        gpu_step.posted = True
        count_posted(gpu_call, 1)
        gpu_step.request = call_post_gpu_step(core, gpu_call.call, index, &gpu_step.buffer)
    elif (gpu_step.step.action == ACTION_SEND and not gpu_step.message_done
          and not gpu_step.request.done):
        core_send_ready(core, gpu_step.request, gpu_step.buffer.unready_bytes)
    gpu_step.in_batch = False
    if gpu_step.message_done:
        list_append(&gpu_call.pending, &gpu_step.node, gpu_step)
    elif gpu_step.buffer.unready_bytes != 0 or gpu_step.slices.filled != NULL:
        list_append(&gpu_call.streaming, &gpu_step.node, gpu_step)


cdef GpuStep* first_with_slices(const GpuCall* gpu_call) noexcept nogil:
    cdef GpuStep* gpu_step = <GpuStep*>list_first(&gpu_call.streaming)
    while (gpu_step != NULL and gpu_step.buffer.unready_bytes == 0
           and not slices_pending(&gpu_step.slices)):
        gpu_step = <GpuStep*>list_next(&gpu_step.node)
    return gpu_step


cdef void add_to_batch(GpuCall* gpu_call, GpuStep* gpu_step) noexcept nogil:
    gpu_step.step = &gpu_call.call.program.steps[gpu_step - gpu_call.steps]
    gpu_step.finishing = gpu_step.message_done
    gpu_step.in_batch = True
    list_append(&gpu_call.batch, &gpu_step.node, gpu_step)
    gpu_call.state = BATCH_COLLECTED


cdef int collect_batch(GpuCall* gpu_call, Fault* fault) noexcept nogil:
    check(gpu_call.batch.first == NULL, "a call has one batch at a time")
    cdef GpuStep* written = NULL        # the last receive that the NIC wrote into GPU memory
    cdef GpuStep* gpu_step
    cdef int _
    for _ in range(BATCH_STEPS_MAX):
        if gpu_call.pending.first == NULL:
            break
        gpu_step = <GpuStep*>list_pop(&gpu_call.pending)
        add_to_batch(gpu_call, gpu_step)
        if (gpu_step.finishing and gpu_step.step.action != ACTION_SEND and gpu_step.mr != NULL
                and gpu_step.mr.memory.on_gpu):
            written = gpu_step
    gpu_step = first_with_slices(gpu_call)
    while gpu_step != NULL:
        list_remove(&gpu_call.streaming, &gpu_step.node)
        add_to_batch(gpu_call, gpu_step)
        gpu_step = first_with_slices(gpu_call)
    if written == NULL:
        return OK
    gpu_call.state = BATCH_FLUSHING
    return mr_flush(written.mr, written.buffer.data, &gpu_call.flush_ticket, fault)


cdef inline bint flush_is_over(const GpuCall* gpu_call) noexcept nogil:
    cdef const Engine* engine = gpu_call.pool.engine
    return engine.wire.flushed >= gpu_call.flush_ticket or engine.fault.code != OK


cdef int advance_batch(Core* core, GpuCall* gpu_call, Fault* fault) noexcept nogil:
    if gpu_call.state == BATCH_COMPLETE:
        while gpu_call.batch.first != NULL and not gpu_call.call.done:
            report_step(core, gpu_call, <GpuStep*>list_pop(&gpu_call.batch))
        gpu_call.state = BATCH_NONE
    if gpu_call.state == BATCH_NONE and not gpu_call.call.done:
        return collect_batch(gpu_call, fault)
    if gpu_call.state == BATCH_FLUSHING and flush_is_over(gpu_call):
        gpu_call.state = BATCH_COLLECTED
        if gpu_call.pool.engine.fault.code != OK:
            fault[0] = gpu_call.pool.engine.fault
            return fault.code
    return OK


cdef inline bint is_idle(const GpuProgress* progress) noexcept nogil:
    return progress.calls.first == NULL and progress.posted == 0


cdef bint can_advance(const GpuProgress* progress, const GpuCall* gpu_call) noexcept nogil:
    if gpu_call.call.done:
        return True
    if gpu_call.state == BATCH_ON_STREAM:
        return not progress.backing_off
    if gpu_call.state == BATCH_FLUSHING:
        return flush_is_over(gpu_call)
    return (
        gpu_call.state != BATCH_NONE or gpu_call.pending.first != NULL
        or first_with_slices(gpu_call) != NULL)


cdef bint has_work(Core* core, void* context) noexcept nogil:
    cdef const GpuProgress* progress = <const GpuProgress*>context
    cdef const GpuCall* gpu_call = <const GpuCall*>list_first(&progress.calls)
    while gpu_call != NULL and not can_advance(progress, gpu_call):
        gpu_call = <const GpuCall*>list_next(&gpu_call.node)
    return gpu_call != NULL or is_idle(progress) or progress.stopping


# ---- The thread

cdef int run_batch(GpuCall* gpu_call, Fault* fault) noexcept nogil:
    cdef bint idle = False
    if cuda_check(cuda_enter(gpu_call.pool.context), "use the GPU's context", fault):
        return fault.code
    cdef int code = gpu_call_enqueue(gpu_call, fault) if gpu_call.state == BATCH_COLLECTED else OK
    if code == OK:
        code = stream_await(gpu_call.stream, 0, &idle, fault)
    cuda_leave()
    gpu_call.state = BATCH_COMPLETE if idle else BATCH_ON_STREAM
    return code


cdef bint advance_call(GpuProgress* progress, GpuCall* gpu_call) noexcept nogil:
    # Returns whether the state of the call's batch has changed.
    cdef Core* core = progress.engine.core
    cdef Fault fault
    cdef int before = gpu_call.state
    cdef int code = advance_batch(core, gpu_call, &fault)
    if code == OK and not gpu_call.call.done and (
            gpu_call.state == BATCH_COLLECTED or gpu_call.state == BATCH_ON_STREAM):
        progress.current = gpu_call
        engine_transmit(progress.engine)
        engine_unlock(progress.engine)
        code = run_batch(gpu_call, &fault)
        engine_lock(progress.engine)
        progress.current = NULL
    if code != OK and not gpu_call.call.done:
        comm_fail(core, gpu_call.call.comm, gpu_call.call.comm.rank, &fault)
    return gpu_call.state != before


cdef void* gpu_progress_main(void* argument) noexcept nogil:
    cdef GpuProgress* progress = <GpuProgress*>argument
    cdef Engine* engine = progress.engine
    cdef timespec pause = ns_timespec(STREAM_POLL_NS)
    cdef int64_t active_ns = 0
    cdef GpuCall* gpu_call
    cdef GpuCall* following
    cdef bint busy
    engine_lock(engine)
    while not progress.stopping:
        if is_idle(progress):
            engine_transmit(engine)
            engine_unlock(engine)
            engine_lock(engine)
            while is_idle(progress) and not progress.stopping:
                pthread_cond_wait(&progress.changed, &engine.lock)
            continue
        busy = False
        gpu_call = <GpuCall*>list_first(&progress.calls)
        while gpu_call != NULL:
            if not gpu_call.call.done and advance_call(progress, gpu_call):
                active_ns = clock_ns()
            busy = busy or (gpu_call.state == BATCH_ON_STREAM and not gpu_call.call.done)
            following = <GpuCall*>list_next(&gpu_call.node)
            if gpu_call.call.done or (
                    gpu_call.state == BATCH_NONE and gpu_call.pending.first == NULL
                    and gpu_call.streaming.first == NULL):
                list_remove(&progress.calls, &gpu_call.node)
            gpu_call = following
        # While it waits for a long kernel, it sleeps only if no message needs the engine's passes.
        progress.backing_off = busy and clock_ns() - active_ns > STREAM_SPIN_NS
        if progress.backing_off and progress.posted == 0:
            engine_transmit(engine)
            engine_unlock(engine)
            nanosleep(&pause, NULL)
            engine_lock(engine)
        else:
            engine_wait(
                engine, has_work, progress, STREAM_POLL_NS if progress.backing_off else WAIT_NS)
    engine_unlock(engine)
    return NULL


cdef public int gpu_progress_start(
    GpuProgress* progress, Engine* engine, Fault* fault,
) noexcept nogil:
    condition_init(&progress.changed)
    progress.engine = engine
    cdef int error = thread_start(&progress.thread, "uccl-py-gpu", gpu_progress_main, progress)
    if error == 0:
        return OK
    progress.engine = NULL
    return fault_set(
        fault, E_DEVICE, "cannot start a thread for the GPU: %s; check `ulimit -u`",
        strerror(error))


cdef public void gpu_progress_stop(GpuProgress* progress) noexcept nogil:
    cdef Engine* engine = progress.engine
    if engine == NULL:
        return
    core_note_event(engine_lock(engine))
    progress.stopping = True
    pthread_cond_broadcast(&progress.changed)
    engine_unlock(engine)
    pthread_join(progress.thread, NULL)
    pthread_cond_destroy(&progress.changed)
    progress.engine = NULL


cdef public void gpu_progress_add(
    GpuProgress* progress, GpuCall* gpu_call, Call* call,
) noexcept nogil:
    gpu_call.call = call
    gpu_call.progress = progress
    if gpu_call.pending.first != NULL:
        schedule(gpu_call.pool.engine.core, gpu_call)


cdef public void gpu_call_free(GpuCall* gpu_call) noexcept nogil:
    if gpu_call == NULL or gpu_call.call == NULL:
        free(gpu_call)
        return
    cdef GpuProgress* progress = <GpuProgress*>gpu_call.progress
    cdef Engine* engine = gpu_call.pool.engine
    engine_lock(engine)
    while progress.current == gpu_call:
        engine_unlock(engine)
        sched_yield()
        engine_lock(engine)
    list_remove(&progress.calls, &gpu_call.node)
    count_posted(gpu_call, -gpu_call.posted)
    engine_unlock(engine)
    gpu_call_free_buffers(gpu_call)
    free(gpu_call.call)
    free(gpu_call)
