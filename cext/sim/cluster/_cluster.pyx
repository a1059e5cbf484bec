"""Builds and runs a simulated cluster from Python. uccl_bench/sim/_cluster.pyi describes it."""

cimport cython
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memset
from posix.mman cimport (
    MAP_ANONYMOUS, MAP_FAILED, MAP_NORESERVE, MAP_PRIVATE, PROT_READ, PROT_WRITE, mmap, munmap)

from cext.collective.comm cimport comm_free, comm_init
from cext.collective.signature cimport CALL_ALL_REDUCE, URGENCIES
from cext.core.api cimport Config, Flow
from cext.core.packet cimport (
    CHUNK_ALIGN, DATA_HEADER_BYTES, FIRST_PIPE_PATH, PACKET_BYTES_MAX, PATHS_MAX, PRIORITIES,
    WIRE_DIRECT, WIRE_UD, WIRE_UDP)
from cext.core.pipe.commands cimport QP_ACCEPT, QP_CONNECT, QP_CREATE, QP_DESTROY
from cext.core.stats cimport (
    CoreStats, PeerStats, Records, core_own_bytes, core_peer_stats, core_record_bytes, core_stats)
from cext.sim.cluster cimport baseline, clos, fleet, nic, parts, script
from cext.sim.cluster.dcqcn cimport DcqcnSettings
from cext.sim.cluster.process cimport Process
from cext.sim.dice cimport scramble
from cext.sim.events cimport EventQueue, events_destroy, events_run
from cext.sim.faults.verdict cimport RULE_MEMORY
from cext.sim.null_wire cimport NullLink, NullResult, null_wire_run
from cext.wire cimport profiles
from cext.collective cimport program  # no-cython-lint: for plan.pxi

cdef enum:
    UD_OVERHEAD_BYTES = 24      # base and datagram transport headers, and the invariant CRC
    UDP_CAPACITY_BYTES = 4 << 20


cdef dict record_bytes():
    cdef Config config
    cdef Records plain, piped
    config.pipes_per_peer = 0
    core_record_bytes(&config, &plain)
    config.pipes_per_peer = 1
    core_record_bytes(&config, &piped)
    return {
        "engine": core_own_bytes(), "peer": plain.peers, "peer_pipes": piped.peers - plain.peers,
        "pipe": plain.pipes, "flow": plain.flows, "request": plain.requests, "chunk": plain.sents,
    }


RECORD_BYTES = record_bytes()


def null_wire(uint64_t chunks, **link):
    cdef NullLink given = link
    cdef NullResult result
    if not null_wire_run(&given, chunks, &result):
        raise RuntimeError("the stream stalled, or memory ran out")
    return result


class Failure(Exception):
    pass


cdef void* allocate(size_t count, size_t size) except NULL:
    cdef void* memory = calloc(count + 1, size)
    if memory == NULL:
        raise MemoryError()
    return memory


include "cext/python/plan.pxi"
include "cext/sim/tuning.pxi"
include "role.pxi"


cdef int describe_wire(fleet.Fleet* engines, str wire, uint32_t udp_bytes) except -1:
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
        engines.timestamps = True
        return 0
    engines.nics.datagram_overhead_bytes = UD_OVERHEAD_BYTES
    config.wire = WIRE_UD
    config.packet_bytes = engines.nics.mtu
    config.paths = profiles.UD_PATHS if wire == "ud" else FIRST_PIPE_PATH
    config.link_bits_per_ns = engines.nics.clos.plan.bits_per_second / 1e9
    config.capacity = profiles.UD_CAPACITY
    config.burst_max = 1
    config.refill_ns = profiles.UD_REFILL_NS
    config.jitter_ns = profiles.UD_JITTER_NS
    if wire == "direct":
        config.wire = WIRE_DIRECT
        config.packet_bytes = profiles.DIRECT_CHUNK_BYTES + DATA_HEADER_BYTES
        config.capacity = profiles.DIRECT_CAPACITY
        config.burst_max = profiles.DIRECT_BURST
        config.pipes_per_peer = profiles.DIRECT_PIPES_PER_PEER
        config.pipes_total = profiles.DIRECT_PIPES_TOTAL
        config.pipe_depth = profiles.DIRECT_PIPE_DEPTH
        config.pipe_chunks = profiles.DIRECT_PIPE_CHUNKS
        config.stall_ns = profiles.DIRECT_STALL_NS
        engines.nics.retry_ns = 4096LL << profiles.DIRECT_RETRY_EXPONENT
        engines.nics.retries_max = profiles.DIRECT_RETRIES
    return 0


@cython.final
@cython.auto_pickle(False)
cdef class Cluster:
    cdef EventQueue agenda
    cdef clos.Clos fabric
    cdef nic.Nics nics
    cdef script.Script work
    cdef fleet.Fleet engines
    cdef baseline.Baseline nccl
    cdef Tuning tuning
    cdef uint32_t ranks
    cdef list roles

    def __cinit__(
        self, clos.Blueprint blueprint, DcqcnSettings dcqcn, list hosts, *, uint64_t seed,
        uint32_t verbs_mtu, int64_t host_delay_ns, int64_t host_jitter_ns,
    ):
        cdef Process* process
        self.roles = []
        self.agenda.now_ns = 1
        self.fabric.agenda = self.work.agenda = &self.agenda
        self.fabric.plan = blueprint
        self.fabric.dice.state = scramble(seed)
        self.nics.clos = &self.fabric
        self.nics.mtu = verbs_mtu
        self.nics.dcqcn = dcqcn
        self.engines.nics = self.nccl.nics = &self.nics
        self.engines.script = self.nccl.script = &self.work
        self.ranks = len(hosts)
        self.nics.processes = <Process*>allocate(self.ranks, sizeof(Process))
        self.work.finished_ns = <int64_t*>allocate(self.ranks, sizeof(int64_t))
        for rank, host in enumerate(hosts):
            if not 0 <= host < blueprint.hosts:
                raise ValueError(f"there is no host {host}")
            process = &self.nics.processes[<uint32_t>rank]
            process.clos = &self.fabric
            process.rank = rank
            process.host = host
            process.delay_ns = host_delay_ns
            process.jitter_ns = host_jitter_ns
        if not (clos.clos_build(&self.fabric) and nic.nics_start(&self.nics)):
            raise MemoryError()

    def __dealloc__(self):
        fleet.fleet_destroy(&self.engines)
        baseline.baseline_destroy(&self.nccl)
        nic.nics_destroy(&self.nics)
        clos.clos_destroy(&self.fabric)
        events_destroy(&self.agenda)
        free(self.nics.processes)
        free(self.work.finished_ns)
        free(self.work.ends)
        free(self.work.moves)
        free(self.work.followers)

    # ---- Setting up

    def load(self, list ends, list moves):
        cdef script.Script* work = &self.work
        cdef script.Move* move
        cdef uint32_t i, earlier
        work.ends = <script.End*>allocate(len(ends), sizeof(script.End))
        work.moves = <script.Move*>allocate(len(moves), sizeof(script.Move))
        work.end_count = len(ends)
        work.move_count = len(moves)
        for i in range(work.end_count):
            work.ends[i].rank, work.ends[i].depth = ends[i]
            work.ends[i].first = work.move_count
            if work.ends[i].rank >= self.ranks:
                raise ValueError(f"there is no rank {work.ends[i].rank}")
        for i in range(work.move_count):
            move = &work.moves[i]
            move.end, move.size, move.priority, move.delay_ns, after = moves[i]
            move.waits = len(after)
            if (move.end >= work.end_count or not 0 <= move.priority < PRIORITIES
                    or move.waits != 0 and max(after) >= i):
                raise ValueError(f"step {i} is impossible: {moves[i]}")
            for earlier in after:
                work.moves[earlier].first_follower += 1
        for i in range(work.move_count):
            work.moves[i + 1].first_follower += work.moves[i].first_follower
        work.followers = <uint32_t*>allocate(
            work.moves[work.move_count].first_follower, sizeof(uint32_t))
        for i in reversed(range(work.move_count)):
            move = &work.moves[i]
            move.next = work.ends[move.end].first
            work.ends[move.end].first = i
            for earlier in moves[i][4]:
                work.moves[earlier].first_follower -= 1
                work.followers[work.moves[earlier].first_follower] = i

    def use_engines(
        self, str wire, *, uint32_t udp_bytes, uint32_t paths, bint credit, bint window,
        bint urgent_control, tuple order_ns, bint posting_order, int64_t poll_ns, dict tuning,
    ):
        cdef Config* config = &self.engines.config
        describe_wire(&self.engines, wire, udp_bytes)
        if paths != 0:
            config.paths = min(paths, config.paths) if wire == "direct" else paths
            config.pipes_per_peer = min(paths, config.pipes_per_peer)
        self.tuning = tuning_with(tuning)
        config.tuning = &self.tuning
        config.use_fence = True
        config.use_credit = credit
        config.use_window = window
        self.engines.posting_order = posting_order
        self.engines.poll_ns = poll_ns
        self.engines.urgent_control = urgent_control
        for kind, time_ns in zip((QP_CREATE, QP_ACCEPT, QP_CONNECT, QP_DESTROY), order_ns):
            self.engines.order_ns[<int>kind] = time_ns
        self.work.carry = fleet.fleet_carry
        self.work.transport = &self.engines
        if not fleet.fleet_start(&self.engines, self.ranks):
            raise MemoryError()

    def use_baseline(
        self, *, uint32_t channels, uint32_t queue_pairs, bint split, uint32_t slice_bytes,
        uint32_t slots, int64_t retry_ns, int retries, bint urgent_control,
    ):
        if not (channels and queue_pairs and slice_bytes and 0 < slots <= baseline.SLOTS_MAX):
            raise ValueError("the baseline needs channels, queue pairs, slices and 1 to 8 slots")
        self.nccl.channels = channels
        self.nccl.queue_pairs = queue_pairs
        self.nccl.split = split
        self.nccl.urgent_addresses = urgent_control
        self.nccl.slice_bytes = slice_bytes
        self.nccl.slots = slots
        self.nics.retry_ns = retry_ns
        self.nics.retries_max = retries
        self.work.carry = baseline.baseline_carry
        self.work.transport = &self.nccl
        if not baseline.baseline_start(&self.nccl, self.ranks):
            raise MemoryError()

    def add_part(self, uint32_t rank, plan, dict outgoing, dict incoming, *, urgency, delay_ns):
        if rank >= self.engines.member_count:
            raise IndexError(f"rank {rank} has no engine")
        for peer, connection in (*outgoing.items(), *incoming.items()):
            if not (0 <= peer < plan.world_size and 0 <= connection < self.work.end_count // 2):
                raise IndexError(f"there is no connection {connection} with a rank {peer}")
        cdef Role role = Role(plan, urgency, delay_ns)
        role.outgoing = outgoing
        role.incoming = incoming
        role.part.member = &self.engines.members[rank]
        parts.part_enlist(&role.part)
        self.roles.append(role)

    def impair(self, uint32_t tier, uint32_t index, double speed, double loss):
        if tier >= clos.TIERS or index >= self.fabric.tier_sizes[tier]:
            raise IndexError(f"tier {tier} has no link {index}")
        clos.clos_impair(&self.fabric, &self.fabric.tiers[tier][index], speed, loss)

    # ---- Running

    def prepare(self):
        script.script_prepare(&self.work)

    def start(self):
        script.script_start(&self.work)
        for role in self.roles:
            (<Role>role).start(&self.work)

    def run(self, int64_t until_ns):
        with nogil:
            events_run(&self.agenda, until_ns)
        if self.agenda.verdict.breach.text[0] != 0:
            raise Failure(self.agenda.verdict.breach.text.decode(errors="replace"))
        if self.agenda.verdict.breach.code == RULE_MEMORY:
            raise MemoryError()

    @property
    def now_ns(self):
        return self.agenda.now_ns

    @property
    def events(self):
        return self.agenda.scheduled

    @property
    def settled(self):
        return self.nccl.addresses_flying == 0 and fleet.fleet_settled(&self.engines)

    @property
    def unfinished(self):
        return self.work.unfinished

    # ---- Measuring

    def finished_ns(self):
        return [self.work.finished_ns[rank] for rank in range(self.ranks)]

    def ends_finished_ns(self):
        return [self.work.ends[i].finished_ns for i in range(self.work.end_count)]

    def parts_finished_ns(self):
        return [(<Role>role).part.finished_ns for role in self.roles]

    def tallies(self, uint32_t tier):
        if tier >= clos.TIERS:
            raise IndexError(f"there is no tier {tier}")
        clos.clos_update_tallies(&self.fabric)
        return [self.fabric.tiers[tier][i].tally for i in range(self.fabric.tier_sizes[tier])]

    def clear_tallies(self):
        cdef uint32_t tier, i
        clos.clos_update_tallies(&self.fabric)
        for tier in range(clos.TIERS):
            for i in range(self.fabric.tier_sizes[tier]):
                memset(&self.fabric.tiers[tier][i].tally, 0, sizeof(clos.Tally))

    def spine_bytes(self):
        cdef const clos.Egress* egress
        cdef uint32_t i
        cdef list totals = [0] * (self.fabric.plan.pods * self.fabric.plan.spines)
        for i in range(self.fabric.tier_sizes[clos.SPINE_DOWN]):
            egress = &self.fabric.tiers[clos.SPINE_DOWN][i]
            totals[egress.near.number] += egress.tally.bytes
        return totals

    def drops(self):
        cdef uint64_t total = 0
        cdef uint32_t tier, i
        for tier in range(clos.TIERS):
            for i in range(self.fabric.tier_sizes[tier]):
                total += self.fabric.tiers[tier][i].tally.drops
        return total

    cdef uint32_t peer_slots(self, uint32_t rank) noexcept:
        cdef CoreStats stats
        core_stats(self.engines.members[rank].core, &stats)
        return stats.peer_slots

    def received(self, list places, Py_ssize_t count):
        cdef list totals = [0] * (count + 1)
        cdef PeerStats peer
        cdef const script.End* ends
        cdef uint32_t rank, i
        for rank in range(self.engines.member_count):
            for i in range(self.peer_slots(rank)):
                if core_peer_stats(self.engines.members[rank].core, i, &peer):
                    place = (<dict?>places[rank]).get(fleet.rank_at(&peer.address), count)
                    totals[place] = peer.counters.bytes_received
        for i in range(self.work.end_count // 2 * self.nccl.channels):
            ends = &self.work.ends[i // self.nccl.channels * 2]
            place = (<dict?>places[ends[1].rank]).get(ends[0].rank, count)
            totals[place] += self.nccl.all_channels[i].received_bytes
        return totals[:count]

    def counters(self):
        cdef dict totals = self.nics.tally
        for rank in range(self.engines.member_count):
            for counted in self.peers(rank).values():
                del counted["base_rtt_ns"]
                for name, count in counted.items():
                    totals[name] = totals.get(name, 0) + count
        return totals

    def peers(self, uint32_t rank):
        if rank >= self.engines.member_count:
            raise IndexError(f"rank {rank} has no engine")
        cdef PeerStats peer
        cdef dict peers = {}
        for i in range(self.peer_slots(rank)):
            if core_peer_stats(self.engines.members[rank].core, i, &peer):
                peers[fleet.rank_at(&peer.address)] = dict(
                    peer.counters, base_rtt_ns=peer.base_rtt_ns)
        return peers
