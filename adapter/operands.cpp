// CPU tensors in a call on the device. CUDA refuses them, but PyTorch/XLA uploads those of many operators.
#include <map>
#include <span>

#include "adapter.h"

namespace lazuli {
namespace {

// The first argument that has to be on the device already, as in PyTorch/XLA. A CPU tensor there is most
// likely a model that was not moved, which would be uploaded at every call and could get no gradients.
size_t first_resident(const OperatorHandle &op) {
  static const std::map<std::string, size_t> positions = {
      {"aten::addbmm", 1}, {"aten::addmm", 1},       {"aten::addmv", 1},     {"aten::baddbmm", 1},
      {"aten::bmm", 0},    {"aten::convolution", 0}, {"aten::embedding", 0}, {"aten::index", 0},
      {"aten::mm", 0},     {"aten::mv", 0}};
  const auto found = positions.find(op.schema().name());
  return found == positions.end() ? SIZE_MAX : found->second;
}

}  // namespace

void throw_device_mismatch(const OperatorHandle &op, c10::Device expected, c10::Device found) {
  TORCH_CHECK(false, "Expected all tensors to be on the same device, but ", op.schema().name(),
              " found at least two devices, ", expected, " and ", found, "!");
}

bool upload_operands(const OperatorHandle &op, Stack *stack, c10::Device device) {
  const std::vector<c10::Argument> &arguments = op.schema().arguments();
  IValue *const values = stack->data() + stack->size() - arguments.size();
  bool writes_cpu = false;
  for (size_t i = 0; i < arguments.size(); i++) {
    const bool may_be_on_cpu = i < first_resident(op) || arguments[i].is_out();
    map_tensors(values[i], [&](const at::Tensor &tensor) {
      if (tensor.device() == device) return tensor;
      if (!tensor.is_cpu() || !may_be_on_cpu) throw_device_mismatch(op, device, tensor.device());
      writes_cpu |= is_written(arguments[i]) || is_statistic(arguments[i]);
      return tensor;
    });
  }
  if (writes_cpu) return false;
  for (IValue &value : std::span(values, arguments.size())) {
    // One with no dimensions is passed as a number.
    if (!value.isTensor() || value.toTensor().dim() > 0)
      value = map_tensors(value, [&](const at::Tensor &tensor) { return tensor.to(device); });
  }
  return true;
}

}  // namespace lazuli
