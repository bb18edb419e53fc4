// What the tests of the plain evaluator share: arrays in any dtype and layout, read as complex numbers.
#ifndef LZ_TESTS_REFERENCE_SUPPORT_H_
#define LZ_TESTS_REFERENCE_SUPPORT_H_

#include "backends/cpu/reference/evaluate.h"
#include "ir/build.h"
#include "kernels_support.h"

typedef _Complex double number;

// Runs `test` for `count` seeds in every dtype of those kinds, on every width, each time with an empty graph.
void for_each_dtype(const char *name, int kinds, int count, void (*test)(const lz_cpu *cpu, lz_dtype dtype));

// Of up to that rank, with about `most` elements or fewer. Sometimes it has none.
lz_shape random_dims(int low_rank, int high_rank, int64_t most);
// Usually little, and sometimes enough for several threads.
int64_t random_size(void);
// Whether this run is one of the few that are always large.
bool is_large(void);
lz_dtype random_dtype(int kinds);
lz_shape index_of(const lz_shape *shape, int64_t offset);
int64_t offset_of(const lz_shape *shape, const lz_shape *index);

// Integers between the two ends, as far as the dtype has them. It also has a copy in a random layout.
lz_value random_array(lz_dtype dtype, lz_shape shape, int64_t low, int64_t high);
// To be set by the caller.
lz_value zero_array(lz_dtype dtype, lz_shape shape);
void *data_of(lz_value x);
number get(lz_value x, int64_t offset);
void set(lz_value x, int64_t offset, number value);

// The node's first result, or NULL if its rule refuses it.
lz_value try_node(const lz_node_spec *spec);
// Evaluates a node row-major on one thread. Then it must give the same on `cpu`, with strides and in place
// wherever it allows them.
lz_value evaluate(const lz_cpu *cpu, lz_value result);
bool was_evaluated(lz_prim prim, lz_dtype dtype);
// Equal as numbers, or both NaN.
void check_same(lz_value actual, lz_value expected);

void test_elementwise(void);
void test_moving(void);
void test_combining(void);
void test_products(void);

#endif  // LZ_TESTS_REFERENCE_SUPPORT_H_
