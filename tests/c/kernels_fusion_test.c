// Fusions against a model that takes one element at a time.
#include <math.h>
#include <string.h>

#include "backends/cpu/kernels/fusion.h"
#include "kernels_support.h"

static lz_fusion *make_fusion(lz_fusion header, const lz_fusion_input *inputs, const int64_t *elements,
                              const lz_instruction *code) {
  lz_fusion *fusion = test_alloc(1, 4096);
  *fusion = header;
  memcpy((void *)lz_fusion_inputs(fusion), inputs, (size_t)header.input_count * sizeof *inputs);
  memcpy((void *)lz_fusion_output_elements(fusion), elements, (size_t)header.output_count * sizeof *elements);
  memcpy((void *)lz_fusion_instructions(fusion), code, (size_t)header.instruction_count * sizeof *code);
  return fusion;
}

static lz_fusion_input in_order(int64_t buffer, int64_t count) {
  return (lz_fusion_input){LZ_ELEMENT_WORD, buffer, 0, {1, 1, 1, 1, count}, {0, 0, 0, 0, 1}};
}

// `sizes` in any order in memory, with gaps or repeats.
static lz_fusion_input random_view(lz_element element, int64_t buffer, const int64_t *sizes,
                                   int64_t *out_extent) {
  lz_fusion_input view = {element, buffer, random_int(0, 3)};
  const int64_t inner = one_in(2) ? 0 : random_int(0, LZ_FUSION_RANK - 1);
  int64_t stride = 1;
  *out_extent = view.offset + 1;
  for (int64_t i = LZ_FUSION_RANK - 1; i >= 0; i--) {
    const int64_t dim = (i + inner) % LZ_FUSION_RANK;
    view.size[dim] = sizes[dim];
    view.stride[dim] = one_in(4) ? 0 : stride;
    stride = stride * sizes[dim] + one_in(4);
    *out_extent += (sizes[dim] - 1) * view.stride[dim];
  }
  return view;
}

static int64_t place_in(const lz_fusion_input *view, int64_t position) {
  int64_t at = view->offset;
  for (int dim = LZ_FUSION_RANK - 1; dim >= 0; position /= view->size[dim--])
    at += position % view->size[dim] * view->stride[dim];
  return at;
}

static int64_t random_sizes(int64_t *out_sizes) {
  int64_t count = 1;
  const bool is_flat = one_in(3);
  for (int dim = 0; dim < LZ_FUSION_RANK - 1; dim++) count *= out_sizes[dim] = is_flat ? 1 : random_int(1, 2);
  return count * (out_sizes[LZ_FUSION_RANK - 1] = random_int(1, one_in(2) ? 40 : 1200));
}

// ---- The model ----

typedef union {
  uint32_t u;
  int32_t i;
  float f;
} word;

static word of_float(double x) { return (word){.f = (float)x}; }
static word of_int(int64_t x) { return (word){(uint32_t)x}; }
static word of_flag(bool x) { return of_int(x ? -1 : 0); }
static bool are_alike(word a, word b, bool as_floats) {
  return a.u == b.u || (as_floats && isnan(a.f) && isnan(b.f));
}

static word nearest_float(double x, int digits, int least_exponent, double limit) {
  if (x == 0 || !isfinite(x)) return of_float(x);
  const double unit = exp2(fmax(logb(x), least_exponent) + 1 - digits), nearest = nearbyint(x / unit) * unit;
  return of_float(fabs(nearest) < limit ? nearest : x * INFINITY);
}

static word value_of_half(uint16_t half) {
  const int exponent = half >> 10 & 31, fraction = half & 1023;
  const double finite = exponent ? ldexp(1024 + fraction, exponent - 25) : ldexp(fraction, -24);
  return of_float(copysign(exponent < 31 ? finite : fraction ? NAN : INFINITY, half >> 15 ? -1 : 1));
}

static word model_element(const void *buffer, lz_element element, int64_t at) {
  switch (element) {
    case LZ_ELEMENT_WORD: return ((const word *)buffer)[at];
    case LZ_ELEMENT_BF16: return of_int((int64_t)((const uint16_t *)buffer)[at] << 16);
    case LZ_ELEMENT_BOOL: return of_flag(((const uint8_t *)buffer)[at]);
    case LZ_ELEMENT_F16: return value_of_half(((const uint16_t *)buffer)[at]);
    case LZ_ELEMENT_U8: return of_int(((const uint8_t *)buffer)[at]);
    case LZ_ELEMENT_I8: return of_int(((const int8_t *)buffer)[at]);
    case LZ_ELEMENT_U16: return of_int(((const uint16_t *)buffer)[at]);
    case LZ_ELEMENT_I16: return of_int(((const int16_t *)buffer)[at]);
    case LZ_ELEMENT_I64: return of_int(((const int64_t *)buffer)[at]);
    case LZ_ELEMENT_F64: return of_float(((const double *)buffer)[at]);
    case LZ_ELEMENT_I64_CLAMPED:
      return of_int(lz_max64(INT32_MIN, lz_min64(((const int64_t *)buffer)[at], INT32_MAX)));
    case LZ_ELEMENT_I64_AS_FLOAT: return (word){.f = (float)((const int64_t *)buffer)[at]};
    case LZ_ELEMENT_POSITION: return of_int(at);
    default: return of_float((double)at);
  }
}

// X(NAME, its result from the words a, b and c). None makes a NaN, whose bits would be the processor's
// choice.
#define EXACT_OPS(X) \
  X(COPY, a) \
  X(SELECT, of_int((a.u & b.u) | (~a.u & c.u))) \
  X(LT, of_flag(a.f < b.f)) \
  X(AND, of_int(a.u &b.u)) \
  X(OR, of_int(a.u | b.u)) \
  X(XOR, of_int(a.u ^ b.u)) \
  X(NOT, of_int(~a.u)) \
  X(ADD_INT, of_int((int64_t)a.i + b.i)) \
  X(SUB_INT, of_int((int64_t)a.i - b.i)) \
  X(MUL_INT, of_int((int64_t)a.i *b.i)) \
  X(NEG_INT, of_int(-(int64_t)a.i)) \
  X(ABS_INT, of_int(lz_max64(a.i, -(int64_t)a.i))) \
  X(SIGN_INT, of_int(lz_max64(-1, lz_min64(a.i, 1)))) \
  X(MAX_INT, of_int(lz_max64(a.i, b.i))) \
  X(MIN_INT, of_int(lz_min64(a.i, b.i))) \
  X(MAX_UINT, of_int(lz_max64(a.u, b.u))) \
  X(MIN_UINT, of_int(lz_min64(a.u, b.u))) \
  X(EQ_INT, of_flag(a.i == b.i)) \
  X(NE_INT, of_flag(a.i != b.i)) \
  X(LT_INT, of_flag(a.i < b.i)) \
  X(LE_INT, of_flag(a.i <= b.i)) \
  X(LT_UINT, of_flag(a.u < b.u)) \
  X(LE_UINT, of_flag(a.u <= b.u)) \
  X(SHIFT_LEFT, of_int(b.u < 32 ? a.u << b.u : 0)) \
  X(SHIFT_RIGHT, of_int(b.u < 32 ? a.u >> b.u : 0)) \
  X(SHIFT_RIGHT_SIGNED, of_int(a.i >> lz_min64(b.u, 31))) \
  X(MASK_TO_FLOAT, of_float(a.u != 0)) \
  X(MASK_TO_INT, of_int(a.u != 0)) \
  X(INT_TO_FLOAT, of_float(a.i)) \
  X(UINT_TO_FLOAT, of_float(a.u)) \
  X(FLOAT_TO_INT, of_int(isnan(a.f) ? 0 : (int64_t)fmax(INT32_MIN, fmin(a.f, INT32_MAX)))) \
  X(WRAP_TO_U8, of_int((uint8_t)a.u)) \
  X(WRAP_TO_I8, of_int((int8_t)a.u)) \
  X(WRAP_TO_U16, of_int((uint16_t)a.u)) \
  X(WRAP_TO_I16, of_int((int16_t)a.u))

static word model_op(lz_fusion_op op, word a, word b, word c) {
#define CASE(NAME, result) \
  case LZ_FUSION_##NAME: return result;
  switch (op) {
    EXACT_OPS(CASE)
    case LZ_FUSION_ROUND_TO_BF16: return nearest_float(a.f, 8, -126, 0x1p128);
    default: return nearest_float(a.f, 11, -14, 0x1p16);
  }
}

// ---- Elements ----

#define BYTES(NAME, bytes) bytes,
static const size_t element_bytes[] = {LZ_ELEMENTS(BYTES)};

// Of every length and both signs, and often at a power of two.
static int64_t random_integer(int bits) {
  const uint64_t noise = (uint64_t)random_int(0, UINT32_MAX) << 32 | (uint64_t)random_int(0, UINT32_MAX);
  const uint64_t size = (one_in(4) ? UINT64_MAX : noise) >> (64 - random_int(1, bits));
  return (int64_t)((one_in(2) ? size : ~size) + one_in(4));
}

static void *random_elements(lz_element element, int64_t count) {
  const size_t bytes = element_bytes[element];
  char *data = test_alloc(count, bytes);
  for (int64_t i = 0; i < count; i++) {
    const int64_t integer = random_integer(bytes > 4 ? 64 : 32);
    const double real = ldexp((double)integer, (int)random_int(-200, 100));
    memcpy(data + (size_t)i * bytes, element == LZ_ELEMENT_F64 ? (const void *)&real : &integer, bytes);
  }
  return data;
}

// Read as a view or as a constant, and written as it is held and, if it can be, as it was.
static void check_element(const lz_cpu *cpu, lz_element element) {
  int64_t sizes[LZ_FUSION_RANK], extent = 0;
  const int64_t count = random_sizes(sizes);
  const bool is_position = element_bytes[element] == 0, is_constant = !is_position && one_in(8);
  lz_fusion_input input = random_view(element, is_position ? -1 : 0, sizes, &extent);
  void *data = random_elements(element, extent);
  if (is_constant) {
    input = (lz_fusion_input){element, -1};
    memcpy(&input.offset, data, element_bytes[element]);
  }
  const lz_element stored = element <= LZ_ELEMENT_F64 ? element : LZ_ELEMENT_WORD;
  const lz_fusion *fusion =
      make_fusion((lz_fusion){count, 1, 2, 2, 3}, &input, (int64_t[]){LZ_ELEMENT_WORD, stored},
                  (lz_instruction[]){{LZ_FUSION_COPY, 1}, {LZ_FUSION_COPY, 2}});
  word *held = test_alloc(count, sizeof(word));
  void *copy = test_alloc(count, element_bytes[stored]);
  CHECK(lz_fusion_run(cpu, fusion, &data, (void *[]){held, copy}));
  for (int64_t i = 0; i < count; i++) {
    const word expected = model_element(data, element, is_constant ? 0 : place_in(&input, i));
    CHECK(are_alike(held[i], expected, element == LZ_ELEMENT_F16));
    CHECK(are_alike(model_element(copy, stored, i), expected, element == LZ_ELEMENT_F16));
    CHECK(element != LZ_ELEMENT_I64 || ((int64_t *)copy)[i] == expected.i);
    CHECK(element != LZ_ELEMENT_BOOL || ((uint8_t *)copy)[i] <= 1);
  }
}

static void test_elements(const lz_cpu *cpu) {
  for (int element = 0; element < LZ_COUNT_OF(element_bytes); element++)
    check_element(cpu, (lz_element)element);
}

// Every value of the type, the float32 halfway to the next, and that one's neighbours.
static void check_rounding(const lz_cpu *cpu, lz_element element, lz_fusion_op op) {
  enum { VALUES = 1 << 16, COUNT = 4 * VALUES };
  float *x = awkward_floats(COUNT + 999);
  for (int64_t i = 0; i + 1 < VALUES; i++) {
    const uint16_t pair[] = {(uint16_t)i, (uint16_t)(i + 1)};
    const double low = model_element(pair, element, 0).f, high = model_element(pair, element, 1).f;
    const double gap =
        isinf(high) ? low - model_element(&(uint16_t){(uint16_t)(i - 1)}, element, 0).f : high - low;
    const float tie = (float)(low + gap / 2);
    memcpy(x + 4 * i, (float[]){(float)low, tie, nextafterf(tie, 0), nextafterf(tie, 2 * tie)},
           sizeof(float[4]));
  }
  const lz_fusion_input input = in_order(0, COUNT + 999);
  const lz_fusion *fusion = make_fusion((lz_fusion){COUNT + 999, 1, 1, 1, 2}, &input, (int64_t[]){element},
                                        &(lz_instruction){(uint8_t)op, 1});
  uint16_t *y = test_alloc(fusion->count, sizeof(uint16_t));
  CHECK(lz_fusion_run(cpu, fusion, (void *[]){x}, (void *[]){y}));
  for (int64_t i = 0; i < fusion->count; i++) {
    const word a = {.f = x[i]};
    CHECK_THAT(are_alike(model_element(y, element, i), model_op(op, a, a, a), true), "%a became %x", x[i],
               y[i]);
  }
}

static void test_rounding(const lz_cpu *cpu) {
  check_rounding(cpu, LZ_ELEMENT_F16, LZ_FUSION_ROUND_TO_F16);
  check_rounding(cpu, LZ_ELEMENT_BF16, LZ_FUSION_ROUND_TO_BF16);
}

static void test_block_sums(const lz_cpu *cpu) {
  const int64_t count = random_int(1, one_in(2) ? 600 : 30000), blocks = lz_ceil_div(count, LZ_FUSION_BLOCK);
  const lz_fusion_input input = in_order(0, count);
  const lz_fusion *fusion =
      make_fusion((lz_fusion){count, 1, 1, 1, 2}, &input, (int64_t[]){LZ_ELEMENT_BLOCK_SUM},
                  &(lz_instruction){LZ_FUSION_EXP, 1});
  float *x = random_floats(count), *sums = stale_floats(blocks);
  if (one_in(3)) spoil(x, count);
  exact *expected = exact_zeros(blocks);
  for (int64_t i = 0; i < count; i++) exact_add(&expected[i / LZ_FUSION_BLOCK], exp((double)x[i]));
  CHECK(lz_fusion_run(cpu, fusion, (void *[]){x}, (void *[]){sums}));
  check_near("sums", sums, expected, blocks, 8);
}

// ---- Programs ----

// Few temporaries, so that instructions write the slots that they read, and single numbers turn into blocks.
// The first output takes the first input's memory.
static void test_random_program(const lz_cpu *cpu) {
#define OP(NAME, ...) LZ_FUSION_##NAME,
  static const uint8_t ops[] = {EXACT_OPS(OP)};
  enum { MASK = 4, INPUTS, STEPS = 12, FIRST_TEMPORARY = INPUTS + STEPS, TEMPORARIES = 3 };
  int64_t sizes[LZ_FUSION_RANK], extent = 0, elements[STEPS] = {0};
  const int64_t count = random_sizes(sizes);
  lz_fusion_input inputs[INPUTS] = {in_order(0, count)};
  void *buffers[INPUTS] = {random_elements(LZ_ELEMENT_WORD, count)}, *outputs[STEPS];
  for (int i = 1; i < INPUTS; i++) {
    inputs[i] = random_view(i == MASK ? LZ_ELEMENT_BOOL : LZ_ELEMENT_WORD, i, sizes, &extent);
    if (one_in(2)) inputs[i] = (lz_fusion_input){inputs[i].element, i, inputs[i].offset, {1, 1, 1, 1, count}};
    buffers[i] = random_elements((lz_element)inputs[i].element, extent);
    for (int64_t j = 0; i == MASK && j < extent; j++) ((uint8_t *)buffers[i])[j] = one_in(2);
  }
  lz_instruction code[2 * STEPS];
  int length = 0, temporaries = 0;
  for (int output = STEPS - 1; output >= 0; output--) {
    uint8_t read[3],
        op = one_in(output ? 4 : 2) ? LZ_FUSION_SELECT : ops[random_int(0, LZ_COUNT_OF(ops) - 1)];
    for (int i = 0; i < 3; i++) {
      const int64_t pick = random_int(0, INPUTS + temporaries - 1);
      read[i] = (uint8_t)(pick < INPUTS ? pick : pick + STEPS);
    }
    if (op == LZ_FUSION_SELECT || op == LZ_FUSION_MASK_TO_FLOAT || op == LZ_FUSION_MASK_TO_INT)
      read[0] = MASK;
    const uint8_t target = (uint8_t)(INPUTS + output);
    if (one_in(3)) {
      code[length++] = (lz_instruction){op, target, read[0], read[1], read[2]};
    } else {
      const uint8_t slot =
          (uint8_t)(FIRST_TEMPORARY + (temporaries < TEMPORARIES ? temporaries++ : random_int(0, 2)));
      code[length++] = (lz_instruction){op, slot, read[0], read[1], read[2]};
      code[length++] = (lz_instruction){LZ_FUSION_COPY, target, slot, slot, slot};
    }
    outputs[output] = output ? test_alloc(count, sizeof(word)) : buffers[0];
  }

  word *expected = test_alloc(count * STEPS, sizeof(word)), slots[FIRST_TEMPORARY + TEMPORARIES] = {0};
  for (int64_t at = 0; at < count; at++) {
    for (int i = 0; i < INPUTS; i++)
      slots[i] = model_element(buffers[i], (lz_element)inputs[i].element, place_in(&inputs[i], at));
    for (const lz_instruction *step = code; step < code + length; step++)
      slots[step->target] = model_op(step->op, slots[step->a], slots[step->b], slots[step->c]);
    memcpy(expected + at * STEPS, slots + INPUTS, sizeof(word[STEPS]));
  }
  const lz_fusion header = {count, INPUTS, STEPS, length, LZ_COUNT_OF(slots)};
  CHECK(lz_fusion_run(cpu, make_fusion(header, inputs, elements, code), buffers, outputs));
  for (int64_t i = 0; i < count * STEPS; i++)
    CHECK(((word *)outputs[i % STEPS])[i / STEPS].u == expected[i].u);
}

// x = where(failed, x, x + 1), and y = 2 x from either the old or the new x. The select goes unless the old
// is still read after the sum.
static void test_guarded_update(const lz_cpu *cpu) {
  enum { X, ONE, FAILED, NEW_X, Y, SUM, SLOTS };
  const int64_t count = random_int(513, 9000);
  uint8_t failed = one_in(2), doubled = one_in(2) ? X : SUM;
  const lz_fusion_input inputs[] = {
      in_order(0, count), {LZ_ELEMENT_WORD, -1, of_float(1).u}, {LZ_ELEMENT_BOOL, 1, 0, {1, 1, 1, 1, count}}};
  const lz_instruction code[] = {{LZ_FUSION_ADD, SUM, X, ONE, X},
                                 {LZ_FUSION_ADD, Y, doubled, doubled, doubled},
                                 {LZ_FUSION_SELECT, NEW_X, FAILED, X, SUM}};
  const lz_fusion *fusion = make_fusion((lz_fusion){count, 3, 2, 3, SLOTS}, inputs, (int64_t[2]){0}, code);
  const float *old = random_floats(count);
  float *x = memcpy(stale_floats(count), old, lz_float_bytes(count)), *y = stale_floats(count);
  void *buffers[] = {x, &failed}, *outputs[] = {x, y};
  const lz_fusion *resolved = lz_fusion_resolve_selects(fusion, buffers, outputs, &(lz_fusion_storage){0});
  CHECK(resolved->instruction_count == (failed || doubled == X ? 3 : 2));
  CHECK(lz_fusion_run(cpu, fusion, buffers, outputs));
  for (int64_t i = 0; i < count; i++) {
    CHECK(x[i] == (failed ? old[i] : old[i] + 1));
    CHECK(y[i] == 2 * (doubled == X ? old[i] : old[i] + 1));
  }
}

// With x in place: x = where(flag, x * half, max(y, 2)); and also bfloat16(x) and x < y.
static void test_views_and_types(const lz_cpu *cpu) {
  enum { X, Y, HALF, FLAG, TWO, NEW_X, ROUNDED, IS_LESS, PRODUCT, LARGER, SLOTS };
  int64_t sizes[LZ_FUSION_RANK], count = 1, extents[3];
  for (int dim = 0; dim < LZ_FUSION_RANK; dim++)
    count *= sizes[dim] = dim < LZ_FUSION_RANK - 1 ? random_int(1, 4) : random_int(1, one_in(2) ? 40 : 3000);
  lz_fusion_input inputs[] = {in_order(0, count), {0}, {0}, {0}, {LZ_ELEMENT_WORD, -1, 0x40000000}};
  for (int i = 0; i < 3; i++) inputs[Y + i] = random_view((lz_element)i, Y + i, sizes, &extents[i]);
  const lz_instruction code[] = {{LZ_FUSION_MUL, PRODUCT, X, HALF},
                                 {LZ_FUSION_MAX, LARGER, Y, TWO},
                                 {LZ_FUSION_SELECT, NEW_X, FLAG, PRODUCT, LARGER},
                                 {LZ_FUSION_ROUND_TO_BF16, ROUNDED, NEW_X},
                                 {LZ_FUSION_LT, IS_LESS, NEW_X, Y}};
  const lz_fusion *fusion = make_fusion((lz_fusion){count, 5, 3, LZ_COUNT_OF(code), SLOTS}, inputs,
                                        (int64_t[]){LZ_ELEMENT_WORD, LZ_ELEMENT_BF16, LZ_ELEMENT_BOOL}, code);
  float *x = random_floats(count), *y = awkward_floats(extents[0]), *rounded_back = stale_floats(count);
  uint16_t *halves = test_alloc(extents[1], 2), *rounded = test_alloc(count, 2);
  uint8_t *flags = test_alloc(extents[2], 1), *is_less = test_alloc(count, 1);
  for (int64_t i = 0; i < extents[1]; i++) halves[i] = (uint16_t)random_int(0x3E00, 0x4100);
  for (int64_t i = 0; i < extents[2]; i++) flags[i] = (uint8_t)random_int(0, 2);
  exact *expected = exact_zeros(count);
  for (int64_t i = 0; i < count; i++) {
    const float other = y[place_in(&inputs[Y], i)];
    const float value = flags[place_in(&inputs[FLAG], i)]
                            ? x[i] * model_element(halves, LZ_ELEMENT_BF16, place_in(&inputs[HALF], i)).f
                        : other < 2 ? 2
                                    : other;
    expected[i] = (exact){value, fabsf(value)};
  }
  CHECK(lz_fusion_run(cpu, fusion, (void *[]){x, y, halves, flags}, (void *[]){x, rounded, is_less}));
  check_near("x", x, expected, count, 0);
  for (int64_t i = 0; i < count; i++) {
    CHECK(is_less[i] == (x[i] < y[place_in(&inputs[Y], i)]));
    rounded_back[i] = model_element(rounded, LZ_ELEMENT_BF16, i).f;
  }
  check_near("rounded", rounded_back, expected, count, 0x1p16);
}

int main(void) {
  for_each_cpu("elements", 16, test_elements);
  for_each_cpu("rounding", 1, test_rounding);
  for_each_cpu("block sums", 12, test_block_sums);
  for_each_cpu("random program", 100, test_random_program);
  for_each_cpu("guarded update", 16, test_guarded_update);
  for_each_cpu("views and types", 24, test_views_and_types);
  return 0;
}
