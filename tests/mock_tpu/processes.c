// The CPU plugin has no collectives between processes. So each fetches the others' inputs from files, runs
// all the replicas, and keeps its own result. Files are named by device, so a wrong assignment gives wrong
// values.
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "mock.h"

enum { kPollUs = 500, kMostPolls = 240000 };

// How many programs this process has run with each device.
static int rounds[kMostDevices];

static void name_file(int from, int to, int round, char *out_path) {
  snprintf(out_path, kPathBytes, "%s/data-%d-%d-%d", variable("MOCK_TPU_FOLDER"), from, to, round);
}

static PJRT_Error *send_to(int own, int peer, const void *data, size_t size) {
  char draft[kPathBytes], path[kPathBytes];
  name_file(own, peer, -1, draft);
  name_file(own, peer, rounds[peer], path);
  FILE *file = fopen(draft, "we");
  if (!file) return refuse("cannot write %s", draft);
  size_t written = fwrite(data, 1, size, file);
  return fclose(file) == 0 && written == size && rename(draft, path) == 0 ? NULL
                                                                          : refuse("cannot write %s", path);
}

static PJRT_Error *receive_from(int peer, int own, size_t size, void *out_data) {
  char path[kPathBytes];
  name_file(peer, own, rounds[peer]++, path);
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

static PJRT_Error *gather_inputs(PJRT_Buffer *mine, int own, PJRT_Device *const *assignment, size_t count,
                                 PJRT_Buffer **out_inputs) {
  PJRT_Buffer_ToHostBuffer_Args download = ARGS(PJRT_Buffer_ToHostBuffer, .src = mine);
  TRY(cpu->PJRT_Buffer_ToHostBuffer(&download));
  download.dst = malloc(download.dst_size);
  PJRT_Error *error = cpu->PJRT_Buffer_ToHostBuffer(&download);
  if (!error) error = cpu->PJRT_Event_Await(&ARGS(PJRT_Event_Await, .event = download.event));
  for (size_t i = 0; !error && i < count; i++)
    error = send_to(own, id_of(assignment[i]), download.dst, download.dst_size);
  for (size_t i = 0; !error && i < count; i++) {
    error = receive_from(id_of(assignment[i]), own, download.dst_size, download.dst);
    if (!error) error = upload_like(mine, download.dst, assignment[i], &out_inputs[i]);
  }
  free(download.dst);
  return error;
}

// Shows that collectives did not go through the host.
static void note_joining(int own) {
  char path[kPathBytes];
  snprintf(path, sizeof(path), "%s/joined-%d", variable("MOCK_TPU_FOLDER"), own);
  FILE *file = fopen(path, "we");
  if (file) fclose(file);
}

PJRT_Error *run_with_other_processes(PJRT_LoadedExecutable_Execute_Args *args, PJRT_Device *own) {
  note_joining(id_of(own));
  PJRT_LoadedExecutable_AddressableDevices_Args assignment =
      ARGS(PJRT_LoadedExecutable_AddressableDevices, .executable = args->executable);
  TRY(cpu->PJRT_LoadedExecutable_AddressableDevices(&assignment));
  size_t count = assignment.num_addressable_devices, position = 0;
  while (position < count && assignment.addressable_devices[position] != own) position++;
  if (position == count) return refuse("the program is not for device %d", id_of(own));

  PJRT_Buffer *inputs[kMostDevices], *outputs[kMostDevices], **output_rows[kMostDevices];
  PJRT_Buffer *const *input_rows[kMostDevices];
  PJRT_Event *done[kMostDevices];
  TRY(gather_inputs(args->argument_lists[0][0], id_of(own), assignment.addressable_devices, count, inputs));
  for (size_t i = 0; i < count; i++) {
    input_rows[i] = &inputs[i];
    output_rows[i] = &outputs[i];
  }
  TRY(cpu->PJRT_LoadedExecutable_Execute(&ARGS(PJRT_LoadedExecutable_Execute, .executable = args->executable,
                                               .options = args->options, .argument_lists = input_rows,
                                               .num_devices = count, .num_args = 1,
                                               .output_lists = output_rows, .device_complete_events = done)));
  args->output_lists[0][0] = outputs[position];
  args->device_complete_events[0] = done[position];
  for (size_t i = 0; i < count; i++) {
    TRY(cpu->PJRT_Event_Await(&ARGS(PJRT_Event_Await, .event = done[i])));
    TRY(cpu->PJRT_Buffer_Destroy(&ARGS(PJRT_Buffer_Destroy, .buffer = inputs[i])));
    if (i != position) TRY(cpu->PJRT_Buffer_Destroy(&ARGS(PJRT_Buffer_Destroy, .buffer = outputs[i])));
  }
  return NULL;
}
