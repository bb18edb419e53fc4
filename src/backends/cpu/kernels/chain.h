// A *chain* is a few stages that each work on the same rows independently: fusions and sums, or loops of the
// plain evaluator. It takes a strip of rows through all of them while that is in cache, and what only its own
// stages read is never stored.
#ifndef LZ_BACKENDS_CPU_KERNELS_CHAIN_H_
#define LZ_BACKENDS_CPU_KERNELS_CHAIN_H_

#include "backends/cpu/kernels/cpu.h"

enum {
  LZ_CHAIN_MAX_STAGES = 24,
  LZ_CHAIN_MAX_ARRAYS = 32,
  LZ_CHAIN_MAX_WORDS = 768,  // Of its stages' parameters.
};

typedef enum {
  LZ_STAGE_FUSION,       // With an lz_fusion.
  LZ_STAGE_ROW_REDUCE,   // With an lz_reduction of the whole array, as is the next.
  LZ_STAGE_COLUMN_SUMS,  // Its result has a row for each task.
  LZ_STAGE_LOOP,         // With an lz_chain_loop; there each element is a row.
} lz_stage_kind;

typedef struct {
  int64_t index, dtype;  // For lz_loop_of; or LZ_CHAIN_SELECT, and the result's dtype.
} lz_chain_loop;

enum { LZ_CHAIN_SELECT = -1 };

typedef struct {
  _Alignas(int64_t) uint8_t kind;
  uint8_t operand_count, result_count;
  uint16_t params_at;                   // In words.
  uint8_t arrays[LZ_CHAIN_MAX_ARRAYS];  // Its operands, and then its results.
} lz_chain_stage;

typedef enum {
  LZ_ARRAY_OPERAND,
  LZ_ARRAY_NUMBER,  // An operand of one element, which a loop reads for each of its own.
  LZ_ARRAY_RESULT,
  LZ_ARRAY_TEMPORARY,
} lz_array_role;

typedef struct {
  int32_t role, number;  // Which of the call's operands or results it is.
  int64_t row_bytes;     // 0 unless each row of it is read or written only for that row.
} lz_chain_array;

typedef struct {
  int64_t rows, strip_rows, task_rows;
  int64_t cycles;  // Roughly what a row costs.
  int64_t stage_count, array_count, word_count;
  lz_chain_stage stages[LZ_CHAIN_MAX_STAGES];
  lz_chain_array arrays[LZ_CHAIN_MAX_ARRAYS];
  int64_t words[LZ_CHAIN_MAX_WORDS];  // Only `word_count` of them are stored.
} lz_chain;

static inline size_t lz_chain_bytes(const lz_chain *chain) {
  return offsetof(lz_chain, words) + (size_t)chain->word_count * sizeof(int64_t);
}

bool lz_chain_run(const lz_cpu *cpu, const lz_chain *chain, void *const *operands, void *const *results);
// Whether that result may be the very memory of that operand.
bool lz_chain_overwrites(const lz_chain *chain, int operand, int result);

#endif  // LZ_BACKENDS_CPU_KERNELS_CHAIN_H_
