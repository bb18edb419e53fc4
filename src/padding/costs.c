// Finds how much of a step's work and memory grows with each group of changing dimensions.
#include "ir/program.h"
#include "padding/symbols.h"

// ---- Groups ----

static int representative(lz_symbols *symbols, int symbol) {
  lz_symbol_use *uses = symbols->uses;
  while (uses[symbol].group != symbol) symbol = uses[symbol].group = uses[uses[symbol].group].group;
  return symbol;
}

static void unite(lz_symbols *symbols, int a, int b) {
  if (a >= 0 && b >= 0 && symbols->uses[a].varies && symbols->uses[b].varies)
    symbols->uses[representative(symbols, a)].group = representative(symbols, b);
}

// Such a node makes each dimension from the same one of its operands.
static void unite_through(lz_symbols *symbols, const lz_node *node) {
  if (node->prim != LZ_CONCAT && node->prim != LZ_CONV && node->prim != LZ_CONV_GRAD_INPUT &&
      !(lz_node_has(node, LZ_PRIM_COMPOSITE) && lz_node_has(node, LZ_PRIM_BOUNDS)))
    return;
  for (int i = 0; i < (node->prim == LZ_CONCAT ? node->operand_count : 1); i++) {
    for (int dim = 0; dim < lz_rank(node->results); dim++) {
      unite(symbols, lz_symbol_of_dim(symbols->family, node->results, dim),
            lz_symbol_of_dim(symbols->family, node->operands[i], dim));
    }
  }
}

static void find_groups(lz_symbols *symbols, const lz_graph *source) {
  const int *dims = symbols->dims.items;
  const lz_symbol *seen = symbols->family->symbols.items;
  for (int i = 0; i < symbols->dims.count; i++) symbols->uses[dims[i]].group = dims[i];
  for (int i = 0; i < symbols->dims.count; i++) {
    const lz_symbol_use *use = &symbols->uses[dims[i]];
    for (int j = 0; j < use->term_count; j++) unite(symbols, dims[i], use->terms[j].symbol);
    for (int j = 0; j < i; j++) {
      const lz_symbol *a = &seen[dims[i]], *b = &seen[dims[j]];
      if (lz_symbols_are_proportional(a, b) || lz_symbols_differ_by_a_constant(a, b))
        unite(symbols, dims[i], dims[j]);
    }
  }
  for (int i = 0; i < source->nodes.count; i++) unite_through(symbols, source->nodes.items[i]);
  for (int i = 0; i < symbols->dims.count; i++) {
    lz_symbol_use *first = &symbols->uses[representative(symbols, dims[i])];
    if (!first->costs)
      first->costs = memset(lz_arena_alloc(&symbols->graph->arena, sizeof(lz_costs)), 0, sizeof(lz_costs));
    symbols->uses[dims[i]].costs = first->costs;
  }
}

// ---- Costs ----

// What a cost is proportional to: the sizes of some groups, to a power in all. Each of them is charged as if
// the others grew as it does, so that two wide buckets never multiply into more than either can afford.
typedef struct monomial {
  int count, degree;
  lz_costs *groups[LZ_MAX_RANK + 1];
} monomial;

static int degree_of(const lz_symbols *symbols, int symbol) {
  if (symbol < 0) return 0;
  const lz_symbol_use *use = &symbols->uses[symbol];
  int degree = use->term_count == 0;
  for (int i = 0; i < use->term_count; i++) degree += degree_of(symbols, use->terms[i].symbol);
  return degree;
}

static void multiply(const lz_symbols *symbols, monomial *product, lz_value x, int dim) {
  const int symbol = lz_symbol_of_dim(symbols->family, x, dim);
  if (!symbols->uses[symbol].varies) return;
  int at = 0;
  while (at < product->count && product->groups[at] != symbols->uses[symbol].costs) at++;
  if (at == product->count) product->groups[product->count++] = symbols->uses[symbol].costs;
  product->degree = (int)lz_min64(product->degree + degree_of(symbols, symbol), LZ_MOST_DEGREE);
}

static void size_of(const lz_symbols *symbols, lz_value x, monomial *out_size) {
  out_size->count = out_size->degree = 0;
  for (int dim = 0; dim < lz_rank(x); dim++) multiply(symbols, out_size, x, dim);
}

// As lz_node_work reckons.
static void work_of(const lz_symbols *symbols, const lz_node *node, monomial *out_work) {
  const bool is_attention = node->prim == LZ_ATTENTION || node->prim == LZ_ATTENTION_GRAD;
  const bool reads_more =
      node->operand_count && node->prim != LZ_GATHER && node->prim != LZ_MATMUL &&
      (node->prim == LZ_CONV_GRAD_WEIGHT || lz_count(node->operands[0]) > lz_count(node->results));
  size_of(symbols, reads_more ? node->operands[0] : node->results, out_work);
  if (node->prim == LZ_MATMUL) multiply(symbols, out_work, node->operands[1], lz_rank(node->results) - 2);
  if (is_attention) multiply(symbols, out_work, node->operands[node->prim == LZ_ATTENTION ? 1 : 4], 2);
}

// A group's entry for degree 0 starts from the total, so it loses what the others gain.
static void charge(const monomial *product, double work, double bytes) {
  for (int i = 0; i < product->count; i++) {
    lz_costs *costs = product->groups[i];
    costs->work[product->degree] += work;
    costs->work[0] -= work;
    costs->bytes[product->degree] += bytes;
  }
}

// What changes must be moved, even by a step that computes next to nothing. Returns that work.
static double charge_for_moving(const lz_symbols *symbols, lz_value x) {
  monomial size;
  size_of(symbols, x, &size);
  const double bytes = size.count ? (double)lz_type_bytes(x->type) : 0;
  charge(&size, bytes, bytes);
  return bytes;
}

void lz_symbols_find_costs(lz_symbols *symbols, const lz_graph *source, const lz_value *outputs,
                           int output_count) {
  find_groups(symbols, source);
  double total = 0;
  for (int i = 0; i < source->nodes.count; i++) {
    const lz_node *node = source->nodes.items[i];
    if (node->prim == LZ_INPUT) total += charge_for_moving(symbols, node->results);
    const double work = lz_node_work(node);
    if (work == 0) continue;
    monomial product;
    work_of(symbols, node, &product);
    charge(&product, work, 0);
    total += work;
  }
  for (int i = 0; i < output_count; i++) total += charge_for_moving(symbols, outputs[i]);
  for (int i = 0; i < symbols->dims.count; i++) {
    const lz_symbol_use *use = &symbols->uses[symbols->dims.items[i]];
    if (use->group != symbols->dims.items[i]) continue;
    use->costs->work[0] += total;
    symbols->group_count++;
  }
}
