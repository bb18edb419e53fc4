// The collectives, for replicas that all lie in this process. They are combined in the order of their
// numbers.
#include "backends/cpu/reference/primitives.h"

typedef struct {
  const lz_node *node;
  int replica_count;
  const void *const *operands;
  void *const *results;
} plan;

static void reduce_range(void *context, int64_t first, int64_t end, void *scratch) {
  (void)scratch;
  const plan *p = context;
  const lz_collective_attrs *attrs = lz_node_attrs(p->node);
  const lz_dtype dtype = lz_dtype_of(p->node->results), wide = lz_dtype_widen(dtype);
  const int64_t size = lz_count(p->node->results);
  lz_loop *combine = lz_loop_of((int)attrs->combiner, wide);
  lz_nest nest;
  lz_nest_of(&nest, p->node->operands[0]->type, NULL);
  lz_block sums, loaded;
  for (int64_t count = 0; first < end; first += count) {
    count = lz_min64(lz_block_count(wide, wide), lz_min64(end - first, size - first % size));
    lz_nest_read(&nest, p->operands[0], first, count, wide, &sums);
    for (int i = 1; i < p->replica_count; i++)
      combine(count, &sums, lz_nest_load(&nest, p->operands[i], first, count, wide, &loaded), &sums);
    for (int i = 0; i < p->replica_count; i++) {
      if (p->node->prim == LZ_ALL_REDUCE || i == first / size)
        lz_convert_run(wide, dtype, count, &sums, lz_at(p->results[i], dtype, first % size));
    }
  }
}

static void copy_run(const lz_cpu *cpu, lz_dtype dtype, int64_t count, const void *from, int64_t step,
                     void *to) {
  lz_nest nest;
  lz_nest_init(&nest, dtype);
  lz_nest_add(&nest, count, step, 1);
  lz_nest_copy(cpu, &nest, from, to);
}

// A replica to which none sends gets zeros.
static void exchange_pairs(const lz_cpu *cpu, const plan *p) {
  static const lz_bits kZero = {0};
  const lz_type *type = p->node->results->type;
  for (int to = 0; to < p->replica_count; to++) {
    int from = 0;
    while (from < p->node->attr_count && p->node->attrs[from] != to) from++;
    const bool receives = from < p->node->attr_count;
    copy_run(cpu, type->dtype, type->count, receives ? p->operands[from] : &kZero, receives, p->results[to]);
  }
}

// Each result has a part from each replica: all of its operand, or the receiver's share of it.
static void exchange_parts(const lz_cpu *cpu, const plan *p) {
  const lz_dtype dtype = lz_dtype_of(p->node->results);
  const int64_t part = lz_count(p->node->results) / p->replica_count;
  for (int to = 0; to < p->replica_count; to++) {
    const int64_t start = p->node->prim == LZ_ALL_TO_ALL ? to * part : 0;
    for (int from = 0; from < p->replica_count; from++) {
      copy_run(cpu, dtype, part, lz_at(p->operands[from], dtype, start), 1,
               lz_at(p->results[to], dtype, from * part));
    }
  }
}

bool lz_evaluate_collective(const lz_cpu *cpu, const lz_node *node, int replica_count,
                            const void *const *operands, void *const *results) {
  if (lz_count(node->results) == 0) return true;
  plan p = {node, replica_count, operands, results};
  switch (node->prim) {
    case LZ_REPLICA_ID:
      for (int i = 0; i < replica_count; i++) *(uint32_t *)results[i] = (uint32_t)i;
      return true;
    case LZ_EXCHANGE_PAIRS: exchange_pairs(cpu, &p); return true;
    case LZ_ALL_GATHER:
    case LZ_ALL_TO_ALL: exchange_parts(cpu, &p); return true;
    default:
      LZ_INVARIANT(node->prim == LZ_ALL_REDUCE || node->prim == LZ_REDUCE_SCATTER);
      return lz_run_ranges(cpu, &(lz_ranges){lz_count(node->operands[0]), replica_count, reduce_range, &p});
  }
}
