// The kernels as XLA FFI handlers: unpacks a call frame, and lends XLA's thread pool to the kernel.
#include <sched.h>
#include <stdatomic.h>

#include "backends/cpu/kernels.h"
#include "backends/cpu/kernels/calls.h"
#include "xla/ffi/api/c_api.h"

// XLA has a thread for each device even when there are fewer cores, and more workers than cores only wait.
static atomic_int usable_cores = CPU_SETSIZE;

static XLA_FFI_Error *fail(const XLA_FFI_CallFrame *frame, XLA_FFI_Error_Code code, const char *message) {
  struct XLA_FFI_Error_Create_Args args = {XLA_FFI_Error_Create_Args_STRUCT_SIZE, NULL, message, code};
  return frame->api->XLA_FFI_Error_Create(&args);
}

// Consumes the error.
static bool succeeded(const XLA_FFI_CallFrame *frame, XLA_FFI_Error *error) {
  struct XLA_FFI_Error_Destroy_Args args = {XLA_FFI_Error_Destroy_Args_STRUCT_SIZE, NULL, error};
  if (error) frame->api->XLA_FFI_Error_Destroy(&args);
  return !error;
}

static bool schedule(void *pool, void (*run)(void *), void *argument) {
  const XLA_FFI_CallFrame *frame = pool;
  struct XLA_FFI_ThreadPool_Schedule_Args args = {XLA_FFI_ThreadPool_Schedule_Args_STRUCT_SIZE, NULL,
                                                  frame->ctx, run, argument};
  return succeeded(frame, frame->api->XLA_FFI_ThreadPool_Schedule(&args));
}

static int64_t thread_count(const XLA_FFI_CallFrame *frame) {
  int64_t threads = 1;
  struct XLA_FFI_ThreadPool_NumThreads_Args args = {XLA_FFI_ThreadPool_NumThreads_Args_STRUCT_SIZE, NULL,
                                                    frame->ctx, &threads};
  if (!succeeded(frame, frame->api->XLA_FFI_ThreadPool_NumThreads(&args))) return 1;
  return lz_max64(1, lz_min64(threads, usable_cores));
}

// Version 0.1 is what every plugin accepts, so fields that later versions added are left alone.
static bool answer_metadata(const XLA_FFI_CallFrame *frame) {
  if (!frame->extension_start || frame->extension_start->type != XLA_FFI_Extension_Metadata) return false;
  struct XLA_FFI_Metadata *metadata = ((struct XLA_FFI_Metadata_Extension *)frame->extension_start)->metadata;
  metadata->api_version = (struct XLA_FFI_Api_Version){XLA_FFI_Api_Version_STRUCT_SIZE, NULL, 0, 1};
  metadata->traits = 0;
  return true;
}

static const void *params_of(const XLA_FFI_CallFrame *frame, lz_kernel_call call) {
  if (frame->attrs.size != 1 || frame->attrs.types[0] != XLA_FFI_AttrType_ARRAY) return NULL;
  const XLA_FFI_Array *params = frame->attrs.attrs[0];
  const size_t bytes = params->size * sizeof(int64_t);
  if (params->dtype != XLA_FFI_DataType_S64 || bytes < lz_kernel_calls[call].param_bytes) return NULL;
  return bytes == lz_kernel_call_param_bytes(call, params->data) ? params->data : NULL;
}

static XLA_FFI_Error *handle(lz_kernel_call call, XLA_FFI_CallFrame *frame) {
  if (answer_metadata(frame)) return NULL;
  const void *params = params_of(frame, call);
  if (!params || frame->args.size > LZ_CALL_MAX_OPERANDS || frame->rets.size > LZ_CALL_MAX_RESULTS) {
    return fail(frame, XLA_FFI_Error_Code_INVALID_ARGUMENT,
                "a CPU kernel was called by a program of another Lazuli version");
  }
  lz_call_buffers buffers = {0};
  for (int64_t i = 0; i < frame->args.size; i++)
    buffers.operands[i] = ((struct XLA_FFI_Buffer *)frame->args.args[i])->data;
  for (int64_t i = 0; i < frame->rets.size; i++)
    buffers.results[i] = ((struct XLA_FFI_Buffer *)frame->rets.rets[i])->data;
  const lz_cpu cpu = {lz_simd_supported(0), thread_count(frame), schedule, frame};
  if (lz_kernel_call_run(call, &cpu, params, &buffers)) return NULL;
  return fail(frame, XLA_FFI_Error_Code_RESOURCE_EXHAUSTED, "out of memory for a CPU kernel's scratch");
}

// A handler is not told its own name.
#define DEFINE_HANDLER(NAME, name, ...) \
  static XLA_FFI_Error *handle_##name(XLA_FFI_CallFrame *frame) { return handle(LZ_CALL_##NAME, frame); }
LZ_KERNEL_CALLS(DEFINE_HANDLER)

lz_status lz_kernels_register(lz_client *client) {
#define NAME_HANDLER(NAME, name, ...) handle_##name,
  static XLA_FFI_Handler *const handlers[LZ_CALL_COUNT] = {LZ_KERNEL_CALLS(NAME_HANDLER)};
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) == 0) usable_cores = CPU_COUNT(&cores);
  for (int call = 0; call < LZ_CALL_COUNT; call++) {
    LZ_TRY(lz_client_register_handler(client, lz_kernel_calls[call].name, (void *)handlers[call]));
  }
  return NULL;
}
