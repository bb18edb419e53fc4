// The evaluator's primitives that move elements.
#include <complex.h>

#include "reference_support.h"

static lz_value random_values(lz_dtype dtype, lz_shape shape) { return random_array(dtype, shape, -99, 99); }
static lz_value zeros_like(lz_value x) { return zero_array(lz_dtype_of(x), lz_shape_of(x)); }
static number get_at(lz_value x, const lz_shape *index) { return get(x, offset_of(&x->type->shape, index)); }

static lz_value copy_of(lz_value x) {
  lz_value copy = zeros_like(x);
  memcpy(data_of(copy), data_of(x), (size_t)lz_type_bytes(x->type));
  return copy;
}

static void test_same_bytes(const lz_cpu *cpu, lz_dtype dtype) {
  lz_value x = random_values(dtype, random_dims(0, 4, random_size()));
  const int bytes = lz_dtype_bytes(dtype);
  const lz_type flat = lz_type_make(dtype, LZ_SHAPE(lz_count(x)));
  const lz_type raw =
      lz_type_make(LZ_U8, bytes > 1 ? lz_shape_insert(lz_shape_of(x), lz_rank(x), bytes) : lz_shape_of(x));
  const int64_t axes = 0;
  lz_value results[] = {try_node(&(lz_node_spec){LZ_RESHAPE, &x, 1, LZ_DECLARE(flat)}),
                        try_node(&(lz_node_spec){LZ_SHARD, &x, 1, LZ_ATTRS(axes)}),
                        try_node(&(lz_node_spec){LZ_BITCAST, &x, 1, LZ_DECLARE(raw)})};
  for (int i = 0; i < 2 + lz_is(x, lz_prims[LZ_BITCAST].kinds); i++)
    CHECK(memcmp(data_of(evaluate(cpu, results[i])), data_of(x), (size_t)lz_type_bytes(x->type)) == 0);
}

static void test_transpose_and_reverse(const lz_cpu *cpu, lz_dtype dtype) {
  lz_value x = random_values(dtype, random_dims(0, 5, random_size()));
  const int rank = lz_rank(x);
  int64_t order[LZ_MAX_RANK] = {0};
  for (int i = 0; i < rank; i++) {
    const int64_t other = random_int(0, i);
    order[i] = order[other];
    order[other] = i;
  }
  const int64_t axes = random_int(0, (1 << rank) - 1);
  lz_value moved = evaluate(cpu, try_node(&(lz_node_spec){LZ_TRANSPOSE, &x, 1, order, rank * sizeof *order}));
  lz_value reversed = evaluate(cpu, try_node(&(lz_node_spec){LZ_REVERSE, &x, 1, LZ_ATTRS(axes)}));
  for (int64_t i = 0; i < lz_count(x); i++) {
    const lz_shape index = index_of(&x->type->shape, i);
    lz_shape permuted = index, mirrored = index;
    for (int dim = 0; dim < rank; dim++) {
      permuted.dims[dim] = index.dims[order[dim]];
      if (axes >> dim & 1) mirrored.dims[dim] = lz_dim(x, dim) - 1 - index.dims[dim];
    }
    CHECK(get_at(moved, &permuted) == get(x, i) && get_at(reversed, &mirrored) == get(x, i));
  }
}

static void test_broadcast(const lz_cpu *cpu, lz_dtype dtype) {
  const lz_type type = lz_type_make(dtype, random_dims(0, 4, random_size()));
  const int64_t all = (1 << type.shape.rank) - 1;
  const lz_axes given = (lz_axes)random_int(0, all), ones = (lz_axes)random_int(0, all);
  lz_value x = random_values(dtype, lz_shape_pick(lz_shape_collapse(type.shape, ones), given));
  const lz_shape places = lz_axes_list(given);
  lz_value result = evaluate(cpu, try_node(&(lz_node_spec){LZ_BROADCAST, &x, 1, places.dims,
                                                           places.rank * sizeof(int64_t), LZ_DECLARE(type)}));
  for (int64_t i = 0; i < type.count; i++) {
    lz_shape index = lz_shape_pick(index_of(&type.shape, i), given);
    for (int dim = 0; dim < index.rank; dim++) index.dims[dim] %= lz_dim(x, dim);
    CHECK(get(result, i) == get_at(x, &index));
  }
}

static void test_concat(const lz_cpu *cpu, lz_dtype dtype) {
  const int count = (int)random_int(1, one_in(3) ? 200 : 4);
  lz_shape shape = lz_shape_insert(random_dims(0, 2, random_size() / count + 2), 0, 1);
  const int64_t dim = random_int(0, shape.rank - 1);
  shape.dims[0] = shape.dims[dim];
  lz_value *parts = test_alloc(count, sizeof *parts);
  for (int i = 0; i < count; i++) {
    shape.dims[dim] = random_int(0, 3);
    parts[i] = random_values(dtype, shape);
  }
  lz_value result = evaluate(cpu, try_node(&(lz_node_spec){LZ_CONCAT, parts, count, LZ_ATTRS(dim)}));
  for (int64_t part = 0, start = 0; part < count; start += lz_dim(parts[part++], (int)dim)) {
    for (int64_t i = 0; i < lz_count(parts[part]); i++) {
      lz_shape index = index_of(&parts[part]->type->shape, i);
      index.dims[dim] += start;
      CHECK(get_at(result, &index) == get(parts[part], i));
    }
  }
}

static void test_pad(const lz_cpu *cpu, lz_dtype dtype) {
  lz_value x = random_values(dtype, random_dims(0, 3, random_size() / 2)),
           fill = random_values(dtype, LZ_SCALAR_SHAPE);
  lz_padding padding[LZ_MAX_RANK];
  for (int i = 0; i < lz_rank(x); i++)
    padding[i] = (lz_padding){random_int(0, 1), random_int(0, 2), one_in(6)};
  lz_value result = evaluate(
      cpu, try_node(&(lz_node_spec){LZ_PAD, LZ_OPERANDS(x, fill), padding, lz_rank(x) * sizeof *padding}));
  lz_value expected = zeros_like(result);
  for (int64_t i = 0; i < lz_count(result); i++) set(expected, i, get(fill, 0));
  for (int64_t i = 0; i < lz_count(x); i++) {
    lz_shape index = index_of(&x->type->shape, i);
    for (int dim = 0; dim < lz_rank(x); dim++)
      index.dims[dim] = padding[dim].low + index.dims[dim] * (padding[dim].interior + 1);
    set(expected, offset_of(&result->type->shape, &index), get(x, i));
  }
  check_same(result, expected);
}

static int64_t clamp(number index, int64_t highest) {
  return creal(index) < 0 ? 0 : creal(index) > (double)highest ? highest : (int64_t)creal(index);
}

static void test_slices(const lz_cpu *cpu, lz_dtype dtype) {
  lz_value x = random_values(dtype, random_dims(0, 4, random_size()));
  const int rank = lz_rank(x), start_count = one_in(2) ? rank : 0;
  const lz_dtype index_dtype = random_dtype(LZ_KIND_INTEGER);
  lz_value operands[2 + LZ_MAX_RANK] = {x, x};
  lz_bounds bounds[LZ_MAX_RANK];
  int64_t starts[LZ_MAX_RANK];
  for (int i = 0; i < rank; i++) {
    const int64_t length = lz_dim(x, i), start = random_int(0, length / 3),
                  step = start_count ? 1 : 1 + one_in(3);
    const int64_t most = lz_ceil_div(length - start, step);
    bounds[i] = (lz_bounds){start, one_in(2) ? most : random_int(most / 2, most), step};
    operands[2 + i] = zero_array(index_dtype, LZ_SCALAR_SHAPE);
    set(operands[2 + i], 0, (double)random_int(-2, length));
    starts[i] = start_count ? clamp(get(operands[2 + i], 0), length - bounds[i].size) : start;
  }
  lz_value slice = evaluate(
      cpu, try_node(&(lz_node_spec){LZ_SLICE, operands + 1, 1 + start_count, bounds, rank * sizeof *bounds}));
  operands[1] = random_values(dtype, lz_shape_of(slice));
  lz_value updated = evaluate(cpu, try_node(&(lz_node_spec){LZ_SLICE_UPDATE, operands, 2 + start_count,
                                                            bounds, rank * sizeof *bounds}));
  lz_value expected = copy_of(x);
  for (int64_t i = 0; i < lz_count(slice); i++) {
    lz_shape index = index_of(&slice->type->shape, i);
    for (int dim = 0; dim < rank; dim++) index.dims[dim] = starts[dim] + index.dims[dim] * bounds[dim].step;
    CHECK(get(slice, i) == get_at(x, &index));
    set(expected, offset_of(&x->type->shape, &index), get(operands[1], i));
  }
  check_same(updated, expected);
}

static void test_gather_and_scatter(const lz_cpu *cpu, lz_dtype dtype) {
  const int64_t size = random_size();
  lz_shape shape = random_dims(1, 3, size);
  const lz_axes axes = (lz_axes)random_int(1, (1 << shape.rank) - 1);
  const lz_shape places = lz_axes_list(axes), row = lz_shape_pick(shape, ~axes);
  int64_t highest = 1;
  for (int i = 0; i < places.rank; i++) {
    shape.dims[places.dims[i]] = lz_max64(shape.dims[places.dims[i]], 1);
    highest = i == 0 || shape.dims[places.dims[i]] < highest ? shape.dims[places.dims[i]] : highest;
  }
  const int64_t row_count = lz_shape_count(row);
  const lz_shape batch = random_dims(0, 2, 2 * size / lz_max64(row_count, 1));
  lz_value x = random_values(dtype, shape);
  lz_value coordinates = random_array(random_dtype(LZ_KIND_INTEGER),
                                      lz_shape_insert(batch, batch.rank, places.rank), -1, highest);
  const lz_index_attrs attrs = {axes, one_in(2) || lz_is(x, LZ_KIND_FLOAT8) ? LZ_REPLACE : LZ_ADD};
  lz_value gathered =
      evaluate(cpu, try_node(&(lz_node_spec){LZ_GATHER, LZ_OPERANDS(x, coordinates), LZ_ATTRS(attrs)}));
  lz_value updates = random_array(dtype, lz_shape_of(gathered), -9, 9), expected = copy_of(x);
  for (int64_t i = 0; i < lz_count(gathered); i++) {
    const lz_shape within = index_of(&row, i % row_count);
    lz_shape index = shape;
    bool is_inside = true;
    for (int dim = 0, given = 0; dim < shape.rank; dim++) {
      if (lz_axes_has(axes, dim)) {
        const number coordinate = get(coordinates, i / row_count * places.rank + given++);
        index.dims[dim] = clamp(coordinate, shape.dims[dim] - 1);
        is_inside &= coordinate == (double)index.dims[dim];
      } else {
        index.dims[dim] = within.dims[dim - given];
      }
    }
    const int64_t at = offset_of(&shape, &index);
    CHECK(get(gathered, i) == get(x, at));
    const number sum = get(updates, i) + (attrs.combiner == LZ_ADD ? get(expected, at) : 0);
    if (is_inside) set(expected, at, sum);
  }
  check_same(evaluate(cpu, try_node(&(lz_node_spec){LZ_SCATTER, LZ_OPERANDS(x, coordinates, updates),
                                                    LZ_ATTRS(attrs)})),
             expected);
}

void test_moving(void) {
  for_each_dtype("same bytes", LZ_KIND_STORED, 2, test_same_bytes);
  for_each_dtype("transpose and reverse", LZ_KIND_STORED, 4, test_transpose_and_reverse);
  for_each_dtype("broadcast", LZ_KIND_STORED, 2, test_broadcast);
  for_each_dtype("concat", LZ_KIND_STORED, 4, test_concat);
  for_each_dtype("pad", LZ_KIND_STORED, 2, test_pad);
  for_each_dtype("slices", LZ_KIND_STORED, 4, test_slices);
  for_each_dtype("gather and scatter", LZ_KIND_STORED, 8, test_gather_and_scatter);
}
