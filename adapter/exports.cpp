// Exporting a capture and running a model, for python/lazuli/export. A model crosses to Python as its
// address.
#include <c10/util/ScopeExit.h>

#include <bit>

#include "adapter.h"

namespace lazuli {
namespace {

// The text, the number of draws, which inputs are updated, and each check's message and whether it is an
// index's. Then the text for a TPU, and why there is none, of which one is empty.
std::tuple<std::string, int64_t, c10::List<bool>, std::vector<std::string>, c10::List<bool>, std::string,
           std::string>
export_capture(at::TensorList inputs, at::TensorList outputs) {
  lz_export_program program = {};
  const auto release = c10::make_scope_exit([&] { lz_export_program_release(&program); });
  check(lz_capture_export(core_tensors(inputs).data(), static_cast<int>(inputs.size()),
                          core_tensors(outputs).data(), static_cast<int>(outputs.size()), &program));
  c10::List<bool> is_updated, is_index;
  std::vector<std::string> messages;
  for (size_t i = 0; i < inputs.size(); i++) is_updated.push_back(program.is_updated[i]);
  for (int i = 0; i < program.check_count; i++) {
    messages.push_back(c10::str(program.checks[i].op, ": ", program.checks[i].message));
    is_index.push_back(program.checks[i].code == LZ_OUT_OF_RANGE);
  }
  return {program.text,
          static_cast<int64_t>(program.draw_count),
          is_updated,
          messages,
          is_index,
          program.tpu_text ? program.tpu_text : "",
          program.tpu_refusal ? program.tpu_refusal : ""};
}

std::vector<at::Tensor> take_all(lz_status status, Outputs &outputs, c10::Device device) {
  check(status);
  std::vector<at::Tensor> results(outputs.count);
  for (at::Tensor &result : results) result = outputs.take(device);
  return results;
}

std::vector<at::Tensor> run_model(int64_t model, int64_t index, at::TensorList inputs) {
  const c10::Device device(kDeviceType, checked_index(index));
  Outputs outputs;
  follow_cuda_settings();
  return take_all(lz_model_run(std::bit_cast<lz_model *>(model), core_tensors(inputs).data(),
                               static_cast<int>(inputs.size()), random_stream({}, device), &outputs),
                  outputs, device);
}

std::vector<at::Tensor> record_calls(const std::string &manifest, const std::string &calls, int64_t index,
                                     at::TensorList arguments) {
  const c10::Device device(kDeviceType, checked_index(index));
  const lz_export_files files = {.manifest = {manifest.data(), manifest.size()},
                                 .calls = {calls.data(), calls.size()}};
  Outputs outputs;
  return take_all(lz_capture_record_calls(&files, device.index(), core_tensors(arguments).data(),
                                          static_cast<int>(arguments.size()), &outputs),
                  outputs, device);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(lazuli, ops) {
  ops.def("begin_export", [](int64_t index) { check(lz_capture_begin_export(checked_index(index))); });
  ops.def("export_capture", &export_capture);
  ops.def("record_calls", &record_calls);
  ops.def("run_model", &run_model);
}

}  // namespace lazuli
