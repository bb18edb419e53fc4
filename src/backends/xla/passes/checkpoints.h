// Activation checkpointing computes part of the forward pass again during the backward pass, so that the
// first results need not be kept. XLA would undo that: it merges the two, or runs the second at once.
#ifndef LZ_BACKENDS_XLA_PASSES_CHECKPOINTS_H_
#define LZ_BACKENDS_XLA_PASSES_CHECKPOINTS_H_

#include "ir/program.h"

// Finds each recomputation in a program that is not yet expanded, and has it read its inputs through a
// barrier, whose last operand is the value that was recorded before it. Gives NULL if there is none.
LZ_MUST_USE lz_status lz_program_delay_recomputations(const lz_program *source, lz_program **out_program);

#endif  // LZ_BACKENDS_XLA_PASSES_CHECKPOINTS_H_
