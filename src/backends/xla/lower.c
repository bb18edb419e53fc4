#include "backends/xla/lower.h"

#include "backends/xla/passes/cuda.h"
#include "backends/xla/passes/in_place.h"
#include "backends/xla/passes/tpu.h"
#include "backends/xla/stablehlo/print.h"

static bool expand_or_guard(lz_rewriter *rewriter, const lz_node *node, const lz_value *operands,
                            lz_value *out_results) {
  return lz_expand(rewriter, node, operands, out_results) ||
         lz_guard_lone_scatter(rewriter, node, operands, out_results);
}

lz_status lz_program_lower(const lz_program *program, lz_target target, char **out_text) {
  lz_program *placed = NULL, *expanded = NULL, *rounded = NULL, *guarded = NULL, *pruned = NULL;
  lz_status status = target == LZ_TARGET_CUDA ? lz_cuda_place(program, &placed) : NULL;
  if (!status) status = lz_program_rewrite(placed ? placed : program, expand_or_guard, NULL, &expanded);
  // A TPU emulates float64, so it has no instruction to fuse that into.
  if (!status)
    status = lz_program_round_products(expanded, /*also_float64=*/target != LZ_TARGET_TPU, &rounded);
  const lz_program *plain = rounded ? rounded : expanded;
  lz_rewrite_rule guard = target == LZ_TARGET_TPU ? lz_guard_tpu : lz_guard_cpu;
  if (!status && target != LZ_TARGET_CUDA) status = lz_program_rewrite(plain, guard, NULL, &guarded);
  lz_rewrite_rule last_rule = program->assignment.is_partitioned ? lz_guard_partitioner : NULL;
  if (!status) status = lz_program_rewrite(guarded ? guarded : plain, last_rule, NULL, &pruned);
  if (!status) status = lz_program_verify(pruned);
  if (!status) status = lz_program_print(pruned, target, out_text);
  lz_program_release(placed);
  lz_program_release(expanded);
  lz_program_release(rounded);
  lz_program_release(guarded);
  lz_program_release(pruned);
  return status;
}
