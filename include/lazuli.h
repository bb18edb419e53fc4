// Lazuli records tensor operations and runs them, a step at a time: on the CPU by itself, and elsewhere as
// XLA programs.
//
// A *storage* is a run of bytes on a device whose value may not have been computed yet. A *tensor* is
// sizes, strides and an offset into a storage: plain data that owns nothing, so a view costs nothing.
// Calling an operator checks its arguments and records it. Ending the step, or reading a result, runs
// everything recorded as one program, which is prepared only the first time it is seen.
//
//   lz_runtime_configure(&(lz_runtime_options){.plugin_path = path});
//
//   lz_tensor x = {.dtype = LZ_F32, .rank = 1, .sizes = (int64_t[]){3}, .strides = (int64_t[]){1}};
//   lz_storage_create(/*device=*/0, 3 * sizeof(float), &x.storage);
//   lz_tensor_upload(&x, (float[]){1, 2, 3}, x.strides);
//
//   lz_arg args[] = {{LZ_ARG_TENSOR, .tensor = x}, {LZ_ARG_SCALAR, .scalar = {LZ_F64, .real = 2}}};
//   lz_outputs outputs = {0};
//   lz_op_call(lz_op_find("mul", "Tensor"), &(lz_request){.args = args, .arg_count = 2}, &outputs);
//
//   float doubled[3];
//   lz_tensor y = lz_output_tensor(&outputs.items[0]);
//   lz_tensor_download(&y, doubled, y.strides);  // Runs the step: {2, 4, 6}.
//
//   lz_storage_release(x.storage);
//   lz_storage_release(y.storage);
//   lz_outputs_release(&outputs);
//
// The example drops each status to stay short; a program must check it and release it.
//
// Any function may be called from any thread. `create` and `retain` are paired with `release`, which
// accepts NULL. Results come last and are named `out_`.
#ifndef LAZULI_H_
#define LAZULI_H_

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define LZ_API __attribute__((visibility("default")))
#define LZ_MUST_USE __attribute__((warn_unused_result))

// ---- Errors ----

typedef enum lz_code {
  LZ_OK,
  LZ_INVALID_ARGUMENT,  // A wrong shape, dtype, device or value.
  LZ_OUT_OF_RANGE,      // A wrong dimension or index.
  LZ_UNIMPLEMENTED,     // From lz_op_call: declined with nothing changed, so compute it another way.
  LZ_UNAVAILABLE,       // No plugin, no such device, or a forked child.
  LZ_OUT_OF_MEMORY,
  LZ_INTERRUPTED,  // The host's `interrupted` callback ended a wait. The work itself goes on.
  LZ_INTERNAL,     // XLA failed, or Lazuli has a bug.
  LZ_BROKEN,       // It needed the result of a promise that the host has broken.
} lz_code;

// NULL is success. Anything else belongs to the caller.
typedef struct lz_error *lz_status;

LZ_API lz_code lz_status_code(lz_status status);
LZ_API const char *lz_status_message(lz_status status);
LZ_API void lz_status_release(lz_status status);

// ---- Element types ----

// X(name, bytes, kind, PyTorch's name, StableHLO's name, PJRT's name)
#define LZ_DTYPES(X) \
  X(BOOL, 1, BOOL, "bool", "i1", PRED) \
  X(U8, 1, UNSIGNED, "uint8", "ui8", U8) \
  X(I8, 1, SIGNED, "int8", "i8", S8) \
  X(I16, 2, SIGNED, "int16", "i16", S16) \
  X(I32, 4, SIGNED, "int32", "i32", S32) \
  X(I64, 8, SIGNED, "int64", "i64", S64) \
  X(U16, 2, UNSIGNED, "uint16", "ui16", U16) \
  X(U32, 4, UNSIGNED, "uint32", "ui32", U32) \
  X(U64, 8, UNSIGNED, "uint64", "ui64", U64) \
  X(F16, 2, FLOAT, "float16", "f16", F16) \
  X(BF16, 2, FLOAT, "bfloat16", "bf16", BF16) \
  X(F32, 4, FLOAT, "float32", "f32", F32) \
  X(F64, 8, FLOAT, "float64", "f64", F64) \
  X(C64, 8, COMPLEX, "complex64", "complex<f32>", C64) \
  X(C128, 16, COMPLEX, "complex128", "complex<f64>", C128) \
  LZ_FLOAT8_DTYPES(X)
// XLA gets these as bytes. They are named as in safetensors.
#define LZ_FLOAT8_DTYPES(X) \
  X(F8_E4M3, 1, FLOAT8, "float8_e4m3fn", "ui8", U8) \
  X(F8_E5M2, 1, FLOAT8, "float8_e5m2", "ui8", U8) \
  X(F8_E4M3FNUZ, 1, FLOAT8, "float8_e4m3fnuz", "ui8", U8) \
  X(F8_E5M2FNUZ, 1, FLOAT8, "float8_e5m2fnuz", "ui8", U8) \
  X(F8_E8M0, 1, FLOAT8, "float8_e8m0fnu", "ui8", U8) \
  X(F8_E5M3FNU, 1, FLOAT8, "float8_e5m3fnu", "ui8", U8)

#define LZ_DTYPE_ENUMERATOR(name, ...) LZ_##name,
typedef enum lz_dtype { LZ_DTYPES(LZ_DTYPE_ENUMERATOR) LZ_DTYPE_COUNT } lz_dtype;
#undef LZ_DTYPE_ENUMERATOR

// A number on the host.
typedef struct lz_scalar {
  lz_dtype dtype;
  int64_t integer;         // For bool and the integer types.
  double real, imaginary;  // For the others.
} lz_scalar;

// ---- The runtime ----

// A table of bytes that the processes of a job share. The plugin calls it from any thread, at any time.
typedef struct lz_store {
  // Returns false if the store cannot be reached.
  bool (*put)(const char *key, size_t key_size, const char *value, size_t value_size);
  // Does not wait. Returns the value's size, and copies the value if it fits; or one of the two below.
  int64_t (*get)(const char *key, size_t key_size, char *out_value, size_t capacity);
} lz_store;

enum { LZ_STORE_NO_VALUE = -1, LZ_STORE_UNREACHABLE = -2 };

// A named value for a plugin's client.
typedef struct lz_client_option {
  const char *name;
  enum { LZ_OPTION_TEXT, LZ_OPTION_INTEGER, LZ_OPTION_INTEGERS, LZ_OPTION_FLOAT, LZ_OPTION_BOOL } kind;
  const void *values;  // `count` of char, int64_t, float or bool.
  size_t count;
} lz_client_option;

typedef struct lz_runtime_options {
  const char *plugin_path;  // A PJRT plugin. If NULL, what needs one fails with `missing_plugin_advice`.
  const char *missing_plugin_advice;
  int cpu_device_count;  // For the CPU plugin; 0 means 1.

  // For the CUDA plugin:
  const char *cuda_folder;  // Has bin/ptxas and nvvm/libdevice. If NULL, XLA looks in the usual places.
  float memory_fraction;    // The most that it may take of a GPU's memory; 0 means nearly all.
  bool has_one_gpu;         // It uses only `gpu`, as CUDA numbers them, and leaves the others alone.
  int gpu;
  // With a store, starting waits for all `process_count` processes, which can then run collectives together.
  lz_store store;
  int process_index, process_count;

  // For any plugin. Each replaces Lazuli's own of that name. They are not copied, so they must stay valid.
  const lz_client_option *client_options;
  int client_option_count;
} lz_runtime_options;

// How the core reaches the program that embeds it. None is called under a lock, so all may call back in.
typedef struct lz_host {
  // Writes where the calling thread's user code is, as "file:line", NUL-terminated.
  void (*user_line)(char *out_text, size_t capacity);
  // Polled about 20 times a second by a thread that waits. True ends the wait with LZ_INTERRUPTED.
  bool (*interrupted)(void);
  // Told once of a storm of compiles. If NULL, that goes to standard error.
  void (*warn)(const char *message);
  // Only for lz_runtime_span. Waits until every process has given `count` words, and writes them all, in the
  // order of the processes. False if it could not.
  bool (*all_gather)(const int64_t *words, int count, int64_t *out_words, int out_count);
} lz_host;

// An environment variable that is on or off, such as "1", "True" or "no". Any other text is an error.
LZ_API LZ_MUST_USE lz_status lz_setting_flag(const char *name, bool if_unset, bool *out_is_on);
// For the logs that settings name. With one write, so that processes can share the file, and a failure leaves
// none of the text there.
LZ_API LZ_MUST_USE lz_status lz_file_append(const char *path, const char *text);

// Says which plugin to use. Nothing is loaded until a device is first needed; after that this fails.
LZ_API LZ_MUST_USE lz_status lz_runtime_configure(const lz_runtime_options *options);
// With "cpu", the plugin is loaded only once something needs XLA. Otherwise this
// makes starting fail unless the plugin is for `platform`: "cpu", "cuda" or "tpu". Any other name only rules
// out the CPU's, and NULL nothing. A "tpu" plugin gets a TPU's options, with Lazuli's `version` among them.
LZ_API void lz_runtime_expect(const char *platform, const char *version);
// A `plugin_path`: PJRT_LIBRARY_PATH, or else the CPU plugin that was installed with this library.
LZ_API LZ_MUST_USE lz_status lz_runtime_find_plugin(const char **out_path);
// Keeps later compiles in a folder, which processes may share, and looks there before compiling. The programs
// used longest ago make room. NULL, the default, turns this off.
LZ_API void lz_runtime_set_disk_cache(const char *path, int64_t most_bytes, bool is_read_only);
// Drops the programs in memory, and what was learned of which slices and sizes change. The disk cache is left
// alone.
LZ_API void lz_runtime_forget_programs(void);
// How many programs are in memory.
LZ_API int lz_runtime_program_count(void);
LZ_API void lz_runtime_set_host(const lz_host *host);
LZ_API bool lz_runtime_is_started(void);
// "cpu", "cuda" or "tpu", as the plugin names itself.
LZ_API LZ_MUST_USE lz_status lz_runtime_platform(const char **out_name);
// Whether steps are recorded for a GPU: one that runs them, or one for which they are written down.
LZ_API bool lz_runtime_targets_gpu(void);
// What runs the steps: "executor", "reference" or "xla".
LZ_API LZ_MUST_USE lz_status lz_runtime_backend(const char **out_name);

typedef enum lz_cpu_backend {
  LZ_CPU_EXECUTOR,   // Lazuli's own, which never compiles. The default.
  LZ_CPU_REFERENCE,  // The same without its tuned kernels, for testing those.
  LZ_CPU_XLA,        // The default if LAZULI_CPU_KERNELS is 0.
} lz_cpu_backend;

// Ends the steps of all devices, and has later ones run on that backend. SPMD and accelerators keep to XLA.
LZ_API LZ_MUST_USE lz_status lz_runtime_set_cpu_backend(lz_cpu_backend backend);

typedef enum lz_padding_policy {
  LZ_PADDING_CHANGING,  // On XLA, a size that is seen to change is padded and becomes an input. The default.
  LZ_PADDING_NEVER,     // The default if LAZULI_PADDING is 0.
  LZ_PADDING_ALWAYS,    // Every size from 2 up, on any backend: for testing that no padding reaches a result.
} lz_padding_policy;

// For the steps that end from now on.
LZ_API LZ_MUST_USE lz_status lz_runtime_set_padding(lz_padding_policy policy);

// Waits for the steps of all devices, and returns the first error that nobody has been told of. Of pending
// work it runs only the checks, such as that of an index. Does not start the runtime.
LZ_API LZ_MUST_USE lz_status lz_runtime_finish(void);
// Call before the process exits. An exit with status 0 then waits for lz_runtime_finish, and if that fails,
// prints why and has status 1. Any other work is abandoned after a short wait, and the process then leaves
// without running static destructors, which XLA's threads would not survive.
LZ_API void lz_runtime_prepare_exit(void);
// Has that exit take status 1 in place of 0, for an error that the host has printed.
LZ_API void lz_runtime_fail_at_exit(void);

// How accelerators may multiply float32 matrices, as torch.set_float32_matmul_precision names it.
typedef enum lz_precision { LZ_PRECISION_HIGHEST, LZ_PRECISION_HIGH, LZ_PRECISION_MEDIUM } lz_precision;

// A step takes the strictest of the settings that held while any of its operators was called.
LZ_API void lz_runtime_set_matmul_precision(lz_precision precision);
// On CUDA, anything but the highest, which is the default, allows TF32.
LZ_API void lz_runtime_set_convolution_precision(lz_precision precision);
// On CUDA, rules out the kernels whose sums depend on timing.
LZ_API void lz_runtime_set_deterministic(bool is_on);
// How the host's _convert_weight_to_int4pack_for_cpu packs, which depends on the processor: in blocks of 16,
// 32 or 64 outputs, where a byte joins a block's two halves or else two neighbours. Others are ignored.
LZ_API void lz_runtime_set_int4_layout(int block_cols, bool in_halves);

// Where casts to float8 differ among PyTorch's releases. All hold by default, as in the newest.
typedef struct lz_float8_rounding {
  bool e4m3fn_saturates;    // Or else a number that is too large becomes NaN.
  bool e8m0fnu_is_nearest;  // Or else anything between its two least numbers rounds up.
  bool doubles_round_once;  // Or else they are rounded to float32 first.
} lz_float8_rounding;

// Call before any operator.
LZ_API void lz_runtime_set_float8_rounding(lz_float8_rounding rounding);

// ---- Devices and steps ----

#define LZ_MAX_DEVICES 128

LZ_API LZ_MUST_USE lz_status lz_device_count(int *out_count);
// Compiles the device's pending work if it is new and queues it. If compiling fails, the work stays pending.
LZ_API LZ_MUST_USE lz_status lz_device_end_step(int device);
// That and lz_device_wait, except that a short step may run on this thread.
LZ_API LZ_MUST_USE lz_status lz_device_end_step_and_wait(int device);
// Call before and after each turn of a loop. Where compiling is slow, it queues what is pending as a part of
// the step, so that equal turns are one program. It waits for a part that has a run-time check.
LZ_API LZ_MUST_USE lz_status lz_device_end_turn(int device);
// Waits for the steps that are queued or running, and returns what went wrong in them.
//
// A step that fails is undone, and its new results give its error when they are used. That error is also
// returned, once, by the next marker, read or wait of the thread that caused it.
LZ_API LZ_MUST_USE lz_status lz_device_wait(int device);
// XLA's number for the device, which no other device of the job has.
LZ_API LZ_MUST_USE lz_status lz_device_id(int device, int *out_id);
// What an accelerator's plugin calls the device, such as "TPU v4". Empty for the CPU. It is never freed.
LZ_API LZ_MUST_USE lz_status lz_device_kind(int device, const char **out_text, size_t *out_size);
// CUDA's number for the device, or -1 if it is no GPU.
LZ_API LZ_MUST_USE lz_status lz_device_gpu(int device, int *out_gpu);

typedef struct lz_memory_use {
  int64_t used, peak_used, limit;  // In bytes.
} lz_memory_use;

// The CPU does not keep count, and fails.
LZ_API LZ_MUST_USE lz_status lz_device_memory_use(int device, lz_memory_use *out_use);

// In bytes. Under SPMD they are of all the process's devices together.
typedef struct lz_memory_stats {
  int64_t allocated;                     // Of the storages, also those whose contents are not computed yet.
  int64_t total_allocated, total_freed;  // The same, summed over time.
  // The most that buffers and a run's temporaries took at once, or that `allocated` was read to be.
  int64_t peak_allocated;
  int64_t reserved, peak_reserved;  // With what the backend keeps for later steps.
  int64_t limit;                    // 0 if the plugin does not say.
  int64_t free;                     // What an accelerator's plugin has left of that. 0 for the CPU.
} lz_memory_stats;

// Neither ends the step, nor waits.
LZ_API LZ_MUST_USE lz_status lz_device_memory_stats(int device, lz_memory_stats *out_stats);
LZ_API LZ_MUST_USE lz_status lz_device_reset_memory_stats(int device, bool peaks, bool totals);
// Gives the system the memory that the CPU's executor keeps for later steps. Does not start the runtime.
LZ_API void lz_runtime_release_memory(void);
// How many steps have ended, for any reason, on all devices. Does not start the runtime.
LZ_API int64_t lz_runtime_step_count(void);
// The same without those that ended only at a collective, or because they had grown too large.
LZ_API int64_t lz_runtime_uncapped_step_count(void);

// Grows whenever a step fails, in whole or at a check.
LZ_API int64_t lz_runtime_failure_count(void);

// In eager mode each operator ends its step. Returns the setting that it replaces.
LZ_API bool lz_runtime_set_eager(bool is_on);

typedef enum lz_grouping {
  LZ_UNGROUPED,
  LZ_GROUPED,   // Eager mode does not apply.
  LZ_UNBROKEN,  // Also, a marker or a read fails if it would run pending work.
} lz_grouping;

// These concern the calling thread.
LZ_API lz_grouping lz_thread_grouping(void);
LZ_API void lz_thread_set_grouping(lz_grouping grouping);
LZ_API bool lz_thread_is_eager(void);
// Replaces the running hash of the operators that it calls and of their arguments' shapes, and returns it.
LZ_API uint64_t lz_thread_swap_digest(uint64_t digest);

// ---- Storages and tensors ----

#define LZ_MAX_RANK 16

typedef struct lz_storage lz_storage;

// Allocates nothing on the device. Bytes that were never written read as zero.
LZ_API LZ_MUST_USE lz_status lz_storage_create(int device, int64_t bytes, lz_storage **out_storage);
LZ_API void lz_storage_retain(lz_storage *storage);
LZ_API void lz_storage_release(lz_storage *storage);
// Whether it holds a result of a step that has failed. Does not wait.
LZ_API bool lz_storage_is_poisoned(lz_storage *storage);
// A storage with the same contents, which the two share until either is written.
LZ_API LZ_MUST_USE lz_status lz_storage_clone(lz_storage *storage, lz_storage **out_storage);
// Keeps the bytes that both sizes have.
LZ_API LZ_MUST_USE lz_status lz_storage_resize(lz_storage *storage, int64_t bytes);

typedef struct lz_tensor {
  lz_storage *storage;  // NULL is PyTorch's undefined tensor.
  lz_dtype dtype;
  int rank;
  const int64_t *sizes;
  const int64_t *strides;  // In elements, like the offset.
  int64_t offset;
  bool conjugated, negated;  // PyTorch's lazy bits, applied on reading and undone on writing.
} lz_tensor;

// Both copy between a tensor and host memory of the same dtype and sizes, and ignore the lazy bits.
// Uploading is done with `data` when it returns. Downloading ends the step if the tensor is pending.
LZ_API LZ_MUST_USE lz_status lz_tensor_upload(const lz_tensor *tensor, const void *data,
                                              const int64_t *data_strides);
LZ_API LZ_MUST_USE lz_status lz_tensor_download(const lz_tensor *tensor, void *out_data,
                                                const int64_t *data_strides);

// Both share row-major elements in the device's own memory with another library, such as CUDA's runtime. They
// are LZ_UNIMPLEMENTED under SPMD, for a dtype that is stored narrower, and for a tensor with no elements.
//
// Ends the step, and waits for it. The memory may be read until `out_owner` is released.
LZ_API LZ_MUST_USE lz_status lz_tensor_lend(const lz_tensor *tensor, const void **out_address,
                                            lz_storage **out_owner);
// Makes the memory the value of a contiguous tensor, ignoring the lazy bits. It must be aligned to 256 bytes,
// and stay as it is until `give_back` is called: once, also after a failure, on any thread, and perhaps under
// a lock.
LZ_API LZ_MUST_USE lz_status lz_tensor_borrow(const lz_tensor *tensor, const void *address,
                                              void (*give_back)(void *context), void *context);
// The same two for host memory, in place of a download or an upload. They are also LZ_UNIMPLEMENTED on an
// accelerator, and wherever sharing would take a copy. Lent elements have the tensor's own strides, and
// borrowed ones need only be aligned to 64 bytes.
LZ_API LZ_MUST_USE lz_status lz_tensor_lend_to_host(const lz_tensor *tensor, const void **out_address,
                                                    lz_storage **out_owner);
LZ_API LZ_MUST_USE lz_status lz_tensor_borrow_from_host(const lz_tensor *tensor, const void *address,
                                                        void (*give_back)(void *context), void *context);

// Has XLA compute all of these tensors before anything that reads one. Changes no value. The executor
// keeps to the recorded order anyway.
LZ_API LZ_MUST_USE lz_status lz_tensors_barrier(const lz_tensor *tensors, int count);

typedef enum lz_target {
  LZ_TARGET_PORTABLE,   // Plain StableHLO, for any plugin.
  LZ_TARGET_TUNED_CPU,  // No StableHLO, but the executor's instructions, one on each line.
  LZ_TARGET_CUDA,       // With calls to cuDNN, and PyTorch's precision for convolutions.
  LZ_TARGET_TPU,        // Plain StableHLO, without what a TPU refuses.
  LZ_TARGET_XLA_CPU,    // Plain StableHLO, without what XLA's CPU backend gets wrong.
} lz_target;

// The StableHLO that would compute the tensors. Nothing runs. Release the text with lz_string_release.
LZ_API LZ_MUST_USE lz_status lz_tensors_print(const lz_tensor *tensors, int count, lz_target target,
                                              char **out_text);
// The same, in portable form, for all that is pending on a device.
LZ_API LZ_MUST_USE lz_status lz_device_print(int device, char **out_text);
LZ_API void lz_string_release(char *text);

// ---- Operators ----

// A counter-based random stream. An operator that draws from it advances the offset, under the device's lock.
typedef struct lz_generator {
  uint64_t seed, offset;
} lz_generator;

typedef enum lz_arg_kind {
  LZ_ARG_NONE,         // Also an undefined tensor, a device or a layout.
  LZ_ARG_TENSOR,       // .tensor
  LZ_ARG_SCALAR,       // .scalar, as BOOL, I64, F64 or C128: a Python number, or an enum such as a reduction.
  LZ_ARG_HOST_SCALAR,  // .scalar: a 0-dim CPU tensor, which keeps its dtype in type promotion.
  LZ_ARG_INTS,         // .ints, also for bool[].
  LZ_ARG_LIST,         // .list, of tensors, scalars or nones.
  LZ_ARG_STRING,       // .string
  LZ_ARG_DTYPE,        // .dtype
  LZ_ARG_GENERATOR,    // .generator; pass the device's default one where the user gave none.
} lz_arg_kind;

typedef struct lz_arg {
  lz_arg_kind kind;
  int count;  // Of .ints or .list.
  union {
    lz_tensor tensor;
    lz_scalar scalar;
    const int64_t *ints;
    const struct lz_arg *list;
    const char *string;
    lz_dtype dtype;
    lz_generator *generator;
  };
} lz_arg;

// One row of the operator table serves each of these.
typedef enum lz_form {
  LZ_FORM_FUNCTIONAL,  // Results are new tensors. Also for an operator that only writes its arguments.
  LZ_FORM_IN_PLACE,    // The result is written to the first argument, and there is no output.
  // The last `out_count` arguments are the `out=` tensors. They are checked but not written: the outputs are
  // new tensors of their dtypes, and the caller resizes the `out=` tensors and copies.
  LZ_FORM_OUT,
  LZ_FORM_FOREACH,           // One functional call, and one output, for each entry of the list arguments.
  LZ_FORM_FOREACH_IN_PLACE,  // One in-place call for each.
} lz_form;

typedef struct lz_request {
  const lz_arg *args;  // In the order of the ATen schema.
  int arg_count;
  lz_form form;
  int out_count;
  bool float64_by_default;  // torch.get_default_dtype(), to which integers are promoted.
} lz_request;

typedef struct lz_output {
  lz_storage *storage;  // The caller's to release. NULL is an undefined tensor.
  lz_dtype dtype;
  int rank;
  int64_t bytes;
  int64_t sizes[LZ_MAX_RANK], strides[LZ_MAX_RANK];
} lz_output;

// Zero it once and pass it to call after call: it grows as needed, so a steady call does not allocate.
typedef struct lz_outputs {
  lz_output *items;
  int count, capacity;
} lz_outputs;

// Frees the list. The storages stay the caller's.
LZ_API void lz_outputs_release(lz_outputs *outputs);
LZ_API lz_tensor lz_output_tensor(const lz_output *output);

typedef struct lz_op lz_op;

// Row `index` of the table, or NULL after the last.
LZ_API const lz_op *lz_op_at(int index);
// The row for an ATen overload, such as ("add", "Tensor") or ("relu", "default"), or NULL.
LZ_API const lz_op *lz_op_find(const char *name, const char *overload);
LZ_API const char *lz_op_name(const lz_op *op);
// Separated by spaces: "Tensor Scalar".
LZ_API const char *lz_op_overloads(const lz_op *op);
// Whether the row also serves every overload of `_foreach_<name>` and `_foreach_<name>_`.
LZ_API bool lz_op_has_foreach(const lz_op *op);

// Checks and records one call. All tensors must be on one device. On failure there are no outputs.
LZ_API LZ_MUST_USE lz_status lz_op_call(const lz_op *op, const lz_request *request, lz_outputs *out_outputs);

// ---- Collectives ----

typedef enum lz_collective_kind {
  LZ_COLLECTIVE_ALL_REDUCE,
  LZ_COLLECTIVE_ALL_GATHER,      // Each result is [count, ...].
  LZ_COLLECTIVE_REDUCE_SCATTER,  // Of tensors [count, ...]. Result i combines their rows i.
  LZ_COLLECTIVE_ALL_TO_ALL,      // Of tensors [count, ...]. Row j of result i is row i of tensor j.
  LZ_COLLECTIVE_BROADCAST,
  LZ_COLLECTIVE_PERMUTE,  // A result that is no pair's target is zero.
} lz_collective_kind;

typedef struct lz_collective {
  lz_collective_kind kind;
  const char *reduction;  // For the two that reduce: "sum", "mul", "min", "max", "and" or "or".
  // Among the tensors. A broadcast has one, its root. A permutation has a source and a target for each pair.
  const int64_t *positions;
  int position_count;
} lz_collective;

// Takes tensors of one shape and dtype on distinct devices, and gives a new contiguous one on each. With more
// than one, it ends their devices' steps, runs by itself, and returns when it is done.
LZ_API LZ_MUST_USE lz_status lz_collective_run(const lz_collective *collective, const lz_tensor *tensors,
                                               int count, lz_outputs *out_outputs);
// For a plugin that finds the other processes by itself, and numbers them in its own way. Takes the
// lz_device_id of each process's first device, in the order that lz_promise_join is to number them. Call
// it once, before any collective.
LZ_API LZ_MUST_USE lz_status lz_runtime_join(const int *device_ids, int count);

// ---- Promises ----
//
// A collective among processes does not hold up recording. A *promise* stands for its result, which the host
// makes from a *source* on another thread. Steps and reads that need the result wait for it, as does
// lz_device_wait. One thread at a time may use a promise.

typedef struct lz_promise lz_promise;

// Takes each source as it is now, and queues their one device's pending work, also in an unbroken step. Each
// result is contiguous and has its source's dtype, or else has no storage. All must have elements.
LZ_API LZ_MUST_USE lz_status lz_promises_create(const lz_tensor *sources, const lz_tensor *results, int count,
                                                lz_promise **out_promises);
// Waits some tens of milliseconds at most for the source. If its step has failed, the result will give that
// error too. The next two need a source that is computed.
LZ_API LZ_MUST_USE lz_status lz_promise_poll(lz_promise *promise, bool *out_is_computed);
// Row-major host memory with the source, and for the result. With `may_overwrite` they can be the same.
LZ_API LZ_MUST_USE lz_status lz_promise_open(lz_promise *promise, bool may_overwrite, const void **out_source,
                                             void **out_result);
// Makes the result by XLA's collective among `count` processes that started with one store, each with one
// device. All of them make the call, and it cannot be interrupted.
LZ_API LZ_MUST_USE lz_status lz_promise_join(lz_promise *promise, const lz_collective *collective,
                                             const int64_t *processes, int count);
// Both end the promise, also if they fail. The first hands over the result that was made.
LZ_API LZ_MUST_USE lz_status lz_promise_keep(lz_promise *promise);
LZ_API void lz_promise_break(lz_promise *promise, const char *reason);

// ---- SPMD: one device that spans all of the plugin's ----
//
// XLA divides each of its steps among them. A tensor is whole on each unless it is sharded, or XLA finds it
// better split when it first computes it. A storage keeps its sharding when it is written.

// From here on, or from the start if XLA_USE_SPMD is set, lz_device_count is 1. Does not start the runtime.
LZ_API LZ_MUST_USE lz_status lz_runtime_use_spmd(void);
LZ_API bool lz_runtime_is_spmd(void);
// From here on, a large upload to a new tensor that has no sharding is split over a mesh of these sizes. With
// a rank of 0 the mesh is one row of all the devices. Does not start the runtime.
LZ_API LZ_MUST_USE lz_status lz_runtime_shard_uploads(const int64_t *mesh, int rank);
// How many devices the plugin has, in either mode. Under SPMD that includes other processes' devices, if the
// plugin spans them. A device's place among these is its *global number*.
LZ_API LZ_MUST_USE lz_status lz_runtime_hardware_count(int *out_count);

typedef struct lz_hardware {
  int process;    // Which has it.
  bool is_local;  // Whether that is this one.
} lz_hardware;

LZ_API LZ_MUST_USE lz_status lz_runtime_hardware(int global_number, lz_hardware *out_hardware);
// What the plugin says of it, such as its "coords", as a JSON object. Release that with lz_string_release.
LZ_API LZ_MUST_USE lz_status lz_runtime_hardware_attributes(int global_number, char **out_json);

// Widens SPMD to the devices of all the processes of an accelerator's job. Each process calls it once, with
// the same list: every device's lz_device_id, and its process, counting from 0. Global numbers follow the
// ids.
//
// From then on the processes must record the same steps, with the same host numbers, and upload the same
// elements to devices that hold the same tile. Before a step is launched they compare digests of all that,
// and if these differ, the step fails in each with LZ_BROKEN. Downloading a tensor of which some process
// lacks a part takes a step. No sizes are padded.
LZ_API LZ_MUST_USE lz_status lz_runtime_span(const int *device_ids, const int *processes, int count);

// A tensor cut into a grid of tiles, each held by equally many devices. Where a size does not divide, the
// tiles' size is rounded up and the last ones are short.
typedef struct lz_sharding {
  int rank, device_count;
  int64_t parts[LZ_MAX_RANK];       // Along each dimension.
  int64_t tile_of[LZ_MAX_DEVICES];  // For each device, counting the grid in row-major order.
} lz_sharding;

// Changes no value.
LZ_API LZ_MUST_USE lz_status lz_tensor_shard(const lz_tensor *tensor, const lz_sharding *sharding);
// May end the step, since XLA decides when it compiles.
LZ_API LZ_MUST_USE lz_status lz_tensor_sharding(const lz_tensor *tensor, lz_sharding *out_sharding);
// A *part* is the elements of a device's tile without its padding, row-major. These two ignore the lazy bits.
//
// The part that `sharding` gives a local device. If the tensor is split so, only that device is read.
LZ_API LZ_MUST_USE lz_status lz_tensor_download_part(const lz_tensor *tensor, const lz_sharding *sharding,
                                                     int global_number, void *out_data);
// Gives the tensor that sharding, and its value from a part for each local device, in the order of their
// numbers. Devices that hold the same tile must be given the same elements.
LZ_API LZ_MUST_USE lz_status lz_tensor_upload_parts(const lz_tensor *tensor, const lz_sharding *sharding,
                                                    const void *const *parts, int part_count);

// ---- Recording once, and replaying ----
//
// Between lz_capture_begin and lz_capture_end, the storages that a thread creates are a *capture*'s:
// operators on them are recorded apart from any step, and reading one fails. A *captured graph* keeps what
// was recorded.

typedef struct lz_captured_graph lz_captured_graph;

// There is one capture at a time.
LZ_API LZ_MUST_USE lz_status lz_capture_begin(int device);
LZ_API void lz_capture_end(void);
// What the capture's operators must draw from, or NULL if this thread has no capture.
LZ_API lz_generator *lz_capture_generator(void);
// Inputs, and outputs below, are dense tensors of the capture at offset 0, without lazy bits.
LZ_API LZ_MUST_USE lz_status lz_capture_declare_inputs(const lz_tensor *inputs, int count);
LZ_API LZ_MUST_USE lz_status lz_captured_graph_create(const lz_tensor *outputs, int count,
                                                      lz_captured_graph **out_captured);
// From now on a replay writes this output into that input, and gives no storage for it.
LZ_API LZ_MUST_USE lz_status lz_captured_graph_update_input(lz_captured_graph *captured, int output,
                                                            int input);
// Says that no backward pass builds on it. Then the executor may run a large one as a program of its own,
// which is prepared once whatever surrounds it, and starts at once.
LZ_API void lz_captured_graph_allow_apart(lz_captured_graph *captured);
// Records, as one operator, the capture's work on tensors with its inputs' shapes and dtypes, and any
// strides. It writes only those that it was told to update, and each other output has a new storage.
LZ_API LZ_MUST_USE lz_status lz_captured_graph_replay(const lz_captured_graph *captured,
                                                      const lz_tensor *inputs, int count,
                                                      lz_generator *generator, lz_outputs *out_outputs);
LZ_API void lz_captured_graph_release(lz_captured_graph *captured);
// A hash of the tensors' devices, dtypes, sizes, strides and lazy bits, and of which have an offset.
LZ_API uint64_t lz_tensors_signature(const lz_tensor *tensors, int count);

// ---- Exports ----
//
// An *export* is a folder that torch_xla.stablehlo has saved: a manifest, a StableHLO program, that
// program's form for a TPU, the same work as a list of *calls* of operators, and the weights. A *model* is an
// export that is ready to run on one device. A *dynamic* one takes inputs of any sizes within their bounds.

// The newest format. This release reads every one up to it, and a later one is LZ_UNIMPLEMENTED.
#define LZ_EXPORT_VERSION 2

typedef struct lz_model lz_model;

// An input or an output of a model, at the sizes of the examples with which it was exported.
typedef struct lz_port {
  const char *name;
  bool is_updated;  // A run writes to this input.
  lz_dtype dtype;
  int rank;
  int64_t bytes;
  int64_t sizes[LZ_MAX_RANK], strides[LZ_MAX_RANK];  // Row-major.
  // What each size may be. They are equal unless it is dynamic, and INT64_MAX is no bound.
  int64_t min_sizes[LZ_MAX_RANK], max_sizes[LZ_MAX_RANK];
} lz_port;

// Checks that the files are whole and belong together, and uploads the weights. On XLA it also compiles a
// model that is not dynamic.
LZ_API LZ_MUST_USE lz_status lz_model_load(const char *folder, int device, lz_model **out_model);
// Port `index`, or NULL after the last. It lasts as long as the model.
LZ_API const lz_port *lz_model_input(const lz_model *model, int index);
LZ_API const lz_port *lz_model_output(const lz_model *model, int index);
// Takes tensors with the inputs' dtypes, sizes that they allow, and any strides, and gives a new contiguous
// one for each output. It ends the step, and returns when the run is done. The model keeps the weights that
// it updates. A run that fails, as on an index out of range, updates nothing. Only a model that draws needs a
// generator.
LZ_API LZ_MUST_USE lz_status lz_model_run(lz_model *model, const lz_tensor *inputs, int count,
                                          lz_generator *generator, lz_outputs *out_outputs);
LZ_API void lz_model_release(lz_model *model);

typedef struct lz_bytes {
  const char *data;
  size_t size;
} lz_bytes;

typedef struct lz_export_files {
  lz_bytes manifest, program, weights;
  lz_bytes tpu_program;  // May be NULL, since only a TPU needs it.
  lz_bytes calls;        // A dynamic export needs them. Without them any other runs through XLA.
} lz_export_files;

// Reads and checks an export. Needs no plugin.
LZ_API LZ_MUST_USE lz_status lz_export_read(const char *folder, lz_export_files *out_files);
// Only for what lz_export_read gave.
LZ_API void lz_export_files_release(lz_export_files *files);
// As lz_model_load, from memory. It is done with the files when it returns.
LZ_API LZ_MUST_USE lz_status lz_model_create(const lz_export_files *files, int device, lz_model **out_model);

// Records an export's calls in a capture, from its manifest and calls alone. `arguments` are the weights and
// then the inputs. Gives what lz_model_run would.
LZ_API LZ_MUST_USE lz_status lz_capture_record_calls(const lz_export_files *files, int device,
                                                     const lz_tensor *arguments, int count,
                                                     lz_outputs *out_outputs);

// What only a run can know, such as an index out of range.
typedef struct lz_export_check {
  lz_code code;
  const char *op, *message;
} lz_export_check;

// A capture as an export's program, with the facts that its manifest needs.
typedef struct lz_export_program {
  char *text;
  bool *is_updated;  // By input.
  uint64_t draw_count;
  lz_export_check *checks;
  int check_count;
  // One is NULL: the program has a form for a TPU, or a reason for having none.
  char *tpu_text, *tpu_refusal;
} lz_export_program;

// As lz_capture_begin, for a capture that owes nothing to earlier ones.
LZ_API LZ_MUST_USE lz_status lz_capture_begin_export(int device);
// Takes the declared inputs again, and outputs with any strides. Python numbers become constants.
LZ_API LZ_MUST_USE lz_status lz_capture_export(const lz_tensor *inputs, int input_count,
                                               const lz_tensor *outputs, int output_count,
                                               lz_export_program *out_program);
LZ_API void lz_export_program_release(lz_export_program *program);

// ---- Compiling for an accelerator without one ----
//
// One process runs its steps on any device, and writes them down as a TPU or a GPU would get them. Another
// compiles those files, since a plugin may abort.

// From here on, operators are recorded and steps are cut as for a TPU, and each new program is also written
// to `folder`/<step>-<hash>.mlir, where steps count from 1. A file appears whole or not at all. NULL stops
// this.
LZ_API LZ_MUST_USE lz_status lz_offline_write_programs(const char *folder);
// The same for a GPU. An H100's compute capability is 90.
LZ_API LZ_MUST_USE lz_status lz_offline_write_gpu_programs(const char *folder, int compute_capability);

// What is run for a step. The last two are run by XLA.
typedef enum lz_offline_run {
  LZ_RUN_OWN_FORM,      // The form for the device that is there, as always.
  LZ_RUN_WRITTEN_FORM,  // The form that is written, if any. That tests its arithmetic.
  LZ_RUN_NOTHING,       // Every result is zero. For steps that would take that device too long.
} lz_offline_run;
// Also forgets the programs that were compiled so far. No step may be pending or running.
LZ_API LZ_MUST_USE lz_status lz_offline_set_run(lz_offline_run run);

// Lasts as long as the process.
typedef struct lz_offline_compiler lz_offline_compiler;

typedef struct lz_topology {
  int device_count;
  char device_kind[64];  // Such as "TPU v5 lite".
} lz_topology;

// Loads the plugin, for a topology such as "v5e:2x2". Set TPU_SKIP_MDS_QUERY=1 first, or libtpu asks a
// metadata server. An unknown topology is LZ_INVALID_ARGUMENT.
LZ_API LZ_MUST_USE lz_status lz_offline_compiler_create(const char *plugin_path, const char *topology,
                                                        lz_topology *out_topology,
                                                        lz_offline_compiler **out_compiler);

typedef struct lz_described_gpus {
  const char *target_config;  // One card, as the text of XLA's GpuTargetConfigProto.
  int count;
  const char *cuda_folder;  // As in lz_runtime_options.
} lz_described_gpus;

// Loads the CUDA plugin. Its compiles change the environment for a while, so no other thread may use that.
LZ_API LZ_MUST_USE lz_status lz_offline_gpu_compiler_create(const char *plugin_path,
                                                            const lz_described_gpus *gpus,
                                                            lz_offline_compiler **out_compiler);

// What a program takes of each device's memory, in bytes.
typedef struct lz_program_memory {
  int64_t inputs, outputs;
  int64_t shared;  // Counted in both: the inputs that outputs overwrite.
  int64_t scratch, code;
} lz_program_memory;

// Takes the contents of one of those files.
LZ_API LZ_MUST_USE lz_status lz_offline_compile(lz_offline_compiler *compiler, const char *text,
                                                lz_program_memory *out_memory);

// ---- Metrics ----

#define LZ_METRIC_SAMPLES 1024

typedef struct lz_metric_sample {
  double time;  // Seconds since the Unix epoch.
  double value;
} lz_metric_sample;

// A counter only adds up. Any other metric also keeps its latest samples; times are in nanoseconds.
typedef struct lz_metric {
  const char *name;  // Lives as long as the process.
  bool is_counter;
  int64_t count;  // A counter's value, or how many samples there have been. 0 after clearing.
  double total;
  int sample_count;
  lz_metric_sample samples[LZ_METRIC_SAMPLES];  // Oldest first.
} lz_metric;

LZ_API void lz_counter_add(const char *name, int64_t amount);
// Copies metric `index`, or returns false after the last.
LZ_API bool lz_metric_at(int index, lz_metric *out_metric);
LZ_API void lz_metrics_clear(bool counters, bool sampled);

// ---- Where time goes ----
//
// Strings last as long as the process. A line is empty if the host did not know it.

// The clock of the times below: CLOCK_MONOTONIC.
LZ_API int64_t lz_now_ns(void);
// Counts a call of `op` that the host has just computed by itself, and notes the user's line.
LZ_API void lz_fallback_add(const char *op, int64_t start_ns);

typedef enum lz_site_kind {
  LZ_SITE_COMPILE,   // Named for what changed: "shape", "dtype", "operator" and so on.
  LZ_SITE_LOAD,      // The same, for a program that was found on disk.
  LZ_SITE_SYNC,      // A "read" or a "wait".
  LZ_SITE_FALLBACK,  // Named for the operator.
} lz_site_kind;

// A line of the user's code at which the host was held up. These are always collected.
typedef struct lz_site {
  lz_site_kind kind;
  const char *name, *line;
  int64_t count, total_ns;
  char detail[2048];  // Of the latest compile: what changed, and on a second line what to do.
} lz_site;

// Copies site `index`, or returns false after the last.
LZ_API bool lz_site_at(int index, lz_site *out_site);
LZ_API void lz_sites_clear(void);

typedef enum lz_trace_kind {
  LZ_TRACE_RECORD,   // From a step's first operator to its end. `number` counts the operators.
  LZ_TRACE_COMPILE,  // `number` is the program's. The strings are those of its site.
  LZ_TRACE_LOAD,
  LZ_TRACE_EXECUTE,  // `number` is the program's. `detail` has rows of "percent<TAB>operator<TAB>line".
  LZ_TRACE_UPLOAD,   // `number` counts bytes.
  LZ_TRACE_DOWNLOAD,
  LZ_TRACE_WAIT,  // For the device: at a "read", a "wait", or the "queue" being full.
  LZ_TRACE_FALLBACK,
} lz_trace_kind;

typedef struct lz_trace_event {
  lz_trace_kind kind;
  int device;                        // For recording and executing.
  const char *name, *line, *detail;  // Each may be NULL.
  int64_t start_ns, end_ns;
  int64_t number;
  int64_t thread;  // As the operating system numbers it.
} lz_trace_event;

// While enabled, each span is kept when it ends. Half a million can wait to be taken; more are dropped.
LZ_API void lz_trace_enable(bool enabled);
// Moves out the oldest events and returns how many. Also says how many were dropped since the last call.
LZ_API int lz_trace_take(lz_trace_event *out_events, int capacity, int64_t *out_dropped);

#ifdef __cplusplus
}
#endif

#endif  // LAZULI_H_
