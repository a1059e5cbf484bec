from cext.base.varargs cimport va_end, va_list, va_start, vsnprintf


cdef public int fault_set(Fault* fault, int code, const char* form, ...) noexcept nogil:
    cdef va_list arguments
    va_start(arguments, form)
    vsnprintf(fault.text, FAULT_TEXT_BYTES, form, arguments)
    va_end(arguments)
    fault.code = code
    fault.detail = 0
    return code
