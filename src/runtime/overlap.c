#include "runtime/overlap.h"

#include "ir/program.h"

// A launch costs the host about as much as ten operators, and the device must have enough to do.
enum { kLeastOps = 128, kLeastWeights = 2 << 20, kLeastMatrix = 1 << 14 };

// With more work than this for each operator, recording is under a tenth of the time.
static const double kMostWorkPerOp = 8e6;

// Looking at what is alive takes time, and in training it only grows.
enum { kMostRefusals = 16 };

static lz_value under_views(lz_value x) {
  while (x->node->prim == LZ_RESHAPE || x->node->prim == LZ_TRANSPOSE || x->node->prim == LZ_BROADCAST)
    x = x->node->operands[0];
  return x;
}

// Whether the latest operator multiplied by a large matrix. Kernels end there anyway, so a part that does too
// changes no rounding.
static bool scan(lz_overlap *overlap, const lz_graph *graph) {
  struct lz_part *part = &overlap->part;
  bool ends_in_matmul = false;
  for (; part->scanned < graph->nodes.count; part->scanned++) {
    const lz_node *node = graph->nodes.items[part->scanned];
    if (node->prim != LZ_MATMUL && !lz_node_has(node, LZ_PRIM_COMPOSITE)) continue;
    part->work += lz_node_work(node);
    if (node->prim == LZ_INT4_MATMUL) {
      part->weights += 2 * lz_type_bytes(node->operands[1]->type);
      ends_in_matmul = part->scanned >= part->last_op;
    }
    if (node->prim != LZ_MATMUL || lz_rank(node->operands[1]) != 2) continue;
    lz_value matrix = under_views(node->operands[1]);
    if (lz_count(matrix) < kLeastMatrix) continue;
    part->weights += lz_count(matrix);
    if (matrix->node->prim != LZ_INPUT) LZ_PUSH(overlap->derived, matrix);
    ends_in_matmul = part->scanned >= part->last_op;
  }
  return ends_in_matmul;
}

// Each tensor that is alive becomes a result, though it might have been gone by the end of the step.
static bool keeps_little(const lz_overlap *overlap, const lz_recording *recording) {
  int64_t bytes = 0;
  for (int i = 0; i < recording->storages.count; i++) {
    lz_storage *storage = recording->storages.items[i];
    if (storage->patches.count) return false;
    if (storage->base.kind != LZ_REGION_PENDING) continue;
    if (!storage->earlier.count) bytes += storage->base.span.end;
    if (bytes > overlap->part.weights) return false;
    lz_value kept = under_views(storage->base.value);
    for (int j = 0; lz_count(kept) >= kLeastMatrix && j < overlap->derived.count; j++) {
      if (overlap->derived.items[j] == kept) return false;
    }
  }
  return true;
}

bool lz_overlap_is_due(lz_overlap *overlap, const lz_recording *recording) {
  struct lz_part *part = &overlap->part;
  if (part->op_count < kLeastOps || overlap->has_given_up || !scan(overlap, &recording->graph)) return false;
  if (part->weights < kLeastWeights || part->work > kMostWorkPerOp * part->op_count) return false;
  // Parts that end at the same place in a model's layer are one program.
  if (overlap->opening && overlap->recent != overlap->anchor && part->op_count < 3 * kLeastOps) return false;
  if (!keeps_little(overlap, recording)) {
    overlap->has_given_up = ++part->refusals == kMostRefusals;
    return false;
  }
  overlap->anchor = overlap->recent;
  if (!overlap->opening) overlap->opening = part->op_count;
  overlap->has_given_up = overlap->opening != overlap->expected_opening;
  return !overlap->has_given_up;
}

void lz_overlap_add_op(lz_overlap *overlap, const lz_recording *recording, uint64_t signature) {
  overlap->part.op_count++;
  overlap->part.last_op = recording->graph.nodes.count;
  overlap->recent = overlap->recent << 16 ^ (signature >> 48);
}

void lz_overlap_end_part(lz_overlap *overlap) {
  overlap->part = (struct lz_part){0};
  overlap->derived.count = 0;
}

void lz_overlap_end_step(lz_overlap *overlap, bool is_read) {
  if (overlap->opening) overlap->expected_opening = is_read ? overlap->opening : 0;
  overlap->opening = 0;
  overlap->has_given_up = false;
  lz_overlap_end_part(overlap);
}
