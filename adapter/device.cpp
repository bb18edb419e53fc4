// The device as PyTorch sees it: its guard, its storages, and the calls that start it and wait for it.
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <atomic>

#include "adapter.h"

namespace lazuli {
namespace {

std::atomic<int> started_device_count = 0;
thread_local c10::DeviceIndex current_index = 0;

int64_t device_count() {
  int count = started_device_count.load(std::memory_order_relaxed);
  if (count == 0) [[unlikely]] {
    call_python("lazuli::configure");
    check(lz_device_count(&count));
    started_device_count = count;
  }
  return count;
}

// Through Python, which lets go of the GIL: torch.Event holds it, and a collective may need it.
void finish_work(c10::DeviceIndex index) { call_python("lazuli::synchronize", {int64_t{index}}); }

// One for timing ends the step and waits as it is recorded. Any other does so only if it is asked about.
struct Event {
  c10::DeviceIndex index = 0;
  bool has_happened = false;
  int64_t time_ns = 0;
};

// A device works in the order recorded, so all its streams are one, and nothing need wait for an event.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kDeviceType; }
  c10::Device getDevice() const override { return {kDeviceType, current_index}; }
  void setDevice(c10::Device device) const override { current_index = resolve_device(device).index(); }
  void uncheckedSetDevice(c10::Device device) const noexcept override { current_index = device.index(); }
  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device previous = getDevice();
    if (device != previous) setDevice(device);
    return previous;
  }
  c10::Stream getStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::DEFAULT, device.has_index() ? device : getDevice());
  }
  c10::Stream getDefaultStream(c10::Device device) const override { return getStream(device); }
  c10::Stream getNewStream(c10::Device device, int /*priority*/) const override { return getStream(device); }
  c10::Stream exchangeStream(c10::Stream stream) const override { return stream; }
  void synchronizeDevice(c10::DeviceIndex index) const override { finish_work(index); }
  void synchronizeStream(const c10::Stream &stream) const override { finish_work(stream.device_index()); }
  bool queryStream(const c10::Stream &stream) const override {
    synchronizeStream(stream);
    return true;
  }

  void record(void **handle, const c10::Stream &stream, c10::DeviceIndex,
              c10::EventFlag flag) const override {
    // Bit 0 asks for timing in every release of torch, under different names.
    const bool is_timed = (static_cast<int>(flag) & 1) != 0;
    if (is_timed) finish_work(stream.device_index());
    if (*handle == nullptr) *handle = new Event;
    *static_cast<Event *>(*handle) = {stream.device_index(), is_timed, lz_now_ns()};
  }
  void destroyEvent(void *handle, c10::DeviceIndex) const noexcept override {
    delete static_cast<Event *>(handle);
  }
  void block(void *, const c10::Stream &) const override {}
  void synchronizeEvent(void *handle) const override {
    auto *event = static_cast<Event *>(handle);
    if (event == nullptr || event->has_happened) return;
    // FSDP waits only so as not to run ahead, which must not split a compiled step.
    if (lz_thread_grouping() != 0) {
      call_python("lazuli::wait_for_steps");
      return;
    }
    finish_work(event->index);
    event->has_happened = true;
  }
  bool queryEvent(void *handle) const override {
    synchronizeEvent(handle);
    return true;
  }
  double elapsedTime(void *start, void *end, c10::DeviceIndex) const override {
    return 1e-6 *
           static_cast<double>(static_cast<Event *>(end)->time_ns - static_cast<Event *>(start)->time_ns);
  }

  // Every backward() asks, so this must not start the runtime.
  c10::DeviceIndex deviceCount() const noexcept override {
    return static_cast<c10::DeviceIndex>(started_device_count.load());
  }
};

void release_storage(void *storage) { lz_storage_release(static_cast<lz_storage *>(storage)); }

// PyTorch compares data pointers to find aliases, so each storage gets addresses of its own. They are outside
// any address space: code that dereferences one faults instead of reading something else.
c10::DataPtr make_data_ptr(lz_storage *storage, int64_t bytes, c10::Device device) {
  // Bit 55 keeps them invalid on Arm, which ignores the top byte.
  constexpr uintptr_t kFirstAddress = 0x4080'0000'0000'0000, kAddressCount = uintptr_t{1} << 55,
                      kAlignment = 256;
  static std::atomic<uintptr_t> used = 0;
  const uintptr_t start = used.fetch_add((bytes / kAlignment + 1) * kAlignment, std::memory_order_relaxed);
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  void *address = bytes == 0 ? nullptr : reinterpret_cast<void *>(kFirstAddress + start % kAddressCount);
  return {address, storage, release_storage, device};
}

struct Allocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    const c10::Device device = resolve_device(std::nullopt);
    lz_storage *storage = nullptr;
    const lz_status status = lz_storage_create(device.index(), static_cast<int64_t>(bytes), &storage);
    c10::DataPtr data = make_data_ptr(storage, static_cast<int64_t>(bytes), device);
    check(status);
    return data;
  }
  void copy_data(void *, const void *, size_t) const override {
    TORCH_CHECK_NOT_IMPLEMENTED(false, "xla storages cannot be copied by address");
  }
};

}  // namespace

c10::DeviceIndex checked_index(int64_t index) {
  const int64_t count = device_count();
  TORCH_CHECK(index >= 0 && index < count, "there is no device xla:", index, ": this process has ", count,
              ". On the CPU, CPU_NUM_DEVICES sets how many.");
  return static_cast<c10::DeviceIndex>(index);
}

c10::Device resolve_device(std::optional<c10::Device> device) {
  return {kDeviceType, checked_index(device && device->has_index() ? device->index() : current_index)};
}

c10::Allocator *allocator() {
  static auto *const instance = new Allocator;
  return instance;
}

c10::Storage adopt_storage(lz_storage *storage, int64_t bytes, c10::Device device) {
  return {c10::Storage::use_byte_size_t(), static_cast<size_t>(bytes), make_data_ptr(storage, bytes, device),
          allocator(), /*resizable=*/true};
}

lz_storage *core_storage(const c10::Storage &storage) {
  const c10::DataPtr &data = storage.data_ptr();
  if (data.get_deleter() != release_storage) [[unlikely]]
    return core_storage_under(storage);
  return static_cast<lz_storage *>(data.get_context());
}

void resize_storage(const c10::Storage &storage, int64_t bytes) {
  TORCH_CHECK(bytes >= 0, "cannot resize a storage to ", bytes, " bytes");
  TORCH_CHECK(storage.resizable(), kNotResizable);
  lz_storage *core = core_storage(storage);
  check(lz_storage_resize(core, bytes));
  lz_storage_retain(core);
  storage.set_data_ptr_noswap(make_data_ptr(core, bytes, storage.device()));
  storage.set_nbytes(static_cast<size_t>(bytes));
}

void register_device(torch::Library &ops) {
  c10::impl::DeviceGuardImplRegistrar(kDeviceType, new Guard);
  c10::SetAllocator(kDeviceType, allocator());
  // A run holds what it reads.
  library("aten", kBackendKey).impl("record_stream", [](at::Tensor &, c10::Stream) {});
  ops.def("device_count", &device_count);
  ops.def("hardware_count", []() -> int64_t {
    device_count();
    int count = 0;
    check(lz_runtime_hardware_count(&count));
    return count;
  });
  ops.def("use_spmd", [] {
    check(lz_runtime_use_spmd());
    current_index = 0;
    if (started_device_count != 0) started_device_count = 1;
  });
  ops.def("current_device", []() -> int64_t { return current_index; });
  ops.def("set_device", [](int64_t index) { current_index = checked_index(index); });
  ops.def("end_step", [](int64_t index) { check(lz_device_end_step(checked_index(index))); });
  ops.def("end_turn", [](int64_t index) { check(lz_device_end_turn(checked_index(index))); });
  ops.def("end_step_and_wait",
          [](int64_t index) { check(lz_device_end_step_and_wait(checked_index(index))); });
  ops.def("wait", [](int64_t index) { check(lz_device_wait(checked_index(index))); });
  ops.def("finish", [] { check(lz_runtime_finish()); });
  ops.def("gpu", [](int64_t index) -> int64_t {
    int gpu = -1;
    check(lz_device_gpu(checked_index(index), &gpu));
    return gpu;
  });
  ops.def("memory_use", [](int64_t index) {
    lz_memory_use use = {};
    check(lz_device_memory_use(checked_index(index), &use));
    return std::vector<int64_t>{use.used, use.peak_used, use.limit};
  });
  ops.def("platform", []() -> std::string {
    device_count();
    const char *name = nullptr;
    check(lz_runtime_platform(&name));
    return name;
  });
}

}  // namespace lazuli
