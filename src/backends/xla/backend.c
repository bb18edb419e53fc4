#include "backends/xla/backend.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "backends/xla/compile.h"
#include "backends/xla/offline.h"
#include "backends/xla/passes/tpu.h"
#include "backends/xla/pjrt/identity.h"
#include "base/limits.h"

// The buffers of one device's recent host numbers. An upload costs as much as recording dozens of operators,
// and most numbers recur, within a step or from one to the next.
typedef struct scalar_buffers {
  struct scalar_buffer {
    lz_dtype dtype;
    lz_bits bits;
    lz_pjrt_buffer *buffer;
  } slots[1024];
} scalar_buffers;

typedef struct xla_backend {
  lz_backend base;
  lz_compiler compiler;
  struct {
    pthread_mutex_t mutex;  // Held while a launch uses them.
    scalar_buffers *scalars;
  } devices[LZ_MAX_DEVICES];
} xla_backend;

typedef struct xla_executable {
  lz_pjrt_executable *loaded;
  int64_t host_bytes;          // What a run allocates on each device of the CPU, if that is known.
  LZ_LIST(int64_t) gpu_sizes;  // The same for a GPU, by buffer and the largest first, if the run has donors.
  bool has_assignment;
  bool is_donated[];  // By parameter.
} xla_executable;

lz_client *lz_xla_client(const lz_backend *backend) {
  return ((const xla_backend *)backend)->compiler.client;
}

// ---- Buffers ----

static lz_status upload(lz_backend *self, int device, const lz_type *type, const void *data,
                        lz_buffer **out_buffer) {
  return lz_buffer_upload(lz_xla_client(self), device, type, data, (lz_pjrt_buffer **)out_buffer);
}

static lz_status view(lz_backend *self, int device, const lz_type *type, const void *address,
                      lz_buffer **out_buffer) {
  return lz_buffer_view(lz_xla_client(self), device, type, address, (lz_pjrt_buffer **)out_buffer);
}

static lz_status address(lz_backend *self, lz_buffer *buffer, const void **out_address) {
  return lz_buffer_address(lz_xla_client(self), (lz_pjrt_buffer *)buffer, out_address);
}

static const void *host_data(lz_backend *self, lz_buffer *buffer) {
  return lz_buffer_host_data(lz_xla_client(self), (lz_pjrt_buffer *)buffer);
}

static lz_status download(lz_backend *self, lz_buffer *buffer, const lz_type *type, void *out_data) {
  return lz_buffer_download(lz_xla_client(self), (lz_pjrt_buffer *)buffer, type, out_data);
}

static lz_status copy_to(lz_backend *self, lz_buffer *buffer, int device, lz_buffer **out_copy) {
  return lz_buffer_copy_to(lz_xla_client(self), (lz_pjrt_buffer *)buffer, device,
                           (lz_pjrt_buffer **)out_copy);
}

static void release(lz_backend *self, lz_buffer *buffer) {
  lz_buffer_release(lz_xla_client(self), (lz_pjrt_buffer *)buffer);
}

static const lz_buffer_functions kBuffers = {.upload = upload,
                                             .view = view,
                                             .address = address,
                                             .host_data = host_data,
                                             .download = download,
                                             .copy_to = copy_to,
                                             .release = release};

// ---- Programs ----

static bool supports(const lz_backend *self, lz_prim prim, lz_dtype dtype) {
  return lz_client_is_tpu(lz_xla_client(self)) ? lz_tpu_supports(prim, dtype)
                                               : lz_offline_supports(prim, dtype);
}

static xla_executable *new_executable(int parameter_count, lz_prepared *out_prepared) {
  xla_executable *executable = lz_alloc(sizeof(xla_executable) + (size_t)parameter_count);
  *out_prepared = (lz_prepared){(lz_executable *)executable};
  return executable;
}

static int by_size_descending(const void *a, const void *b) {
  return (*(const int64_t *)a < *(const int64_t *)b) - (*(const int64_t *)a > *(const int64_t *)b);
}

// It leaves out a partitioned program's outputs, which XLA divides as it likes.
static void list_gpu_sizes(xla_executable *executable, const lz_program *program, int64_t scratch) {
  LZ_PUSH(executable->gpu_sizes, scratch);
  for (int i = 0; !program->assignment.is_partitioned && i < program->outputs.count; i++) {
    const lz_program_output *output = &program->outputs.items[i];
    if (output->donor < 0) LZ_PUSH(executable->gpu_sizes, lz_type_bytes(output->value->type));
  }
  qsort(executable->gpu_sizes.items, (size_t)executable->gpu_sizes.count, sizeof(int64_t),
        by_size_descending);
}

static lz_status prepare(lz_backend *self, const lz_program *program, lz_prepared *out_prepared) {
  xla_executable *executable = new_executable(program->parameters.count, out_prepared);
  executable->has_assignment = program->assignment.count > 0;
  int count = program->outputs.count;
  bool donates = false;
  for (int i = 0; i < count; i++) {
    if (program->outputs.items[i].donor >= 0) executable->is_donated[program->outputs.items[i].donor] = true;
    donates |= program->outputs.items[i].donor >= 0;
  }
  LZ_TRY(lz_compile(&((xla_backend *)self)->compiler, program, &executable->loaded,
                    &out_prepared->was_on_disk, &out_prepared->digest));
  lz_program_memory memory = {0};
  bool risks_inputs = donates && lz_client_is_cuda(lz_xla_client(self));
  lz_status_release(lz_executable_memory(lz_xla_client(self), executable->loaded, &memory));
  out_prepared->scratch_bytes = memory.scratch;
  if (!self->is_accelerator) executable->host_bytes = memory.scratch + memory.outputs - memory.shared;
  if (risks_inputs) list_gpu_sizes(executable, program, memory.scratch);
  if (!program->assignment.is_partitioned) return NULL;
  out_prepared->shardings = lz_alloc((size_t)count * sizeof(lz_sharding *));
  return lz_executable_shardings(lz_xla_client(self), executable->loaded, program->assignment.count, count,
                                 out_prepared->shardings);
}

lz_status lz_xla_prepare_text(lz_backend *backend, const char *text, int parameter_count,
                              lz_prepared *out_prepared) {
  lz_build_options build = {.is_cautious = true, .parameter_count = parameter_count};
  xla_executable *executable = new_executable(parameter_count, out_prepared);
  LZ_TRY(lz_client_check_cudnn_for(lz_xla_client(backend), text));
  return lz_executable_compile(lz_xla_client(backend), text, &build, &executable->loaded);
}

static void release_executable(lz_backend *self, lz_executable *executable) {
  if (!executable) return;
  lz_executable_release(lz_xla_client(self), ((xla_executable *)executable)->loaded);
  free(((xla_executable *)executable)->gpu_sizes.items);
  free(executable);
}

// ---- Runs ----

// A buffer that loses its slot may be an earlier input of the same launch, so the caller releases it later.
static lz_status find_scalar(xla_backend *self, int device, const lz_argument *input,
                             lz_pjrt_buffer **out_buffer, lz_pjrt_buffer **out_evicted) {
  if (!self->devices[device].scalars) self->devices[device].scalars = lz_alloc(sizeof(scalar_buffers));
  scalar_buffers *scalars = self->devices[device].scalars;
  uint64_t hash = lz_hash64_add(lz_hash64_add(input->dtype, input->bits.words[0]), input->bits.words[1]);
  struct scalar_buffer *slot = &scalars->slots[hash % LZ_COUNT_OF(scalars->slots)];
  if (!slot->buffer || slot->dtype != input->dtype ||
      memcmp(&slot->bits, &input->bits, sizeof(lz_bits)) != 0) {
    lz_pjrt_buffer *buffer = NULL;
    LZ_TRY(
        lz_buffer_upload(self->compiler.client, device, &(lz_type){input->dtype, 1}, &input->bits, &buffer));
    *out_evicted = slot->buffer;
    *slot = (struct scalar_buffer){input->dtype, input->bits, buffer};
  }
  *out_buffer = slot->buffer;
  return NULL;
}

static lz_status check_host_memory(int64_t bytes) {
  enum { kUncheckedBytes = 32 << 20 };
  if (bytes < kUncheckedBytes) return NULL;
  void *volatile trial = bytes <= lz_memory_headroom() ? malloc((size_t)bytes) : NULL;
  bool fits = trial != NULL;
  free(trial);
  return fits ? NULL : lz_out_of_memory(bytes);
}

// The plugins take the donated inputs first and allocate later, so those would be lost with the run.
static lz_status check_memory(xla_backend *self, const lz_run *run) {
  const xla_executable *executable = (const xla_executable *)run->executable;
  for (int i = 0; i < run->width; i++) {
    LZ_TRY(lz_client_make_room(self->compiler.client, run->device + i, executable->gpu_sizes.items,
                               executable->gpu_sizes.count));
  }
  return check_host_memory(run->width * executable->host_bytes);
}

static lz_status start(xla_backend *self, const lz_run *run, lz_pjrt_buffer **inputs,
                       lz_pjrt_buffer **evicted, lz_pjrt_buffer **outputs) {
  for (int i = 0; i < run->width * run->input_count; i++) {
    const lz_argument *input = &run->inputs[i];
    if (input->is_missing) return lz_status_create(LZ_INTERNAL, "an input is missing");
    inputs[i] = (lz_pjrt_buffer *)input->buffer;
    if (!inputs[i])
      LZ_TRY(find_scalar(self, run->device + i / run->input_count, input, &inputs[i], &evicted[i]));
  }
  lz_client *client = self->compiler.client;
  const xla_executable *executable = (const xla_executable *)run->executable;
  LZ_TRY(check_memory(self, run));
  return executable->has_assignment
             ? lz_executable_launch_all(client, executable->loaded, run->width, inputs, run->input_count,
                                        outputs, run->output_count, run->pending)
             : lz_executable_launch(client, executable->loaded, run->device, inputs, run->input_count,
                                    outputs, run->pending);
}

static lz_status launch(lz_backend *backend, lz_run *run) {
  xla_backend *self = (xla_backend *)backend;
  lz_client *client = self->compiler.client;
  int input_total = run->width * run->input_count, output_total = run->width * run->output_count;
  lz_pjrt_buffer **inputs =
      lz_alloc((2 * (size_t)input_total + (size_t)output_total) * sizeof(lz_pjrt_buffer *));
  lz_pjrt_buffer **evicted = inputs + input_total, **outputs = evicted + input_total;
  run->pending = lz_alloc((size_t)run->width * sizeof(lz_event *));
  for (int i = 0; i < run->width; i++) pthread_mutex_lock(&self->devices[run->device + i].mutex);
  lz_status status = start(self, run, inputs, evicted, outputs);
  for (int i = 0; i < run->width; i++) pthread_mutex_unlock(&self->devices[run->device + i].mutex);

  // XLA holds what it still needs.
  for (int i = 0; i < input_total; i++) {
    lz_buffer_release(client, evicted[i]);
    run->inputs[i].is_consumed = ((xla_executable *)run->executable)->is_donated[i % run->input_count] &&
                                 inputs[i] && (!status || lz_buffer_is_emptied(client, inputs[i]));
    if (run->inputs[i].is_consumed) lz_buffer_release(client, inputs[i]);
  }
  for (int i = 0; !status && i < output_total; i++) run->outputs[i].buffer = (lz_buffer *)outputs[i];
  if (status) free(run->pending);
  free((void *)inputs);
  return status;
}

static lz_status finish(lz_backend *self, lz_run *run) {
  lz_status status = lz_events_consume(lz_xla_client(self), run->pending, run->width);
  free(run->pending);
  return status;
}

static lz_target target_of(const lz_client *client) {
  if (lz_client_is_cuda(client)) return LZ_TARGET_CUDA;
  if (lz_client_is_tpu(client)) return LZ_TARGET_TPU;
  return lz_client_is_cpu(client) ? LZ_TARGET_XLA_CPU : LZ_TARGET_PORTABLE;
}

lz_backend *lz_xla_backend_create(lz_client *client) {
  xla_backend *self = lz_alloc(sizeof(xla_backend));
  self->base = (lz_backend){.name = "xla",
                            .device_count = lz_client_device_count(client),
                            .compile_is_slow = true,
                            .is_accelerator = !lz_client_is_cpu(client),
                            .buffers = &kBuffers,
                            .supports = supports,
                            .prepare = prepare,
                            .release_executable = release_executable,
                            .launch = launch,
                            .finish = finish};
  lz_lowering lowering = {target_of(client), lz_client_compute_capability(client)};
  self->compiler = (lz_compiler){client, lowering, lz_client_identity(client)};
  for (int i = 0; i < self->base.device_count; i++) pthread_mutex_init(&self->devices[i].mutex, NULL);
  return &self->base;
}
