# Settings, from one table. Each is looked for in the caller's overrides, as UCCL_PY_<NAME> in the
# environment, then under NCCL's own name in the environment and in NCCL's conf files.

from libc.stdint cimport int64_t

from cext.core.fault cimport Fault
from cext.wire.interface cimport WireOptions

cdef struct Settings:
    int wire                        # WIRE_UDP, WIRE_UD, or 0 for auto
    WireOptions options
    int64_t peer_timeout_ns
    int64_t connect_timeout_ns
    int use_credit
    int use_window
    int log_level
    bint for_plugin                 # longer timeouts, and `auto` never falls back to udp

# `overrides` is NULL, or a NULL-terminated list of "NAME=value" without the UCCL_PY_ prefix. A bad
# value or unknown override gives E_SETTING. Also sets the log level, and warns once of unknown
# UCCL_PY_ variables.
cdef extern int settings_load(
    Settings* settings, bint for_plugin, const char** overrides, Fault* fault) noexcept nogil
# Logs each NCCL_IB_ variable that is set, in the environment or a conf file, and has no effect
# here.
cdef extern void settings_log_ignored() noexcept nogil
