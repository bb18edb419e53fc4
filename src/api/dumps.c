#include "api/dumps.h"

#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#include "backends/xla/lower.h"
#include "base/debug.h"
#include "base/host.h"
#include "base/settings.h"
#include "base/text.h"
#include "diagnostics/explain.h"

static struct {
  int level;
  const char *steps_path, *failures_path;
  bool is_dot, adds_to_errors;
} settings;

// Kept until its thread holds no lock, and so can ask for the user's line.
static _Thread_local struct {
  lz_program *program;
  lz_hash128 hash;
  int device;
} latest;

static void add_stablehlo(lz_text *text, const lz_program *program) {
  char *printed = NULL;
  lz_status status = lz_program_lower(program, (lz_lowering){LZ_TARGET_PORTABLE}, &printed);
  lz_text_add(text, status ? "// It cannot be printed: %s\n" : "%s\n",
              status ? lz_status_message(status) : printed);
  lz_status_release(status);
  free(printed);
}

static void add_dot(lz_text *text, const lz_program *program) {
  lz_text_add(text, "digraph step {\n");
  for (int i = 0; i < program->graph.nodes.count; i++) {
    const lz_node *node = program->graph.nodes.items[i];
    const lz_type *type = node->results->type;
    lz_text_add(text, "  n%d [label=\"%s\\n%s %s\"]\n", node->results->id, lz_prims[node->prim].name,
                lz_dtype_name(type->dtype), LZ_SHOW(type->shape));
    for (int j = 0; j < node->operand_count; j++)
      lz_text_add(text, "  n%d -> n%d\n", node->operands[j]->node->results->id, node->results->id);
  }
  lz_text_add(text, "}\n\n");
}

// A dump that cannot be written is no reason to lose the step.
static void save(const char *variable, const char *path, const char *text) {
  lz_status status = lz_file_append(path, text);
  if (status) fprintf(stderr, "lazuli: %s: %s\n", variable, lz_status_message(status));
  lz_status_release(status);
}

// PyTorch/XLA ends the file's name with the device's number in the job, and each rank has one device.
static void save_step(const lz_program *program, int device, const char *summary) {
  const char *rank = lz_setting_text("RANK");
  lz_text path = {0}, text = {0};
  lz_text_add(&path, "%s.%ld", settings.steps_path, device + (rank ? strtol(rank, NULL, 10) : 0));
  lz_text_add(&text, "// %s\n", summary);
  (settings.is_dot ? add_dot : add_stablehlo)(&text, program);
  save("XLA_SAVE_TENSORS_FILE", path.items, text.items);
  free(path.items);
  free(text.items);
}

static void queued(const lz_plan *plan, int device) {
  latest.program = lz_plan_to_program(plan);
  latest.hash = plan->hash;
  latest.device = device;
}

static void cut(lz_cut_cause cause) {
  // Taken first, since the host's callbacks may end steps of their own.
  lz_program *program = latest.program;
  const int device = latest.device;
  const unsigned long long hash = latest.hash.high;
  latest.program = NULL;
  lz_explainer.cut(cause);
  if (!program) return;
  lz_text summary = {0};
  lz_text_add(&summary, "step %016llx on xla:%d (%d inputs, %d outputs) ended by %s, at %s", hash, device,
              program->parameters.count, program->outputs.count, lz_cut_cause_name(cause),
              lz_line_or_unknown(lz_host_user_line()));
  if (settings.level >= LZ_DEBUG_STEPS) lz_debug_print("lazuli: %s\n", summary.items);
  if (settings.steps_path) save_step(program, device, summary.items);
  free(summary.items);
  lz_program_release(program);
}

static lz_status failed(const lz_program *program, lz_status error) {
  lz_text text = {0};
  add_stablehlo(&text, program);
  if (settings.failures_path) save("XLA_SAVE_HLO_FILE", settings.failures_path, text.items);
  if (settings.adds_to_errors) {
    lz_status longer =
        lz_status_create(lz_status_code(error), "%s\n%s", lz_status_message(error), text.items);
    lz_status_release(error);
    error = longer;
  }
  free(text.items);
  return error;
}

static lz_status read_format(void) {
  const char *format = lz_setting_text("XLA_SAVE_TENSORS_FMT");
  settings.is_dot = format && strcasecmp(format, "dot") == 0;
  if (!format || settings.is_dot || strcasecmp(format, "text") == 0 || strcasecmp(format, "hlo") == 0 ||
      strcasecmp(format, "stablehlo") == 0) {
    return NULL;
  }
  return lz_status_create(LZ_INVALID_ARGUMENT,
                          "XLA_SAVE_TENSORS_FMT is '%s'; it can be text, hlo, stablehlo or dot", format);
}

lz_status lz_dumps_start(const lz_observer **out_observer) {
  static lz_observer observer;
  bool debugs_ir = false, debugs_hlo = false;
  LZ_TRY(lz_debug_level(&settings.level));
  LZ_TRY(lz_setting_flag("XLA_DUMP_HLO_GRAPH", false, &settings.adds_to_errors));
  LZ_TRY(lz_setting_flag("XLA_IR_DEBUG", false, &debugs_ir));
  LZ_TRY(lz_setting_flag("XLA_HLO_DEBUG", false, &debugs_hlo));
  LZ_TRY(read_format());
  settings.steps_path = lz_setting_text("XLA_SAVE_TENSORS_FILE");
  settings.failures_path = lz_setting_text("XLA_SAVE_HLO_FILE");
  observer = lz_explainer;
  observer.wants_lines = debugs_ir || debugs_hlo;
  if (settings.steps_path || settings.level >= LZ_DEBUG_STEPS) observer.queued = queued, observer.cut = cut;
  if (settings.failures_path || settings.adds_to_errors) observer.failed = failed;
  *out_observer = &observer;
  return NULL;
}
