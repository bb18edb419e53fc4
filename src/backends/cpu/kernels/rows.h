// Kernels that normalize each row of a row-major matrix, a few rows at a time, in cache. They read and write
// 16-bit floats where they lie.
#ifndef LZ_BACKENDS_CPU_KERNELS_ROWS_H_
#define LZ_BACKENDS_CPU_KERNELS_ROWS_H_

#include "backends/cpu/kernels/columns.h"

typedef struct {
  void *data;          // NULL for an optional array that is left out.
  lz_element element;  // WORD, BF16 or F16.
} lz_floats;

typedef struct {
  lz_floats x, scale, bias, y;
  float epsilon, *mean, *inverse_std;  // For each row.
} lz_row_norm;

bool lz_rows_normalize(const lz_cpu *cpu, lz_columns shape, const lz_row_norm *norm);

typedef struct {
  lz_floats dy, x, scale, dx;
  float *mean, *inverse_std;  // Those of the forward pass.
  float *dscale, *dbias;
} lz_row_norm_gradient;

bool lz_rows_normalize_gradient(const lz_cpu *cpu, lz_columns shape, const lz_row_norm_gradient *gradient);

// unit = x / sqrt(mean(x²) + epsilon), rounded to its element also if it is left out; y = unit * scale. The
// scale is optional too.
typedef struct {
  lz_floats x, scale, unit, y;
  float epsilon, *inverse_rms;
} lz_rms_norm;

bool lz_rows_divide_by_rms(const lz_cpu *cpu, lz_columns shape, const lz_rms_norm *norm);

// Along the middle dimension. Unless `inner` is 1, all arrays are float32.
typedef struct {
  int64_t outer, length, inner;
  int64_t is_log, is_safe;  // As in lz_softmax_attrs.
} lz_softmax_form;

// With a `dy` it is the gradient, and `x` the forward result. `out` may be an operand of the same element.
bool lz_rows_softmax(const lz_cpu *cpu, const lz_softmax_form *form, lz_floats x, lz_floats dy,
                     lz_floats out);

// As lz_one_hot_args. `out` may be `y`.
bool lz_rows_cross_entropy_gradient(const lz_cpu *cpu, lz_columns shape, lz_floats y, const int32_t *classes,
                                    const float *values, lz_floats out);

#endif  // LZ_BACKENDS_CPU_KERNELS_ROWS_H_
