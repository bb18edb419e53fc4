#include "backends/cpu/passes/chain.h"

#include <string.h>

#include "backends/cpu/passes/layers.h"
#include "backends/cpu/passes/strided.h"
#include "backends/cpu/reference/loops.h"

// ---- Stages ----

// What a loop reads for that operand: an array of its own count, or one number.
static lz_value loop_operand(lz_value x) {
  x = lz_under_reshapes(x);
  return x->node->prim == LZ_BROADCAST && lz_count(x->node->operands[0]) == 1
             ? lz_under_reshapes(x->node->operands[0])
             : x;
}

static lz_chain_loop loop_of(const lz_node *node, bool *out_swaps) {
  const int index = lz_loop_index(node->prim, node->attrs, out_swaps);
  return (lz_chain_loop){node->prim == LZ_SELECT ? LZ_CHAIN_SELECT : index,
                         lz_dtype_of(node->operands[node->operand_count - 1])};
}

bool lz_is_plain_loop(const lz_node *node) {
  if (!lz_node_has(node, LZ_PRIM_ELEMENTWISE) || node->prim == LZ_CONVERT) return false;
  for (int i = 0; i < node->operand_count; i++) {
    lz_value x = loop_operand(node->operands[i]);
    if (lz_count(x) > 1 && lz_only_rearranges(x->node)) return false;
  }
  bool swaps = false;
  const lz_chain_loop loop = loop_of(node, &swaps);
  return loop.index == LZ_CHAIN_SELECT || lz_loop_of((int)loop.index, (lz_dtype)loop.dtype);
}

// Whether each row of the fusion reads only the same row of that operand.
static bool reads_by_rows(const lz_node *node, int operand, int64_t rows) {
  const lz_fusion *fusion = lz_placed_params(node);
  const int64_t count = lz_count(node->operands[operand]);
  for (int i = 0; i < fusion->input_count; i++) {
    const lz_fusion_input *input = &lz_fusion_inputs(fusion)[i];
    if (input->buffer != operand) continue;
    int outer = 0;
    while (outer < LZ_FUSION_RANK - 1 && input->size[outer] == 1) outer++;
    int64_t last = input->offset;
    for (int dim = outer + 1; dim < LZ_FUSION_RANK; dim++) {
      if (input->stride[dim] < 0) return false;
      last += (input->size[dim] - 1) * input->stride[dim];
    }
    if (input->size[outer] % rows || input->size[outer] * input->stride[outer] != count ||
        last >= input->stride[outer])
      return false;
  }
  return count % rows == 0;
}

static bool is_fusion_by_rows(const lz_fusion *fusion, int64_t rows) {
  for (int i = 0; i < fusion->output_count; i++) {
    if (lz_fusion_output_elements(fusion)[i] == LZ_ELEMENT_BLOCK_SUM &&
        fusion->count % (rows * LZ_FUSION_BLOCK))
      return false;
  }
  return fusion->count % rows == 0;
}

static bool kind_of(const lz_node *node, int64_t rows, lz_stage_kind *out_kind) {
  const lz_kernel_call call = lz_placed_call(node);
  if (call == LZ_CALL_REDUCE) {
    const lz_reduction *r = lz_placed_params(node);
    *out_kind = r->inner == 1 ? LZ_STAGE_ROW_REDUCE : LZ_STAGE_COLUMN_SUMS;
    return r->inner == 1 ? r->outer % rows == 0 : r->outer == 1 && r->count % rows == 0 && !r->is_max;
  }
  *out_kind = call == LZ_CALL_FUSION ? LZ_STAGE_FUSION : LZ_STAGE_LOOP;
  return call == LZ_CALL_FUSION ? is_fusion_by_rows(lz_placed_params(node), rows)
                                : lz_count(node->results) == rows && lz_is_plain_loop(node);
}

// ---- Growing ----

void lz_chain_begin(lz_chain_builder *chain, int64_t rows) {
  memset(&chain->params, 0, offsetof(lz_chain, words));
  chain->params.rows = rows;
}

int lz_chain_find(const lz_chain_builder *chain, lz_value x) {
  x = lz_under_reshapes(x);
  for (int i = 0; i < chain->params.array_count; i++) {
    if (chain->values[i] == x) return i;
  }
  return -1;
}

static bool is_written(const lz_chain_builder *chain, int array) {
  return array >= 0 && chain->params.arrays[array].role >= LZ_ARRAY_RESULT;
}

bool lz_chain_feeds(const lz_chain_builder *chain, const lz_node *node) {
  for (int i = 0; i < node->operand_count; i++) {
    if (is_written(chain, lz_chain_find(chain, node->operands[i]))) return true;
  }
  return false;
}

static int add_array(lz_chain_builder *chain, lz_value x, lz_array_role role, bool is_by_rows) {
  const int array = (int)chain->params.array_count++;
  const int64_t row_bytes = lz_type_bytes(x->type) / (role == LZ_ARRAY_NUMBER ? 1 : chain->params.rows);
  chain->values[array] = x;
  chain->params.arrays[array] = (lz_chain_array){role, .row_bytes = is_by_rows ? row_bytes : 0};
  return array;
}

bool lz_chain_add(lz_chain_builder *chain, const lz_node *node) {
  lz_chain *c = &chain->params;
  lz_stage_kind kind = LZ_STAGE_LOOP;
  if (c->stage_count == LZ_CHAIN_MAX_STAGES || !kind_of(node, c->rows, &kind)) return false;
  const bool is_loop = kind == LZ_STAGE_LOOP;
  bool swaps = false, is_by_rows[LZ_CALL_MAX_OPERANDS] = {0};
  const lz_chain_loop loop = is_loop ? loop_of(node, &swaps) : (lz_chain_loop){0};
  const size_t bytes = is_loop ? sizeof loop : (size_t)(node->attr_count - 1) * sizeof(int64_t);
  if (c->array_count + node->operand_count + node->result_count > LZ_CHAIN_MAX_ARRAYS ||
      c->word_count + (int64_t)(bytes / sizeof(int64_t)) > LZ_CHAIN_MAX_WORDS ||
      (c->stage_count && is_loop != (c->stages->kind == LZ_STAGE_LOOP))) {
    return false;
  }
  for (int i = 0; i < node->operand_count; i++) {
    const int array = lz_chain_find(chain, node->operands[i]);
    is_by_rows[i] = kind != LZ_STAGE_FUSION || reads_by_rows(node, i, c->rows);
    // An array is either read by rows in every stage or in none.
    if (array >= 0 && (c->arrays[array].row_bytes > 0) != is_by_rows[i]) return false;
    if (is_written(chain, array) && !is_by_rows[i]) return false;
    for (int j = 0; j < i; j++) {
      if (is_by_rows[j] != is_by_rows[i] &&
          lz_under_reshapes(node->operands[j]) == lz_under_reshapes(node->operands[i]))
        return false;
    }
  }
  lz_chain_stage *stage = &c->stages[c->stage_count];
  chain->nodes[c->stage_count++] = node;
  *stage = (lz_chain_stage){(uint8_t)kind, (uint8_t)node->operand_count, (uint8_t)node->result_count,
                            (uint16_t)c->word_count};
  memcpy(c->words + c->word_count, is_loop ? &loop : lz_placed_params(node), bytes);
  c->word_count += (int64_t)(bytes / sizeof(int64_t));
  for (int i = 0; i < node->operand_count; i++) {
    lz_value x = is_loop ? loop_operand(node->operands[i]) : lz_under_reshapes(node->operands[i]);
    const int known = lz_chain_find(chain, x);
    const lz_array_role role = is_loop && lz_count(x) == 1 ? LZ_ARRAY_NUMBER : LZ_ARRAY_OPERAND;
    stage->arrays[swaps ? 1 - i : i] =
        (uint8_t)(known >= 0 ? known : add_array(chain, x, role, is_by_rows[i]));
  }
  for (int i = 0; i < node->result_count; i++)
    stage->arrays[node->operand_count + i] =
        (uint8_t)add_array(chain, node->results + i, LZ_ARRAY_RESULT, kind != LZ_STAGE_COLUMN_SUMS);
  return true;
}

// ---- Placing ----

// A loop is a cheap call, so its strips stay in the first cache. A fusion has to be set up for each.
static void cut_into_strips(lz_chain *c) {
  enum { LOOP_STRIP = 512, STRIP_BYTES = 32768, TASKS = 32, MOST_STRIPS = 64 };
  int64_t widest = 1;
  for (int i = 0; i < c->array_count; i++) {
    widest = lz_max64(widest, c->arrays[i].row_bytes);
    c->cycles += lz_ceil_div(c->arrays[i].row_bytes, 8);
  }
  c->strip_rows = c->stages->kind == LZ_STAGE_LOOP ? LOOP_STRIP : lz_ceil_div(STRIP_BYTES, widest);
  c->task_rows = c->strip_rows * lz_min64(MOST_STRIPS, lz_ceil_div(c->rows, TASKS * c->strip_rows));
}

void lz_chain_place(lz_rewriter *rewriter, lz_chain_builder *chain, const bool *is_read_outside) {
  lz_chain *c = &chain->params;
  lz_value inputs[LZ_CHAIN_MAX_ARRAYS];
  lz_type types[LZ_CHAIN_MAX_ARRAYS];
  lz_node_spec spec = {.operands = inputs, .types = types};
  cut_into_strips(c);
  const int64_t tasks = lz_ceil_div(c->rows, c->task_rows);
  for (int i = 0; i < c->array_count; i++) {
    lz_chain_array *array = &c->arrays[i];
    lz_value x = chain->values[i];
    if (!is_written(chain, i)) {
      inputs[array->number = spec.operand_count++] = rewriter->mapped[x->id];
    } else if (is_read_outside[i] || !array->row_bytes) {
      types[array->number = spec.type_count++] =
          array->row_bytes ? *x->type : LZ_FLOATS(LZ_SHAPE(tasks, lz_count(x)));
    } else {
      array->role = LZ_ARRAY_TEMPORARY;
    }
  }
  lz_value results = lz_place_call_in(rewriter->graph, LZ_CALL_CHAIN, c, &spec);
  for (int i = 0; i < c->array_count && !rewriter->graph->error; i++) {
    if (c->arrays[i].role != LZ_ARRAY_RESULT) continue;
    lz_value x = chain->values[i], y = results + c->arrays[i].number;
    const lz_reduction sum = {1, tasks, lz_count(x)};
    rewriter->mapped[x->id] =
        c->arrays[i].row_bytes
            ? y
            : lz_place_call(LZ_CALL_REDUCE, &sum, &(lz_node_spec){LZ_OPERANDS(y), LZ_DECLARE(*x->type)});
  }
}
