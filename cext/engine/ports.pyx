from libc.stdint cimport UINT64_MAX, uint32_t
from libc.stdio cimport snprintf

from cext.base.fault cimport OK
from cext.base.log cimport LOG_INFO, LOG_WARN, log_write
from cext.core.api cimport Config, Move
from cext.core.packet cimport WIRE_DIRECT, WIRE_UDP, Address, wire_name
from cext.wire.bundle cimport bundle_can_spare, bundle_open
from cext.wire.interface cimport (
    ADDRESS_TEXT_BYTES, Device, Wire, WireOptions, address_format, verbs_memlock_limit)
from cext.wire.profiles cimport DIRECT_SPARES_MAX, SPARES_MAX
from cext.wire.rdma cimport rdma_open
from cext.wire.udp.udp cimport udp_open

cdef enum:
    UDP_SPARE_PATHS = 16        # each takes an open file
    MOVE_LOG_NS = 1000000000    # all peers leave a dead port within this, and one line serves them
    PAIR_TEXT_BYTES = 128


# ---- The log

cdef void format_pair(
    const Engine* engine, int port, const Address* address, char* text,
) noexcept nogil:
    cdef const Device* device = &engine.devices.each[port]
    cdef char remote[ADDRESS_TEXT_BYTES]
    address_format(address, remote)
    if device.port == 1:
        snprintf(text, PAIR_TEXT_BYTES, "%s -> %s", device.name, remote)
    else:
        snprintf(text, PAIR_TEXT_BYTES, "%s:%d -> %s", device.name, device.port, remote)


cdef void log_move(void* owner, const Move* move) noexcept nogil:
    cdef Engine* engine = <Engine*>owner
    cdef const Move* last = &engine.logged_move
    cdef const char* name = engine.core.config.name
    cdef const char* outage = engine.core.outages[move.from_port]
    cdef char before[PAIR_TEXT_BYTES]
    cdef char after[PAIR_TEXT_BYTES]
    cdef char silence[64]
    if (engine.core.now_ns - engine.logged_move_ns < MOVE_LOG_NS and move.back == last.back
            and move.from_port == last.from_port and move.to_port == last.to_port):
        return
    engine.logged_move = move[0]
    engine.logged_move_ns = engine.core.now_ns
    format_pair(engine, move.from_port, &move.from_address, before)
    format_pair(engine, move.to_port, &move.to_address, after)
    if move.back:
        log_write(
            LOG_WARN, "%s: traffic to %s has moved back to %s, which works again", name, move.peer,
            after)
        return
    snprintf(
        silence, sizeof(silence), "the first gave no answer for %lld ms",
        <long long>(move.silence_ns // 1000000))
    log_write(
        LOG_WARN, "%s: traffic to %s has moved from %s to %s, because %s; check that link", name,
        move.peer, before, after, outage if outage[0] != 0 else <const char*>silence)


cdef void log_stranded(void* owner, uint32_t port, const char* peer) noexcept nogil:
    cdef Engine* engine = <Engine*>owner
    if not engine.logged_stranded[port]:
        engine.logged_stranded[port] = True
        log_write(
            LOG_WARN, "%s: %s reaches no port of %s, so it carries none of that traffic; unless "
            "their rails are isolated, check its link, its routes and rp_filter",
            engine.core.config.name, engine.devices.each[port].name, peer)


cdef public void engine_log_ports(const Engine* engine) noexcept nogil:
    cdef const Wire* wire
    cdef char role[96]
    cdef char rate[32]
    cdef int port
    for port in range(engine.devices.count):
        wire = engine.wires[port]
        role[0] = rate[0] = 0
        if port != 0:
            snprintf(
                role, sizeof(role), "%s %s, ",
                <const char*>"spare" if wire.is_spare else <const char*>"striped with",
                engine.devices.each[port].name)
        if wire.config.link_bits_per_ns != 0:
            snprintf(rate, sizeof(rate), ", %g Gbit/s", wire.config.link_bits_per_ns)
        log_write(
            LOG_INFO, "%s: %swire %s, %s%s", engine.core.config.name, role,
            wire_name(engine.device.wire), wire.description, rate)


# ---- Opening

cdef int open_next(
    Engine* engine, const Device* device, const WireOptions* options, Fault* fault,
) noexcept nogil:
    cdef Wire** wire = &engine.wires[engine.devices.count]
    if (udp_open(device, options, wire, fault) if device.wire == WIRE_UDP
            else rdma_open(device, options, wire, fault)):
        return fault.code
    wire[0].config.address.rail = device.address.rail
    if options.link_mbps >= 0:
        wire[0].config.link_bits_per_ns = options.link_mbps / 1000.0
    engine.devices.each[engine.devices.count] = device[0]
    engine.devices.count += 1
    return OK


cdef void close_last(Engine* engine) noexcept nogil:
    engine.devices.count -= 1
    engine.wires[engine.devices.count].close(engine.wires[engine.devices.count])


cdef void open_spare(Engine* engine, const Device* device) noexcept nogil:
    cdef WireOptions options = engine.settings.options
    cdef Fault fault
    if device.wire == WIRE_UDP and options.paths == 0:
        options.paths = min(engine.wires[0].config.paths, UDP_SPARE_PATHS)
    if open_next(engine, device, &options, &fault) != OK:
        log_write(
            LOG_WARN, "%s will not fail over to %s: %s", engine.device.name, device.name,
            fault.text)
    elif not bundle_can_spare(engine.wires[0], engine.wires[engine.devices.count - 1]):
        close_last(engine)
        log_write(
            LOG_INFO, "%s will not fail over to %s, which has a smaller MTU or fewer buffers",
            engine.device.name, device.name)


cdef int spares_allowed(const Engine* engine) noexcept nogil:
    # A spare must not take locked memory that the job may need.
    if engine.device.wire != WIRE_UDP and verbs_memlock_limit() != UINT64_MAX:
        log_write(
            LOG_INFO, "%s will not fail over, because of the memlock limit; lift it with "
            "`ulimit -l unlimited`", engine.device.name)
        return 0
    return DIRECT_SPARES_MAX if engine.device.wire == WIRE_DIRECT else SPARES_MAX


cdef public int engine_open_ports(
    Engine* engine, const DeviceSet* wanted, Fault* fault,
) noexcept nogil:
    cdef DeviceSet* devices = &engine.devices
    cdef int i
    engine.device = wanted.each[0]
    devices.striped = wanted.striped
    for i in range(wanted.striped):
        engine.device.gpu_by_address &= wanted.each[i].gpu_by_address
        engine.device.gpu_by_dmabuf &= wanted.each[i].gpu_by_dmabuf
        if open_next(engine, &wanted.each[i], &engine.settings.options, fault) != OK:
            while devices.count != 0:
                close_last(engine)
            return fault.code
    cdef int spares = spares_allowed(engine) if wanted.count > wanted.striped else 0
    for i in range(wanted.striped, wanted.count):
        if devices.count - devices.striped < spares:
            open_spare(engine, &wanted.each[i])
    engine.wire = engine.wires[0]
    if devices.count > 1 and bundle_open(
            engine.wires, devices.count, devices.striped, &engine.wire, fault) != OK:
        return fault.code
    cdef Config* config = &engine.wire.config
    config.on_move = log_move
    config.on_stranded = log_stranded
    config.owner = engine
    return OK
