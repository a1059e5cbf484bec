# DLPack's structs and constants, as of version 1.

from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t

cdef enum:
    DEVICE_CPU = 1
    DEVICE_CUDA = 2
    DEVICE_PINNED = 3
    DEVICE_MANAGED = 13

cdef enum:
    FLAG_READ_ONLY = 1
    FLAG_COPIED = 2

cdef struct Tensor:
    char* data
    int32_t device_type
    int32_t device_id
    int32_t ndim
    uint8_t code
    uint8_t bits
    uint16_t lanes
    int64_t* shape
    int64_t* strides        # in elements; NULL if contiguous
    uint64_t byte_offset

cdef struct Versioned:
    # What a capsule of version 1 points at. An older capsule points straight at a Tensor.
    uint32_t major
    uint32_t minor
    void* manager
    void* deleter
    uint64_t flags
    Tensor tensor
