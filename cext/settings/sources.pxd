# Where a setting's text comes from: overrides, the environment, and NCCL's conf files.

from cext.base.fault cimport Fault

cdef enum:
    CONF_FILES = 2
    PATH_BYTES = 1024
    ORIGIN_BYTES = 320

cdef struct ConfLine:
    ConfLine* next
    const char* path
    char* written                       # NCCL's variables are read from this, as NCCL reads them
    char* tidied                        # ours from this, which has no spaces, quotes or comment

cdef struct Sources:
    const char** overrides
    ConfLine* lines                     # the assignments of the conf files, most important first
    char paths[CONF_FILES][PATH_BYTES]
    const char* utf16_path              # a file in which no line can be read; or NULL

cdef struct Found:
    const char* value                   # NULL if the setting is unset or empty
    bint by_nccl_name
    char origin[ORIGIN_BYTES]           # for messages: the name it was set by, and where

ctypedef public void (*Visitor)(const char* assignment, void* context) noexcept nogil

cdef extern int sources_open(Sources* sources, const char** overrides, Fault* fault) noexcept nogil
cdef extern void sources_close(Sources* sources) noexcept nogil
# Looks for one variable in the environment and the conf files.
cdef extern bint sources_variable(
    const Sources* sources, const char* name, Found* found) noexcept nogil
# `nccl_name` may be NULL.
cdef extern void sources_find(
    const Sources* sources, const char* name, const char* nccl_name, Found* found) noexcept nogil
# Calls `visit` for each "NAME=value" of the environment and the conf files.
cdef extern void sources_visit(const Sources* sources, Visitor visit, void* context) noexcept nogil
# Warns of what looks like an assignment in a conf file, but is none to NCCL.
cdef extern void sources_warn_of_unread(const Sources* sources) noexcept nogil
# Whether this is a "NAME=value" for that name.
cdef extern bint assigns(const char* assignment, const char* name) noexcept nogil
