// Processes that share partitioned steps must launch the same ones. XLA does not check that, and would hang
// or compute nonsense, so they compare a digest of each step first.
#ifndef LZ_RUNTIME_LOCKSTEP_H_
#define LZ_RUNTIME_LOCKSTEP_H_

#include "runtime/job.h"

typedef struct lz_step_digest {
  uint64_t program, numbers;  // The same in every process.
  uint64_t imbalance;         // Sums to zero over them (tensor/cluster.h).
} lz_step_digest;

// For a job that has yet to launch, and is the device's `serial`th step with other processes.
lz_step_digest lz_step_digest_of(const lz_job *job, int64_t serial);
// Waits for the other processes, which all get the same answer. Hold no lock.
LZ_MUST_USE lz_status lz_step_digest_compare(const lz_cluster *cluster, lz_step_digest own);

#endif  // LZ_RUNTIME_LOCKSTEP_H_
