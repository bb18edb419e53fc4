#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "mock.h"

enum { kWireTypeMask = 7, kLengthDelimited = 2, kVarintBits = 7, kVarintMore = 0x80 };

// An override without which the CPU's maximum would drop NaN. The closing NUL is its value.
static const char kKeepNan[] = "\x3a\x21\x0a\x1bxla_cpu_enable_fast_min_max\x12\x02\x10";

static uint64_t take_varint(const char **next) {
  uint64_t number = 0;
  for (int shift = 0;; shift += kVarintBits) {
    uint8_t byte = (uint8_t) * (*next)++;
    number |= (uint64_t)(byte & ~kVarintMore) << shift;
    if (!(byte & kVarintMore)) return number;
  }
}

// Drops the GPU's flags, some of which are newer than the CPU plugin.
char *options_for_cpu(const char *options, size_t size, size_t *out_size) {
  char *kept = malloc(size + sizeof(kKeepNan)), *end = kept;
  for (const char *next = options; next < options + size;) {
    const char *field = next;
    uint64_t tag = take_varint(&next), number = take_varint(&next);
    if ((tag & kWireTypeMask) == kLengthDelimited) next += number;
    size_t length = (size_t)(next - field);
    if (!is_gpu() || !memmem(field, length, "xla_gpu_", strlen("xla_gpu_")))
      end = mempcpy(end, field, length);
  }
  *out_size = (size_t)((char *)mempcpy(end, kKeepNan, sizeof(kKeepNan)) - kept);
  return kept;
}
