// Places the kernels that normalize: layer and group normalization, and softmax.
#include "backends/cpu/passes/layers.h"

static lz_value operand_of(const lz_rewriter *rewriter, const lz_node *node, int index) {
  return rewriter->mapped[node->operands[index]->id];
}

// For a normalization or its gradient, whose results after the first are float32.
static lz_value place_norm(lz_graph *graph, lz_kernel_call call, const void *params, const lz_node *node,
                           const lz_value *inputs, lz_type first, lz_value *out_results) {
  const lz_type types[] = {first, LZ_FLOATS(lz_shape_of(node->results + 1)),
                           LZ_FLOATS(lz_shape_of(node->results + 2))};
  const lz_node_spec spec = {
      .operands = inputs, .operand_count = node->operand_count, .types = types, .type_count = 3};
  lz_value results = lz_place_call_in(graph, call, params, &spec);
  for (int i = 1; i < 3; i++) out_results[i] = lz_convert(results + i, lz_dtype_of(node->results + i));
  return results;
}

// These return the node's first result, as `dtype`, and write its others.
static lz_value place_layer_norm(lz_rewriter *rewriter, const lz_node *node, lz_dtype dtype,
                                 lz_value *out_results) {
  lz_value x = node->operands[0], inputs[5] = {0};
  lz_rows_params params = {{lz_dim(x, 0), lz_dim(x, 1)}, {.out = {lz_float_element(dtype)}}};
  for (int i = 0; i < node->operand_count; i++) {
    lz_value given = operand_of(rewriter, node, i);
    inputs[i] = i < 3 ? lz_narrowest_floats(given, &params.elements.in[i]) : lz_convert(given, LZ_F32);
  }
  const lz_kernel_call call = node->prim == LZ_LAYER_NORM ? LZ_CALL_LAYER_NORM : LZ_CALL_LAYER_NORM_GRADIENT;
  return place_norm(rewriter->graph, call, &params, node, inputs, lz_type_make(dtype, lz_shape_of(x)),
                    out_results);
}

static lz_value place_group_norm(lz_rewriter *rewriter, const lz_node *node, lz_value *out_results) {
  enum { SMALL_PLANE = 4 };
  const bool is_gradient = node->prim == LZ_GROUP_NORM_GRAD;
  lz_value x = operand_of(rewriter, node, is_gradient), inputs[5] = {0};
  const int64_t pixels = lz_count_of_dims(x, 2, lz_rank(x));
  if (pixels < SMALL_PLANE) return NULL;
  lz_storage_order stored = lz_storage_order_of(rewriter, x);
  if (!lz_is_channels_last(&stored)) stored = lz_row_major_order(lz_rank(x));
  const int64_t groups = is_gradient ? lz_dim(node->operands[3], 1) : node->attrs[0];
  const lz_channel_groups params = {lz_dim(x, 0), lz_dim(x, 1), pixels, groups, lz_is_channels_last(&stored)};
  for (int i = 0; i < node->operand_count; i++) {
    lz_value given = operand_of(rewriter, node, i);
    inputs[i] = lz_convert(i <= is_gradient ? lz_to_storage_order(&stored, given) : given, LZ_F32);
  }
  const lz_type type =
      LZ_FLOATS(params.is_channels_last ? lz_channels_last_shape(lz_shape_of(x)) : lz_shape_of(x));
  lz_value y = place_norm(rewriter->graph, is_gradient ? LZ_CALL_GROUP_NORM_GRADIENT : LZ_CALL_GROUP_NORM,
                          &params, node, inputs, type, out_results);
  return lz_from_storage_order(rewriter, &stored, lz_convert(y, lz_dtype_of(x)));
}

// ---- Softmax ----

// Whether it is a broadcast that repeats each of its operand's elements along `dim`, and nowhere else.
static bool repeats_along(lz_value x, int dim) {
  if (x->node->prim != LZ_BROADCAST) return false;
  const lz_shape collapsed = lz_shape_collapse(lz_shape_of(x), lz_axis(dim));
  return lz_shape_equal(&collapsed, &x->node->operands[0]->type->shape);
}

typedef struct {
  lz_value classes, values;  // One of each for each row.
} one_hot;

// select(iota == classes, values, 0), which is the gradient of a loss that picks one class along `dim`. It
// may have been rounded to 16 bits and widened again.
static bool match_one_hot(lz_value x, int dim, one_hot *out) {
  int64_t element = 0;
  lz_value narrow = x->node->prim == LZ_CONVERT ? lz_narrowest_floats(x, &element) : x;
  const lz_node *select = narrow->node->prim == LZ_CONVERT ? narrow->node->operands[0]->node : narrow->node;
  if (select->prim != LZ_SELECT || lz_dtype_of(select->results) != LZ_F32) return false;
  const lz_node *compare = select->operands[0]->node;
  if (!lz_is_constant(select->operands[2], 0) || compare->prim != LZ_COMPARE || compare->attrs[0] != LZ_EQ)
    return false;
  lz_value iota = compare->operands[0], classes = compare->operands[1], values = select->operands[1];
  if (iota->node->prim != LZ_IOTA || iota->node->attrs[0] != dim || lz_dtype_of(iota) != LZ_I32 ||
      !repeats_along(classes, dim) || !repeats_along(values, dim)) {
    return false;
  }
  *out = (one_hot){classes->node->operands[0],
                   lz_convert(lz_convert(values->node->operands[0], lz_dtype_of(narrow)), LZ_F32)};
  return true;
}

// The gradient of a cross-entropy needs no sum, and its one-hot operand is never made.
static lz_value place_cross_entropy_gradient(lz_rewriter *rewriter, const lz_node *node, lz_dtype dtype) {
  const lz_softmax_attrs *attrs = lz_node_attrs(node);
  if (node->prim != LZ_SOFTMAX_GRAD || !attrs->is_log) return NULL;
  lz_value y = operand_of(rewriter, node, 1);
  const lz_storage_order stored = lz_storage_order_of(rewriter, y);
  one_hot grad;
  if (stored.order.dims[attrs->dim] != lz_rank(y) - 1 ||
      !match_one_hot(operand_of(rewriter, node, 0), (int)attrs->dim, &grad))
    return NULL;
  y = lz_to_storage_order(&stored, y);
  lz_rows_params params = {{lz_count(y) / lz_dim(y, -1), lz_dim(y, -1)}, {.out = {lz_float_element(dtype)}}};
  const lz_node_spec spec = {
      LZ_OPERANDS(lz_narrowest_floats(y, &params.elements.in[0]), lz_to_storage_order(&stored, grad.classes),
                  lz_to_storage_order(&stored, grad.values)),
      LZ_RESULTS(lz_type_make(dtype, lz_shape_of(y)))};
  return lz_from_storage_order(rewriter, &stored,
                               lz_place_call(LZ_CALL_CROSS_ENTROPY_GRADIENT, &params, &spec));
}

static lz_value place_softmax(lz_rewriter *rewriter, const lz_node *node, lz_dtype dtype) {
  lz_value fused = place_cross_entropy_gradient(rewriter, node, dtype);
  if (fused) return fused;
  const lz_softmax_attrs *attrs = lz_node_attrs(node);
  const int last = node->prim == LZ_SOFTMAX_GRAD;
  const lz_storage_order stored = lz_storage_order_of(rewriter, operand_of(rewriter, node, last));
  lz_value x = lz_to_storage_order(&stored, operand_of(rewriter, node, last));
  lz_value inputs[] = {last ? lz_to_storage_order(&stored, operand_of(rewriter, node, 0)) : x, x};
  const int dim = (int)stored.order.dims[attrs->dim];
  lz_softmax_params params = {{lz_count_of_dims(x, 0, dim), lz_dim(x, dim),
                               lz_count_of_dims(x, dim + 1, lz_rank(x)), attrs->is_log, attrs->is_safe}};
  const bool is_along_rows = params.form.inner == 1;
  for (int i = 0; i <= last; i++)
    inputs[i] = is_along_rows ? lz_narrowest_floats(inputs[i], &params.elements.in[i])
                              : lz_convert(inputs[i], LZ_F32);
  const lz_type type = lz_type_make(is_along_rows ? dtype : LZ_F32, lz_shape_of(x));
  params.elements.out[0] = lz_float_element(type.dtype);
  lz_value y =
      lz_place_call(last ? LZ_CALL_SOFTMAX_GRADIENT : LZ_CALL_SOFTMAX, &params,
                    &(lz_node_spec){.operands = inputs, .operand_count = last + 1, LZ_DECLARE(type)});
  return lz_from_storage_order(rewriter, &stored, lz_convert(y, dtype));
}

// ---- The rule ----

static lz_value place_rows(lz_rewriter *rewriter, const lz_node *node, lz_dtype dtype,
                           lz_value *out_results) {
  switch (node->prim) {
    case LZ_LAYER_NORM:
    case LZ_LAYER_NORM_GRAD: return place_layer_norm(rewriter, node, dtype, out_results);
    case LZ_SOFTMAX:
    case LZ_SOFTMAX_GRAD: return place_softmax(rewriter, node, dtype);
    default: return NULL;
  }
}

// The call is made again with a narrow result, and the first one is left unused.
static lz_value place_narrowing(lz_rewriter *rewriter, const lz_node *cast) {
  lz_value wide = cast->operands[0];
  const lz_dtype dtype = lz_dtype_of(cast->results);
  if (lz_dtype_of(wide) != LZ_F32 || lz_dtype_widen(dtype) != LZ_F32) return NULL;
  if (!lz_node_has(wide->node, LZ_PRIM_COMPOSITE)) return lz_place_rms_norm(rewriter, cast);
  if (wide != wide->node->results || rewriter->uses[wide->id] != 1) return NULL;
  return place_rows(rewriter, wide->node, dtype, &rewriter->mapped[wide->id]);
}

bool lz_place_row_kernel(lz_rewriter *rewriter, const lz_node *node, const lz_value *operands,
                         lz_value *out_results) {
  switch (node->prim) {
    case LZ_CONVERT: *out_results = place_narrowing(rewriter, node); break;
    case LZ_MUL: *out_results = lz_place_rms_norm(rewriter, node); break;
    case LZ_GROUP_NORM:
    case LZ_GROUP_NORM_GRAD: *out_results = place_group_norm(rewriter, node, out_results); break;
    case LZ_GRID_SAMPLE:
    case LZ_GRID_SAMPLE_GRAD: return lz_place_sampling(rewriter, node, operands, out_results);
    default: *out_results = place_rows(rewriter, node, lz_dtype_of(node->results), out_results);
  }
  return *out_results != NULL;
}
