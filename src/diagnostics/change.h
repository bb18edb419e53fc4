// Compares a program with an earlier one, and says what changed in the user's terms.
#ifndef LZ_DIAGNOSTICS_CHANGE_H_
#define LZ_DIAGNOSTICS_CHANGE_H_

#include "diagnostics/outline.h"

// X(NAME, name, whether it can go on without end, what to do)
#define LZ_CHANGES(X) \
  X(NEW, "new", false, "Nothing, unless it keeps happening: each kind of step compiles once.") \
  X(SHAPE, "shape", true, "Keep to a few shapes: pad to fixed or bucketed sizes and mask.") \
  X(PADDING, "padding", false, "Nothing: this program serves every size that fits its padding.") \
  X(OBSTACLE, "exact", true, \
    "Give that operator a few fixed sizes, or make it a step of its own with torch_xla.sync() before and " \
    "after, so that only a small program compiles again.") \
  X(LAYOUT, "layout", false, "Nothing if it happens once. Otherwise give the tensor one shape and layout.") \
  X(DTYPE, "dtype", false, "Convert the tensor to one dtype before it reaches the device.") \
  X(SLICE, "window", true, \
    "Keep the slice's size fixed, or compute on the whole tensor and choose with a mask and torch.where.") \
  X(MOTION, "motion", false, "Nothing: from now on its bounds are inputs of the program.") \
  X(CONSTANT, "constant", true, "Pass the number as a tensor on the device, or keep to a few values.") \
  X(ARGUMENT, "argument", true, \
    "Keep dimensions, sizes, flags and the choice of tensors the same from step to step.") \
  X(STATE, "state", false, "Nothing: this happens once, as with state that starts as zeros.") \
  X(OPERATOR, "operator", true, \
    "Each path through the code compiles once. If there are many, choose with torch.where, or end the " \
    "step with torch_xla.sync() before and after the part that varies.") \
  X(LENGTH, "length", true, \
    "End each step at the same place: read tensors after the marker or in xm.add_step_closure, and put " \
    "torch_xla.sync() inside a loop whose length varies.") \
  X(OUTPUTS, "outputs", true, "Keep the same tensors alive at the end of each step.") \
  X(DONATION, "donation", false, \
    "Nothing if it happens once. Otherwise drop or keep the old value each time.") \
  X(SHARDING, "sharding", false, \
    "Nothing if it happens once. Otherwise shard the tensor in the same way before each step.") \
  X(PRECISION, "precision", false, "Set the precision once, before the first step.")

#define LZ_CHANGE_ENUMERATOR(NAME, ...) LZ_CHANGE_##NAME,
typedef enum lz_change_kind { LZ_CHANGES(LZ_CHANGE_ENUMERATOR) LZ_CHANGE_COUNT } lz_change_kind;
#undef LZ_CHANGE_ENUMERATOR

typedef struct lz_change_info {
  const char *name;
  bool is_unbounded;
  const char *advice;
} lz_change_info;

extern const lz_change_info lz_changes[LZ_CHANGE_COUNT];

typedef struct lz_change {
  lz_change_kind kind;
  const char *line;     // Interned. Empty if it is not known, or if the change is in where the step ends.
  lz_text what;         // The caller's to free.
  lz_change_info info;  // Its kind's, unless padding changes that. Set by lz_change_add_sizing.
} lz_change;

// 0 if the two have little to do with each other. Otherwise, the larger the nearer.
int64_t lz_outline_nearness(const lz_outline *now, const lz_outline *before);
// The first change, which is usually the cause of the others. `before` may be NULL.
lz_change lz_outline_compare(const lz_outline *now, const lz_outline *before);
// Adds what padding has to do with it, and so which advice fits. `plan` is the one that is compiled.
void lz_change_add_sizing(lz_change *change, const lz_outline *outline, const lz_plan *plan);

#endif  // LZ_DIAGNOSTICS_CHANGE_H_
