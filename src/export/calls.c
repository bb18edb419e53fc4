#include "export/calls.h"

#include <limits.h>
#include <locale.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// Of an operator, or for each entry of a `_foreach_` call's lists.
enum { kMostResults = 8 };

typedef struct reader {
  const lz_manifest *manifest;
  lz_calls *calls;
  locale_t plain;  // The program's own may have a decimal comma.
} reader;

static lz_status invalid(const char *why) { return lz_status_create(LZ_INVALID_ARGUMENT, "%s", why); }

static bool is_below(const lz_json *value, int64_t end) {
  return value->kind == LZ_JSON_COUNT && value->number < end;
}

static const char *keep(reader *self, const char *text, size_t size) {
  char *copy = memcpy(lz_arena_alloc(&self->calls->arena, size + 1), text, size);
  copy[size] = '\0';
  return copy;
}

// ---- Terms ----

// The letter of lz_view_op's signatures. Also `s` for a string, and `e` for another entry of a list.
static char letter_of(const lz_term *term) {
  switch (term->kind) {
    case LZ_TERM_TENSOR: return 't';
    case LZ_TERM_INTS: return term->count <= LZ_MAX_RANK ? 'i' : '?';
    case LZ_TERM_LIST: return '?';
    case LZ_TERM_CONSTANT: break;
    default: return 'n';
  }
  switch (term->constant.kind) {
    case LZ_ARG_SCALAR: return term->constant.scalar.dtype == LZ_C128 ? 'e' : 'n';
    case LZ_ARG_NONE: return 'e';
    case LZ_ARG_DTYPE: return 'd';
    case LZ_ARG_STRING: return 's';
    default: return '?';
  }
}

static lz_status parse_term(reader *self, const lz_json *json, lz_term *out_term);

// Each must have one of the `letters`, unless that is NULL.
static lz_status parse_terms(reader *self, const lz_json *first, int64_t count, const char *letters,
                             const lz_term **out_terms) {
  lz_term *terms = lz_arena_alloc(&self->calls->arena, (size_t)count * sizeof(lz_term));
  *out_terms = terms;
  for (const lz_json *json = first; json; json = json->next, terms++) {
    *terms = (lz_term){0};
    LZ_TRY(parse_term(self, json, terms));
    if (letters && !strchr(letters, letter_of(terms))) return invalid("a term has a part of the wrong kind");
  }
  return NULL;
}

static lz_status parse_real(const reader *self, const lz_json *json, double *out_real) {
  char *end = NULL;
  if (json->string) *out_real = strtod_l(json->string, &end, self->plain);
  return end && end != json->string && !*end ? NULL : invalid("a real number must be written in a string");
}

static lz_status use_tensor(reader *self, const lz_json *number, int use, int *out_tensor) {
  if (!is_below(number, self->calls->last_uses.count))
    return invalid("it uses a tensor that is not yet made");
  *out_tensor = (int)number->number;
  self->calls->last_uses.items[*out_tensor] = use;
  return NULL;
}

static lz_status parse_size(const reader *self, const lz_json *input, lz_term *term) {
  const lz_manifest_tensors *inputs = &self->manifest->inputs;
  if (!is_below(input, inputs->count) || !is_below(input->next, inputs->items[input->number].port.rank))
    return invalid("it uses the size of a dimension that no input has");
  *term = (lz_term){LZ_TERM_SIZE, .tensor = (int)input->number, .dim = (int)input->next->number};
  return NULL;
}

// A list of a word and its parts.
static lz_status parse_compound(reader *self, const lz_json *json, lz_term *term) {
  const char *word = json->first ? json->first->string : NULL;
  if (!word) return invalid("a term that is a list must start with a word");
  const lz_json *part = json->first->next;
  int count = term->count = (int)json->number - 1;
  lz_arg *constant = &term->constant;
  if (count == 1 && strcmp(word, "tensor") == 0) {
    term->kind = LZ_TERM_TENSOR;
    return use_tensor(self, part, self->calls->statements.count, &term->tensor);
  }
  if (count == 2 && strcmp(word, "size") == 0) return parse_size(self, part, term);
  if ((count == 1 && strcmp(word, "real") == 0) || (count == 2 && strcmp(word, "complex") == 0)) {
    *constant = (lz_arg){LZ_ARG_SCALAR, .scalar = {count == 1 ? LZ_F64 : LZ_C128}};
    if (count == 2) LZ_TRY(parse_real(self, part->next, &constant->scalar.imaginary));
    return parse_real(self, part, &constant->scalar.real);
  }
  if (count == 1 && strcmp(word, "dtype") == 0) {
    constant->kind = LZ_ARG_DTYPE;
    return lz_dtype_from_json(part, &constant->dtype) ? NULL : invalid("a dtype must be one of PyTorch's");
  }
  if (count == 0 && strcmp(word, "generator") == 0) {
    constant->kind = LZ_ARG_GENERATOR;
    return NULL;
  }
  term->function = lz_function_find(word, count);
  term->kind = term->function ? LZ_TERM_FUNCTION : strcmp(word, "ints") == 0 ? LZ_TERM_INTS : LZ_TERM_LIST;
  if (term->kind == LZ_TERM_LIST && strcmp(word, "list") != 0)
    return lz_status_create(LZ_INVALID_ARGUMENT, "there is no term \"%s\" with %d parts", word, count);
  return parse_terms(self, part, count, term->kind == LZ_TERM_LIST ? "tne" : "n", &term->items);
}

// JSON's own limit on depth bounds this recursion, and that of evaluating a term.
static lz_status parse_term(reader *self, const lz_json *json, lz_term *out_term) {
  lz_arg *constant = &out_term->constant;
  switch (json->kind) {
    case LZ_JSON_NULL: return NULL;
    case LZ_JSON_ARRAY: return parse_compound(self, json, out_term);
    case LZ_JSON_STRING:
      *constant = (lz_arg){LZ_ARG_STRING, .string = keep(self, json->string, strlen(json->string))};
      return NULL;
    case LZ_JSON_BOOL:
    case LZ_JSON_COUNT:
    case LZ_JSON_INTEGER:
      *constant =
          (lz_arg){LZ_ARG_SCALAR, .scalar = {json->kind == LZ_JSON_BOOL ? LZ_BOOL : LZ_I64, json->number}};
      return NULL;
    default: return invalid("a term cannot be an object, or a number that is no 64-bit integer");
  }
}

// ---- Statements ----

static lz_status check_signature(const lz_statement *statement, const char *signature) {
  bool fits = (size_t)statement->arg_count == strlen(signature);
  for (int i = 0; fits && i < statement->arg_count; i++)
    fits = letter_of(&statement->args[i]) == signature[i];
  return fits ? NULL : lz_status_create(LZ_INVALID_ARGUMENT, "%s takes other arguments", statement->name);
}

static lz_status parse_operator(const lz_json *json, lz_statement *statement) {
  static const char *const kForms[] = {[LZ_FORM_FUNCTIONAL] = "functional",
                                       [LZ_FORM_IN_PLACE] = "in_place",
                                       [LZ_FORM_OUT] = "out",
                                       [LZ_FORM_FOREACH] = "foreach",
                                       [LZ_FORM_FOREACH_IN_PLACE] = "foreach_in_place"};
  const lz_json *form = lz_json_get(json, "form"), *results = lz_json_get(json, "results");
  int found = 0, longest = 1;
  while (form->string && found < LZ_COUNT_OF(kForms) && strcmp(kForms[found], form->string) != 0) found++;
  if (found == LZ_COUNT_OF(kForms) || (!form->string && form->kind != LZ_JSON_ABSENT))
    return invalid("there is no such \"form\"");
  statement->form = (lz_form)found;
  for (int i = 0; i < statement->arg_count; i++) longest = (int)lz_max64(longest, statement->args[i].count);
  if (!is_below(results, lz_max64(kMostResults, longest) + 1))
    return invalid("\"results\" must be how many tensors it makes");
  statement->result_count = (int)results->number;
  if (statement->form != LZ_FORM_OUT) return NULL;
  statement->out_count = statement->result_count;
  bool are_tensors = statement->out_count <= lz_min64(statement->arg_count, kMostResults);
  for (int i = 1; are_tensors && i <= statement->out_count; i++)
    are_tensors = statement->args[statement->arg_count - i].kind == LZ_TERM_TENSOR;
  return are_tensors ? NULL : invalid("its arguments must end with a tensor for each result");
}

static lz_status parse_statement(reader *self, const lz_json *json, lz_statement *statement) {
  const char *name = lz_json_get(json, "op")->string;
  const lz_json *args = lz_json_get(json, "args");
  if (!name || args->kind != LZ_JSON_ARRAY)
    return invalid("it must have a name in \"op\", and a list of \"args\"");
  statement->arg_count = (int)args->number;
  LZ_TRY(parse_terms(self, args->first, args->number, NULL, &statement->args));
  const char *dot = strchrnul(name, '.');
  statement->name = keep(self, name, (size_t)(dot - name));
  if (*dot) {
    statement->overload = keep(self, dot + 1, strlen(dot + 1));
    return parse_operator(json, statement);
  }
  if (strcmp(name, "require") == 0) {
    statement->kind = LZ_STATEMENT_REQUIRE;
    return check_signature(statement, "ns");
  }
  statement->kind = LZ_STATEMENT_VIEW;
  statement->view = lz_view_op_find(name);
  statement->result_count = 1;
  return statement->view ? check_signature(statement, statement->view->signature)
                         : lz_status_create(LZ_INVALID_ARGUMENT, "there is no view \"%s\"", name);
}

static lz_status parse(reader *self, const lz_json *root) {
  lz_calls *calls = self->calls;
  const lz_json *list = lz_json_get(root, "calls"), *outputs = lz_json_get(root, "outputs"),
                *is_wide = lz_json_get(root, "float64_by_default");
  if (list->kind != LZ_JSON_ARRAY || is_wide->kind != LZ_JSON_BOOL)
    return invalid("it must have a list of \"calls\", and \"float64_by_default\"");
  if (outputs->kind != LZ_JSON_ARRAY || outputs->number != self->manifest->outputs.count)
    return invalid("its \"outputs\" are not those of the manifest");
  calls->float64_by_default = is_wide->number;
  for (int i = 0; i < self->manifest->weights.count + self->manifest->inputs.count; i++)
    LZ_PUSH(calls->last_uses, INT_MAX);
  for (const lz_json *json = list->first; json; json = json->next) {
    lz_statement statement = {.first_result = calls->last_uses.count};
    LZ_TRY(lz_json_in_entry(parse_statement(self, json, &statement), "calls", calls->statements.count));
    for (int i = 0; i < statement.result_count; i++) LZ_PUSH(calls->last_uses, calls->statements.count);
    LZ_PUSH(calls->statements, statement);
  }
  for (const lz_json *json = outputs->first; json; json = json->next) {
    int tensor = 0;
    LZ_TRY(lz_json_in_entry(use_tensor(self, json, INT_MAX, &tensor), "outputs", calls->outputs.count));
    LZ_PUSH(calls->outputs, tensor);
  }
  return NULL;
}

lz_status lz_calls_parse(lz_bytes text, const lz_manifest *manifest, lz_calls *out_calls) {
  reader self = {manifest, out_calls, newlocale(LC_ALL_MASK, "C", (locale_t)0)};
  LZ_INVARIANT(self.plain);
  lz_arena arena = {0};
  const lz_json *root = NULL;
  lz_status status = lz_json_parse(text, &arena, &root);
  if (!status) status = parse(&self, root);
  lz_arena_release(&arena);
  freelocale(self.plain);
  return status;
}

void lz_calls_release(lz_calls *calls) {
  lz_arena_release(&calls->arena);
  free(calls->statements.items);
  free(calls->last_uses.items);
  free(calls->outputs.items);
  *calls = (lz_calls){0};
}
