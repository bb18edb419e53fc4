#include "backends/xla/compile.h"

#include <stdlib.h>

#include "backends/xla/disk.h"
#include "backends/xla/offline.h"
#include "backends/xla/refusals.h"
#include "base/metrics.h"

// The text holds all that Lazuli's version and settings decide. It is the one with nothing left out, so that
// a process which has met no refusal yet finds what another compiled after one.
static lz_hash128 key_of(const lz_compiler *compiler, const lz_program *program, const char *text) {
  lz_hash128 key = compiler->identity;
  lz_hash128_add_bytes(&key, program->assignment.devices, (size_t)program->assignment.count);
  // Which device a rank gets can change from one job to the next.
  for (int i = 0; program->assignment.spans_processes && i < program->assignment.count; i++)
    lz_hash128_add(&key, (uint64_t)lz_client_member_id(compiler->client, &program->assignment, i));
  if (compiler->lowering.target == LZ_TARGET_CUDA) lz_hash128_add(&key, program->numerics.is_deterministic);
  lz_hash128_add_text(&key, text);
  return key;
}

static bool load(lz_client *client, lz_hash128 key, lz_pjrt_executable **out_executable) {
  if (!lz_disk_is_on()) return false;
  int64_t start = lz_now_ns();
  size_t size = 0;
  void *bytes = lz_disk_read(key, &size);
  lz_status refusal = bytes ? lz_executable_load(client, bytes, size, out_executable) : NULL;
  bool is_loaded = bytes && !refusal;
  if (refusal) lz_counter_add("PersistentCacheDeserializeFailure", 1);
  if (is_loaded) lz_metric_add_time_since("PersistentCacheLoad", start);
  lz_counter_add(is_loaded ? "PersistentCacheHit" : "PersistentCacheMiss", 1);
  lz_status_release(refusal);
  free(bytes);
  return is_loaded;
}

static void save(lz_client *client, lz_hash128 key, lz_pjrt_executable *executable) {
  if (!lz_disk_is_writable()) return;
  lz_serialized serialized = {0};
  lz_status refusal = lz_executable_serialize(client, executable, &serialized);
  if (refusal || !lz_disk_write(key, serialized.bytes, serialized.size))
    lz_counter_add("PersistentCacheSaveFailure", 1);
  lz_status_release(refusal);
  lz_serialized_release(&serialized);
}

typedef struct compilation {
  lz_client *client;
  lz_pjrt_executable **out_executable;
} compilation;

static lz_status compile_text(void *context, const lz_attempt *attempt) {
  const compilation *self = context;
  const lz_program *program = attempt->program;
  bool *is_pinned = lz_alloc((size_t)program->outputs.count * sizeof(bool));
  for (int i = 0; i < program->outputs.count; i++) is_pinned[i] = program->outputs.items[i].is_pinned;
  lz_build_options build = {program->assignment,    is_pinned,
                            program->outputs.count, program->numerics.is_deterministic,
                            attempt->is_cautious,   program->parameters.count};
  lz_pjrt_executable *probe = NULL;
  lz_status status = lz_executable_compile(self->client, attempt->text, &build,
                                           attempt->is_probe ? &probe : self->out_executable);
  lz_executable_release(self->client, probe);
  free(is_pinned);
  return status;
}

static lz_status compile_for_target(const lz_compiler *compiler, const lz_program *program, const char *text,
                                    lz_pjrt_executable **out_executable) {
  static lz_refusals refusals = {PTHREAD_MUTEX_INITIALIZER};  // A process has one GPU client.
  compilation self = {compiler->client, out_executable};
  if (compiler->lowering.target != LZ_TARGET_CUDA) return compile_text(&self, &(lz_attempt){program, text});
  return lz_compile_around_refusals(&refusals, &(lz_gpu_compiler){compiler->lowering, compile_text, &self},
                                    program, text);
}

lz_status lz_compile(const lz_compiler *compiler, const lz_program *program,
                     lz_pjrt_executable **out_executable, bool *out_was_on_disk, uint64_t *out_digest) {
  char *text = NULL;
  lz_status status = lz_offline_write(program);
  if (!status) status = lz_offline_lower(program, compiler->lowering, &text);
  if (!status) status = lz_client_check_cudnn_for(compiler->client, text);
  lz_hash128 key = status ? (lz_hash128){0} : key_of(compiler, program, text);
  if (!status && program->assignment.is_partitioned) {
    lz_hash128 digest = {.low = program->numerics.is_deterministic};
    lz_hash128_add_text(&digest, text);
    *out_digest = digest.high;
  }
  bool may_use_disk = lz_client_can_reload(compiler->client, &program->assignment);
  *out_was_on_disk = !status && may_use_disk && load(compiler->client, key, out_executable);
  if (!*out_was_on_disk) {
    if (!status) status = compile_for_target(compiler, program, text, out_executable);
    // Before its first run, after which the CPU plugin refuses to serialize a program that sorts.
    if (!status && may_use_disk) save(compiler->client, key, *out_executable);
  }
  free(text);
  return status;
}
