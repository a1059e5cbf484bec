# NCCL's tuner: applies a policy. tuner_tables.c holds the tables.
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
    NCCL_ALL_REDUCE, NCCL_INVALID_USAGE, NCCL_LL, NCCL_RING, NCCL_SIMPLE, NCCL_SUBSYSTEM_TUNING,
    NCCL_SUCCESS, NCCL_SYSTEM_ERROR, NCCL_TREE, Logger, call_logger)
from cext.nccl.tuner.policy cimport ANY, Policy, Rule, policy_read, span_holds
from cext.settings.sources cimport (
    Found, Sources, sources_close, sources_find, sources_open, sources_variable)

cdef enum:
    PATH_BYTES = 4096
    # Above 8 ranks NCCL multiplies the cost of a ring of 8-bit floats by 1024, as it would lose
    # precision. A tuner is not told the type, but no ring worth choosing looks this much worse.
    RING_PENALTY = 128

cdef enum:
    SAID_APPLIES = 1
    SAID_RULED_OUT = 2

cdef struct Choice:
    Rule rule
    int said

cdef struct Tuner:
    # One communicator's. NCCL calls it from one thread at a time.
    size_t ranks
    bint filtered           # NCCL_ALGO or NCCL_PROTO is set
    int count
    Choice* choices         # the rules for its ranks and nodes

cdef int64_t logger_address
cdef pthread_mutex_t lock   # guards the next two
cdef char loaded_path[PATH_BYTES]
cdef Policy loaded


cdef void forward(int level, const char* text) noexcept nogil:
    call_logger(
        <Logger><void*>atomic_get(&logger_address), level == LOG_WARN, NCCL_SUBSYSTEM_TUNING,
        "TUNER/UCCLpy: %s", text)


cdef int load(const char* path, Fault* fault) noexcept nogil:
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


cdef int adopt(Tuner* tuner, const char* path, size_t nodes, Fault* fault) noexcept nogil:
    cdef const Rule* rule
    cdef int i
    if load(path, fault) != OK:
        return fault.code
    tuner.choices = <Choice*>calloc(loaded.count + 1, sizeof(Choice))
    if tuner.choices == NULL:
        return fault_set(fault, E_MEMORY, "out of memory")
    for i in range(loaded.count):
        rule = &loaded.rules[i]
        if span_holds(&rule.ranks, tuner.ranks) and span_holds(&rule.nodes, nodes):
            tuner.choices[tuner.count].rule = rule[0]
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
    tuner.filtered = (
        sources_variable(&sources, "NCCL_ALGO", &found)
        or sources_variable(&sources, "NCCL_PROTO", &found))
    sources_find(&sources, "TUNER_POLICY", NULL, &found)
    if found.value == NULL:
        code = fault_set(
            fault, E_SETTING, "there is no policy; set UCCL_PY_TUNER_POLICY on every rank, or "
            "unset NCCL_TUNER_PLUGIN")
    else:
        pthread_mutex_lock(&lock)
        code = adopt(tuner, found.value, nodes, fault)
        pthread_mutex_unlock(&lock)
    sources_close(&sources)
    return code


cdef public int tuner_init(size_t ranks, size_t nodes, void* logger, void** out) noexcept nogil:
    cdef Fault fault
    cdef Tuner* tuner = <Tuner*>calloc(1, sizeof(Tuner))
    out[0] = NULL
    atomic_set(&logger_address, <int64_t>logger)
    log_set_sink(forward)
    if tuner == NULL:
        fault_set(&fault, E_MEMORY, "out of memory")
    else:
        tuner.ranks = ranks
        if configure(tuner, nodes, &fault) == OK:
            out[0] = tuner
            log_flush()
            return NCCL_SUCCESS
    tuner_finalize(tuner)
    log_write(LOG_WARN, "%s", fault.text)
    log_flush()
    return NCCL_SYSTEM_ERROR if fault.code == E_MEMORY else NCCL_INVALID_USAGE


cdef public int tuner_finalize(void* context) noexcept nogil:
    if context != NULL:
        free((<Tuner*>context).choices)
    free(context)
    return NCCL_SUCCESS


cdef inline bint covers(const Rule* rule, int collective, size_t size) noexcept nogil:
    return rule.collective in (ANY, collective) and span_holds(&rule.bytes, size)


cdef bint settle(Choice* choice, bint possible, int* channels) noexcept nogil:
    cdef int news = SAID_APPLIES if possible else SAID_RULED_OUT
    cdef const char* form = "line %d applies"
    if not possible:
        form = "line %d is skipped, because NCCL has ruled out its choice or may have"
    if not choice.said & news:
        choice.said |= news
        log_write(LOG_INFO, form, choice.rule.line)
        log_flush()
    if possible and choice.rule.channels != 0:
        channels[0] = choice.rule.channels
    return possible


cdef float* cheapest(
    float* costs, int algorithms, int protocols, int algorithm, int protocol,
) noexcept nogil:
    # Of the cells that NCCL allows, in this algorithm and protocol; NULL if there is none.
    cdef float* best = NULL
    cdef int i
    for i in range(algorithms * protocols):
        if (algorithm in (ANY, i // protocols) and protocol in (ANY, i % protocols)
                and costs[i] >= 0 and (best == NULL or costs[i] < best[0])):
            best = &costs[i]
    return best


cdef public int tuner_choose(
    void* context, int collective, size_t size, float* costs, int algorithms, int protocols,
    int* channels,
) noexcept nogil:
    # NCCL takes the cheapest cell that is not negative. An error here would fail the collective.
    cdef Tuner* tuner = <Tuner*>context
    cdef Choice* choice
    cdef float* cell
    cdef int i
    for i in range(tuner.count if tuner != NULL else 0):
        choice = &tuner.choices[i]
        if not covers(&choice.rule, collective, size):
            continue
        cell = cheapest(costs, algorithms, protocols, choice.rule.algorithm, choice.rule.protocol)
        if (cell != NULL and tuner.ranks > 8 and (cell - costs) // protocols == NCCL_RING
                and cell[0] > RING_PENALTY * cheapest(costs, algorithms, protocols, ANY, ANY)[0]):
            cell = NULL
        if settle(choice, cell != NULL, channels):
            cell[0] = 0
            break
    return NCCL_SUCCESS


cdef public int tuner_choose_v2(
    void* context, int collective, size_t size, int* algorithm, int* protocol, int* channels,
) noexcept nogil:
    # This interface shows no costs and obeys any answer, so it gets only what NCCL always allows.
    cdef Tuner* tuner = <Tuner*>context
    cdef const Rule* rule
    cdef bint allowed
    cdef int i
    for i in range(tuner.count if tuner != NULL else 0):
        rule = &tuner.choices[i].rule
        if not covers(rule, collective, size):
            continue
        allowed = (rule.algorithm == ANY and rule.protocol == ANY) or (
            not tuner.filtered and rule.protocol in (NCCL_LL, NCCL_SIMPLE) and (
                rule.algorithm == NCCL_RING
                or (rule.algorithm == NCCL_TREE and collective == NCCL_ALL_REDUCE)))
        if settle(&tuner.choices[i], allowed, channels):
            if rule.algorithm != ANY:
                algorithm[0] = rule.algorithm
                protocol[0] = rule.protocol
            break
    return NCCL_SUCCESS
