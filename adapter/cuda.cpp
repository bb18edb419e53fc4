// Living beside PyTorch's own CUDA device, with no header or library of CUDA's.
#include <ATen/Context.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "adapter.h"

namespace lazuli {
namespace {

// XLA has streams of its own, so whatever PyTorch has queued must be done before memory changes hands.
void wait_for_cuda(c10::Device gpu) { c10::impl::VirtualGuardImpl(c10::kCUDA).getStream(gpu).synchronize(); }

bool copy_to_cuda(at::Tensor &self, const at::Tensor &source, c10::Device gpu) {
  const lz_tensor described = core_tensor(source);
  const void *address = nullptr;
  lz_storage *owner = nullptr;
  const lz_status status = lz_tensor_lend(&described, &address, &owner);
  const std::unique_ptr<lz_storage, void (*)(lz_storage *)> borrowed(owner, lz_storage_release);
  if (is_declined(status)) return false;
  self.copy_(at::from_blob(const_cast<void *>(address), source.sizes(), source.options().device(gpu)));
  wait_for_cuda(gpu);
  return true;
}

// The core keeps a copy that nothing else can write, and whose release needs no Python.
bool copy_from_cuda(at::Tensor &self, const at::Tensor &source, c10::Device gpu) {
  const at::Tensor copy = at::empty(self.sizes(), self.options().device(gpu)).copy_(source);
  wait_for_cuda(gpu);
  const bool is_direct = self.is_contiguous() && !self.is_conj() && !self.is_neg();
  const at::Tensor borrower = is_direct ? self : at::empty(self.sizes(), self.options());
  const lz_tensor described = core_tensor(borrower);
  const auto give_back = [](void *storage) { delete static_cast<c10::Storage *>(storage); };
  if (is_declined(
          lz_tensor_borrow(&described, copy.const_data_ptr(), give_back, new c10::Storage(copy.storage()))))
    return false;
  return is_direct || copy_on_device(self, borrower);
}

}  // namespace

void follow_cuda_settings() {
  using at::Float32Backend, at::Float32Op, at::Float32Precision;
  const at::Context &settings = at::globalContext();
  const auto precision_of = [&](Float32Op op) {
    if (settings.float32Precision(Float32Backend::CUDA, op) != Float32Precision::TF32)
      return LZ_PRECISION_HIGHEST;
    // That is all that torch.set_float32_matmul_precision("medium") sets beyond "high".
    const bool is_medium = settings.float32Precision(Float32Backend::MKLDNN, op) == Float32Precision::BF16;
    return is_medium ? LZ_PRECISION_MEDIUM : LZ_PRECISION_HIGH;
  };
  lz_runtime_set_matmul_precision(precision_of(Float32Op::MATMUL));
  lz_runtime_set_convolution_precision(precision_of(Float32Op::CONV));
  lz_runtime_set_deterministic(settings.deterministicAlgorithms() || settings.deterministicCuDNN());
}

bool copy_within_gpu(at::Tensor &self, const at::Tensor &source) {
  if (!(self.is_cuda() || source.is_cuda()) || source._is_zerotensor()) return false;
  int index = -1;
  check(lz_device_gpu((self.is_xla() ? self : source).device().index(), &index));
  if (index < 0) return false;
  const c10::Device gpu(c10::kCUDA, static_cast<c10::DeviceIndex>(index));
  return self.is_cuda() ? copy_to_cuda(self, source, gpu) : copy_from_cuda(self, source, gpu);
}

}  // namespace lazuli
