cdef extern from "<stdarg.h>" nogil:
    ctypedef struct va_list:
        pass
    void va_start(va_list arguments, const char* last)
    void va_end(va_list arguments)

cdef extern from "<stdio.h>" nogil:
    int vsnprintf(char* text, size_t size, const char* form, va_list arguments)
