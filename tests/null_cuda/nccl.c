// An NCCL whose collectives move nothing. The real one does not start on the stand-in.
#include <nccl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "null.h"

struct ncclComm {
  int count, rank;
};

// For tests, of the latest communicator: its size, this process's rank, and the process that made its id.
int null_communicator[3];

ncclResult_t ncclGetVersion(int *version) {
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}

const char *ncclGetErrorString(ncclResult_t result) {
  return result == ncclSuccess ? "no error" : "an error";
}

const char *ncclGetLastError(ncclComm_t comm) { return ""; }

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
  NULL_ENTER();
  const int maker = getpid();
  memset(id, 0, sizeof(*id));
  memcpy(id, &maker, sizeof(maker));
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int count, ncclUniqueId id, int rank,
                                    ncclConfig_t *config) {
  NULL_ENTER();
  *comm = malloc(sizeof(struct ncclComm));
  **comm = (struct ncclComm){count, rank};
  null_communicator[0] = count;
  null_communicator[1] = rank;
  memcpy(&null_communicator[2], &id, sizeof(int));
  return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *error) {
  *error = ncclSuccess;
  return ncclSuccess;
}

ncclResult_t ncclCommCount(const ncclComm_t comm, int *count) {
  *count = comm->count;
  return ncclSuccess;
}

ncclResult_t ncclCommUserRank(const ncclComm_t comm, int *rank) {
  *rank = comm->rank;
  return ncclSuccess;
}
