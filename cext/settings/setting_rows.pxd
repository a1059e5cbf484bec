# One row of the table of settings: finding the setting's text, and parsing that text.
#
# A bad value in a UCCL_PY_ variable is an error. No value in one of NCCL's variables is, because
# NCCL starts with any. Such a value means what it does to NCCL, and a surprising meaning is logged.

from libc.stdint cimport int64_t

from cext.base.fault cimport Fault
from cext.settings.sources cimport ORIGIN_BYTES, Found, Sources
from cext.wire.interface cimport FILTER_BYTES, WireOptions

cdef enum:
    ROWS_MAX = 64
    TEXT_BYTES = 512                # for a path or a name, with its terminating zero

cdef enum:
    VALUE_ABSENT
    VALUE_TEXT
    VALUE_NUMBER
    VALUE_SWITCH
    VALUE_NANOSECONDS

cdef struct Row:
    const char* name
    const char* nccl_name           # NULL if NCCL has no such variable
    const char* default_text        # this and `meaning` are Markdown, for the reference page
    const char* meaning
    char accepts[96]                # the valid values, as the end of "it must be ..."
    char origin[ORIGIN_BYTES]       # where the value was set; empty for a default
    int kind                        # says whether the value is in `text` or in `number`
    int64_t number
    char text[FILTER_BYTES]

cdef struct Reader:
    # The state of one pass over the table.
    Sources sources
    Found found                     # the current row's text
    Fault* fault                    # describes the first bad value
    Row* row                        # the current row, which is in `table` or else is `scratch`
    Row* table                      # receives all rows; NULL if the caller does not want them
    Row scratch
    bint logs_surprises
    int row_count
    const char* names[ROWS_MAX]
    const char* nccl_names[ROWS_MAX]

# Gives the meaning that NCCL gives to any number in one of its variables.
ctypedef public int (*NcclMeaning)(int64_t number) noexcept nogil

# Starts a row, and looks up its text. One of the as_ functions must follow. Each of those parses
# the text, records the value in the row, and sets the reader's fault if the text is bad.
cdef extern void setting(
    Reader* reader, const char* name, const char* nccl_name, const char* default_text,
    const char* meaning) noexcept nogil

# Returns the position of the value among words such as "a, b, c". The first is the default.
cdef extern int as_choice(Reader* reader, const char* words) noexcept nogil
cdef extern bint as_switch(Reader* reader, bint default) noexcept nogil
cdef extern int as_integer(Reader* reader, int default, int least, int most) noexcept nogil
# A value from NCCL's variable is not held to the bounds, but goes through `meaning`.
cdef extern int as_nccl_integer(
    Reader* reader, int default, int least, int most, NcclMeaning meaning) noexcept nogil
# Returns bytes, without any fraction of a byte, or 0 if the setting is unset.
cdef extern int as_size(Reader* reader, int least, int most) noexcept nogil
# Returns bytes, or 0 if the setting is unset.
cdef extern int as_mtu(Reader* reader, int least, int most) noexcept nogil
# Returns a size in MiB, rounded up. A number without a unit is in MiB already.
cdef extern int as_mebibytes(Reader* reader, int default, int most) noexcept nogil
cdef extern int64_t as_time_ns(Reader* reader, int64_t default_ns) noexcept nogil
# Returns -1 if the setting is unset.
cdef extern int as_rate_mbps(Reader* reader) noexcept nogil
# `target` holds TEXT_BYTES.
cdef extern void as_text(Reader* reader, char* target) noexcept nogil
# `target` holds FILTER_BYTES. NCCL takes a value of under `shortest` characters as unset.
cdef extern void as_filter(Reader* reader, char* target, size_t shortest) noexcept nogil
# Returns AF_INET, AF_INET6, or 0 for either.
cdef extern int as_family(Reader* reader) noexcept nogil
# Sets the range in `options`. NCCL's variable depends on `options.rdma_family`, so set that first.
cdef extern void as_address_range(Reader* reader, WireOptions* options) noexcept nogil
cdef extern void as_port_range(Reader* reader, WireOptions* options) noexcept nogil
