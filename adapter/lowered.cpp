// The kernel behind every row of the core's operator table. This is the path of each recorded operation, so
// it looks at the schema once, and allocates only its results unless a list is very long.
#include <ATen/native/Resize.h>
#include <c10/core/DefaultDtype.h>

#include <algorithm>
#include <memory_resource>

#include "adapter.h"

namespace lazuli {
namespace {

enum class Conversion {
  kTensor,
  kWrittenTensor,
  kTensors,
  kIndices,
  kNumber,
  kNumbers,
  kInts,
  kString,
  kDtype,
  kGenerator,
  kDevice,
  kLayout
};

Conversion conversion_for(const c10::Argument &argument) {
  using c10::TypeKind;
  const c10::TypePtr type = declared_type(argument);
  switch (type->kind()) {
    case TypeKind::TensorType: return is_written(argument) ? Conversion::kWrittenTensor : Conversion::kTensor;
    case TypeKind::StringType: return Conversion::kString;
    case TypeKind::ScalarTypeType: return Conversion::kDtype;
    case TypeKind::GeneratorType: return Conversion::kGenerator;
    case TypeKind::DeviceObjType: return Conversion::kDevice;
    case TypeKind::LayoutType: return Conversion::kLayout;
    case TypeKind::ListType: break;
    default: return Conversion::kNumber;
  }
  switch (type->containedType(0)->kind()) {
    case TypeKind::TensorType: return Conversion::kTensors;
    case TypeKind::OptionalType: return Conversion::kIndices;
    case TypeKind::NumberType:
    case TypeKind::FloatType: return Conversion::kNumbers;
    default: return Conversion::kInts;
  }
}

// One call's arguments, in the core's terms. They point into the stack's values.
class Arguments {
 public:
  Arguments(c10::ArrayRef<Conversion> conversions, const IValue *values)
      : args_(allocate<lz_arg>(conversions.size())) {
    for (size_t i = 0; i < conversions.size(); i++) convert(conversions[i], values[i], args_[i]);
    if (!device_) device_ = resolve_device(std::nullopt);
    if (generator_ != nullptr) {
      generator_->generator = random_stream(values[generator_ - args_], *device_);
      needs_fallback_ |= generator_->generator == nullptr;
    }
  }

  const lz_arg *data() const { return args_; }
  c10::Device device() const { return *device_; }
  bool spans_devices() const { return spans_devices_; }
  bool needs_fallback() const { return needs_fallback_ || spans_devices_; }

 private:
  template <typename T>
  T *allocate(size_t count) {
    return static_cast<T *>(arena_.allocate(count * sizeof(T), alignof(T)));
  }

  void convert(Conversion conversion, const IValue &value, lz_arg &arg) {
    arg.kind = LZ_ARG_NONE;
    arg.count = 0;
    if (value.isNone() && conversion != Conversion::kGenerator) return;
    switch (conversion) {
      case Conversion::kTensor: return operand(value.toTensor(), arg);
      case Conversion::kWrittenTensor: return tensor(value.toTensor(), arg);
      case Conversion::kNumber: return number(value.toScalar(), arg);
      case Conversion::kTensors:
        return list(value, arg, [&](auto &entry, auto &out) { tensor(entry.toTensor(), out); });
      case Conversion::kIndices:
        return list(value, arg, [&](auto &entry, auto &out) { index(entry.toTensor(), out); });
      case Conversion::kNumbers:
        return list(value, arg, [&](auto &entry, auto &out) { number(entry.toScalar(), out); });
      case Conversion::kInts: return ints(value.toListRef(), arg);
      case Conversion::kString: arg = {.kind = LZ_ARG_STRING, .string = value.toStringRef().c_str()}; return;
      case Conversion::kDtype:
        arg = {.kind = LZ_ARG_DTYPE, .dtype = core_dtype(value.toScalarType())};
        return;
      case Conversion::kGenerator: (generator_ = &arg)->kind = LZ_ARG_GENERATOR; return;
      case Conversion::kDevice:
        // The core puts results beside the tensor arguments.
        needs_fallback_ |= !value.toDevice().is_xla() || resolve_device(value.toDevice()) != device_;
        return;
      case Conversion::kLayout: needs_fallback_ |= value.toLayout() != c10::kStrided; return;
    }
  }

  void tensor(const at::Tensor &value, lz_arg &arg) {
    if (!value.defined()) return;
    const c10::Device device = value.device();
    if (!device_ && device.is_xla()) device_ = device;
    if (device != device_) {
      spans_devices_ = true;
      return;
    }
    arg.kind = LZ_ARG_TENSOR;
    arg.tensor = core_tensor(value);
  }

  // A tensor that is only read may be a number on the CPU.
  void operand(const at::Tensor &value, lz_arg &arg) {
    if (!value.defined() || !value.is_cpu() || value.dim() != 0) return tensor(value, arg);
    const c10::ScalarType type = value.scalar_type();
    if (!value.unsafeGetTensorImpl()->is_wrapped_number()) {
      number(value.item(), arg);
      arg.kind = LZ_ARG_HOST_SCALAR;
      arg.scalar.dtype = core_dtype(type);
    } else if (type == at::kDouble) {
      number(*static_cast<const double *>(value.const_data_ptr()), arg);
    } else if (type == at::kLong) {
      number(*static_cast<const int64_t *>(value.const_data_ptr()), arg);
    } else {
      number(value.item(), arg);
    }
  }

  void index(const at::Tensor &value, lz_arg &arg) {
    const bool must_move = value.defined() && value.is_cpu() && device_;
    tensor(must_move ? moved_indices_.emplace_back(value.to(*device_)) : value, arg);
  }

  void number(const c10::Scalar &value, lz_arg &arg) {
    arg.kind = LZ_ARG_SCALAR;
    if (value.isFloatingPoint()) {
      arg.scalar = {.dtype = LZ_F64, .real = value.toDouble()};
    } else if (value.isComplex()) {
      const auto complex = value.toComplexDouble();
      arg.scalar = {.dtype = LZ_C128, .real = complex.real(), .imaginary = complex.imag()};
    } else if (value.type() == at::kUInt64) {
      needs_fallback_ = true;
    } else {
      arg.scalar = {.dtype = value.isBoolean() ? LZ_BOOL : LZ_I64, .integer = value.toLong()};
    }
  }

  void ints(c10::ArrayRef<IValue> values, lz_arg &arg) {
    int64_t *items = allocate<int64_t>(values.size());
    for (size_t i = 0; i < values.size(); i++)
      items[i] = values[i].isBool() ? values[i].toBool() : values[i].toInt();
    arg = {.kind = LZ_ARG_INTS, .count = static_cast<int>(values.size()), .ints = items};
  }

  template <typename Convert>
  void list(const IValue &value, lz_arg &arg, Convert convert_entry) {
    const c10::ArrayRef<IValue> entries = value.toListRef();
    lz_arg *items = allocate<lz_arg>(entries.size());
    for (size_t i = 0; i < entries.size(); i++) {
      items[i].kind = LZ_ARG_NONE;
      items[i].count = 0;
      if (!entries[i].isNone()) convert_entry(entries[i], items[i]);
    }
    arg.kind = LZ_ARG_LIST;
    arg.count = static_cast<int>(entries.size());
    arg.list = items;
  }

  std::byte buffer_[8192];
  std::pmr::monotonic_buffer_resource arena_{buffer_, sizeof buffer_};
  lz_arg *const args_;
  lz_arg *generator_ = nullptr;
  std::optional<c10::Device> device_;
  std::vector<at::Tensor> moved_indices_;
  bool needs_fallback_ = false, spans_devices_ = false;
};

class Lowered final : public c10::OperatorKernel {
 public:
  Lowered(const OperatorHandle &op, const lz_op *row, lz_form form) : row_(row), form_(form) {
    const c10::FunctionSchema &schema = op.schema();
    for (const c10::Argument &argument : schema.arguments()) {
      const Conversion conversion = conversion_for(argument);
      if (conversion == Conversion::kTensors && is_written(argument))
        written_lists_.push_back(conversions_.size());
      conversions_.push_back(conversion);
      out_count_ += form == LZ_FORM_OUT && argument.is_out();
    }
    // A few operators draw but take no generator. Their rows get the default one after their inputs.
    adds_generator_ = op.hasTag(at::Tag::nondeterministic_seeded) &&
                      std::ranges::count(conversions_, Conversion::kGenerator) == 0;
    if (adds_generator_) conversions_.insert(conversions_.end() - out_count_, Conversion::kGenerator);
    for (const c10::Argument &result : schema.returns()) returns_.push_back(declared_type(result)->kind());
  }

  void operator()(const OperatorHandle &op, c10::DispatchKeySet, Stack *stack) {
    if (adds_generator_) stack->emplace(stack->end() - out_count_);
    const auto first = stack->end() - static_cast<ptrdiff_t>(conversions_.size());
    const Arguments arguments(conversions_, &*first);
    const lz_request request = {arguments.data(), static_cast<int>(conversions_.size()), form_, out_count_,
                                c10::get_default_dtype_as_scalartype() == at::kDouble};
    Outputs outputs;
    follow_cuda_settings();
    if (arguments.needs_fallback() || is_declined(lz_op_call(row_, &request, &outputs))) {
      if (adds_generator_) stack->erase(stack->end() - out_count_ - 1);
      // The composite of a `_foreach_` call takes its lists an entry at a time, each on its own device.
      const bool is_foreach = form_ == LZ_FORM_FOREACH || form_ == LZ_FORM_FOREACH_IN_PLACE;
      if (arguments.spans_devices() && !is_foreach && upload_operands(op, stack, arguments.device()))
        return op.callBoxedForDispatchKey(kBackendKey, *stack);
      return fall_back(op, stack);
    }

    for (const size_t list : written_lists_) bump_versions(first[static_cast<ptrdiff_t>(list)]);
    if (form_ == LZ_FORM_IN_PLACE) {
      stack->erase(first + static_cast<ptrdiff_t>(returns_.size()), stack->end());
    } else if (form_ == LZ_FORM_OUT) {
      const auto outs = stack->end() - out_count_;
      for (auto out = outs; out != stack->end(); ++out)
        write_out(out->toTensor(), outputs.take(arguments.device()));
      stack->erase(first, returns_.empty() ? stack->end() : outs);
    } else {
      stack->erase(first, stack->end());
      for (const c10::TypeKind kind : returns_) push_result(kind, outputs, arguments.device(), *stack);
    }
  }

 private:
  static void write_out(at::Tensor &out, const at::Tensor &result) {
    if (!result.defined()) return;
    if (at::native::resize_output_check(out, result.sizes()))
      reshape_in_place(out, result.sizes(), result.strides());
    lazuli::copy_(out, result);
  }

  static void push_result(c10::TypeKind kind, Outputs &outputs, c10::Device device, Stack &stack) {
    if (kind == c10::TypeKind::TensorType) {
      stack.emplace_back(outputs.take(device));
    } else if (kind == c10::TypeKind::ListType) {
      c10::List<at::Tensor> tensors;
      tensors.reserve(outputs.count - outputs.taken);
      while (outputs.taken < outputs.count) tensors.push_back(outputs.take(device));
      stack.emplace_back(std::move(tensors));
    } else {
      stack.emplace_back(outputs.take(device).item());
    }
  }

  const lz_op *const row_;
  const lz_form form_;
  int out_count_ = 0;
  bool adds_generator_ = false;
  std::vector<Conversion> conversions_;
  std::vector<size_t> written_lists_;
  std::vector<c10::TypeKind> returns_;
};

void bind_row(const std::string &name, int64_t row, int64_t form) {
  auto kernel = std::make_unique<Lowered>(find_aten(name), lz_op_at(static_cast<int>(row)), lz_form(form));
  library("aten", kBackendKey)
      .impl(name.c_str(), torch::CppFunction::makeFromBoxedFunctor(std::move(kernel)));
}

}  // namespace

void register_lowered(torch::Library &ops) { ops.def("bind_row", &bind_row); }

}  // namespace lazuli
