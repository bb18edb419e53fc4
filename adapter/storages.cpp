// What `UntypedStorage` does for the xla device, through python/lazuli/patches/storages.py. Each operator
// takes a tensor of all a storage's bytes.
#include <ATen/ops/empty.h>

#include "adapter.h"

namespace lazuli {
namespace {

// The context of a storage that is part of another.
struct Slice {
  c10::Storage whole;
  int64_t start;
};

void release_slice(void *slice) { delete static_cast<Slice *>(slice); }

const Slice *slice_of(const c10::Storage &storage) {
  return storage.data_ptr().cast_context<Slice>(release_slice);
}

at::Tensor slice_storage(const at::Tensor &bytes, int64_t start, int64_t count) {
  const c10::Storage &storage = bytes.storage();
  const Slice *outer = slice_of(storage);
  auto *slice = new Slice{outer ? outer->whole : storage, outer ? outer->start + start : start};
  c10::DataPtr data(static_cast<char *>(storage.mutable_data()) + start, slice, release_slice,
                    storage.device());
  return at::empty({0}, bytes.options()).set_(c10::Storage({}, static_cast<size_t>(count), std::move(data)));
}

at::Tensor clone_storage(const at::Tensor &bytes) {
  if (slice_of(bytes.storage()) != nullptr) return bytes.clone();
  lz_output copy = {
      .dtype = LZ_U8, .rank = 1, .bytes = bytes.numel(), .sizes = {bytes.numel()}, .strides = {1}};
  check(lz_storage_clone(core_storage(bytes.storage()), &copy.storage));
  return adopt_output(copy, bytes.device());
}

}  // namespace

lz_storage *core_storage_under(const c10::Storage &storage) {
  const Slice *slice = slice_of(storage);
  TORCH_CHECK(slice != nullptr, "this xla tensor has no data on the device");
  return core_storage(slice->whole);
}

int64_t core_offset(const c10::TensorImpl &tensor) {
  const Slice *slice = slice_of(tensor.unsafe_storage());
  if (slice == nullptr) [[likely]]
    return tensor.storage_offset();
  const auto size = static_cast<int64_t>(tensor.itemsize());
  TORCH_CHECK(slice->start % size == 0, "a slice of an xla storage that starts at byte ", slice->start,
              " is not aligned for elements of ", size, " bytes: clone() it first");
  return tensor.storage_offset() + slice->start / size;
}

void register_storages(torch::Library &ops) {
  ops.def("slice_storage", &slice_storage);
  ops.def("clone_storage", &clone_storage);
  ops.def("resize_storage",
          [](const at::Tensor &bytes, int64_t count) { resize_storage(bytes.storage(), count); });
}

}  // namespace lazuli
