// The evaluator's matrix products, convolutions and linear algebra.
#include <complex.h>
#include <math.h>

#include "reference_support.h"

static lz_shape matrices(lz_shape batch, int64_t rows, int64_t cols) {
  return lz_shape_join(batch, LZ_SHAPE(rows, cols));
}

static lz_value plain_product(lz_value a, lz_value b) {
  lz_shape shape = lz_shape_of(a);
  const int64_t rows = lz_dim(a, -2), depth = lz_dim(a, -1),
                cols = shape.dims[shape.rank - 1] = lz_dim(b, -1);
  lz_value product = zero_array(lz_dtype_of(a), shape);
  for (int64_t i = 0; i < lz_count(product); i++) {
    number sum = 0;
    for (int64_t k = 0; k < depth; k++)
      sum += get(a, i / cols * depth + k) * get(b, (i / cols / rows * depth + k) * cols + i % cols);
    set(product, i, sum);
  }
  return product;
}

static void test_matmul(const lz_cpu *cpu, lz_dtype dtype) {
  const lz_shape batch = random_dims(0, 2, 4);
  lz_shape sizes = random_dims(3, 3, is_large() ? 1000000 : 3000);
  // Past the end of a block.
  if (one_in(6)) sizes = lz_shape_insert(random_dims(2, 2, 400), (int)random_int(0, 2), random_int(190, 300));
  lz_value a = random_array(dtype, matrices(batch, sizes.dims[0], sizes.dims[1]), -9, 9);
  lz_value b = random_array(dtype, matrices(batch, sizes.dims[1], sizes.dims[2]), -9, 9);
  check_same(evaluate(cpu, try_node(&(lz_node_spec){LZ_MATMUL, LZ_OPERANDS(a, b)})), plain_product(a, b));
}

static void test_matrix_by_vector(const lz_cpu *cpu, lz_dtype dtype) {
  const lz_shape batch = random_dims(0, 1, 2), sizes = random_dims(2, 2, random_size());
  const int64_t depth = sizes.dims[0], rows = one_in(2) ? sizes.dims[1] : 1,
                cols = rows > 1 ? 1 : sizes.dims[1];
  lz_value a = random_array(dtype, matrices(batch, rows, depth), -9, 9);
  lz_value b = random_array(dtype, matrices(batch, depth, cols), -9, 9);
  check_same(evaluate(cpu, try_node(&(lz_node_spec){LZ_MATMUL, LZ_OPERANDS(a, b)})), plain_product(a, b));
}

static number plain_convolution(lz_value x, lz_value weight, const lz_general_conv_attrs *attrs,
                                const lz_shape *position) {
  const int64_t channel = position->dims[1], taps = lz_count(weight) / lz_dim(weight, 0);
  const int64_t group = channel / (lz_dim(weight, 0) / (attrs->feature_groups * attrs->batch_groups));
  number sum = 0;
  for (int64_t tap = channel * taps; tap < (channel + 1) * taps; tap++) {
    lz_shape index = index_of(&weight->type->shape, tap);
    index.dims[0] =
        position->dims[0] + (attrs->batch_groups > 1 ? group * lz_dim(x, 0) / attrs->batch_groups : 0);
    index.dims[1] += attrs->feature_groups > 1 ? group * lz_dim(weight, 1) : 0;
    bool meets = true;
    for (int dim = 2; dim < lz_rank(x); dim++) {
      const lz_slide slide = attrs->slides[dim - 2];
      const int64_t at =
          position->dims[dim] * slide.stride + index.dims[dim] * slide.dilation - slide.pad_low;
      index.dims[dim] = at / attrs->input_dilation[dim - 2];
      meets &= at >= 0 && at % attrs->input_dilation[dim - 2] == 0 && index.dims[dim] < lz_dim(x, dim);
    }
    if (!meets) continue;
    const number a = get(x, offset_of(&x->type->shape, &index)), b = get(weight, tap);
    sum += lz_is(x, LZ_KIND_COMPLEX) ? a * b : creal(a) * creal(b);
  }
  return sum;
}

static lz_value with_a_nan(lz_value x) {
  lz_value copy = zero_array(lz_dtype_of(x), lz_shape_of(x));
  memcpy(data_of(copy), data_of(x), (size_t)lz_type_bytes(x->type));
  if (lz_count(x)) set(copy, random_int(0, lz_count(x) - 1), NAN);
  return copy;
}

static void test_convolution(const lz_cpu *cpu, lz_dtype dtype) {
  const int64_t groups = random_int(1, 3), inputs = random_int(1, 3);
  lz_general_conv_attrs attrs = {1, 1};
  *(one_in(2) ? &attrs.feature_groups : &attrs.batch_groups) = groups;
  const lz_shape image = random_dims(1, 3, is_large() ? 6000 : 24);
  lz_shape weight_shape = LZ_SHAPE(groups * random_int(1, image.rank == 1 ? 9 : 2), inputs);
  for (int i = 0; i < image.rank; i++) {
    attrs.input_dilation[i] = one_in(2) ? 1 : random_int(2, 4);
    attrs.slides[i] = (lz_slide){random_int(1, 6 / image.rank), random_int(1, 3), random_int(1, 2),
                                 random_int(0, 3), random_int(0, 2)};
    weight_shape.dims[weight_shape.rank++] = attrs.slides[i].size;
  }
  const lz_shape planes = LZ_SHAPE(attrs.batch_groups * random_int(1, 2), attrs.feature_groups * inputs);
  lz_value x = random_array(dtype, lz_shape_join(planes, image), -9, 9),
           weight = random_array(dtype, weight_shape, -9, 9);
  if (lz_is(x, LZ_KIND_FLOAT) && one_in(2)) {
    x = with_a_nan(x);
    weight = with_a_nan(weight);
  }
  lz_value result =
      evaluate(cpu, try_node(&(lz_node_spec){LZ_GENERAL_CONV, LZ_OPERANDS(x, weight), LZ_ATTRS(attrs)}));
  lz_value expected = zero_array(dtype, lz_shape_of(result));
  for (int64_t i = 0; i < lz_count(result); i++) {
    const lz_shape position = index_of(&result->type->shape, i);
    set(expected, i, plain_convolution(x, weight, &attrs, &position));
  }
  check_same(result, expected);
}

// Mostly zeros, and with powers of two on its diagonal, so that 16 bits hold its products exactly.
static lz_value random_triangle(lz_dtype dtype, lz_shape batch, bool lower, bool unit_diagonal) {
  const int64_t n = is_large() ? 140 : random_int(1, one_in(4) ? 40 : 6);
  lz_value a = zero_array(dtype, matrices(batch, n, n));
  for (int64_t i = 0; i < lz_count(a); i++) {
    const int64_t row = i / n % n, col = i % n;
    if (row == col) set(a, i, unit_diagonal ? 1 : 1 + one_in(2));
    if (row != col && (row > col) == lower && one_in(1 + n / 8))
      set(a, i, lz_is(a, LZ_KIND_COMPLEX) && one_in(2) ? I : one_in(2) ? 1 : -1);
  }
  return a;
}

// Puts NaNs where a routine must not read.
static void spoil_outside(lz_value a, bool lower, bool diagonal_too) {
  for (int64_t i = 0, n = lz_dim(a, -1); i < lz_count(a); i++) {
    const int64_t row = i / n % n, col = i % n;
    if (row == col ? diagonal_too : (row > col) != lower) set(a, i, NAN);
  }
}

static void test_cholesky(const lz_cpu *cpu, lz_dtype dtype) {
  lz_value factor = random_triangle(dtype, random_dims(0, 1, 2), true, false);
  lz_value adjoint = zero_array(dtype, lz_shape_of(factor));
  const int64_t n = lz_dim(factor, -1), count = lz_count(factor);
  for (int64_t i = 0; i < count; i++)
    set(adjoint, i - i % (n * n) + i % n * n + i / n % n, conj(get(factor, i)));
  lz_value a = plain_product(factor, adjoint);
  spoil_outside(a, true, false);
  const bool fails = count > 0 && one_in(3);
  if (fails) set(a, count - 1, -1);
  lz_value result = evaluate(cpu, try_node(&(lz_node_spec){LZ_CHOLESKY, &a, 1}));
  for (int64_t i = 0; i < count; i++)
    CHECK(fails && i >= count - n * n ? isnan(creal(get(result, i))) : get(result, i) == get(factor, i));
}

static void test_triangular_solve(const lz_cpu *cpu, lz_dtype dtype) {
  const lz_solve_attrs attrs = {one_in(2), one_in(2), one_in(2)};
  const lz_shape batch = random_dims(0, 1, 2);
  lz_value a = random_triangle(dtype, batch, attrs.lower, attrs.unit_diagonal);
  const int64_t n = lz_dim(a, -1), width = is_large() ? 70 : random_int(1, 20);
  lz_value x = random_array(dtype, attrs.left ? matrices(batch, n, width) : matrices(batch, width, n), -3, 3);
  lz_value b = attrs.left ? plain_product(a, x) : plain_product(x, a);
  spoil_outside(a, attrs.lower, attrs.unit_diagonal);
  check_same(
      evaluate(cpu, try_node(&(lz_node_spec){LZ_TRIANGULAR_SOLVE, LZ_OPERANDS(a, b), LZ_ATTRS(attrs)})), x);
}

void test_products(void) {
  for_each_dtype("matmul", LZ_KIND_NUMBER, 4, test_matmul);
  for_each_dtype("matrix by vector", LZ_KIND_FLOAT, 4, test_matrix_by_vector);
  for_each_dtype("convolution", LZ_KIND_NUMBER, 4, test_convolution);
  for_each_dtype("cholesky", LZ_KIND_INEXACT, 4, test_cholesky);
  for_each_dtype("triangular solve", LZ_KIND_INEXACT, 4, test_triangular_solve);
}
