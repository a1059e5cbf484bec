# One row of the table of settings: finding its text, and reading that as a value of some kind.
#
# A bad value under our own name is an error. Under NCCL's name none is, because NCCL starts with
# any: it means what it does to NCCL, and the log says so where that is a surprise.

from libc.stdint cimport int64_t

from cext.base.fault cimport Fault
from cext.settings.sources cimport ORIGIN_BYTES, Found, Sources
from cext.wire.interface cimport FILTER_BYTES, WireOptions

cdef enum:
    ROWS_MAX = 64
    TEXT_BYTES = 512

cdef enum:
    VALUE_ABSENT
    VALUE_TEXT
    VALUE_NUMBER
    VALUE_SWITCH
    VALUE_NANOSECONDS

cdef struct Row:
    const char* name
    const char* nccl_name           # or NULL
    const char* default_text        # this and `meaning` are Markdown, for the reference page
    const char* meaning
    char accepts[96]                # completes "must be ..."
    char origin[ORIGIN_BYTES]       # empty for a default
    int kind                        # says whether the value is in `text` or in `number`
    int64_t number
    char text[FILTER_BYTES]

cdef struct Reader:
    Sources sources
    Found found                     # for the current row
    Fault* fault                    # the first bad value
    Row* row                        # the current one: in `kept`, or else `scratch`
    Row* kept                       # room for all rows, or NULL
    Row scratch
    bint logs                       # what NCCL's values are taken to mean
    int rows
    const char* names[ROWS_MAX]
    const char* nccl_names[ROWS_MAX]

# Gives the meaning that NCCL gives to any number in one of its variables.
ctypedef public int (*NcclMeaning)(int64_t number) noexcept nogil

# Starts a row, and returns `reader` for one of the functions below.
cdef extern Reader* setting(
    Reader* reader, const char* name, const char* nccl_name, const char* default_text,
    const char* meaning) noexcept nogil

# The position of the value among words such as "a, b, c", of which the first is the default.
cdef extern int as_choice(Reader* reader, const char* words) noexcept nogil
cdef extern bint as_switch(Reader* reader, bint default) noexcept nogil
cdef extern int as_integer(Reader* reader, int default, int least, int most) noexcept nogil
cdef extern int as_nccl_integer(
    Reader* reader, int default, int least, int most, NcclMeaning meaning) noexcept nogil
# These two give 0 if it is not set. The first drops a fraction of a byte.
cdef extern int as_size(Reader* reader, int least, int most) noexcept nogil
cdef extern int as_mtu(Reader* reader, int least, int most) noexcept nogil
# A size, rounded up. A number without a unit is in MiB already.
cdef extern int as_mebibytes(Reader* reader, int default, int most) noexcept nogil
cdef extern int64_t as_seconds(Reader* reader, int64_t default_ns) noexcept nogil
# In Mbit/s; -1 if it is not set.
cdef extern int as_rate(Reader* reader) noexcept nogil
# `target` holds TEXT_BYTES.
cdef extern void as_text(Reader* reader, char* target) noexcept nogil
# `target` holds FILTER_BYTES. NCCL takes a value of under `shortest` characters as unset.
cdef extern void as_filter(Reader* reader, char* target, size_t shortest) noexcept nogil
# AF_INET, AF_INET6, or 0 for either.
cdef extern int as_family(Reader* reader) noexcept nogil
# Call it once `options.rdma_family` is set.
cdef extern void as_address_range(Reader* reader, WireOptions* options) noexcept nogil
cdef extern void as_port_range(Reader* reader, WireOptions* options) noexcept nogil
