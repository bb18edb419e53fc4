// What runs when the core has no row for a call, or declines it.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/CPUAllocator.h>
#include <c10/util/ScopeExit.h>

#include <random>
#include <set>

#include "adapter.h"

namespace lazuli {
namespace {

// A CPU generator whose whole state depends on the stream's position, which then moves on.
at::Generator draw_cpu_generator(lz_generator &stream) {
  at::Generator generator = at::detail::createCPUGenerator(stream.seed);
  at::mt19937 engine(stream.seed);
  at::mt19937_data_pod data = engine.data();
  std::seed_seq{stream.seed, stream.seed >> 32, stream.offset, stream.offset >> 32}.generate(
      data.state_.begin(), data.state_.end());
  stream.offset++;
  engine.set_data(data);
  generator.get<at::CPUGeneratorImpl>()->set_engine(engine);
  return generator;
}

// Of every byte from a CPU tensor's first element to its last.
size_t checksum(const at::Tensor &host) {
  return std::hash<std::string_view>()(
      {static_cast<const char *>(host.const_data_ptr()),
       at::detail::computeStorageNbytes(host.sizes(), host.strides(), host.itemsize())});
}

// Below this many bytes, a copy costs less than sharing does.
constexpr size_t kLeastShared = 64 << 10;

// A CPU storage that has the tensor's elements where they already lie, and must not be written; or none.
c10::Storage lend(const at::Tensor &tensor) {
  const lz_tensor described = core_tensor(tensor);
  const void *first = nullptr;
  lz_storage *owner = nullptr;
  if (tensor.nbytes() < kLeastShared || is_declined(lz_tensor_lend_to_host(&described, &first, &owner)))
    return {};
  char *start =
      static_cast<char *>(const_cast<void *>(first)) - tensor.storage_offset() * tensor.element_size();
  const auto release = [](void *storage) { lz_storage_release(static_cast<lz_storage *>(storage)); };
  return {{}, tensor.storage().nbytes(), c10::DataPtr(start, owner, release, at::kCPU)};
}

// Like an upload, but the core may keep the memory of `host`, which nobody must write from here on.
void hand_over(const at::Tensor &tensor, const at::Tensor &host) {
  const c10::Storage &memory = host.storage();
  const lz_tensor described = core_tensor(tensor);
  const auto give_back = [](void *storage) { delete static_cast<c10::Storage *>(storage); };
  const bool is_whole = host.is_contiguous() && host.nbytes() == memory.nbytes();
  if (!is_whole || host.nbytes() < kLeastShared ||
      memory.data_ptr().get_deleter() != c10::GetCPUAllocator()->raw_deleter() ||
      is_declined(
          lz_tensor_borrow_from_host(&described, host.const_data_ptr(), give_back, new c10::Storage(memory))))
    upload(tensor, host);
}

// The tensor that is to `storage` what `model` is to its own.
at::Tensor view_in(c10::Storage storage, DispatchKey key, const at::Tensor &model) {
  at::Tensor view = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), key, model.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(model.sizes(), model.strides(), model.storage_offset());
  view._set_conj(model.is_conj());
  view._set_neg(model.is_neg());
  return view;
}

// One call of a CPU kernel on mirrors of the xla arguments. Mirrors have the originals' strides and offsets,
// and share storage as they do, so the kernel makes the same checks and choices as in a CPU program. A CPU
// argument is passed as it is.
class HostCall {
 public:
  HostCall(const OperatorHandle &op, c10::ArrayRef<IValue> values)
      : op_(op),
        values_(values),
        is_known_(op.schema().name().starts_with("aten::") ||
                  op.schema().name().starts_with("torchvision::")) {
    for (size_t i = 0; i < values.size(); i++) {
      const IValue &value = values[i];
      const c10::Argument &argument = op.schema().arguments()[i];
      if (value.isDevice() && value.toDevice().is_xla()) device_ = resolve_device(value.toDevice());
      map_tensors(value, [&](const at::Tensor &tensor) {
        if (!device_ && tensor.is_xla()) device_ = tensor.device();
        if (tensor.is_xla() && (is_written(argument) || may_hide_a_write(argument)))
          writable_.insert(tensor.storage().unsafeGetStorageImpl());
        return tensor;
      });
    }
    device_ = resolve_device(device_);
  }

  Stack run() {
    Stack stack;
    for (size_t i = 0; i < values_.size(); i++)
      stack.push_back(to_host(op_.schema().arguments()[i], values_[i]));
    for (Mirror &mirror : mirrors_) {
      if (mirror.is_watched && !mirror.is_written) mirror.checksum_before = checksum(mirror.host);
    }
    call_cpu_kernel(stack);
    for (const Mirror &mirror : mirrors_) write_back(mirror);
    for (size_t i = 0; i < values_.size(); i++) {
      if (values_[i].isList() && is_written(op_.schema().arguments()[i])) bump_versions(values_[i]);
    }
    for (IValue &result : stack)
      result = map_tensors(result, [&](const at::Tensor &host) { return to_device(host); });
    return stack;
  }

 private:
  struct Mirror {
    at::Tensor original, host;
    bool is_loaded = false, is_written = false, is_watched = false;
    size_t checksum_before = 0;
  };

  // A schema that is neither ATen's nor torchvision's could hide any.
  bool may_hide_a_write(const c10::Argument &argument) const { return !is_known_ || is_statistic(argument); }

  bool is_only_written(const c10::Argument &argument) const {
    static const std::set<std::string> fills = {"aten::bernoulli_", "aten::cauchy_",     "aten::exponential_",
                                                "aten::geometric_", "aten::log_normal_", "aten::normal_",
                                                "aten::random_",    "aten::uniform_"};
    return argument.is_out() || (is_written(argument) && fills.contains(op_.schema().name()));
  }

  IValue to_host(const c10::Argument &argument, const IValue &value) {
    const c10::TypePtr type = declared_type(argument);
    if (value.isDevice()) return c10::Device(at::kCPU);
    if (type->kind() == c10::TypeKind::GeneratorType) {
      has_generator_ = true;
      lz_generator *stream = random_stream(value, *device_);
      return stream == nullptr ? value : draw_cpu_generator(*stream);
    }
    return map_tensors(value, [&](const at::Tensor &tensor) {
      if (tensor.device() == device_) return mirror(tensor, argument);
      if (!tensor.is_cpu()) throw_device_mismatch(op_, *device_, tensor.device());
      if (is_written(argument)) written_on_cpu_.insert(tensor.unsafeGetTensorImpl());
      return tensor;
    });
  }

  Mirror make_mirror(const at::Tensor &tensor) {
    c10::StorageImpl *const source = tensor.storage().unsafeGetStorageImpl();
    if (c10::Storage lent = writable_.contains(source) ? c10::Storage() : lend(tensor))
      return {.original = tensor, .host = view_in(lent, DispatchKey::CPU, tensor), .is_loaded = true};
    c10::Storage &storage = storages_[source];
    // Only the pages that the arguments cover are ever touched.
    if (!storage) storage = c10::Storage({}, tensor.storage().sym_nbytes(), c10::GetCPUAllocator(), true);
    return {.original = tensor, .host = view_in(storage, DispatchKey::CPU, tensor)};
  }

  at::Tensor mirror(const at::Tensor &tensor, const c10::Argument &argument) {
    auto found =
        std::ranges::find_if(mirrors_, [&](const Mirror &known) { return known.original.is_same(tensor); });
    if (found == mirrors_.end()) {
      // Without a download, nothing else would notice that its storage has been freed.
      if (is_only_written(argument)) reshape_in_place(tensor, tensor.sizes(), tensor.strides());
      found = mirrors_.insert(found, make_mirror(tensor));
    }
    if (!is_only_written(argument) && !std::exchange(found->is_loaded, true)) download(tensor, found->host);
    found->is_written |= is_written(argument);
    found->is_watched |= may_hide_a_write(argument);
    return found->host;
  }

  void call_cpu_kernel(Stack &stack) {
    const c10::DispatchKeySet cpu(DispatchKey::CPU);
    if (has_generator_ || !op_.hasTag(at::Tag::nondeterministic_seeded))
      return op_.redispatchBoxed(cpu, &stack);
    // The kernel draws from the CPU's default generator, which is lent the device's stream meanwhile.
    at::Generator shared = at::detail::getDefaultCPUGenerator();
    const auto restore = c10::make_scope_exit([&, state = shared.get_state()] { shared.set_state(state); });
    shared.set_state(draw_cpu_generator(*random_stream({}, *device_)).get_state());
    op_.redispatchBoxed(cpu, &stack);
  }

  void write_back(const Mirror &mirror) {
    const at::Tensor &original = mirror.original, &host = mirror.host;
    const auto writes_same_storage = [&](const Mirror &other) {
      return other.is_written && other.host.is_alias_of(mirror.host);
    };
    if (!mirror.is_written && (!mirror.is_watched || std::ranges::any_of(mirrors_, writes_same_storage) ||
                               checksum(host) == mirror.checksum_before))
      return;
    reshape_in_place(original, host.sizes(), host.strides());
    original._set_conj(host.is_conj());
    original._set_neg(host.is_neg());
    // Anyone else's kernel may have kept its argument.
    (is_known_ ? hand_over : upload)(original, host);
  }

  at::Tensor to_device(const at::Tensor &host) {
    if (written_on_cpu_.contains(host.unsafeGetTensorImpl())) return host;
    for (const Mirror &mirror : mirrors_) {
      if (mirror.host.is_same(host)) return mirror.original;
    }
    for (const Mirror &mirror : mirrors_) {
      if (host.has_storage() && host.is_alias_of(mirror.host))
        return view_in(mirror.original.storage(), kBackendKey, host);
    }
    core_dtype(host.scalar_type());  // Refuses a quantized result, which `to` would leave on the CPU.
    const bool is_plain = host.layout() == at::kStrided && !host.is_nested() && host.is_cpu() &&
                          !host.is_conj() && !host.is_neg() && !host._is_zerotensor();
    if (!is_plain || !host.is_contiguous() || host.use_count() > 1 || host.storage().use_count() > 1)
      return host.to(*device_);
    at::Tensor result = at::empty_strided(host.sizes(), host.strides(), host.options().device(device_));
    hand_over(result, host);
    return result;
  }

  const OperatorHandle &op_;
  const c10::ArrayRef<IValue> values_;
  const bool is_known_;
  std::optional<c10::Device> device_;
  std::set<c10::StorageImpl *> writable_;
  std::set<c10::TensorImpl *> written_on_cpu_;
  std::vector<Mirror> mirrors_;
  std::unordered_map<c10::StorageImpl *, c10::Storage> storages_;
  bool has_generator_ = false;
};

void run_on_host(const OperatorHandle &op, Stack *stack) {
  const size_t count = op.schema().arguments().size();
  const int64_t start_ns = lz_now_ns();
  Stack results = HostCall(op, torch::jit::last(*stack, count)).run();
  torch::jit::drop(*stack, count);
  std::ranges::move(results, std::back_inserter(*stack));
  lz_fallback_add(op.schema().name().c_str(), start_ns);
  check(nullptr);  // Asking for the user's line may have raised.
  call_python("lazuli::warn_fallback", {op.schema().name()});
}

std::optional<DispatchKey> usable_composite(const OperatorHandle &op) {
  // These composites only choose a backend, and for xla choose a stub that throws.
  const std::string &name = op.schema().name();
  if (name == "aten::convolution" || name == "aten::convolution_backward" || name == "aten::mode")
    return std::nullopt;
  for (const DispatchKey key :
       {DispatchKey::CompositeExplicitAutograd, DispatchKey::CompositeImplicitAutograd}) {
    if (op.hasKernelForDispatchKey(key)) return key;
  }
  // PyTorch keeps these from xla, expecting it to have no views. Beside a CPU kernel, it only calls `out=`.
  constexpr DispatchKey with_views = DispatchKey::CompositeExplicitAutogradNonFunctional;
  if (op.hasKernelForDispatchKey(with_views) && !op.hasKernelForDispatchKey(DispatchKey::CPU))
    return with_views;
  return std::nullopt;
}

// For CPU kernels that touch only sizes, strides and storages.
void borrow_cpu_kernel(const OperatorHandle &op, Stack *stack) {
  op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), stack);
}

void refuse_layout(const OperatorHandle &op, Stack *) {
  TORCH_CHECK_NOT_IMPLEMENTED(false, op.schema().name(),
                              ": the xla device does not support compressed sparse, quantized ",
                              "or nested tensors");
}

}  // namespace

void bump_versions(const IValue &tensors) {
  for (const IValue &tensor : tensors.toListRef()) tensor.toTensor().unsafeGetTensorImpl()->bump_version();
}

void fall_back(const OperatorHandle &op, Stack *stack) {
  if (makes_sparse_gradient(op, *stack)) return borrow_cpu_kernel(op, stack);
  const std::optional<DispatchKey> composite = usable_composite(op);
  if (composite) return op.callBoxedForDispatchKey(*composite, *stack);
  TORCH_CHECK_NOT_IMPLEMENTED(op.hasComputedKernelForDispatchKey(DispatchKey::CPU), op.operator_name(),
                              " has no kernel for the xla device, nor one for the CPU to fall back on");
  // These write their arguments later, and their schemas do not say so.
  TORCH_CHECK(op.operator_name().getNamespace() != "c10d", op.operator_name(),
              " got xla tensors, which need a process group of the backend \"xla\"");
  run_on_host(op, stack);
}

void register_fallback(torch::Library &ops) {
  using torch::CppFunction;
  library("_", kBackendKey).fallback(CppFunction::makeFromBoxedFunction<fall_back>());
  for (const DispatchKey key :
       {DispatchKey::SparseCsrXLA, DispatchKey::QuantizedXLA, DispatchKey::NestedTensorXLA}) {
    library("_", key).fallback(CppFunction::makeFromBoxedFunction<refuse_layout>());
  }
  for (const char *name : {"unfold", "view_as_real", "view_as_complex", "is_set_to", "set_.source_Storage",
                           "set_.source_Tensor", "_efficientzerotensor"}) {
    library("aten", kBackendKey).impl(name, CppFunction::makeFromBoxedFunction<borrow_cpu_kernel>());
  }
  ops.def("bind_fallback", [](const std::string &name) {
    library("aten", kBackendKey).impl(name.c_str(), CppFunction::makeFromBoxedFunction<fall_back>());
  });
}

}  // namespace lazuli
