#include <stdlib.h>
#include <string.h>

#include "backends/xla/pjrt/api.h"
#include "backends/xla/pjrt/options.h"

void lz_describe_program(const char *text, PJRT_Program *out_program) {
  out_program->code = (char *)text;
  out_program->code_size = strlen(text);
  out_program->format = "mlir";
  out_program->format_size = strlen("mlir");
}

lz_status lz_executable_compile(lz_client *client, const char *text, const lz_build_options *build,
                                lz_pjrt_executable **out_executable) {
  lz_message options = lz_compile_options(client, build);
  LZ_PJRT_ARGS(PJRT_Program, program);
  lz_describe_program(text, program);
  LZ_PJRT_ARGS(PJRT_Client_Compile_Args, compile);
  compile->client = client->handle;
  compile->program = program;
  compile->compile_options = options.items;
  compile->compile_options_size = (size_t)options.count;
  lz_status status = LZ_PJRT_CALL(client, PJRT_Client_Compile, compile);
  free(options.items);
  if (!status) *out_executable = compile->executable;
  return status;
}

lz_status lz_executable_launch(lz_client *client, lz_pjrt_executable *executable, int device,
                               lz_pjrt_buffer *const *inputs, int input_count, lz_pjrt_buffer **out_outputs,
                               lz_event **out_done) {
  LZ_PJRT_ARGS(PJRT_ExecuteOptions, options);
  LZ_PJRT_ARGS(PJRT_LoadedExecutable_Execute_Args, execute);
  execute->executable = executable;
  execute->options = options;
  execute->execute_device = client->devices[device];
  execute->num_devices = 1;
  execute->num_args = (size_t)input_count;
  execute->argument_lists = &inputs;
  execute->output_lists = &out_outputs;
  execute->device_complete_events = out_done;
  return LZ_PJRT_CALL(client, PJRT_LoadedExecutable_Execute, execute);
}

// One call, so that XLA starts all devices together: launched one by one, they can wait for each other
// forever.
lz_status lz_executable_launch_all(lz_client *client, lz_pjrt_executable *executable, int count,
                                   lz_pjrt_buffer *const *inputs, int input_count,
                                   lz_pjrt_buffer **out_outputs, int output_count, lz_event **out_done) {
  lz_pjrt_buffer *const *input_rows[LZ_MAX_DEVICES];
  lz_pjrt_buffer **output_rows[LZ_MAX_DEVICES];
  for (int i = 0; i < count; i++) {
    input_rows[i] = inputs + i * input_count;
    output_rows[i] = out_outputs + i * output_count;
  }
  LZ_PJRT_ARGS(PJRT_ExecuteOptions, options);
  LZ_PJRT_ARGS(PJRT_LoadedExecutable_Execute_Args, execute);
  execute->executable = executable;
  execute->options = options;
  execute->num_devices = (size_t)count;
  execute->num_args = (size_t)input_count;
  execute->argument_lists = input_rows;
  execute->output_lists = output_rows;
  execute->device_complete_events = out_done;
  return LZ_PJRT_CALL(client, PJRT_LoadedExecutable_Execute, execute);
}

lz_status lz_client_measure(const lz_client *client, PJRT_Executable *executable,
                            lz_program_memory *out_memory) {
  LZ_PJRT_ARGS(PJRT_Executable_GetCompiledMemoryStats_Args, stats);
  LZ_PJRT_ARGS(PJRT_Executable_Destroy_Args, destroy);
  stats->executable = destroy->executable = executable;
  lz_status status = LZ_PJRT_CALL(client, PJRT_Executable_GetCompiledMemoryStats, stats);
  lz_status_release(LZ_PJRT_CALL(client, PJRT_Executable_Destroy, destroy));
  *out_memory = (lz_program_memory){stats->argument_size_in_bytes, stats->output_size_in_bytes,
                                    stats->alias_size_in_bytes, stats->temp_size_in_bytes,
                                    stats->generated_code_size_in_bytes};
  return lz_status_prefix(status, "it compiled, but its memory is unknown");
}

lz_status lz_executable_memory(lz_client *client, lz_pjrt_executable *executable,
                               lz_program_memory *out_memory) {
  LZ_PJRT_ARGS(PJRT_LoadedExecutable_GetExecutable_Args, get);
  get->loaded_executable = executable;
  LZ_TRY(LZ_PJRT_CALL(client, PJRT_LoadedExecutable_GetExecutable, get));
  return lz_client_measure(client, get->executable, out_memory);
}

void lz_executable_release(lz_client *client, lz_pjrt_executable *executable) {
  if (!executable) return;
  LZ_PJRT_ARGS(PJRT_LoadedExecutable_Destroy_Args, destroy);
  destroy->executable = executable;
  lz_status_release(LZ_PJRT_CALL(client, PJRT_LoadedExecutable_Destroy, destroy));
}

// A program for some of a TPU's chips runs as it was compiled. But its bytes lack its place among the chips,
// so once it is loaded it halts a core, unless that place is the first chip's.
bool lz_client_can_reload(const lz_client *client, const lz_device_assignment *assignment) {
  int all = client->process_count ? client->process_count : client->device_count;
  if (client->cluster.count) all = client->cluster.count;
  return !lz_client_is_tpu(client) || assignment->count == 0 || assignment->count == all;
}

lz_status lz_executable_serialize(lz_client *client, lz_pjrt_executable *executable,
                                  lz_serialized *out_serialized) {
  LZ_PJRT_ARGS(PJRT_LoadedExecutable_GetExecutable_Args, get);
  LZ_PJRT_ARGS(PJRT_Executable_Serialize_Args, serialize);
  LZ_PJRT_ARGS(PJRT_Executable_Destroy_Args, destroy);
  get->loaded_executable = executable;
  LZ_TRY(LZ_PJRT_CALL(client, PJRT_LoadedExecutable_GetExecutable, get));
  serialize->executable = destroy->executable = get->executable;
  lz_status status = LZ_PJRT_CALL(client, PJRT_Executable_Serialize, serialize);
  lz_status_release(LZ_PJRT_CALL(client, PJRT_Executable_Destroy, destroy));
  if (status) return status;
  *out_serialized =
      (lz_serialized){serialize->serialized_bytes, serialize->serialized_bytes_size,
                      serialize->serialized_executable, serialize->serialized_executable_deleter};
  return NULL;
}

void lz_serialized_release(lz_serialized *serialized) {
  if (serialized->release) serialized->release(serialized->owner);
}

lz_status lz_executable_load(lz_client *client, const char *bytes, size_t size,
                             lz_pjrt_executable **out_executable) {
  LZ_PJRT_ARGS(PJRT_Executable_DeserializeAndLoad_Args, load);
  load->client = client->handle;
  load->serialized_executable = bytes;
  load->serialized_executable_size = size;
  LZ_TRY(LZ_PJRT_CALL(client, PJRT_Executable_DeserializeAndLoad, load));
  *out_executable = load->loaded_executable;
  return NULL;
}
