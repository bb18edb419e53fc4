// Group normalization of [batch, channels, pixels], or of [batch, pixels, channels].
#ifndef LZ_BACKENDS_CPU_KERNELS_GROUPS_H_
#define LZ_BACKENDS_CPU_KERNELS_GROUPS_H_

#include "backends/cpu/kernels/columns.h"

typedef struct {
  int64_t batch, channels, pixels, groups, is_channels_last;
} lz_channel_groups;

typedef struct {
  const float *x, *scale, *bias;
  float epsilon;
  float *y, *mean, *inverse_std;  // The statistics are [batch, groups].
} lz_group_norm_arrays;

bool lz_groups_normalize(const lz_cpu *cpu, const lz_channel_groups *grouping,
                         const lz_group_norm_arrays *arrays);
bool lz_groups_normalize_gradient(const lz_cpu *cpu, const lz_channel_groups *grouping,
                                  const lz_norm_gradient *gradient);

#endif  // LZ_BACKENDS_CPU_KERNELS_GROUPS_H_
