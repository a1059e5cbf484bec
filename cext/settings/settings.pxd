# Settings. Each is looked for in the caller's overrides, then as UCCL_PY_<NAME>, then under NCCL's
# own name; the last two in the environment and in NCCL's conf files. settings_table.pyx lists them.

from libc.stdint cimport int64_t

from cext.base.fault cimport Fault
from cext.settings.setting_rows cimport TEXT_BYTES, Reader, Row
from cext.wire.interface cimport WireOptions

cdef struct WatchOptions:
    int64_t stall_ns                # 0: never
    int enabled
    char folder[TEXT_BYTES]         # these three may be empty
    char group[TEXT_BYTES]
    char dump_folder[TEXT_BYTES]

cdef struct Settings:
    int wire                        # WIRE_UDP, WIRE_UD, WIRE_DIRECT, or 0 for auto
    WireOptions options
    bint gid_rules_are_hints        # only NCCL's variables say which GID to choose
    bint merge_vfs
    int64_t peer_timeout_ns
    int64_t connect_timeout_ns
    int use_credit
    int use_window
    int use_stagger
    char job_id[TEXT_BYTES]         # or empty
    char topology[TEXT_BYTES]       # a path, or empty
    char tuner_policy[TEXT_BYTES]   # a path, or empty
    WatchOptions watch
    bint use_gpu_direct
    int keep_registered_mib
    int log_level
    bint for_plugin                 # longer timeouts, and `auto` never falls back to udp

# `overrides` is NULL, or a NULL-terminated list of "NAME=value" without the UCCL_PY_ prefix. A bad
# value or unknown override gives E_SETTING. Also sets the log level, and warns once of unknown
# UCCL_PY_ variables, and of NCCL's that do not mean what they seem to.
cdef extern int settings_load(
    Settings* settings, bint for_plugin, const char** overrides, Fault* fault) noexcept nogil
# Loads as above, and fills up to ROWS_MAX rows with the table and the values in force.
cdef extern int settings_describe(
    const char** overrides, Row* rows, int* count, Fault* fault) noexcept nogil
# Logs each NCCL_IB_ variable that is set, in the environment or a conf file, and has no effect
# here.
cdef extern void settings_log_ignored() noexcept nogil
# Whether one engine can serve both of these, on a device that both have chosen.
cdef extern bint settings_same_engine(const Settings* a, const Settings* b) noexcept nogil
cdef extern void settings_read_table(Reader* reader, Settings* settings) noexcept nogil
