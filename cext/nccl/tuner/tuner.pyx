# The tuner plugin, which replaces NCCL's choice of algorithm, protocol and channels where a policy
# (policy.pxd) says so.
#
# NCCL never compares what its ranks decide, and hangs if they differ. So a decision depends only on
# the policy and on arguments that are equal on all ranks, and a process reads its policy once:
# every communicator then uses the one whose digest the net plugin compares (policy_check.pxd).

from libc.stdint cimport int64_t, uint64_t
from libc.stdio cimport snprintf
from libc.stdlib cimport calloc, free
from libc.string cimport strcmp

from cext.base.fault cimport E_MEMORY, E_SETTING, OK, Fault, fault_set
from cext.base.log cimport LOG_INFO, LOG_WARN, log_flush, log_set_sink, log_write
from cext.base.threads cimport (
    atomic_get, atomic_set, pthread_mutex_lock, pthread_mutex_t, pthread_mutex_unlock)
from cext.nccl.abi cimport (
    NCCL_ALGO_RING, NCCL_ALGO_TREE, NCCL_PROTO_LL, NCCL_PROTO_SIMPLE, NCCL_TUNING, call_logger,
    ncclDebugLogger_t, ncclFuncAllReduce, ncclInvalidUsage, ncclResult_t, ncclSuccess,
    ncclSystemError)
from cext.nccl.tuner.policy cimport ANY, RULES_MAX, Policy, Rule, policy_read, range_holds
from cext.settings.sources cimport (
    Found, Sources, sources_close, sources_find, sources_open, sources_variable)

cdef extern from "cext/nccl/tuner/tables.h":
    pass

cdef enum:
    PATH_BYTES = 4096
    # Above 8 ranks NCCL multiplies the cost of a ring of 8-bit floats by 1024, as it would lose
    # precision. A tuner is not told the type, so it skips any ring whose cost is more than 128
    # times the lowest, which no ring that is worth choosing has.
    FP8_RING_RANKS_MAX = 8
    FP8_RING_COST_RATIO = 128

cdef struct TunerRule:
    Rule rule
    bint logged[2]          # whether the log has said that it is skipped, and that it applies

cdef struct Tuner:
    # The context of one communicator. NCCL calls it from one thread at a time.
    size_t ranks
    bint restricted         # NCCL_ALGO or NCCL_PROTO is set
    int count
    TunerRule rules[RULES_MAX]  # those of the policy that are for its ranks and nodes

cdef int64_t logger_address
cdef pthread_mutex_t lock   # guards loaded_path and loaded
cdef char loaded_path[PATH_BYTES]
cdef Policy loaded


cdef void log_to_nccl(int level, const char* text) noexcept nogil:
    call_logger(
        <ncclDebugLogger_t><void*>atomic_get(&logger_address), level == LOG_WARN, NCCL_TUNING,
        "TUNER/UCCLpy: %s", text)


cdef int load(const char* path, Fault* fault) noexcept nogil:
    # Reads the policy into `loaded`, unless it is there already.
    if loaded_path[0] != 0 and strcmp(path, loaded_path) == 0:
        return OK
    loaded_path[0] = 0
    if policy_read(path, &loaded, fault) != OK:
        return fault.code
    snprintf(loaded_path, PATH_BYTES, "%s", path)
    return OK


cdef public uint64_t tuner_digest(const char* path, char* problem, size_t room) noexcept nogil:
    cdef Fault fault
    cdef uint64_t digest = 0
    pthread_mutex_lock(&lock)
    if load(path, &fault) == OK:
        digest = loaded.digest
    else:
        snprintf(problem, room, "%s", fault.text)
    pthread_mutex_unlock(&lock)
    return digest


cdef int select_rules(Tuner* tuner, const char* path, size_t nodes, Fault* fault) noexcept nogil:
    cdef const Rule* rule
    cdef int i
    if load(path, fault) != OK:
        return fault.code
    for i in range(loaded.count):
        rule = &loaded.rules[i]
        if range_holds(&rule.ranks, tuner.ranks) and range_holds(&rule.nodes, nodes):
            tuner.rules[tuner.count].rule = rule[0]
            tuner.count += 1
    log_write(
        LOG_INFO, "policy %016llx from %.400s: %d of %d rules are for %zu ranks on %zu nodes",
        <unsigned long long>loaded.digest, path, tuner.count, loaded.count, tuner.ranks, nodes)
    return OK


cdef int configure(Tuner* tuner, size_t nodes, Fault* fault) noexcept nogil:
    cdef Sources sources
    cdef Found found
    cdef int code
    if sources_open(&sources, NULL, fault) != OK:
        return fault.code
    tuner.restricted = (
        sources_variable(&sources, "NCCL_ALGO", &found)
        or sources_variable(&sources, "NCCL_PROTO", &found))
    sources_find(&sources, "TUNER_POLICY", NULL, &found)
    if found.value == NULL:
        code = fault_set(
            fault, E_SETTING, "there is no policy; set UCCL_PY_TUNER_POLICY on every rank, or "
            "unset NCCL_TUNER_PLUGIN")
    else:
        pthread_mutex_lock(&lock)
        code = select_rules(tuner, found.value, nodes, fault)
        pthread_mutex_unlock(&lock)
    sources_close(&sources)
    return code


cdef public ncclResult_t tuner_init(
    size_t nRanks, size_t nNodes, void* logFunction, void** context,
) noexcept nogil:
    cdef Fault fault
    cdef Tuner* tuner = <Tuner*>calloc(1, sizeof(Tuner))
    context[0] = NULL
    atomic_set(&logger_address, <int64_t>logFunction)
    log_set_sink(log_to_nccl)
    if tuner == NULL:
        fault_set(&fault, E_MEMORY, "out of memory")
    else:
        tuner.ranks = nRanks
        if configure(tuner, nNodes, &fault) == OK:
            context[0] = tuner
            log_flush()
            return ncclSuccess
    free(tuner)
    log_write(LOG_WARN, "%s", fault.text)
    log_flush()
    return ncclSystemError if fault.code == E_MEMORY else ncclInvalidUsage


cdef public ncclResult_t tuner_finalize(void* context) noexcept nogil:
    free(context)
    return ncclSuccess


cdef inline bint matches(const Rule* rule, int collective, size_t size) noexcept nogil:
    return rule.collective in (ANY, collective) and range_holds(&rule.bytes, size)


cdef void log_once(TunerRule* entry, bint applies) noexcept nogil:
    # Logs the first time that a rule applies, and the first time that it is skipped.
    cdef const char* form = "line %d applies"
    if not applies:
        form = "line %d is skipped, because NCCL has ruled out its choice or may have"
    if not entry.logged[applies]:
        entry.logged[applies] = True
        log_write(LOG_INFO, form, entry.rule.line)
        log_flush()


cdef float* cheapest(
    float* costs, int numAlgo, int numProto, int algorithm, int protocol,
) noexcept nogil:
    # The lowest cost that NCCL allows for this algorithm and protocol, either of which may be ANY.
    # Returns NULL if NCCL allows none.
    cdef float* best = NULL
    cdef int i
    for i in range(numAlgo * numProto):
        if (algorithm in (ANY, i // numProto) and protocol in (ANY, i % numProto)
                and costs[i] >= 0 and (best == NULL or costs[i] < best[0])):
            best = &costs[i]
    return best


cdef public ncclResult_t tuner_getCollInfo(
    void* context, int collType, size_t nBytes, int numPipeOps, float* collCostTable, int numAlgo,
    int numProto, int regBuff, int* nChannels,
) noexcept nogil:
    # NCCL takes the lowest cost in the table, and a negative one marks what it has ruled out. So a
    # rule applies by setting a cost to 0. `regBuff` differs between ranks, so it must play no part.
    # This never fails, since NCCL would fail the collective.
    cdef Tuner* tuner = <Tuner*>context
    cdef const Rule* rule
    cdef float* cost
    cdef int i
    for i in range(tuner.count if tuner != NULL else 0):
        rule = &tuner.rules[i].rule
        if not matches(rule, collType, nBytes):
            continue
        cost = cheapest(collCostTable, numAlgo, numProto, rule.algorithm, rule.protocol)
        if (cost != NULL and tuner.ranks > <size_t>FP8_RING_RANKS_MAX
                and (cost - collCostTable) // numProto == NCCL_ALGO_RING
                and cost[0] > FP8_RING_COST_RATIO
                * cheapest(collCostTable, numAlgo, numProto, ANY, ANY)[0]):
            cost = NULL
        log_once(&tuner.rules[i], cost != NULL)
        if cost != NULL:
            cost[0] = 0
            if rule.channels != 0:
                nChannels[0] = rule.channels
            break
    return ncclSuccess


cdef public ncclResult_t tuner_getCollInfo_v2(
    void* context, int collType, size_t nBytes, int collNetSupport, int nvlsSupport, int numPipeOps,
    int* algorithm, int* protocol, int* nChannels,
) noexcept nogil:
    # This version shows no costs, and NCCL obeys any choice. So a rule applies only if its choice
    # is one that NCCL always allows.
    cdef Tuner* tuner = <Tuner*>context
    cdef const Rule* rule
    cdef bint allowed
    cdef int i
    for i in range(tuner.count if tuner != NULL else 0):
        rule = &tuner.rules[i].rule
        if not matches(rule, collType, nBytes):
            continue
        allowed = (rule.algorithm == ANY and rule.protocol == ANY) or (
            not tuner.restricted and rule.protocol in (NCCL_PROTO_LL, NCCL_PROTO_SIMPLE) and (
                rule.algorithm == NCCL_ALGO_RING
                or (rule.algorithm == NCCL_ALGO_TREE and collType == ncclFuncAllReduce)))
        log_once(&tuner.rules[i], allowed)
        if allowed:
            if rule.algorithm != ANY:
                algorithm[0] = rule.algorithm
                protocol[0] = rule.protocol
            if rule.channels != 0:
                nChannels[0] = rule.channels
            break
    return ncclSuccess
