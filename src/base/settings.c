#include "base/settings.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/memory.h"
#include "base/names.h"

const char *lz_setting_text(const char *name) {
  const char *start = getenv(name);
  if (!start) return NULL;
  const char *end = start + strlen(start);
  while (start < end && isspace((unsigned char)*start)) start++;
  while (start < end && isspace((unsigned char)end[-1])) end--;
  if (end - start >= 2 && (*start == '"' || *start == '\'') && end[-1] == *start) start++, end--;
  if (start == end) return NULL;
  char *trimmed = memcpy(lz_alloc((size_t)(end - start) + 1), start, (size_t)(end - start));
  const char *text = lz_name_intern(trimmed);
  free(trimmed);
  return text;
}

lz_status lz_setting_flag(const char *name, bool if_unset, bool *out_is_on) {
  static const struct {
    const char *word;
    bool is_on;
  } kWords[] = {{"1", true},  {"true", true}, {"t", true},      {"yes", true}, {"y", true},
                {"on", true}, {"0", false},   {"false", false}, {"f", false},  {"no", false},
                {"n", false}, {"off", false}, {"none", false}};
  const char *text = lz_setting_text(name);
  *out_is_on = if_unset;
  if (!text) return NULL;
  for (int i = 0; i < LZ_COUNT_OF(kWords); i++) {
    if (strcasecmp(text, kWords[i].word) != 0) continue;
    *out_is_on = kWords[i].is_on;
    return NULL;
  }
  return lz_status_create(LZ_INVALID_ARGUMENT, "%s is '%s', which is neither on nor off: set it to 1 or 0",
                          name, text);
}

bool lz_setting_is_on(const char *name) {
  bool is_on = false;
  lz_status_release(lz_setting_flag(name, false, &is_on));
  return is_on;
}
