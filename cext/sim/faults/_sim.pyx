"""Scripts the virtual-time network from Python. uccl_py/_sim.pyi describes the interface."""

cimport cython
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.stdio cimport snprintf
from libc.string cimport memcpy, memset

from cext.base.check cimport check
from cext.base.fault cimport OK, Fault
from cext.core cimport api, packet
from cext.core.api cimport (
    FLOW_ENDED, FLOW_OPEN, GROUP_MAX, NEVER, Buffer, Config, Core, Flow as CoreFlow,
    Listener as CoreListener, Request, core_cancel_recv, request_is_live)
from cext.core.packet cimport PRIORITY_DEFAULT
from cext.core.pipe_api cimport core_dma_ticket
from cext.core.stats cimport CoreStats, PeerStats, core_peer_stats, core_stats
from cext.sim.dice cimport dice_roll
from cext.sim.events cimport EventQueue, events_destroy, events_run
from cext.sim.faults cimport delivery_audit as audit, fabric as net, hosts, verdict
from cext.sim.faults.assertions cimport assertions_collect
from cext.sim.faults.port cimport Port

include "cext/sim/tuning.pxi"

RULES = {
    "credit": verdict.RULE_CREDIT,
    "bytes": verdict.RULE_BYTES,
    "once": verdict.RULE_ONCE,
    "alignment": verdict.RULE_ALIGNMENT,
    "bounds": verdict.RULE_BOUNDS,
    "late write": verdict.RULE_LATE_WRITE,
    "late read": verdict.RULE_LATE_READ,
    "outcome": verdict.RULE_OUTCOME,
    "driver": verdict.RULE_DRIVER,
    "invariant": verdict.RULE_INVARIANT,
}

STRUCT_BYTES = {
    "Address": sizeof(packet.Address),
    "Handle": sizeof(packet.Handle),
    "Header": sizeof(packet.Header),
    "Data": sizeof(packet.Data),
    "Control": sizeof(packet.Control),
    "Echo": sizeof(packet.Echo),
    "Hello": sizeof(packet.Hello),
    "Frame": sizeof(packet.Frame),
    "Open": sizeof(packet.Open),
    "Cts": sizeof(packet.Cts),
    "Eager": sizeof(packet.Eager),
    "Oversize": sizeof(packet.Oversize),
    "Close": sizeof(packet.Close),
    "QpInfo": sizeof(packet.QpInfo),
    "Offer": sizeof(packet.Offer),
}


class Breach(AssertionError):
    pass


class CoreError(Exception):
    def __init__(self, code, detail, text):
        super().__init__(text)
        self.code = code
        self.detail = detail


cdef error_from(const Fault* fault):
    return CoreError(fault.code, fault.detail, (<bytes>fault.text).decode(errors="replace"))


cdef struct World:
    # Everything is freed with the network, to which each Python object holds a reference.
    EventQueue agenda
    net.Fabric fabric
    audit.DeliveryAudit deliveries


cdef bint call_tap(void* context, const net.Datagram* datagram) noexcept with gil:
    cdef Network network = <Network>context
    try:
        return network.tap_function(
            datagram.source, datagram.destination, datagram.bytes[:datagram.length])
    except BaseException as error:
        network.tap_error = error
        network.world.agenda.interrupted = True
        return False


@cython.final
cdef class Network:
    cdef World world
    cdef Port port
    cdef object tap_function, tap_error
    cdef dict messages      # (label, tag, turn) to the address of a Message
    cdef set pending        # keeps alive the transfers that the cores point to
    cdef list hosts
    cdef uint64_t labels

    def __cinit__(
        self, uint64_t seed, *, double bits_per_second, int64_t delay_ns, int64_t buffer_bytes,
        uint32_t spines=4,
    ):
        if not 1 <= spines <= net.SPINES_MAX or bits_per_second <= 0:
            raise ValueError(f"a network needs a positive rate and 1 to {net.SPINES_MAX} spines")
        self.world.fabric.agenda = &self.world.agenda
        self.world.fabric.dice.state = seed
        self.world.fabric.hash_salt = dice_roll(&self.world.fabric.dice)
        self.world.fabric.spine_count = spines
        self.world.fabric.tap_context = <void*>self
        self.world.deliveries.verdict = &self.world.agenda.verdict
        self.port = Port(bits_per_second, delay_ns, buffer_bytes, 0, 0, 0)
        self.messages = {}
        self.pending = set()
        self.hosts = []

    def __dealloc__(self):
        net.fabric_destroy(&self.world.fabric)
        audit.delivery_destroy(&self.world.deliveries)
        events_destroy(&self.world.agenda)

    @property
    def now_ns(self):
        return self.world.agenda.now_ns

    @property
    def quiet(self):
        return self.world.fabric.datagrams.first == NULL

    cdef judge(self):
        cdef Fault* breach = &self.world.agenda.verdict.breach
        assertions_collect(&self.world.agenda.verdict)
        if breach.code == 0:
            return
        if breach.code == verdict.RULE_MEMORY:
            raise MemoryError
        for name, rule in RULES.items():
            if breach.code == rule:
                raise Breach(f"{name}: {error_from(breach)}, at {self.now_ns} ns")

    cdef net.Station* station(self, uint32_t number) except NULL:
        if number >= self.world.fabric.station_count:
            raise IndexError(f"there is no station {number}")
        return self.world.fabric.stations[number]

    cdef audit.Message* message(self, tuple name) except NULL:
        if name not in self.messages:
            self.messages[name] = <size_t>audit.delivery_message(
                &self.world.deliveries, len(self.messages))
        if not self.messages[name]:
            raise MemoryError
        return <audit.Message*><size_t>self.messages[name]

    def step(self, int64_t until_ns):
        with nogil:
            events_run(&self.world.agenda, until_ns)
        error, self.tap_error = self.tap_error, None
        if error is not None:
            raise error
        self.judge()

    def review(self):
        audit.delivery_review(&self.world.deliveries)
        self.judge()

    def waive(self, *rules):
        for rule in rules:
            self.world.agenda.verdict.waived |= RULES[rule]

    def add_station(self):
        number = net.fabric_add_station(&self.world.fabric, &self.port)
        if number < 0:
            raise MemoryError
        return number

    def set_faults(
        self, *, drop=0.0, duplicate=0.0, delay=0.0, delay_ns=0, dead_spines=(), largest_bytes=0
    ):
        self.world.fabric.faults = net.Faults(
            drop, duplicate, delay, delay_ns, bit_mask(dead_spines), largest_bytes)

    def sever(self, station, paths):
        self.station(station).severed_paths = bit_mask(paths)

    def plug(self, station, bint plugged):
        self.station(station).unplugged = not plugged

    def set_spine(self, uint32_t spine, *, double bits_per_second, int64_t delay_ns):
        if spine >= self.world.fabric.spine_count or bits_per_second <= 0:
            raise ValueError(f"there is no spine {spine}, or its rate is not positive")
        for number in range(self.world.fabric.station_count):
            self.station(number).spines[spine].bits_per_second = bits_per_second
            self.station(number).spines[spine].delay_ns = delay_ns

    def spine_of(self, source, destination, path):
        return net.fabric_spine(&self.world.fabric, source, destination, path)

    def ports(self, station):
        cdef net.Station* it = self.station(station)
        return {
            "uplink": it.uplink,
            "spines": [it.spines[i] for i in range(self.world.fabric.spine_count)],
            "downlink": it.downlink,
        }

    def set_tap(self, function):
        self.tap_function = function
        self.world.fabric.tap = NULL
        if function is not None:
            self.world.fabric.tap = call_tap

    def inject(self, source, destination, bytes content not None, int64_t after_ns=0):
        self.station(destination)
        cdef net.Datagram* datagram = net.fabric_datagram(
            &self.world.fabric, source, destination, 0, len(content))
        if datagram == NULL:
            raise MemoryError
        memcpy(datagram.bytes, <const char*>content, len(content))
        net.fabric_inject(&self.world.fabric, datagram, self.world.agenda.now_ns + after_ns)


cdef bit_mask(numbers):
    return sum([1 << number for number in set(numbers)])


@cython.final
cdef class Host:
    cdef hosts.SimHost host
    cdef readonly Network network

    def __cinit__(
        self, Network network not None, *, station=None, packet_bytes=4096, paths=32,
        capacity=4096, burst_max=1, reaction_ns=0, refill_ns=0, jitter_ns=1000,
        peer_timeout_ns=30_000_000_000, connect_timeout_ns=30_000_000_000, use_credit=True,
        use_window=True, origin=0, wire=packet.WIRE_SIM, clock_offset_ns=1, clock_drift=0.0,
        pipes=0, pipes_total=1024, pipe_depth=16, pipe_chunks=256, stall_ns=0, use_fence=True,
        order_ns=0, retry_ns=1_000_000_000, order_failures=0.0, link_bits_per_second=0.0,
        poll_ns=0, dict tuning=None,
    ):
        cdef Config config
        cdef Tuning tuned = tuning_with(tuning or {})
        if not (
            packet.PACKET_BYTES_MIN <= packet_bytes <= packet.PACKET_BYTES_MAX
            and 1 <= paths <= packet.PATHS_MAX and capacity >= 4 and burst_max >= 1
            and clock_offset_ns > 0
            and (not pipes or (pipes <= packet.PIPES_MAX and paths <= packet.FIRST_PIPE_PATH))
        ):
            raise ValueError("a setting is outside the range that the core's Config allows")
        self.network = network
        self.host.fabric = &network.world.fabric
        self.host.deliveries = &network.world.deliveries
        self.host.station = network.add_station() if station is None else station
        network.station(self.host.station)
        self.host.reaction_ns = reaction_ns
        self.host.poll_ns = poll_ns
        self.host.clock_offset_ns = clock_offset_ns
        self.host.clock_drift = clock_drift
        self.host.nic.order_ns = order_ns
        self.host.nic.retry_ns = retry_ns
        self.host.nic.order_failures = order_failures

        memset(&config, 0, sizeof(config))
        net.station_address(self.host.station, &config.address)
        snprintf(config.name, packet.NAME_BYTES, "host%u", self.host.station)
        config.wire = wire
        config.packet_bytes = packet_bytes
        config.paths = paths
        config.capacity = capacity
        config.burst_max = burst_max
        config.link_bits_per_ns = link_bits_per_second / 1e9
        config.refill_ns = refill_ns
        config.jitter_ns = jitter_ns
        config.peer_timeout_ns = peer_timeout_ns
        config.connect_timeout_ns = connect_timeout_ns
        config.pipes_per_peer = pipes
        config.pipes_total = pipes_total
        config.pipe_depth = pipe_depth
        config.pipe_chunks = pipe_chunks
        config.stall_ns = stall_ns
        config.use_fence = use_fence
        config.use_credit = use_credit
        config.use_window = use_window
        config.origin = origin
        config.tuning = &tuned
        for i in range(4):
            config.seed[i] = dice_roll(&network.world.fabric.dice)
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

    cdef leave(self, int code=OK, const Fault* fault=NULL, abandoned=(), uint64_t dma_ticket=0):
        cdef Transfer transfer
        hosts.host_exit(&self.host)
        with nogil:
            hosts.host_quiesce(&self.host, dma_ticket)
        for transfer in abandoned:
            transfer.give_back()
        self.network.judge()
        if code != OK:
            raise error_from(fault)

    @property
    def station(self):
        return self.host.station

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
            self.stats().counters, overflows=self.host.overflows, passes=self.host.passes,
            queued_max=self.host.queued_max, acks_held=self.host.acks_held)

    @property
    def records(self):
        return self.stats().records

    @property
    def pipes(self):
        return {
            "incoming": self.host.nic.count[0], "outgoing": self.host.nic.count[1],
            "chunks": self.stats().piped_chunks,
        }

    @property
    def credit(self):
        return {"outstanding": self.stats().outstanding, "speculative": self.stats().speculative}

    @property
    def peers(self):
        cdef PeerStats peer
        found = {}
        for slot in range(self.stats().peer_slots):
            if core_peer_stats(self.host.core, slot, &peer):
                found[(<bytes>peer.name).decode(errors="replace")] = dict(
                    peer.counters, window=peer.window, base_rtt_ns=peer.base_rtt_ns,
                    quarantined=sum([path.quarantined for path in peer.paths]),
                    lagging=peer.lagging)
        return found

    def listen(self):
        cdef Listener listener = Listener.__new__(Listener)
        cdef packet.Handle handle
        cdef Fault fault
        self.leave(api.core_listen(self.enter(), &listener.listener, &handle, &fault), &fault)
        listener.host = self
        listener.handle = (<char*>&handle)[:sizeof(handle)]
        return listener

    def connect(self, bytes handle not None):
        cdef CoreFlow* flow = NULL
        cdef Fault fault
        if len(handle) != sizeof(packet.Handle):
            raise ValueError(f"a handle has {sizeof(packet.Handle)} bytes")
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

    def shutdown(self):
        self.enter()
        hosts.host_shutdown(&self.host)

    def kill(self):
        hosts.host_kill(&self.host)

    def fail_check(self):
        check(False, "no test has asked for this assertion to fail")


@cython.final
cdef class Listener:
    cdef CoreListener* listener
    cdef readonly Host host
    cdef readonly bytes handle

    cdef CoreListener* live(self) except NULL:
        if self.listener == NULL:
            raise RuntimeError("the listener is closed")
        return self.listener

    def accept(self):
        cdef CoreListener* listener = self.live()
        cdef CoreFlow* flow = api.core_accept(self.host.enter(), listener)
        if flow == NULL:
            return None
        self.host.leave()
        return wrap_flow(self.host, flow)

    def close(self):
        cdef CoreListener* listener = self.live()
        api.core_unlisten(self.host.enter(), listener)
        self.listener = NULL
        self.host.leave()


cdef Flow wrap_flow(Host host, CoreFlow* flow):
    cdef Flow wrapper = Flow.__new__(Flow)
    wrapper.host = host
    wrapper.flow = flow
    wrapper.label = flow.label
    wrapper.turns = {}
    wrapper.transfers = []
    return wrapper


@cython.final
cdef class Flow:
    cdef CoreFlow* flow
    cdef dict turns         # tag to the number of its messages so far
    cdef readonly Host host
    cdef readonly uint64_t label
    cdef readonly list transfers

    cdef CoreFlow* live(self) except NULL:
        if self.flow == NULL:
            raise RuntimeError("the flow is closed")
        return self.flow

    @property
    def closed(self):
        return self.flow == NULL

    @property
    def open(self):
        return self.flow != NULL and self.flow.state == FLOW_OPEN

    @property
    def error(self):
        return error_from(&self.flow.fault) if self.live().state == FLOW_ENDED else None

    cdef audit.Message* describe(
        self, Buffer* buffer, length, tag, int priority, size_t region, int memory
    ) except NULL:
        memset(buffer, 0, sizeof(Buffer))
        buffer.length = length
        buffer.tag = tag
        buffer.priority = priority
        buffer.region = <void*>region
        buffer.memory = memory
        turn = self.turns.get(tag, 0)
        self.turns[tag] = turn + 1
        return self.host.network.message((self.label, tag, turn))

    def send(self, length, *, tag=0, priority=PRIORITY_DEFAULT, region=0, memory=0, withheld=0):
        cdef CoreFlow* flow = self.live()
        cdef Core* core = self.host.enter()
        cdef Transfer transfer = new_transfer(self, True, 1)
        cdef Buffer buffer
        cdef Fault fault
        transfer.messages[0] = self.describe(&buffer, length, tag, priority, region, memory)
        buffer.unready_bytes = withheld
        if not audit.delivery_send(transfer.messages[0], &buffer):
            raise MemoryError
        return transfer.begin(api.core_send(core, flow, &buffer, &transfer.request, &fault), &fault)

    def recv(self, *buffers, priority=PRIORITY_DEFAULT, region=0, memory=0, bint plain=False):
        if len(buffers) > GROUP_MAX:
            raise ValueError(f"a receive has at most {GROUP_MAX} buffers")
        cdef CoreFlow* flow = self.live()
        cdef Core* core = self.host.enter()
        cdef Transfer transfer = new_transfer(self, False, len(buffers))
        cdef Buffer group[GROUP_MAX]
        cdef Fault fault
        cdef int i
        for i in range(transfer.count):
            length, tag = buffers[i] if isinstance(buffers[i], tuple) else (buffers[i], 0)
            transfer.messages[i] = self.describe(&group[i], length, tag, priority, region, memory)
            if not audit.delivery_post(transfer.messages[i], &group[i], plain and not memory):
                raise MemoryError
        return transfer.begin(
            api.core_recv(core, flow, group, transfer.count, &transfer.request, &fault), &fault)

    def abort(self, int64_t detail, str text not None):
        cdef CoreFlow* flow = self.live()
        cdef bytes encoded = text.encode()
        api.core_abort(self.host.enter(), flow, detail, encoded)
        self.host.leave(OK, NULL, (), flow.dma_ticket)

    def close(self, *, bint release=False):
        cdef CoreFlow* flow = self.live()
        cdef Core* core = self.host.enter()
        cdef Transfer transfer
        abandoned = [transfer for transfer in self.transfers if release and transfer.abandon()]
        self.flow = NULL
        self.host.leave(OK, NULL, abandoned, api.core_close(core, flow, release))


cdef Transfer new_transfer(Flow flow, bint sending, int count):
    cdef Transfer transfer = Transfer.__new__(Transfer)
    transfer.flow = flow
    transfer.sending = sending
    transfer.count = count
    transfer.started_ns = flow.host.network.world.agenda.now_ns
    return transfer


cdef void on_done(Core* core, Request* request) noexcept with gil:
    cdef Transfer transfer = <Transfer>request.context
    cdef Fault fault
    if request.status != OK:
        api.core_explain(request, &fault)
        transfer.error = error_from(&fault)
    transfer.status = request.status
    transfer.settle()
    api.core_release(core, request)


@cython.final
cdef class Transfer:
    cdef Request* request   # NULL once done
    cdef audit.Message* messages[GROUP_MAX]
    cdef bint succeeded[GROUP_MAX]
    cdef int count
    cdef readonly Flow flow
    cdef readonly bint sending, done
    cdef readonly int64_t started_ns, done_ns
    cdef readonly object status, error
    cdef readonly list sizes

    cdef Transfer begin(self, int code, const Fault* fault):
        if code == OK:
            self.request.notify = on_done
            self.request.context = <void*>self
            self.flow.host.network.pending.add(self)
            self.flow.transfers.append(self)
        else:
            self.request = NULL
            self.settle()
        self.flow.host.leave(code, fault)
        return self

    cdef take_outcome(self):
        cdef Request* part = self.request
        self.sizes = []
        for i in range(self.count):
            self.succeeded[i] = self.status == OK or (
                part != NULL and not request_is_live(part) and part.outcome == OK)
            self.sizes.append(part.size if part != NULL else 0)
            if part != NULL:
                part = part.next_in_group
        self.request = NULL

    cdef give_back(self):
        # Tells the audit how each buffer fared; from here on the memory is not the core's.
        for i in range(self.count):
            if self.sending:
                audit.delivery_send_done(self.messages[i], self.succeeded[i])
            else:
                audit.delivery_receive_done(self.messages[i], self.succeeded[i], self.sizes[i])
        self.done = True
        self.done_ns = self.flow.host.network.world.agenda.now_ns
        self.flow.host.network.pending.discard(self)

    cdef settle(self):
        self.take_outcome()
        self.give_back()

    cdef bint abandon(self) except -1:
        if self.request == NULL:
            return False
        self.request.notify = NULL
        self.take_outcome()
        return True

    @property
    def placed(self):
        return sum([self.messages[i].placed for i in range(self.count)])

    def release(self):
        cdef Core* core = self.flow.host.enter()
        cdef Request* request = self.request
        if self.abandon():
            api.core_release(core, request)
            self.flow.host.leave(OK, NULL, [self], core_dma_ticket(core))

    def supply(self, uint64_t withheld):
        cdef Core* core = self.flow.host.enter()
        if self.request != NULL:
            self.messages[0].withheld = withheld
            api.core_send_ready(core, self.request, withheld)
        self.flow.host.leave()

    def withdraw(self):
        cdef Core* core = self.flow.host.enter()
        if self.request != NULL and not self.sending:
            core_cancel_recv(core, self.request)
        self.flow.host.leave()

    def disown(self):
        if self.abandon():
            self.give_back()

    def place(self, uint64_t offset, bytes content not None):
        cdef Buffer buffer
        if self.sending or self.messages[0].lines == NULL:
            raise ValueError("only a watched receive takes bytes")
        buffer.context = self.messages[0]
        audit.delivery_place(&buffer, offset, content, len(content))
        self.flow.host.network.judge()
