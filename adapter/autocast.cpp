// torch.autocast("xla"): one kernel that casts a call's arguments by its operator's policy.
#include <span>

#include "adapter.h"

// From ATen/autocast_mode.h, which includes all of ATen and would double the time to build.
namespace at::autocast {
TORCH_API ScalarType get_autocast_dtype(DeviceType device_type);
TORCH_API Tensor cached_cast(ScalarType to_type, const Tensor &arg, DeviceType device_type);
}  // namespace at::autocast

namespace lazuli {
namespace {

// As in python/lazuli/_autocast.py.
enum class Policy { kLowerPrecision, kFloat32, kFloat32Result, kWidest };

bool is_castable(const IValue &value) {
  if (!value.isTensor()) return false;
  const at::Tensor &tensor = value.toTensor();
  return tensor.defined() && tensor.is_xla() && tensor.is_floating_point() &&
         tensor.scalar_type() != at::kDouble;
}

class Autocast final : public c10::OperatorKernel {
 public:
  explicit Autocast(Policy policy) : policy_(policy) {}

  void operator()(const OperatorHandle &op, c10::DispatchKeySet, Stack *stack) {
    const c10::impl::ExcludeDispatchKeyGuard only_once(kAutocastKey);
    const std::span<IValue> args = std::span(*stack).last(op.schema().arguments().size());
    if (policy_ == Policy::kFloat32Result) {
      IValue &dtype = args[op.schema().argumentIndexWithName("dtype").value()];
      if (dtype.isNone() && is_castable(args[0])) dtype = at::kFloat;
    } else {
      const c10::ScalarType type = target_type(args);
      const auto cast = [&](const at::Tensor &tensor) {
        return at::autocast::cached_cast(type, tensor, kDeviceType);
      };
      for (IValue &arg : args) arg = map_tensors(arg, cast);
    }
    op.callBoxed(stack);
  }

 private:
  c10::ScalarType target_type(std::span<IValue> args) const {
    const c10::ScalarType lower = at::autocast::get_autocast_dtype(kDeviceType);
    const auto is_other = [&](const IValue &arg) {
      return is_castable(arg) && arg.toTensor().scalar_type() != lower;
    };
    const bool widens =
        policy_ == Policy::kFloat32 || (policy_ == Policy::kWidest && std::ranges::any_of(args, is_other));
    return widens ? at::kFloat : lower;
  }

  const Policy policy_;
};

// Another library registers its operators' rules only for the devices that it knows, and perhaps much later.
// At the first call Python gives such an operator a kernel for xla.
void adopt_rule(const OperatorHandle &op, c10::DispatchKeySet keys, Stack *stack) {
  if (op.hasKernelForDispatchKey(DispatchKey::AutocastCPU) ||
      op.hasKernelForDispatchKey(DispatchKey::AutocastCUDA))
    call_python("lazuli::adopt_autocast_rule", {op.schema().name(), op.schema().overload_name()});
  if (op.hasKernelForDispatchKey(kAutocastKey)) return op.redispatchBoxed(keys, stack);
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kAutocastKey), stack);
}

// So that they do not pay for that.
void pass_other_aten_operators() {
  for (const c10::OperatorName &name : c10::Dispatcher::singleton().getAllOpNames()) {
    if (name.getNamespace() != "aten" ||
        c10::Dispatcher::singleton().findOp(name)->hasKernelForDispatchKey(kAutocastKey))
      continue;
    library("aten", kAutocastKey).impl(c10::toString(name).c_str(), torch::CppFunction::makeFallthrough());
  }
}

}  // namespace

void register_autocast(torch::Library &ops) {
  library("_", kAutocastKey).fallback(torch::CppFunction::makeFromBoxedFunction<adopt_rule>());
  ops.def("pass_other_aten_operators", &pass_other_aten_operators);
  ops.def("bind_autocast", [](const std::string &name, int64_t policy) {
    library("aten", kAutocastKey)
        .impl(name.c_str(),
              torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Autocast>(Policy(policy))));
  });
}

}  // namespace lazuli
