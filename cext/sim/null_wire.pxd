# Two cores joined by a wire that moves no payload, to time the protocol alone.
#
# The link has a rate and a delay in virtual time. Each end makes a whole pass for every `pass_ns`
# of it, as a busy progress thread would, so ACKs and grants are as frequent as in use.

from libc.stdint cimport int64_t, uint32_t, uint64_t

cdef struct NullLink:
    uint32_t chunk_bytes
    bint piped
    double bits_per_second
    int64_t delay_ns        # one way
    int64_t pass_ns
    uint64_t message_bytes

cdef struct NullResult:
    uint64_t chunks
    uint64_t control_packets
    int64_t virtual_ns
    int64_t cpu_ns          # of both ends, and of the wire's copying of headers

# Streams about this many chunks after a warm-up. False if memory was short or the stream stalled.
cdef extern bint null_wire_run(
    const NullLink* link, uint64_t chunks, NullResult* result) noexcept nogil
