#include "backends/cpu/kernels/chain.h"

#include <stdatomic.h>

#include "backends/cpu/kernels/fusion.h"
#include "backends/cpu/kernels/reduce.h"
#include "backends/cpu/reference/loops.h"
#include "backends/cpu/reference/nest.h"

typedef struct {
  lz_cpu alone;
  const lz_chain *chain;
  char *whole[LZ_CHAIN_MAX_ARRAYS];         // Of operands and results.
  int64_t scratch_at[LZ_CHAIN_MAX_ARRAYS];  // Of temporaries and numbers, after the stages' own scratch.
  atomic_bool has_failed;
} plan;

typedef struct {
  int64_t task, first, rows;
  char *arrays[LZ_CHAIN_MAX_ARRAYS];  // At the strip's first row.
  float *scratch;
} strip;

static const void *params_of(const lz_chain *chain, const lz_chain_stage *stage) {
  return chain->words + stage->params_at;
}

// A fusion counts from the start of each array, which for a temporary lies before its memory.
static void run_fusion(const plan *p, const lz_chain_stage *stage, const strip *s) {
  const lz_fusion *fusion = params_of(p->chain, stage);
  const int64_t width = fusion->count / p->chain->rows;
  void *origins[LZ_CHAIN_MAX_ARRAYS];
  for (int i = 0; i < stage->operand_count + stage->result_count; i++) {
    const int array = stage->arrays[i];
    const uintptr_t skipped = (uintptr_t)(s->first * p->chain->arrays[array].row_bytes);
    origins[i] = (void *)((uintptr_t)s->arrays[array] - skipped);  // NOLINT(performance-no-int-to-ptr)
  }
  p->alone.simd->fusion(&(lz_fusion_args){fusion, origins, origins + stage->operand_count, s->first * width,
                                          (s->first + s->rows) * width, s->scratch});
}

static bool run_reduction(const plan *p, const lz_chain_stage *stage, const strip *s) {
  lz_reduction part = *(const lz_reduction *)params_of(p->chain, stage);
  const float *x = (const float *)s->arrays[stage->arrays[0]];
  float *out = (float *)s->arrays[stage->arrays[1]];
  if (stage->kind == LZ_STAGE_ROW_REDUCE) {
    part.outer = part.outer / p->chain->rows * s->rows;
    return lz_reduction_run(&p->alone, &part, x, out);
  }
  const bool is_first = s->first == s->task * p->chain->task_rows;
  const int64_t zero = 0;
  part.count = part.count / p->chain->rows * s->rows;
  out += s->task * part.inner;
  if (!lz_reduction_run(&p->alone, &part, x, is_first ? out : s->scratch)) return false;
  if (!is_first) p->alone.simd->add_rows(&(lz_rows_args){1, part.inner, &zero, &zero, s->scratch, out});
  return true;
}

static void run_loop(const plan *p, const lz_chain_stage *stage, const strip *s) {
  const lz_chain_loop *loop = params_of(p->chain, stage);
  const int last = stage->operand_count - 1;
  const char *a = s->arrays[stage->arrays[0]], *z = s->arrays[stage->arrays[last]];
  char *out = s->arrays[stage->arrays[last + 1]];
  if (loop->index == LZ_CHAIN_SELECT) {
    lz_select_run(lz_dtype_bytes((lz_dtype)loop->dtype), s->rows, (const uint8_t *)a,
                  s->arrays[stage->arrays[1]], z, out);
  } else {
    lz_loop_of((int)loop->index, (lz_dtype)loop->dtype)(s->rows, a, z, out);
  }
}

// Memory would idle between the loops that read it and those that write it, so each fetches a share.
static void fetch_next_strip(const lz_chain *chain, const lz_chain_stage *stage, const strip *s) {
  if (s->first + 2 * s->rows > chain->rows) return;
  for (int i = 0; i < chain->array_count; i++) {
    const lz_chain_array *array = &chain->arrays[i];
    if (array->role != LZ_ARRAY_OPERAND && array->role != LZ_ARRAY_RESULT) continue;
    const int64_t bytes = s->rows * array->row_bytes;
    for (int64_t at = (stage - chain->stages) * LZ_CACHE_LINE; at < bytes;
         at += chain->stage_count * LZ_CACHE_LINE)
      __builtin_prefetch(s->arrays[i] + bytes + at, 0, 2);
  }
}

static void chain_task(void *context, int64_t task, float *scratch) {
  plan *p = context;
  const lz_chain *chain = p->chain;
  const int64_t end = lz_min64((task + 1) * chain->task_rows, chain->rows);
  strip s = {task, task * chain->task_rows, .scratch = scratch};
  for (int i = 0; i < chain->array_count; i++) {
    s.arrays[i] = (char *)(scratch + p->scratch_at[i]);
    if (chain->arrays[i].role != LZ_ARRAY_NUMBER) continue;
    lz_copy_plane((int)chain->arrays[i].row_bytes, (lz_extent){1}, (lz_extent){chain->strip_rows, 0, 1},
                  p->whole[i], s.arrays[i]);
  }
  for (; s.first < end; s.first += s.rows) {
    s.rows = lz_min64(chain->strip_rows, end - s.first);
    for (int i = 0; i < chain->array_count; i++) {
      const lz_chain_array *array = &chain->arrays[i];
      if (array->role == LZ_ARRAY_OPERAND || array->role == LZ_ARRAY_RESULT)
        s.arrays[i] = p->whole[i] + s.first * array->row_bytes;
    }
    for (const lz_chain_stage *stage = chain->stages; stage < chain->stages + chain->stage_count; stage++) {
      if (stage->kind == LZ_STAGE_FUSION) {
        run_fusion(p, stage, &s);
      } else if (stage->kind == LZ_STAGE_LOOP) {
        fetch_next_strip(chain, stage, &s);
        run_loop(p, stage, &s);
      } else if (!run_reduction(p, stage, &s)) {
        atomic_store(&p->has_failed, true);
      }
    }
  }
}

static int64_t scratch_floats_of(const lz_chain *chain, const lz_chain_stage *stage) {
  const lz_fusion *fusion = params_of(chain, stage);
  if (stage->kind == LZ_STAGE_FUSION) return fusion->slot_count * lz_fusion_slot_floats(fusion);
  return stage->kind == LZ_STAGE_COLUMN_SUMS ? ((const lz_reduction *)params_of(chain, stage))->inner : 0;
}

// A temporary takes over the place of an equal one that no stage reads any more. Returns the floats in all.
static int64_t lay_out_scratch(plan *p) {
  const lz_chain *chain = p->chain;
  int first_use[LZ_CHAIN_MAX_ARRAYS] = {0}, last_use[LZ_CHAIN_MAX_ARRAYS] = {0};
  int64_t floats = 1;
  for (int i = 0; i < chain->stage_count; i++) {
    const lz_chain_stage *stage = &chain->stages[i];
    floats = lz_max64(floats, scratch_floats_of(chain, stage));
    for (int j = 0; j < stage->operand_count + stage->result_count; j++) {
      last_use[stage->arrays[j]] = i;
      if (j >= stage->operand_count) first_use[stage->arrays[j]] = i;
    }
  }
  for (int i = 0; i < chain->array_count; i++) {
    const lz_chain_array *array = &chain->arrays[i];
    if (array->role != LZ_ARRAY_TEMPORARY && array->role != LZ_ARRAY_NUMBER) continue;
    int dead = i - 1;
    while (dead >= 0 && !(chain->arrays[dead].role == LZ_ARRAY_TEMPORARY &&
                          chain->arrays[dead].row_bytes == array->row_bytes && last_use[dead] < first_use[i]))
      dead--;
    if (dead >= 0) {
      p->scratch_at[i] = p->scratch_at[dead];
      last_use[dead] = LZ_CHAIN_MAX_STAGES;
      continue;
    }
    // The gap spreads them over the cache.
    p->scratch_at[i] = lz_round_up(floats, LZ_MAX_LANES) + LZ_MAX_LANES;
    floats = p->scratch_at[i] + lz_ceil_div(chain->strip_rows * array->row_bytes, sizeof(float));
  }
  return floats;
}

bool lz_chain_run(const lz_cpu *cpu, const lz_chain *chain, void *const *operands, void *const *results) {
  plan p = {{.simd = cpu->simd, .threads = 1}, chain};
  for (int i = 0; i < chain->array_count; i++) {
    const lz_chain_array *array = &chain->arrays[i];
    if (array->role != LZ_ARRAY_TEMPORARY)
      p.whole[i] = (array->role == LZ_ARRAY_RESULT ? results : operands)[array->number];
  }
  const lz_tasks job = {lz_ceil_div(chain->rows, chain->task_rows),
                        (double)chain->rows * (double)chain->cycles, lay_out_scratch(&p), chain_task, &p};
  return lz_cpu_run(cpu, &job) && !atomic_load(&p.has_failed);
}

static bool is_array(const lz_chain_array *array, lz_array_role role, int number) {
  return array->role == (int32_t)role && array->number == number;
}

bool lz_chain_overwrites(const lz_chain *chain, int operand, int result) {
  int64_t read_bytes = 0, written_bytes = 0;
  for (const lz_chain_stage *stage = chain->stages; stage < chain->stages + chain->stage_count; stage++) {
    int written = -1, reads = 0;
    for (int i = 0; i < stage->result_count; i++) {
      if (is_array(&chain->arrays[stage->arrays[stage->operand_count + i]], LZ_ARRAY_RESULT, result))
        written = i;
    }
    for (int i = 0; i < stage->operand_count; i++) {
      const lz_chain_array *array = &chain->arrays[stage->arrays[i]];
      if (!is_array(array, LZ_ARRAY_OPERAND, operand)) continue;
      read_bytes = array->row_bytes;
      const bool is_safe = written < 0 || stage->kind == LZ_STAGE_LOOP ||
                           (stage->kind == LZ_STAGE_FUSION && reads++ == 0 &&
                            lz_fusion_overwrites(params_of(chain, stage), i, written));
      if (written_bytes || !is_safe) return false;
    }
    if (written >= 0) written_bytes = chain->arrays[stage->arrays[stage->operand_count + written]].row_bytes;
    if (written >= 0 && !written_bytes) return false;
  }
  return read_bytes == written_bytes;
}
