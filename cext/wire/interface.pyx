from libc.stdint cimport uint8_t
from libc.stdio cimport snprintf
from libc.stdlib cimport strtol
from libc.string cimport strcspn, strlen, strncmp, strrchr, strspn
from posix.fcntl cimport O_CLOEXEC, O_RDONLY, open
from posix.stdlib cimport realpath
from posix.unistd cimport close, read

from cext.core.packet cimport address_is_ipv4
from cext.core.varargs cimport va_end, va_list, va_start, vsnprintf
from cext.wire.sockets cimport AF_INET, AF_INET6, inet_ntop

cdef extern from "<limits.h>":
    enum:
        PATH_MAX


cdef bint entry_matches(const char* entry, bint exact, const char* name, int port) noexcept nogil:
    cdef size_t length = strcspn(entry, ":,")
    if length == 0 or strncmp(entry, name, length) != 0 or (exact and strlen(name) != length):
        return False
    if entry[length] != c':' or not c'0' <= entry[length + 1] <= c'9':
        return True
    return strtol(entry + length + 1, NULL, 10) == port


cdef public bint filter_selects(const char* pattern, const char* name, int port) noexcept nogil:
    cdef bint exclude = pattern[0] == c'^'
    pattern += exclude
    cdef bint exact = pattern[0] == c'='
    pattern += exact
    if pattern[0] == 0:
        return True
    while pattern[0] != 0:
        pattern += strspn(pattern, ", ")
        if entry_matches(pattern, exact, name, port):
            return not exclude
        pattern += strcspn(pattern, ",")
    return exclude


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
