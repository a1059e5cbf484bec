# The one place where fault codes become exceptions.

cdef dict EXCEPTIONS = {
    faults.E_SETTING: _errors.SettingError,
    faults.E_USAGE: _errors.UsageError,
    faults.E_DEVICE: _errors.DeviceError,
    faults.E_MEMORY: MemoryError,
    faults.E_HANDLE: _errors.UsageError,
    faults.E_UNREACHABLE: _errors.PeerError,
    faults.E_REFUSED: _errors.PeerError,
    faults.E_PEER_FAILED: _errors.PeerError,
    faults.E_CLOSED: _errors.PeerError,
    faults.E_ABORTED: _errors.PeerError,
    faults.E_CANCELLED: _errors.ClosedError,
    faults.E_TOO_LARGE: _errors.TruncationError,
    faults.E_PROTOCOL: _errors.PeerError,
    faults.E_MISMATCH: _errors.MismatchError,
}


cdef str text_of(const char* text):
    # Text may come from a peer, or have been cut in the middle of a character.
    return text.decode("utf-8", "replace")


cdef object exception_for(const Fault* fault):
    engine_note_error(fault)
    return EXCEPTIONS[fault.code](text_of(fault.text))


cdef int check(int code, const Fault* fault) except -1:
    if code != OK:
        raise exception_for(fault)
    return 0
