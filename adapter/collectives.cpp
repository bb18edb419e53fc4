// Collectives, for python/lazuli/device_collectives.py.
#include <c10/util/ScopeExit.h>

#include "adapter.h"

namespace lazuli {
namespace {

std::vector<at::Tensor> run_collective(int64_t kind, at::TensorList tensors, const std::string &reduction,
                                       c10::IntArrayRef positions, c10::IntArrayRef processes) {
  const std::vector<lz_tensor> inputs = core_tensors(tensors);
  const lz_collective collective = {static_cast<lz_collective_kind>(kind), reduction.c_str(),
                                    positions.data(), static_cast<int>(positions.size())};
  lz_outputs outputs = {};
  const auto release = c10::make_scope_exit([&] { lz_outputs_release(&outputs); });
  const lz_status status =
      processes.empty()
          ? lz_collective_run(&collective, inputs.data(), static_cast<int>(inputs.size()), &outputs)
          : lz_collective_join(&collective, processes.data(), static_cast<int>(processes.size()),
                               &inputs.at(0), &outputs);
  std::vector<at::Tensor> results;
  results.reserve(outputs.count);
  for (int i = 0; i < outputs.count; i++)
    results.push_back(adopt_output(outputs.items[i], tensors[i].device()));
  check(status);
  return results;
}

}  // namespace

void register_collectives(torch::Library &ops) { ops.def("collective", &run_collective); }

}  // namespace lazuli
