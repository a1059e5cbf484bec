from cext.base.varargs cimport va_end, va_list, va_start, vsnprintf


cdef public int fault_set(Fault* fault, int code, const char* form, ...) noexcept nogil:
    cdef va_list arguments
    va_start(arguments, form)
    vsnprintf(fault.text, FAULT_TEXT_BYTES, form, arguments)
    va_end(arguments)
    fault.code = code
    fault.detail = 0
    return code


cdef public void copy_printable(
    char* target, size_t room, const char* source, size_t length,
) noexcept nogil:
    cdef size_t i = 0
    while i < length and i + 1 < room and source[i] != 0:
        target[i] = c'?' if <unsigned char>source[i] < 32 or source[i] == 127 else source[i]
        i += 1
    target[i] = 0
