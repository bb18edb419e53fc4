// Captures and captured graphs, for python/lazuli/_replay.py. A captured graph crosses to Python as its
// address.
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <bit>

#include "adapter.h"

namespace lazuli {
namespace {

int64_t signature_of(const std::vector<lz_tensor> &tensors) {
  return static_cast<int64_t>(lz_tensors_signature(tensors.data(), static_cast<int>(tensors.size())));
}

// Gives nothing unless the tensors have that signature. Passing a model's tensors from Python takes long
// enough to do it only once.
std::optional<std::vector<at::Tensor>> replay(int64_t captured, int64_t index, int64_t signature,
                                              at::TensorList tensors) {
  const c10::Device device(kDeviceType, checked_index(index));
  if (!std::ranges::all_of(tensors, &at::Tensor::is_xla)) return std::nullopt;
  const std::vector<lz_tensor> inputs = core_tensors(tensors);
  if (signature_of(inputs) != signature) return std::nullopt;
  lz_outputs outputs = {};
  const auto release = c10::make_scope_exit([&] { lz_outputs_release(&outputs); });
  follow_cuda_settings();
  const lz_status status =
      lz_captured_graph_replay(std::bit_cast<lz_captured_graph *>(captured), inputs.data(),
                               static_cast<int>(inputs.size()), random_stream({}, device), &outputs);
  std::vector<at::Tensor> results;
  results.reserve(outputs.count);
  for (int i = 0; i < outputs.count; i++) {
    if (outputs.items[i].storage != nullptr) results.push_back(adopt_output(outputs.items[i], device));
  }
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
  ops.def("update_input", [](int64_t captured, int64_t output, int64_t input) {
    check(lz_captured_graph_update_input(std::bit_cast<lz_captured_graph *>(captured),
                                         static_cast<int>(output), static_cast<int>(input)));
  });
  ops.def("signature", [](at::TensorList tensors) { return signature_of(core_tensors(tensors)); });
}

}  // namespace lazuli
