// Two-dimensional convolution and its gradients. Images are channels-last, and filters are in PyTorch's
// order: [out channels, in channels / groups, taps down, taps across].
#ifndef LZ_BACKENDS_CPU_KERNELS_CONV_H_
#define LZ_BACKENDS_CPU_KERNELS_CONV_H_

#include "backends/cpu/kernels/sweep.h"

typedef enum {
  LZ_CONV_FASTEST,    // Picks one of the others from the shapes.
  LZ_CONV_DIRECT,     // A matrix GEMM over the windows. Takes every shape.
  LZ_CONV_SCATTER,    // Input gradient only: multiplies first, then adds each GEMM to its window.
  LZ_CONV_WINOGRAD,   // 3x3 with no stride, dilation or groups. DIRECT runs where the two would differ.
  LZ_CONV_DEPTHWISE,  // One input and one output channel in each group.
} lz_conv_method;

typedef struct {
  lz_sweep sweep;
  int64_t in_channels, out_channels, groups;
  lz_conv_method method;
  lz_element filter_element;  // As for lz_weight_bytes. Narrow only forward, and not depthwise.
} lz_convolution;

// Whether this processor runs it faster on pairs of bfloat16 (pairs.h), which rules Winograd out.
bool lz_convolution_gains_from_pairs(const lz_convolution *conv);

bool lz_convolution_forward(const lz_cpu *cpu, const lz_convolution *conv, const float *x,
                            const void *filters, const lz_epilogue *epilogue, float *out_y);

// This is also the transposed convolution of `dy`.
bool lz_convolution_input_gradient(const lz_cpu *cpu, const lz_convolution *conv, const float *dy,
                                   const float *filters, const lz_epilogue *epilogue, float *out_dx);

bool lz_convolution_filter_gradient(const lz_cpu *cpu, const lz_convolution *conv, const float *x,
                                    const float *dy, float *out_dfilters);

#endif  // LZ_BACKENDS_CPU_KERNELS_CONV_H_
