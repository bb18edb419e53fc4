// Numbering the processes of a plugin that has found them by itself.
#include "backends/xla/pjrt/api.h"

int lz_client_device_id(const lz_client *client, int device) { return client->device_ids[device]; }

int lz_client_member_id(const lz_client *client, const lz_device_assignment *assignment, int member) {
  return (assignment->spans_processes ? client->process_device_ids
                                      : client->device_ids)[assignment->devices[member]];
}

static lz_status require_reachable(const lz_client *client, int process, int device_id) {
  LZ_PJRT_ARGS(PJRT_Client_LookupDevice_Args, lookup);
  lookup->client = client->handle;
  lookup->id = device_id;
  lz_status refusal = LZ_PJRT_CALL(client, PJRT_Client_LookupDevice, lookup);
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
