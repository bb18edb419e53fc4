// The evaluator's reductions and its sort. The elements are small integers, so every order gives one result.
#include <complex.h>
#include <math.h>

#include "reference_support.h"

static lz_prim random_combiner(lz_dtype dtype) {
  static const lz_prim kCombiners[] = {LZ_ADD, LZ_ADD, LZ_MUL, LZ_MAX, LZ_MIN, LZ_AND, LZ_OR};
  for (;;) {
    const lz_prim combiner = kCombiners[random_int(0, LZ_COUNT_OF(kCombiners) - 1)];
    if (lz_dtype_is(dtype, lz_prims[combiner].kinds)) return combiner;
  }
}

// Factors are mostly units, so that a long product is neither 0 nor too large.
static lz_value random_terms(lz_prim combiner, lz_dtype dtype, lz_shape shape) {
  if (combiner != LZ_MUL) return random_array(dtype, shape, -9, 9);
  lz_value x = zero_array(dtype, shape);
  const number unit = lz_is(x, LZ_KIND_COMPLEX) ? I : lz_is(x, LZ_KIND_SIGNED | LZ_KIND_FLOAT) ? -1 : 1;
  for (int64_t i = 0; i < lz_count(x); i++) set(x, i, one_in(2) ? unit : 1);
  for (int i = 0; i < 3 && lz_count(x); i++) set(x, random_int(0, lz_count(x) - 1), i + 1 - one_in(4));
  return x;
}

static number combine(lz_prim combiner, number a, number b) {
  switch (combiner) {
    case LZ_ADD: return a + b;
    case LZ_MUL: return a * b;
    case LZ_MAX: return fmax(creal(a), creal(b));
    case LZ_MIN: return fmin(creal(a), creal(b));
    case LZ_AND: return (double)((int64_t)creal(a) & (int64_t)creal(b));
    default: return (double)((int64_t)creal(a) | (int64_t)creal(b));
  }
}

static number *identities(lz_prim combiner, lz_value result) {
  number *totals = test_alloc(lz_count(result), sizeof *totals);
  const double identity = lz_scalar_to_real(lz_identity_of(combiner, lz_dtype_of(result)));
  for (int64_t i = 0; i < lz_count(result); i++) totals[i] = identity;
  return totals;
}

static void check_totals(lz_value result, const number *totals) {
  lz_value expected = zero_array(lz_dtype_of(result), lz_shape_of(result));
  for (int64_t i = 0; i < lz_count(result); i++) set(expected, i, totals[i]);
  check_same(result, expected);
}

static void test_reduce(const lz_cpu *cpu, lz_dtype dtype) {
  const lz_prim combiner = random_combiner(dtype);
  lz_value x = random_terms(combiner, dtype, random_dims(0, 4, random_size()));
  const lz_reduce_attrs attrs = {combiner, random_int(lz_rank(x) > 0, (1 << lz_rank(x)) - 1)};
  lz_value result = evaluate(cpu, try_node(&(lz_node_spec){LZ_REDUCE, &x, 1, LZ_ATTRS(attrs)}));
  number *totals = identities(combiner, result);
  for (int64_t i = 0; i < lz_count(x); i++) {
    const lz_shape index = lz_shape_pick(index_of(&x->type->shape, i), ~(lz_axes)attrs.axes);
    number *total = &totals[offset_of(&result->type->shape, &index)];
    *total = combine(combiner, *total, get(x, i));
  }
  check_totals(result, totals);
}

static void test_converting(const lz_cpu *cpu, lz_dtype dtype) {
  const int64_t to = random_dtype(LZ_KIND_REAL);
  lz_value x = random_array(dtype, random_dims(1, 3, lz_min64(random_size(), 6000)), 0, 999);
  lz_value converted = evaluate(cpu, try_node(&(lz_node_spec){LZ_CONVERT, &x, 1, LZ_ATTRS(to)}));
  const lz_reduce_attrs attrs = {lz_is(x, LZ_KIND_BITS) && lz_dtype_bytes(dtype) > 1 ? LZ_MAX : LZ_ADD,
                                 random_int(1, (1 << lz_rank(x)) - 1)};
  lz_value result = try_node(&(lz_node_spec){LZ_REDUCE, &converted, 1, LZ_ATTRS(attrs)});
  CHECK(result);
  lz_value direct = zero_array((lz_dtype)to, lz_shape_of(result));
  CHECK(lz_evaluate(cpu, result->node, &(lz_operand){data_of(converted)}, (void *[]){data_of(result)}));
  CHECK(lz_evaluate_converting(cpu, result->node, dtype, (lz_operand){data_of(x)}, data_of(direct)));
  check_same(result, direct);
}

// One after the other, such sums would be off in the first digit.
static void test_long_sums(const lz_cpu *cpu, lz_dtype dtype) {
  if (dtype != LZ_F32 || cpu->simd != lz_simd_supported(0)) return;
  const int64_t length = 1 << 23, cols = cpu->threads;
  lz_value tenth = zero_array(dtype, LZ_SCALAR_SHAPE);
  set(tenth, 0, 0.1);
  const lz_type type = lz_type_make(dtype, LZ_SHAPE(length, cols));
  lz_value x = lz_graph_add(lz_graph_of(tenth), &(lz_node_spec){LZ_BROADCAST, &tenth, 1, LZ_DECLARE(type)});
  const lz_reduce_attrs attrs = {LZ_ADD, 1};
  lz_value sums = try_node(&(lz_node_spec){LZ_REDUCE, &x, 1, LZ_ATTRS(attrs)});
  CHECK(sums);
  CHECK(lz_evaluate(cpu, sums->node, &(lz_operand){data_of(tenth), (int64_t[]){0, 0}},
                    (void *[]){data_of(sums)}));
  for (int64_t i = 0; i < cols; i++) CHECK(cabs(get(sums, i) / ((double)length * get(tenth, 0)) - 1) < 1e-6);
}

static void test_reduce_window(const lz_cpu *cpu, lz_dtype dtype) {
  const lz_prim combiner = random_combiner(dtype);
  lz_value x = random_terms(combiner, dtype, random_dims(0, 3, random_size() / 8));
  lz_reduce_window_attrs attrs = {combiner};
  lz_shape window = lz_shape_of(x);
  for (int i = 0; i < lz_rank(x); i++) {
    const lz_slide slide = {random_int(1, 3), 1 + one_in(3), 1 + one_in(4), random_int(0, 2),
                            random_int(0, 1)};
    attrs.slides[i] = one_in(3) ? (lz_slide){1, 1, 1} : slide;
    window.dims[i] = attrs.slides[i].size;
  }
  lz_value result = evaluate(cpu, try_node(&(lz_node_spec){LZ_REDUCE_WINDOW, &x, 1, &attrs,
                                                           sizeof(int64_t) + lz_rank(x) * sizeof(lz_slide)}));
  number *totals = identities(combiner, result);
  for (int64_t i = 0, taps = lz_shape_count(window); i < lz_count(result); i++) {
    const lz_shape position = index_of(&result->type->shape, i);
    for (int64_t tap = 0; tap < taps; tap++) {
      lz_shape index = index_of(&window, tap);
      bool is_inside = true;
      for (int dim = 0; dim < lz_rank(x); dim++) {
        const lz_slide slide = attrs.slides[dim];
        index.dims[dim] =
            position.dims[dim] * slide.stride + index.dims[dim] * slide.dilation - slide.pad_low;
        is_inside &= index.dims[dim] >= 0 && index.dims[dim] < lz_dim(x, dim);
      }
      if (is_inside) totals[i] = combine(combiner, totals[i], get(x, offset_of(&x->type->shape, &index)));
    }
  }
  check_totals(result, totals);
}

// The distance between neighbours along a dimension.
static int64_t stride_of(lz_value x, int64_t dim) {
  return lz_shape_count(lz_shape_pick(lz_shape_of(x), ~lz_axes_range(0, (int)dim + 1)));
}

static void test_scan(const lz_cpu *cpu, lz_dtype dtype) {
  const lz_prim combiner = random_combiner(dtype);
  lz_value x = random_terms(combiner, dtype, random_dims(1, 3, random_size()));
  const int dim = (int)random_int(0, lz_rank(x) - 1);
  const int64_t length = lz_max64(lz_dim(x, dim), 1), stride = stride_of(x, dim);
  lz_reduce_window_attrs attrs = {combiner};
  for (int i = 0; i < lz_rank(x); i++) attrs.slides[i] = (lz_slide){1, 1, 1};
  attrs.slides[dim] = (lz_slide){length, 1, 1, length - 1};
  lz_value result = evaluate(cpu, try_node(&(lz_node_spec){LZ_REDUCE_WINDOW, &x, 1, &attrs,
                                                           sizeof(int64_t) + lz_rank(x) * sizeof(lz_slide)}));
  number *totals = identities(combiner, result);
  for (int64_t i = 0; i < lz_count(x); i++)
    totals[i] = combine(combiner, totals[i / stride % length ? i - stride : i], get(x, i));
  check_totals(result, totals);
}

static lz_value random_keys(lz_dtype dtype, lz_shape shape) {
  lz_value x = random_array(dtype, shape, -300, one_in(2) ? 3 : 70000);
  const double specials[] = {NAN, NAN, INFINITY, -INFINITY, -0.0, 0, 0.25};
  for (int i = 0; i < LZ_COUNT_OF(specials) && lz_count(x) && lz_is(x, LZ_KIND_FLOAT); i++)
    set(x, random_int(0, lz_count(x) - 1), specials[i]);
  return x;
}

static void test_arg_reduce(const lz_cpu *cpu, lz_dtype dtype) {
  lz_shape shape = random_dims(1, 3, random_size());
  const int dim = (int)random_int(0, shape.rank - 1);
  const int64_t length = shape.dims[dim] = lz_max64(shape.dims[dim], 1);
  lz_value x = random_keys(dtype, shape);
  const lz_reduce_attrs attrs = {one_in(2) ? LZ_MAX : LZ_MIN, lz_axis(dim)};
  lz_value result = evaluate(cpu, try_node(&(lz_node_spec){LZ_ARG_REDUCE, &x, 1, LZ_ATTRS(attrs)}));
  for (int64_t i = 0, stride = stride_of(x, dim); i < lz_count(result); i++) {
    const int64_t start = i / stride * stride * length + i % stride;
    int64_t winner = 0;
    double best = creal(get(x, start));
    for (int64_t j = 1; j < length && !isnan(best); j++) {
      const double next = creal(get(x, start + j * stride));
      if (!isnan(next) && !(attrs.combiner == LZ_MAX ? next > best : next < best)) continue;
      winner = j;
      best = next;
    }
    CHECK(get(result + 1, i) == (double)winner);
    CHECK(isnan(best) ? isnan(creal(get(result, i))) : get(result, i) == best);
  }
}

// In the total order, for NaNs without a sign.
static bool precedes(double a, double b) {
  return a < b || (isnan(b) && !isnan(a)) || (a == b && signbit(a) && !signbit(b));
}

static void test_sort(const lz_cpu *cpu, lz_dtype dtype) {
  lz_value keys = random_keys(dtype, random_dims(1, 3, random_size() / 8));
  lz_value places = zero_array(one_in(4) ? LZ_C128 : one_in(2) ? LZ_I32 : LZ_I64, lz_shape_of(keys));
  for (int64_t i = 0; i < lz_count(keys); i++) set(places, i, (double)i);
  const int64_t dim = random_int(0, lz_rank(keys) - 1), stride = stride_of(keys, dim),
                length = lz_dim(keys, (int)dim);
  lz_value sorted =
      evaluate(cpu, try_node(&(lz_node_spec){LZ_SORT, LZ_OPERANDS(keys, places), LZ_ATTRS(dim)}));
  for (int64_t i = 0; i < lz_count(keys); i++) {
    const int64_t from = (int64_t)creal(get(sorted + 1, i));
    const double key = creal(get(sorted, i)), original = creal(get(keys, from));
    CHECK(from % stride == i % stride && from / stride / length == i / stride / length);
    CHECK(!precedes(key, original) && !precedes(original, key));
    if (i / stride % length == 0) continue;
    const double before = creal(get(sorted, i - stride));
    CHECK(precedes(before, key) ||
          (!precedes(key, before) && creal(get(sorted + 1, i - stride)) < (double)from));
  }
}

void test_combining(void) {
  for_each_dtype("reduce", LZ_KIND_ANY, 8, test_reduce);
  for_each_dtype("converting", LZ_KIND_ORDERED, 4, test_converting);
  for_each_dtype("long sums", LZ_KIND_FLOAT, 3, test_long_sums);
  for_each_dtype("reduce window", LZ_KIND_ANY, 4, test_reduce_window);
  for_each_dtype("scan", LZ_KIND_ANY, 4, test_scan);
  for_each_dtype("arg reduce", LZ_KIND_ORDERED, 4, test_arg_reduce);
  for_each_dtype("sort", LZ_KIND_ORDERED, 4, test_sort);
}
