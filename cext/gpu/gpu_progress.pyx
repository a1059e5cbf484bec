from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.stdlib cimport calloc, free
from libc.string cimport strerror
from posix.time cimport nanosleep, timespec

from cext.base.clock cimport clock_ns, ns_timespec
from cext.base.fault cimport E_DEVICE, OK, Fault, fault_set
from cext.base.list cimport list_append, list_first, list_next, list_pop, list_remove
from cext.base.threads cimport (
    condition_init, pthread_cond_broadcast, pthread_cond_destroy, pthread_cond_wait, pthread_join,
    sched_yield, thread_start)
from cext.collective.comm cimport comm_blame
from cext.collective.executor cimport call_finish_step, call_post_step
from cext.collective.placement cimport GpuHooks
from cext.collective.program cimport ACTION_COPY, ACTION_SEND
from cext.core.api cimport Core, core_note_event, core_send_ready
from cext.engine.engine cimport engine_lock, engine_transmit, engine_unlock, engine_wait
from cext.engine.mr_cache cimport mr_flush
from cext.gpu.blocks cimport block_give
from cext.gpu.cuda cimport cuda_check, cuda_enter, cuda_leave
from cext.gpu.gpu_call cimport (
    JOB_BUSY, JOB_FLUSHING, JOB_GATHERED, JOB_IDLE, JOB_READY, Item, gpu_call_clear,
    gpu_call_enqueue, gpu_call_give_scratch)
from cext.gpu.slices cimport arrivals_waiting
from cext.gpu.streams cimport stream_await

cdef enum:
    WAIT_NS = 50000000
    SPIN_NS = 200000        # after this long, a busy stream is in somebody's long kernel
    NAP_NS = 20000


# ---- What the executor calls

cdef void wake(Core* core, GpuCall* job) noexcept nogil:
    cdef GpuProgress* pump = <GpuProgress*>job.pump
    core_note_event(core)
    if pump != NULL and job.link.owner == NULL:
        list_append(&pump.jobs, &job.link, job)
        pthread_cond_broadcast(&pump.changed)


cdef inline void count_posted(GpuCall* job, int64_t change) noexcept nogil:
    job.posted += change
    (<GpuProgress*>job.pump).posted += change


cdef void on_start(Core* core, GpuHooks* delegate, uint32_t index) noexcept nogil:
    cdef GpuCall* job = <GpuCall*>delegate
    list_append(&job.inbox, &job.items[index].link, &job.items[index])
    wake(core, job)


cdef void on_moved(Core* core, GpuHooks* delegate, uint32_t index, uint64_t size) noexcept nogil:
    cdef GpuCall* job = <GpuCall*>delegate
    cdef Item* item = &job.items[index]
    item.moved = True
    item.size = size
    item.request = NULL
    count_posted(job, -1)
    wake(core, job)
    if not item.batched:
        list_remove(&job.streaming, &item.link)
        list_append(&job.inbox, &item.link, item)


cdef public GpuCall* gpu_call_create(Store* store, uint32_t steps) noexcept nogil:
    cdef GpuCall* job = <GpuCall*>calloc(1, sizeof(GpuCall) + steps * sizeof(Item))
    if job != NULL:
        job.store = store
        job.items = <Item*>(job + 1)
        job.delegate.start = on_start
        job.delegate.moved = on_moved
    return job


# ---- With the engine locked

cdef void hand_back(Core* core, GpuCall* job, Item* item) noexcept nogil:
    cdef uint32_t index = item - job.items
    if item.closing or item.step.action >= ACTION_COPY:
        block_give(job.store, item.block)
        item.block = NULL
        job.finished += 1
        if job.finished == job.run.program.step_count:
            gpu_call_give_scratch(job)
        call_finish_step(core, job.run, index)
        return
    if not item.posted:
        item.posted = True
        count_posted(job, 1)
        item.request = call_post_step(core, job.run, index, &item.buffer)
    elif item.step.action == ACTION_SEND and not item.moved and not item.request.done:
        core_send_ready(core, item.request, item.buffer.unready_bytes)
    item.batched = False
    if item.moved:
        list_append(&job.inbox, &item.link, item)
    elif item.buffer.unready_bytes != 0 or item.arrivals.filled != NULL:
        list_append(&job.streaming, &item.link, item)


cdef Item* next_slices(const GpuCall* job) noexcept nogil:
    cdef Item* item = <Item*>list_first(&job.streaming)
    while item != NULL and item.buffer.unready_bytes == 0 and not arrivals_waiting(&item.arrivals):
        item = <Item*>list_next(&item.link)
    return item


cdef int gather(GpuCall* job, Fault* fault) noexcept nogil:
    cdef Item* written = NULL
    cdef Item* item = next_slices(job)
    while item != NULL:
        list_remove(&job.streaming, &item.link)
        list_append(&job.inbox, &item.link, item)
        item = next_slices(job)
    while job.inbox.first != NULL:
        item = <Item*>list_pop(&job.inbox)
        item.step = &job.run.program.steps[item - job.items]
        item.closing = item.moved
        item.batched = True
        list_append(&job.batch, &item.link, item)
        job.state = JOB_GATHERED
        if (item.closing and item.step.action != ACTION_SEND and item.pin != NULL
                and item.pin.span.on_gpu):
            written = item
    if written == NULL:
        return OK
    job.state = JOB_FLUSHING
    return mr_flush(written.pin, written.buffer.data, &job.flush_ticket, fault)


cdef inline bint flush_is_over(const GpuCall* job) noexcept nogil:
    cdef const Engine* engine = job.store.engine
    return engine.wire.flushed >= job.flush_ticket or engine.fault.code != OK


cdef int exchange(Core* core, GpuCall* job, Fault* fault) noexcept nogil:
    if job.state == JOB_READY:
        while job.batch.first != NULL and not job.run.done:
            hand_back(core, job, <Item*>list_pop(&job.batch))
        job.state = JOB_IDLE
    if job.state == JOB_IDLE and not job.run.done:
        return gather(job, fault)
    if job.state == JOB_FLUSHING and flush_is_over(job):
        job.state = JOB_GATHERED
        if job.store.engine.fault.code != OK:
            fault[0] = job.store.engine.fault
            return fault.code
    return OK


cdef inline bint is_idle(const GpuProgress* pump) noexcept nogil:
    return pump.jobs.first == NULL and pump.posted == 0


cdef bint can_advance(const GpuProgress* pump, const GpuCall* job) noexcept nogil:
    if job.run.done:
        return True
    if job.state == JOB_BUSY:
        return not pump.napping
    if job.state == JOB_FLUSHING:
        return flush_is_over(job)
    return job.state != JOB_IDLE or job.inbox.first != NULL or next_slices(job) != NULL


cdef bint has_work(Core* core, void* context) noexcept nogil:
    cdef const GpuProgress* pump = <const GpuProgress*>context
    cdef const GpuCall* job = <const GpuCall*>list_first(&pump.jobs)
    while job != NULL and not can_advance(pump, job):
        job = <const GpuCall*>list_next(&job.link)
    return job != NULL or is_idle(pump) or pump.stopping


# ---- The thread

cdef int use_gpu(GpuCall* job, Fault* fault) noexcept nogil:
    cdef bint idle = False
    if cuda_check(cuda_enter(job.store.context), "use the GPU's context", fault):
        return fault.code
    cdef int code = gpu_call_enqueue(job, fault) if job.state == JOB_GATHERED else OK
    if code == OK:
        code = stream_await(job.stream, 0, &idle, fault)
    cuda_leave()
    job.state = JOB_READY if idle else JOB_BUSY
    return code


cdef bint serve(GpuProgress* pump, GpuCall* job) noexcept nogil:
    # True if the job got anywhere.
    cdef Core* core = pump.engine.core
    cdef Fault fault
    cdef int before = job.state
    cdef int code = exchange(core, job, &fault)
    if code == OK and not job.run.done and (job.state == JOB_GATHERED or job.state == JOB_BUSY):
        pump.current = job
        engine_transmit(pump.engine)
        engine_unlock(pump.engine)
        code = use_gpu(job, &fault)
        engine_lock(pump.engine)
        pump.current = NULL
    if code != OK and not job.run.done:
        comm_blame(core, job.run.comm, job.run.comm.rank, &fault)
    return job.state != before


cdef void* gpu_progress_main(void* argument) noexcept nogil:
    cdef GpuProgress* pump = <GpuProgress*>argument
    cdef Engine* engine = pump.engine
    cdef timespec nap = ns_timespec(NAP_NS)
    cdef int64_t active_ns = 0
    cdef GpuCall* job
    cdef GpuCall* following
    cdef bint busy
    engine_lock(engine)
    while not pump.stopping:
        if is_idle(pump):
            engine_transmit(engine)
            engine_unlock(engine)
            engine_lock(engine)
            while is_idle(pump) and not pump.stopping:
                pthread_cond_wait(&pump.changed, &engine.lock)
            continue
        busy = False
        job = <GpuCall*>list_first(&pump.jobs)
        while job != NULL:
            if not job.run.done and serve(pump, job):
                active_ns = clock_ns()
            busy = busy or (job.state == JOB_BUSY and not job.run.done)
            following = <GpuCall*>list_next(&job.link)
            if job.run.done or (job.state == JOB_IDLE and job.inbox.first == NULL
                                and job.streaming.first == NULL):
                list_remove(&pump.jobs, &job.link)
            job = following
        # While it waits for a long kernel, it sleeps only if no message needs the engine driven.
        pump.napping = busy and clock_ns() - active_ns > SPIN_NS
        if pump.napping and pump.posted == 0:
            engine_transmit(engine)
            engine_unlock(engine)
            nanosleep(&nap, NULL)
            engine_lock(engine)
        else:
            engine_wait(engine, has_work, pump, NAP_NS if pump.napping else WAIT_NS)
    engine_unlock(engine)
    return NULL


cdef public int gpu_progress_start(GpuProgress* pump, Engine* engine, Fault* fault) noexcept nogil:
    condition_init(&pump.changed)
    pump.engine = engine
    cdef int error = thread_start(&pump.thread, "uccl-py-gpu", gpu_progress_main, pump)
    if error == 0:
        return OK
    pump.engine = NULL
    return fault_set(
        fault, E_DEVICE, "cannot start a thread for the GPU: %s; check `ulimit -u`",
        strerror(error))


cdef public void gpu_progress_stop(GpuProgress* pump) noexcept nogil:
    cdef Engine* engine = pump.engine
    if engine == NULL:
        return
    engine_lock(engine).events += 1
    pump.stopping = True
    pthread_cond_broadcast(&pump.changed)
    engine_unlock(engine)
    pthread_join(pump.thread, NULL)
    pthread_cond_destroy(&pump.changed)
    pump.engine = NULL


cdef public void gpu_progress_add(GpuProgress* pump, GpuCall* job, Call* run) noexcept nogil:
    job.run = run
    job.pump = pump
    if job.inbox.first != NULL:
        wake(job.store.engine.core, job)


cdef public void gpu_call_free(GpuCall* job) noexcept nogil:
    if job == NULL or job.run == NULL:
        free(job)
        return
    cdef GpuProgress* pump = <GpuProgress*>job.pump
    cdef Engine* engine = job.store.engine
    engine_lock(engine)
    while pump.current == job:
        engine_unlock(engine)
        sched_yield()
        engine_lock(engine)
    list_remove(&pump.jobs, &job.link)
    count_posted(job, -job.posted)
    engine_unlock(engine)
    gpu_call_clear(job)
    free(job.run)
    free(job)
