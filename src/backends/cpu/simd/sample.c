// Reading an image at the points of a grid, and both gradients; ir/expand_grid_sample.c has the formulas. The
// taps are found for a vector of points at once, and then each point goes through its channels.
#include "backends/cpu/simd/row_sums.h"

enum { MOST_ALONG = 4, MOST_TAPS = 16, FEW = 4 };

// ---- Finding the taps ----

// A value and its derivative by the grid's number.
typedef struct {
  lz_vec value, slope;
} dual;

LZ_INLINE dual padded(dual x, const lz_sampling *s, float length) {
  const float low = s->aligns_corners ? 0 : -0.5F, span = length - (float)s->aligns_corners;
  if (s->reflects && span != 0) {
    const lz_vec shifted = x.value - low, size = lz_vec_abs(shifted);
    const lz_vec phase = size - lz_vec_floor(size / (2 * span)) * (2 * span);
    const lz_ivec is_outbound = phase < span;
    x = (dual){lz_vec_select(is_outbound, phase, 2 * span - phase) + low,
               lz_vec_select(is_outbound ^ (shifted < 0.0F), x.slope, -x.slope)};
  }
  if (!s->clips) return x;
  const lz_ivec is_past_start = x.value > 0.0F, is_before_end = x.value < length - 1;
  const lz_vec zero = {0}, at_most = lz_vec_select(is_before_end, x.value, lz_vec_splat(length - 1));
  return (dual){lz_vec_select(is_past_start, at_most, zero),
                lz_vec_select(is_past_start & is_before_end, x.slope, zero)};
}

LZ_INLINE dual cubic(lz_vec d, lz_vec approach) {
  const float a = -0.75F;
  const lz_ivec is_near = d < 1.0F;
  const lz_vec weight =
      lz_vec_select(is_near, ((a + 2) * d - (a + 3)) * (d * d) + 1, (((d - 5) * d + 8) * d - 4) * a);
  const lz_vec slope =
      lz_vec_select(is_near, (3 * (a + 2) * d - 2 * (a + 3)) * d, ((3 * d - 10) * d + 8) * a);
  return (dual){weight, -slope * approach};
}

// Along one dimension.
typedef struct {
  lz_ivec places[MOST_ALONG];  // -1 outside.
  dual weights[MOST_ALONG];
} factor;

LZ_INLINE void find_factor(const lz_sampling *s, int rank, int count, lz_vec numbers, float length,
                           factor *out) {
  const float half = (length - (float)s->aligns_corners) / 2;
  dual x = {lz_vec_rounded((numbers + 1) * half) - (s->aligns_corners ? 0 : 0.5F), lz_vec_splat(half)};
  if (count < 4) x = padded(x, s, length);
  const lz_vec base = count == 1 ? lz_vec_round(x.value) : lz_vec_floor(x.value), zero = {0};
  _Pragma("GCC unroll 2") for (int i = 0; i < count; i++) {
    const float offset = (float)(i - (count == 4));
    const lz_vec distance = lz_vec_abs(x.value - base - offset), approach = offset > 0 ? x.slope : -x.slope;
    lz_vec place = base + offset;
    dual weight = count == 1 ? (dual){zero + 1, zero} : (dual){1 - distance, approach};
    if (count == 4) {
      place = padded((dual){place, x.slope}, s, length).value;
      weight = cubic(distance, approach);
    }
    const lz_ivec is_inside = (place > -1.0F) & (place < length);
    if (rank == 3) weight.value = lz_vec_select(is_inside, weight.value, zero);
    out->places[i] = __builtin_convertvector(lz_vec_select(is_inside, place, zero - 1), lz_ivec);
    out->weights[i].value = weight.value;
    out->weights[i].slope = weight.slope;
  }
}

// Of a vector of points, with a row for each tap.
typedef struct {
  int count;
  factor factors[3];
  _Alignas(lz_vec) int32_t pixels[MOST_TAPS][LZ_LANES];  // 0 outside.
  lz_ivec inside[MOST_TAPS];
  _Alignas(lz_vec) float weights[MOST_TAPS][LZ_LANES];
  _Alignas(lz_vec) float blanks[LZ_LANES];  // What the zeros outside add: NaN for a point that is not finite.
} taps;

// Which of the `count` taps along dimension `dim` a tap takes.
LZ_INLINE int along(int rank, int count, int tap, int dim) {
  return tap >> (count / 2 * (rank - 1 - dim)) & (count - 1);
}

// Every second float of two vectors, from `first` on.
LZ_INLINE lz_vec every_second(const float *from, int first) {
  const lz_vec low = lz_vec_load(from), high = lz_vec_load(from + LZ_LANES);
#ifdef __clang__
  lz_vec v;
  for (int i = 0; i < LZ_LANES; i++) v[i] = (i < LZ_LANES / 2 ? low : high)[(2 * i + first) % LZ_LANES];
  return v;
#else
  return __builtin_shuffle(low, high, 2 * lz_vec_lane_numbers() + first);
#endif
}

LZ_INLINE void find_taps_of(const lz_sampling *s, int rank, int count, const float *grid, taps *t) {
  _Pragma("GCC unroll 2") for (int dim = 0; dim < rank; dim++) {
    lz_vec numbers = every_second(grid, dim == 0);
    for (int i = 0; rank == 3 && i < LZ_LANES; i++) numbers[i] = grid[3 * i + 2 - dim];
    find_factor(s, rank, count, numbers, (float)s->sizes[dim], &t->factors[dim]);
  }
  const int all = t->count = 1 << (count / 2 * rank);
  lz_vec blank = {0};
  _Pragma("GCC unroll 4") for (int tap = 0; tap < all; tap++) {
    lz_ivec pixel = t->factors[0].places[along(rank, count, tap, 0)];
    lz_vec weight = t->factors[0].weights[along(rank, count, tap, 0)].value;
    for (int dim = 1; dim < rank; dim++) {
      const lz_ivec place = t->factors[dim].places[along(rank, count, tap, dim)];
      pixel = (pixel * (int32_t)s->sizes[dim] + place) | (pixel | place) >> 31;
      weight *= t->factors[dim].weights[along(rank, count, tap, dim)].value;
    }
    blank += weight * 0.0F;
    t->inside[tap] = ~pixel >> 31;
    pixel &= t->inside[tap];
    memcpy(t->pixels[tap], &pixel, sizeof pixel);
    lz_vec_store(t->weights[tap], weight);
  }
  lz_vec_store(t->blanks, blank);
}

static void find_taps(const lz_sampling *s, const float *grid, int64_t points, taps *t) {
  float last[3 * LZ_LANES];
  if (points < LZ_LANES)
    grid = memcpy(memset(last, 0, sizeof last), grid, (size_t)(points * s->rank) * sizeof *grid);
  switch (s->rank == 3 ? 0 : s->taps) {
    case 1: find_taps_of(s, 2, 1, grid, t); break;
    case 2: find_taps_of(s, 2, 2, grid, t); break;
    case 4: find_taps_of(s, 2, 4, grid, t); break;
    default: find_taps_of(s, 3, s->taps == 1 ? 1 : 2, grid, t);
  }
}

// From the gradient of each tap's weight.
static void store_grid_gradient(const lz_sampling *s, const taps *t, int64_t points, float *out) {
  for (int differentiated = 0; differentiated < s->rank; differentiated++) {
    lz_vec sum = {0};
    for (int tap = 0; tap < t->count; tap++) {
      lz_vec product = lz_vec_splat(1);
      for (int dim = 0; dim < s->rank; dim++) {
        const dual *weight = &t->factors[dim].weights[along((int)s->rank, (int)s->taps, tap, dim)];
        product *= dim == differentiated ? weight->slope : weight->value;
      }
      sum += lz_vec_load(t->weights[tap]) * product;
    }
    for (int64_t i = 0; i < points; i++) out[(i + 1) * s->rank - 1 - differentiated] = sum[i];
  }
}

// ---- Going through the channels. For the grid's gradient, those of the weights add up in their place. ----

typedef struct {
  lz_sample_task task;
  int64_t points;
  int64_t pixel_stride, image_channel_stride, sample_channel_stride;
  float *image, *samples;  // Or their gradients; at the first point and channel.
} cursor;

// With a plane for each channel, a vector spans the points. Only the loads and stores of pixels are scalar,
// and a tap outside takes pixel 0, so that they need no branch.
LZ_INLINE void visit_planes(cursor c, taps *t, int channels) {
#define EACH LZ_UNROLL for (int k = 0; k < channels; k++)
  _Alignas(lz_vec) float values[MOST_TAPS][FEW][LZ_LANES];
  lz_vec held[FEW];
  const int count = t->count;
  const int64_t apart = c.image_channel_stride;
  EACH held[k] = c.task == LZ_SAMPLE_VALUES
                     ? lz_vec_load(t->blanks)
                     : lz_vec_load_first(c.samples + k * c.sample_channel_stride, c.points);
  if (c.task == LZ_SAMPLE_IMAGE_GRADIENT) {
    for (int tap = 0; tap < count; tap++)
      EACH lz_vec_store(values[tap][k],
                        (lz_vec)((lz_ivec)(lz_vec_load(t->weights[tap]) * held[k]) & t->inside[tap]));
    for (int64_t i = 0; i < c.points; i++) {
      for (int tap = 0; tap < count; tap++) EACH c.image[t->pixels[tap][i] + k * apart] += values[tap][k][i];
    }
    return;
  }
  for (int tap = 0; tap < count; tap++) {
    _Pragma("GCC unroll 4") for (int i = 0; i < LZ_LANES; i++) {
      const float *pixel = c.image + t->pixels[tap][i];
      EACH memcpy(&values[tap][k][i], pixel + k * apart, sizeof(float));
    }
  }
  for (int tap = 0; tap < count; tap++) {
    lz_vec weight = lz_vec_load(t->weights[tap]);
    EACH {
      const lz_vec value = (lz_vec)((lz_ivec)lz_vec_load(values[tap][k]) & t->inside[tap]);
      if (c.task == LZ_SAMPLE_VALUES) {
        held[k] += weight * value;
      } else {
        weight += held[k] * value;
      }
    }
    if (c.task != LZ_SAMPLE_VALUES) lz_vec_store(t->weights[tap], weight);
  }
  if (c.task == LZ_SAMPLE_VALUES)
    EACH lz_vec_store_first(c.samples + k * c.sample_channel_stride, held[k], c.points);
#undef EACH
}

// Channels-last, `vectors` at a time. Only `last` lanes of each are real.
LZ_INLINE void visit_vectors(cursor c, taps *t, int vectors, int64_t last) {
#define EACH LZ_UNROLL for (int v = 0; v < vectors; v++)
#define LOAD(array) lz_vec_load_first((array) + v * LZ_LANES, last)
  for (int64_t i = 0; i < c.points; i++, c.samples += c.pixel_stride) {
    lz_vec held[FEW];
    EACH held[v] = c.task == LZ_SAMPLE_VALUES ? lz_vec_splat(t->blanks[i]) : LOAD(c.samples);
    for (int tap = 0; tap < t->count; tap++) {
      if (!t->inside[tap][i]) continue;
      float *pixel = c.image + t->pixels[tap][i] * c.pixel_stride, weight = t->weights[tap][i];
      if (c.task == LZ_SAMPLE_VALUES) {
        EACH held[v] += weight * LOAD(pixel);
      } else if (c.task == LZ_SAMPLE_IMAGE_GRADIENT) {
        EACH lz_vec_store_first(pixel + v * LZ_LANES, LOAD(pixel) + weight * held[v], last);
      } else {
        lz_vec products = {0};
        EACH products += LOAD(pixel) * held[v];
        t->weights[tap][i] = weight + lz_vec_sum(products);
      }
    }
    if (c.task != LZ_SAMPLE_VALUES) continue;
    EACH lz_vec_store_first(c.samples + v * LZ_LANES, held[v], last);
  }
#undef LOAD
#undef EACH
}

// Returns how many of the `left` channels it took.
static int64_t visit(const cursor *c, taps *t, int64_t left) {
  if (c->pixel_stride > 1) {
    if (left >= FEW * LZ_LANES) return visit_vectors(*c, t, FEW, LZ_LANES), FEW * LZ_LANES;
    return visit_vectors(*c, t, 1, left), LZ_LANES;
  }
  switch (left) {
    case 1: visit_planes(*c, t, 1); break;
    case 2: visit_planes(*c, t, 2); break;
    case 3: visit_planes(*c, t, 3); break;
    default: visit_planes(*c, t, FEW);
  }
  return FEW;
}

void LZ_SIMD(sample)(const lz_sample_args *args) {
  const lz_sampling s = *args->sampling;
  const int64_t pixels = s.sizes[0] * s.sizes[1] * (s.rank == 3 ? s.sizes[2] : 1);
  cursor c = s.is_channels_last ? (cursor){args->task, 0, s.channels, 1, 1}
                                : (cursor){args->task, 0, 1, pixels, s.points};
  float *image = c.task == LZ_SAMPLE_IMAGE_GRADIENT ? args->out : (float *)args->image;
  float *samples = c.task == LZ_SAMPLE_VALUES ? args->out : (float *)args->dy;
  taps t;
  for (int64_t first = args->first_point; first < args->end_point; first += LZ_LANES) {
    c.points = args->end_point - first < LZ_LANES ? args->end_point - first : LZ_LANES;
    find_taps(&s, args->grid + first * s.rank, c.points, &t);
    if (c.task == LZ_SAMPLE_GRID_GRADIENT) memset(t.weights, 0, (size_t)t.count * sizeof *t.weights);
    for (int64_t channel = args->first_channel; channel < args->end_channel;) {
      c.image = image + channel * c.image_channel_stride;
      c.samples = samples + channel * c.sample_channel_stride + first * c.pixel_stride;
      channel += visit(&c, &t, args->end_channel - channel);
    }
    if (c.task == LZ_SAMPLE_GRID_GRADIENT) store_grid_gradient(&s, &t, c.points, args->out + first * s.rank);
  }
}
