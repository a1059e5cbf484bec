"""The fault simulator's network and hosts, for scripts in Python. uccl_py/_sim.pyi describes them.

The simulator tests correctness: a few real cores on a hostile network, with every byte audited.
"""

cimport cython
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.stdio cimport snprintf
from libc.string cimport memcpy, memset

from cext.base.check cimport check
from cext.base.fault cimport E_ABORTED, E_CANCELLED, E_DEVICE, E_PEER_FAILED, OK, Fault
from cext.core cimport api, packet
from cext.core.api cimport (
    FLOW_ENDED, FLOW_OPEN, GROUP_MAX, NEVER, Buffer, Config, Core, Flow as CoreFlow,
    Listener as CoreListener, Request as CoreRequest, core_cancel_recv, request_is_live)
from cext.core.packet cimport PRIORITY_DEFAULT
from cext.core.pipe_api cimport core_dma_ticket
from cext.core.stats cimport CoreStats, PeerStats, core_peer_stats, core_stats
from cext.sim cimport violation
from cext.sim.events cimport EventQueue, events_destroy, events_run
from cext.sim.faults cimport delivery_audit as audit, fabric as net, hosts
from cext.sim.faults.assertions cimport assertions_collect
from cext.sim.faults.port cimport Port
from cext.sim.rng cimport rng_next

include "cext/sim/tuning.pxi"

cdef dict RULES = {
    "credit": violation.RULE_CREDIT,
    "bytes": violation.RULE_BYTES,
    "once": violation.RULE_ONCE,
    "alignment": violation.RULE_ALIGNMENT,
    "bounds": violation.RULE_BOUNDS,
    "late write": violation.RULE_LATE_WRITE,
    "late read": violation.RULE_LATE_READ,
    "outcome": violation.RULE_OUTCOME,
    "wire": violation.RULE_WIRE,
    "invariant": violation.RULE_INVARIANT,
}

# Those of an engine with one port.
STRUCT_BYTES = {
    "Address": sizeof(packet.Address),
    "Handle": packet.handle_bytes(1),
    "Header": sizeof(packet.Header),
    "Data": sizeof(packet.Data),
    "Control": sizeof(packet.Control),
    "Echo": sizeof(packet.Echo),
    "Hello": packet.hello_bytes(1),
    "Frame": sizeof(packet.Frame),
    "Open": sizeof(packet.Open),
    "Cts": packet.cts_bytes(1),
    "Eager": sizeof(packet.Eager),
    "Oversize": sizeof(packet.Oversize),
    "Close": sizeof(packet.Close),
    "QpInfo": sizeof(packet.QpInfo),
    "Offer": sizeof(packet.Offer),
}


class ViolationError(AssertionError):
    pass


class CoreError(Exception):
    def __init__(self, code, detail, text):
        super().__init__(text)
        self.code = code
        self.detail = detail


cdef error_from(const Fault* fault):
    return CoreError(fault.code, fault.detail, (<bytes>fault.text).decode(errors="replace"))


cdef bint call_tap(void* context, const net.Datagram* datagram) noexcept with gil:
    cdef Network network = <Network>context
    try:
        return network.tap_function(
            datagram.source, datagram.destination, datagram.bytes[:datagram.length])
    except BaseException as error:
        network.tap_error = error
        network.events.interrupted = True
        return False


@cython.final
cdef class Network:
    # Each of the other objects holds a reference to the network, so these outlive them.
    cdef EventQueue events
    cdef net.Fabric fabric
    cdef audit.DeliveryAudit deliveries
    cdef Port port
    cdef object tap_function, tap_error
    cdef dict messages      # (label, tag, position in the tag's order) to the address of a Message
    cdef set pending        # keeps alive the requests that the cores point to
    cdef list hosts         # keeps alive the hosts that events point to
    cdef uint64_t labels

    def __cinit__(
        self, uint64_t seed, *, double bits_per_second, int64_t delay_ns, int64_t buffer_bytes,
        uint32_t spines=4,
    ):
        if not 1 <= spines <= net.SPINES_MAX or bits_per_second <= 0:
            raise ValueError(f"a network needs a positive rate and 1 to {net.SPINES_MAX} spines")
        self.fabric.events = &self.events
        self.fabric.rng.state = seed
        self.fabric.hash_salt = rng_next(&self.fabric.rng)
        self.fabric.spine_count = spines
        self.fabric.tap_context = <void*>self
        self.deliveries.violations = &self.events.violations
        self.port = Port(bits_per_second, delay_ns, buffer_bytes, 0, 0, 0)
        self.messages = {}
        self.pending = set()
        self.hosts = []

    def __dealloc__(self):
        net.fabric_destroy(&self.fabric)
        audit.delivery_destroy(&self.deliveries)
        events_destroy(&self.events)

    @property
    def now_ns(self):
        return self.events.now_ns

    cdef raise_violation(self):
        cdef Fault* first = &self.events.violations.first
        assertions_collect(&self.events.violations)
        if first.code == OK:
            return
        if first.code == violation.RULE_MEMORY:
            raise MemoryError
        for name, rule in RULES.items():
            if first.code == rule:
                raise ViolationError(f"{name}: {error_from(first)}, at {self.now_ns} ns")

    cdef net.HostPorts* host_ports(self, uint32_t number) except NULL:
        if number >= self.fabric.host_count:
            raise IndexError(f"there is no host {number}")
        return self.fabric.hosts[number]

    cdef audit.Message* message(self, tuple name) except NULL:
        if name not in self.messages:
            self.messages[name] = <size_t>audit.delivery_message(
                &self.deliveries, len(self.messages))
        if not self.messages[name]:
            raise MemoryError
        return <audit.Message*><size_t>self.messages[name]

    def step(self, int64_t until_ns):
        with nogil:
            events_run(&self.events, until_ns)
        error, self.tap_error = self.tap_error, None
        if error is not None:
            raise error
        self.raise_violation()

    def check_finished_buffers(self):
        audit.delivery_check_finished(&self.deliveries)
        self.raise_violation()

    def fail_assertion(self):
        check(False, "the negative control")
        self.raise_violation()

    def waive(self, *rules):
        for rule in rules:
            self.events.violations.waived |= RULES[rule]

    def add_host(self):
        number = net.fabric_add_host(&self.fabric, &self.port)
        if number < 0:
            raise MemoryError
        return number

    def set_faults(
        self, *, drop=0.0, duplicate=0.0, mark=0.0, delay=0.0, delay_ns=0, dead_spines=(),
        largest_bytes=0,
    ):
        self.fabric.faults = net.Faults(
            drop, duplicate, mark, delay, delay_ns, bit_mask(dead_spines), largest_bytes)

    def sever(self, number, paths):
        self.host_ports(number).severed_paths = bit_mask(paths)

    def plug(self, number, bint plugged):
        self.host_ports(number).unplugged = not plugged

    def set_rail(self, number, uint32_t rail):
        self.host_ports(number).rail = rail

    def hold(self, number, int64_t hold_ns):
        self.host_ports(number).hold_ns = hold_ns

    def set_link(self, number, *, double bits_per_second):
        cdef net.HostPorts* host = self.host_ports(number)
        if bits_per_second <= 0:
            raise ValueError("a link needs a positive rate")
        host.uplink.bits_per_second = host.downlink.bits_per_second = bits_per_second

    def set_spine(self, uint32_t spine, *, double bits_per_second, int64_t delay_ns):
        if spine >= self.fabric.spine_count or bits_per_second <= 0:
            raise ValueError(f"there is no spine {spine}, or its rate is not positive")
        for number in range(self.fabric.host_count):
            self.host_ports(number).spines[spine].bits_per_second = bits_per_second
            self.host_ports(number).spines[spine].delay_ns = delay_ns

    def ports(self, number):
        cdef net.HostPorts* host = self.host_ports(number)
        return {
            "uplink": host.uplink,
            "spines": [host.spines[i] for i in range(self.fabric.spine_count)],
            "downlink": host.downlink,
        }

    def set_tap(self, function):
        self.tap_function = function
        self.fabric.tap = NULL
        if function is not None:
            self.fabric.tap = call_tap

    def inject(self, source, destination, bytes content not None, int64_t after_ns=0):
        self.host_ports(destination)
        cdef net.Datagram* datagram = net.fabric_datagram(
            &self.fabric, source, destination, 0, len(content))
        if datagram == NULL:
            raise MemoryError
        memcpy(datagram.bytes, <const char*>content, len(content))
        net.fabric_inject(&self.fabric, datagram, self.events.now_ns + after_ns)


cdef set pairs_in(uint64_t pairs):
    return {divmod(pair, <int>packet.PORTS_MAX) for pair in range(64) if pairs >> <int>pair & 1}


cdef bit_mask(numbers):
    return sum([1 << number for number in set(numbers)])


@cython.final
cdef class Host:
    cdef hosts.SimHost host
    cdef readonly Network network

    def __cinit__(
        self, Network network not None, *, number=None, packet_bytes=4096, paths=32,
        capacity=4096, burst_max=1, reaction_ns=0, refill_ns=0, jitter_ns=1000,
        peer_timeout_ns=30_000_000_000, connect_timeout_ns=30_000_000_000, use_credit=True,
        use_window=True, origin=0, wire=packet.WIRE_SIM, clock_offset_ns=1, clock_drift=0.0,
        pipes=0, pipes_total=1024, pipe_depth=16, pipe_chunks=256, stall_ns=0, use_fence=True,
        qp_command_ns=0, retry_ns=1_000_000_000, qp_failure_probability=0.0,
        link_bits_per_second=0.0, poll_ns=0, copy_bytes=0, pipe_capacity=4096, lateness_ns=0,
        timestamps=True, keeps_order=True, noise_ns=0, dict tuning=None, ports=1, spares=0,
    ):
        cdef Config config
        cdef hosts.SimPort* port
        cdef Tuning tuned = tuning_with(tuning or {})
        if not (
            packet_bytes >= packet.PACKET_BYTES_MIN and 1 <= paths <= packet.PATHS_MAX
            and min(capacity, pipe_capacity) >= 4 and burst_max >= 1 and clock_offset_ns > 0
            and (pipes <= packet.PIPES_MAX and paths <= packet.FIRST_PIPE_PATH if pipes
                 else packet_bytes <= packet.PACKET_BYTES_MAX)
            and packet.ports_are_valid(ports + spares, ports)
            and (copy_bytes == 0 or copy_bytes >= packet.CHUNK_ALIGN)
        ):
            raise ValueError("a setting is outside the range that the core's Config allows")
        self.network = network
        self.host.fabric = &network.fabric
        self.host.deliveries = &network.deliveries
        self.host.striped = ports
        self.host.port_count = ports + spares
        for index in range(self.host.port_count):
            port = &self.host.ports[index]
            port.nic.number = network.add_host() if number is None or index else number
            network.host_ports(port.nic.number)
            port.nic.command_ns = qp_command_ns
            port.nic.retry_ns = retry_ns
            port.nic.command_failure_probability = qp_failure_probability
            port.link_bits_per_ns = link_bits_per_second / 1e9
        self.host.reaction_ns = reaction_ns
        self.host.lateness_ns = lateness_ns
        self.host.timestamps = timestamps
        self.host.keeps_order = keeps_order
        self.host.poll_ns = poll_ns
        self.host.clock_offset_ns = clock_offset_ns
        self.host.clock_drift = clock_drift

        memset(&config, 0, sizeof(config))
        net.host_address(self.number, &config.address)
        snprintf(config.name, packet.NAME_BYTES, "host%u", self.host.ports[0].nic.number)
        config.wire = wire
        config.packet_bytes = packet_bytes
        config.copy_bytes = copy_bytes
        config.paths = paths
        config.capacity = capacity
        config.burst_max = burst_max
        config.link_bits_per_ns = link_bits_per_second / 1e9
        config.refill_ns = refill_ns
        config.jitter_ns = jitter_ns
        config.noise_ns = noise_ns
        config.peer_timeout_ns = peer_timeout_ns
        config.connect_timeout_ns = connect_timeout_ns
        config.pipes_per_peer = pipes
        config.pipes_total = pipes_total
        config.pipe_depth = pipe_depth
        config.pipe_chunks = pipe_chunks
        config.pipe_capacity = pipe_capacity
        config.stall_ns = stall_ns
        config.use_fence = use_fence
        config.use_credit = use_credit
        config.use_window = use_window
        config.has_mailboxes = True
        config.origin = origin
        config.tuning = &tuned
        for i in range(4):
            config.seed[i] = rng_next(&network.fabric.rng)
        if not hosts.host_start(&self.host, &config):
            raise MemoryError
        network.hosts.append(self)

    def __dealloc__(self):
        hosts.host_destroy(&self.host)

    cdef CoreStats stats(self) noexcept:
        cdef CoreStats stats
        core_stats(self.host.core, &stats)
        return stats

    cdef Core* enter(self) except NULL:
        if self.host.stopped or self.host.state == hosts.HOST_GONE:
            raise RuntimeError("a host that is stopped or gone makes no calls")
        return hosts.host_enter(&self.host)

    cdef leave(self, int code=OK, const Fault* fault=NULL, released=(), uint64_t dma_ticket=0):
        # Ends a call. `released` requests keep their memory until the DMA ticket is over.
        cdef Request request
        hosts.host_exit(&self.host)
        with nogil:
            hosts.host_quiesce(&self.host, dma_ticket)
        for request in released:
            request.report_to_audit()
        self.network.raise_violation()
        if code != OK:
            raise error_from(fault)

    @property
    def number(self):
        return self.numbers[0]

    @property
    def numbers(self):
        return [self.host.ports[index].nic.number for index in range(self.host.port_count)]

    @property
    def ports(self):
        cdef CoreStats stats = self.stats()
        return [
            dict(stats.ports[index], qps=sum(self.host.ports[index].nic.qp_count))
            for index in range(self.host.port_count)
        ]

    @property
    def stopped(self):
        return self.host.stopped

    @property
    def gone(self):
        return self.host.state == hosts.HOST_GONE

    @property
    def has_timer(self):
        return api.core_deadline(self.host.core) != NEVER

    @property
    def counters(self):
        return dict(
            self.stats().counters, passes=self.host.passes, queued_max=self.host.queued_max,
            acks_held=self.host.acks_held, overflows=self.host.overflows)

    @property
    def records(self):
        return self.stats().records

    @property
    def pipes(self):
        counts = [self.host.ports[index].nic.qp_count for index in range(self.host.port_count)]
        return {
            "incoming": sum([count[0] for count in counts]),
            "outgoing": sum([count[1] for count in counts]),
            "chunks": self.stats().piped_chunks,
        }

    @property
    def credit(self):
        cdef CoreStats stats = self.stats()
        return {
            "outstanding": stats.outstanding, "speculative": stats.speculative,
            "budget": stats.budget,
        }

    @property
    def peers(self):
        cdef PeerStats peer
        found = {}
        for slot in range(self.stats().peer_slots):
            if core_peer_stats(self.host.core, slot, &peer):
                found[(<bytes>peer.name).decode(errors="replace")] = dict(
                    peer.counters, window=peer.window, base_rtt_ns=peer.base_rtt_ns,
                    quarantined=sum([path.quarantined for path in peer.paths]),
                    delay_ns=peer.delay_ns, pipes=peer.pipes, routes=pairs_in(peer.pairs),
                    failed_routes=pairs_in(peer.pairs_left))
        return found

    def listen(self):
        cdef Listener listener = Listener.__new__(Listener)
        cdef packet.Handle handle
        cdef Fault fault
        self.leave(api.core_listen(self.enter(), &listener.listener, &handle, &fault), &fault)
        listener.host = self
        listener.handle = (<char*>&handle)[:packet.handle_bytes(handle.ports)]
        return listener

    def connect(self, bytes handle not None):
        cdef CoreFlow* flow = NULL
        cdef Fault fault
        handle = handle.ljust(sizeof(packet.Handle), b"\0")
        self.network.labels += 1
        self.leave(
            api.core_connect(self.enter(), <const char*>handle, self.network.labels, &flow, &fault),
            &fault)
        return wrap_flow(self, flow)

    def deregister(self, size_t region):
        self.leave(OK, NULL, (), api.core_deregister(self.enter(), <void*>region))

    def stop(self):
        hosts.host_stop(&self.host, True)

    def resume(self):
        hosts.host_stop(&self.host, False)

    def fail_port(self, uint32_t index):
        if index >= self.host.port_count or self.host.ports[index].nic.failed:
            raise IndexError(f"there is no working port {index}")
        self.enter()
        hosts.host_fail_port(&self.host, index)
        self.network.raise_violation()

    def peer_died(self, Host other not None):
        api.core_peer_died(self.enter(), other.stats().engine)
        self.leave()

    def take_newcomers(self):
        """The sessions that have started since the last call: its id, the peer's, and its name."""
        cdef mailbox_api.Newcomer peer
        found = []
        while mailbox_api.core_next_newcomer(self.host.core, &peer):
            found.append((peer.session, peer.remote_session, peer.name.decode()))
        return found

    def shutdown(self):
        self.enter()
        hosts.host_shutdown(&self.host)

    def kill(self):
        hosts.host_kill(&self.host)


include "flows.pxi"
include "mailboxes.pxi"
