# Settings. Overrides are "NAME=value" strings.

from cext.base.log cimport log_flush
from cext.settings.launchers cimport LAUNCHER_COUNT, Launcher, launcher_at
from cext.settings.sources cimport Found, Sources, sources_close, sources_open, sources_variable


cdef int read_settings(
    overrides, Settings* loaded, setting_rows.Row* rows, int* count,
) except -1:
    # Fills `loaded`, or if that is NULL the rows.
    cdef list encoded = [override.encode("utf-8", "surrogateescape") for override in overrides]
    cdef const char** texts = <const char**>calloc(len(encoded) + 1, sizeof(char*))
    cdef Fault fault
    if texts == NULL:
        raise MemoryError()
    try:
        for i, text in enumerate(encoded):
            texts[i] = <bytes>text
        if loaded == NULL:
            return check(settings_describe(texts, rows, count, &fault), &fault)
        return check(settings_load(loaded, False, texts, &fault), &fault)
    finally:
        free(texts)


cdef int load_settings(overrides, Settings* loaded) except -1:
    return read_settings(overrides, loaded, NULL, NULL)


cdef object value_of(const setting_rows.Row* row):
    if row.kind == setting_rows.VALUE_TEXT:
        return text_of(row.text)
    if row.kind == setting_rows.VALUE_NUMBER:
        return row.number
    if row.kind == setting_rows.VALUE_SWITCH:
        return row.number != 0
    if row.kind == setting_rows.VALUE_NANOSECONDS:
        return row.number / 1e9
    return None


cdef dict describe_row(const setting_rows.Row* row):
    return {
        "name": text_of(row.name),
        "nccl_name": text_of(row.nccl_name) if row.nccl_name != NULL else None,
        "default": text_of(row.default_text),
        "meaning": text_of(row.meaning),
        "accepts": text_of(row.accepts),
        "origin": text_of(row.origin) or None,
        "value": value_of(row),
    }


cdef list describe_rows(overrides, bint checked):
    cdef int count = 0
    cdef setting_rows.Row* rows = <setting_rows.Row*>calloc(
        setting_rows.ROWS_MAX, sizeof(setting_rows.Row))
    if rows == NULL:
        raise MemoryError()
    try:
        try:
            read_settings(overrides, NULL, rows, &count)
        except _errors.SettingError:
            if checked or count == 0:
                raise
        return [describe_row(&rows[i]) for i in range(count)]
    finally:
        free(rows)


def settings_table(overrides):
    """Each setting's description, its value in force, and where that was set."""
    return describe_rows(overrides, True)


def setting_names():
    """In lower case. A bad value in the environment is no error here."""
    return [row["name"].lower() for row in describe_rows([], False)]


def settings(overrides, checked=True):
    """The value that each setting takes under these overrides and the environment.

    Unless `checked`, a bad value is no error, and the good ones can still be read.
    """
    return {row["name"].lower(): row["value"] for row in describe_rows(overrides, checked)}


def nccl_variable(str name):
    """The value that NCCL would see, from the environment or its conf files; None if empty."""
    cdef Sources sources
    cdef Found found
    cdef Fault fault
    check(sources_open(&sources, NULL, &fault), &fault)
    try:
        return text_of(found.value) if sources_variable(&sources, name.encode(), &found) else None
    finally:
        sources_close(&sources)


def launchers():
    """Maps each launcher to its variables for the rank, the world size and the local rank."""
    cdef Launcher each
    table = {}
    for i in range(LAUNCHER_COUNT):
        each = launcher_at(i)
        table[text_of(each.name)] = (
            text_of(each.rank), text_of(each.world_size), text_of(each.local_rank))
    return table


def memlock_limit():
    """The bytes that this process may register with a NIC, or None if there is no limit."""
    cdef uint64_t limit = verbs_memlock_limit()
    return None if limit == UINT64_MAX else limit


def warn(str text):
    """Adds a warning to the library's log."""
    cdef bytes encoded = text.encode("utf-8", "replace")
    log_write(LOG_WARN, "%s", <const char*>encoded)
    with nogil:
        log_flush()
