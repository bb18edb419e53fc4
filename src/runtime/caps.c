#include "runtime/caps.h"

#include <stdlib.h>
#include <string.h>

#include "base/hash.h"

// XLA's compile time grows faster than a chain's length, and a chain of some 35,000 operations has crashed
// it. A step may pass a cap on its way to a better place to cut, but never twice over.
enum { kMostDepth = 2500, kMostNodes = 100000, kMostStrandedBytes = 1 << 30 };

// Where a cut costs no compile, it need not wait so long to free the inputs that only the step holds.
enum { kMostCheaplyStrandedBytes = 32 << 20 };

// What a cap made a result of is usually dropped at once. If that ended the next step, a chain over large
// tensors would be cut at every link, and nothing fused. So it counts only once the step has this many
// operators.
enum { kLeastOpsAfterCap = 128 };

// A step with so many nodes, and so many turns of one loop, would gain nothing from more but a longer
// compile.
enum { kMostLoopNodes = 10000, kMostTurns = 64 };

enum { kMostRemembered = 4 * kMostNodes };

static uint64_t add_arg(uint64_t hash, const lz_arg *arg) {
  if (arg->kind == LZ_ARG_TENSOR) {
    hash = hash * 8191 + arg->tensor.dtype;
    for (int i = 0; i < arg->tensor.rank; i++) hash = hash * 8191 + (uint64_t)arg->tensor.sizes[i];
  } else if (arg->kind == LZ_ARG_INTS) {
    for (int i = 0; i < arg->count; i++) hash = hash * 8191 + (uint64_t)arg->ints[i];
  }
  return hash;
}

uint64_t lz_request_signature(const lz_op *op, const lz_request *request) {
  uint64_t hash = (uintptr_t)op + request->form;
  for (int i = 0; i < request->arg_count; i++) {
    const lz_arg *arg = &request->args[i];
    uint64_t word = add_arg(arg->kind, arg);
    for (int j = 0; arg->kind == LZ_ARG_LIST && j < arg->count; j++) word = add_arg(word, &arg->list[j]);
    hash = lz_hash64_add(hash, word);
  }
  return hash;
}

static int step_length(const lz_caps *caps) { return caps->ops.count - caps->step_start; }

// The longest run, among the last `count` operators, that ends with them and repeats itself.
typedef struct loop {
  int period, length;  // In operators; 0 if there is none.
} loop;

// Knuth, Morris and Pratt's table of borders, over the operators from the last backwards.
static loop find_loop(const lz_caps *caps, int count) {
  const struct lz_traced_op *end = caps->ops.items + caps->ops.count;
  int *borders = lz_alloc(((size_t)count + 1) * sizeof(int));
  loop found = {0};
  for (int length = 2, border = 0; length <= count; length++) {
    uint64_t next = end[-length].signature;
    while (border && end[-border - 1].signature != next) border = borders[border];
    border += end[-border - 1].signature == next;
    borders[length] = border;
    if (2 * border >= length) found = (loop){length - border, length};
  }
  free(borders);
  // One that is only the step's tail says nothing about the next step.
  return 2 * found.length >= step_length(caps) ? found : (loop){0};
}

static bool is_over(const lz_caps *caps, const lz_recording *recording, int64_t times) {
  bool is_slow = recording->backend->compile_is_slow;
  int64_t stranded =
      recording->stranded_bytes - (step_length(caps) < kLeastOpsAfterCap ? caps->carried_bytes : 0);
  return (is_slow && recording->graph.depth >= times * kMostDepth) ||
         stranded >= times * (is_slow ? kMostStrandedBytes : kMostCheaplyStrandedBytes) ||
         lz_max64(recording->graph.nodes.count, step_length(caps)) >= times * kMostNodes;
}

bool lz_recording_fits_a_step(const lz_recording *recording) { return !is_over(&(lz_caps){0}, recording, 1); }

bool lz_caps_are_reached(lz_caps *caps, const lz_recording *recording) {
  int length = step_length(caps);
  if (caps->due) return length >= caps->due || is_over(caps, recording, 2);
  bool is_capped = is_over(caps, recording, 1);
  if (!is_capped && recording->graph.nodes.count < caps->looked_at + kMostLoopNodes) return false;
  caps->looked_at = recording->graph.nodes.count;
  loop found = find_loop(caps, length);
  if (!found.period) return is_capped;
  if (!is_capped && found.length / found.period < kMostTurns) return false;
  // After whole turns, the next step starts where this one did, and so is the same.
  caps->due = (length + found.period - 1) / found.period * found.period;
  return length == caps->due;
}

void lz_caps_add_op(lz_caps *caps, uint64_t signature) {
  LZ_PUSH(caps->ops, (struct lz_traced_op){signature});
}

// A loop whose turn is too long for a step to hold two is cut where its previous turn was.
static int next_cut_of_long_loop(const lz_caps *caps) {
  int period = find_loop(caps, caps->ops.count).period;
  if (2 * period <= step_length(caps)) return 0;
  const struct lz_traced_op *turn = caps->ops.items + caps->ops.count - period;
  int length = 1;
  while (!turn[length - 1].precedes_cut) length++;
  return length;
}

void lz_caps_end_step(lz_caps *caps, bool is_capped, int64_t carried_bytes) {
  caps->carried_bytes = carried_bytes;
  caps->due = caps->looked_at = 0;
  if (!is_capped || caps->ops.count == 0) {
    caps->step_start = caps->ops.count = 0;
    return;
  }
  caps->ops.items[caps->ops.count - 1].precedes_cut = true;
  caps->due = next_cut_of_long_loop(caps);
  if (caps->ops.count > kMostRemembered) {
    int kept = kMostRemembered / 2;
    memmove(caps->ops.items, caps->ops.items + caps->ops.count - kept,
            (size_t)kept * sizeof(*caps->ops.items));
    caps->ops.count = kept;
  }
  caps->step_start = caps->ops.count;
}
