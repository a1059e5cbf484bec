/* The tuner's entry points, each named for its entry in NCCL's ncclTuner_v4_t. Both tables.c and
   tuner.pyx include this, so the compiler holds the two to each other. */

#include <stddef.h>
#include <stdint.h>

typedef int ncclResult_t;

ncclResult_t tuner_init(size_t nRanks, size_t nNodes, void* logFunction, void** context);
ncclResult_t tuner_getCollInfo(void* context, int collType, size_t nBytes, int numPipeOps,
                               float* collCostTable, int numAlgo, int numProto, int regBuff,
                               int* nChannels);
ncclResult_t tuner_getCollInfo_v2(void* context, int collType, size_t nBytes, int collNetSupport,
                                  int nvlsSupport, int numPipeOps, int* algorithm, int* protocol,
                                  int* nChannels);
ncclResult_t tuner_finalize(void* context); /* called destroy before v5 */
uint64_t tuner_digest(const char* path, char* problem, size_t room);
