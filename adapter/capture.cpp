// Captures and captured graphs, for python/lazuli/_replay.py. A captured graph crosses to Python as its
// address.
#include <c10/util/ScopeExit.h>

#include <bit>

#include "adapter.h"

namespace lazuli {
namespace {

std::vector<at::Tensor> replay(int64_t captured, int64_t index, at::TensorList tensors) {
  const c10::Device device(kDeviceType, checked_index(index));
  const std::vector<lz_tensor> inputs = core_tensors(tensors);
  lz_outputs outputs = {};
  const auto release = c10::make_scope_exit([&] { lz_outputs_release(&outputs); });
  follow_cuda_settings();
  const lz_status status =
      lz_captured_graph_replay(std::bit_cast<lz_captured_graph *>(captured), inputs.data(),
                               static_cast<int>(inputs.size()), random_stream({}, device), &outputs);
  std::vector<at::Tensor> results;
  results.reserve(outputs.count);
  for (int i = 0; i < outputs.count; i++) results.push_back(adopt_output(outputs.items[i], device));
  check(status);
  return results;
}

}  // namespace

void register_capture(torch::Library &ops) {
  ops.def("begin_capture", [](int64_t index) { check(lz_capture_begin(checked_index(index))); });
  ops.def("declare_inputs", [](at::TensorList inputs) {
    check(lz_capture_declare_inputs(core_tensors(inputs).data(), static_cast<int>(inputs.size())));
  });
  ops.def("create_captured_graph", [](at::TensorList outputs) {
    lz_captured_graph *captured = nullptr;
    check(
        lz_captured_graph_create(core_tensors(outputs).data(), static_cast<int>(outputs.size()), &captured));
    return std::bit_cast<int64_t>(captured);
  });
  ops.def("replay", &replay);
  ops.def("signature", [](at::TensorList tensors) {
    return static_cast<int64_t>(
        lz_tensors_signature(core_tensors(tensors).data(), static_cast<int>(tensors.size())));
  });
}

}  // namespace lazuli
