from libc.errno cimport EFBIG, EPROTO, errno
from libc.stdint cimport uintptr_t
from posix.mman cimport (
    MAP_FAILED, MAP_POPULATE, MAP_SHARED, PROT_READ, PROT_WRITE, madvise, mmap, munmap)
from posix.resource cimport RLIMIT_FSIZE, getrlimit, rlimit
from posix.stat cimport fstat, struct_stat
from posix.uio cimport iovec
from posix.unistd cimport close

from cext.base.affinity cimport affinity_of_job
from cext.base.threads cimport atomic_set
from cext.core.mailbox_api cimport FIFO_BYTES_MIN, fifo_at

cdef extern from "<sys/mman.h>" nogil:
    enum:
        MFD_CLOEXEC, MFD_ALLOW_SEALING, MADV_DONTFORK
    int memfd_create(const char*, unsigned)

cdef extern from "<fcntl.h>" nogil:
    enum:
        F_ADD_SEALS, F_GET_SEALS, F_SEAL_SHRINK, F_SEAL_SEAL
    int fcntl(int, int, ...)
    int fallocate(int, int, long, long)

cdef extern from "<sys/uio.h>" nogil:
    ssize_t process_vm_readv(
        int, const iovec*, unsigned long, const iovec*, unsigned long, unsigned long)

cdef extern from "<sys/random.h>" nogil:
    ssize_t getrandom(void*, size_t, unsigned)

cdef enum:
    HEADER_BYTES = 4096     # holds both Sides
    FIFO_BYTES_MAX = 1 << 26


cdef inline size_t fifo_size(size_t region_bytes) noexcept nogil:
    return (region_bytes - HEADER_BYTES) // 2


cdef inline int failure(int error) noexcept nogil:
    (&errno)[0] = error
    return -1


cdef int map_side(Region* region, int fd, size_t size, int side) noexcept nogil:
    cdef void* memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, fd, 0)
    if memory == MAP_FAILED:
        return -1
    madvise(memory, size, MADV_DONTFORK)
    region.memory, region.size = memory, size
    region.own, region.peer = <Side*>memory + side, <Side*>memory + (1 - side)
    getrandom(&region.token, sizeof(region.token), 0)
    region.own.token = region.token
    region.own.token_address = <uintptr_t>&region.token
    affinity_of_job(&region.own.cpus)
    return 0


cdef public int region_create(Region* region, uint32_t fifo_bytes) noexcept nogil:
    cdef size_t size = HEADER_BYTES + 2 * <size_t>fifo_bytes
    cdef rlimit limit
    if getrlimit(RLIMIT_FSIZE, &limit) == 0 and limit.rlim_cur < size:
        return failure(EFBIG)       # the kernel would also send a signal that ends the process
    cdef int fd = memfd_create("uccl-py", MFD_CLOEXEC | MFD_ALLOW_SEALING)
    cdef int error
    if fd < 0 or (
            fallocate(fd, 0, 0, size) == 0
            and fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_SEAL) == 0
            and map_side(region, fd, size, 0) == 0):
        return fd
    error = errno
    close(fd)
    return failure(error)


cdef public int region_join(Region* region, int fd) noexcept nogil:
    cdef struct_stat status
    cdef int seals = fcntl(fd, F_GET_SEALS)
    if seals < 0 or fstat(fd, &status) != 0:
        return -1
    cdef size_t size = fifo_size(status.st_size)
    if (not seals & F_SEAL_SHRINK or not FIFO_BYTES_MIN <= size <= FIFO_BYTES_MAX
            or size & (size - 1) != 0):
        return failure(EPROTO)
    return map_side(region, fd, HEADER_BYTES + 2 * size, 1)


cdef public void region_loop_back(Region* region) noexcept nogil:
    region.peer = region.own


cdef public bint region_open(Region* region, MailboxEnds* ends) noexcept nogil:
    cdef size_t size = fifo_size(region.size)
    cdef char* first = <char*>region.memory + HEADER_BYTES
    cdef Side* sides = <Side*>region.memory
    ends.incoming = fifo_at(&region.own.receipt, first + (region.own - sides) * size, size)
    ends.outgoing = fifo_at(&region.peer.receipt, first + (region.peer - sides) * size, size)
    ends.peer_can_pull = &region.peer.can_pull
    atomic_set(&region.own.can_pull, True)
    return region_pull(region, NULL, 0, 0)


cdef public bint region_pull(
    Region* region, char* target, uint64_t address, size_t length,
) noexcept nogil:
    # The token shows that the process is still the peer, and not another with its number.
    cdef uint64_t token = ~region.peer.token
    cdef iovec ours[2]
    cdef iovec theirs[2]
    ours[0].iov_base, theirs[0].iov_base = &token, <void*><uintptr_t>region.peer.token_address
    ours[1].iov_base, theirs[1].iov_base = target, <void*><uintptr_t>address
    ours[0].iov_len = theirs[0].iov_len = sizeof(token)
    ours[1].iov_len = theirs[1].iov_len = length
    cdef ssize_t copied = process_vm_readv(region.peer_pid, ours, 2, theirs, 2, 0)
    if token != region.peer.token:
        atomic_set(&region.own.can_pull, False)
        return False
    return copied == <ssize_t>(sizeof(token) + length)


cdef public void region_close(Region* region) noexcept nogil:
    if region.own != NULL:
        munmap(region.memory, region.size)
        region.own = NULL
