#include "runtime/lockstep.h"

#include "base/metrics.h"

enum { kProgram, kNumbers, kImbalance, kWordCount };

lz_step_digest lz_step_digest_of(const lz_job *job, int64_t serial) {
  lz_step_digest digest = {lz_hash64_add(job->compiled->prepared.digest, (uint64_t)serial)};
  lz_hash128 numbers = {0};
  for (int i = 0; i < job->run.input_count; i++) {
    const lz_argument *number = &job->run.inputs[i];
    if (job->inputs[i]) {
      digest.imbalance += job->inputs[i]->imbalance * (lz_hash64_add(0, (uint64_t)i) | 1);
    } else {
      lz_hash128_add_bytes(&numbers, &number->bits, (size_t)lz_dtype_bytes(number->dtype));
    }
  }
  digest.numbers = numbers.high;
  return digest;
}

// 0 if none does.
static int first_to_differ(const int64_t *all, int process_count, int word) {
  for (int process = 1; process < process_count; process++) {
    if (all[process * kWordCount + word] != all[word]) return process;
  }
  return 0;
}

static lz_status find_difference(const int64_t *all, int process_count) {
  int other = first_to_differ(all, process_count, kProgram);
  if (other) {
    return lz_status_create(
        LZ_BROKEN,
        "processes 0 and %d recorded different steps. Under SPMD all must run the same operators on the same "
        "shapes, keep the same tensors alive, and read the same pending or split tensors, also to log them",
        other);
  }
  other = first_to_differ(all, process_count, kNumbers);
  if (other) {
    return lz_status_create(
        LZ_BROKEN,
        "processes 0 and %d gave the step different numbers, such as a seed or a learning "
        "rate. Under SPMD all must give the same",
        other);
  }
  uint64_t imbalance = 0;
  for (int process = 0; process < process_count; process++)
    imbalance += (uint64_t)all[process * kWordCount + kImbalance];
  if (imbalance == 0) return NULL;
  return lz_status_create(
      LZ_BROKEN,
      "the processes uploaded different values for a tensor, or a part of one, that they "
      "all hold. Under SPMD, build the model from one seed, and shard a batch that differs "
      "among them");
}

lz_status lz_step_digest_compare(const lz_cluster *cluster, lz_step_digest own) {
  const int64_t start_ns = lz_now_ns();
  const int64_t words[kWordCount] = {[kProgram] = (int64_t)own.program,
                                     [kNumbers] = (int64_t)own.numbers,
                                     [kImbalance] = (int64_t)own.imbalance};
  int64_t all[LZ_MAX_DEVICES * kWordCount];
  if (!lz_host_all_gather(words, kWordCount, all, cluster->process_count * kWordCount))
    return lz_status_create(LZ_BROKEN, "the other processes did not join it");
  lz_metric_add_time_since("CompareStepTime", start_ns);
  return find_difference(all, cluster->process_count);
}
