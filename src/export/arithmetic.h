// The functions by which an export computes numbers from its inputs' sizes. They mean what they do in Python.
#ifndef LZ_EXPORT_ARITHMETIC_H_
#define LZ_EXPORT_ARITHMETIC_H_

#include "base/dtype.h"

typedef struct lz_function lz_function;

// NULL if there is none of that name with so many operands, which are never more than two.
const lz_function *lz_function_find(const char *name, int64_t operand_count);
// Takes and gives numbers as BOOL, I64 or F64. False if the result is undefined, or overflows.
bool lz_function_apply(const lz_function *function, const lz_scalar operands[2], lz_scalar *out_result);

#endif  // LZ_EXPORT_ARITHMETIC_H_
