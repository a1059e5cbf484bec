# A real wire under a stand-in for the core, so that tests see exactly what the wire reports.
#
# The core's functions are defined here, so the linker takes none of the real ones.

from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy, memset

from cext.base.clock cimport clock_ns
from cext.base.fault cimport OK, Fault
from cext.core.api cimport NEVER, Arrival, Core, Packet, PeerHealth, core_advance
from cext.core.conn.route_ends cimport RouteEnds
from cext.core.packet cimport DATA_HEADER_BYTES, QpInfo
from cext.core.pipe_api cimport QP_ACCEPT, QP_CONNECT, QP_CREATE, QpCommand
from cext.settings.settings cimport settings_load
from cext.settings.settings_table cimport Settings
from cext.wire.interface cimport DEVICES_MAX, Device, Wire
from cext.wire.rdma cimport rdma_devices, rdma_open

from collections import deque, namedtuple

# `kind` is datagram, chunk, departed, released, refused, broke or done. `number` is what a packet
# carried, a ticket, or a count of chunks.
Event = namedtuple("Event", "kind pipe number time_ns doubt_ns", defaults=(0, 0, 0))

cdef struct FakeCore:
    Core core
    void* probe


cdef class Probe:
    cdef FakeCore* fake
    cdef Wire* wire
    cdef RouteEnds route        # so a probe sends datagrams to only one other
    cdef object packets, commands, qps
    cdef readonly list events

    def __init__(self, **given):
        cdef Settings settings
        cdef Device devices[DEVICES_MAX]
        cdef const char* overrides[16]
        cdef Fault fault
        cdef int count
        texts = [f"{name.upper()}={value}".encode() for name, value in given.items()]
        memset(overrides, 0, sizeof(overrides))
        for index, text in enumerate(texts):
            overrides[index] = text
        if (settings_load(&settings, False, overrides, &fault) != OK
                or rdma_devices(settings.wire, &settings.options, devices, &count, &fault) != OK
                or rdma_open(devices, &settings.options, &self.wire, &fault) != OK):
            raise RuntimeError(fault.text.decode())
        self.fake = <FakeCore*>calloc(1, sizeof(FakeCore))
        self.route.id = 1
        self.fake.probe = <void*>self
        self.fake.core.config = self.wire.config
        self.packets, self.commands, self.qps, self.events = deque(), deque(), {}, []

    def __dealloc__(self):
        if self.wire != NULL:
            self.wire.close(self.wire)
        free(self.fake)

    @property
    def description(self):
        return self.wire.description.decode()

    @property
    def sizes(self):
        return {
            "chunk_bytes": self.wire.config.packet_bytes - DATA_HEADER_BYTES,
            "copy_bytes": self.wire.config.copy_bytes,
            "pipe_chunks": self.wire.config.pipe_chunks,
            "pipe_capacity": self.wire.config.pipe_capacity,
            "pipe_depth": self.wire.config.pipe_depth,
            "pipes_total": self.wire.config.pipes_total,
        }

    def poll(self):
        """Has the wire receive once, and adds what it reports to `events`."""
        cdef Fault fault
        core_advance(&self.fake.core, clock_ns())
        if self.wire.receive(self.wire, &self.fake.core, &fault) < 0:
            raise RuntimeError(fault.text.decode())
        self.transmit()

    def transmit(self):
        cdef Fault fault
        while self.wire.transmit(self.wire, &self.fake.core, &fault) > 0:
            pass

    def set_asleep(self, asleep):
        """Tells the wire what the engine does before and after it sleeps."""
        self.wire.woke_ns = NEVER if asleep else clock_ns()

    def send(self, Probe to, uint32_t number, pipe=0, is_data=False, bad_write=False):
        """Sends a bare header that starts with `number`, by a pipe or as a datagram.

        With `bad_write`, a byte is first written to memory that the peer has not registered.
        """
        cdef Packet packet
        memset(&packet, 0, sizeof(packet))
        packet.to = to.wire.config.address
        packet.route = &self.route
        packet.is_data = is_data or pipe
        packet.ticket = number
        packet.header_bytes = DATA_HEADER_BYTES
        memcpy(packet.header, &number, sizeof(number))
        if bad_write:
            packet.writes = True
            packet.payload = b"x"
            packet.payload_bytes = 1
        if pipe:
            packet.qp = <void*><size_t>self.qps[pipe][0]
        self.packets.append((<char*>&packet)[:sizeof(packet)])
        self.transmit()

    def send_datagram(self, Probe to, bytes data):
        cdef Packet packet
        memset(&packet, 0, sizeof(packet))
        packet.to = to.wire.config.address
        packet.route = &self.route
        packet.payload = data
        packet.payload_bytes = len(data)
        self.packets.append((<char*>&packet)[:sizeof(packet)])
        self.transmit()

    def command(self, kind, pipe, Probe peer, first=True):
        """Starts "create", "accept" or "connect". The last two need the peer's end to exist."""
        cdef QpCommand command
        memset(&command, 0, sizeof(command))
        command.kind = {"create": QP_CREATE, "accept": QP_ACCEPT, "connect": QP_CONNECT}[kind]
        command.pipe = pipe
        command.address = peer.wire.config.address
        command.flow_label = 1
        command.first = first
        if kind != "create":
            memcpy(&command.remote, <char*>peer.qps[pipe][1], sizeof(QpInfo))
        if kind == "connect":
            command.qp = <void*><size_t>self.qps[pipe][0]
        self.commands.append((<char*>&command)[:sizeof(command)])
        self.transmit()


cdef Probe probe_of(const Core* core):
    return <Probe>(<FakeCore*>core).probe


cdef bint take(queue, void* place, size_t size) noexcept:
    if not queue:
        return False
    record = queue.popleft()
    memcpy(place, <char*>record, size)
    return True


cdef public bint core_transmit(Core* core, uint32_t port, Packet* packet) noexcept with gil:
    return take(probe_of(core).packets, packet, sizeof(Packet))


cdef public bint core_has_qp_commands(const Core* core, uint32_t port) noexcept with gil:
    return len(probe_of(core).commands) > 0


cdef public bint core_next_qp_command(
    Core* core, uint32_t port, QpCommand* command,
) noexcept with gil:
    return take(probe_of(core).commands, command, sizeof(QpCommand))


cdef public PeerHealth core_peer_health(const Packet* packet) noexcept nogil:
    return PeerHealth(NEVER, 0, 0, 0)


cdef public void core_receive(Core* core, const Arrival* arrival) noexcept with gil:
    probe_of(core).events.append(Event(
        "chunk" if arrival.pipe else "datagram", arrival.pipe, (<const uint32_t*>arrival.bytes)[0],
        arrival.arrived_ns, arrival.doubt_ns))


cdef public void core_departed(
    Core* core, uint32_t port, uint32_t ticket, int64_t departed_ns, int64_t doubt_ns,
) noexcept with gil:
    probe_of(core).events.append(Event("departed", 0, ticket, departed_ns, doubt_ns))


cdef public void core_qp_command_done(
    Core* core, uint64_t pipe, void* qp, const QpInfo* local, const char* error,
) noexcept with gil:
    if error == NULL:
        probe_of(core).qps[pipe] = (<size_t>qp, (<const char*>local)[:sizeof(QpInfo)])
    probe_of(core).events.append(Event("done" if error == NULL else "broke", pipe))


cdef public void core_pipe_released(Core* core, uint64_t pipe, uint32_t chunks) noexcept with gil:
    probe_of(core).events.append(Event("released", pipe, chunks))


cdef public void core_pipe_broke(Core* core, uint64_t pipe) noexcept with gil:
    probe_of(core).events.append(Event("broke", pipe))


cdef public void core_pipes_broke(Core* core, uint32_t port) noexcept with gil:
    probe_of(core).events.append(Event("broke", 0))


cdef public void core_pipe_refused(
    Core* core, uint64_t pipe, uint32_t preceding, const char* why,
) noexcept with gil:
    probe_of(core).events.append(Event("refused", pipe, preceding))
