# The settings, which settings_table.pyx lists. Each is looked for in the caller's overrides, then
# as UCCL_PY_<NAME>, then under NCCL's own name. A variable may be in the environment or in NCCL's
# conf files.

from cext.base.fault cimport Fault
from cext.settings.setting_rows cimport Row
from cext.settings.settings_table cimport Settings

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
