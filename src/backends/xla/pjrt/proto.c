#include "backends/xla/pjrt/proto.h"

#include <stdlib.h>
#include <string.h>

enum { kVarintWire = 0, kFixed64Wire = 1, kBytesWire = 2, kFixed32Wire = 5 };

void lz_message_add_varint(lz_message *message, uint64_t value) {
  do {
    LZ_PUSH(*message, (char)((value & 0x7f) | (value > 0x7f ? 0x80 : 0)));
    value >>= 7;
  } while (value);
}

void lz_message_add_number(lz_message *message, unsigned field, uint64_t value) {
  lz_message_add_varint(message, field << 3 | kVarintWire);
  lz_message_add_varint(message, value);
}

static void add_bytes(lz_message *message, unsigned field, const char *bytes, size_t size) {
  lz_message_add_varint(message, field << 3 | kBytesWire);
  lz_message_add_varint(message, size);
  for (size_t i = 0; i < size; i++) LZ_PUSH(*message, bytes[i]);
}

void lz_message_add_text(lz_message *message, unsigned field, const char *text) {
  add_bytes(message, field, text, strlen(text));
}

void lz_message_add_part(lz_message *message, unsigned field, lz_message part) {
  add_bytes(message, field, part.items, (size_t)part.count);
  free(part.items);
}

bool lz_read_varint(lz_reader *reader, uint64_t *out_value) {
  *out_value = 0;
  for (int shift = 0; shift < 64 && reader->next != reader->end; shift += 7) {
    uint8_t byte = (uint8_t)*reader->next++;
    *out_value |= (uint64_t)(byte & 0x7f) << shift;
    if (byte < 0x80) return true;
  }
  return false;
}

bool lz_read_field(lz_reader *reader, lz_field *out_field) {
  uint64_t tag = 0, size = 0;
  if (!lz_read_varint(reader, &tag)) return false;
  *out_field = (lz_field){tag >> 3, .bytes.next = reader->next};
  switch (tag & 7) {
    case kVarintWire:
      if (!lz_read_varint(reader, &out_field->number)) return false;
      break;
    case kBytesWire:
      if (!lz_read_varint(reader, &size)) return false;
      out_field->bytes.next = reader->next;
      break;
    case kFixed64Wire: size = 8; break;
    case kFixed32Wire: size = 4; break;
    default: return false;
  }
  if (size > (uint64_t)(reader->end - reader->next)) return false;
  out_field->bytes.end = reader->next += size;
  return true;
}

lz_field lz_find_field(lz_reader message, uint64_t id) {
  for (lz_field field; lz_read_field(&message, &field);) {
    if (field.id == id) return field;
  }
  return (lz_field){0};
}
