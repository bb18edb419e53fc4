// Tensors as the core sees them, and the kernels that make, reshape and copy them.
#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>

#include "adapter.h"

namespace lazuli {
namespace {

using std::optional;

#if __has_include(<c10/util/Float8_e5m3fnu.h>)
constexpr c10::ScalarType kE5M3 = c10::ScalarType::Float8_e5m3fnu;
#else
constexpr c10::ScalarType kE5M3 = c10::ScalarType::Undefined;
#endif

// In the order of lz_dtype.
// clang-format off
constexpr c10::ScalarType kScalarTypes[LZ_DTYPE_COUNT] = {
    at::kBool,     at::kByte,   at::kChar,   at::kShort,        at::kInt,
    at::kLong,     at::kUInt16, at::kUInt32, at::kUInt64,       at::kHalf,
    at::kBFloat16, at::kFloat,  at::kDouble, at::kComplexFloat, at::kComplexDouble,
    at::kFloat8_e4m3fn, at::kFloat8_e5m2, at::kFloat8_e4m3fnuz, at::kFloat8_e5m2fnuz,
    at::kFloat8_e8m0fnu, kE5M3};
// clang-format on

constexpr auto kCoreDtypes = [] {
  std::array<lz_dtype, c10::NumScalarTypes> dtypes;
  dtypes.fill(LZ_DTYPE_COUNT);
  for (int i = 0; i < LZ_DTYPE_COUNT; i++) dtypes[static_cast<size_t>(kScalarTypes[i])] = lz_dtype(i);
  return dtypes;
}();

void check_rank(c10::IntArrayRef sizes) {
  TORCH_CHECK(sizes.size() <= LZ_MAX_RANK, "the xla device supports up to ", LZ_MAX_RANK,
              " dimensions, but a tensor has ", sizes.size());
}

// The core sees only a new storage's bytes, and would refuse the shape at a later line.
void check_new_sizes(c10::IntArrayRef sizes) {
  check_rank(sizes);
  double count = 1;
  for (const int64_t size : sizes) count *= static_cast<double>(std::max<int64_t>(size, 1));
  TORCH_CHECK_WITH(OutOfMemoryError, count <= 0x1p48, sizes,
                   " has too many elements: the xla device supports up to 2^48");
}

c10::ScalarType checked_type(optional<c10::ScalarType> dtype, optional<bool> pin_memory) {
  TORCH_CHECK(!pin_memory.value_or(false), "Only dense CPU tensors can be pinned");
  return kScalarTypes[core_dtype(c10::dtype_or_default(dtype))];
}

at::Tensor empty(c10::IntArrayRef sizes, optional<c10::ScalarType> dtype, optional<c10::Layout>,
                 optional<c10::Device> device, optional<bool> pin_memory,
                 optional<c10::MemoryFormat> format) {
  check_new_sizes(sizes);
  const c10::DeviceGuard guard(resolve_device(device));
  return at::detail::empty_generic(sizes, allocator(), c10::DispatchKeySet(kBackendKey),
                                   checked_type(dtype, pin_memory), format);
}

at::Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides, optional<c10::ScalarType> dtype,
                         optional<c10::Layout>, optional<c10::Device> device, optional<bool> pin_memory) {
  check_new_sizes(sizes);
  const c10::DeviceGuard guard(resolve_device(device));
  return at::detail::empty_strided_generic(sizes, strides, allocator(), c10::DispatchKeySet(kBackendKey),
                                           checked_type(dtype, pin_memory));
}

// PyTorch's own empty_like and _to_copy assume that an xla tensor has no strides to keep.
at::Tensor empty_like(const at::Tensor &self, optional<c10::ScalarType> dtype, optional<c10::Layout> layout,
                      optional<c10::Device> device, optional<bool> pin_memory,
                      optional<c10::MemoryFormat> format) {
  const auto options = self.options().merge_in(
      c10::TensorOptions().dtype(dtype).layout(layout).device(device).pinned_memory(pin_memory));
  if (format.value_or(c10::MemoryFormat::Preserve) != c10::MemoryFormat::Preserve) {
    return at::empty(self.sizes(), options, format);
  }
  if (self.is_non_overlapping_and_dense() && options.device().is_xla() && options.layout() == c10::kStrided) {
    return lazuli::empty_strided(self.sizes(), self.strides(), c10::typeMetaToScalarType(options.dtype()), {},
                                 options.device(), pin_memory);
  }
  if (self.is_non_overlapping_and_dense()) return at::empty_strided(self.sizes(), self.strides(), options);
  return at::empty_strided(self.sizes(), at::infer_dense_strides(self.sizes(), self.strides()), options);
}

at::Tensor to_copy(const at::Tensor &self, optional<c10::ScalarType> dtype, optional<c10::Layout> layout,
                   optional<c10::Device> device, optional<bool> pin_memory, bool /*non_blocking*/,
                   optional<c10::MemoryFormat> format) {
  at::Tensor result = lazuli::empty_like(self, dtype, layout, device, pin_memory, format);
  return result.is_meta() ? result : lazuli::copy_(result, self);
}

// A CPU tensor whose bytes mean what those of `model` do.
at::Tensor staging_tensor(const at::Tensor &model) {
  at::Tensor host = lazuli::empty_like(model, {}, {}, at::kCPU, {}, {});
  host._set_conj(model.is_conj());
  host._set_neg(model.is_neg());
  return host;
}

bool needs_no_staging(const at::Tensor &host, const at::Tensor &tensor) {
  return host.is_cpu() && host.dtype() == tensor.dtype() && host.sizes() == tensor.sizes() &&
         host.is_conj() == tensor.is_conj() && host.is_neg() == tensor.is_neg() && !host._is_zerotensor();
}

at::Tensor to_host(const at::Tensor &tensor) {
  at::Tensor host = staging_tensor(tensor);
  download(tensor, host);
  return host;
}

// PyTorch's threads spin for milliseconds after a parallel copy, on cores that the step needs. So a batch is
// converted in pieces that are too small to wake them.
at::Tensor staged(const at::Tensor &self, const at::Tensor &host) {
  constexpr int64_t kPiece = 16384, kMostInPieces = 4 << 20;
  at::Tensor staging = staging_tensor(self);
  const int64_t count = host.numel();
  if (count <= kPiece || count > kMostInPieces || host.sizes() != staging.sizes() || !host.is_cpu() ||
      host.layout() != at::kStrided || !host.is_contiguous() || !staging.is_contiguous())
    return staging.copy_(host);
  const at::Tensor from = host.view(-1), to = staging.view(-1);
  for (int64_t first = 0; first < count; first += kPiece)
    to.slice(0, first, first + kPiece).copy_(from.slice(0, first, first + kPiece));
  return staging;
}

// Uploads each repeated element once, so that filling a slice from the host does not depend on its size.
bool broadcast_on_device(const at::Tensor &self, const at::Tensor &host) {
  if (!host.is_cpu() || host._is_zerotensor() || !at::is_expandable_to(host.sizes(), self.sizes()))
    return false;
  at::Tensor distinct = host;
  for (int64_t dim = 0; dim < host.dim(); dim++) {
    if (host.stride(dim) == 0 && host.size(dim) > 1) distinct = distinct.narrow(dim, 0, 1);
  }
  if (distinct.numel() == 0 || (distinct.numel() >= self.numel() && self.is_non_overlapping_and_dense()))
    return false;
  at::Tensor uploaded = lazuli::empty_like(distinct, self.scalar_type(), {}, self.device(), {}, {});
  return copy_on_device(self, lazuli::copy_(uploaded, distinct));
}

template <typename Number>
c10::Scalar download_number(const at::Tensor &self) {
  const lz_tensor described = core_tensor(self);
  Number number = {};
  check(lz_tensor_download(&described, &number, described.strides));
  return number;
}

c10::Scalar local_scalar(const at::Tensor &self) {
  if (self.numel() != 1 || self.is_neg()) return to_host(self).item();
  switch (self.scalar_type()) {
    case at::kFloat: return download_number<float>(self);
    case at::kLong: return download_number<int64_t>(self);
    default: return to_host(self).item();
  }
}

const at::Tensor &resize_(const at::Tensor &self, c10::IntArrayRef sizes,
                          optional<c10::MemoryFormat> format) {
  TORCH_CHECK(format != c10::MemoryFormat::Preserve, "Unsupported memory format ", *format);
  if (self.sizes() != sizes || format) {
    const at::Tensor model = at::detail::empty_meta(sizes, self.scalar_type(), format);
    reshape_in_place(self, sizes, model.strides());
  }
  return self;
}

at::Tensor &set_storage_(at::Tensor &self, c10::Storage storage, int64_t offset, c10::IntArrayRef sizes,
                         c10::IntArrayRef strides) {
  TORCH_CHECK(storage.device() == self.device(), "Attempted to set the storage of a tensor on device \"",
              self.device(), "\" to a storage on different device \"", storage.device(), "\"");
  TORCH_CHECK(offset >= 0, "Tensor: invalid storage offset ", offset);
  const at::Tensor model = strides.empty()
                               ? at::detail::empty_meta(sizes, self.scalar_type())
                               : at::detail::empty_strided_meta(sizes, strides, self.scalar_type());
  // Before anything changes.
  check_new_sizes(sizes);
  TORCH_CHECK(storage.resizable() || at::detail::computeStorageNbytes(sizes, model.strides(), self.itemsize(),
                                                                      offset) <= storage.nbytes(),
              kNotResizable);
  self.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
  self.unsafeGetTensorImpl()->set_storage_offset(offset);
  reshape_in_place(self, model.sizes(), model.strides());
  return self;
}

at::Tensor &set_empty_(at::Tensor &self) {
  return set_storage_(self, at::empty({0}, self.options()).storage(), 0, {0}, {});
}

// Lets `.data =` cross devices, so that Module.to keeps each Parameter, and with it tied weights and
// optimizers.
bool can_shallow_copy(const at::Tensor &self, const at::Tensor &from) {
  const auto is_dense = [](const at::Tensor &tensor) {
    return tensor.key_set().has(DispatchKey::Dense) &&
           (tensor.is_cpu() || tensor.is_cuda() || tensor.is_xla());
  };
  return self.key_set() == from.key_set() || (is_dense(self) && is_dense(from));
}

std::string print_stablehlo(at::TensorList tensors, int64_t target) {
  const std::vector<lz_tensor> described = core_tensors(tensors);
  char *text = nullptr;
  const lz_status status =
      lz_tensors_print(described.data(), static_cast<int>(described.size()), lz_target(target), &text);
  const std::unique_ptr<char, void (*)(char *)> owner(text, lz_string_release);
  check(status);
  return text;
}

}  // namespace

lz_dtype core_dtype(c10::ScalarType type) {
  const lz_dtype dtype = kCoreDtypes[static_cast<size_t>(type)];
  TORCH_CHECK_NOT_IMPLEMENTED(dtype != LZ_DTYPE_COUNT, "the xla device does not support the dtype ", type);
  return dtype;
}

lz_tensor core_tensor(const at::Tensor &tensor) {
  const c10::TensorImpl &impl = *tensor.unsafeGetTensorImpl();
  const c10::IntArrayRef sizes = impl.sizes();
  check_rank(sizes);
  return {core_storage(impl.storage()),
          core_dtype(tensor.scalar_type()),
          static_cast<int>(sizes.size()),
          sizes.data(),
          impl.strides().data(),
          core_offset(impl),
          impl.is_conj(),
          impl.is_neg()};
}

std::vector<lz_tensor> core_tensors(at::TensorList tensors) {
  std::vector<lz_tensor> described;
  described.reserve(tensors.size());
  for (const at::Tensor &tensor : tensors) {
    TORCH_CHECK(tensor.is_xla(), "expected xla tensors, but got one on ", tensor.device());
    described.push_back(core_tensor(tensor));
  }
  return described;
}

at::Tensor adopt_output(const lz_output &output, c10::Device device) {
  if (output.storage == nullptr) return {};
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      adopt_storage(output.storage, output.bytes, device), c10::DispatchKeySet(kBackendKey),
      c10::scalarTypeToTypeMeta(kScalarTypes[output.dtype]));
  const size_t rank = output.rank;
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(c10::IntArrayRef(output.sizes, rank),
                                                      c10::IntArrayRef(output.strides, rank));
  return tensor;
}

void upload(const at::Tensor &tensor, const at::Tensor &host) {
  const lz_tensor described = core_tensor(tensor);
  if (tensor.numel() > 0) check(lz_tensor_upload(&described, host.const_data_ptr(), host.strides().data()));
}

void download(const at::Tensor &tensor, const at::Tensor &host) {
  const lz_tensor described = core_tensor(tensor);
  if (tensor.numel() > 0)
    check(lz_tensor_download(&described, host.mutable_data_ptr(), host.strides().data()));
}

void reshape_in_place(const at::Tensor &tensor, c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  check_new_sizes(sizes);
  const size_t bytes =
      at::detail::computeStorageNbytes(sizes, strides, tensor.itemsize(), tensor.storage_offset());
  if (bytes > tensor.storage().nbytes()) resize_storage(tensor.storage(), static_cast<int64_t>(bytes));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
}

bool copy_on_device(const at::Tensor &self, const at::Tensor &source) {
  static const lz_op *const row = lz_op_find("copy_", "default");
  const lz_arg args[] = {{.kind = LZ_ARG_TENSOR, .tensor = core_tensor(self)},
                         {.kind = LZ_ARG_TENSOR, .tensor = core_tensor(source)}};
  const lz_request request = {.args = args, .arg_count = 2, .form = LZ_FORM_IN_PLACE};
  lz_outputs none = {};
  follow_cuda_settings();
  const lz_status status = lz_op_call(row, &request, &none);
  lz_outputs_release(&none);
  return !is_declined(status);
}

at::Tensor &copy_(at::Tensor &self, const at::Tensor &source, bool /*non_blocking*/) {
  if (self.device() == source.device() && !source._is_zerotensor() && copy_on_device(self, source))
    return self;
  at::assert_no_internal_overlap(self);
  if (copy_within_gpu(self, source)) return self;
  if (!self.is_xla()) {
    if (!needs_no_staging(self, source)) return self.copy_(to_host(source));
    download(source, self);
    return self;
  }
  if (broadcast_on_device(self, source)) return self;
  const at::Tensor host = source.is_xla() && !source._is_zerotensor() ? to_host(source) : source;
  upload(self, needs_no_staging(host, self) ? host : staged(self, host));
  return self;
}

void register_tensors(torch::Library &ops) {
  lz_runtime_set_float8_rounding(
      {.e4m3fn_saturates = !c10::Float8_e4m3fn(INFINITY).isnan(),
       .e8m0fnu_is_nearest = c10::Float8_e8m0fnu(0x1.4p-127F).x == 0,
       .doubles_round_once = c10::convert<c10::Float8_e4m3fn>(17 + 0x1p-40) == 18});
  torch::Library &aten = library("aten", kBackendKey);
  aten.impl("empty.memory_format", TORCH_FN(lazuli::empty));
  aten.impl("empty_strided", TORCH_FN(lazuli::empty_strided));
  aten.impl("empty_like", TORCH_FN(lazuli::empty_like));
  aten.impl("_to_copy", TORCH_FN(to_copy));
  aten.impl("copy_", TORCH_FN(lazuli::copy_));
  aten.impl("_local_scalar_dense", TORCH_FN(local_scalar));
  aten.impl("resize_", TORCH_FN(lazuli::resize_));
  aten.impl("set_", TORCH_FN(set_empty_));
  aten.impl("set_.source_Storage_storage_offset", TORCH_FN(set_storage_));
  aten.impl("as_strided", TORCH_FN(at::native::as_strided_tensorimpl));
  aten.impl("view", TORCH_FN(at::native::view));
  aten.impl("_reshape_alias", TORCH_FN(at::native::_reshape_alias));
  for (const DispatchKey key : {kBackendKey, kAutogradKey}) {
    library("aten", key).impl("_has_compatible_shallow_copy_type", TORCH_FN(can_shallow_copy));
  }
  ops.def("stablehlo", &print_stablehlo);
  ops.def("barrier", [](at::TensorList tensors) {
    check(lz_tensors_barrier(core_tensors(tensors).data(), static_cast<int>(tensors.size())));
  });
  ops.def("is_poisoned",
          [](const at::Tensor &tensor) { return lz_storage_is_poisoned(core_storage(tensor.storage())); });
}

}  // namespace lazuli
