# The values of all settings. settings_table.pyx says what each means.

from libc.stdint cimport int64_t

from cext.settings.setting_rows cimport TEXT_BYTES, Reader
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
    bint merge_nics
    int64_t peer_timeout_ns
    int64_t connect_timeout_ns
    bint use_credit
    bint use_window
    bint use_stagger
    bint use_failover
    bint use_shared_memory
    char job_id[TEXT_BYTES]         # or empty
    char topology[TEXT_BYTES]       # a path, or empty
    char tuner_policy[TEXT_BYTES]   # a path, or empty
    MonitorOptions monitor
    bint use_gpu_direct
    int keep_registered_mib
    int log_level
    bint for_plugin                 # the NCCL plugin has its own defaults, and `auto` is never udp

# Reads each row of the table in turn.
cdef extern void settings_read_table(Reader* reader, Settings* settings) noexcept nogil
