// Batch, layer, group and weight normalization. All compute in the wide dtype. The parameters and saved
// statistics have the input's dtype, or all have float32 beside a 16-bit input.
#include <inttypes.h>

#include "ir/composite.h"
#include "ir/layers.h"
#include "ops/formula.h"
#include "ops/layer.h"

// The dtype of the tensors among `args`, as LZ_ARG(i) bits; the call's if there is none.
static lz_dtype parameter_dtype(lz_call *call, unsigned args) {
  lz_require_same_dtype(call, args);
  for (int i = 0; i < call->arg_count; i++) {
    if (!(args & LZ_ARG(i)) || lz_arg_is_none(call, i)) continue;
    lz_dtype dtype = lz_arg_dtype(lz_arg_at(call, i));
    if (dtype != call->dtype && dtype != lz_wide_dtype(call)) {
      lz_fail(call, "cannot normalize %s with parameters of %s", lz_dtype_name(call->dtype),
              lz_dtype_name(dtype));
    }
    return dtype;
  }
  return call->dtype;
}

static lz_value filled(lz_call *call, int64_t count, double value) {
  lz_value number = lz_constant(call->graph, lz_wide_dtype(call), lz_scalar_real(value));
  return lz_broadcast(number, LZ_SHAPE(count));
}

// A tensor argument of `count` elements, as a wide vector.
static lz_value vector_arg(lz_call *call, int index, int64_t count, const char *name) {
  if (lz_arg_is_none(call, index)) return lz_fail(call, "%s is missing", name);
  lz_value vector = lz_flatten(lz_arg_wide(call, index));
  if (lz_count(vector) == count) return vector;
  return lz_fail(call, "expected %s of %" PRId64 " elements, but got %" PRId64, name, count,
                 lz_count(vector));
}

static lz_value weight_arg(lz_call *call, int index, int64_t count) {
  return lz_arg_is_none(call, index) ? filled(call, count, 1) : vector_arg(call, index, count, "weight");
}

static lz_value bias_arg(lz_call *call, int index, int64_t count) {
  return lz_arg_is_none(call, index) ? filled(call, count, 0) : vector_arg(call, index, count, "bias");
}

// The three gradients of a backward operator, as far as its output_mask wants them.
typedef struct gradients {
  lz_value x, weight, bias;
} gradients;

static lz_value return_gradients(lz_call *call, int mask, gradients grads, lz_dtype dtype, lz_shape shape) {
  lz_set_result(call, 1,
                lz_wants_result(call, mask, 1) ? lz_convert(lz_reshape(grads.weight, shape), dtype) : NULL);
  lz_set_result(call, 2,
                lz_wants_result(call, mask, 2) ? lz_convert(lz_reshape(grads.bias, shape), dtype) : NULL);
  return lz_wants_result(call, mask, 0) ? lz_reshape(grads.x, lz_arg_shape(call, 1)) : NULL;
}

// ---- Batch normalization ----

static lz_value maybe_empty_input(lz_call *call, int index) {
  lz_value x = lz_arg_wide(call, index);
  return lz_rank(x) < 2 ? lz_fail(call, "input %s has no channel dimension", LZ_SHOW(lz_shape_of(x))) : x;
}

static lz_value channels_input(lz_call *call, int index) {
  lz_value x = maybe_empty_input(call, index);
  return lz_count(x) == 0 ? lz_decline(call, "an empty batch") : x;
}

// From the running mean at argument 3 and the running variance at 4.
static lz_value running_mean(lz_call *call, lz_value x) {
  return vector_arg(call, 3, lz_dim(x, 1), "running_mean");
}
static lz_value running_var(lz_call *call, lz_value x) {
  return vector_arg(call, 4, lz_dim(x, 1), "running_var");
}

static void update_running(lz_call *call, int index, lz_value running, lz_value latest, lz_value momentum) {
  lz_value kept = lz_mul(running, lz_sub(lz_const_like(momentum, 1), momentum));
  lz_write_arg(call, lz_arg_at(call, index), lz_add(kept, lz_mul(latest, momentum)));
}

// The arguments start (input, weight, bias), followed by the running statistics if `has_running`.
static lz_value batch_norm_training(lz_call *call, bool has_running, int epsilon_index) {
  lz_dtype saved = parameter_dtype(call, LZ_ARG(1) | LZ_ARG(2) | (has_running ? LZ_ARG(3) | LZ_ARG(4) : 0));
  lz_value x = channels_input(call, 0), epsilon = lz_arg_wide(call, epsilon_index);
  int64_t channels = lz_dim(x, 1);
  lz_value y = lz_batch_norm(x, weight_arg(call, 1, channels), bias_arg(call, 2, channels), epsilon);
  lz_value mean = y + 1, variance = y + 2;
  lz_set_result(call, 1, lz_convert(mean, saved));
  lz_set_result(call, 2, lz_convert(lz_rsqrt(lz_add(variance, epsilon)), saved));
  if (!has_running || (lz_arg_is_none(call, 3) && lz_arg_is_none(call, 4))) return y;
  lz_value momentum = lz_arg_wide(call, epsilon_index - 1);
  double samples = (double)lz_count(x) / (double)channels;
  lz_value unbiased = lz_mul(variance, lz_const_like(variance, samples / (samples - 1)));
  update_running(call, 3, running_mean(call, x), mean, momentum);
  update_running(call, 4, running_var(call, x), unbiased, momentum);
  return y;
}

// x * a + b, with a and b for each channel, which a convolution's kernel can absorb. Nothing is saved.
static lz_value batch_norm_inference(lz_call *call, int epsilon_index) {
  lz_dtype saved = parameter_dtype(call, LZ_ARG(1) | LZ_ARG(2) | LZ_ARG(3) | LZ_ARG(4));
  lz_value x = maybe_empty_input(call, 0), nothing = lz_zeros(call->graph, saved, LZ_SHAPE(0));
  lz_value inverse_std = lz_rsqrt(lz_add(running_var(call, x), lz_arg_wide(call, epsilon_index)));
  lz_value a = lz_mul(weight_arg(call, 1, lz_dim(x, 1)), inverse_std);
  lz_value b = lz_sub(bias_arg(call, 2, lz_dim(x, 1)), lz_mul(running_mean(call, x), a));
  lz_set_result(call, 1, nothing);
  lz_set_result(call, 2, nothing);
  return lz_add(lz_mul(x, lz_per_channel(a, x)), lz_per_channel(b, x));
}

static lz_value batch_norm(lz_call *call) {
  return lz_arg_bool(call, 5) ? batch_norm_training(call, true, 7) : batch_norm_inference(call, 7);
}

static lz_value batch_norm_no_stats(lz_call *call) {
  if (!lz_arg_bool(call, 3)) return lz_fail(call, "evaluation needs running statistics");
  return batch_norm_training(call, false, 5);
}

// The last result of these two is cuDNN's workspace.
static lz_value batch_norm_no_update(lz_call *call) {
  lz_set_result(call, 3, lz_zeros(call->graph, LZ_U8, LZ_SHAPE(0)));
  return batch_norm_inference(call, 6);
}

static lz_value batch_norm_with_update(lz_call *call) {
  lz_set_result(call, 3, lz_zeros(call->graph, LZ_U8, LZ_SHAPE(0)));
  return batch_norm_training(call, true, 6);
}

static lz_value batch_norm_backward(lz_call *call) {
  lz_dtype dtype = parameter_dtype(call, LZ_ARG(2) | LZ_ARG(3) | LZ_ARG(4));
  lz_value x = channels_input(call, 1), grad = lz_arg_wide(call, 0);
  if (!lz_require_shape(call, 0, lz_shape_of(x), "a gradient")) return NULL;
  int64_t channels = lz_dim(x, 1);
  lz_value weight = weight_arg(call, 2, channels);
  gradients grads;
  if (lz_arg_bool(call, 7)) {
    lz_value mean = vector_arg(call, 5, channels, "save_mean");
    lz_value x_grad = lz_batch_norm_grad(grad, x, weight, mean, vector_arg(call, 6, channels, "save_invstd"));
    grads = (gradients){x_grad, x_grad + 1, x_grad + 2};
  } else {
    lz_value inverse_std = lz_rsqrt(lz_add(running_var(call, x), lz_arg_wide(call, 8)));
    lz_value centered = lz_sub(x, lz_per_channel(running_mean(call, x), x));
    grads = (gradients){lz_mul(grad, lz_per_channel(lz_mul(weight, inverse_std), x)),
                        lz_mul(lz_sum_per_channel(lz_mul(grad, centered)), inverse_std),
                        lz_sum_per_channel(grad)};
  }
  lz_keep_channels_last(call, 0, 1);
  return return_gradients(call, 9, grads, dtype, LZ_SHAPE(channels));
}

// ---- Batch normalization over several ranks, in the parts between which they exchange statistics ----
//
// The CPU has none of these, so they follow CUDA, whose statistics are always wide. They take empty batches.

static lz_value rank_input(lz_call *call, int index) {
  lz_value x = lz_arg_wide(call, index);
  return lz_rank(x) < 2 ? lz_fail(call, "input %s has no channel dimension", LZ_SHOW(lz_shape_of(x))) : x;
}

static lz_value channel_arg(lz_call *call, int index, lz_value x, const char *name) {
  return vector_arg(call, index, lz_dim(x, 1), name);
}

static lz_value return_statistics(lz_call *call, lz_value mean, lz_value variance, lz_value epsilon) {
  lz_set_result(call, 1, lz_rsqrt(lz_add(variance, epsilon)));
  call->dtype = lz_wide_dtype(call);
  return mean;
}

static lz_value batch_norm_stats(lz_call *call) {
  lz_value x = rank_input(call, 0), epsilon = lz_arg_wide(call, 1);
  if (lz_failed(call)) return NULL;
  lz_axes axes = lz_axes_range(0, lz_rank(x)) & ~lz_axis(1);
  lz_value guess = lz_mean(x, axes), distance = lz_sub(x, lz_per_channel(guess, x));
  lz_moments moments = lz_moments_about(guess, lz_mean(distance, axes), lz_mean(lz_square(distance), axes));
  return return_statistics(call, moments.mean, moments.variance, epsilon);
}

// The mean of `rows`, [ranks, channels], by the ranks' counts. A rank without samples may hold anything.
static lz_value mean_over_ranks(lz_value rows, lz_value counts) {
  lz_value shares =
      lz_broadcast_along(lz_div(counts, lz_sum(counts, lz_axis(0))), lz_shape_of(rows), lz_axis(0));
  return lz_sum(lz_replace_where(lz_equals(shares, 0), 0, lz_mul(rows, shares)), lz_axis(0));
}

// Argument 7 is a count for each rank, or one number for all.
static lz_value batch_norm_gather_stats(lz_call *call) {
  lz_value x = rank_input(call, 0), means = lz_arg_wide(call, 1), epsilon = lz_arg_wide(call, 6);
  if (lz_failed(call)) return NULL;
  lz_shape shape = LZ_SHAPE(lz_rank(means) ? lz_dim(means, 0) : 1, lz_dim(x, 1));
  if (!lz_require_shape(call, 1, shape, "means") || !lz_require_shape(call, 2, shape, "invstds")) return NULL;
  lz_value counts = lz_arg_at(call, 7)->kind == LZ_ARG_SCALAR
                        ? lz_broadcast(lz_arg_wide(call, 7), LZ_SHAPE(shape.dims[0]))
                        : vector_arg(call, 7, shape.dims[0], "counts");
  lz_value variances = lz_at_least(lz_sub(lz_reciprocal(lz_square(lz_arg_wide(call, 2))), epsilon), 0);
  lz_value mean = mean_over_ranks(means, counts), total = lz_sum(counts, lz_axis(0));
  lz_value variance = mean_over_ranks(lz_add(variances, lz_square(lz_sub(means, mean))), counts);
  lz_value unbiased = lz_mul(variance, lz_div(total, lz_sub(total, lz_const_like(total, 1))));
  // Without two samples there is no estimate, and the host cannot see that to refuse it.
  lz_value is_too_few = lz_below(total, 2);
  lz_value momentum = lz_replace_where(is_too_few, 0, lz_arg_wide(call, 5));
  if (!lz_arg_is_none(call, 3)) {
    update_running(call, 3, running_mean(call, x), lz_replace_where(is_too_few, 0, mean), momentum);
  }
  if (!lz_arg_is_none(call, 4)) {
    update_running(call, 4, running_var(call, x), lz_replace_where(is_too_few, 0, unbiased), momentum);
  }
  return return_statistics(call, mean, variance, epsilon);
}

static lz_value batch_norm_elemt(lz_call *call) {
  lz_value x = rank_input(call, 0);
  if (lz_failed(call)) return NULL;
  lz_value centered = lz_sub(x, lz_per_channel(channel_arg(call, 3, x, "mean"), x));
  lz_value scale = lz_mul(weight_arg(call, 1, lz_dim(x, 1)), channel_arg(call, 4, x, "invstd"));
  return lz_add(lz_mul(centered, lz_per_channel(scale, x)),
                lz_per_channel(bias_arg(call, 2, lz_dim(x, 1)), x));
}

// The sums of the gradient and of its product with the centered input, then the parameters' gradients.
static lz_value batch_norm_backward_reduce(lz_call *call) {
  lz_dtype dtype = parameter_dtype(call, LZ_ARG(4));
  lz_value x = rank_input(call, 1), grad = lz_arg_wide(call, 0);
  if (!lz_require_shape(call, 0, lz_shape_of(x), "a gradient")) return NULL;
  lz_value centered = lz_sub(x, lz_per_channel(channel_arg(call, 2, x, "mean"), x));
  lz_value sum = lz_sum_per_channel(grad), centered_sum = lz_sum_per_channel(lz_mul(grad, centered));
  lz_value weight_grad = lz_mul(centered_sum, channel_arg(call, 3, x, "invstd"));
  lz_set_result(call, 1, lz_arg_bool(call, 5) ? centered_sum : NULL);
  lz_set_result(call, 2, lz_arg_bool(call, 6) ? lz_convert(weight_grad, dtype) : NULL);
  lz_set_result(call, 3, lz_arg_bool(call, 7) ? lz_convert(sum, dtype) : NULL);
  call->dtype = lz_wide_dtype(call);
  return lz_arg_bool(call, 5) ? sum : NULL;
}

// Takes those two sums, added up over the ranks.
static lz_value batch_norm_backward_elemt(lz_call *call) {
  lz_value x = rank_input(call, 1), grad = lz_arg_wide(call, 0);
  if (!lz_require_shape(call, 0, lz_shape_of(x), "a gradient")) return NULL;
  lz_value centered = lz_sub(x, lz_per_channel(channel_arg(call, 2, x, "mean"), x));
  lz_value inverse_std = channel_arg(call, 3, x, "invstd");
  lz_value total = lz_sum(lz_flatten(lz_arg_wide(call, 7)), lz_axis(0));
  lz_value mean_grad = lz_div(channel_arg(call, 5, x, "sum_dy"), total);
  lz_value slope = lz_mul(lz_div(channel_arg(call, 6, x, "sum_dy_xmu"), total), lz_square(inverse_std));
  lz_value rest =
      lz_sub(lz_sub(grad, lz_per_channel(mean_grad, x)), lz_mul(centered, lz_per_channel(slope, x)));
  lz_keep_channels_last(call, 0, 1);
  return lz_mul(rest, lz_per_channel(lz_mul(weight_arg(call, 4, lz_dim(x, 1)), inverse_std), x));
}

// ---- Layer normalization ----

// The input at argument `index` as [rows, width], by the normalized_shape that follows it.
static lz_value rows_input(lz_call *call, int index) {
  lz_shape shape = lz_arg_shape(call, index), normalized = lz_arg_ints(call, index + 1);
  int outer = shape.rank - normalized.rank;
  lz_shape last = outer < 0 ? shape : lz_shape_pick(shape, lz_axes_range(outer, shape.rank));
  if (normalized.rank < 1 || !lz_shape_equal(&last, &normalized)) {
    return lz_fail(call, "input %s does not end in normalized_shape %s", LZ_SHOW(shape), LZ_SHOW(normalized));
  }
  int64_t width = lz_shape_count(normalized);
  if (width == 0) return lz_decline(call, "empty rows");
  return lz_reshape(lz_arg_wide(call, index), LZ_SHAPE(lz_shape_count(shape) / width, width));
}

static lz_value layer_norm(lz_call *call) {
  lz_value x = rows_input(call, 0);
  lz_shape shape = lz_arg_shape(call, 0), normalized = lz_arg_ints(call, 1);
  if (!lz_arg_is_none(call, 2)) lz_require_shape(call, 2, normalized, "a weight");
  if (!lz_arg_is_none(call, 3)) lz_require_shape(call, 3, normalized, "a bias");
  lz_dtype saved = parameter_dtype(call, LZ_ARG(2) | LZ_ARG(3));
  if (lz_failed(call)) return NULL;
  int64_t width = lz_dim(x, 1);
  lz_value y = lz_layer_norm(x, weight_arg(call, 2, width), bias_arg(call, 3, width), lz_arg_wide(call, 4));
  // At once, so that a kernel can do it before anything reads its other results.
  lz_value narrow = lz_narrow(call, y);
  lz_shape statistics = lz_shape_collapse(shape, lz_axes_range(shape.rank - normalized.rank, shape.rank));
  lz_set_result(call, 1, lz_convert(lz_reshape(y + 1, statistics), saved));
  lz_set_result(call, 2, lz_convert(lz_reshape(y + 2, statistics), saved));
  return lz_reshape(narrow, shape);
}

static lz_value layer_norm_backward(lz_call *call) {
  lz_value x = rows_input(call, 1);
  if (!lz_require_shape(call, 0, lz_arg_shape(call, 1), "a gradient")) return NULL;
  lz_value grad = lz_reshape(lz_arg_wide(call, 0), lz_shape_of(x));
  lz_value mean = vector_arg(call, 3, lz_dim(x, 0), "mean"),
           inverse_std = vector_arg(call, 4, lz_dim(x, 0), "rstd");
  lz_value x_grad = lz_layer_norm_grad(grad, x, weight_arg(call, 5, lz_dim(x, 1)), mean, inverse_std);
  gradients grads = {lz_narrow(call, x_grad), x_grad + 1, x_grad + 2};
  return return_gradients(call, 7, grads, parameter_dtype(call, LZ_ARG(5) | LZ_ARG(6)), lz_arg_ints(call, 2));
}

// ---- Group normalization ----

// Argument `index` as [N, C, ...], by the sizes that start at argument `sizes` and end with the groups.
static lz_value grouped_arg(lz_call *call, int index, int sizes) {
  lz_shape shape =
      LZ_SHAPE(lz_arg_int(call, sizes), lz_arg_int(call, sizes + 1), lz_arg_int(call, sizes + 2));
  int64_t groups = lz_arg_int(call, sizes + 3);
  if (groups < 1 || shape.dims[1] % groups != 0) {
    return lz_fail(call, "cannot split %" PRId64 " channels into %" PRId64 " groups", shape.dims[1], groups);
  }
  if (shape.dims[1] == 0 || shape.dims[2] == 0) return lz_decline(call, "empty groups");
  lz_value x = lz_arg_wide(call, index);
  bool fits = lz_rank(x) >= 2 && lz_dim(x, 0) == shape.dims[0] && lz_dim(x, 1) == shape.dims[1];
  return fits && lz_count(x) == lz_shape_count(shape) ? x : lz_reshape(x, shape);
}

static lz_value group_norm(lz_call *call) {
  lz_value x = grouped_arg(call, 0, 3);
  lz_dtype saved = parameter_dtype(call, LZ_ARG(1) | LZ_ARG(2));
  if (lz_failed(call)) return NULL;
  lz_value weight = weight_arg(call, 1, lz_dim(x, 1)), bias = bias_arg(call, 2, lz_dim(x, 1));
  lz_value y = lz_group_norm(x, weight, bias, lz_arg_wide(call, 7), lz_arg_int(call, 6));
  lz_set_result(call, 1, lz_convert(y + 1, saved));
  lz_set_result(call, 2, lz_convert(y + 2, saved));
  return lz_reshape(y, lz_arg_shape(call, 0));
}

static lz_value group_norm_backward(lz_call *call) {
  lz_value grad = grouped_arg(call, 0, 5), x = grouped_arg(call, 1, 5);
  if (lz_failed(call)) return NULL;
  int64_t channels = lz_dim(x, 1), groups = lz_arg_int(call, 8), count = lz_dim(x, 0) * groups;
  lz_shape statistics = LZ_SHAPE(lz_dim(x, 0), groups);
  lz_value mean = lz_reshape(vector_arg(call, 2, count, "mean"), statistics);
  lz_value inverse_std = lz_reshape(vector_arg(call, 3, count, "rstd"), statistics);
  lz_value weight = weight_arg(call, 4, channels);
  lz_value x_grad = lz_group_norm_grad(lz_reshape(grad, lz_shape_of(x)), x, weight, mean, inverse_std);
  lz_keep_channels_last(call, 0, 1);
  return return_gradients(call, 9, (gradients){x_grad, x_grad + 1, x_grad + 2},
                          parameter_dtype(call, LZ_ARG(4)), LZ_SHAPE(channels));
}

// ---- Weight normalization: w = g * v / |v|, with one norm for each index along a dimension ----

// Sums over all but the dimension at argument `dim_index`, and keeps the rank.
static lz_value sum_across(lz_call *call, lz_value x, int dim_index) {
  lz_axes axes = lz_axes_range(0, lz_rank(x)) & ~lz_axis(lz_arg_dim(call, dim_index, lz_rank(x)));
  return lz_keep_dims(lz_sum(x, axes), lz_shape_of(x), axes);
}

static lz_value weight_norm(lz_call *call) {
  lz_require_same_dtype(call, LZ_ARG(0) | LZ_ARG(1));
  lz_value v = lz_arg_wide(call, 0), norm = lz_sqrt(sum_across(call, lz_mul(v, v), 2));
  lz_value g = lz_reshape(vector_arg(call, 1, lz_count(norm), "g"), lz_shape_of(norm));
  lz_set_result(call, 1, lz_reshape(norm, lz_arg_shape(call, 1)));
  return lz_mul(v, lz_div(g, norm));
}

static lz_value weight_norm_backward(lz_call *call) {
  lz_value grad = lz_arg_wide(call, 0), v = lz_arg_wide(call, 1),
           along = sum_across(call, lz_mul(grad, v), 4);
  lz_value g = lz_reshape(vector_arg(call, 2, lz_count(along), "g"), lz_shape_of(along));
  lz_value norm = lz_reshape(vector_arg(call, 3, lz_count(along), "norms"), lz_shape_of(along));
  lz_value g_grad = lz_div(along, norm);
  lz_set_result(call, 1, lz_narrow(call, lz_reshape(g_grad, lz_arg_shape(call, 2))));
  return lz_mul(lz_div(g, norm), lz_sub(grad, lz_mul(v, lz_div(g_grad, norm))));
}

LZ_OP_FAMILY(normalization,  //
             {"native_batch_norm", "default", batch_norm, LZ_KIND_FLOAT, LZ_OP_KEEPS_FORMAT},
             {"_native_batch_norm_legit", "default", batch_norm, LZ_KIND_FLOAT, LZ_OP_KEEPS_FORMAT},
             {"_native_batch_norm_legit", "no_stats", batch_norm_no_stats, LZ_KIND_FLOAT, LZ_OP_KEEPS_FORMAT},
             {"_batch_norm_with_update", "default", batch_norm_with_update, LZ_KIND_FLOAT,
              LZ_OP_KEEPS_FORMAT},
             {"_batch_norm_no_update", "default", batch_norm_no_update, LZ_KIND_FLOAT, LZ_OP_KEEPS_FORMAT},
             {"native_batch_norm_backward", "default", batch_norm_backward, LZ_KIND_FLOAT, 0, LZ_ARG(1)},
             {"batch_norm_backward", "default", batch_norm_backward, LZ_KIND_FLOAT, 0, LZ_ARG(1)},
             {"batch_norm_stats", "default", batch_norm_stats, LZ_KIND_FLOAT},
             {"batch_norm_gather_stats", "default", batch_norm_gather_stats, LZ_KIND_FLOAT},
             {"batch_norm_gather_stats_with_counts", "default", batch_norm_gather_stats, LZ_KIND_FLOAT},
             {"batch_norm_elemt", "default", batch_norm_elemt, LZ_KIND_FLOAT, LZ_OP_KEEPS_FORMAT},
             {"batch_norm_backward_reduce", "default", batch_norm_backward_reduce, LZ_KIND_FLOAT, 0,
              LZ_ARG(1)},
             {"batch_norm_backward_elemt", "default", batch_norm_backward_elemt, LZ_KIND_FLOAT, 0, LZ_ARG(1)},
             {"native_layer_norm", "default", layer_norm, LZ_KIND_FLOAT},
             {"native_layer_norm_backward", "default", layer_norm_backward, LZ_KIND_FLOAT, 0, LZ_ARG(1)},
             {"native_group_norm", "default", group_norm, LZ_KIND_FLOAT, LZ_OP_KEEPS_FORMAT},
             {"native_group_norm_backward", "default", group_norm_backward, LZ_KIND_FLOAT, 0, LZ_ARG(1)},
             {"_weight_norm_interface", "default", weight_norm, LZ_KIND_FLOAT},
             {"_weight_norm_interface_backward", "default", weight_norm_backward, LZ_KIND_FLOAT})
