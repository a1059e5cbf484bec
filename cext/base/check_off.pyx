cdef public bint checks_enabled() noexcept nogil:
    return False


cdef public void check_failed(const char* invariant) noexcept nogil:
    pass
