#include "export/json.h"

#include <stdio.h>
#include <string.h>

// The formula for a size nests twice for each layer that halves it.
enum { kMostDepth = 256, kMostDigits = 18 };

typedef struct parser {
  const char *at, *end;
  lz_arena *arena;
} parser;

// The end reads as NUL, which JSON allows nowhere.
static char peek(const parser *self) { return self->at < self->end ? *self->at : '\0'; }

// A word that the end cuts off is used up, so that the error can say that the text is cut short.
static bool take(parser *self, const char *word) {
  size_t size = strlen(word), present = (size_t)lz_min64((int64_t)size, self->end - self->at);
  if (memcmp(self->at, word, present) != 0) return false;
  self->at += present;
  return present == size;
}

static size_t skip_any(parser *self, const char *characters) {
  const char *start = self->at;
  while (peek(self) && strchr(characters, peek(self))) self->at++;
  return (size_t)(self->at - start);
}

static void skip_space(parser *self) { skip_any(self, " \t\r\n"); }
static size_t skip_digits(parser *self) { return skip_any(self, "0123456789"); }

static bool take_mark(parser *self, const char *mark) {
  skip_space(self);
  return take(self, mark);
}

static bool parse_number(parser *self, lz_json *value) {
  bool is_negative = take(self, "-");
  const char *digits = self->at;
  size_t count = skip_digits(self);
  if (count == 0 || (count > 1 && *digits == '0')) return false;
  if (take(self, ".") && !skip_digits(self)) return false;
  if (take(self, "e") || take(self, "E")) {
    if (!take(self, "-")) take(self, "+");
    if (!skip_digits(self)) return false;
  }
  bool fits = self->at == digits + count;
  for (size_t i = 0; fits && i < count; i++) {
    int digit = is_negative ? '0' - digits[i] : digits[i] - '0';
    fits = !__builtin_mul_overflow(value->number, 10, &value->number) &&
           !__builtin_add_overflow(value->number, digit, &value->number);
  }
  value->kind = !fits ? LZ_JSON_NUMBER : is_negative || count > kMostDigits ? LZ_JSON_INTEGER : LZ_JSON_COUNT;
  return true;
}

// The UTF-16 unit of a \u escape, or 0 if there is none.
static uint32_t parse_unit(parser *self) {
  static const char kDigits[] = "0123456789abcdef";
  uint32_t unit = 0;
  if (!take(self, "\\u")) return 0;
  for (int i = 0; i < 4; i++, self->at++) {
    const char *digit = peek(self) >= '0' ? strchr(kDigits, peek(self) | 0x20) : NULL;
    if (!digit) return 0;
    unit = unit << 4 | (uint32_t)(digit - kDigits);
  }
  return unit;
}

// The code point of an escape, or 0 if it is none that a C string can hold.
static uint32_t parse_escape(parser *self) {
  static const char kLetters[] = "\"\\/bfnrt", kMeanings[] = "\"\\/\b\f\n\r\t";
  for (int i = 0; kLetters[i]; i++) {
    if (take(self, (char[]){'\\', kLetters[i], '\0'})) return (uint32_t)kMeanings[i];
  }
  uint32_t high = parse_unit(self);
  if (high < 0xD800 || high > 0xDFFF) return high;
  uint32_t low = high < 0xDC00 ? parse_unit(self) : 0;
  return low >= 0xDC00 && low <= 0xDFFF ? 0x10000 + ((high - 0xD800) << 10) + (low - 0xDC00) : 0;
}

static char *write_utf8(uint32_t point, char *out) {
  static const uint8_t kLeads[] = {0, 0xC0, 0xE0, 0xF0};
  int more = (point >= 0x80) + (point >= 0x800) + (point >= 0x10000);
  *out++ = (char)(kLeads[more] | point >> 6 * more);
  while (more--) *out++ = (char)(0x80 | (point >> 6 * more & 0x3F));
  return out;
}

static bool parse_string(parser *self, const char **out_string) {
  if (!take_mark(self, "\"")) return false;
  size_t left = (size_t)(self->end - self->at), size = 0;
  while (size < left && self->at[size] != '"') size += self->at[size] == '\\' ? 2 : 1;
  // No escape is shorter than what it stands for.
  char *out = lz_arena_alloc(self->arena, size + 1);
  *out_string = out;
  while (!take(self, "\"")) {
    if ((uint8_t)peek(self) < ' ') return false;
    if (peek(self) == '\\') {
      uint32_t point = parse_escape(self);
      if (!point) return false;
      out = write_utf8(point, out);
    } else {
      *out++ = *self->at++;
    }
  }
  *out = '\0';
  return true;
}

static lz_json *parse_value(parser *self, int depth);

static bool parse_entries(parser *self, lz_json *parent, int depth) {
  bool has_keys = parent->kind == LZ_JSON_OBJECT;
  const char *closing = has_keys ? "}" : "]";
  if (take_mark(self, closing)) return true;
  const lz_json **link = &parent->first;
  do {
    const char *key = NULL;
    if (has_keys && !(parse_string(self, &key) && take_mark(self, ":"))) return false;
    lz_json *entry = parse_value(self, depth + 1);
    if (!entry) return false;
    entry->key = key;
    *link = entry;
    link = &entry->next;
    parent->number++;
  } while (take_mark(self, ","));
  return take_mark(self, closing);
}

static lz_json *parse_value(parser *self, int depth) {
  lz_json *value = lz_arena_alloc(self->arena, sizeof(lz_json));
  *value = (lz_json){LZ_JSON_NULL};
  skip_space(self);
  char first = peek(self);
  if (take(self, "null")) return value;
  if (take(self, "true") || take(self, "false")) {
    *value = (lz_json){LZ_JSON_BOOL, first == 't'};
    return value;
  }
  if (take(self, "[") || take(self, "{")) {
    value->kind = first == '[' ? LZ_JSON_ARRAY : LZ_JSON_OBJECT;
    return depth < kMostDepth && parse_entries(self, value, depth) ? value : NULL;
  }
  if (first != '"') return parse_number(self, value) ? value : NULL;
  value->kind = LZ_JSON_STRING;
  return parse_string(self, &value->string) ? value : NULL;
}

lz_status lz_json_parse(lz_bytes text, lz_arena *arena, const lz_json **out_value) {
  if (text.size == 0) return lz_status_create(LZ_INVALID_ARGUMENT, "it is empty");
  if (text.size > LZ_JSON_MOST_BYTES)
    return lz_status_create(LZ_INVALID_ARGUMENT, "it has over %d MiB of JSON", LZ_JSON_MOST_BYTES >> 20);
  parser self = {text.data, text.data + text.size, arena};
  take(&self, "\xEF\xBB\xBF");  // The byte order mark that some editors add.
  *out_value = parse_value(&self, 0);
  if (*out_value) skip_space(&self);
  if (*out_value && self.at == self.end) return NULL;
  if (self.at == self.end) return lz_status_create(LZ_INVALID_ARGUMENT, "its JSON is cut short");
  return lz_status_create(LZ_INVALID_ARGUMENT, "it is not valid JSON at byte %td", self.at - text.data);
}

// Of members with one key the last counts, as in Python.
const lz_json *lz_json_get(const lz_json *object, const char *key) {
  static const lz_json kAbsent = {LZ_JSON_ABSENT};
  const lz_json *found = &kAbsent;
  for (const lz_json *entry = object->first; entry; entry = entry->next) {
    if (entry->key && strcmp(entry->key, key) == 0) found = entry;
  }
  return found;
}

lz_status lz_json_in_entry(lz_status status, const char *key, int index) {
  if (!status) return NULL;
  char place[32];
  snprintf(place, sizeof(place), "%s[%d]", key, index);
  return lz_status_prefix(status, place);
}
