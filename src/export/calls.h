// An export's calls: the model as a list of operators and views, which holds at any sizes of its inputs.
// docs/export.md defines the format.
#ifndef LZ_EXPORT_CALLS_H_
#define LZ_EXPORT_CALLS_H_

#include "export/arithmetic.h"
#include "export/manifest.h"
#include "export/views.h"

typedef enum lz_term_kind {
  LZ_TERM_CONSTANT,  // .constant: none, a number, a string, a dtype, or the place of the generator.
  LZ_TERM_TENSOR,    // .tensor
  LZ_TERM_SIZE,      // .tensor, which is an input, and .dim
  LZ_TERM_FUNCTION,  // .function of .items
  LZ_TERM_INTS,      // .items, which are real numbers.
  LZ_TERM_LIST,      // .items, which are tensors, numbers or none.
} lz_term_kind;

// An argument, or a part of one. Tensors are numbered from 0: the weights, the inputs, and each call's
// results.
typedef struct lz_term {
  lz_term_kind kind;
  int tensor, dim, count;
  const struct lz_term *items;
  const lz_function *function;
  lz_arg constant;
} lz_term;

typedef enum lz_statement_kind {
  LZ_STATEMENT_OPERATOR,
  LZ_STATEMENT_VIEW,
  LZ_STATEMENT_REQUIRE,  // Takes a condition on sizes, and its wording.
} lz_statement_kind;

// One of the calls.
typedef struct lz_statement {
  lz_statement_kind kind;
  const char *name, *overload;
  const lz_view_op *view;
  lz_form form;
  int out_count;
  const lz_term *args;
  int arg_count, first_result, result_count;
} lz_statement;

// Zero is empty.
typedef struct lz_calls {
  lz_arena arena;
  bool float64_by_default;
  LZ_LIST(lz_statement) statements;
  LZ_LIST(int) last_uses;  // By tensor: the last statement that makes or takes it, or INT_MAX for an output.
  LZ_LIST(int) outputs;
} lz_calls;

// Checks all but the operators' names and arguments. Release the calls after a failure too.
LZ_MUST_USE lz_status lz_calls_parse(lz_bytes text, const lz_manifest *manifest, lz_calls *out_calls);
void lz_calls_release(lz_calls *calls);

#endif  // LZ_EXPORT_CALLS_H_
