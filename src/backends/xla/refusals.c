#include "backends/xla/refusals.h"

#include <stdlib.h>

#include "backends/xla/stablehlo/print.h"
#include "base/debug.h"
#include "base/metrics.h"
#include "ir/build.h"

// In the order in which they are tried.
typedef enum form {
  kAsKnown,
  kFlagsProbed,
  kCallsProbed,
  // What only this step is refused for, which is not remembered.
  kNoFlags,
  kNoCalls,
  kPortable,
  kFormCount
} form;

typedef struct search {
  lz_refusals *known;
  const lz_gpu_compiler *compiler;
  const lz_program *program;
} search;

// Running out of memory says nothing of what the plugin supports.
static bool is_refusal(lz_status status) { return status && lz_status_code(status) != LZ_OUT_OF_MEMORY; }

static void explain(const char *what, lz_status refusal) {
  if (lz_debug_is_on())
    lz_debug_print("lazuli: the plugin refused %s: %s\n", what, lz_status_message(refusal));
}

static uint64_t hash_of(const char *text, bool is_cautious) {
  lz_hash128 hash = {is_cautious};
  lz_hash128_add_text(&hash, text);
  return hash.high;
}

// ---- Probes: small programs that each ask one question ----

static lz_value add_parameter(lz_program *program, const lz_type *type) {
  lz_value input = lz_graph_add(&program->graph, &(lz_node_spec){LZ_INPUT, LZ_DECLARE(*type)});
  return LZ_PUSH(program->parameters, input);
}

static void add_outputs(lz_program *program, lz_value first) {
  for (int i = 0; i < first->node->result_count; i++)
    LZ_PUSH(program->outputs, (lz_program_output){first + i, .donor = -1});
}

static lz_status probe(const search *self, const lz_program *program, const char *text, bool is_cautious) {
  return self->compiler->compile(self->compiler->context,
                                 &(lz_attempt){program, text, is_cautious, .is_probe = true});
}

static void probe_flags(const search *self) {
  lz_program *program = lz_program_create();
  add_outputs(program, add_parameter(program, &(lz_type){LZ_F32, 1}));
  char *text = NULL;
  lz_status with_flags = NULL, without = lz_program_print(program, LZ_TARGET_CUDA, &text);
  if (!without) with_flags = probe(self, program, text, /*is_cautious=*/false);
  if (is_refusal(with_flags)) without = probe(self, program, text, /*is_cautious=*/true);
  if (is_refusal(with_flags) && !without) self->known->refuses_flags = true;
  lz_status_release(with_flags);
  lz_status_release(without);
  free(text);
  lz_program_release(program);
}

static bool probe_call(void *context, const lz_node *call) {
  const search *self = context;
  lz_program *program = lz_program_create();
  program->numerics.is_deterministic = self->program->numerics.is_deterministic;
  for (int i = 0; i < call->operand_count; i++) add_parameter(program, call->operands[i]->type);
  add_outputs(program, lz_graph_add_copy(&program->graph, call, program->parameters.items));
  char *text = NULL;
  lz_status status = lz_program_print(program, LZ_TARGET_CUDA, &text);
  const uint64_t key = hash_of(status ? "" : text, program->numerics.is_deterministic);
  lz_hash_set *accepted = &self->known->accepted_calls, *refused = &self->known->refused_calls;
  if (!status && !lz_hash_set_has(accepted, key) && !lz_hash_set_has(refused, key)) {
    status = probe(self, program, text, /*is_cautious=*/true);
    if (is_refusal(status)) explain("a call of cuDNN's attention", status);
    if (!status || is_refusal(status)) lz_hash_set_add(status ? refused : accepted, key);
  }
  lz_status_release(status);
  free(text);
  lz_program_release(program);
  return lz_hash_set_has(refused, key);
}

static bool refuse_all(void *context, const lz_node *call) {
  (void)context, (void)call;
  return true;
}

// ---- The search ----

// Leaves the text NULL if it is the one with nothing left out.
static lz_status prepare_form(search *self, form which, char **out_text, bool *out_is_cautious) {
  lz_refusals *known = self->known;
  lz_lowering lowering = self->compiler->lowering;
  pthread_mutex_lock(&known->mutex);
  if (which == kFlagsProbed && !known->refuses_flags) probe_flags(self);
  // After one refusal others are likely, and a probe costs much less than a step that fails.
  if (which >= kCallsProbed || known->refused_calls.count) lowering.refuses = probe_call;
  if (which == kNoCalls) lowering.refuses = refuse_all;
  lowering.context = self;
  if (which == kPortable) lowering = (lz_lowering){LZ_TARGET_PORTABLE};
  *out_is_cautious = known->refuses_flags || which == kNoFlags || which == kPortable;
  lz_status status =
      lowering.refuses || which == kPortable ? lz_program_lower(self->program, lowering, out_text) : NULL;
  pthread_mutex_unlock(&known->mutex);
  return status;
}

lz_status lz_compile_around_refusals(lz_refusals *refusals, const lz_gpu_compiler *compiler,
                                     const lz_program *program, const char *text) {
  search self = {refusals, compiler, program};
  lz_hash_set tried = {0};
  lz_status status = NULL;
  bool is_whole = true;
  for (int which = kAsKnown; which < kFormCount && (which == kAsKnown || is_refusal(status)); which++) {
    char *reduced = NULL;
    lz_attempt attempt = {program};
    lz_status failure = prepare_form(&self, (form)which, &reduced, &attempt.is_cautious);
    attempt.text = reduced ? reduced : text;
    const uint64_t key = hash_of(attempt.text, attempt.is_cautious);
    if (failure || !lz_hash_set_has(&tried, key)) {
      lz_hash_set_add(&tried, key);
      lz_status_release(status);
      status = failure ? failure : compiler->compile(compiler->context, &attempt);
      if (is_refusal(status)) explain("a step", status);
      is_whole = !attempt.is_cautious && strcmp(attempt.text, text) == 0;
    }
    free(reduced);
  }
  lz_hash_set_release(&tried);
  if (!is_whole) lz_counter_add("PortableRecompile", 1);
  return status;
}
