# Where a setting's text comes from: overrides, the environment, and NCCL's conf files.

from cext.core.fault cimport Fault

cdef enum:
    CONF_FILES = 2
    PATH_BYTES = 256
    ORIGIN_BYTES = PATH_BYTES + 64

cdef struct Sources:
    const char** overrides
    char** conf[CONF_FILES]             # "NAME=value" lines, most important file first; may be NULL
    char conf_path[CONF_FILES][PATH_BYTES]

cdef struct Found:
    const char* value                   # NULL if the setting is unset or empty
    char origin[ORIGIN_BYTES]           # for messages: the name it was set by, and where

cdef extern int sources_open(Sources* sources, const char** overrides, Fault* fault) noexcept nogil
cdef extern void sources_close(Sources* sources) noexcept nogil
# Looks for one variable in the environment and the conf files.
cdef extern bint sources_variable(
    const Sources* sources, const char* name, Found* found) noexcept nogil
# `nccl_name` may be NULL.
cdef extern void sources_find(
    const Sources* sources, const char* name, const char* nccl_name, Found* found) noexcept nogil
cdef extern const char** environment() noexcept nogil
