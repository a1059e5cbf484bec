# What Python can ask without an engine: settings, devices, addresses and limits. It can also write
# to the log. Everywhere, `overrides` is a sequence of "NAME=value" strings that take precedence
# over the environment. This part uses none of the others.

from libc.stdint cimport UINT64_MAX

from cext.base.log cimport LOG_WARN, log_flush, log_write
from cext.engine.registry cimport engine_devices
from cext.settings cimport setting_rows
from cext.settings.launchers cimport LAUNCHER_COUNT, Launcher, launcher_at
from cext.settings.settings cimport Settings, settings_describe, settings_load
from cext.settings.sources cimport Found, Sources, sources_close, sources_open, sources_variable
from cext.wire.interface cimport DEVICES_MAX, Device, address_format, verbs_memlock_limit
from cext.wire.udp.udp cimport InterfaceAddress, udp_addresses

cdef enum:
    ADDRESS_TEXT_BYTES = 46     # the longest text of an IPv6 address, as in INET6_ADDRSTRLEN


cdef int load_settings(
    overrides, Settings* loaded, setting_rows.Row* rows=NULL, int* count=NULL,
) except -1:
    # Fills in `loaded`. If that is NULL, it describes each setting in `rows` instead.
    cdef list encoded = [override.encode("utf-8", "surrogateescape") for override in overrides]
    cdef const char** texts = <const char**>calloc(len(encoded) + 1, sizeof(char*))
    cdef Fault fault
    if texts == NULL:
        raise MemoryError()
    try:
        for i, text in enumerate(encoded):
            texts[i] = <bytes>text
        if loaded == NULL:
            return raise_if_failed(settings_describe(texts, rows, count, &fault), &fault)
        return raise_if_failed(settings_load(loaded, False, texts, &fault), &fault)
    finally:
        free(texts)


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


def settings_table(overrides, bint checked=True):
    """Each setting's description, its value in force, and where that was set."""
    cdef int count = 0
    cdef setting_rows.Row* rows = <setting_rows.Row*>calloc(
        setting_rows.ROWS_MAX, sizeof(setting_rows.Row))
    if rows == NULL:
        raise MemoryError()
    try:
        try:
            load_settings(overrides, NULL, rows, &count)
        except errors.SettingError:
            if checked or count == 0:
                raise
        return [describe_row(&rows[i]) for i in range(count)]
    finally:
        free(rows)


def setting_names():
    """Every setting's name, in lower case. A bad value in the environment is no error here."""
    return list(settings([], checked=False))


def settings(overrides, checked=True):
    """The value that each setting takes under these overrides and the environment.

    Unless `checked`, a bad value is no error, and the good ones can still be read.
    """
    return {row["name"].lower(): row["value"] for row in settings_table(overrides, checked)}


def nccl_variable(str name):
    """The value that NCCL would see, from the environment or its conf files; None if empty."""
    cdef Sources sources
    cdef Found found
    cdef Fault fault
    raise_if_failed(sources_open(&sources, NULL, &fault), &fault)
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


# ---- Devices

cdef int find_devices(const Settings* loaded, Device* found) except -1:
    cdef Fault fault
    cdef int code, count = 0
    with nogil:
        code = engine_devices(loaded, found, &count, &fault)
    raise_if_failed(code, &fault)
    return count


cdef str address_text(const packet.Address* address):
    cdef char[ADDRESS_TEXT_BYTES] text
    address_format(address, text)
    return text_of(text)


cdef dict describe_device(const Device* device):
    return {
        "wire": text_of(packet.wire_name(device.wire)),
        "name": text_of(device.name),
        "interface": text_of(device.interface),
        "port": device.port,
        "gid_index": device.gid_index,
        "address": address_text(&device.address),
        "mtu": device.mtu,
        "speed_mbps": device.speed_mbps,
        "guid": device.guid,
        "pci_path": text_of(device.pci_path),
    }


def devices(overrides):
    """The usable devices under these settings. Raises DeviceError if there is none."""
    cdef Settings loaded
    cdef Device[DEVICES_MAX] found
    load_settings(overrides, &loaded)
    return [describe_device(&found[i]) for i in range(find_devices(&loaded, found))]


def addresses(overrides):
    """Every IP address of this host, and whether these settings let the udp wire use it."""
    cdef Settings loaded
    cdef InterfaceAddress* found
    cdef Fault fault
    cdef int count
    load_settings(overrides, &loaded)
    raise_if_failed(udp_addresses(&loaded.options, &found, &count, &fault), &fault)
    try:
        return [
            {
                "name": text_of(found[i].name),
                "address": f"{address_text(&found[i].address)}/{found[i].prefix_bits}",
                "priority": found[i].preference,
                "allowed": found[i].allowed,
            }
            for i in range(count)
        ]
    finally:
        free(found)
