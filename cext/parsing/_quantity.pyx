"""The parser of cext/base/quantity.pxd, for Python. A text that is no quantity gives None."""

from cext.base.quantity cimport (
    QuantityParser, quantity_bits_per_second, quantity_bytes, quantity_nanoseconds)


cdef object parse_whole(str text, QuantityParser parse):
    cdef bytes encoded = text.encode("utf-8", "replace")
    cdef const char* start = encoded
    cdef const char* rest = start
    value = parse(&rest)
    return value if value >= 0 and rest - start == len(encoded) else None


def size_bytes(str text):
    return parse_whole(text, quantity_bytes)


def rate_bits_per_second(str text):
    return parse_whole(text, quantity_bits_per_second)


def time_ns(str text):
    return parse_whole(text, quantity_nanoseconds)
