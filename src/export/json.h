// Reads JSON, for manifests, calls and the headers of safetensors files.
#ifndef LZ_EXPORT_JSON_H_
#define LZ_EXPORT_JSON_H_

#include "base/memory.h"
#include "base/status.h"

enum { LZ_JSON_MOST_BYTES = 32 << 20 };

typedef enum lz_json_kind {
  LZ_JSON_ABSENT,
  LZ_JSON_NULL,
  LZ_JSON_BOOL,
  LZ_JSON_COUNT,    // A whole number from 0 to 10^18 - 1.
  LZ_JSON_INTEGER,  // Any other that fits 64 bits.
  LZ_JSON_NUMBER,   // Any other. Its value is not kept.
  LZ_JSON_STRING,
  LZ_JSON_ARRAY,
  LZ_JSON_OBJECT,
} lz_json_kind;

typedef struct lz_json {
  lz_json_kind kind;
  int64_t number;  // A bool's or a whole number's value, or how many entries an array or an object has.
  const char *string, *key;
  const struct lz_json *first, *next;
} lz_json;

// The values live in the arena, and do not point into `text`.
LZ_MUST_USE lz_status lz_json_parse(lz_bytes text, lz_arena *arena, const lz_json **out_value);
// Never NULL: the member of anything that lacks it is absent.
const lz_json *lz_json_get(const lz_json *object, const char *key);
// As lz_status_prefix, with "key[index]".
LZ_MUST_USE lz_status lz_json_in_entry(lz_status status, const char *key, int index);

#endif  // LZ_EXPORT_JSON_H_
