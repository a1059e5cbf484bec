from libc.errno cimport EAGAIN, EEXIST, ENOENT, errno
from libc.stdio cimport rename, snprintf
from libc.stdlib cimport free, malloc, strtoul
from libc.string cimport strlen, strncmp, strrchr, strspn, strstr
from libc.time cimport time
from posix.fcntl cimport O_CREAT, O_EXCL, O_NONBLOCK, O_RDONLY, O_RDWR, fcntl, open
from posix.stat cimport S_ISREG, fchmod, fstat, mkdir, struct_stat
from posix.unistd cimport W_OK, X_OK, access, close, fchown, getegid, geteuid, getpid, read, unlink

from cext.base.clock cimport clock_ns
from cext.base.fault cimport E_SETTING, OK, fault_set
from cext.core.packet cimport NAME_BYTES

cdef extern from "<fcntl.h>" nogil:
    enum:
        F_DUPFD_CLOEXEC, O_CLOEXEC, O_DIRECTORY, O_NOFOLLOW

cdef extern from "<stdlib.h>" nogil:
    char* realpath(const char*, char*)

cdef extern from "<sys/file.h>" nogil:
    enum:
        LOCK_EX, LOCK_NB, LOCK_SH
    int flock(int, int)

cdef extern from "<dirent.h>" nogil:
    ctypedef struct DIR:
        pass
    struct dirent:
        char d_name[256]
    DIR* opendir(const char*)
    dirent* readdir(DIR*)
    int closedir(DIR*)

cdef extern from "<grp.h>" nogil:
    struct group_entry "group":
        unsigned gr_gid
    int getgrnam_r(const char*, group_entry*, char*, size_t, group_entry**)
    int group_member(unsigned)

cdef enum:
    GROUP_BYTES = 1 << 20   # a group's entry lists every member, and LDAP's groups can be huge
    ATTEMPTS = 3            # the race that they cover is far too narrow to be lost three times
    DAY_S = 86400


cdef public void report_file_boot(char* boot) noexcept nogil:
    cdef int fd = open("/proc/sys/kernel/random/boot_id", O_RDONLY | O_CLOEXEC)
    snprintf(boot, BOOT_BYTES, "00000000")
    if fd >= 0:
        read(fd, boot, BOOT_BYTES - 1)
        close(fd)


cdef public int report_file_find_group(const char* name, int* group, Fault* fault) noexcept nogil:
    cdef group_entry entry
    cdef group_entry* found = NULL
    group[0] = -1
    if name[0] == 0:
        return OK
    cdef char* buffer = <char*>malloc(GROUP_BYTES)
    if buffer != NULL:
        getgrnam_r(name, &entry, buffer, GROUP_BYTES, &found)
    free(buffer)
    if found != NULL:
        group[0] = entry.gr_gid
    elif name[strspn(name, "0123456789")] == 0 and strtoul(name, NULL, 10) < 0xffffffffu:
        group[0] = <int>strtoul(name, NULL, 10)
    else:
        return fault_set(
            fault, E_SETTING,
            "UCCL_PY_WATCH_GROUP is '%.60s', but this host has no such group; give its number",
            name)
    if geteuid() != 0 and getegid() != <unsigned>group[0] and not group_member(group[0]):
        return fault_set(
            fault, E_SETTING,
            "UCCL_PY_WATCH_GROUP is '%.60s', but this user is not in that group; see `id`", name)
    return OK


cdef int restrict_to(int fd, int group, int mode) noexcept nogil:
    # The mode is widened only after the file has the right group.
    return errno if group != -1 and (fchown(fd, -1, group) or fchmod(fd, mode)) else 0


cdef int make_folder(const char* folder, int group) noexcept nogil:
    if mkdir(folder, 0o700) != 0:
        return 0 if errno == EEXIST else errno
    cdef int fd = open(folder, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC)
    if fd < 0:
        return errno
    cdef int error = restrict_to(fd, group, 0o750)
    close(fd)
    return error


cdef public int report_file_choose_path(
    ReportFile* file, const char* folder, bint makes_folder, const char* engine_name,
    const char* suffix, int group,
) noexcept nogil:
    cdef char absolute[4096]
    cdef char name[NAME_BYTES]
    cdef char boot[BOOT_BYTES]
    cdef char* letter = name
    cdef int error = make_folder(folder, group) if makes_folder else 0
    file.group = group
    if error or realpath(folder, absolute) == NULL or access(absolute, W_OK | X_OK) != 0:
        return error or errno
    snprintf(name, sizeof(name), "%s", engine_name)
    while letter[0] != 0:
        if not (c'a' <= letter[0] | 32 <= c'z' or c'0' <= letter[0] <= c'9' or letter[0] == c'_'):
            letter[0] = c'-'
        letter += 1
    report_file_boot(boot)
    # The time is in the name because containers can share a folder, a host name and a process id.
    snprintf(
        file.path, REPORT_PATH_BYTES, "%s/uccl-py.%s.%d.%s-%08x%s", absolute, name, <int>getpid(),
        boot, <unsigned>clock_ns(), suffix)
    return 0


cdef void publish(int fd) noexcept nogil:
    # Other hosts see what was written to NFS once a descriptor is closed. The lock outlasts a copy.
    cdef int copy = fcntl(fd, F_DUPFD_CLOEXEC, 0)
    if copy >= 0:
        close(copy)


cdef int replace_once(ReportFile* file, WriteContent write_content, void* context) noexcept nogil:
    cdef char temporary[REPORT_PATH_BYTES + 16]
    snprintf(temporary, sizeof(temporary), "%s.%08x", file.path, <unsigned>clock_ns())
    cdef int fd = open(temporary, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0o600)
    if fd < 0:
        return errno
    # Some shared file systems have no locks, and dumps need none.
    cdef int error = errno if flock(fd, LOCK_EX | LOCK_NB) != 0 and errno == EAGAIN else 0
    error = error or restrict_to(fd, file.group, 0o640) or write_content(fd, context)
    publish(fd)
    if not error and rename(temporary, file.path) != 0:
        error = errno
    if error:
        unlink(temporary)
    else:
        fd, file.fd = file.fd, fd
    if fd >= 0:
        close(fd)
    return error


cdef public int report_file_replace(
    ReportFile* file, WriteContent write_content, void* context,
) noexcept nogil:
    # Another process can take the new file for dead, and remove it, just before it is locked.
    cdef int error = 0
    for _ in range(ATTEMPTS):
        error = replace_once(file, write_content, context)
        if error != ENOENT and error != EAGAIN:
            break
    return error


cdef public void report_file_close(ReportFile* file) noexcept nogil:
    cdef int fd = file.fd
    file.fd = -1
    if fd >= 0:
        close(fd)


cdef void remove_if_dead(const char* path, bint is_ours) noexcept nogil:
    cdef struct_stat status
    cdef int fd = open(path, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC)
    if fd < 0:
        return
    # A file without links was unlocked because its writer has just replaced it.
    if (flock(fd, LOCK_SH | LOCK_NB) == 0 and fstat(fd, &status) == 0 and S_ISREG(status.st_mode)
            and status.st_uid == geteuid() and status.st_nlink != 0
            and (is_ours or time(NULL) - status.st_mtime > DAY_S)):
        unlink(path)
    close(fd)


cdef public void report_file_remove_dead(const char* folder, const char* suffix) noexcept nogil:
    cdef char path[REPORT_PATH_BYTES]
    cdef char boot[BOOT_BYTES]
    cdef DIR* listing = opendir(folder)
    if listing == NULL:
        return
    cdef dirent* entry = readdir(listing)
    cdef const char* end
    report_file_boot(boot)
    while entry != NULL:
        # The suffix ends a report's name. In a temporary file's name, one more part follows it.
        end = strrchr(entry.d_name, c'.')
        if strncmp(entry.d_name, "uccl-py.", 8) == 0 and strstr(entry.d_name, suffix) in (
                end, end - strlen(suffix)):
            snprintf(path, sizeof(path), "%s/%s", folder, entry.d_name)
            remove_if_dead(path, strstr(entry.d_name, boot) != NULL)
        entry = readdir(listing)
    closedir(listing)
