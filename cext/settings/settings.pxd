# The settings, which settings_table.pyx lists. Each is looked for in the caller's overrides, then
# as UCCL_PY_<NAME>, then under NCCL's own name. A variable may be in the environment or in NCCL's
# conf files.

from libc.stdint cimport int64_t

from cext.base.fault cimport Fault
from cext.settings.setting_rows cimport TEXT_BYTES, Reader, Row
from cext.wire.interface cimport WireOptions

cdef struct MonitorOptions:
    int64_t stall_ns                # a request that waits this long is logged; 0 turns that off
    bint keeps_live_report
    char live_folder[TEXT_BYTES]    # empty for /dev/shm
    char group[TEXT_BYTES]          # empty if only the user may read reports
    char dump_folder[TEXT_BYTES]    # empty if no dumps are wanted

cdef struct Settings:
    int wire                        # WIRE_UDP, WIRE_UD, WIRE_DIRECT, or 0 for auto
    WireOptions options
    bint gid_rules_are_hints        # only NCCL's variables restrict the GID, so they may be dropped
    bint merge_vfs
    int64_t peer_timeout_ns
    int64_t connect_timeout_ns
    bint use_credit
    bint use_window
    bint use_stagger
    char job_id[TEXT_BYTES]         # or empty
    char topology[TEXT_BYTES]       # a path, or empty
    char tuner_policy[TEXT_BYTES]   # a path, or empty
    MonitorOptions monitor
    bint use_gpu_direct
    int keep_registered_mib
    int log_level
    bint for_plugin                 # the NCCL plugin has its own defaults, and `auto` is never udp

# Reads all settings, and sets the log level. `overrides` is NULL, or a NULL-terminated list of
# "NAME=value" without the UCCL_PY_ prefix. A bad value or an unknown override gives E_SETTING. The
# first call in a process warns of unknown UCCL_PY_ variables, and of values of NCCL's variables
# that do not mean what they seem to.
cdef extern int settings_load(
    Settings* settings, bint for_plugin, const char** overrides, Fault* fault) noexcept nogil
# Does what settings_load does, but fills up to ROWS_MAX rows with descriptions and values.
cdef extern int settings_describe(
    const char** overrides, Row* rows, int* count, Fault* fault) noexcept nogil
# Logs each NCCL_IB_ variable that is set, in the environment or a conf file, and has no effect
# here.
cdef extern void settings_log_ignored() noexcept nogil
# Whether two sets of settings that chose the same device can share an engine.
cdef extern bint settings_same_engine(const Settings* a, const Settings* b) noexcept nogil
# Reads each row of the table in turn. Only settings.pyx calls it.
cdef extern void settings_read_table(Reader* reader, Settings* settings) noexcept nogil
