from libc.errno cimport ENOSPC, errno
from libc.stdint cimport uint8_t, uint32_t
from libc.stdlib cimport getenv, strtol
from posix.stat cimport stat, struct_stat
from posix.time cimport CLOCK_REALTIME, clock_gettime, timespec
from posix.unistd cimport write

from cext.base.check cimport check
from cext.base.clock cimport clock_ns, timespec_ns
from cext.base.fault cimport E_CANCELLED, E_CLOSED, E_DEVICE, E_PEER_FAILED, E_UNREACHABLE
from cext.base.varargs cimport va_end, va_list, va_start, vsnprintf
from cext.core.packet cimport PATHS_MAX, PORTS_MAX, Address, wire_name
from cext.core.stats cimport WAIT_HELLO, WAIT_NONE, CoreStats, PathStats, PeerCounters, PeerStats
from cext.monitor.report_file cimport report_file_boot
from cext.monitor.slow_paths cimport SlowPaths
from cext.monitor.snapshot cimport GroupView, PeerView, is_silent
from cext.monitor.waits cimport (
    CAUSE_CREDIT, CAUSE_EARLY, CAUSE_NETWORK, CAUSE_PROGRAM, WaitTimes)
from cext.settings.launchers cimport LAUNCHER_COUNT, launcher_at
from cext.wire.interface cimport ADDRESS_TEXT_BYTES, Device, address_format

cdef extern from "<errno.h>" nogil:
    const char* program_invocation_short_name

cdef enum:
    FORMAT = 1              # the version of the JSON, which uccl-bench checks
    WRITER_BYTES = 16384    # a report on a few dozen peers takes one system call
    EMIT_BYTES_MAX = 256    # the most that one call of `emit` may add

cdef struct Writer:
    int fd
    int error
    int used
    char bytes[WRITER_BYTES]


cdef void flush(Writer* out) noexcept nogil:
    cdef ssize_t written = write(out.fd, out.bytes, out.used) if not out.error else out.used
    if written != out.used:
        out.error = errno if written < 0 else ENOSPC
    out.used = 0


cdef void emit(Writer* out, const char* form, ...) noexcept nogil:
    cdef va_list arguments
    if out.used > WRITER_BYTES - EMIT_BYTES_MAX:
        flush(out)
    va_start(arguments, form)
    cdef int length = vsnprintf(out.bytes + out.used, EMIT_BYTES_MAX, form, arguments)
    va_end(arguments)
    check(length < EMIT_BYTES_MAX, "no part of a report is cut short")
    out.used += length


cdef void write_number(Writer* out, const char* key, uint64_t value) noexcept nogil:
    # Reports have only whole numbers, because the decimal point depends on the program's locale.
    emit(out, ',"%s":%llu', key, <unsigned long long>value)


cdef void write_string(Writer* out, const char* key, const char* text) noexcept nogil:
    emit(out, ',"%s":"', key)
    while text[0] != 0:
        if <uint8_t>text[0] < 32 or text[0] == c'"' or text[0] == c'\\':
            emit(out, "\\u%04x", <int>text[0])
        else:
            emit(out, "%c", <int>text[0])
        text += 1
    emit(out, '"')


cdef void write_address(Writer* out, const Address* address) noexcept nogil:
    cdef char text[ADDRESS_TEXT_BYTES]
    address_format(address, text)
    write_string(out, "address", text)


cdef void write_identity(
    Writer* out, uint64_t engine_id, const char* name, const Address* address,
) noexcept nogil:
    # The id is folded in half, because the whole of it would let a reader open a session.
    emit(out, '"id":"%08x"', <uint32_t>(engine_id ^ engine_id >> 32))
    write_string(out, "name", name)
    write_address(out, address)


cdef const char* wait_name(int kind) noexcept nogil:
    cdef const char* names[WAIT_HELLO + 1]
    names[:] = ["", "message", "buffer", "credit", "pipe", "delivery", "arrival", "greeting"]
    return names[kind]


cdef const char* ending_name(const Origin* origin, const PeerStats* peer) noexcept nogil:
    # Says in one word why the session with a former peer ended.
    cdef int64_t limit_ns = origin.peer_timeout_ns
    if peer.failure == E_CLOSED or peer.failure == E_CANCELLED:
        return "closed"
    if peer.failure == E_UNREACHABLE:
        return "unreachable"
    if peer.failure == E_DEVICE:
        return "device"
    if peer.failure != E_PEER_FAILED:
        return "broken"
    if peer.died:
        return "died"
    if limit_ns != 0 and peer.silence_ns >= limit_ns // 2:
        return "silent"
    return "undelivered" if limit_ns != 0 and peer.stuck_ns >= limit_ns else "reset"


cdef void write_counters(Writer* out, const PeerCounters* counters) noexcept nogil:
    write_number(out, "bytes_sent", counters.bytes_sent)
    write_number(out, "bytes_received", counters.bytes_received)
    write_number(out, "chunks_sent", counters.chunks_sent)
    write_number(out, "chunks_resent", counters.chunks_resent)
    write_number(out, "duplicates", counters.duplicates)
    write_number(out, "credit_waits", counters.credit_waits)
    write_number(out, "pipes_opened", counters.pipes_opened)
    write_number(out, "pipes_fenced", counters.pipes_fenced)


cdef void write_path_list(Writer* out, const char* key, uint64_t paths) noexcept nogil:
    cdef const char* separator = ""
    cdef int i
    emit(out, ',"%s":[', key)
    for i in range(PATHS_MAX):
        if paths >> i & 1:
            emit(out, "%s%d", separator, i)
            separator = ","
    emit(out, "]")


cdef void write_paths(Writer* out, const PathStats* paths, const SlowPaths* slow) noexcept nogil:
    cdef uint64_t used = 0, losses = 0, quarantined = 0
    cdef int i, slowest = 0
    for i in range(PATHS_MAX):
        used += paths[i].chunks != 0 or paths[i].quarantined
        losses += paths[i].losses
        quarantined |= <uint64_t>paths[i].quarantined << i
        if paths[i].delay_ns > max(paths[slowest].delay_ns, 0):
            slowest = i
    write_number(out, "paths", used)
    write_number(out, "losses", losses)
    write_number(out, "slowest_path", slowest)
    write_number(out, "slowest_delay_ns", max(paths[slowest].delay_ns, 0))
    write_path_list(out, "quarantined", quarantined)
    write_path_list(out, "slow_paths", slow.slow)
    write_number(out, "slow_paths_delay_ns", slow.slow_delay_ns)
    write_number(out, "other_paths_delay_ns", slow.usual_delay_ns)


cdef void write_routes(
    Writer* out, const char* key, const PeerStats* peer, uint64_t pairs,
) noexcept nogil:
    cdef const char* separator = ""
    cdef int pair
    emit(out, ',"%s":[', key)
    for pair in range(PORTS_MAX * PORTS_MAX):
        if pairs >> pair & 1:
            emit(out, '%s{"port":%d', separator, pair // PORTS_MAX)
            write_address(out, &peer.ports[pair % PORTS_MAX])
            emit(out, "}")
            separator = ","
    emit(out, "]")


cdef void write_ports(Writer* out, const Origin* origin, const Snapshot* snapshot) noexcept nogil:
    cdef const Device* device
    cdef int port
    emit(out, ',"ports":[')
    for port in range(origin.devices.count):
        device = &origin.devices.each[port]
        emit(out, '%s{"spare":%d', <const char*>"," + (port == 0), port >= origin.devices.striped)
        write_string(out, "device", device.name)
        write_number(out, "number", device.port)
        write_address(out, &device.address)
        write_string(out, "error", snapshot.outages[port])
        write_number(out, "packets_sent", snapshot.stats.ports[port].packets_sent)
        write_number(out, "bytes_sent", snapshot.stats.ports[port].bytes_sent)
        write_number(out, "bytes_received", snapshot.stats.ports[port].bytes_received)
        emit(out, "}")
    emit(out, "]")


cdef void write_causes(Writer* out, const char* key, const int64_t* times_ns) noexcept nogil:
    emit(out, ',"%s":{"program_ns":%lld', key, <long long>times_ns[CAUSE_PROGRAM])
    write_number(out, "credit_ns", times_ns[CAUSE_CREDIT])
    write_number(out, "network_ns", times_ns[CAUSE_NETWORK])
    write_number(out, "early_ns", times_ns[CAUSE_EARLY])
    emit(out, "}")


cdef void write_wait_times(Writer* out, const WaitTimes* times) noexcept nogil:
    write_causes(out, "waits", times.total_ns)
    write_causes(out, "recent_waits", times.recent_ns)


cdef void write_group(Writer* out, const char* before, const GroupView* group) noexcept nogil:
    emit(out, '%s{"size":%d', before, group.size)
    write_string(out, "name", group.name)
    if group.rank >= 0:
        write_number(out, "rank", group.rank)
    if group.call.call != NULL:
        write_string(out, "call", group.call.call)
        write_number(
            out, <const char*>"tag" if group.call.is_message else <const char*>"number",
            group.call.number)
    emit(out, "}")


cdef void write_peer(Writer* out, const PeerView* peer) noexcept nogil:
    cdef const PeerStats* stats = &peer.stats
    write_identity(out, stats.engine, stats.name, &stats.address)
    write_counters(out, &stats.counters)
    write_paths(out, stats.paths, &peer.slow_paths)
    write_routes(out, "routes", stats, stats.pairs)
    write_routes(out, "failed_routes", stats, stats.pairs_left)
    write_number(out, "send_rate", peer.send_rate)
    write_number(out, "receive_rate", peer.receive_rate)
    write_number(out, "pending", stats.pending)
    write_number(out, "silent", is_silent(peer))
    write_number(out, "silence_ns", stats.silence_ns)
    write_number(out, "rtt_ns", max(stats.base_rtt_ns, 0))
    write_number(out, "delay_ns", max(stats.delay_ns, 0))
    write_number(out, "window_chunks", <uint32_t>stats.window)
    write_number(out, "pipes", stats.pipes)
    write_number(out, "shared_memory", stats.by_mailbox)
    write_wait_times(out, &peer.times)
    if peer.group.size != 0:
        write_group(out, ',"group":', &peer.group)
    if peer.wait.kind != WAIT_NONE:
        write_string(out, "waiting_for", wait_name(peer.wait.kind))
        write_number(out, "waited_ns", peer.wait.waited_ns)
        write_number(out, "early", peer.wait.early)
    if peer.wait.group.name[0] != 0 or peer.wait.group.size != 0:
        write_group(out, ',"waiting_in":', &peer.wait.group)


cdef long launcher_rank() noexcept nogil:
    cdef const char* value
    cdef char* end
    cdef long rank
    cdef int i
    for i in range(LAUNCHER_COUNT):
        value = getenv(launcher_at(i).rank)
        if value != NULL:
            rank = strtol(value, &end, 10)
            return rank if end != value and end[0] == 0 else -1
    return -1


cdef public void report_origin(Origin* origin, const Engine* engine) noexcept nogil:
    cdef struct_stat status
    origin.name = engine.wire.config.name
    origin.devices = engine.devices
    origin.pid = engine.pid
    origin.peer_timeout_ns = engine.settings.peer_timeout_ns
    origin.rank = launcher_rank()
    origin.pid_namespace = status.st_ino if stat("/proc/self/ns/pid", &status) == 0 else 0
    report_file_boot(origin.boot)


cdef void write_process(Writer* out, const Origin* origin) noexcept nogil:
    cdef timespec now
    clock_gettime(CLOCK_REALTIME, &now)
    write_number(out, "time_ns", timespec_ns(&now))
    write_string(out, "program", program_invocation_short_name)
    write_number(out, "pid", origin.pid)
    write_number(out, "pid_namespace", origin.pid_namespace)
    write_string(out, "boot", origin.boot)
    if origin.rank >= 0:
        write_number(out, "rank", origin.rank)


cdef public int report_write(
    int fd, const Origin* origin, const Snapshot* snapshot, bint active, const char* error,
) noexcept nogil:
    cdef Writer writer
    cdef Writer* out = &writer
    cdef const CoreStats* stats = &snapshot.stats
    cdef const PeerView* peer
    cdef const char* separator = ""
    cdef uint32_t slot
    out.fd = fd
    out.error = out.used = 0
    emit(out, '{"format":%d,', <int>FORMAT)
    write_identity(out, stats.engine, origin.name, &origin.devices.each[0].address)
    write_process(out, origin)
    write_string(out, "wire", wire_name(origin.devices.each[0].wire))
    write_number(out, "active", active)
    write_string(out, "error", error)
    write_string(out, "device_error", snapshot.device_error)
    write_number(out, "flows", stats.records.flows)
    write_number(out, "queue_pairs", snapshot.queue_pairs)
    write_number(out, "budget_chunks", <uint32_t>stats.budget)
    write_number(out, "packets_sent", stats.counters.packets_sent)
    write_number(out, "packets_received", stats.counters.packets_received)
    write_number(out, "packets_malformed", stats.counters.packets_malformed)
    write_number(out, "packets_unknown", stats.counters.packets_unknown)
    write_number(out, "peers_failed", stats.counters.peers_failed)
    write_number(out, "send_errors", snapshot.send_errors)
    write_number(out, "failovers", stats.counters.failovers)
    write_number(out, "failbacks", stats.counters.failbacks)
    write_wait_times(out, &snapshot.waits.times)
    write_number(out, "recent_ns", snapshot.waits.recent_ns)
    write_number(out, "recent_glances", <uint64_t>snapshot.waits.recent_glances)
    emit(out, ',"groups":[')
    for slot in range(<uint32_t>snapshot.group_count):
        write_group(out, <const char*>"," + (slot == 0), &snapshot.groups[slot])
    emit(out, "]")
    write_ports(out, origin, snapshot)
    emit(out, ',"peers":[')
    # The oldest session comes first, because readers keep the last entry for each peer.
    for slot in range(stats.former_slots):
        peer = &snapshot.former[(stats.former_count + slot) % stats.former_slots]
        emit(out, "%s\n{", separator)
        write_peer(out, peer)
        write_string(out, "ended", ending_name(origin, &peer.stats))
        write_number(out, "ended_ago_ns", clock_ns() - peer.first_seen_ns)
        separator = "},"
    for slot in range(snapshot.peer_slots):
        if snapshot.peers[slot].stats.session != 0:
            emit(out, "%s\n{", separator)
            write_peer(out, &snapshot.peers[slot])
            separator = "},"
    emit(out, "%.1s]}\n", separator)     # closes the last peer, if there was one
    flush(out)
    return out.error
