// A *unit* is summed and then mapped while it is in cache: one group, or channels-last a whole image.
#include "backends/cpu/kernels/groups.h"

#include <math.h>
#include <stdatomic.h>

enum { TASK_FLOATS = 16384, UNIT_VECTORS = 4 };

typedef struct plan {
  lz_channel_groups shape;
  // `vectors` has room for UNIT_VECTORS with an entry for each of the unit's channels.
  bool (*run)(const struct plan *p, int64_t unit, float *vectors);
  const lz_group_norm_arrays *forward;
  const lz_norm_gradient *gradient;
  float *sums, *products;  // For each plane: its shares of dbias and dscale.
  // From run_units:
  lz_cpu cpu;  // For one unit.
  int64_t members, unit_channels, units, task_units;
  atomic_bool has_failed;
} plan;

static void units_task(void *context, int64_t task, float *scratch) {
  plan *p = context;
  for (int64_t unit = task * p->task_units; unit < lz_min64((task + 1) * p->task_units, p->units); unit++) {
    if (!p->run(p, unit, scratch)) atomic_store(&p->has_failed, true);
  }
}

// The threads share each image if there are too few to go round.
static bool run_units(const lz_cpu *cpu, plan *p) {
  const lz_channel_groups *g = &p->shape;
  const lz_cpu alone = {.simd = cpu->simd, .threads = 1};
  p->members = g->channels / g->groups;
  p->unit_channels = g->is_channels_last ? g->channels : p->members;
  p->units = g->batch * g->channels / p->unit_channels;
  p->task_units = lz_ceil_div(TASK_FLOATS, p->unit_channels * g->pixels);
  const bool shares_each = g->is_channels_last && g->batch < cpu->threads;
  p->cpu = shares_each ? *cpu : alone;
  const lz_tasks job = {lz_ceil_div(p->units, p->task_units),
                        (double)(g->batch * g->channels * (g->pixels + 20)), UNIT_VECTORS * p->unit_channels,
                        units_task, p};
  return lz_cpu_run(shares_each ? &alone : cpu, &job) && !atomic_load(&p->has_failed);
}

// ---- Forward ----

static bool normalize_group(const plan *p, int64_t group, float *vectors) {
  const lz_group_norm_arrays *n = p->forward;
  const int64_t size = p->members * p->shape.pixels, channel = group % p->shape.groups * p->members;
  p->cpu.simd->layer_norm(&(lz_norm_rows_args){1, size, n->x + group * size, .epsilon = n->epsilon,
                                               .mean = n->mean + group,
                                               .inverse_std = n->inverse_std + group});
  for (int64_t c = 0; c < p->members; c++) vectors[c] = n->inverse_std[group] * n->scale[channel + c];
  p->cpu.simd->plane_affine(&(lz_plane_args){p->members, p->shape.pixels, n->x + group * size,
                                             .center = n->mean[group], .scale = vectors,
                                             .shift = n->bias + channel, .out = n->y + group * size});
  return true;
}

static bool normalize_image(const plan *p, int64_t image, float *vectors) {
  const lz_group_norm_arrays *n = p->forward;
  const lz_columns shape = {p->shape.pixels, p->shape.channels};
  const int64_t first = image * shape.rows * shape.cols;
  float *means = vectors, *variances = vectors + shape.cols, *gains = vectors + 2 * shape.cols;
  if (!lz_columns_moments(&p->cpu, shape, n->x + first, means, variances)) return false;
  for (int64_t start = 0, group = image * p->shape.groups; start < shape.cols; start += p->members, group++) {
    const int64_t end = start + p->members;
    double mean = 0, variance = 0;
    for (int64_t c = start; c < end; c++) mean += means[c];
    mean /= (double)p->members;
    for (int64_t c = start; c < end; c++) variance += variances[c] + (means[c] - mean) * (means[c] - mean);
    n->mean[group] = (float)mean;
    n->inverse_std[group] = 1 / sqrtf((float)(variance / (double)p->members) + n->epsilon);
    for (int64_t c = start; c < end; c++) {
      means[c] = n->mean[group];
      gains[c] = n->inverse_std[group] * n->scale[c];
    }
  }
  const lz_epilogue affine = {.scale = gains, .shift = n->bias};
  return lz_columns_normalize(&p->cpu, shape, n->x + first, means, &affine, n->y + first);
}

bool lz_groups_normalize(const lz_cpu *cpu, const lz_channel_groups *grouping,
                         const lz_group_norm_arrays *arrays) {
  return run_units(
      cpu, &(plan){*grouping, grouping->is_channels_last ? normalize_image : normalize_group, arrays});
}

// ---- Backward ----

// For each channel: dx = d * of_d + of_one + dy * of_dy, with d = x - mean.
typedef struct {
  float *of_d, *of_one, *of_dy;
} factors;

static factors factors_at(const plan *p, float *vectors) {
  return (factors){vectors, vectors + p->unit_channels, vectors + 2 * p->unit_channels};
}

// With g = dy * scale: dx = (g - mean(g) - d * mean(g d) * inverse_std²) * inverse_std. The group's planes
// come with Σ dy and Σ dy d.
static void find_factors(const plan *p, int64_t group, factors out) {
  const float *scale = p->gradient->scale + group % p->shape.groups * p->members;
  const float inverse_std = p->gradient->inverse_std[group];
  float *sums = p->sums + group * p->members, *products = p->products + group * p->members;
  double sum = 0, product = 0;
  for (int64_t c = 0; c < p->members; c++) {
    products[c] *= inverse_std;
    sum += (double)sums[c] * scale[c];
    product += (double)products[c] * scale[c];
  }
  const double share = -inverse_std / (double)(p->members * p->shape.pixels);
  for (int64_t c = 0; c < p->members; c++) {
    out.of_d[c] = (float)(product * share * inverse_std);
    out.of_one[c] = (float)(sum * share);
    out.of_dy[c] = scale[c] * inverse_std;
  }
}

static bool group_gradient(const plan *p, int64_t group, float *vectors) {
  const lz_norm_gradient *g = p->gradient;
  const int64_t plane = group * p->members, first = plane * p->shape.pixels;
  const factors f = factors_at(p, vectors);
  const lz_plane_args planes = {.rows = p->members,
                                .width = p->shape.pixels,
                                .x = g->x + first,
                                .other = g->dy + first,
                                .center = g->mean[group],
                                .sum = p->sums + plane,
                                .product = p->products + plane,
                                .scale = f.of_d,
                                .shift = f.of_one,
                                .other_scale = f.of_dy,
                                .out = g->dx + first};
  p->cpu.simd->plane_sums(&planes);
  find_factors(p, group, f);
  p->cpu.simd->plane_affine(&planes);
  return true;
}

static bool image_gradient(const plan *p, int64_t image, float *vectors) {
  const lz_norm_gradient *g = p->gradient;
  const lz_columns shape = {p->shape.pixels, p->shape.channels};
  const int64_t plane = image * shape.cols, first = plane * shape.rows, groups = p->shape.groups;
  float *means = vectors + 3 * shape.cols;
  for (int64_t c = 0; c < shape.cols; c++) means[c] = g->mean[image * groups + c / p->members];
  if (!lz_columns_products(&p->cpu, shape, g->x + first, means, g->dy + first, p->sums + plane,
                           p->products + plane))
    return false;
  for (int64_t i = 0; i < groups; i++)
    find_factors(p, image * groups + i, factors_at(p, vectors + i * p->members));
  const factors f = factors_at(p, vectors);
  return lz_columns_map(&p->cpu, shape,
                        (lz_column_affine_args){.x = g->x + first,
                                                .center = means,
                                                .scale = f.of_d,
                                                .shift = f.of_one,
                                                .other = g->dy + first,
                                                .other_scale = f.of_dy,
                                                .out = g->dx + first});
}

bool lz_groups_normalize_gradient(const lz_cpu *cpu, const lz_channel_groups *grouping,
                                  const lz_norm_gradient *gradient) {
  const lz_columns planes = {grouping->batch, grouping->channels};
  plan p = {*grouping, grouping->is_channels_last ? image_gradient : group_gradient, .gradient = gradient};
  p.sums = lz_scratch_acquire(2 * planes.rows * planes.cols);
  if (!p.sums) return false;
  p.products = p.sums + planes.rows * planes.cols;
  const bool done = run_units(cpu, &p) && lz_columns_sum(cpu, planes, 1, p.sums, gradient->dbias) &&
                    lz_columns_sum(cpu, planes, 1, p.products, gradient->dscale);
  lz_scratch_release(p.sums);
  return done;
}
