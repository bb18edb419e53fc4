// Numbering the processes of a plugin that has found them by itself, and their devices.
#include "backends/xla/pjrt/api.h"

int lz_client_device_id(const lz_client *client, int device) { return client->device_ids[device]; }

int lz_client_member_id(const lz_client *client, const lz_device_assignment *assignment, int member) {
  if (assignment->spans_processes && assignment->is_partitioned)
    return client->cluster_ids[assignment->devices[member]];
  return (assignment->spans_processes ? client->process_device_ids
                                      : client->device_ids)[assignment->devices[member]];
}

lz_status lz_client_find_device(const lz_client *client, int id, PJRT_Device **out_device) {
  LZ_PJRT_ARGS(PJRT_Client_LookupDevice_Args, lookup);
  lookup->client = client->handle;
  lookup->id = id;
  LZ_TRY(LZ_PJRT_CALL(client, PJRT_Client_LookupDevice, lookup));
  *out_device = lookup->device;
  return NULL;
}

static lz_status require_reachable(const lz_client *client, int process, int device_id) {
  lz_status refusal = lz_client_find_device(client, device_id, &(PJRT_Device *){NULL});
  if (!refusal) return NULL;
  lz_status_release(refusal);
  return lz_status_create(LZ_UNAVAILABLE, "process %d has device %d, which this one cannot reach", process,
                          device_id);
}

lz_status lz_client_join(lz_client *client, const int *device_ids, int count) {
  if (client->process_count) return lz_status_create(LZ_INVALID_ARGUMENT, "this process has joined already");
  if (count > LZ_MAX_DEVICES)
    return lz_status_create(LZ_INVALID_ARGUMENT, "a job has at most %d processes, not %d", LZ_MAX_DEVICES,
                            count);
  int own = -1;
  for (int i = 0; i < count; i++) {
    for (int j = 0; j < i; j++) {
      if (device_ids[j] != device_ids[i]) continue;
      return lz_status_create(LZ_UNAVAILABLE, "processes %d and %d both have device %d", j, i, device_ids[i]);
    }
    LZ_TRY(require_reachable(client, i, device_ids[i]));
    if (device_ids[i] == client->device_ids[0]) own = i;
    client->process_device_ids[i] = device_ids[i];
  }
  if (own < 0) return lz_status_create(LZ_INVALID_ARGUMENT, "this process's device is not listed");
  client->process_index = own;
  client->process_count = count;
  return NULL;
}

lz_status lz_client_span(lz_client *client, const int *device_ids, const int *processes, int count,
                         const lz_cluster **out_cluster) {
  if (client->cluster.count) return lz_status_create(LZ_INVALID_ARGUMENT, "SPMD spans the processes already");
  if (count > LZ_MAX_DEVICES)
    return lz_status_create(LZ_UNIMPLEMENTED, "a mesh has at most %d devices, not %d", LZ_MAX_DEVICES, count);
  lz_cluster cluster = {count};
  int own_count = 0;
  for (int i = 0; i < count; i++) {
    if (processes[i] < 0 || processes[i] >= count)
      return lz_status_create(LZ_INVALID_ARGUMENT, "%d devices cannot have a process %d", count,
                              processes[i]);
    LZ_TRY(require_reachable(client, processes[i], device_ids[i]));
    int number = 0;
    for (int j = 0; j < count; j++) {
      number += device_ids[j] < device_ids[i];
      if (j >= i || device_ids[j] != device_ids[i]) continue;
      return lz_status_create(LZ_UNAVAILABLE,
                              "processes %d and %d both have device %d, so their plugins are not joined",
                              processes[j], processes[i], device_ids[i]);
    }
    client->cluster_ids[number] = device_ids[i];
    cluster.process_of[number] = processes[i];
    if (processes[i] >= cluster.process_count) cluster.process_count = processes[i] + 1;
    for (int own = 0; own < client->device_count; own++) {
      if (client->device_ids[own] != device_ids[i]) continue;
      cluster.number_of_local[own] = number;
      own_count++;
    }
  }
  if (own_count != client->device_count)
    return lz_status_create(LZ_INVALID_ARGUMENT, "not all of this process's devices are listed");
  client->cluster = cluster;
  *out_cluster = &client->cluster;
  return NULL;
}
