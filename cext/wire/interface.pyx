from libc.stdint cimport UINT64_MAX, uint8_t
from libc.stdio cimport snprintf
from libc.stdlib cimport strtol
from libc.string cimport memset, strcspn, strlen, strncmp, strrchr, strspn, strstr
from posix.fcntl cimport O_CLOEXEC, O_RDONLY, open
from posix.resource cimport RLIM_INFINITY, getrlimit, rlimit
from posix.stdlib cimport realpath
from posix.unistd cimport close, read

from cext.base.varargs cimport va_end, va_list, va_start, vsnprintf
from cext.core.packet cimport address_is_ipv4
from cext.wire.sockets cimport AF_INET, AF_INET6, inet_ntop

cdef extern from "<limits.h>":
    enum:
        PATH_MAX

cdef extern from "<sys/resource.h>":
    enum:
        RLIMIT_MEMLOCK

cdef extern from "<linux/capability.h>":
    enum:
        CAP_IPC_LOCK
        _LINUX_CAPABILITY_VERSION_3
    struct CapabilityQuery "__user_cap_header_struct":
        uint32_t version
    struct Capabilities "__user_cap_data_struct":
        uint32_t effective

cdef extern from "<sys/syscall.h>" nogil:
    enum:
        SYS_capget
    long syscall(long, ...)


cdef public int filter_field(const char* entry, int position) noexcept nogil:
    for _ in range(position):
        entry += strcspn(entry, ":,")
        if entry[0] != c':':
            return -1
        entry += 1
    return strtol(entry, NULL, 10) if strcspn(entry, ":,") != 0 else -1


cdef inline const char* first_entry(const char* pattern) noexcept nogil:
    pattern += pattern[0] == c'^'
    return pattern + (pattern[0] == c'=')


cdef public const char* filter_entry(
    const char* pattern, const char* name, int port,
) noexcept nogil:
    cdef bint exact = pattern[pattern[0] == c'^'] == c'='
    cdef const char* entry = first_entry(pattern)
    cdef size_t length
    while entry[0] != 0:
        length = strcspn(entry, ":,")
        if (length != 0 and strncmp(entry, name, length) == 0 and not (exact and name[length])
                and (port == -1 or filter_field(entry, 1) in (-1, port))):
            return entry
        entry += strcspn(entry, ",")
        entry += entry[0] == c','
    return NULL


cdef public bint filter_selects(const char* pattern, const char* name, int port) noexcept nogil:
    cdef const char* entry = first_entry(pattern)
    while entry[0] == c',' or entry[0] == c':':
        entry += max(strcspn(entry, ","), 1)
    # A filter in which no entry has a name selects everything.
    return entry[0] == 0 or (filter_entry(pattern, name, port) != NULL) != (pattern[0] == c'^')


cdef public bint options_allow(const WireOptions* options, const Address* address) noexcept nogil:
    cdef int bit
    for bit in range(options.range_bits):
        if (address.ip[bit >> 3] ^ options.range.ip[bit >> 3]) & (0x80 >> (bit & 7)):
            return False
    return True


cdef public void address_format(const Address* address, char* text) noexcept nogil:
    if address_is_ipv4(address):
        inet_ntop(AF_INET, <const uint8_t*>address.ip + 12, text, ADDRESS_TEXT_BYTES)
    else:
        inet_ntop(AF_INET6, <const uint8_t*>address.ip, text, ADDRESS_TEXT_BYTES)


cdef public bint sysfs_read(char* text, size_t size, const char* form, ...) noexcept nogil:
    cdef char path[PATH_MAX]
    cdef va_list arguments
    va_start(arguments, form)
    vsnprintf(path, sizeof(path), form, arguments)
    va_end(arguments)
    text[0] = 0
    cdef int fd = open(path, O_RDONLY | O_CLOEXEC)
    if fd < 0:
        return False
    cdef ssize_t length = read(fd, text, size - 1)
    close(fd)
    text[max(length, 0)] = 0
    text[strcspn(text, "\n")] = 0
    return length > 0


cdef bint is_pci_address(const char* name) noexcept nogil:
    # Whether the name has the form 0000:3b:00.0.
    return strlen(name) >= 12 and strspn(name, "0123456789abcdef:.") == strlen(name)


cdef public void device_find_pci_path(Device* device, const char* link) noexcept nogil:
    cdef char path[PATH_MAX]
    cdef char* last
    device.pci_path[0] = 0
    if realpath(link, path) == NULL:
        return
    # A virtio NIC or a sub-function hangs below its PCI device.
    last = strrchr(path, c'/')
    while last != NULL and not is_pci_address(last + 1):
        last[0] = 0
        last = strrchr(path, c'/')
    if last != NULL and strlen(path) < sizeof(device.pci_path):
        snprintf(device.pci_path, sizeof(device.pci_path), "%.255s", path)


cdef bint has_ipc_lock() noexcept nogil:
    # CAP_IPC_LOCK lifts the memlock limit, but only in the initial user namespace, which is the one
    # that maps every user.
    cdef CapabilityQuery query
    cdef Capabilities capabilities[2]
    cdef char users[64]
    memset(&query, 0, sizeof(query))
    query.version = _LINUX_CAPABILITY_VERSION_3
    return (
        syscall(SYS_capget, &query, capabilities) == 0
        and capabilities[0].effective >> CAP_IPC_LOCK & 1
        and sysfs_read(users, sizeof(users), "/proc/self/uid_map")
        and strstr(users, " 4294967295") != NULL)


cdef public uint64_t verbs_memlock_limit() noexcept nogil:
    cdef rlimit limit
    if has_ipc_lock():
        return UINT64_MAX
    getrlimit(RLIMIT_MEMLOCK, &limit)
    return UINT64_MAX if limit.rlim_cur == <uint64_t>RLIM_INFINITY else limit.rlim_cur
