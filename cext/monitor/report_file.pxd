# A file that is replaced whole, and that only its owner and one group can read.
#
# Its writer holds a lock on it, which the kernel drops however the process ends. So a reader can
# tell a live report from a dead one, across containers too, and anybody can clear the dead away.

from cext.base.fault cimport Fault

cdef enum:
    OUTLET_PATH_BYTES = 4400

cdef struct Outlet:
    char path[OUTLET_PATH_BYTES]    # empty if there is no file
    int group                       # or -1
    int fd                          # holds the lock; or -1

# Writes the content, and returns 0 or an errno.
ctypedef public int (*Content)(int fd, void* context) noexcept nogil

# `name` is a group's name or number, or empty for none.
cdef extern int outlet_group(const char* name, int* group, Fault* fault) noexcept nogil
# Chooses a path, making the folder if `make`. These two return 0 or an errno.
cdef extern int outlet_open(
    Outlet* outlet, const char* folder, bint make, const char* engine, const char* suffix,
    int group,
) noexcept nogil
cdef extern int outlet_replace(Outlet* outlet, Content content, void* context) noexcept nogil
cdef extern void outlet_release(Outlet* outlet) noexcept nogil
# Removes this user's files with this suffix whose writers are dead.
cdef extern void outlet_sweep(const char* folder, const char* suffix) noexcept nogil
