from libc.errno cimport ENOSPC, errno
from libc.stdint cimport uint8_t, uint32_t
from libc.stdio cimport snprintf
from libc.stdlib cimport getenv, strtol
from posix.stat cimport stat, struct_stat
from posix.time cimport CLOCK_REALTIME, clock_gettime, timespec
from posix.unistd cimport write

from cext.base.clock cimport clock_ns, timespec_ns
from cext.base.fault cimport E_CANCELLED, E_CLOSED, E_DEVICE, E_PEER_FAILED, E_UNREACHABLE
from cext.base.varargs cimport va_end, va_list, va_start, vsnprintf
from cext.core.packet cimport PATHS_MAX, wire_name
from cext.core.stats cimport (
    WAIT_ARRIVAL, WAIT_BUFFER, WAIT_CREDIT, WAIT_DELIVERY, WAIT_HELLO, WAIT_MESSAGE, WAIT_NONE,
    WAIT_PIPE, PeerCounters)
from cext.monitor.snapshot cimport PeerView, is_silent, weight_of
from cext.wire.interface cimport address_format

cdef extern from "<errno.h>" nogil:
    const char* program_invocation_short_name

cdef enum:
    FORMAT = 1
    WRITER_BYTES = 16384
    PIECE_BYTES = 256       # the most that one `emit` adds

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
    if out.used > WRITER_BYTES - PIECE_BYTES:
        flush(out)
    va_start(arguments, form)
    out.used += vsnprintf(out.bytes + out.used, PIECE_BYTES, form, arguments)
    va_end(arguments)


cdef void number(Writer* out, const char* key, uint64_t value) noexcept nogil:
    # Whole numbers only: the decimal point depends on the application's locale.
    emit(out, ',"%s":%llu', key, <unsigned long long>value)


cdef void string(Writer* out, const char* key, const char* text) noexcept nogil:
    emit(out, ',"%s":"', key)
    while text[0] != 0:
        if <uint8_t>text[0] < 32 or text[0] == c'"' or text[0] == c'\\':
            emit(out, "\\u%04x", <int>text[0])
        else:
            emit(out, "%c", <int>text[0])
        text += 1
    emit(out, '"')


cdef void identify(
    Writer* out, uint32_t identity, const char* name, const Address* address,
) noexcept nogil:
    cdef char text[64]
    emit(out, '"id":"%08x"', identity)
    string(out, "name", name)
    address_format(address, text)
    string(out, "address", text)


cdef const char* wait_name(int kind) noexcept nogil:
    cdef const char* names[WAIT_HELLO + 1]
    names[:] = ["", "message", "buffer", "credit", "pipe", "delivery", "arrival", "greeting"]
    return names[kind]


cdef const char* ending_name(const Origin* origin, const PeerView* peer) noexcept nogil:
    cdef int64_t limit_ns = origin.peer_timeout_ns
    if peer.ending == E_CLOSED or peer.ending == E_CANCELLED:
        return "closed"
    if peer.ending == E_UNREACHABLE:
        return "unreachable"
    if peer.ending == E_DEVICE:
        return "device"
    if peer.ending != E_PEER_FAILED:
        return "broken"
    if limit_ns != 0 and peer.silence_ns >= limit_ns // 2:
        return "silent"
    return "undelivered" if limit_ns != 0 and peer.stuck_ns >= limit_ns else "reset"


cdef void write_counters(Writer* out, const PeerCounters* counters) noexcept nogil:
    number(out, "bytes_sent", counters.bytes_sent)
    number(out, "bytes_received", counters.bytes_received)
    number(out, "chunks_sent", counters.chunks_sent)
    number(out, "chunks_resent", counters.chunks_resent)
    number(out, "duplicates", counters.duplicates)
    number(out, "credit_waits", counters.credit_waits)
    number(out, "pipes_opened", counters.pipes_opened)
    number(out, "pipes_fenced", counters.pipes_fenced)


cdef void write_paths(Writer* out, const PeerView* peer) noexcept nogil:
    cdef const char* separator = ""
    cdef int i
    number(out, "paths", peer.paths_used)
    number(out, "losses", peer.losses)
    number(out, "slowest_path", peer.slowest_path)
    number(out, "slowest_delay_ns", peer.slowest_delay_ns)
    emit(out, ',"quarantined":[')
    for i in range(PATHS_MAX):
        if peer.quarantined >> i & 1:
            emit(out, "%s%d", separator, i)
            separator = ","
    emit(out, "]")


cdef void write_peer(Writer* out, const PeerView* peer) noexcept nogil:
    identify(out, peer.identity, peer.name, &peer.address)
    write_counters(out, &peer.counters)
    write_paths(out, peer)
    number(out, "send_rate", peer.send_rate)
    number(out, "receive_rate", peer.receive_rate)
    number(out, "pending", peer.pending)
    number(out, "silent", is_silent(peer))
    number(out, "silence_ns", peer.silence_ns)
    number(out, "rtt_ns", max(peer.rtt_ns, 0))
    number(out, "delay_ns", max(peer.delay_ns, 0))
    number(out, "window_chunks", peer.window)
    number(out, "pipes", peer.pipes)
    if peer.wait.kind != WAIT_NONE:
        string(out, "waiting_for", wait_name(peer.wait.kind))
        number(out, "waited_ns", peer.wait.waited_ns)


cdef long launcher_rank() noexcept nogil:
    cdef const char* names[4]
    cdef const char* value
    cdef char* end
    cdef long rank
    cdef int i
    names[:] = ["RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID"]
    for i in range(4):
        value = getenv(names[i])
        if value != NULL:
            rank = strtol(value, &end, 10)
            return rank if end != value and end[0] == 0 else -1
    return -1


cdef public void report_origin(Origin* origin, const Engine* engine) noexcept nogil:
    cdef struct_stat status
    origin.name = engine.wire.config.name
    origin.address = engine.device.address
    origin.wire = engine.device.wire
    origin.pid = engine.pid
    origin.peer_timeout_ns = engine.settings.peer_timeout_ns
    origin.rank = launcher_rank()
    origin.pid_namespace = status.st_ino if stat("/proc/self/ns/pid", &status) == 0 else 0


cdef void write_process(Writer* out, const Origin* origin) noexcept nogil:
    cdef timespec now
    clock_gettime(CLOCK_REALTIME, &now)
    number(out, "time_ns", timespec_ns(&now))
    string(out, "program", program_invocation_short_name)
    number(out, "pid", origin.pid)
    number(out, "pid_namespace", origin.pid_namespace)
    if origin.rank >= 0:
        number(out, "rank", origin.rank)


cdef public int report_write(
    int fd, const Origin* origin, const Snapshot* snapshot, bint active, const char* error,
) noexcept nogil:
    cdef Writer writer
    cdef Writer* out = &writer
    cdef const PeerView* peer
    cdef const char* separator = ""
    cdef uint32_t slot
    out.fd = fd
    out.error = out.used = 0
    emit(out, '{"format":%d,', <int>FORMAT)
    identify(out, snapshot.identity, origin.name, &origin.address)
    write_process(out, origin)
    string(out, "wire", wire_name(origin.wire))
    number(out, "active", active)
    string(out, "error", error)
    string(out, "device_error", snapshot.trouble)
    number(out, "flows", snapshot.flows)
    number(out, "queue_pairs", snapshot.queue_pairs)
    number(out, "budget_chunks", snapshot.budget)
    number(out, "packets_sent", snapshot.counters.packets_sent)
    number(out, "packets_received", snapshot.counters.packets_received)
    number(out, "packets_malformed", snapshot.counters.packets_malformed)
    number(out, "packets_unknown", snapshot.counters.packets_unknown)
    number(out, "peers_failed", snapshot.counters.peers_failed)
    number(out, "send_errors", snapshot.send_errors)
    emit(out, ',"peers":[')
    # Oldest first, so that the last word on a peer is the latest.
    for slot in range(snapshot.former_slots):
        peer = &snapshot.former[(snapshot.former_count + slot) % snapshot.former_slots]
        emit(out, "%s\n{", separator)
        write_peer(out, peer)
        string(out, "ended", ending_name(origin, peer))
        number(out, "ended_ago_ns", clock_ns() - peer.seen_ns)
        separator = "},"
    for slot in range(snapshot.peer_slots):
        if snapshot.peers[slot].session != 0:
            emit(out, "%s\n{", separator)
            write_peer(out, &snapshot.peers[slot])
            separator = "},"
    emit(out, "%.1s]}\n", separator)
    flush(out)
    return out.error


cdef const char* explanation(const Snapshot* snapshot, const PeerView* peer) noexcept nogil:
    cdef int kind = peer.wait.kind
    if snapshot.trouble[0] != 0:
        return snapshot.trouble
    if not peer.established:
        return (
            "it has never answered. Check that it is running, and that both ends use devices on "
            "one network")
    if is_silent(peer):
        return "it is silent: its process is stopped or dead, or its link is down"
    if kind == WAIT_MESSAGE:
        return "it answers, but its program has not sent the message. It is slow, not failed"
    if kind == WAIT_BUFFER:
        return "it answers, but its program has not posted a buffer. It is slow, not failed"
    if kind == WAIT_CREDIT:
        return "it answers, but grants no credit: other senders or more urgent messages have it all"
    if kind == WAIT_PIPE:
        return "it answers, but no queue pair to it can be connected; see both logs"
    if kind == WAIT_DELIVERY or kind == WAIT_ARRIVAL:
        return (
            "it answers, but the data does not get through. A link may be dropping large packets: "
            "check its MTU")
    return "it answers, but has not accepted the flow"


cdef inline int gravity(const PeerView* peer) noexcept nogil:
    return 3 if is_silent(peer) else 2 if peer.wait.kind >= WAIT_CREDIT else 1


cdef public int report_stall(
    const Engine* engine, const Snapshot* snapshot, int64_t least_ns, char* text, size_t room,
) noexcept nogil:
    cdef const PeerView* worst = NULL
    cdef const PeerView* peer
    cdef char address[64]
    cdef char subject[96]
    cdef char others[64]
    cdef uint32_t slot, stalled = 0
    for slot in range(snapshot.peer_slots):
        peer = &snapshot.peers[slot]
        if peer.wait.kind == WAIT_NONE or peer.wait.waited_ns < least_ns:
            continue
        stalled += 1
        if worst == NULL or gravity(peer) > gravity(worst) or (
                gravity(peer) == gravity(worst) and weight_of(&peer.wait) > weight_of(&worst.wait)):
            worst = peer
    if worst == NULL:
        return 0
    address_format(&worst.address, address)
    snprintf(
        subject, sizeof(subject),
        "a new flow" if worst.wait.kind == WAIT_HELLO else
        "a receive of up to %llu bytes (tag %llu)"
        if worst.wait.kind in (WAIT_MESSAGE, WAIT_ARRIVAL) else "a send of %llu bytes (tag %llu)",
        <unsigned long long>worst.wait.length, <unsigned long long>worst.wait.tag)
    snprintf(
        others, sizeof(others), ". Requests also wait for %u more peers" if stalled > 2 else
        ". Requests also wait for one more peer" if stalled == 2 else "", stalled - 1)
    snprintf(
        text, room, "%s: %s has waited %lld s for %s (%s): %s%s", engine.wire.config.name, subject,
        <long long>((worst.wait.waited_ns + 500000000) // 1000000000), worst.name, address,
        explanation(snapshot, worst), others)
    return gravity(worst)
