from libc.stdint cimport uint64_t
from libc.stdio cimport snprintf
from libc.string cimport memcpy
from posix.dlfcn cimport RTLD_LOCAL, RTLD_NOW, dlclose, dlopen, dlsym

from cext.base.fault cimport E_SETTING, FAULT_TEXT_BYTES, OK, fault_set
from cext.base.log cimport LOG_WARN, log_write
from cext.core.packet cimport NAME_BYTES
from cext.settings.sources cimport Found, Sources, sources_close, sources_open, sources_variable

# The type of ucclpyPolicyDigest_v1, in tuner/tables.c
ctypedef uint64_t (*Digest)(const char* path, char* problem, size_t room) noexcept nogil

cdef uint64_t own_digest


cdef void* open_tuner(const Sources* sources) noexcept nogil:
    # Looks for the tuner where NCCL will. NCCL itself gives no warning if it finds none.
    cdef char name[320]
    cdef Found found
    if not sources_variable(sources, "NCCL_TUNER_PLUGIN", &found):
        return dlopen("libnccl-tuner.so", RTLD_NOW | RTLD_LOCAL)
    cdef void* library = dlopen(found.value, RTLD_NOW | RTLD_LOCAL)
    snprintf(name, sizeof(name), "libnccl-tuner-%.255s.so", found.value)
    return library if library != NULL else dlopen(name, RTLD_NOW | RTLD_LOCAL)


cdef public int policy_check_init(const Settings* settings, Fault* fault) noexcept nogil:
    global own_digest
    cdef char problem[FAULT_TEXT_BYTES]
    cdef Sources sources
    cdef Digest digest = NULL
    cdef int code = OK
    own_digest = 0
    if settings.tuner_policy[0] == 0:
        return OK
    if sources_open(&sources, NULL, fault) != OK:
        return fault.code
    cdef void* library = open_tuner(&sources)
    sources_close(&sources)
    if library != NULL:
        digest = <Digest>dlsym(library, "ucclpyPolicyDigest_v1")
    if digest == NULL:
        log_write(
            LOG_WARN, "UCCL_PY_TUNER_POLICY has no effect, because NCCL_TUNER_PLUGIN does not lead "
            "to libnccl-tuner-ucclpy.so on this node; `uccl-bench env --policy` sets both")
    else:
        own_digest = digest(settings.tuner_policy, problem, sizeof(problem))
        if own_digest == 0:
            code = fault_set(fault, E_SETTING, "%s", problem)
    if library != NULL:
        dlclose(library)    # our tuner stays mapped, and keeps the policy that it has read
    return code


cdef public void policy_check_stamp(void* stamp) noexcept nogil:
    memcpy(stamp, &own_digest, sizeof(own_digest))


cdef void format_digest(uint64_t digest, char* text, size_t room) noexcept nogil:
    if digest == 0:
        snprintf(text, room, "no tuner policy")
    else:
        snprintf(text, room, "tuner policy %016llx", <unsigned long long>digest)


cdef public int policy_check_compare(
    const void* stamp, const char* peer, Fault* fault,
) noexcept nogil:
    cdef char ours[32]
    cdef char theirs[32]
    cdef uint64_t digest
    memcpy(&digest, stamp, sizeof(digest))
    if digest == own_digest:
        return OK
    format_digest(own_digest, ours, sizeof(ours))
    format_digest(digest, theirs, sizeof(theirs))
    return fault_set(
        fault, E_SETTING,
        "this rank has %s, but %.*s has %s, and the job would hang; give every rank the same "
        "NCCL_TUNER_PLUGIN and the same file in UCCL_PY_TUNER_POLICY", ours, <int>NAME_BYTES,
        peer, theirs)
