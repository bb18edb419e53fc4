// A captured graph is a graph, recorded once, that can be added to a step again and again with other inputs.
// Call under the lock of the device whose recording is passed.
#ifndef LZ_RUNTIME_CAPTURE_H_
#define LZ_RUNTIME_CAPTURE_H_

#include "tensor/storage.h"

// Work recorded apart from any step, on tensors that have no values.
typedef struct lz_capture {
  lz_recording *recording;
  LZ_LIST(lz_array *) inputs;  // Retained. They never get buffers.
  lz_generator generator;      // Starts at zero.
} lz_capture;

// Makes a dense tensor of the capture's recording the next input.
LZ_MUST_USE lz_status lz_capture_add_input(lz_capture *capture, const lz_tensor *tensor);
// Fails if the host or another generator drew too, whose numbers would then be the same on every run.
LZ_MUST_USE lz_status lz_capture_check_draws(const lz_capture *capture);
// The outputs are dense.
LZ_MUST_USE lz_status lz_capture_to_graph(const lz_capture *capture, const lz_tensor *outputs, int count,
                                          lz_captured_graph **out_captured);
// Forgets all that was recorded. Tensors that are left read as zero.
void lz_capture_clear(lz_capture *capture);

// As lz_captured_graph_update_input and lz_captured_graph_allow_apart describe. They need no lock.
LZ_MUST_USE lz_status lz_captured_graph_set_update(lz_captured_graph *captured, int index, int input);
void lz_captured_graph_set_apart(lz_captured_graph *captured);
int lz_captured_graph_device(const lz_captured_graph *captured);
// Whether it should be a program of its own, given what is pending.
bool lz_captured_graph_runs_apart(const lz_captured_graph *captured, const lz_recording *recording);
// Adds the captured graph's nodes and checks to the recording. On failure there are no outputs.
LZ_MUST_USE lz_status lz_captured_graph_record(const lz_captured_graph *captured, const lz_tensor *inputs,
                                               int count, lz_generator *generator, lz_recording *recording,
                                               lz_outputs *out_outputs);
void lz_captured_graph_destroy(lz_captured_graph *captured);

#endif  // LZ_RUNTIME_CAPTURE_H_
