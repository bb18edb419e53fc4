// Interprets a fusion (fusion.h). 32-bit elements that lie in order are read and written where they are.
// Anything else passes through its slot's own block.
#include "backends/cpu/simd/elements.h"
#include "backends/cpu/simd/special.h"

typedef struct {
  float *data;
  int64_t step;  // From one vector to the next: 0 where the whole block is one number.
} slot;

LZ_INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

// ---- Inputs ----

// May write up to a vector past `count`.
LZ_INLINE void read_run(const void *buffer, lz_element element, int64_t at, int64_t stride, int64_t count,
                        float *to) {
  int64_t i = 0;
  if (stride == 0) {
    const lz_vec number = lz_element_repeat(buffer, element, at);
    for (; i < count; i += LZ_LANES) lz_vec_store(to + i, number);
  } else if (lz_element_bytes(element) == 0) {
    for (; i < count; i += LZ_LANES)
      lz_vec_store(to + i, lz_element_positions(element, at + i * stride, stride));
  } else if (stride == 1) {
    for (; i + LZ_LANES <= count; i += LZ_LANES)
      lz_vec_store(to + i, lz_element_load(buffer, element, at + i));
    if (element == LZ_ELEMENT_WORD && i < count) {
      lz_vec_store(to + i, lz_vec_load_first((const float *)buffer + at + i, count - i));
      return;
    }
  }
  for (; i < count; i++) {
    const uint32_t bits = lz_element_read(buffer, element, at + i * stride);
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

typedef void reader(const lz_fusion_input *input, const void *buffer, cursor *place, int64_t count,
                    float *to);

#define DEFINE_READER(NAME, ...) \
  static void read_##NAME(const lz_fusion_input *input, const void *buffer, cursor *place, int64_t count, \
                          float *to) { \
    read_runs(input, buffer, LZ_ELEMENT_##NAME, place, count, to); \
  }
LZ_ELEMENTS(DEFINE_READER)

#define NAME_READER(NAME, ...) read_##NAME,
static reader *const readers[] = {LZ_ELEMENTS(NAME_READER)};

static slot read_block(const lz_fusion_input *input, void *buffer, cursor *place, int64_t count,
                       float *block) {
  // NOLINTNEXTLINE(clang-analyzer-core.UndefinedBinaryOperatorResult): each input that varies has a cursor.
  const bool is_one_run = place->index[INNER] + count <= input->size[INNER];
  const int64_t at = place->at, stride = input->stride[INNER];
  if (is_one_run && stride == 0) {
    lz_vec_store(block, lz_element_repeat(buffer, (lz_element)input->element, at));
    advance(place, input, count);
    return (slot){block, 0};
  }
  if (is_one_run && stride == 1 && input->element == LZ_ELEMENT_WORD) {
    advance(place, input, count);
    if (count % LZ_LANES == 0) return (slot){(float *)buffer + at, LZ_LANES};
    read_run(buffer, LZ_ELEMENT_WORD, at, 1, count, block);
    return (slot){block, LZ_LANES};
  }
  // Stale lanes past the end could be subnormal, and slow.
  lz_vec_store(block + count, (lz_vec){0});
  readers[input->element](input, buffer, place, count, block);
  return (slot){block, LZ_LANES};
}

LZ_INLINE lz_vec read_one_number(const lz_fusion_input *input, void *const *buffers) {
  const lz_element element = (lz_element)input->element;
  if (input->buffer >= 0) return lz_element_repeat(buffers[input->buffer], element, input->offset);
  return lz_element_repeat(&input->offset, element, lz_element_bytes(element) ? 0 : input->offset);
}

// ---- Instructions ----

typedef struct {
  const char *next;
  int64_t step;  // In bytes, for each vector computed.
} fetch;

typedef void operation(const lz_instruction *step, const slot *slots, float *to, int64_t count, fetch ahead);

// Memory would idle while a block is computed, so each instruction also fetches a part of a later one.
#define DEFINE_OP(NAME, result) \
  static void run_##NAME(const lz_instruction *step, const slot *slots, float *to, int64_t count, \
                         fetch ahead) { \
    slot x = slots[step->a], y = slots[step->b], z = slots[step->c]; \
    _Pragma("GCC unroll 2") for (const float *end = to + count; to < end; to += LZ_LANES) { \
      const lz_vec a = lz_vec_load(x.data), b = lz_vec_load(y.data), c = lz_vec_load(z.data); \
      const lz_ivec i = (lz_ivec)a, j = (lz_ivec)b; \
      const lz_uvec u = (lz_uvec)a, v = (lz_uvec)b; \
      (void)c, (void)i, (void)j, (void)u, (void)v; \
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
static operation *const ops[LZ_FUSION_OP_COUNT] = {LZ_FUSION_OPS(NAME_OP)};

typedef struct {
  const lz_fusion *fusion;
  float *scratch;
  int64_t slot_floats, first_temporary;
  slot slots[LZ_FUSION_MAX_SLOTS];
  // The inputs and outputs of 16-bit floats that lie in order.
  const uint16_t *narrow_arrays[LZ_FUSION_MAX_INPUTS + LZ_FUSION_MAX_OUTPUTS];
  int narrow_count;
} machine;

LZ_INLINE float *block_of(const machine *m, int64_t index) { return m->scratch + index * m->slot_floats; }

// What is computed from single numbers is one too. It lies in the spare vector, because the instruction that
// reads it last may write the same slot.
LZ_INLINE void run_instruction(machine *m, const lz_instruction *step, int64_t count, fetch ahead) {
  slot *slots = m->slots, *target = &slots[step->target];
  const bool is_one_number = step->target >= m->first_temporary &&
                             !(slots[step->a].step | slots[step->b].step | slots[step->c].step);
  if (__builtin_expect(!is_one_number && target->step, true)) {
    ops[step->op](step, slots, target->data, count, ahead);
    return;
  }
  float *to = block_of(m, step->target) + (is_one_number ? m->slot_floats - LZ_FUSION_SPARE : 0);
  ops[step->op](step, slots, to, is_one_number ? 1 : count, ahead);
  *target = (slot){to, is_one_number ? 0 : LZ_LANES};
}

LZ_INLINE bool is_narrow_float(int64_t element) {
  return element == LZ_ELEMENT_BF16 || element == LZ_ELEMENT_F16;
}

static void find_narrow_arrays(machine *m, const lz_fusion_args *args) {
  const lz_fusion *fusion = m->fusion;
  m->narrow_count = 0;
  for (int64_t i = 0; i < fusion->input_count; i++) {
    const lz_fusion_input *input = &lz_fusion_inputs(fusion)[i];
    if (is_narrow_float(input->element) && input->size[INNER] == fusion->count && input->stride[INNER] == 1)
      m->narrow_arrays[m->narrow_count++] = (const uint16_t *)args->buffers[input->buffer] + input->offset;
  }
  for (int64_t i = 0; i < fusion->output_count; i++) {
    if (is_narrow_float(lz_fusion_output_elements(fusion)[i]))
      m->narrow_arrays[m->narrow_count++] = args->outputs[i];
  }
}

// Where the arrays that are used in place, and those of 16-bit floats, will be two blocks on. Returns their
// number.
static int find_later_blocks(const machine *m, int64_t at, const char **out_arrays) {
  int count = 0;
  for (; count < m->narrow_count; count++)
    out_arrays[count] = (const char *)(m->narrow_arrays[count] + at + 2 * LZ_FUSION_BLOCK);
  for (int64_t i = 0; i < m->first_temporary; i++) {
    // NOLINTNEXTLINE(clang-analyzer-core.UndefinedBinaryOperatorResult): these are among the slots.
    if (m->slots[i].data == block_of(m, i)) continue;
    const char *later = (const char *)(m->slots[i].data + 2 * LZ_FUSION_BLOCK);
    bool is_new = true;
    for (int j = 0; j < count; j++) is_new &= out_arrays[j] != later;
    if (is_new) out_arrays[count++] = later;
  }
  return count;
}

static void run_instructions(machine *m, int64_t at, int64_t count) {
  const lz_fusion *fusion = m->fusion;
  const char *arrays[LZ_FUSION_MAX_SLOTS];
  const int array_count = fusion->count > 2 * LZ_FUSION_BLOCK ? find_later_blocks(m, at, arrays) : 0;
  int parts = 1;
  while (parts < 8 && 2 * parts * array_count <= fusion->instruction_count) parts *= 2;
  const int shift = __builtin_ctz((unsigned)parts);
  const int64_t step = (int64_t)sizeof(lz_vec) >> shift, part_bytes = step * (LZ_FUSION_BLOCK / LZ_LANES);
  const lz_instruction *code = lz_fusion_instructions(fusion);
  for (int i = 0; i < fusion->instruction_count; i++) {
    const int array = i >> shift;
    const fetch ahead = array < array_count ? (fetch){arrays[array] + (i & (parts - 1)) * part_bytes, step}
                                            : (fetch){(const char *)m->scratch, 0};
    run_instruction(m, &code[i], count, ahead);
  }
}

// ---- Outputs ----

LZ_INLINE void write_run(const float *block, lz_element element, void *buffer, int64_t at, int64_t count) {
  int64_t i = 0;
  for (; i + LZ_LANES <= count; i += LZ_LANES)
    lz_element_store(lz_vec_load(block + i), element, buffer, at + i, LZ_LANES);
  if (i < count) lz_element_store(lz_vec_load(block + i), element, buffer, at + i, count - i);
}

LZ_INLINE float sum_of_block(const float *block, int64_t count) {
  lz_vec sums[4] = {0};
  int64_t i = 0;
  for (; i + 4 * LZ_LANES <= count; i += 4 * LZ_LANES)
    LZ_UNROLL for (int j = 0; j < 4; j++) sums[j] += lz_vec_load(block + i + j * LZ_LANES);
  for (; i < count; i += LZ_LANES) sums[0] += lz_vec_load_first(block + i, count - i);
  return lz_vec_sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

static void write_block(const float *block, lz_element element, void *buffer, int64_t at, int64_t count) {
#define WRITE(NAME, ...) \
  case LZ_ELEMENT_##NAME: write_run(block, LZ_ELEMENT_##NAME, buffer, at, count); break;
  switch (element) {
    LZ_STORED_ELEMENTS(WRITE)
    case LZ_ELEMENT_BLOCK_SUM: ((float *)buffer)[at / LZ_FUSION_BLOCK] = sum_of_block(block, count); break;
    default: break;
  }
}

void LZ_SIMD(fusion)(const lz_fusion_args *args) {
  const lz_fusion *fusion = args->fusion;
  const lz_fusion_input *inputs = lz_fusion_inputs(fusion);
  const int64_t *elements = lz_fusion_output_elements(fusion);
  machine m;  // An initializer would clear all the slots.
  m.fusion = fusion;
  m.scratch = args->scratch;
  m.slot_floats = lz_fusion_slot_floats(fusion);
  m.first_temporary = fusion->input_count + fusion->output_count;
  find_narrow_arrays(&m, args);
  slot *outputs = m.slots + fusion->input_count;
  cursor places[LZ_FUSION_MAX_INPUTS];
  uint64_t varying = 0;  // A bit for each input.
  for (int64_t i = 0; i < fusion->input_count; i++) {
    const lz_fusion_input *input = &inputs[i];
    m.slots[i] = (slot){block_of(&m, i), 0};
    if (lz_fusion_reads_one_number(fusion, input)) {
      lz_vec_store(block_of(&m, i), read_one_number(input, args->buffers));
    } else {
      varying |= (uint64_t)1 << i;
      places[i] = cursor_at(input, args->first);
    }
  }
  for (int64_t i = fusion->input_count; i < fusion->slot_count; i++)
    m.slots[i] = (slot){block_of(&m, i), LZ_LANES};

  for (int64_t at = args->first; at < args->end; at += LZ_FUSION_BLOCK) {
    const int64_t count = least(LZ_FUSION_BLOCK, args->end - at);
    for (uint64_t left = varying; left; left &= left - 1) {
      const int i = __builtin_ctzll(left);
      // Positions read no memory, so any will do.
      void *buffer = inputs[i].buffer < 0 ? m.scratch : args->buffers[inputs[i].buffer];
      m.slots[i] = read_block(&inputs[i], buffer, &places[i], count, block_of(&m, i));
    }
    for (int64_t i = 0; i < fusion->output_count; i++) {
      const bool is_direct = elements[i] == LZ_ELEMENT_WORD && count % LZ_LANES == 0;
      outputs[i].data = is_direct ? (float *)args->outputs[i] + at : block_of(&m, fusion->input_count + i);
    }
    run_instructions(&m, at, count);
    for (int64_t i = 0; i < fusion->output_count; i++) {
      if (outputs[i].data == block_of(&m, fusion->input_count + i))
        write_block(outputs[i].data, (lz_element)elements[i], args->outputs[i], at, count);
    }
  }
}
