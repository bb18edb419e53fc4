// What a plugin says of a device, as JSON.
#include <inttypes.h>
#include <math.h>

#include "backends/xla/pjrt/api.h"
#include "base/text.h"

static void add_string(lz_text *json, const char *text, size_t size) {
  lz_text_add(json, "\"");
  for (size_t i = 0; i < size; i++) {
    const unsigned char letter = (unsigned char)text[i];
    const bool is_plain = letter >= ' ' && letter != '"' && letter != '\\';
    lz_text_add(json, is_plain ? "%c" : "\\u%04x", letter);
  }
  lz_text_add(json, "\"");
}

static void add_value(lz_text *json, const PJRT_NamedValue *value) {
  if (value->type == PJRT_NamedValue_kString) {
    add_string(json, value->string_value, value->value_size);
  } else if (value->type == PJRT_NamedValue_kInt64) {
    lz_text_add(json, "%" PRId64, value->int64_value);
  } else if (value->type == PJRT_NamedValue_kInt64List) {
    lz_text_add(json, "[");
    lz_text_add_ints(json, value->int64_array_value, (int)value->value_size);
    lz_text_add(json, "]");
  } else if (value->type == PJRT_NamedValue_kFloat && isfinite(value->float_value)) {
    lz_text_add(json, "%.9g", (double)value->float_value);
  } else {
    lz_text_add(json, "%s",
                value->type != PJRT_NamedValue_kBool ? "null"
                : value->bool_value                  ? "true"
                                                     : "false");
  }
}

lz_status lz_client_attributes(const lz_client *client, int global_number, char **out_json) {
  LZ_PJRT_ARGS(PJRT_Device_GetDescription_Args, description);
  LZ_PJRT_ARGS(PJRT_DeviceDescription_Attributes_Args, all);
  const int id = (client->cluster.count ? client->cluster_ids : client->device_ids)[global_number];
  LZ_TRY(lz_client_find_device(client, id, &description->device));
  LZ_TRY(LZ_PJRT_CALL(client, PJRT_Device_GetDescription, description));
  all->device_description = description->device_description;
  LZ_TRY(LZ_PJRT_CALL(client, PJRT_DeviceDescription_Attributes, all));
  lz_text json = {0};
  lz_text_add(&json, "{");
  for (size_t i = 0; i < all->num_attributes; i++) {
    if (i) lz_text_add(&json, ", ");
    add_string(&json, all->attributes[i].name, all->attributes[i].name_size);
    lz_text_add(&json, ": ");
    add_value(&json, &all->attributes[i]);
  }
  lz_text_add(&json, "}");
  *out_json = json.items;
  return NULL;
}
