#include <stdlib.h>

#include "ir/program.h"

static bool comes_before(const lz_graph *graph, lz_value value, int id) {
  return value && lz_graph_of(value) == graph && value->node != &graph->failed_node && value->id < id;
}

static bool can_split(const lz_program *program, lz_value value, const lz_sharding *sharding) {
  return !sharding ||
         (program->assignment.is_partitioned && sharding->device_count == program->assignment.count &&
          sharding->rank == lz_rank(value));
}

static const char *fault_in_nodes(const lz_program *program) {
  const lz_graph *graph = &program->graph;
  int parameter_count = 0;
  for (int i = 0; i < graph->nodes.count; i++) {
    const lz_node *node = graph->nodes.items[i];
    if (lz_node_has(node, LZ_PRIM_COMPOSITE)) return "a composite node was not expanded";
    if (node->prim == LZ_KERNEL) return "it calls one of the CPU's kernels";
    if (!can_split(program, node->results, node->sharding)) return "a sharding does not fit its node";
    if (lz_node_has(node, LZ_PRIM_PARAMETER)) {
      bool listed = parameter_count < program->parameters.count &&
                    program->parameters.items[parameter_count]->node == node;
      if (!listed) return "a parameter is not in the list of parameters";
      parameter_count++;
    }
    for (int j = 0; j < node->operand_count; j++) {
      if (!comes_before(graph, node->operands[j], node->results->id))
        return "an operand does not come before its user";
    }
  }
  return parameter_count == program->parameters.count ? NULL : "a listed parameter is not in the graph";
}

static const char *fault_in_outputs(const lz_program *program) {
  const char *fault = program->outputs.count ? NULL : "there is no output";
  bool *donated = lz_alloc((size_t)program->parameters.count);
  for (int i = 0; i < program->outputs.count && !fault; i++) {
    lz_program_output output = program->outputs.items[i];
    if (!comes_before(&program->graph, output.value, program->graph.value_count)) {
      fault = "an output is not in the graph";
    } else if (!can_split(program, output.value, output.sharding)) {
      fault = "a sharding does not fit its output";
    } else if (output.donor >= 0) {
      lz_value donor =
          output.donor < program->parameters.count ? program->parameters.items[output.donor] : NULL;
      bool fits = donor && donor->node->prim == LZ_INPUT && lz_type_equal(donor->type, output.value->type) &&
                  output.is_pinned == program->assignment.is_partitioned &&
                  output.sharding == donor->node->sharding;
      if (!fits || donated[output.donor]) fault = "a donor does not fit its output, or is donated twice";
      if (fits) donated[output.donor] = true;
    }
  }
  free(donated);
  return fault;
}

static bool build_again(lz_rewriter *rewriter, const lz_node *node, const lz_value *operands,
                        lz_value *out_results) {
  lz_value first = lz_graph_add_like(rewriter->graph, node, operands);
  for (int i = 0; !rewriter->graph->error && i < node->result_count; i++) out_results[i] = first + i;
  return true;
}

lz_status lz_program_verify(const lz_program *program) {
  const char *fault = fault_in_nodes(program);
  if (!fault) fault = fault_in_outputs(program);
  if (fault) return lz_status_create(LZ_INTERNAL, "invalid program: %s", fault);
  // This runs every shape rule again, and compares the types that they give.
  lz_program *copy = NULL;
  LZ_TRY(lz_status_prefix(lz_program_rewrite(program, build_again, NULL, &copy), "invalid program"));
  lz_program_release(copy);
  return NULL;
}
