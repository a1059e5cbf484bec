# What went wrong, as a code for programs and a sentence for people that names cause and remedy.

from libc.stdint cimport int64_t

cdef enum:
    OK = 0
    E_SETTING = 1       # a bad setting
    E_USAGE = 2         # a bad argument or call
    E_DEVICE = 3        # no usable device, or the local NIC or OS failed
    E_MEMORY = 4
    E_HANDLE = 5        # not one of our handles, or one of another version, wire or address family
    E_UNREACHABLE = 6   # the peer never answered
    E_REFUSED = 7       # the peer has no such listener
    E_PEER_FAILED = 8   # the peer fell silent, or forgot us
    E_CLOSED = 9        # the other end closed the flow, or its engine
    E_ABORTED = 10      # either end aborted the flow; `detail` and `text` are the aborter's
    E_CANCELLED = 11    # this end closed the flow or deregistered the memory
    E_TOO_LARGE = 12    # the message is larger than the buffer it matched; the flow carries on
    E_PROTOCOL = 13     # the peer broke the protocol
    E_MISMATCH = 14     # ranks disagree about a collective

cdef enum:
    FAULT_TEXT_BYTES = 496

cdef struct Fault:
    int code
    int64_t detail      # the aborter's own number, such as the rank that failed first; else 0
    char text[FAULT_TEXT_BYTES]

# Formats like printf, and returns `code`.
cdef extern int fault_set(Fault* fault, int code, const char* form, ...) noexcept nogil
# Copies untrusted text, keeping only what is safe to print.
cdef extern void copy_printable(
    char* target, size_t room, const char* source, size_t length) noexcept nogil
