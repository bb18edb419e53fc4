// Rewrites a step so that its changing sizes are inputs, and one executable serves many steps.
//
// The padded graph computes what this one step does, whatever was guessed about the others. Two steps share
// an executable only if their padded graphs are equal, so a wrong guess costs a compile and never a result.
#ifndef LZ_PADDING_PAD_H_
#define LZ_PADDING_PAD_H_

#include "padding/family.h"

typedef enum lz_pad_mode {
  LZ_PAD_NOTHING,   // Only takes off the padding that large inputs come with.
  LZ_PAD_CHANGING,  // What the family has seen change.
  LZ_PAD_ALL,       // Every number from 2 up, except where a node cannot take it.
} lz_pad_mode;

// Zero is empty, once its graph is initialized. It keeps its memory from step to step.
typedef struct lz_padded_graph {
  lz_graph graph;  // Its parameters are bound as the source's are, and may be more.
  LZ_LIST(lz_value) outputs;
  // How each output lies in its buffer, and by its value's id how each INPUT must. NULL is exact. They live
  // in the graph's arena.
  LZ_LIST(const lz_array_padding *) output_paddings;
  LZ_LIST(const lz_array_padding *) input_paddings;
  int free_size_count;  // Of groups of dimensions, each with buckets of its own.
  // The first node of the source that needs a changing size exactly, or NULL. Except with LZ_PAD_ALL, the
  // graph is then of no use.
  const lz_node *refused;
  // A node whose window changes and is part of the graph, or NULL.
  const lz_node *windowed;
} lz_padded_graph;

// Whether a composite node must be replaced by its plain form before its family sees it.
bool lz_pads_only_plain_form(const lz_node *node);

// `source` is what the family was last visited with. The family remembers the buckets.
void lz_pad_graph(const lz_graph *source, const lz_value *outputs, int output_count, lz_family *family,
                  lz_pad_mode mode, lz_padded_graph *out_padded);

#endif  // LZ_PADDING_PAD_H_
