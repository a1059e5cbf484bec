/* The tuner tables that NCCL looks up. They must be filled in before any code runs, which Cython
   cannot say. The adapters here only add or drop the arguments in which versions differ. */

#include "tables.h"

#define EXPORT __attribute__((visibility("default")))

static ncclResult_t init_v5(void** ctx, uint64_t commId, size_t nRanks, size_t nNodes,
                            void* logFunction, void* nvlDomainInfo, void* constants) {
    return tuner_init(nRanks, nNodes, logFunction, ctx);
}

static ncclResult_t getCollInfo_v3(void* context, int collType, size_t nBytes, int numPipeOps,
                                   float* costs, int numAlgo, int numProto, int* nChannels) {
    return tuner_getCollInfo(context, collType, nBytes, numPipeOps, costs, numAlgo, numProto, 0,
                             nChannels);
}

typedef struct {
    const char* name;
    void *init, *getCollInfo, *finalize;
    void *getChunkSize; /* since v6, and optional */
} ncclTuner_t;

EXPORT ncclTuner_t ncclTunerPlugin_v2 =
    {"UCCLpy", tuner_init, tuner_getCollInfo_v2, tuner_finalize};
EXPORT ncclTuner_t ncclTunerPlugin_v3 = {"UCCLpy", tuner_init, getCollInfo_v3, tuner_finalize};
EXPORT ncclTuner_t ncclTunerPlugin_v4 = {"UCCLpy", tuner_init, tuner_getCollInfo, tuner_finalize};
EXPORT ncclTuner_t ncclTunerPlugin_v5 = {"UCCLpy", init_v5, tuner_getCollInfo, tuner_finalize};
EXPORT ncclTuner_t ncclTunerPlugin_v6 = {"UCCLpy", init_v5, tuner_getCollInfo, tuner_finalize};

/* Reads a policy for the net plugin or uccl-bench, and returns the digest of the rules that this
   process will apply. If the policy is bad, it returns 0 and writes the reason to `problem`. */
EXPORT uint64_t ucclpyPolicyDigest_v1(const char* path, char* problem, size_t room) {
    return tuner_digest(path, problem, room);
}
