// Shardings, for python/lazuli/sharding.py.
#include <algorithm>

#include "adapter.h"

namespace lazuli {
namespace {

lz_sharding core_sharding(c10::IntArrayRef parts, c10::IntArrayRef tile_of) {
  TORCH_CHECK(parts.size() <= LZ_MAX_RANK && tile_of.size() <= LZ_MAX_DEVICES,
              "a sharding has too many dimensions or devices");
  lz_sharding sharding = {static_cast<int>(parts.size()), static_cast<int>(tile_of.size())};
  std::ranges::copy(parts, sharding.parts);
  std::ranges::copy(tile_of, sharding.tile_of);
  return sharding;
}

void shard(const at::Tensor &tensor, c10::IntArrayRef parts, c10::IntArrayRef tile_of) {
  const lz_sharding sharding = core_sharding(parts, tile_of);
  follow_cuda_settings();  // It may be a step's first operator.
  check(lz_tensor_shard(core_tensors(tensor).data(), &sharding));
}

// Python has made each host tensor contiguous, with the part's shape and the tensor's dtype and lazy bits.
void download_part(const at::Tensor &tensor, c10::IntArrayRef parts, c10::IntArrayRef tile_of, int64_t device,
                   const at::Tensor &host) {
  const lz_sharding sharding = core_sharding(parts, tile_of);
  check(lz_tensor_download_part(core_tensors(tensor).data(), &sharding, static_cast<int>(device),
                                host.mutable_data_ptr()));
}

void upload_parts(const at::Tensor &tensor, c10::IntArrayRef parts, c10::IntArrayRef tile_of,
                  at::TensorList hosts) {
  const lz_sharding sharding = core_sharding(parts, tile_of);
  std::vector<const void *> data;
  for (const at::Tensor &host : hosts) data.push_back(host.const_data_ptr());
  check(lz_tensor_upload_parts(core_tensors(tensor).data(), &sharding, data.data(),
                               static_cast<int>(data.size())));
}

std::tuple<int64_t, bool> hardware(int64_t global_number) {
  lz_hardware found = {};
  check(lz_runtime_hardware(static_cast<int>(global_number), &found));
  return {found.process, found.is_local};
}

std::tuple<std::vector<int64_t>, std::vector<int64_t>> sharding_of(const at::Tensor &tensor) {
  lz_sharding found = {};
  check(lz_tensor_sharding(core_tensors(tensor).data(), &found));
  return {{found.parts, found.parts + found.rank}, {found.tile_of, found.tile_of + found.device_count}};
}

std::string hardware_attributes(int64_t global_number) {
  char *json = nullptr;
  check(lz_runtime_hardware_attributes(static_cast<int>(global_number), &json));
  return std::unique_ptr<char, decltype(&lz_string_release)>(json, lz_string_release).get();
}

}  // namespace

void register_sharding(torch::Library &ops) {
  ops.def("shard", &shard);
  ops.def("download_part", &download_part);
  ops.def("upload_parts", &upload_parts);
  ops.def("hardware", &hardware);
  ops.def("hardware_attributes", &hardware_attributes);
  ops.def("sharding_of", &sharding_of);
}

}  // namespace lazuli
