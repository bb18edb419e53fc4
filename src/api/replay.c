#include "api/replay.h"

#include <stdlib.h>

#include "base/text.h"
#include "tensor/layout.h"

lz_status lz_replay_init(lz_replay *replay, lz_bytes text, const lz_manifest *manifest) {
  *replay =
      (lz_replay){manifest, .clone = lz_op_find("clone", "default"), .copy = lz_op_find("copy_", "default")};
  LZ_TRY(lz_status_prefix(lz_calls_parse(text, manifest, &replay->calls), manifest->calls.file));
  replay->ops = (const lz_op **)lz_alloc((size_t)replay->calls.statements.count * sizeof(lz_op *));
  for (int i = 0; i < replay->calls.statements.count; i++) {
    const lz_statement *statement = &replay->calls.statements.items[i];
    if (statement->kind != LZ_STATEMENT_OPERATOR) continue;
    const lz_op *op = replay->ops[i] = lz_op_find(statement->name, statement->overload);
    if (!op || (statement->form >= LZ_FORM_FOREACH && !lz_op_has_foreach(op))) {
      return lz_status_create(LZ_UNIMPLEMENTED, "%s: it calls %s.%s, which this Lazuli lacks; upgrade Lazuli",
                              manifest->calls.file, statement->name, statement->overload);
    }
  }
  return NULL;
}

void lz_replay_release(lz_replay *replay) {
  lz_calls_release(&replay->calls);
  free((void *)replay->ops);
  *replay = (lz_replay){0};
}

typedef struct run {
  const lz_replay *replay;
  int device;
  const lz_tensor *inputs;
  lz_generator *generator;
  lz_view *tensors;  // Each holds a reference to its storage until its last use, as a Python variable would.
  lz_arena scratch;  // For one statement's arguments.
  lz_outputs results;
} run;

// ---- Arguments ----

static lz_status with_shapes(const run *self, const char *first, const char *second) {
  const lz_manifest_tensors *ports = &self->replay->manifest->inputs;
  lz_text text = {0};
  lz_text_add(&text, "%s%s", first, second);
  for (int i = 0; i < ports->count; i++) {
    lz_text_add(&text, "%s %s is %s", i ? "," : ", but", ports->items[i].port.name,
                LZ_SHOW(lz_tensor_shape(&self->inputs[i])));
  }
  lz_status status = lz_status_create(LZ_INVALID_ARGUMENT, "%s", text.items);
  free(text.items);
  return status;
}

static lz_status evaluate(const run *self, const lz_term *term, lz_scalar *out_number) {
  if (term->kind != LZ_TERM_FUNCTION) {
    *out_number = term->kind == LZ_TERM_SIZE ? lz_scalar_int(self->inputs[term->tensor].sizes[term->dim])
                                             : term->constant.scalar;
    return NULL;
  }
  lz_scalar operands[2] = {0};
  for (int i = 0; i < term->count; i++) LZ_TRY(evaluate(self, &term->items[i], &operands[i]));
  if (lz_function_apply(term->function, operands, out_number)) return NULL;
  return with_shapes(self, "the export needs ", "sizes for which its arithmetic is defined");
}

static lz_status convert(run *self, const lz_term *term, lz_arg *out_arg);

static lz_status convert_all(run *self, const lz_term *terms, int count, const lz_arg **out_args) {
  lz_arg *args = lz_arena_alloc(&self->scratch, ((size_t)count + 1) * sizeof(lz_arg));
  args[count] =
      (lz_arg){0};  // An operator with two results looks at a second `out=` tensor without counting.
  *out_args = args;
  for (int i = 0; i < count; i++) LZ_TRY(convert(self, &terms[i], &args[i]));
  return NULL;
}

static lz_status convert_ints(run *self, const lz_term *term, lz_arg *out_arg) {
  int64_t *ints = lz_arena_alloc(&self->scratch, (size_t)term->count * sizeof(int64_t));
  *out_arg = (lz_arg){LZ_ARG_INTS, term->count, .ints = ints};
  for (int i = 0; i < term->count; i++) {
    lz_scalar number;
    LZ_TRY(evaluate(self, &term->items[i], &number));
    ints[i] = lz_scalar_to_int(number);
  }
  return NULL;
}

static lz_status get_tensor(const run *self, int number, lz_arg *out_arg) {
  *out_arg = (lz_arg){LZ_ARG_TENSOR, .tensor = lz_view_tensor(&self->tensors[number])};
  if (out_arg->tensor.storage) return NULL;
  return lz_status_create(LZ_INVALID_ARGUMENT, "the export uses tensor %d, which its call did not make",
                          number);
}

static lz_status convert(run *self, const lz_term *term, lz_arg *out_arg) {
  switch (term->kind) {
    case LZ_TERM_CONSTANT:
      *out_arg = term->constant;
      if (out_arg->kind == LZ_ARG_GENERATOR) out_arg->generator = self->generator;
      return NULL;
    case LZ_TERM_TENSOR: return get_tensor(self, term->tensor, out_arg);
    case LZ_TERM_INTS: return convert_ints(self, term, out_arg);
    case LZ_TERM_LIST:
      *out_arg = (lz_arg){LZ_ARG_LIST, term->count, .list = NULL};
      return convert_all(self, term->items, term->count, &out_arg->list);
    default: *out_arg = (lz_arg){LZ_ARG_SCALAR}; return evaluate(self, term, &out_arg->scalar);
  }
}

// ---- Statements ----

static lz_view view_of_output(const lz_output *output) {
  if (!output->storage) return (lz_view){0};
  lz_tensor tensor = lz_output_tensor(output);
  return lz_view_of(&tensor);
}

// The copy is the first of the results.
static lz_status copy_contiguous(run *self, const lz_tensor *tensor) {
  const lz_arg args[] = {{LZ_ARG_TENSOR, .tensor = *tensor}, {LZ_ARG_SCALAR, .scalar = lz_scalar_int(0)}};
  return lz_op_call(self->replay->clone, &(lz_request){args, LZ_COUNT_OF(args)}, &self->results);
}

static lz_status run_view(run *self, const lz_view_op *op, const lz_arg *args, lz_view *out_view) {
  lz_view view;
  lz_status status = lz_view_op_apply(op, args, &view);
  if (op->may_copy && lz_status_code(status) == LZ_UNIMPLEMENTED) {
    lz_status_release(status);
    LZ_TRY(copy_contiguous(self, &args->tensor));
    *out_view = view_of_output(self->results.items);
    return lz_view_op_apply(
        op, (lz_arg[]){{LZ_ARG_TENSOR, .tensor = lz_output_tensor(self->results.items)}, args[1]}, out_view);
  }
  LZ_TRY(status);
  if (view.storage) {
    lz_storage_retain(view.storage);
  } else {
    lz_tensor tensor = lz_view_tensor(&view);
    LZ_TRY(lz_storage_create(self->device, lz_tensor_span(&tensor).end, &view.storage));
  }
  *out_view = view;
  return NULL;
}

static lz_status run_statement(run *self, int index) {
  const lz_statement *statement = &self->replay->calls.statements.items[index];
  lz_view *results = &self->tensors[statement->first_result];
  const lz_arg *args = NULL;
  lz_arena_reset(&self->scratch);
  LZ_TRY(convert_all(self, statement->args, statement->arg_count, &args));
  if (statement->kind == LZ_STATEMENT_VIEW)
    return lz_status_prefix(run_view(self, statement->view, args, results), statement->name);
  if (statement->kind == LZ_STATEMENT_REQUIRE)
    return lz_scalar_to_real(args[0].scalar) != 0 ? NULL
                                                  : with_shapes(self, "the export needs ", args[1].string);

  lz_request request = {args, statement->arg_count, statement->form, statement->out_count,
                        self->replay->calls.float64_by_default};
  lz_status status = lz_op_call(self->replay->ops[index], &request, &self->results);
  if (lz_status_code(status) == LZ_UNIMPLEMENTED)
    return lz_status_prefix(status, "an export cannot make a call that its operator leaves to the host");
  LZ_TRY(status);
  for (int i = 0; i < self->results.count; i++) {
    if (i < statement->result_count) {
      results[i] = view_of_output(&self->results.items[i]);
    } else {
      lz_storage_release(self->results.items[i].storage);
    }
  }
  return NULL;
}

static void drop(run *self, int tensor) {
  lz_storage_release(self->tensors[tensor].storage);
  self->tensors[tensor].storage = NULL;
}

static void drop_if_last(run *self, int tensor, int index) {
  const lz_manifest *manifest = self->replay->manifest;
  bool is_argument = tensor < manifest->weights.count + manifest->inputs.count;
  if (!is_argument && self->replay->calls.last_uses.items[tensor] == index) drop(self, tensor);
}

static void drop_used(run *self, const lz_term *terms, int count, int index) {
  for (const lz_term *term = terms; term < terms + count; term++) {
    if (term->kind == LZ_TERM_TENSOR) drop_if_last(self, term->tensor, index);
    if (term->kind == LZ_TERM_LIST) drop_used(self, term->items, term->count, index);
  }
}

// ---- A run ----

static bool is_row_major(const lz_tensor *tensor) {
  return !tensor->offset && !tensor->conjugated && !tensor->negated && lz_tensor_is_contiguous(tensor);
}

// The calls take row-major tensors.
static lz_status take_argument(run *self, const lz_tensor *argument, lz_view *out_view) {
  if (is_row_major(argument)) {
    *out_view = lz_view_of(argument);
    lz_storage_retain(argument->storage);
  } else {
    LZ_TRY(copy_contiguous(self, argument));
    *out_view = view_of_output(self->results.items);
  }
  return NULL;
}

static lz_status add_output(run *self, int index, lz_outputs *outputs) {
  lz_arg result;
  LZ_TRY(get_tensor(self, self->replay->calls.outputs.items[index], &result));
  LZ_TRY(lz_port_check(&self->replay->manifest->outputs.items[index].port, "output", index, &result.tensor));
  LZ_TRY(copy_contiguous(self, &result.tensor));
  LZ_PUSH(*outputs, self->results.items[0]);
  return NULL;
}

lz_status lz_replay_copy(const lz_replay *replay, const lz_tensor *target, lz_tensor source) {
  const lz_arg args[] = {{LZ_ARG_TENSOR, .tensor = *target}, {LZ_ARG_TENSOR, .tensor = source}};
  lz_outputs none = {0};
  lz_status status =
      lz_op_call(replay->copy, &(lz_request){args, LZ_COUNT_OF(args), LZ_FORM_IN_PLACE}, &none);
  lz_outputs_release(&none);
  return status;
}

static lz_status record(run *self, const lz_tensor *arguments, lz_outputs *outputs) {
  const lz_manifest *manifest = self->replay->manifest;
  const lz_calls *calls = &self->replay->calls;
  int count = manifest->weights.count + manifest->inputs.count;
  for (int i = 0; i < count; i++) LZ_TRY(take_argument(self, &arguments[i], &self->tensors[i]));
  for (int i = 0; i < calls->statements.count; i++) {
    const lz_statement *statement = &calls->statements.items[i];
    LZ_TRY(run_statement(self, i));
    drop_used(self, statement->args, statement->arg_count, i);
    for (int j = 0; j < statement->result_count; j++) drop_if_last(self, statement->first_result + j, i);
  }
  for (int i = 0; i < calls->outputs.count; i++) LZ_TRY(add_output(self, i, outputs));
  for (int i = 0; i < count; i++) {
    if (lz_manifest_argument(manifest, i)->is_updated && !is_row_major(&arguments[i]))
      LZ_TRY(lz_replay_copy(self->replay, &arguments[i], lz_view_tensor(&self->tensors[i])));
  }
  return NULL;
}

lz_status lz_replay_record(const lz_replay *replay, int device, const lz_tensor *arguments,
                           lz_generator *generator, lz_outputs *out_outputs) {
  int count = replay->calls.last_uses.count;
  lz_generator unused = {0};  // Some operators take one without drawing.
  run self = {.replay = replay,
              .device = device,
              .inputs = arguments + replay->manifest->weights.count,
              .generator = generator ? generator : &unused,
              .tensors = lz_alloc((size_t)count * sizeof(lz_view))};
  out_outputs->count = 0;
  lz_status status = record(&self, arguments, out_outputs);
  for (int i = 0; i < count; i++) drop(&self, i);
  free(self.tensors);
  lz_arena_release(&self.scratch);
  lz_outputs_release(&self.results);
  while (status && out_outputs->count) lz_storage_release(out_outputs->items[--out_outputs->count].storage);
  return status;
}
