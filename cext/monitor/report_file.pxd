# A file that is replaced whole, and that only its owner and one group can read.
#
# Its writer holds a lock on it, which the kernel drops however the process ends. So a reader can
# tell a live report from a dead one, across containers too, and dead ones can be removed. A
# shared file system may not pass locks between hosts, so a file's name says which kernel holds it.

from cext.base.fault cimport Fault

cdef enum:
    REPORT_PATH_BYTES = 4400        # PATH_MAX for the folder, and room for the file's name
    BOOT_BYTES = 9

cdef struct ReportFile:
    char path[REPORT_PATH_BYTES]    # empty if there is no file
    int group                       # may also read it; or -1
    int fd                          # holds the lock; or -1

# Writes the content, and returns 0 or an errno.
ctypedef public int (*WriteContent)(int fd, void* context) noexcept nogil

# Gives the start of the kernel's boot id, which a host's containers share. Zeros if it is hidden.
cdef extern void report_file_boot(char* boot) noexcept nogil
# Finds the id of a group that this user is in, from its name or number. An empty name gives -1.
cdef extern int report_file_find_group(const char* name, int* group, Fault* fault) noexcept nogil
# Chooses a path in the folder, which is first made if `makes_folder`. Returns 0 or an errno.
cdef extern int report_file_choose_path(
    ReportFile* file, const char* folder, bint makes_folder, const char* engine_name,
    const char* suffix, int group,
) noexcept nogil
# Writes and locks a new file, and renames it over the old one. Returns 0 or an errno.
cdef extern int report_file_replace(
    ReportFile* file, WriteContent write_content, void* context) noexcept nogil
# Drops the lock, and leaves the file in place.
cdef extern void report_file_close(ReportFile* file) noexcept nogil
# Removes this user's files with this suffix whose writers are dead. Another host's, or those
# from before a reboot, must also be a day old.
cdef extern void report_file_remove_dead(const char* folder, const char* suffix) noexcept nogil
