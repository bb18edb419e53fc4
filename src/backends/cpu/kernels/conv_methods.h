// The methods that conv.c chooses among. Arguments are those of conv.h.
#ifndef LZ_BACKENDS_CPU_KERNELS_CONV_METHODS_H_
#define LZ_BACKENDS_CPU_KERNELS_CONV_METHODS_H_

#include "backends/cpu/kernels/conv.h"

// One convolution of images into images, in either direction.
typedef struct {
  const lz_cpu *cpu;
  const lz_convolution *conv;
  bool backward;  // From dy to dx.
  const float *source;
  const void *filters;
  const lz_epilogue *epilogue;
  float *target;
} lz_conv_pass;

typedef struct {
  const lz_cpu *cpu;
  const lz_convolution *conv;
  const float *x, *dy;
  float *dfilters;
} lz_conv_filter_pass;

bool lz_conv_direct_forward(const lz_conv_pass *pass);
bool lz_conv_direct_filter_gradient(const lz_conv_filter_pass *pass);

// These two take their filters as [out channels, taps, in channels / groups].
bool lz_conv_direct_backward(const lz_conv_pass *pass);
bool lz_conv_scatter_backward(const lz_conv_pass *pass);

typedef struct {
  int64_t first, end;
} lz_image_range;

// These leave to the direct method the data on which they could be told from it (winograd.h): some images, or
// the whole gradient.
bool lz_conv_winograd(const lz_conv_pass *pass, lz_image_range *out_left);
bool lz_conv_winograd_filter_gradient(const lz_conv_filter_pass *pass, bool *out_is_left);

bool lz_conv_depthwise(const lz_conv_pass *pass);
bool lz_conv_depthwise_filter_gradient(const lz_conv_filter_pass *pass);

#endif  // LZ_BACKENDS_CPU_KERNELS_CONV_METHODS_H_
