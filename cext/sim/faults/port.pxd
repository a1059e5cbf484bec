# One direction of a link: a drop-tail queue, a serialiser and a cable.

from libc.stdint cimport int64_t, uint32_t, uint64_t

cdef enum:
    FRAMING_BYTES = 42      # Ethernet, IPv4 and UDP headers

cdef struct Port:
    double bits_per_second
    int64_t delay_ns
    int64_t buffer_bytes    # 0: unbounded
    double free_ns          # when everything queued will have been sent
    uint64_t packets        # accepted
    uint64_t drops


cdef inline int64_t port_enqueue(Port* port, int64_t now_ns, uint32_t length) noexcept nogil:
    # When the last bit leaves of a packet that can start at `now_ns`, or -1 if there is no room.
    cdef double byte_ns = 8e9 / port.bits_per_second
    cdef double start_ns = max(port.free_ns, <double>now_ns)
    cdef double end_ns = start_ns + (length + FRAMING_BYTES) * byte_ns
    if port.buffer_bytes > 0 and end_ns - now_ns > port.buffer_bytes * byte_ns:
        port.drops += 1
        return -1
    port.free_ns = end_ns
    port.packets += 1
    return <int64_t>end_ns + 1
