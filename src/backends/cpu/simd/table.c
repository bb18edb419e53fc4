// Gathers one width's routines into its `lz_simd`.
#include "backends/cpu/simd/vec.h"

#define QUOTE_(name) #name
#define QUOTE(name) QUOTE_(name)
#define ENTRY(result, routine, args) .routine = LZ_SIMD(routine),

extern const lz_simd LZ_SIMD(table);
const lz_simd LZ_SIMD(table) = {.name = QUOTE(LZ_SIMD_NAME),
                                .lanes = LZ_LANES,
                                .panel = LZ_PANEL,
                                .bytes_in_word = 2,
                                LZ_SIMD_ROUTINES(ENTRY)};
