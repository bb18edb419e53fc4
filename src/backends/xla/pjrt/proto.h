// Protobuf's wire format. So few fields of XLA's messages are needed that no library is.
#ifndef LZ_BACKENDS_XLA_PJRT_PROTO_H_
#define LZ_BACKENDS_XLA_PJRT_PROTO_H_

#include <stdbool.h>

#include "base/memory.h"

// Zero is empty; free(message.items) ends it.
typedef LZ_LIST(char) lz_message;

// A bare number, as an entry of a packed list.
void lz_message_add_varint(lz_message *message, uint64_t value);
void lz_message_add_number(lz_message *message, unsigned field, uint64_t value);
void lz_message_add_text(lz_message *message, unsigned field, const char *text);
// Also for a packed list. Frees `part`.
void lz_message_add_part(lz_message *message, unsigned field, lz_message part);

// What is left to read of a message or a packed list.
typedef struct lz_reader {
  const char *next, *end;
} lz_reader;

typedef struct lz_field {
  uint64_t id;
  uint64_t number;  // If it is a number.
  lz_reader bytes;  // Of a message, a text or a packed list. For a number, the list of just that.
} lz_field;

// Both return false at the end, and at anything malformed.
bool lz_read_varint(lz_reader *reader, uint64_t *out_value);
bool lz_read_field(lz_reader *reader, lz_field *out_field);
// The first field with that id, or one that is zero.
lz_field lz_find_field(lz_reader message, uint64_t id);

#endif  // LZ_BACKENDS_XLA_PJRT_PROTO_H_
