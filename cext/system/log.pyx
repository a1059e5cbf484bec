from libc.stdint cimport int64_t, intptr_t
from libc.stdio cimport fprintf, stderr

from cext.core.varargs cimport va_end, va_list, va_start, vsnprintf
from cext.system.threads cimport atomic_get, atomic_set

cdef int64_t sink_address
cdef int64_t levels_beyond_warn


cdef public void log_set_sink(LogSink sink) noexcept nogil:
    atomic_set(&sink_address, <intptr_t>sink)


cdef public void log_set_level(int level) noexcept nogil:
    atomic_set(&levels_beyond_warn, level - LOG_WARN)


cdef public void log_write(int level, const char* form, ...) noexcept nogil:
    cdef char text[1024]
    cdef va_list arguments
    cdef LogSink sink = <LogSink><intptr_t>atomic_get(&sink_address)
    if sink == NULL and level - LOG_WARN > atomic_get(&levels_beyond_warn):
        return
    va_start(arguments, form)
    vsnprintf(text, sizeof(text), form, arguments)
    va_end(arguments)
    if sink != NULL:
        sink(level, text)
    else:
        fprintf(stderr, "uccl-py: %s\n", text)
