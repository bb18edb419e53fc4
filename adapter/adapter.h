// Binds Lazuli's C core to PyTorch as the `xla` device. This folder is compiled, as one unit, against the
// installed torch. It only marshals: python/lazuli decides what is bound, through the `lazuli::` operators.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "lazuli.h"

namespace lazuli {

using c10::DispatchKey;
using c10::IValue;
using c10::OperatorHandle;
using torch::jit::Stack;

constexpr c10::DeviceType kDeviceType = c10::DeviceType::XLA;
constexpr DispatchKey kBackendKey = DispatchKey::XLA;
constexpr DispatchKey kAutogradKey = DispatchKey::AutogradXLA;
constexpr DispatchKey kAutocastKey = DispatchKey::AutocastXLA;

// ---- attach.cpp ----

// Where kernels are registered, for the life of the process. The namespace "_" takes fallbacks.
torch::Library &library(const char *name_space, DispatchKey key);
// The ATen operator named "add.Tensor" or "relu".
OperatorHandle find_aten(const std::string &name);

// ---- python.cpp ----

// Throws the status as Python's exception of its kind, or else what a host callback caught on this thread.
void check(lz_status status);
// Like check, but returns true where the core leaves an operator to be computed another way.
bool is_declined(lz_status status);
// Calls one of the `lazuli::` operators that Python implements, unseen by dispatch modes.
Stack call_python(const char *name, Stack arguments = {});
void register_python(torch::Library &ops);

// ---- device.cpp ----

// Both start the runtime and check that the device exists. No index means the current device.
c10::DeviceIndex checked_index(int64_t index);
c10::Device resolve_device(std::optional<c10::Device> device);
c10::Allocator *allocator();
// Takes over the caller's reference.
c10::Storage adopt_storage(lz_storage *storage, int64_t bytes, c10::Device device);
lz_storage *core_storage(const c10::Storage &storage);
constexpr const char *kNotResizable = "Trying to resize storage that is not resizable";
void resize_storage(const c10::Storage &storage, int64_t bytes);
void register_device(torch::Library &ops);

// ---- storages.cpp ----

// For a storage that is a slice of another. Throws for any other.
lz_storage *core_storage_under(const c10::Storage &storage);
// In elements, from the start of the core's storage.
int64_t core_offset(const c10::TensorImpl &tensor);
void register_storages(torch::Library &ops);

// ---- generator.cpp ----

// The stream behind a `Generator?` argument, or NULL for a CPU generator.
lz_generator *random_stream(const IValue &generator, c10::Device device);
void register_generators(torch::Library &ops);

// ---- tensors.cpp ----

lz_dtype core_dtype(c10::ScalarType type);
// Valid until the tensor dies or changes shape.
lz_tensor core_tensor(const at::Tensor &tensor);
std::vector<lz_tensor> core_tensors(at::TensorList tensors);
// Takes over the output's storage.
at::Tensor adopt_output(const lz_output &output, c10::Device device);

// Borrows the thread's list for one call. A callback may run Python that calls another operator meanwhile.
struct Outputs : lz_outputs {
  struct Spare : lz_outputs {
    ~Spare() { lz_outputs_release(this); }
  };
  static lz_outputs &thread_spare() {
    thread_local Spare spare = {};
    return spare;
  }

  explicit Outputs(lz_outputs &from = thread_spare()) : lz_outputs(std::exchange(from, {})), spare(from) {
    count = 0;
  }
  ~Outputs() {
    while (taken < count) lz_storage_release(items[taken++].storage);
    if (spare.items != nullptr) lz_outputs_release(&spare);
    spare = *this;
  }
  at::Tensor take(c10::Device device) {
    return taken < count ? adopt_output(items[taken++], device) : at::Tensor();
  }

  lz_outputs &spare;
  int taken = 0;
};

// Both copy the bytes of a CPU tensor with the same dtype and sizes.
void upload(const at::Tensor &tensor, const at::Tensor &host);
void download(const at::Tensor &tensor, const at::Tensor &host);
// Changes a tensor's sizes and strides, and grows its storage to fit.
void reshape_in_place(const at::Tensor &tensor, c10::IntArrayRef sizes, c10::IntArrayRef strides);
// False if the core declines.
bool copy_on_device(const at::Tensor &self, const at::Tensor &source);
at::Tensor &copy_(at::Tensor &self, const at::Tensor &source, bool non_blocking = false);
void register_tensors(torch::Library &ops);

// ---- cuda.cpp ----

// Passes PyTorch's CUDA settings for precision and determinism on to the core.
void follow_cuda_settings();
// Copies from cuda to xla, or back, on the GPU. False if the two are not that, or cannot share memory.
bool copy_within_gpu(at::Tensor &self, const at::Tensor &source);

// ---- operands.cpp ----

[[noreturn]] void throw_device_mismatch(const OperatorHandle &op, c10::Device expected, c10::Device found);
// Replaces a call's CPU tensors with copies on the device. False, with nothing changed, if it writes one.
bool upload_operands(const OperatorHandle &op, Stack *stack, c10::Device device);

// ---- fallback.cpp ----

// Autograd counts writes to tensor arguments, but leaves those to a list's entries to the kernel.
void bump_versions(const IValue &tensors);
// Runs a call that the core does not take: as PyTorch's composite if there is one, else on the host.
void fall_back(const OperatorHandle &op, Stack *stack);
void register_fallback(torch::Library &ops);

// ---- sparse.cpp ----

// Whether this is EmbeddingBag's backward pass with `sparse=True`, for which the CPU's kernel is a composite.
bool makes_sparse_gradient(const OperatorHandle &op, const Stack &stack);

// ---- Each in the file of its name ----

void register_lowered(torch::Library &ops);
void register_capture(torch::Library &ops);
void register_collectives(torch::Library &ops);
void register_sharding(torch::Library &ops);
void register_autocast(torch::Library &ops);
void register_optimizers(torch::Library &ops);
void register_sparse(torch::Library &ops);
void register_linear();
void register_reroutes();

// Whether nothing is waiting to see the composite's operators, such as a subclass, a mode or a transform.
inline bool reaches_the_device(c10::DispatchKeySet keys) {
  return (keys & c10::after_ADInplaceOrView_keyset).remove(DispatchKey::BackendSelect) ==
         c10::DispatchKeySet(kBackendKey);
}

inline bool is_written(const c10::Argument &argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

// ATen's schemas hide only the writes of batch norm to its statistics.
inline bool is_statistic(const c10::Argument &argument) { return argument.name().starts_with("running_"); }

// An argument's declared type, without its `?`.
inline c10::TypePtr declared_type(const c10::Argument &argument) {
  const auto optional = argument.real_type()->cast<c10::OptionalType>();
  return optional ? optional->getElementType() : argument.real_type();
}

// The value with each of its defined tensors replaced.
template <typename Function>
IValue map_tensors(const IValue &value, Function function) {
  if (value.isTensor()) return value.toTensor().defined() ? IValue(function(value.toTensor())) : value;
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  c10::impl::GenericList mapped(value.toList().elementType());
  for (const IValue &entry : value.toListRef()) mapped.push_back(map_tensors(entry, function));
  return mapped;
}

}  // namespace lazuli
