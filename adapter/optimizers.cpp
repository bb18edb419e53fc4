// The step counts that an optimizer keeps on the CPU, one for each parameter, for
// python/lazuli/patches/adam.py. An operator for each would take as long as recording the update.
#include <algorithm>

#include "adapter.h"

namespace lazuli {
namespace {

bool is_plain_count(const at::Tensor &count) {
  return count.is_cpu() && count.scalar_type() == at::kFloat && count.numel() == 1 &&
         !count.key_set().has(DispatchKey::Python);
}

// The count that all have, if the parameters are float32 on one xla device and each has memory of its own.
std::optional<double> common_count(at::TensorList parameters, at::TensorList counts) {
  std::vector<const void *> addresses;
  for (const at::Tensor &parameter : parameters) {
    if (!parameter.is_xla() || parameter.scalar_type() != at::kFloat ||
        parameter.device() != parameters[0].device())
      return std::nullopt;
    addresses.push_back(parameter.const_data_ptr());
  }
  std::ranges::sort(addresses);
  if (std::ranges::adjacent_find(addresses) != addresses.end() || counts.empty() ||
      !std::ranges::all_of(counts, is_plain_count))
    return std::nullopt;
  const float first = *counts[0].const_data_ptr<float>();
  const auto is_same = [&](const at::Tensor &count) { return *count.const_data_ptr<float>() == first; };
  return std::ranges::all_of(counts, is_same) ? std::optional<double>(first) : std::nullopt;
}

void advance_counts(at::TensorList counts) {
  TORCH_CHECK(std::ranges::all_of(counts, is_plain_count), "a step count must be one float32 on the CPU");
  for (const at::Tensor &count : counts) {
    count.unsafeGetTensorImpl()->bump_version();
    ++*count.mutable_data_ptr<float>();
  }
}

}  // namespace

void register_optimizers(torch::Library &ops) {
  ops.def("common_count", &common_count);
  ops.def("advance_counts", &advance_counts);
}

}  // namespace lazuli
