from libc.stdio cimport snprintf


cdef public void call_name_format(
    const CallName* name, const char* group_name, char* text,
) noexcept nogil:
    snprintf(
        text, CALL_TEXT_BYTES,
        '%s (tag %lld in group "%s")' if name.is_message else '%s (collective %lld of group "%s")',
        name.call, <long long>name.number, group_name)
