#include "backends/cpu/kernels/sample.h"

#include <string.h>

typedef struct {
  const lz_simd *simd;
  lz_sample_args first_image;
  int64_t pixels, pieces, piece_size;
} plan;

static void clear_channels(const plan *p, const lz_sample_args *part) {
  const int64_t count = part->end_channel - part->first_channel, channels = part->sampling->channels;
  if (!part->sampling->is_channels_last || count == channels) {
    memset(part->out + part->first_channel * p->pixels, 0, lz_float_bytes(count * p->pixels));
    return;
  }
  for (int64_t i = 0; i < p->pixels; i++)
    memset(part->out + i * channels + part->first_channel, 0, lz_float_bytes(count));
}

// Any two points may add to one pixel, so for the image's gradient the pieces are of channels, not of points.
static void sample_task(void *context, int64_t task, float *scratch) {
  (void)scratch;
  const plan *p = context;
  lz_sample_args part = p->first_image;
  const lz_sampling *s = part.sampling;
  const int64_t image = task / p->pieces, first = task % p->pieces * p->piece_size;
  const int64_t image_at = image * s->channels * p->pixels, samples_at = image * s->channels * s->points,
                grid_at = image * s->points * s->rank;
  part.grid += grid_at;
  if (part.image) part.image += image_at;
  if (part.dy) part.dy += samples_at;
  if (part.task == LZ_SAMPLE_IMAGE_GRADIENT) {
    part.out += image_at;
    part.first_channel = first;
    part.end_channel = lz_min64(first + p->piece_size, s->channels);
    clear_channels(p, &part);
  } else {
    part.out += part.task == LZ_SAMPLE_VALUES ? samples_at : grid_at;
    part.first_point = first;
    part.end_point = lz_min64(first + p->piece_size, s->points);
  }
  p->simd->sample(&part);
}

bool lz_sampling_run(const lz_cpu *cpu, const lz_sampling *sampling, lz_sample_task task, const float *image,
                     const float *grid, const float *dy, float *out) {
  enum { TASK_POINTS = 1024 };
  const lz_sampling *s = sampling;
  plan p = {cpu->simd, {s, task, 0, s->points, 0, s->channels, image, grid, dy, out}, 1};
  double cycles = (double)(s->batch * s->points) * (4 + (double)s->channels / 4);
  for (int dim = 0; dim < s->rank; dim++) {
    p.pixels *= s->sizes[dim];
    cycles *= (double)s->taps;
  }
  const bool cuts_channels = task == LZ_SAMPLE_IMAGE_GRADIENT;
  const int64_t channels = lz_ceil_div(s->channels, lz_ceil_div(lz_cpu_threads_for(cpu, cycles), s->batch));
  p.piece_size = cuts_channels ? lz_round_up(channels, s->is_channels_last ? LZ_MAX_LANES : 1) : TASK_POINTS;
  p.pieces = lz_ceil_div(cuts_channels ? s->channels : s->points, p.piece_size);
  return lz_cpu_run(cpu, &(lz_tasks){s->batch * p.pieces, cycles, 0, sample_task, &p});
}
