#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "backends/xla/pjrt/api.h"

lz_status lz_client_status(const lz_client *client, PJRT_Error *error) {
  if (!error) return NULL;
  LZ_PJRT_ARGS(PJRT_Error_Message_Args, text);
  LZ_PJRT_ARGS(PJRT_Error_GetCode_Args, code);
  LZ_PJRT_ARGS(PJRT_Error_Destroy_Args, destroy);
  text->error = code->error = destroy->error = error;
  client->api->PJRT_Error_Message(text);
  bool out_of_memory =
      !client->api->PJRT_Error_GetCode(code) && code->code == PJRT_Error_Code_RESOURCE_EXHAUSTED;
  // An allocation that fails while a run is dispatched comes back as an internal error.
  out_of_memory |=
      memmem(text->message, text->message_size, "Out of memory", strlen("Out of memory")) != NULL;
  lz_status status = lz_status_create(out_of_memory ? LZ_OUT_OF_MEMORY : LZ_INTERNAL, "%.*s",
                                      (int)text->message_size, text->message);
  client->api->PJRT_Error_Destroy(destroy);
  return status;
}

int lz_client_device_count(const lz_client *client) { return client->device_count; }

const char *lz_client_platform(const lz_client *client) { return client->platform; }

bool lz_client_is_cpu(const lz_client *client) { return strcmp(client->platform, "cpu") == 0; }

bool lz_client_is_cuda(const lz_client *client) { return strcmp(client->platform, "cuda") == 0; }

bool lz_client_is_tpu(const lz_client *client) { return strcmp(client->platform, "tpu") == 0; }

static int compute_capability_of(const lz_client *client, PJRT_Device *device) {
  static const char kName[] = "compute_capability";
  LZ_PJRT_ARGS(PJRT_Device_GetDescription_Args, description);
  LZ_PJRT_ARGS(PJRT_DeviceDescription_Attributes_Args, all);
  description->device = device;
  lz_status status = LZ_PJRT_CALL(client, PJRT_Device_GetDescription, description);
  all->device_description = description->device_description;
  if (!status) status = LZ_PJRT_CALL(client, PJRT_DeviceDescription_Attributes, all);
  lz_status_release(status);
  for (size_t i = 0; i < all->num_attributes; i++) {
    const PJRT_NamedValue *found = &all->attributes[i];
    if (found->type != PJRT_NamedValue_kString || found->name_size != strlen(kName) ||
        memcmp(found->name, kName, found->name_size) != 0)
      continue;
    char text[16], *rest = NULL;  // Such as "9.0a".
    snprintf(text, sizeof(text), "%.*s", (int)found->value_size, found->string_value);
    long major = strtol(text, &rest, 10);
    return (int)(10 * major + (*rest == '.' ? strtol(rest + 1, NULL, 10) : 0));
  }
  return 0;
}

int lz_client_compute_capability(const lz_client *client) {
  int lowest = 0;
  for (int i = 0; lz_client_is_cuda(client) && i < client->device_count; i++) {
    int own = compute_capability_of(client, client->devices[i]);
    if (i == 0 || own < lowest) lowest = own;
  }
  return lowest;
}

lz_status lz_client_check_platform(const lz_client *client, const char *expected) {
  if (!*expected || strcmp(client->platform, expected) == 0) return NULL;
  // Another plugin's name for itself need not be the one that its users know.
  bool is_known =
      strcmp(expected, "cpu") == 0 || strcmp(expected, "cuda") == 0 || strcmp(expected, "tpu") == 0;
  if (!is_known && !lz_client_is_cpu(client)) return NULL;
  return lz_status_create(LZ_UNAVAILABLE, "the device asked for is '%s', but the plugin is for '%s'",
                          expected, client->platform);
}

int lz_client_process_count(const lz_client *client) { return client->process_count; }

int lz_client_process_index(const lz_client *client) { return client->process_index; }

lz_status lz_client_hardware_id(const lz_client *client, int device, int *out_id) {
  LZ_PJRT_ARGS(PJRT_Device_LocalHardwareId_Args, id);
  id->device = client->devices[device];
  LZ_TRY(LZ_PJRT_CALL(client, PJRT_Device_LocalHardwareId, id));
  *out_id = id->local_hardware_id;
  return NULL;
}

lz_status lz_client_memory_use(const lz_client *client, int device, lz_memory_use *out_use) {
  LZ_PJRT_ARGS(PJRT_Device_MemoryStats_Args, stats);
  stats->device = client->devices[device];
  LZ_TRY(LZ_PJRT_CALL(client, PJRT_Device_MemoryStats, stats));
  *out_use = (lz_memory_use){stats->bytes_in_use, stats->peak_bytes_in_use, stats->bytes_limit};
  return NULL;
}

lz_pool lz_client_pool(const lz_client *client, int device) {
  LZ_PJRT_ARGS(PJRT_Device_MemoryStats_Args, stats);
  stats->device = client->devices[device];
  lz_status_release(LZ_PJRT_CALL(client, PJRT_Device_MemoryStats, stats));
  return (lz_pool){stats->bytes_in_use, stats->pool_bytes_is_set ? stats->pool_bytes : stats->bytes_in_use,
                   stats->bytes_limit_is_set ? stats->bytes_limit : 0};
}

lz_status lz_client_device_kind(const lz_client *client, int device, const char **out_text,
                                size_t *out_size) {
  LZ_PJRT_ARGS(PJRT_Device_GetDescription_Args, description);
  LZ_PJRT_ARGS(PJRT_DeviceDescription_Kind_Args, kind);
  description->device = client->devices[device];
  LZ_TRY(LZ_PJRT_CALL(client, PJRT_Device_GetDescription, description));
  kind->device_description = description->device_description;
  LZ_TRY(LZ_PJRT_CALL(client, PJRT_DeviceDescription_Kind, kind));
  *out_text = kind->device_kind;
  *out_size = kind->device_kind_size;
  return NULL;
}

const PJRT_Extension_Base *lz_client_extension(const lz_client *client, PJRT_Extension_Type type) {
  const PJRT_Extension_Base *extension = client->api->extension_start;
  while (extension && extension->type != type) extension = extension->next;
  return extension;
}

lz_status lz_event_consume(lz_client *client, lz_event *event) {
  LZ_PJRT_ARGS(PJRT_Event_Await_Args, await);
  LZ_PJRT_ARGS(PJRT_Event_Destroy_Args, destroy);
  await->event = destroy->event = event;
  lz_status status = LZ_PJRT_CALL(client, PJRT_Event_Await, await);
  lz_status_release(LZ_PJRT_CALL(client, PJRT_Event_Destroy, destroy));
  return status;
}

lz_status lz_events_consume(lz_client *client, lz_event *const *events, int count) {
  lz_status first = NULL;
  for (int i = 0; i < count; i++) {
    lz_status status = lz_event_consume(client, events[i]);
    if (first) {
      lz_status_release(status);
    } else {
      first = status;
    }
  }
  return first;
}
