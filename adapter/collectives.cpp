// Collectives, for python/lazuli/device_collectives.py and ranks/payloads.py. A promise crosses to Python as
// its address.
#include <bit>

#include "adapter.h"

namespace lazuli {
namespace {

std::vector<at::Tensor> run_collective(int64_t kind, at::TensorList tensors, const std::string &reduction,
                                       c10::IntArrayRef positions) {
  const std::vector<lz_tensor> inputs = core_tensors(tensors);
  const lz_collective collective = {static_cast<lz_collective_kind>(kind), reduction.c_str(),
                                    positions.data(), static_cast<int>(positions.size())};
  Outputs outputs;
  check(lz_collective_run(&collective, inputs.data(), static_cast<int>(inputs.size()), &outputs));
  std::vector<at::Tensor> results;
  for (const at::Tensor &tensor : tensors) results.push_back(outputs.take(tensor.device()));
  return results;
}

// With no results, the sources are only sent.
std::vector<int64_t> create_promises(at::TensorList sources, at::TensorList results) {
  std::vector<lz_tensor> targets = core_tensors(results);
  targets.resize(sources.size());
  std::vector<lz_promise *> promises(sources.size());
  const lz_status status = lz_promises_create(core_tensors(sources).data(), targets.data(),
                                              static_cast<int>(sources.size()), promises.data());
  try {
    check(status);
  } catch (const std::exception &) {  // A callback can raise though the call succeeded.
    for (lz_promise *promise : promises) {
      if (promise != nullptr) lz_promise_break(promise, "the collective was interrupted");
    }
    throw;
  }
  std::vector<int64_t> addresses;
  addresses.reserve(promises.size());
  for (lz_promise *promise : promises) addresses.push_back(std::bit_cast<int64_t>(promise));
  return addresses;
}

}  // namespace

void register_collectives(torch::Library &ops) {
  ops.def("collective", &run_collective);
  ops.def("create_promises", &create_promises);
}

}  // namespace lazuli
