from libc.errno cimport EAGAIN, errno
from libc.stdint cimport int64_t, intptr_t
from libc.stdio cimport snprintf
from libc.stdlib cimport atexit
from libc.string cimport memset, strcpy
from posix.time cimport timespec
from posix.unistd cimport STDERR_FILENO, write

from cext.base.clock cimport clock_ns, ns_timespec
from cext.base.threads cimport (
    atomic_get, atomic_set, condition_init, pthread_atfork, pthread_cond_broadcast, pthread_cond_t,
    pthread_cond_timedwait, pthread_detach, pthread_mutex_lock, pthread_mutex_t,
    pthread_mutex_unlock, pthread_t, thread_start)
from cext.base.varargs cimport va_end, va_list, va_start, vsnprintf

cdef extern from "<pthread.h>" nogil:
    int pthread_once(int*, void (*)() noexcept nogil)

cdef extern from "<poll.h>" nogil:
    struct pollfd:
        int fd
        short events
    enum:
        POLLOUT
    int poll(pollfd*, unsigned long, int)

cdef enum:
    LINE_BYTES = 1024
    LINES_MAX = 512
    FLUSH_WAIT_NS = 500000000
    EXIT_WAIT_NS = 2000000000

cdef struct Line:
    int level
    int64_t queued_ns
    char text[LINE_BYTES]

cdef struct Queue:
    pthread_mutex_t lock    # never held while a line is written
    pthread_cond_t written
    bint has_writer
    int64_t added           # these three count lines since the process started
    int64_t taken           # by the writer, or dropped
    int64_t finished
    int64_t oldest_ns       # when the oldest unfinished line was queued

cdef Queue queue
cdef Line lines[LINES_MAX]  # a ring, so that running out of memory can be logged too
cdef int prepared
cdef int64_t sink_address
cdef int64_t levels_beyond_warn


cdef void to_stderr(const char* text) noexcept nogil:
    # Not through stdio, whose lock the application's own writes and its exit would wait for.
    cdef char whole[LINE_BYTES + 16]
    cdef pollfd watched
    cdef ssize_t count
    cdef ssize_t done = 0
    cdef ssize_t length = snprintf(whole, sizeof(whole), "uccl-py: %s\n", text)
    watched.fd = STDERR_FILENO
    watched.events = POLLOUT
    while done < length:
        count = write(STDERR_FILENO, whole + done, length - done)
        if count > 0:
            done += count
        elif count == 0 or errno != EAGAIN or poll(&watched, 1, -1) < 0:
            return


cdef void deliver(int level, const char* text) noexcept nogil:
    cdef LogSink sink = <LogSink><intptr_t>atomic_get(&sink_address)
    if sink != NULL:
        sink(level, text)
    else:
        to_stderr(text)


cdef void drain() noexcept nogil:
    # For the writer, with the queue locked.
    cdef Line line
    cdef char notice[96]
    cdef int64_t dropped, position
    while queue.taken < queue.added:
        line = lines[queue.taken % LINES_MAX]
        dropped = queue.taken - queue.finished
        position = queue.taken = queue.taken + 1
        queue.oldest_ns = line.queued_ns
        pthread_mutex_unlock(&queue.lock)
        if dropped != 0:
            snprintf(
                notice, sizeof(notice), "%lld lines of this log were lost while it was not read",
                <long long>dropped)
            deliver(LOG_WARN, notice)
        deliver(line.level, line.text)
        pthread_mutex_lock(&queue.lock)
        queue.finished = position
        pthread_cond_broadcast(&queue.written)
    queue.has_writer = False


cdef void* write_lines(void* unused) noexcept nogil:
    pthread_mutex_lock(&queue.lock)
    drain()
    pthread_mutex_unlock(&queue.lock)
    return NULL


cdef void start_writer() noexcept nogil:
    cdef pthread_t thread
    if not queue.has_writer and thread_start(&thread, "uccl-py-log", write_lines, NULL) == 0:
        pthread_detach(thread)
        queue.has_writer = True


cdef void wait_for_lines(bint exiting) noexcept nogil:
    cdef timespec until
    pthread_mutex_lock(&queue.lock)
    cdef int64_t wanted = queue.added
    if queue.finished < wanted:
        start_writer()
        if not queue.has_writer:
            # The error to report may be just that no thread can be started.
            queue.has_writer = True
            drain()
    if queue.finished < wanted:
        until = ns_timespec(
            clock_ns() + EXIT_WAIT_NS if exiting else queue.oldest_ns + FLUSH_WAIT_NS)
    while queue.finished < wanted:
        if pthread_cond_timedwait(&queue.written, &queue.lock, &until) != 0:
            break
    pthread_mutex_unlock(&queue.lock)


cdef public void log_flush() noexcept nogil:
    wait_for_lines(False)


cdef void flush_at_exit() noexcept nogil:
    wait_for_lines(True)


cdef void reset() noexcept nogil:
    # A forked child has no writer, and the queued lines are its parent's to write.
    memset(&queue, 0, sizeof(queue))
    condition_init(&queue.written)


cdef void prepare() noexcept nogil:
    condition_init(&queue.written)
    pthread_atfork(NULL, NULL, reset)
    atexit(flush_at_exit)


cdef public void log_set_sink(LogSink sink) noexcept nogil:
    atomic_set(&sink_address, <intptr_t>sink)


cdef public void log_set_level(int level) noexcept nogil:
    # This comes before any engine starts, so at exit the log is flushed after they have stopped.
    pthread_once(&prepared, prepare)
    atomic_set(&levels_beyond_warn, level - LOG_WARN)


cdef public void log_write(int level, const char* form, ...) noexcept nogil:
    cdef char text[LINE_BYTES]
    cdef va_list arguments
    if atomic_get(&sink_address) == 0 and level - LOG_WARN > atomic_get(&levels_beyond_warn):
        return
    va_start(arguments, form)
    vsnprintf(text, sizeof(text), form, arguments)
    va_end(arguments)
    pthread_once(&prepared, prepare)
    pthread_mutex_lock(&queue.lock)
    cdef Line* line = &lines[queue.added % LINES_MAX]
    line.level = level
    line.queued_ns = clock_ns()
    strcpy(line.text, text)
    if queue.finished == queue.added:
        queue.oldest_ns = line.queued_ns
    queue.added += 1
    queue.taken = max(queue.taken, queue.added - LINES_MAX)
    start_writer()
    pthread_mutex_unlock(&queue.lock)
