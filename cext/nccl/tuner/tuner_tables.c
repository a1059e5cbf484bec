/* NCCL's tuner tables. They must be filled in before any code runs, which Cython cannot say.
   Each adapter only drops or reorders arguments; the tuner_ functions are in tuner.pyx. */

#include <stddef.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))

typedef void (*Function)(void);

int tuner_init(size_t ranks, size_t nodes, void* logger, void** context);
int tuner_finalize(void* context);
int tuner_choose(void* context, int collective, size_t size, float* costs, int algorithms,
                 int protocols, int* channels);
int tuner_choose_v2(void* context, int collective, size_t size, int* algorithm, int* protocol,
                    int* channels);
uint64_t tuner_digest(const char* path, char* problem, size_t room);

static int init_v5(void** context, uint64_t id, size_t ranks, size_t nodes, void* logger,
                   void* domains, void* constants) {
    return tuner_init(ranks, nodes, logger, context);
}

static int choose_v2(void* context, int collective, size_t size, int collnet, int nvls,
                     int pipelined, int* algorithm, int* protocol, int* channels) {
    return tuner_choose_v2(context, collective, size, algorithm, protocol, channels);
}

static int choose_v3(void* context, int collective, size_t size, int pipelined, float* costs,
                     int algorithms, int protocols, int* channels) {
    return tuner_choose(context, collective, size, costs, algorithms, protocols, channels);
}

/* Whether buffers are registered differs between ranks, so it must play no part. */
static int choose_v4(void* context, int collective, size_t size, int pipelined, float* costs,
                     int algorithms, int protocols, int registered, int* channels) {
    return tuner_choose(context, collective, size, costs, algorithms, protocols, channels);
}

typedef struct {
    const char* name;
    Function init, choose, finalize;
    Function chunk_size; /* since v6, and optional */
} Table;

#define TABLE(init, choose) {"UCCLpy", (Function)init, (Function)choose, (Function)tuner_finalize}

EXPORT Table ncclTunerPlugin_v2 = TABLE(tuner_init, choose_v2);
EXPORT Table ncclTunerPlugin_v3 = TABLE(tuner_init, choose_v3);
EXPORT Table ncclTunerPlugin_v4 = TABLE(tuner_init, choose_v4);
EXPORT Table ncclTunerPlugin_v5 = TABLE(init_v5, choose_v4);
EXPORT Table ncclTunerPlugin_v6 = TABLE(init_v5, choose_v4);

/* For the net plugin and uccl-bench: the digest of the policy that this process will apply, or 0
   and the reason. */
EXPORT uint64_t ucclpyPolicyDigest_v1(const char* path, char* problem, size_t room) {
    return tuner_digest(path, problem, room);
}
