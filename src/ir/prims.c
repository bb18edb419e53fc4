#include "ir/rules.h"

enum { LZ_PRIM_PLAIN = 0 };

#define INFO(NAME, name, hlo_name, rule, kinds, flags) \
  {#name, hlo_name, lz_##rule##_rule, LZ_KIND_##kinds, LZ_PRIM_##flags},
const lz_prim_info lz_prims[LZ_PRIM_COUNT] = {LZ_PRIMS(INFO)};
