// SORT. Keys become unsigned integers in the same order, which a radix sort takes a byte at a time.
#include "backends/cpu/reference/primitives.h"

enum { SHORT_LINE = 48, RADIX = 256 };

typedef struct {
  uint64_t key;
  int64_t offset;  // Of the element, from the start of its line.
} entry;

typedef struct {
  lz_lines lines;
  lz_dtype dtypes[2];
  const lz_operand *operands;
  void *const *results;
} plan;

LZ_SPECIALIZED void read_keys(int bytes, const plan *p, const char *keys, entry *entries) {
  const lz_dtype dtype = p->dtypes[0];
  const uint64_t top = (uint64_t)1 << (8 * bytes - 1);
  // A sign puts a number lower, and a negative float's other bits count downwards.
  const uint64_t always = lz_dtype_is(dtype, LZ_KIND_SIGNED | LZ_KIND_FLOAT) ? top : 0;
  const uint64_t if_negative = lz_dtype_is(dtype, LZ_KIND_FLOAT) ? top - 1 : 0;
  for (int64_t i = 0, length = p->lines.length, inner = p->lines.inner; i < length; i++) {
    uint64_t bits = 0;
    memcpy(&bits, keys + i * inner * bytes, (size_t)bytes);
    entries[i] = (entry){bits ^ always ^ (if_negative & (0 - (bits >> (8 * bytes - 1)))), i * inner};
  }
}

static void insertion_sort(entry *entries, int64_t count) {
  for (int64_t i = 1; i < count; i++) {
    const entry next = entries[i];
    int64_t at = i;
    for (; at > 0 && entries[at - 1].key > next.key; at--) entries[at] = entries[at - 1];
    entries[at] = next;
  }
}

// Returns whichever of the two arrays ends up sorted.
static entry *radix_sort(entry *entries, entry *spare, int64_t count) {
  uint64_t varying = 0;
  for (int64_t i = 1; i < count; i++) varying |= entries[i].key ^ entries[0].key;
  for (int shift = 0; shift < 64; shift += 8) {
    if ((varying >> shift) % RADIX == 0) continue;
    int64_t starts[RADIX] = {0};
    for (int64_t i = 0; i < count; i++) starts[(entries[i].key >> shift) % RADIX]++;
    for (int64_t digit = 0, total = 0; digit < RADIX; digit++) {
      total += starts[digit];
      starts[digit] = total - starts[digit];
    }
    for (int64_t i = 0; i < count; i++) spare[starts[(entries[i].key >> shift) % RADIX]++] = entries[i];
    entry *sorted = spare;
    spare = entries;
    entries = sorted;
  }
  return entries;
}

static void sort_lines(void *context, int64_t first, int64_t end, void *scratch) {
  const plan *p = context;
  const int64_t length = p->lines.length, inner = p->lines.inner;
  entry few[SHORT_LINE];
  for (int64_t line = first; line < end; line++) {
    const int64_t start = line / inner * length * inner + line % inner;
    const char *keys = lz_at(p->operands[0].data, p->dtypes[0], start);
    entry *entries = length <= SHORT_LINE ? few : scratch;
#define READ(size) read_keys(size < 8 ? size : 8, p, keys, entries)
    LZ_WITH_SIZE(lz_dtype_bytes(p->dtypes[0]), READ)
#undef READ
    if (length <= SHORT_LINE) {
      insertion_sort(entries, length);
    } else {
      entries = radix_sort(entries, entries + length, length);
    }
    for (int which = 0; which < 2; which++) {
      const char *from = lz_at(p->operands[which].data, p->dtypes[which], start);
      char *to = lz_at(p->results[which], p->dtypes[which], start);
#define PERMUTE(size) \
  for (int64_t i = 0; i < length; i++) \
  memcpy(to + i * inner * (size), from + entries[i].offset * (size), size)
      LZ_WITH_SIZE(lz_dtype_bytes(p->dtypes[which]), PERMUTE)
#undef PERMUTE
    }
  }
}

bool lz_evaluate_sort(const lz_cpu *cpu, const lz_node *node, const lz_operand *operands,
                      void *const *results) {
  plan p = {.lines = lz_lines_along(&node->results->type->shape, (int)node->attrs[0]),
            .dtypes = {lz_dtype_of(node->results), lz_dtype_of(node->results + 1)},
            .operands = operands,
            .results = results};
  const int64_t length = p.lines.length;
  return lz_run_ranges(cpu, &(lz_ranges){p.lines.outer * p.lines.inner, 40.0 * (double)length, sort_lines, &p,
                                         length > SHORT_LINE ? 2 * length * (int64_t)sizeof(entry) : 0});
}
