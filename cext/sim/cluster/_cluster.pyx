"""Builds and runs a simulated cluster from Python. uccl_bench/sim/_cluster.pyi describes it."""

from array import array

cimport cython
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memset
from posix.mman cimport (
    MAP_ANONYMOUS, MAP_FAILED, MAP_NORESERVE, MAP_PRIVATE, PROT_READ, PROT_WRITE, mmap, munmap)

from cext.base.rng cimport scramble
from cext.collective.comm cimport comm_free, comm_init
from cext.collective.signature cimport CALL_PRIORITIES, COLLECTIVES, collective_name
from cext.core.api cimport Config, Flow
from cext.core.packet cimport (
    CHUNK_ALIGN, DATA_HEADER_BYTES, FIRST_PIPE_PATH, PACKET_BYTES_MAX, PATHS_MAX, PORTS_MAX,
    PRIORITIES, WIRE_DIRECT, WIRE_UD, WIRE_UDP)
from cext.core.pipe_api cimport QP_ACCEPT, QP_CONNECT, QP_CREATE
from cext.core.stats cimport (
    CoreStats, PeerStats, Records, core_own_bytes, core_peer_stats, core_record_bytes, core_stats)
from cext.sim.cluster cimport baseline, clos, collectives, nic, script
from cext.sim.cluster.dcqcn cimport DcqcnConfig
from cext.sim.cluster.engines cimport (
    Engines, engines_are_idle, engines_destroy, engines_start, engines_start_step)
from cext.sim.cluster.process cimport Process, rank_at
from cext.sim.cluster.rc_model cimport rc_command_ns
from cext.sim.events cimport EventQueue, events_destroy, events_run
from cext.sim.null_wire cimport NullLink, NullResult, null_wire_run
from cext.sim.violation cimport RULE_MEMORY
from cext.wire cimport profiles

cdef enum:
    UD_OVERHEAD_BYTES = 24          # base and datagram transport headers, and the invariant CRC
    UDP_CAPACITY_BYTES = 4 << 20    # assumed for a socket's receive buffer


cdef dict record_bytes():
    cdef Config config
    cdef Records plain, piped
    config.pipes_per_peer = 0
    core_record_bytes(&config, &plain)
    config.pipes_per_peer = 1
    core_record_bytes(&config, &piped)
    return {
        "engine": core_own_bytes(), "peer": plain.peers, "route": plain.routes,
        "route_pipes": piped.routes - plain.routes, "pipe": plain.pipes, "flow": plain.flows,
        "request": plain.requests, "chunk": plain.sents,
    }


RECORD_BYTES = record_bytes()
QP_STEPS_NS = rc_command_ns(QP_CREATE), rc_command_ns(QP_ACCEPT), rc_command_ns(QP_CONNECT)


def null_wire(uint64_t chunks, **link):
    cdef NullLink given = link
    cdef NullResult result
    if not null_wire_run(&given, chunks, &result):
        raise RuntimeError("the stream stalled, or memory ran out")
    return result


class TransportError(Exception):
    pass


cdef void* allocate(size_t count, size_t size) except NULL:
    cdef void* memory = calloc(count + 1, size)
    if memory == NULL:
        raise MemoryError()
    return memory


include "cext/python/plan.pxi"
include "cext/sim/tuning.pxi"


@cython.final
@cython.auto_pickle(False)
cdef class PlannedCall:
    # A SimCall, with the program and the address space that it uses.
    cdef collectives.SimCall call
    cdef Program compiled
    cdef size_t memory_bytes
    cdef dict outgoing      # connections, by peer
    cdef dict incoming

    def __cinit__(self, plan, int priority, int64_t delay_ns):
        cdef collectives.SimCall* call = &self.call
        if not 0 <= priority < CALL_PRIORITIES:
            raise ValueError(f"there is no priority {priority}")
        self.compiled = Program(plan)
        call.program = &self.compiled.raw
        call.delay_ns = delay_ns
        names = [collective_name(code).decode() for code in range(COLLECTIVES)]
        call.signature.collective = names.index(plan.call.collective)
        call.signature.priority = priority
        if not comm_init(&call.comm, plan.rank, plan.world_size):
            raise MemoryError()
        cdef size_t size = max(plan.sizes) * plan.call.itemsize + 1
        cdef void* memory = mmap(
            NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)
        if memory == MAP_FAILED:
            raise MemoryError()
        call.memory = <char*>memory
        self.memory_bytes = size

    def __dealloc__(self):
        free(self.call.running)
        comm_free(&self.call.comm)
        if self.call.memory != NULL:
            munmap(self.call.memory, self.memory_bytes)

    cdef int start(self, const script.End* ends) except -1:
        cdef uint32_t peer, connection
        for peer, connection in self.outgoing.items():
            self.call.comm.outgoing[peer] = <Flow*>ends[2 * connection].state
        for peer, connection in self.incoming.items():
            self.call.comm.incoming[peer] = <Flow*>ends[2 * connection + 1].state
        collectives.sim_call_start(&self.call)
        return 0


cdef int describe_wire(Engines* engines, str wire, uint32_t udp_bytes) except -1:
    cdef Config* config = &engines.config
    if wire == "udp":
        config.wire = WIRE_UDP
        config.packet_bytes = udp_bytes
        config.paths = PATHS_MAX
        config.capacity = UDP_CAPACITY_BYTES // udp_bytes
        config.burst_max = max(profiles.UDP_BURST_MIN, PACKET_BYTES_MAX // (
            udp_bytes - (udp_bytes - DATA_HEADER_BYTES) % CHUNK_ALIGN))
        config.refill_ns = profiles.UDP_REFILL_NS
        config.jitter_ns = profiles.UDP_JITTER_NS
        return 0
    engines.nics.datagram_overhead_bytes = UD_OVERHEAD_BYTES
    config.wire = WIRE_UD
    config.packet_bytes = engines.nics.mtu
    config.paths = profiles.UD_PATHS if wire == "ud" else FIRST_PIPE_PATH
    for port in range(engines.ports):
        engines.link_bits_per_ns[port] = engines.nics.clos.config.port_bits_per_second[port] / 1e9
    config.capacity = profiles.UD_CAPACITY
    config.burst_max = 1
    config.refill_ns = profiles.UD_REFILL_NS
    config.jitter_ns = profiles.UD_JITTER_NS
    if wire == "direct":
        config.wire = WIRE_DIRECT
        config.packet_bytes = profiles.DIRECT_CHUNK_BYTES + DATA_HEADER_BYTES
        config.copy_bytes = profiles.DIRECT_COPY_BYTES
        config.pipe_capacity = profiles.DIRECT_CAPACITY
        config.pipes_per_peer = profiles.DIRECT_PIPES_PER_PEER
        config.pipes_total = profiles.DIRECT_PIPES_TOTAL
        config.pipe_chunks = profiles.DIRECT_SEND_SLOTS
        config.stall_ns = profiles.DIRECT_STALL_NS
        engines.retry_ns = 4096LL << profiles.DIRECT_RETRY_EXPONENT
        engines.retries_max = profiles.DIRECT_RETRIES
        engines.slots = profiles.DIRECT_RECV_SLOTS
        engines.rnr_ns = profiles.DIRECT_RNR_NS
    return 0


@cython.final
@cython.auto_pickle(False)
@cython.internal
cdef class Job:
    # A job's processes, their work and their transport. Only its Cluster ever holds it.
    cdef script.Script work
    cdef Engines engines
    cdef baseline.Baseline nccl
    cdef Tuning tuning
    cdef uint32_t ranks
    cdef list calls

    def __dealloc__(self):
        engines_destroy(&self.engines)
        baseline.baseline_destroy(&self.nccl)
        free(self.work.processes)
        free(self.work.finished_ns)
        free(self.work.ends)
        free(self.work.steps)
        free(self.work.dependents)

    cdef Process* process(self, uint32_t rank) except NULL:
        if rank >= self.ranks:
            raise IndexError(f"there is no rank {rank}")
        return &self.work.processes[rank]

    cdef uint32_t peer_slots(self, uint32_t rank) noexcept:
        cdef CoreStats stats
        core_stats(self.engines.by_rank[rank].core, &stats)
        return stats.peer_slots

    cdef list received(self, list places, Py_ssize_t count):
        # Bytes that have no place are summed in one more, at the end.
        cdef list totals = [0] * (count + 1)
        cdef PeerStats peer
        cdef const script.End* ends
        cdef uint32_t rank, i
        for rank in range(self.engines.count):
            for i in range(self.peer_slots(rank)):
                if core_peer_stats(self.engines.by_rank[rank].core, i, &peer):
                    place = (<dict?>places[rank]).get(rank_at(&peer.address), count)
                    totals[place] += peer.counters.bytes_received
        for i in range(self.work.end_count // 2 * self.nccl.channels):
            ends = &self.work.ends[i // self.nccl.channels * 2]
            place = (<dict?>places[ends[1].rank]).get(ends[0].rank, count)
            totals[place] += self.nccl.all_channels[i].received_bytes
        return totals

    cdef dict peers(self, uint32_t rank):
        if rank >= self.engines.count:
            raise IndexError(f"rank {rank} has no engine")
        cdef PeerStats peer
        cdef dict found = {}
        for i in range(self.peer_slots(rank)):
            if core_peer_stats(self.engines.by_rank[rank].core, i, &peer):
                found[rank_at(&peer.address)] = dict(
                    peer.counters, base_rtt_ns=peer.base_rtt_ns)
        return found


@cython.final
@cython.auto_pickle(False)
cdef class Cluster:
    cdef EventQueue events
    cdef clos.Clos fabric
    cdef nic.Nics nics
    cdef list jobs

    def __cinit__(
        self, clos.ClosConfig config, *, list host_leaves, uint64_t seed, uint32_t verbs_mtu,
        DcqcnConfig dcqcn,
    ):
        self.jobs = []
        if not 0 < config.ports <= PORTS_MAX:
            raise ValueError(f"a host has 1 to {PORTS_MAX} NICs")
        if len(host_leaves) != config.hosts or max(host_leaves) >= config.leaves:
            raise ValueError("each host needs one of the leaves")
        cdef bytes packed = array("I", host_leaves).tobytes()
        self.events.now_ns = 1
        self.fabric.events = &self.events
        self.fabric.config = config
        self.fabric.rng.state = scramble(seed)
        self.nics.clos = &self.fabric
        self.nics.mtu = verbs_mtu
        self.nics.dcqcn = dcqcn
        cdef const uint32_t* leaves = <const uint32_t*><const char*>packed
        if not (clos.clos_build(&self.fabric, leaves) and nic.nics_start(&self.nics)):
            raise MemoryError()

    def __dealloc__(self):
        self.jobs = None
        nic.nics_destroy(&self.nics)
        clos.clos_destroy(&self.fabric)
        events_destroy(&self.events)

    cdef Job job(self, Py_ssize_t number):
        if not 0 <= number < len(self.jobs):
            raise IndexError(f"there is no job {number}")
        return self.jobs[number]

    cdef int check_ports(self, uint32_t count) except -1:
        if not 0 < count <= self.fabric.config.ports:
            raise ValueError(f"a transport cannot stripe over {count} of a host's NICs")
        return 0

    # ---- Setting up

    def add_job(
        self, list hosts, *, int64_t host_delay_ns, int64_t host_jitter_ns, bint timestamps,
    ):
        cdef Job job = Job()
        cdef Process* process
        job.calls = []
        job.ranks = len(hosts)
        job.work.events = &self.events
        job.engines.nics = job.nccl.nics = &self.nics
        job.engines.script = job.nccl.script = &job.work
        job.engines.timestamps = timestamps
        job.work.processes = <Process*>allocate(job.ranks, sizeof(Process))
        job.work.finished_ns = <int64_t*>allocate(job.ranks, sizeof(int64_t))
        for rank, host in enumerate(hosts):
            if not 0 <= host < self.fabric.config.hosts:
                raise ValueError(f"there is no host {host}")
            process = job.process(rank)
            process.clos = &self.fabric
            process.ranks = job.work.processes
            process.job = len(self.jobs)
            process.rank = rank
            process.host = host
            process.delay_ns = host_delay_ns
            process.jitter_ns = host_jitter_ns
        self.jobs.append(job)

    def load(self, list ends, list steps):
        cdef Job job = self.job(len(self.jobs) - 1)
        cdef script.Script* work = &job.work
        cdef script.ScriptStep* step
        cdef uint32_t i, earlier
        work.ends = <script.End*>allocate(len(ends), sizeof(script.End))
        work.steps = <script.ScriptStep*>allocate(len(steps), sizeof(script.ScriptStep))
        work.end_count = len(ends)
        work.step_count = len(steps)
        for i in range(work.end_count):
            work.ends[i].rank, work.ends[i].depth = ends[i]
            work.ends[i].first = work.step_count
            if work.ends[i].rank >= job.ranks:
                raise ValueError(f"there is no rank {work.ends[i].rank}")
        for i in range(work.step_count):
            step = &work.steps[i]
            step.end, step.size, step.priority, step.delay_ns, after = steps[i]
            step.waits = len(after)
            if (step.end >= work.end_count or not 0 <= step.priority < PRIORITIES
                    or step.waits != 0 and max(after) >= i):
                raise ValueError(f"step {i} is impossible: {steps[i]}")
            for earlier in after:
                work.steps[earlier].first_dependent += 1
        # Each step's count of dependents becomes the end of its range, and filling the range from
        # the back leaves its start.
        for i in range(work.step_count):
            work.steps[i + 1].first_dependent += work.steps[i].first_dependent
        work.dependents = <uint32_t*>allocate(
            work.steps[work.step_count].first_dependent, sizeof(uint32_t))
        for i in reversed(range(work.step_count)):
            step = &work.steps[i]
            step.next = work.ends[step.end].first
            work.ends[step.end].first = i
            for earlier in steps[i][4]:
                work.steps[earlier].first_dependent -= 1
                work.dependents[work.steps[earlier].first_dependent] = i

    def use_engines(
        self, str wire, *, uint32_t udp_bytes, uint32_t paths, bint credit, bint window,
        bint control_class, bint posting_order, int64_t poll_ns, dict tuning, link_rate,
        uint32_t slots, uint32_t striped,
    ):
        cdef Job job = self.job(len(self.jobs) - 1)
        cdef Config* config = &job.engines.config
        cdef uint32_t spares = (
            profiles.DIRECT_SPARES_MAX if wire == "direct" else profiles.SPARES_MAX)
        self.check_ports(striped)
        job.engines.striped = striped
        job.engines.ports = min(self.fabric.config.ports, striped + spares)
        describe_wire(&job.engines, wire, udp_bytes)
        if paths != 0:
            config.paths = min(paths, config.paths) if wire == "direct" else paths
            config.pipes_per_peer = min(paths, config.pipes_per_peer)
        if wire == "direct":
            config.pipe_depth = min(
                max(config.pipe_chunks // config.pipes_per_peer, profiles.DIRECT_PIPE_DEPTH),
                profiles.DIRECT_PIPE_DEPTH_MAX)
        if link_rate is not None:
            for port in range(job.engines.ports):
                job.engines.link_bits_per_ns[port] = link_rate / 1e9
        if slots != 0:
            job.engines.slots = slots
        job.tuning = tuning_with(tuning)
        config.tuning = &job.tuning
        config.use_fence = True
        config.use_credit = credit
        config.use_window = window
        job.engines.posting_order = posting_order
        job.engines.poll_ns = poll_ns
        job.engines.control_class = control_class
        job.work.start_step = engines_start_step
        job.work.transport = &job.engines
        if not engines_start(&job.engines, job.ranks):
            raise MemoryError()

    def use_baseline(
        self, *, uint32_t channels, uint32_t queue_pairs, bint split, uint32_t slice_bytes,
        uint32_t slots, bint control_class, uint32_t ports,
    ):
        cdef Job job = self.job(len(self.jobs) - 1)
        if not (channels and queue_pairs and slice_bytes and 0 < slots <= baseline.SLOTS_MAX):
            raise ValueError("the baseline needs channels, queue pairs, slices and 1 to 8 slots")
        self.check_ports(ports)
        job.nccl.channels = channels
        job.nccl.ports = ports
        job.nccl.queue_pairs = queue_pairs * ports
        job.nccl.split = split
        job.nccl.control_class = control_class
        job.nccl.slice_bytes = slice_bytes
        job.nccl.slots = slots
        job.work.start_step = baseline.baseline_start_step
        job.work.transport = &job.nccl
        if not baseline.baseline_start(&job.nccl, job.ranks):
            raise MemoryError()

    def add_call(self, uint32_t rank, plan, dict outgoing, dict incoming, *, priority, delay_ns):
        cdef Job job = self.job(len(self.jobs) - 1)
        if rank >= job.engines.count:
            raise IndexError(f"rank {rank} has no engine")
        for peer, connection in (*outgoing.items(), *incoming.items()):
            if not (0 <= peer < plan.world_size and 0 <= connection < job.work.end_count // 2):
                raise IndexError(f"there is no connection {connection} with a rank {peer}")
        cdef PlannedCall planned = PlannedCall(plan, priority, delay_ns)
        planned.outgoing = outgoing
        planned.incoming = incoming
        planned.call.core = job.engines.by_rank[rank].core
        planned.call.process = &job.work.processes[rank]
        planned.call.script = &job.work
        planned.call.next = job.engines.by_rank[rank].calls
        job.engines.by_rank[rank].calls = &planned.call
        collectives.sim_call_prepare(&planned.call)
        job.calls.append(planned)

    def impair(self, uint32_t tier, uint32_t index, double speed, double loss):
        if tier >= clos.TIERS or index >= self.fabric.tier_sizes[tier]:
            raise IndexError(f"tier {tier} has no link {index}")
        clos.clos_impair(&self.fabric, &self.fabric.tiers[tier][index], speed, loss)

    def pause(self, uint32_t rank, int64_t from_ns, int64_t length_ns, int64_t period_ns):
        cdef Process* process = self.job(0).process(rank)
        if period_ns != 0 and period_ns <= length_ns:
            raise ValueError("a pause must be shorter than its period")
        process.pause_from_ns = from_ns
        process.pause_ns = length_ns
        process.pause_period_ns = period_ns

    # ---- Running

    def prepare(self):
        for job in self.jobs:
            script.script_prepare(&(<Job>job).work)

    def start(self):
        cdef Job job
        for job in self.jobs:
            script.script_start(&job.work)
            for planned in job.calls:
                (<PlannedCall>planned).start(job.work.ends)

    def run(self, int64_t until_ns):
        with nogil:
            events_run(&self.events, until_ns)
        if self.events.violations.first.text[0] != 0:
            raise TransportError(self.events.violations.first.text.decode(errors="replace"))
        if self.events.violations.first.code == RULE_MEMORY:
            raise MemoryError()

    @property
    def now_ns(self):
        return self.events.now_ns

    @property
    def idle(self):
        cdef Job job
        for job in self.jobs:
            if job.nccl.cts_inflight != 0 or not engines_are_idle(&job.engines):
                return False
        return True

    @property
    def unfinished(self):
        return sum([(<Job>job).work.unfinished for job in self.jobs])

    # ---- Measuring

    def finished_ns(self, number=0):
        cdef Job job = self.job(number)
        return [job.work.finished_ns[rank] for rank in range(job.ranks)]

    def ends_finished_ns(self):
        cdef Job job = self.job(0)
        return [job.work.ends[i].finished_ns for i in range(job.work.end_count)]

    def calls_finished_ns(self):
        return [(<PlannedCall>planned).call.finished_ns for planned in self.job(0).calls]

    def link_counters(self, uint32_t tier):
        if tier >= clos.TIERS:
            raise IndexError(f"there is no tier {tier}")
        clos.clos_update_counters(&self.fabric)
        return [self.fabric.tiers[tier][i].counters for i in range(self.fabric.tier_sizes[tier])]

    def clear_link_counters(self):
        cdef uint32_t tier, i
        clos.clos_update_counters(&self.fabric)
        for tier in range(clos.TIERS):
            for i in range(self.fabric.tier_sizes[tier]):
                memset(&self.fabric.tiers[tier][i].counters, 0, sizeof(clos.LinkCounters))

    def spine_bytes(self):
        cdef const clos.Egress* egress
        cdef uint32_t i
        cdef list totals = [0] * (self.fabric.config.pods * self.fabric.config.spines)
        for i in range(self.fabric.tier_sizes[clos.SPINE_DOWN]):
            egress = &self.fabric.tiers[clos.SPINE_DOWN][i]
            totals[egress.near.number] += egress.counters.bytes
        return totals

    def drops(self):
        cdef uint64_t total = 0
        cdef uint32_t tier, i
        for tier in range(clos.TIERS):
            for i in range(self.fabric.tier_sizes[tier]):
                total += self.fabric.tiers[tier][i].counters.drops
        return total

    def received(self, list places, Py_ssize_t count):
        return self.job(0).received(places, count)[:count]

    def received_by_others(self):
        cdef Job job
        return [job.received([{}] * job.ranks, 0)[0] for job in self.jobs[1:]]

    def counters(self):
        cdef dict totals = self.nics.counters
        cdef CoreStats stats
        for rank in range(self.job(0).engines.count):
            core_stats(self.job(0).engines.by_rank[rank].core, &stats)
            totals["failovers"] = totals.get("failovers", 0) + stats.counters.failovers
            totals["failbacks"] = totals.get("failbacks", 0) + stats.counters.failbacks
            for counted in self.peers(rank).values():
                del counted["base_rtt_ns"]
                for name, count in counted.items():
                    totals[name] = totals.get(name, 0) + count
        return totals

    def records(self):
        cdef Job job = self.job(0)
        cdef CoreStats stats
        cdef list found = []
        for rank in range(job.engines.count):
            core_stats(job.engines.by_rank[rank].core, &stats)
            found.append(stats.records)
        return found

    def peers(self, uint32_t rank):
        return self.job(0).peers(rank)
