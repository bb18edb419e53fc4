#include "api/runtime.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "api/dumps.h"
#include "backends/cpu/backend.h"
#include "backends/xla/backend.h"
#include "backends/xla/disk.h"
#include "backends/xla/offline.h"
#include "backends/xla/rehearsal.h"

#include "base/metrics.h"
#include "base/precision.h"
#include "base/settings.h"

enum { kExitGraceNs = 1000000000, kExitPollUs = 1000 };

typedef enum runtime_state { kNotStarted, kStarting, kStarted, kForked } runtime_state;

static struct {
  pthread_mutex_t mutex;      // For configuring and starting.
  pthread_mutex_t xla_mutex;  // For starting XLA, which a run may do under a device's lock.
  _Atomic runtime_state state;
  lz_runtime_options options;  // Owns its texts.
  lz_expectation expected;
  atomic_bool is_spmd, fails_at_exit;
  _Atomic lz_cpu_backend cpu_backend;
  _Atomic lz_offline_run offline_run;
  lz_backend *_Atomic xla;                       // Started when it is first needed.
  lz_backend *executor, *reference, *rehearsal;  // NULL unless the platform is the CPU.
  lz_cache *cache;
  lz_device *devices;
  int device_count;
} runtime = {.mutex = PTHREAD_MUTEX_INITIALIZER, .xla_mutex = PTHREAD_MUTEX_INITIALIZER};

static void after_fork_in_child(void) {
  if (runtime.state != kNotStarted) runtime.state = kForked;
  pthread_mutex_init(&runtime.mutex, NULL);
}

__attribute__((constructor)) static void watch_forks(void) {
  pthread_atfork(NULL, NULL, after_fork_in_child);
}

bool lz_runtime_is_forked(void) { return runtime.state == kForked; }

bool lz_runtime_is_started(void) { return runtime.state == kStarted; }

static const char *replace_text(const char *old, const char *text) {
  free((void *)old);
  return text ? strdup(text) : NULL;
}

lz_status lz_runtime_configure(const lz_runtime_options *options) {
  pthread_mutex_lock(&runtime.mutex);
  bool is_too_late = runtime.state != kNotStarted;
  if (!is_too_late) {
    lz_runtime_options old = runtime.options, *kept = &runtime.options;
    *kept = *options;
    kept->plugin_path = replace_text(old.plugin_path, options->plugin_path);
    kept->missing_plugin_advice = replace_text(old.missing_plugin_advice, options->missing_plugin_advice);
    kept->cuda_folder = replace_text(old.cuda_folder, options->cuda_folder);
  }
  pthread_mutex_unlock(&runtime.mutex);
  return is_too_late ? lz_status_create(LZ_INVALID_ARGUMENT, "the xla runtime has already started") : NULL;
}

void lz_runtime_expect(const char *platform, const char *version) {
  pthread_mutex_lock(&runtime.mutex);
  snprintf(runtime.expected.platform, sizeof(runtime.expected.platform), "%s", platform ? platform : "");
  snprintf(runtime.expected.version, sizeof(runtime.expected.version), "%s", version ? version : "");
  pthread_mutex_unlock(&runtime.mutex);
}

bool lz_runtime_is_spmd(void) {
  return runtime.is_spmd || (runtime.state < kStarted && lz_setting_is_on("XLA_USE_SPMD"));
}

static lz_status start_xla(void) {
  const char *advice = runtime.options.missing_plugin_advice;
  if (!runtime.options.plugin_path)
    return lz_status_create(LZ_UNAVAILABLE, "%s", advice ? advice : "no PJRT plugin is configured");
  pthread_mutex_lock(&runtime.xla_mutex);
  lz_client *client = NULL;
  lz_status status = runtime.xla ? NULL : lz_client_create(&runtime.options, &runtime.expected, &client);
  if (client) runtime.xla = lz_xla_backend_create(client);
  pthread_mutex_unlock(&runtime.xla_mutex);
  return status;
}

// Under the mutex, as are the next two.
static lz_status choose_backend(lz_backend **out_backend) {
  bool is_divided = runtime.is_spmd && runtime.device_count > 1;
  if (runtime.executor && runtime.cpu_backend != LZ_CPU_XLA && !is_divided &&
      runtime.offline_run == LZ_RUN_OWN_FORM) {
    *out_backend = runtime.cpu_backend == LZ_CPU_REFERENCE ? runtime.reference : runtime.executor;
    if (lz_offline_is_on()) *out_backend = runtime.rehearsal;
    return NULL;
  }
  LZ_TRY(start_xla());
  *out_backend = runtime.xla;
  return NULL;
}

static lz_status apply_backend(void) {
  lz_backend *backend = NULL;
  LZ_TRY(choose_backend(&backend));
  for (int i = 0; i < runtime.device_count; i++) lz_device_set_backend(&runtime.devices[i], backend);
  if (runtime.is_spmd) lz_device_partition(runtime.devices);
  return NULL;
}

static lz_status start(void) {
  bool has_executor = true, pads = true, is_spmd = false;
  const lz_observer *observer = NULL;
  const char *xla_flags = lz_setting_text("XLA_FLAGS");
  const bool wants_xla_dumps = xla_flags && strstr(xla_flags, "--xla_dump_to");
  LZ_TRY(lz_precision_read_environment());
  LZ_TRY(lz_setting_flag("LAZULI_CPU_KERNELS", !wants_xla_dumps, &has_executor));
  LZ_TRY(lz_setting_flag("LAZULI_PADDING", true, &pads));
  LZ_TRY(lz_setting_flag("XLA_USE_SPMD", false, &is_spmd));
  LZ_TRY(lz_dumps_start(&observer));
  LZ_TRY(lz_eager_read_environment());
  if (!has_executor) runtime.cpu_backend = LZ_CPU_XLA;
  if (is_spmd) runtime.is_spmd = true;
  // Only a plugin can say what it is for, so one that the user has named is loaded at once.
  if (strcmp(runtime.expected.platform, "cpu") != 0 || lz_setting_text("PJRT_LIBRARY_PATH"))
    LZ_TRY(start_xla());
  runtime.device_count = runtime.xla
                             ? runtime.xla->device_count
                             : (int)lz_min64(lz_max64(runtime.options.cpu_device_count, 1), LZ_MAX_DEVICES);
  if (!runtime.executor && (!runtime.xla || !runtime.xla->is_accelerator)) {
    runtime.executor = lz_cpu_backend_create(runtime.device_count, /*is_tuned=*/true, lz_runtime_xla);
    runtime.reference = lz_cpu_backend_create(runtime.device_count, /*is_tuned=*/false, lz_runtime_xla);
    runtime.rehearsal = lz_rehearsal_create(runtime.executor);
  }
  lz_backend *backend = NULL;
  LZ_TRY(choose_backend(&backend));
  runtime.cache = lz_cache_create(observer);
  runtime.devices = lz_alloc((size_t)runtime.device_count * sizeof(lz_device));
  for (int i = 0; i < runtime.device_count; i++) {
    LZ_TRY(lz_device_init(&runtime.devices[i], i, backend, runtime.cache));
    runtime.devices[i].padder.policy = pads ? LZ_PADDING_CHANGING : LZ_PADDING_NEVER;
  }
  return apply_backend();
}

static lz_status ensure_started(void) {
  if (runtime.state == kStarted) return NULL;
  if (runtime.state == kForked) {
    return lz_status_create(
        LZ_UNAVAILABLE,
        "the xla device cannot be used in a process forked after it started; keep DataLoader workers "
        "on the CPU, or use the 'spawn' start method");
  }
  pthread_mutex_lock(&runtime.mutex);
  lz_status status = NULL;
  if (runtime.state != kStarted) {
    runtime.state = kStarting;
    status = start();
    runtime.state = status ? kNotStarted : kStarted;
  }
  pthread_mutex_unlock(&runtime.mutex);
  return status;
}

lz_status lz_runtime_xla(lz_backend **out_backend) {
  LZ_TRY(ensure_started());
  if (!runtime.xla) LZ_TRY(start_xla());
  *out_backend = runtime.xla;
  return NULL;
}

static lz_status change_backend(void) {
  pthread_mutex_lock(&runtime.mutex);
  lz_status status = runtime.state == kStarted ? apply_backend() : NULL;
  pthread_mutex_unlock(&runtime.mutex);
  return status;
}

lz_status lz_runtime_use_spmd(void) {
  bool was_spmd = atomic_exchange(&runtime.is_spmd, true);
  lz_status status = change_backend();
  if (status) runtime.is_spmd = was_spmd;
  return status;
}

lz_status lz_runtime_set_cpu_backend(lz_cpu_backend backend) {
  if ((unsigned)backend > LZ_CPU_XLA)
    return lz_status_create(LZ_INVALID_ARGUMENT, "there is no CPU backend %d", backend);
  LZ_TRY(ensure_started());
  for (int i = 0; i < runtime.device_count; i++) LZ_TRY(lz_device_cut(&runtime.devices[i]));
  runtime.cpu_backend = backend;
  return change_backend();
}

lz_status lz_runtime_set_padding(lz_padding_policy policy) {
  if ((unsigned)policy > LZ_PADDING_ALWAYS)
    return lz_status_create(LZ_INVALID_ARGUMENT, "there is no padding policy %d", policy);
  LZ_TRY(ensure_started());
  for (lz_device *device = runtime.devices; device < runtime.devices + runtime.device_count; device++) {
    lz_device_lock(device);
    device->padder.policy = policy;
    lz_device_unlock(device);
  }
  return NULL;
}

lz_status lz_runtime_backend(const char **out_name) {
  LZ_TRY(ensure_started());
  *out_name = runtime.devices->recording.backend->name;
  return NULL;
}

void lz_runtime_set_disk_cache(const char *path, int64_t most_bytes, bool is_read_only) {
  lz_disk_choose(path, most_bytes, is_read_only);
}

lz_status lz_offline_write_programs(const char *folder) {
  lz_offline_choose(folder, (lz_lowering){LZ_TARGET_TPU}, lz_runtime_step_count);
  return change_backend();
}

lz_status lz_offline_write_gpu_programs(const char *folder, int compute_capability) {
  lz_offline_choose(folder, (lz_lowering){LZ_TARGET_CUDA, compute_capability}, lz_runtime_step_count);
  return change_backend();
}

lz_status lz_offline_set_run(lz_offline_run run) {
  if ((unsigned)run > LZ_RUN_NOTHING)
    return lz_status_create(LZ_INVALID_ARGUMENT, "there is no way %d to run a program", run);
  runtime.offline_run = run;
  lz_offline_choose_run(run);
  lz_runtime_forget_programs();
  return change_backend();
}

int lz_runtime_compute_capability(void) {
  enum { kH100 = 90 };
  pthread_mutex_lock(&runtime.xla_mutex);
  int found = runtime.xla ? lz_client_compute_capability(lz_xla_client(runtime.xla)) : 0;
  pthread_mutex_unlock(&runtime.xla_mutex);
  if (!found) found = lz_offline_lowering().compute_capability;
  return found ? found : kH100;
}

lz_status lz_offline_compiler_create(const char *plugin_path, const char *topology, lz_topology *out_topology,
                                     lz_offline_compiler **out_compiler) {
  return lz_offline_open(plugin_path, topology, out_topology, out_compiler);
}

lz_status lz_offline_gpu_compiler_create(const char *plugin_path, const lz_described_gpus *gpus,
                                         lz_offline_compiler **out_compiler) {
  return lz_offline_open_gpus(plugin_path, gpus, out_compiler);
}

lz_status lz_offline_compile(lz_offline_compiler *compiler, const char *text, lz_program_memory *out_memory) {
  return lz_offline_compile_file(compiler, text, out_memory);
}

static const char *platform(void) {
  return runtime.executor ? "cpu" : lz_client_platform(lz_xla_client(runtime.xla));
}

bool lz_runtime_targets_gpu(void) {
  return lz_offline_lowering().target == LZ_TARGET_CUDA ||
         (lz_runtime_is_started() && strcmp(platform(), "cuda") == 0);
}

lz_status lz_runtime_device(int index, lz_device **out_device) {
  LZ_TRY(ensure_started());
  if (index < 0 || index >= runtime.device_count) {
    return lz_status_create(LZ_UNAVAILABLE, "there is no device xla:%d; the %s plugin has %d", index,
                            platform(), runtime.device_count);
  }
  *out_device = &runtime.devices[index];
  return NULL;
}

lz_status lz_runtime_platform(const char **out_name) {
  LZ_TRY(ensure_started());
  *out_name = platform();
  return NULL;
}

lz_status lz_device_count(int *out_count) {
  LZ_TRY(ensure_started());
  *out_count = runtime.is_spmd ? 1 : runtime.device_count;
  return NULL;
}

lz_status lz_runtime_hardware_count(int *out_count) {
  LZ_TRY(ensure_started());
  *out_count = lz_backend_global_count(runtime.devices->recording.backend);
  return NULL;
}

lz_status lz_runtime_hardware(int global_number, lz_hardware *out_hardware) {
  int count = 0;
  LZ_TRY(lz_runtime_hardware_count(&count));
  if (global_number < 0 || global_number >= count)
    return lz_status_create(LZ_INVALID_ARGUMENT, "there is no device %d: there are %d", global_number, count);
  const lz_backend *backend = runtime.devices->recording.backend;
  *out_hardware = (lz_hardware){.process = backend->cluster ? backend->cluster->process_of[global_number] : 0,
                                .is_local = lz_backend_local_device(backend, global_number) >= 0};
  return NULL;
}

lz_status lz_runtime_hardware_attributes(int global_number, char **out_json) {
  LZ_TRY(lz_runtime_hardware(global_number, &(lz_hardware){0}));
  if (!runtime.executor) return lz_client_attributes(lz_xla_client(runtime.xla), global_number, out_json);
  *out_json = strdup("{}");
  return NULL;
}

lz_status lz_runtime_span(const int *device_ids, const int *processes, int count) {
  LZ_TRY(ensure_started());
  if (runtime.executor) return lz_status_create(LZ_UNIMPLEMENTED, "the CPU plugin cannot span processes");
  if (!runtime.is_spmd) return lz_status_create(LZ_INVALID_ARGUMENT, "only SPMD can span processes");
  // What was recorded so far is each process's own.
  LZ_TRY(lz_device_cut(runtime.devices));
  LZ_TRY(lz_launcher_await_all(runtime.devices->launcher));
  const lz_cluster *cluster = NULL;
  LZ_TRY(lz_client_span(lz_xla_client(runtime.xla), device_ids, processes, count, &cluster));
  runtime.xla->cluster = cluster;
  return change_backend();
}

lz_status lz_device_end_step(int device) {
  lz_device *found = NULL;
  LZ_TRY(lz_runtime_device(device, &found));
  lz_counter_add("MarkStep", 1);
  return lz_device_cut(found);
}

lz_status lz_device_end_step_and_wait(int device) {
  lz_device *found = NULL;
  LZ_TRY(lz_runtime_device(device, &found));
  lz_counter_add("MarkStep", 1);
  LZ_TRY(lz_device_cut_to_wait(found));
  return lz_device_wait(device);
}

lz_status lz_device_end_turn(int device) {
  lz_device *found = NULL;
  LZ_TRY(lz_runtime_device(device, &found));
  return lz_device_cut_turn(found);
}

lz_status lz_device_wait(int device) {
  lz_device *found = NULL;
  LZ_TRY(lz_runtime_device(device, &found));
  LZ_TRY(lz_launcher_await_all(found->launcher));
  return lz_launcher_take_error(found->launcher, /*of_any_thread=*/false);
}

lz_status lz_device_gpu(int device, int *out_gpu) {
  lz_device *found = NULL;
  LZ_TRY(lz_runtime_device(device, &found));
  *out_gpu = -1;
  return strcmp(platform(), "cuda") == 0 ? lz_client_hardware_id(lz_xla_client(runtime.xla), device, out_gpu)
                                         : NULL;
}

lz_status lz_device_kind(int device, const char **out_text, size_t *out_size) {
  lz_device *found = NULL;
  LZ_TRY(lz_runtime_device(device, &found));
  *out_text = "";
  *out_size = 0;
  return runtime.executor ? NULL
                          : lz_client_device_kind(lz_xla_client(runtime.xla), device, out_text, out_size);
}

lz_status lz_device_id(int device, int *out_id) {
  lz_device *found = NULL;
  LZ_TRY(lz_runtime_device(device, &found));
  *out_id = runtime.xla ? lz_client_device_id(lz_xla_client(runtime.xla), device) : device;
  return NULL;
}

lz_status lz_runtime_join(const int *device_ids, int count) {
  lz_backend *xla = NULL;
  LZ_TRY(lz_runtime_xla(&xla));
  return lz_client_join(lz_xla_client(xla), device_ids, count);
}

lz_status lz_device_memory_use(int device, lz_memory_use *out_use) {
  lz_device *found = NULL;
  LZ_TRY(lz_runtime_device(device, &found));
  if (runtime.executor) return lz_status_create(LZ_UNIMPLEMENTED, "the CPU does not count its memory");
  return lz_client_memory_use(lz_xla_client(runtime.xla), device, out_use);
}

void lz_runtime_forget_programs(void) {
  if (!lz_runtime_is_started()) return;
  for (lz_device *device = runtime.devices; device < runtime.devices + runtime.device_count; device++) {
    lz_device_lock(device);
    lz_motion_forget(&device->recording.motion);
    lz_padder_forget(&device->padder);
    lz_device_unlock(device);
  }
  lz_cache_clear(runtime.cache);
}

int lz_runtime_program_count(void) { return lz_runtime_is_started() ? lz_cache_count(runtime.cache) : 0; }

int64_t lz_runtime_step_count(void) {
  int64_t count = 0;
  for (int i = 0; lz_runtime_is_started() && i < runtime.device_count; i++)
    count += runtime.devices[i].step_count;
  return count;
}

int64_t lz_runtime_failure_count(void) { return lz_failure_count(); }

int64_t lz_runtime_uncapped_step_count(void) {
  int64_t count = 0;
  for (int i = 0; lz_runtime_is_started() && i < runtime.device_count; i++)
    count += runtime.devices[i].uncapped_step_count;
  return count;
}

lz_status lz_runtime_finish(void) {
  for (int i = 0; lz_runtime_is_started() && i < runtime.device_count; i++) {
    LZ_TRY(lz_device_cut_checks(&runtime.devices[i]));
    LZ_TRY(lz_launcher_await_all(runtime.devices[i].launcher));
    LZ_TRY(lz_launcher_take_error(runtime.devices[i].launcher, /*of_any_thread=*/true));
  }
  return NULL;
}

static bool is_busy(void) {
  bool busy = lz_cache_is_compiling(runtime.cache);
  for (int i = 0; i < runtime.device_count; i++)
    busy = busy || !lz_launcher_is_idle(runtime.devices[i].launcher);
  return busy;
}

static bool becomes_idle(void) {
  for (int64_t deadline = lz_now_ns() + kExitGraceNs; is_busy(); usleep(kExitPollUs)) {
    if (lz_now_ns() > deadline) return false;
  }
  return true;
}

static void report_unread(lz_status error) {
  if (!error) return;
  fprintf(stderr, "lazuli: an error was never read: %s\n", lz_status_message(error));
  lz_status_release(error);
  runtime.fails_at_exit = true;
}

// A program that is failing anyway, or was interrupted, is not held up.
static void leave(int exit_status, void *unused) {
  (void)unused;
  bool is_idle = true;
  if (lz_runtime_is_started()) {
    lz_runtime_set_host(NULL);
    if (exit_status == 0) report_unread(lz_runtime_finish());
    is_idle = becomes_idle();
    for (int i = 0; i < runtime.device_count; i++)
      report_unread(lz_launcher_take_error(runtime.devices[i].launcher, /*of_any_thread=*/true));
  }
  bool must_fail = exit_status == 0 && runtime.fails_at_exit;
  if (is_idle && !must_fail) return;
  fflush(NULL);
  _exit(must_fail ? EXIT_FAILURE : exit_status);
}

// Handlers run in the reverse order of registration, so one added this late comes before XLA's destructors.
void lz_runtime_prepare_exit(void) { on_exit(leave, NULL); }

void lz_runtime_fail_at_exit(void) { runtime.fails_at_exit = true; }
