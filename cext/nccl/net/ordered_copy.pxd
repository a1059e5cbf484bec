# Copying a chunk into a buffer that a GPU may already be reading.
#
# Under NCCL's LL and LL128 protocols a GPU polls flags inside the receive buffer. LL needs each
# aligned 8 bytes to appear at once. LL128 needs the last 8 of each 128 to appear no earlier than
# the rest. memcpy promises neither, and nothing tells a plugin which protocol a message uses.

from libc.stdint cimport uint64_t

from cext.core.api cimport Buffer

# A Buffer.place function whose stores are ordered and sized so that both protocols are safe.
cdef extern void place_in_order(
    const Buffer* buffer, uint64_t offset, const char* source, size_t length) noexcept nogil
