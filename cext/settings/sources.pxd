# Where a setting's text comes from: overrides, the environment, and NCCL's conf files.

from libc.string cimport strlen, strncmp

from cext.base.fault cimport Fault

cdef enum:
    CONF_FILES = 2                      # the user's, and /etc/nccl.conf
    PATH_BYTES = 1024
    ORIGIN_BYTES = 320

cdef struct ConfLine:
    ConfLine* next
    const char* path
    char* written                       # the line as it stands, which is how NCCL reads it
    char* tidied                        # without spaces, quotes or a comment, for UCCL_PY_ lines

cdef struct Sources:
    const char** overrides
    ConfLine* lines                     # the assignments of the conf files, most important first
    char paths[CONF_FILES][PATH_BYTES]
    const char* utf16_path              # a file in UTF-16, which NCCL cannot read; or NULL

cdef struct Found:
    const char* value                   # NULL if the setting is unset or empty
    bint by_nccl_name
    char origin[ORIGIN_BYTES]           # for messages: the name it was set by, and where

ctypedef public void (*Visitor)(const char* assignment, void* context) noexcept nogil

# Reads the conf files. One that is missing is no error.
cdef extern int sources_open(Sources* sources, const char** overrides, Fault* fault) noexcept nogil
cdef extern void sources_close(Sources* sources) noexcept nogil
# Looks for one variable in the environment and the conf files.
cdef extern bint sources_variable(
    const Sources* sources, const char* name, Found* found) noexcept nogil
# Looks for a setting in all sources, in order. `nccl_name` may be NULL.
cdef extern void sources_find(
    const Sources* sources, const char* name, const char* nccl_name, Found* found) noexcept nogil
# Calls `visit` for each "NAME=value" of the environment and the conf files.
cdef extern void sources_visit(const Sources* sources, Visitor visit, void* context) noexcept nogil
# Warns of each line of a conf file that seems to set one of NCCL's variables, but that NCCL skips.
cdef extern void sources_warn_of_unread(const Sources* sources) noexcept nogil


cdef inline bint starts_with(const char* text, const char* prefix) noexcept nogil:
    return strncmp(text, prefix, strlen(prefix)) == 0


cdef inline bint assigns(const char* assignment, const char* name) noexcept nogil:
    # Whether the text is a "NAME=value" for that name.
    return starts_with(assignment, name) and assignment[strlen(name)] == c'='
