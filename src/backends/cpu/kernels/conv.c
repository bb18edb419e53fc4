// Chooses a convolution's method, from rough counts of cycles.
#include "backends/cpu/kernels/conv_methods.h"
#include "backends/cpu/kernels/transpose.h"

static double gemm_cycles(const lz_cpu *cpu, double rows, double depth, int64_t cols) {
  const int64_t vectors = lz_ceil_div(cols, cpu->simd->lanes);
  return rows * (depth + 8) * (vectors == 1 ? 0.7 : 0.5 * (double)vectors);
}

static bool is_dense_3_tap(const lz_sweep_axis *axis) {
  return axis->taps == 3 && axis->stride == 1 && axis->dilation == 1;
}

static bool winograd_wins(const lz_cpu *cpu, const lz_convolution *conv) {
  const lz_sweep *w = &conv->sweep;
  if (cpu->simd->takes_pairs || conv->groups != 1 || !is_dense_3_tap(&w->down) || !is_dense_3_tap(&w->across))
    return false;
  const int64_t in = conv->in_channels, out = conv->out_channels, lanes = cpu->simd->lanes;
  // Below this the gain is small, and not worth the rounding.
  if (in < 16 || out < 16) return false;
  const double patches = (double)(w->batch * lz_ceil_div(w->down.out, LZ_WINOGRAD_OUT) *
                                  lz_ceil_div(w->across.out, LZ_WINOGRAD_OUT));
  const double transforms = 200 * patches * (double)(lz_ceil_div(in, lanes) + lz_ceil_div(out, lanes)) +
                            100 * (double)(in * lz_ceil_div(out, lanes));
  const double winograd = transforms + 1.2 * gemm_cycles(cpu, LZ_WINOGRAD_PLANES * patches, (double)in, out);
  return winograd < gemm_cycles(cpu, (double)(w->batch * lz_sweep_out_pixels(w)), (double)(9 * in), out);
}

// The direct method spends lanes on the input channels alone, and multiplies the padding of `dy` too.
static bool scatter_wins(const lz_cpu *cpu, const lz_convolution *conv) {
  const lz_sweep *w = &conv->sweep;
  const int64_t taps = lz_sweep_taps(w), in = conv->in_channels / conv->groups;
  const double out = (double)conv->out_channels / (double)conv->groups,
               pixels = (double)lz_sweep_out_pixels(w);
  const double taps_per_pixel = (double)taps / (double)(w->down.stride * w->across.stride);
  const double direct = gemm_cycles(cpu, (double)lz_sweep_in_pixels(w), taps_per_pixel * out, in);
  const double adding = pixels * (double)taps * (3 + 0.4 * (double)in);
  return taps > 1 && gemm_cycles(cpu, pixels, out, taps * in) + adding < direct;
}

static lz_conv_method choose_method(const lz_cpu *cpu, const lz_convolution *conv, bool input_gradient) {
  if (conv->method != LZ_CONV_FASTEST) return conv->method;
  if (conv->groups > 1 && conv->groups == conv->in_channels && conv->groups == conv->out_channels) {
    return LZ_CONV_DEPTHWISE;
  }
  if (winograd_wins(cpu, conv)) return LZ_CONV_WINOGRAD;
  return input_gradient && scatter_wins(cpu, conv) ? LZ_CONV_SCATTER : LZ_CONV_DIRECT;
}

bool lz_convolution_gains_from_pairs(const lz_convolution *conv) {
  return lz_simd_for_pairs() && conv->groups == 1 && !winograd_wins(&(lz_cpu){lz_simd_supported(0)}, conv);
}

// Backward, the input channels fill the lanes, so they are first brought side by side in the filters.
static bool run_backward(lz_conv_pass pass, bool (*method)(const lz_conv_pass *)) {
  const lz_convolution *conv = pass.conv;
  const lz_matrices shape = {conv->out_channels, conv->in_channels / conv->groups,
                             lz_sweep_taps(&conv->sweep)};
  if (shape.rows == 1 || shape.cols == 1) return method(&pass);
  float *filters = lz_scratch_acquire(shape.batch * shape.rows * shape.cols);
  bool done = filters && lz_matrices_transpose(pass.cpu, shape, pass.filters, filters);
  pass.filters = filters;
  done = done && method(&pass);
  lz_scratch_release(filters);
  return done;
}

static bool run_direct(lz_conv_pass pass, lz_image_range images) {
  if (images.first >= images.end) return true;
  lz_convolution conv = *pass.conv;
  conv.sweep.batch = images.end - images.first;
  const int64_t x_offset = images.first * lz_sweep_in_pixels(&conv.sweep) * conv.in_channels,
                y_offset = images.first * lz_sweep_out_pixels(&conv.sweep) * conv.out_channels;
  const lz_epilogue epilogue = lz_epilogue_at(pass.epilogue, 0, pass.backward ? x_offset : y_offset);
  pass.conv = &conv;
  pass.epilogue = &epilogue;
  pass.source += pass.backward ? y_offset : x_offset;
  pass.target += pass.backward ? x_offset : y_offset;
  return pass.backward ? run_backward(pass, lz_conv_direct_backward) : lz_conv_direct_forward(&pass);
}

static bool run_pass(const lz_conv_pass *pass) {
  const lz_conv_method method = choose_method(pass->cpu, pass->conv, pass->backward);
  if (method == LZ_CONV_DEPTHWISE) return lz_conv_depthwise(pass);
  if (method == LZ_CONV_SCATTER && pass->backward) return run_backward(*pass, lz_conv_scatter_backward);
  lz_image_range left = {0, pass->conv->sweep.batch};
  if (method == LZ_CONV_WINOGRAD && !lz_conv_winograd(pass, &left)) return false;
  return run_direct(*pass, left);
}

bool lz_convolution_forward(const lz_cpu *cpu, const lz_convolution *conv, const float *x,
                            const void *filters, const lz_epilogue *epilogue, float *out_y) {
  return run_pass(&(lz_conv_pass){cpu, conv, false, x, filters, epilogue, out_y});
}

bool lz_convolution_input_gradient(const lz_cpu *cpu, const lz_convolution *conv, const float *dy,
                                   const float *filters, const lz_epilogue *epilogue, float *out_dx) {
  return run_pass(&(lz_conv_pass){cpu, conv, true, dy, filters, epilogue, out_dx});
}

bool lz_convolution_filter_gradient(const lz_cpu *cpu, const lz_convolution *conv, const float *x,
                                    const float *dy, float *out_dfilters) {
  const lz_conv_filter_pass pass = {cpu, conv, x, dy, out_dfilters};
  const lz_conv_method method = choose_method(cpu, conv, false);
  if (method == LZ_CONV_DEPTHWISE) return lz_conv_depthwise_filter_gradient(&pass);
  bool is_left = true;
  if (method == LZ_CONV_WINOGRAD && !lz_conv_winograd_filter_gradient(&pass, &is_left)) return false;
  return !is_left || lz_conv_direct_filter_gradient(&pass);
}
