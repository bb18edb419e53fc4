// torch.Generator("xla"): a seed and an offset into a counter-based stream.
#include <ATen/EmptyTensor.h>
#include <ATen/detail/XLAHooksInterface.h>

#include <cstring>

#include "adapter.h"

namespace lazuli {
namespace {

struct Generator final : c10::GeneratorImpl {
  explicit Generator(c10::Device device) : GeneratorImpl(device, c10::DispatchKeySet(kBackendKey)) {}

  void set_current_seed(uint64_t seed) override { stream = {seed, 0}; }
  uint64_t current_seed() const override { return stream.seed; }
  void set_offset(uint64_t offset) override { stream.offset = offset; }
  uint64_t get_offset() const override { return stream.offset; }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return stream.seed;
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const at::Tensor state = at::detail::empty_cpu({sizeof stream}, at::kByte);
    std::memcpy(state.mutable_data_ptr(), &stream, sizeof stream);
    return state.getIntrusivePtr();
  }
  void set_state(const c10::TensorImpl &state) override {
    at::detail::check_rng_state(state);
    TORCH_CHECK(state.numel() == sizeof stream, "the state of an xla generator has ", sizeof stream,
                " bytes, but this one has ", state.numel());
    std::memcpy(&stream, state.data(), sizeof stream);
  }
  Generator *clone_impl() const override {
    auto *copy = new Generator(device());
    copy->stream = stream;
    return copy;
  }

  lz_generator stream = {c10::default_rng_seed_val, 0};
};

// One for every possible index, so that they can be seeded before the devices are counted.
std::vector<at::Generator> &default_generators() {
  static auto &generators = *[] {
    auto *all = new std::vector<at::Generator>;
    for (int index = 0; index <= INT8_MAX; index++) {
      all->push_back(at::make_generator<Generator>(c10::Device(kDeviceType, index)));
    }
    return all;
  }();
  return generators;
}

// The seed and the offset of each default generator.
std::vector<int64_t> save_streams() {
  std::vector<int64_t> words;
  for (const at::Generator &generator : default_generators()) {
    const lz_generator &stream = generator.get<Generator>()->stream;
    words.insert(words.end(), {static_cast<int64_t>(stream.seed), static_cast<int64_t>(stream.offset)});
  }
  return words;
}

// For one device, or with -1 for all.
void restore_streams(c10::IntArrayRef words, int64_t only) {
  for (const at::Generator &generator : default_generators()) {
    const size_t index = static_cast<uint8_t>(generator.device().index());
    if (only >= 0 && index != static_cast<size_t>(only)) continue;
    generator.get<Generator>()->stream = {static_cast<uint64_t>(words.at(2 * index)),
                                          static_cast<uint64_t>(words.at(2 * index + 1))};
  }
}

struct Hooks final : at::XLAHooksInterface {
  // Some versions of torch pass an argument.
  template <typename... Ignored>
  explicit Hooks(Ignored...) {}

  void init() const override {}
  bool hasXLA() const override { return true; }
  std::string showConfig() const override { return "  - Lazuli\n"; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return lz_runtime_is_started(); }
  c10::DeviceIndex getCurrentDevice() const override { return resolve_device(std::nullopt).index(); }
  const at::Generator &getDefaultGenerator(c10::DeviceIndex index) const override {
    return default_generators()[resolve_device(c10::Device(kDeviceType, index)).index()];
  }
  at::Generator getNewGenerator(c10::DeviceIndex index) const override {
    return at::make_generator<Generator>(resolve_device(c10::Device(kDeviceType, index)));
  }
};

}  // namespace

lz_generator *random_stream(const IValue &generator, c10::Device device) {
  c10::GeneratorImpl *given =
      generator.isGenerator() ? generator.toGenerator().unsafeGetGeneratorImpl() : nullptr;
  if (given == nullptr && lz_capture_generator() != nullptr) return lz_capture_generator();
  if (given == nullptr) given = default_generators()[device.index()].unsafeGetGeneratorImpl();
  if (given->device().is_cpu()) return nullptr;
  TORCH_CHECK(given->device().type() == kDeviceType, "Expected a 'xla' device type for generator but found '",
              given->device().type(), "'");
  return &static_cast<Generator *>(given)->stream;
}

void register_generators(torch::Library &ops) {
  // torch looks the hooks up by the name of PyTorch/XLA's class.
  at::RegistererXLAHooksRegistry("torch_xla::detail::XLAHooks", at::XLAHooksRegistry(),
                                 at::RegistererXLAHooksRegistry::DefaultCreator<Hooks>);
  // There is always a device 0, so its generator does not start the runtime.
  ops.def("default_generator",
          [](int64_t index) { return default_generators()[index == 0 ? 0 : checked_index(index)]; });
  ops.def("seed_all", [](int64_t seed, bool apart) {
    // The stride is large, since scripts add the rank to their seeds too.
    const uint64_t stride = apart ? 0x9E3779B97F4A7C15 : 0;
    for (at::Generator &generator : default_generators())
      generator.set_current_seed(static_cast<uint64_t>(seed) + stride * generator.device().index());
  });
  ops.def("save_streams", &save_streams);
  ops.def("restore_streams", &restore_streams);
}

}  // namespace lazuli
