// The operator table: the rows of all families, as one list.
#include <string.h>

#include "ops/call.h"
#include "ops/quantized.h"

#define LZ_FAMILY(family) extern const lz_op lz_##family##_ops[];
#include "ops/families.h"
#undef LZ_FAMILY

static const lz_op *const kFamilies[] = {
#define LZ_FAMILY(family) lz_##family##_ops,
#include "ops/families.h"
#undef LZ_FAMILY
};

const lz_op *lz_op_at(int index) {
  for (int i = 0; i < LZ_COUNT_OF(kFamilies); i++) {
    for (const lz_op *op = kFamilies[i]; op->name; op++) {
      if (index-- == 0) return op;
    }
  }
  return NULL;
}

static bool has_word(const char *words, const char *word) {
  while (*words) {
    size_t length = strcspn(words, " ");
    if (length == strlen(word) && strncmp(words, word, length) == 0) return true;
    words += length + (words[length] == ' ');
  }
  return false;
}

const lz_op *lz_op_find(const char *name, const char *overload) {
  for (int i = 0; i < LZ_COUNT_OF(kFamilies); i++) {
    for (const lz_op *op = kFamilies[i]; op->name; op++) {
      if (strcmp(op->name, name) == 0 && has_word(op->overloads, overload)) return op;
    }
  }
  return NULL;
}

const char *lz_op_name(const lz_op *op) { return op->name; }

const char *lz_op_overloads(const lz_op *op) { return op->overloads; }

bool lz_op_has_foreach(const lz_op *op) { return op->flags & LZ_OP_FOREACH; }

void lz_runtime_set_int4_layout(int block_cols, bool in_halves) {
  lz_set_host_int4_layout(block_cols, in_halves);
}
