// Interprets a fusion (fusion.h). Float32 that lies in order is read and written where it is. Anything else
// passes through its slot's own block.
#include "backends/cpu/simd/functions.h"

typedef uint16_t halves __attribute__((vector_size(LZ_LANES * sizeof(uint16_t))));
typedef int8_t bytes __attribute__((vector_size(LZ_LANES)));
// Compilers convert well only between neighbouring widths.
typedef int16_t shorts __attribute__((vector_size(sizeof(halves))));

typedef struct {
  float *data;
  int64_t step;  // From one vector to the next: 0 where the whole block is one number.
} slot;

LZ_INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

// ---- Inputs ----

LZ_INLINE uint32_t bits_at(const void *buffer, lz_element element, int64_t at) {
  if (element == LZ_ELEMENT_BF16) return (uint32_t)((const uint16_t *)buffer)[at] << 16;
  if (element == LZ_ELEMENT_BOOL) return ((const uint8_t *)buffer)[at] ? UINT32_MAX : 0;
  uint32_t bits;
  memcpy(&bits, (const float *)buffer + at, sizeof bits);
  return bits;
}

LZ_INLINE lz_vec repeated(uint32_t bits) { return (lz_vec)((lz_uvec){0} + bits); }

LZ_INLINE lz_vec vector_at(const void *buffer, lz_element element, int64_t at) {
  if (element == LZ_ELEMENT_F32) return lz_vec_load((const float *)buffer + at);
  if (element == LZ_ELEMENT_BF16) {
    halves narrow;
    memcpy(&narrow, (const uint16_t *)buffer + at, sizeof narrow);
    return (lz_vec)(__builtin_convertvector(narrow, lz_uvec) << 16);
  }
  bytes flags;
  memcpy(&flags, (const uint8_t *)buffer + at, sizeof flags);
  return (lz_vec) __builtin_convertvector(__builtin_convertvector(flags != 0, shorts), lz_ivec);
}

// May write up to a vector past `count`.
LZ_INLINE void read_run(const void *buffer, lz_element element, int64_t at, int64_t stride, int64_t count,
                        float *to) {
  int64_t i = 0;
  if (stride == 0) {
    const lz_vec number = repeated(bits_at(buffer, element, at));
    for (; i < count; i += LZ_LANES) lz_vec_store(to + i, number);
  } else if (stride == 1) {
    for (; i + LZ_LANES <= count; i += LZ_LANES) lz_vec_store(to + i, vector_at(buffer, element, at + i));
    if (element == LZ_ELEMENT_F32 && i < count) {
      lz_vec_store(to + i, lz_vec_load_first((const float *)buffer + at + i, count - i));
      return;
    }
  }
  for (; i < count; i++) {
    const uint32_t bits = bits_at(buffer, element, at + i * stride);
    memcpy(to + i, &bits, sizeof bits);
  }
}

// Where an input's next element is.
typedef struct {
  int64_t at, index[LZ_FUSION_RANK];
} cursor;

enum { INNER = LZ_FUSION_RANK - 1 };

static cursor cursor_at(const lz_fusion_input *input, int64_t position) {
  cursor place = {input->offset};
  for (int dim = INNER; position > 0; dim--) {
    place.index[dim] = position % input->size[dim];
    place.at += place.index[dim] * input->stride[dim];
    position /= input->size[dim];
  }
  return place;
}

// At most to the end of the innermost dimension.
LZ_INLINE void advance(cursor *place, const lz_fusion_input *input, int64_t count) {
  place->index[INNER] += count;
  place->at += count * input->stride[INNER];
  LZ_UNROLL for (int dim = INNER; dim > 0; dim--) {
    if (place->index[dim] < input->size[dim]) return;
    place->index[dim] = 0;
    place->index[dim - 1]++;
    place->at += input->stride[dim - 1] - input->size[dim] * input->stride[dim];
  }
}

LZ_INLINE void read_runs(const lz_fusion_input *input, const void *buffer, lz_element element, cursor *place,
                         int64_t count, float *to) {
  const lz_fusion_input walk = *input;  // Copies cannot alias the stores.
  cursor next = *place;
  for (int64_t done = 0, run; done < count; done += run) {
    run = least(count - done, walk.size[INNER] - next.index[INNER]);
    read_run(buffer, element, next.at, walk.stride[INNER], run, to + done);
    advance(&next, &walk, run);
  }
  *place = next;
}

static slot read_block(const lz_fusion_input *input, void *buffer, cursor *place, int64_t count,
                       float *block) {
  // NOLINTNEXTLINE(clang-analyzer-core.UndefinedBinaryOperatorResult): each input with a buffer has a cursor.
  const bool is_one_run = place->index[INNER] + count <= input->size[INNER];
  const int64_t at = place->at, stride = input->stride[INNER];
  if (is_one_run && stride == 0) {
    lz_vec_store(block, repeated(bits_at(buffer, (lz_element)input->element, at)));
    advance(place, input, count);
    return (slot){block, 0};
  }
  if (is_one_run && stride == 1 && input->element == LZ_ELEMENT_F32 && count % LZ_LANES == 0) {
    advance(place, input, count);
    return (slot){(float *)buffer + at, LZ_LANES};
  }
  // Stale lanes past the end could be subnormal, and slow.
  lz_vec_store(block + count, (lz_vec){0});
  switch (input->element) {
    case LZ_ELEMENT_F32: read_runs(input, buffer, LZ_ELEMENT_F32, place, count, block); break;
    case LZ_ELEMENT_BF16: read_runs(input, buffer, LZ_ELEMENT_BF16, place, count, block); break;
    default: read_runs(input, buffer, LZ_ELEMENT_BOOL, place, count, block);
  }
  return (slot){block, LZ_LANES};
}

// ---- Instructions ----

typedef struct {
  const char *next;
  int64_t step;  // In bytes, for each vector computed.
} fetch;

// Memory would idle while a block is computed, so each instruction also fetches a part of a later one.
#define DEFINE_OP(NAME, result) \
  static void run_##NAME(const lz_instruction *step, const slot *slots, int64_t count, fetch ahead) { \
    slot x = slots[step->a], y = slots[step->b], z = slots[step->c]; \
    float *to = slots[step->target].data; \
    _Pragma("GCC unroll 2") for (const float *end = to + count; to < end; to += LZ_LANES) { \
      const lz_vec a = lz_vec_load(x.data), b = lz_vec_load(y.data), c = lz_vec_load(z.data); \
      (void)b, (void)c; \
      lz_vec_store(to, (lz_vec)(result)); \
      __builtin_prefetch(ahead.next, 0, 2); \
      ahead.next += ahead.step; \
      x.data += x.step; \
      y.data += y.step; \
      z.data += z.step; \
    } \
  }
LZ_FUSION_OPS(DEFINE_OP)

#define NAME_OP(NAME, ...) run_##NAME,
static void (*const ops[LZ_FUSION_OP_COUNT])(const lz_instruction *, const slot *, int64_t,
                                             fetch) = {LZ_FUSION_OPS(NAME_OP)};

static void run_instructions(const lz_fusion *fusion, const slot *slots, const float *scratch,
                             int64_t count) {
  const char *arrays[LZ_FUSION_MAX_SLOTS];
  int array_count = 0;
  for (int64_t i = 0; i < fusion->input_count + fusion->output_count; i++) {
    // NOLINTNEXTLINE(clang-analyzer-core.UndefinedBinaryOperatorResult): these are among the slots.
    if (slots[i].data == scratch + i * LZ_FUSION_SLOT_FLOATS) continue;
    const char *later = (const char *)(slots[i].data + 2 * LZ_FUSION_BLOCK);
    bool is_new = true;
    for (int j = 0; j < array_count; j++) is_new &= arrays[j] != later;
    if (is_new) arrays[array_count++] = later;
  }
  int parts = 1;
  while (parts < 8 && 2 * parts * array_count <= fusion->instruction_count) parts *= 2;
  const int64_t step = (int64_t)sizeof(lz_vec) / parts, part_bytes = step * (LZ_FUSION_BLOCK / LZ_LANES);
  const lz_instruction *code = lz_fusion_instructions(fusion);
  for (int i = 0; i < fusion->instruction_count; i++) {
    const int array = i >> __builtin_ctz((unsigned)parts);
    const fetch ahead = array < array_count ? (fetch){arrays[array] + (i & (parts - 1)) * part_bytes, step}
                                            : (fetch){(const char *)scratch, 0};
    ops[code[i].op](&code[i], slots, count, ahead);
  }
}

// ---- Outputs ----

LZ_INLINE void write_lanes(lz_vec v, lz_element element, void *buffer, int64_t at, int64_t count) {
  if (element == LZ_ELEMENT_F32) {
    lz_vec_store_first((float *)buffer + at, v, count);
  } else if (element == LZ_ELEMENT_BF16) {
    const halves narrow = __builtin_convertvector((lz_uvec)v >> 16, halves);
    memcpy((uint16_t *)buffer + at, &narrow, (size_t)count * sizeof(uint16_t));
  } else {
    const bytes flags = __builtin_convertvector(__builtin_convertvector((lz_ivec)v, shorts), bytes) & 1;
    memcpy((uint8_t *)buffer + at, &flags, (size_t)count);
  }
}

static void write_block(const float *block, lz_element element, void *buffer, int64_t at, int64_t count) {
  int64_t i = 0;
  for (; i + LZ_LANES <= count; i += LZ_LANES)
    write_lanes(lz_vec_load(block + i), element, buffer, at + i, LZ_LANES);
  if (i < count) write_lanes(lz_vec_load(block + i), element, buffer, at + i, count - i);
}

void LZ_SIMD(fusion)(const lz_fusion_args *args) {
  const lz_fusion *fusion = args->fusion;
  const lz_fusion_input *inputs = lz_fusion_inputs(fusion);
  const int64_t *elements = lz_fusion_output_elements(fusion);
  slot slots[LZ_FUSION_MAX_SLOTS], *outputs = slots + fusion->input_count;
  cursor places[LZ_FUSION_MAX_INPUTS];
#define BLOCK_OF(index) (args->scratch + (index)*LZ_FUSION_SLOT_FLOATS)
  for (int64_t i = 0; i < fusion->slot_count; i++) slots[i] = (slot){BLOCK_OF(i), LZ_LANES};
  for (int64_t i = 0; i < fusion->input_count; i++) {
    if (inputs[i].buffer >= 0) {
      places[i] = cursor_at(&inputs[i], args->first);
    } else {
      lz_vec_store(BLOCK_OF(i), repeated((uint32_t)inputs[i].offset));
      slots[i].step = 0;
    }
  }

  for (int64_t at = args->first; at < args->end; at += LZ_FUSION_BLOCK) {
    const int64_t count = least(LZ_FUSION_BLOCK, args->end - at);
    for (int64_t i = 0; i < fusion->input_count; i++) {
      if (inputs[i].buffer < 0) continue;
      slots[i] = read_block(&inputs[i], args->buffers[inputs[i].buffer], &places[i], count, BLOCK_OF(i));
    }
    for (int64_t i = 0; i < fusion->output_count; i++) {
      const bool is_direct = elements[i] == LZ_ELEMENT_F32 && count % LZ_LANES == 0;
      outputs[i].data = is_direct ? (float *)args->outputs[i] + at : BLOCK_OF(fusion->input_count + i);
    }
    run_instructions(fusion, slots, args->scratch, count);
    for (int64_t i = 0; i < fusion->output_count; i++) {
      if (outputs[i].data == BLOCK_OF(fusion->input_count + i))
        write_block(outputs[i].data, (lz_element)elements[i], args->outputs[i], at, count);
    }
  }
}
