#include "ir/program.h"

#include <stdlib.h>

lz_program *lz_program_create(void) {
  lz_program *program = lz_alloc(sizeof(lz_program));
  lz_graph_init(&program->graph);
  return program;
}

void lz_program_release(lz_program *program) {
  if (!program) return;
  lz_graph_release(&program->graph);
  free(program->parameters.items);
  free(program->outputs.items);
  free(program);
}

int *lz_program_count_uses(const lz_program *program) {
  int *uses = lz_alloc((size_t)program->graph.value_count * sizeof(int));
  for (int i = 0; i < program->outputs.count; i++) uses[program->outputs.items[i].value->id]++;
  for (int i = program->graph.nodes.count - 1; i >= 0; i--) {
    const lz_node *node = program->graph.nodes.items[i];
    if (!lz_node_is_used(node, uses)) continue;
    for (int j = 0; j < node->operand_count; j++) uses[node->operands[j]->id]++;
  }
  return uses;
}

static void rewrite_node(lz_rewriter *rewriter, lz_rewrite_rule rule, const lz_node *node,
                         const lz_value *operands) {
  lz_graph *graph = rewriter->graph;
  lz_value *results = &rewriter->mapped[node->results->id];
  graph->line = node->line;
  if (!rule || !rule(rewriter, node, operands, results)) {
    if (graph->error) return;
    lz_value copy = lz_graph_add_copy(graph, node, operands);
    for (int i = 0; i < node->result_count; i++) results[i] = copy + i;
    return;
  }
  for (int i = 0; !graph->error && i < node->result_count; i++) {
    if (!results[i] || lz_graph_of(results[i]) != graph ||
        !lz_type_equal(results[i]->type, node->results[i].type)) {
      lz_graph_fail(graph, LZ_INTERNAL, "a rewrite changed the type of a %s", lz_prims[node->prim].name);
    }
  }
}

lz_status lz_program_rewrite(const lz_program *source, lz_rewrite_rule rule, void *context,
                             lz_program **out_program) {
  lz_program *program = lz_program_create();
  program->numerics = source->numerics;
  program->assignment = source->assignment;
  int *uses = lz_program_count_uses(source);
  lz_value *mapped = lz_alloc((size_t)source->graph.value_count * sizeof(lz_value));
  LZ_RESERVE(program->graph.nodes, source->graph.nodes.count);
  LZ_RESERVE(program->parameters, source->parameters.count);
  lz_rewriter rewriter = {source, &program->graph, mapped, uses, context};
  LZ_LIST(lz_value) operands = {0};

  for (int i = 0; i < source->parameters.count; i++) {
    lz_value parameter = source->parameters.items[i];
    mapped[parameter->id] =
        LZ_PUSH(program->parameters, lz_graph_add_copy(&program->graph, parameter->node, NULL));
  }
  for (int i = 0; i < source->graph.nodes.count && !program->graph.error; i++) {
    const lz_node *node = source->graph.nodes.items[i];
    if (lz_node_has(node, LZ_PRIM_PARAMETER) || !lz_node_is_used(node, uses)) continue;
    operands.count = 0;
    for (int j = 0; j < node->operand_count; j++) LZ_PUSH(operands, mapped[node->operands[j]->id]);
    rewrite_node(&rewriter, rule, node, operands.items);
  }
  for (int i = 0; i < source->outputs.count; i++) {
    lz_program_output output = source->outputs.items[i];
    output.value = mapped[output.value->id];
    LZ_PUSH(program->outputs, output);
  }
  free(operands.items);
  free(mapped);
  free(uses);

  lz_status status = lz_graph_take_error(&program->graph);
  if (status) lz_program_release(program);
  *out_program = status ? NULL : program;
  return status;
}
