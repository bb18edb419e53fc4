// The CPU plugin has no collectives between processes. So each fetches the others' inputs from files, runs
// on all the devices, and keeps its own results. Files are named by device, so a wrong assignment gives wrong
// values.
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "mock.h"

enum { kPollUs = 500, kMostPolls = 240000 };

// How many buffers have gone from one device to another.
static int rounds[kMostDevices][kMostDevices];

static void name_file(int from, int to, int round, char *out_path) {
  snprintf(out_path, kPathBytes, "%s/data-%d-%d-%d", variable("MOCK_TPU_FOLDER"), from, to, round);
}

static PJRT_Error *send_to(int own, int peer, const void *data, size_t size) {
  char draft[kPathBytes], path[kPathBytes];
  name_file(own, peer, -1, draft);
  name_file(own, peer, rounds[own][peer]++, path);
  FILE *file = fopen(draft, "we");
  if (!file) return refuse("cannot write %s", draft);
  size_t written = fwrite(data, 1, size, file);
  return fclose(file) == 0 && written == size && rename(draft, path) == 0 ? NULL
                                                                          : refuse("cannot write %s", path);
}

static PJRT_Error *receive_from(int peer, int own, size_t size, void *out_data) {
  char path[kPathBytes];
  name_file(peer, own, rounds[peer][own]++, path);
  FILE *file = NULL;
  for (int polls = 0; polls < kMostPolls && !(file = fopen(path, "re")); polls++) usleep(kPollUs);
  if (!file) return refuse("device %d did not join device %d", peer, own);
  size_t read = fread(out_data, 1, size, file);
  fclose(file);
  unlink(path);
  return read == size ? NULL : refuse("device %d sent another size", peer);
}

static PJRT_Error *upload_like(PJRT_Buffer *like, const void *data, PJRT_Device *device,
                               PJRT_Buffer **out_buffer) {
  PJRT_Buffer_ElementType_Args type = ARGS(PJRT_Buffer_ElementType, .buffer = like);
  PJRT_Buffer_Dimensions_Args shape = ARGS(PJRT_Buffer_Dimensions, .buffer = like);
  TRY(cpu->PJRT_Buffer_ElementType(&type));
  TRY(cpu->PJRT_Buffer_Dimensions(&shape));
  PJRT_Client_BufferFromHostBuffer_Args upload =
      ARGS(PJRT_Client_BufferFromHostBuffer, .client = cpu_client, .data = data, .type = type.type,
           .dims = shape.dims, .num_dims = shape.num_dims, .device = device);
  TRY(cpu->PJRT_Client_BufferFromHostBuffer(&upload));
  *out_buffer = upload.buffer;
  return cpu->PJRT_Event_Destroy(&ARGS(PJRT_Event_Destroy, .event = upload.done_with_host_buffer));
}

// A run's devices, and for each this process's row of arguments, or -1.
typedef struct members {
  PJRT_Device *const *devices;
  size_t count;
  int rows[kMostDevices];
} members;

static PJRT_Error *download(PJRT_Buffer *buffer, void **out_data, size_t *out_size) {
  PJRT_Buffer_ToHostBuffer_Args copy = ARGS(PJRT_Buffer_ToHostBuffer, .src = buffer);
  TRY(cpu->PJRT_Buffer_ToHostBuffer(&copy));
  *out_size = copy.dst_size;
  *out_data = copy.dst = realloc(*out_data, copy.dst_size + 1);
  TRY(cpu->PJRT_Buffer_ToHostBuffer(&copy));
  TRY(cpu->PJRT_Event_Await(&ARGS(PJRT_Event_Await, .event = copy.event)));
  return cpu->PJRT_Event_Destroy(&ARGS(PJRT_Event_Destroy, .event = copy.event));
}

// Each device sends to every device of another process.
static PJRT_Error *gather_input(const PJRT_LoadedExecutable_Execute_Args *args, const members *all,
                                size_t input, PJRT_Buffer **out_inputs) {
  void *data = NULL;
  size_t size = 0;
  PJRT_Error *error = NULL;
  for (size_t from = 0; !error && from < all->count; from++) {
    if (all->rows[from] < 0) continue;
    out_inputs[from * args->num_args + input] = args->argument_lists[all->rows[from]][input];
    error = download(args->argument_lists[all->rows[from]][input], &data, &size);
    for (size_t to = 0; !error && to < all->count; to++) {
      if (all->rows[to] < 0) error = send_to(id_of(all->devices[from]), id_of(all->devices[to]), data, size);
    }
  }
  for (size_t from = 0; !error && from < all->count; from++) {
    if (all->rows[from] >= 0) continue;
    for (size_t to = 0; !error && to < all->count; to++) {
      if (all->rows[to] >= 0)
        error = receive_from(id_of(all->devices[from]), id_of(all->devices[to]), size, data);
    }
    if (!error)
      error = upload_like(args->argument_lists[0][input], data, all->devices[from],
                          &out_inputs[from * args->num_args + input]);
  }
  free(data);
  return error;
}

// Shows that collectives did not go through the host.
static void note_joining(int own) {
  char path[kPathBytes];
  snprintf(path, sizeof(path), "%s/joined-%d", variable("MOCK_TPU_FOLDER"), own);
  FILE *file = fopen(path, "we");
  if (file) fclose(file);
}

static PJRT_Error *find_members(const PJRT_LoadedExecutable_Execute_Args *args, PJRT_Device *const *own,
                                size_t own_count, members *out_members) {
  PJRT_LoadedExecutable_AddressableDevices_Args assignment =
      ARGS(PJRT_LoadedExecutable_AddressableDevices, .executable = args->executable);
  TRY(cpu->PJRT_LoadedExecutable_AddressableDevices(&assignment));
  *out_members = (members){assignment.addressable_devices, assignment.num_addressable_devices};
  size_t rows = 0;
  for (size_t i = 0; i < out_members->count; i++) {
    out_members->rows[i] = -1;
    for (size_t j = 0; j < own_count; j++) {
      if (own[j] == out_members->devices[i]) out_members->rows[i] = (int)rows++;
    }
  }
  return rows == args->num_devices
             ? NULL
             : refuse("the program is for %zu of this process's devices, not %zu", rows, args->num_devices);
}

static PJRT_Error *count_outputs(PJRT_LoadedExecutable *loaded, size_t *out_count) {
  PJRT_LoadedExecutable_GetExecutable_Args get =
      ARGS(PJRT_LoadedExecutable_GetExecutable, .loaded_executable = loaded);
  TRY(cpu->PJRT_LoadedExecutable_GetExecutable(&get));
  PJRT_Executable_NumOutputs_Args outputs = ARGS(PJRT_Executable_NumOutputs, .executable = get.executable);
  TRY(cpu->PJRT_Executable_NumOutputs(&outputs));
  *out_count = outputs.num_outputs;
  return cpu->PJRT_Executable_Destroy(&ARGS(PJRT_Executable_Destroy, .executable = get.executable));
}

static PJRT_Error *destroy_all(PJRT_Buffer *const *buffers, size_t count) {
  for (size_t i = 0; i < count; i++)
    TRY(cpu->PJRT_Buffer_Destroy(&ARGS(PJRT_Buffer_Destroy, .buffer = buffers[i])));
  return NULL;
}

// `buffers` has room for every device's inputs and outputs.
static PJRT_Error *run_all(PJRT_LoadedExecutable_Execute_Args *args, const members *all, size_t output_count,
                           PJRT_Buffer **buffers) {
  PJRT_Buffer *const *inputs[kMostDevices];
  PJRT_Buffer **outputs[kMostDevices];
  PJRT_Event *done[kMostDevices];
  for (size_t i = 0; i < args->num_args; i++) TRY(gather_input(args, all, i, buffers));
  for (size_t i = 0; i < all->count; i++) {
    inputs[i] = buffers + i * args->num_args;
    outputs[i] = all->rows[i] >= 0 ? args->output_lists[all->rows[i]]
                                   : buffers + all->count * args->num_args + i * output_count;
  }
  TRY(cpu->PJRT_LoadedExecutable_Execute(&ARGS(PJRT_LoadedExecutable_Execute, .executable = args->executable,
                                               .options = args->options, .argument_lists = inputs,
                                               .num_devices = all->count, .num_args = args->num_args,
                                               .output_lists = outputs, .device_complete_events = done)));
  for (size_t i = 0; i < all->count; i++) {
    TRY(cpu->PJRT_Event_Await(&ARGS(PJRT_Event_Await, .event = done[i])));
    if (all->rows[i] >= 0) {
      args->device_complete_events[all->rows[i]] = done[i];
    } else {
      TRY(cpu->PJRT_Event_Destroy(&ARGS(PJRT_Event_Destroy, .event = done[i])));
      TRY(destroy_all(inputs[i], args->num_args));
      TRY(destroy_all(outputs[i], output_count));
    }
  }
  return NULL;
}

PJRT_Error *run_with_other_processes(PJRT_LoadedExecutable_Execute_Args *args, PJRT_Device *const *own,
                                     size_t own_count) {
  note_joining(id_of(own[0]));
  members all;
  size_t output_count = 0;
  TRY(find_members(args, own, own_count, &all));
  TRY(count_outputs(args->executable, &output_count));
  PJRT_Buffer **buffers = calloc(kMostDevices * (args->num_args + output_count) + 1, sizeof(PJRT_Buffer *));
  PJRT_Error *error = run_all(args, &all, output_count, buffers);
  free((void *)buffers);
  return error;
}
