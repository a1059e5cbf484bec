from libc.stdint cimport uint8_t
from libc.stdio cimport snprintf
from libc.stdlib cimport strtol
from libc.string cimport strcspn, strlen, strncmp, strrchr, strspn
from posix.fcntl cimport O_CLOEXEC, O_RDONLY, open
from posix.stdlib cimport realpath
from posix.unistd cimport close, read

from cext.base.varargs cimport va_end, va_list, va_start, vsnprintf
from cext.core.packet cimport address_is_ipv4
from cext.wire.sockets cimport AF_INET, AF_INET6, inet_ntop

cdef extern from "<limits.h>":
    enum:
        PATH_MAX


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
        inet_ntop(AF_INET, <const uint8_t*>address.ip + 12, text, 46)
    else:
        inet_ntop(AF_INET6, <const uint8_t*>address.ip, text, 46)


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
    # Such as 0000:3b:00.0
    return strlen(name) >= 12 and strspn(name, "0123456789abcdef:.") == strlen(name)


cdef public void device_locate(Device* device, const char* link) noexcept nogil:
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
