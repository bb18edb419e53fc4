// Builders, shape rules, the verifier and the planning of steps. Nothing here needs a plugin.
#include "check.h"
#include "ir/composite.h"
#include "runtime/plan.h"

static lz_graph graph;
static lz_plan plan;

static lz_value input_with_owners(lz_shape shape, int owners) {
  lz_type type = lz_type_make(LZ_F32, shape);
  lz_array *array = lz_array_create(NULL, &type);
  array->owners = owners;
  lz_value value = lz_graph_input(&graph, array);
  lz_array_release(array);
  return value;
}

static lz_value input(lz_shape shape) { return input_with_owners(shape, 1); }

static void test_chains_of_views_fold(void) {
  lz_value x = input(LZ_SHAPE(2, 3, 4));
  CHECK(lz_reshape(lz_flatten(x), lz_shape_of(x)) == x);
  CHECK(lz_move_dim(lz_move_dim(x, 0, 2), 2, 0) == x);
  CHECK(lz_is_constant(lz_flatten(lz_swap_dims(lz_zeros(&graph, LZ_F32, LZ_SHAPE(2, 3)), 0, 1)), 0));
  // A window stays a node, so that steps which differ only in its bounds look alike.
  CHECK(lz_slice(x, (lz_bounds[]){{0, 2, 1}, {0, 3, 1}, {0, 4, 1}}, NULL)->node->prim == LZ_SLICE);
  CHECK_OK(lz_graph_take_error(&graph));
}

static void check_refused(lz_value value, const char *message) {
  CHECK(value == graph.failed_results);
  CHECK_FAILS(lz_graph_take_error(&graph), LZ_INVALID_ARGUMENT, message);
}

static void test_rules_refuse_what_xla_would_not_take(void) {
  lz_value x = input(LZ_SHAPE(2, 3)), image = input(LZ_SHAPE(1, 4, 5, 5));
  check_refused(lz_add(x, input(LZ_SHAPE(2))), "cannot broadcast [2, 3] with [2]");
  check_refused(lz_add(x, lz_convert(x, LZ_F64)), "add of float32[2, 3], float64[2, 3]");
  check_refused(lz_exp(lz_convert(x, LZ_I32)), "exp of int32[2, 3]");
  check_refused(lz_matmul(x, x), "matmul");
  check_refused(lz_reshape(x, LZ_SHAPE(7)), "reshape");
  check_refused(lz_transpose(x, LZ_SHAPE(1, 1)), "does not permute");
  check_refused(lz_slice_along(x, 1, 2, 2), "slice");
  check_refused(lz_sum(x, lz_axis(2)), "reduce");
  check_refused(lz_gather(x, lz_zeros(&graph, LZ_I64, LZ_SHAPE(4, 2)), lz_axis(0)), "gather");
  check_refused(lz_conv(image, input(LZ_SHAPE(2, 3, 1, 1)), &(lz_conv_attrs){1, {1, 1}, {0}, {1, 1}}),
                "conv");
  lz_zeros(&graph, LZ_F32, LZ_SHAPE(INT64_C(1) << 40, INT64_C(1) << 40));
  CHECK_FAILS(lz_graph_take_error(&graph), LZ_OUT_OF_MEMORY, "too many elements");
}

static void test_the_first_error_is_kept(void) {
  lz_value x = input(LZ_SHAPE(2, 3));
  int count = graph.nodes.count;
  check_refused(lz_sum(lz_swap_dims(lz_exp(lz_matmul(x, x) + 1), 0, 1), lz_axis(0)), "matmul");
  CHECK(graph.nodes.count == count);
}

static void plan_for(lz_value value) {
  CHECK_OK(lz_graph_take_error(&graph));
  lz_plan_begin(&plan, &graph, LZ_FULL_PRECISION);
  lz_plan_want(&plan, value);
  lz_plan_finish(&plan, /*may_donate=*/true);
}

typedef struct step {
  int64_t length, start;
  double factor;
  lz_prim prim;
  bool has_unused_work;
} step;

static void check_hashes(step other, bool same_hash, bool same_skeleton) {
  lz_hash128 hashes[2];
  uint64_t skeletons[2];
  for (int i = 0; i < 2; i++) {
    step next = i ? other : (step){8, 1, 0.5, LZ_MUL};
    lz_graph_reset(&graph);
    lz_value factor =
        next.has_unused_work ? lz_runtime_scalar(&graph, LZ_F32, lz_scalar_real(next.factor)) : NULL;
    lz_value x = input(LZ_SHAPE(next.length));
    if (factor) lz_tanh(lz_add(factor, x));
    if (!factor) factor = lz_runtime_scalar(&graph, LZ_F32, lz_scalar_real(next.factor));
    plan_for(lz_binary(next.prim, lz_slice_along(x, 0, next.start, 4), factor));
    hashes[i] = plan.hash;
    skeletons[i] = lz_plan_skeleton_hash(&plan);
  }
  CHECK(lz_hash128_equal(hashes[0], hashes[1]) == same_hash);
  CHECK((skeletons[0] == skeletons[1]) == same_skeleton);
}

static void test_the_two_hashes(void) {
  check_hashes((step){8, 1, -3, LZ_MUL}, true, true);
  check_hashes((step){8, 1, 0.5, LZ_MUL, .has_unused_work = true}, true, true);
  check_hashes((step){9, 1, 0.5, LZ_MUL}, false, true);
  check_hashes((step){8, 2, 0.5, LZ_MUL}, false, true);
  check_hashes((step){8, 1, 0.5, LZ_ADD}, false, false);
}

static void test_only_an_unowned_input_is_donated_to_its_update(void) {
  lz_hash128 hashes[2];
  for (int owners = 0; owners < 2; owners++) {
    lz_graph_reset(&graph);
    lz_value grad = input(LZ_SHAPE(4, 4));
    plan_for(lz_sub(input_with_owners(LZ_SHAPE(4, 4), owners), lz_exp(grad)));
    CHECK(plan.outputs.items[0].donor == (owners ? -1 : 1));
    hashes[owners] = plan.hash;
  }
  CHECK(!lz_hash128_equal(hashes[0], hashes[1]));
  lz_value unowned = input_with_owners(LZ_SHAPE(4, 4), 0);
  plan_for(lz_matmul(unowned, unowned));
  CHECK(plan.outputs.items[0].donor == -1);
}

static void test_the_verifier(void) {
  lz_graph_reset(&graph);
  lz_value x = input(LZ_SHAPE(2, 3, 4, 4)), channels = input(LZ_SHAPE(3));
  plan_for(lz_batch_norm(x, channels, channels, lz_const_like(x, 1e-5)));
  lz_program *composite = NULL, *plain = NULL;
  composite = lz_plan_to_program(&plan);
  CHECK_FAILS(lz_program_verify(composite), LZ_INTERNAL, "not expanded");
  CHECK_OK(lz_program_rewrite(composite, lz_expand, NULL, &plain));
  CHECK_OK(lz_program_verify(plain));

  plain->outputs.items[0].donor = 1;
  CHECK_FAILS(lz_program_verify(plain), LZ_INTERNAL, "donor");
  plain->outputs.items[0].donor = 0;
  CHECK_OK(lz_program_verify(plain));
  lz_value output = plain->outputs.items[0].value;
  output->node->operands = (lz_value[]){output, output, output};
  CHECK_FAILS(lz_program_verify(plain), LZ_INTERNAL, "does not come before");
  lz_program_release(composite);
  lz_program_release(plain);
}

int main(void) {
  lz_graph_init(&graph);
  test_chains_of_views_fold();
  test_rules_refuse_what_xla_would_not_take();
  test_the_first_error_is_kept();
  test_the_two_hashes();
  test_only_an_unowned_input_is_donated_to_its_update();
  test_the_verifier();
  lz_plan_release(&plan);
  lz_graph_release(&graph);
  return 0;
}
