// Sparse COO tensors whose indices and values are xla tensors. python/lazuli/_sparse.py has their kernels.
#include "adapter.h"

namespace lazuli {
namespace {

void borrow_sparse_kernel(const OperatorHandle &op, Stack *stack) {
  op.callBoxedForDispatchKey(DispatchKey::SparseCPU, *stack);
}

void refuse_sparse(const OperatorHandle &op, Stack *) {
  TORCH_CHECK_NOT_IMPLEMENTED(false, op.schema().name(),
                              ": the xla device supports sparse tensors only as far as gradients need them. ",
                              "Use to_dense(), or the CPU.");
}

}  // namespace

bool makes_sparse_gradient(const OperatorHandle &op, const Stack &stack) {
  constexpr size_t kSparse = 9;
  static const OperatorHandle backward = find_aten("_embedding_bag_backward");
  return op == backward && torch::jit::last(stack, op.schema().arguments().size())[kSparse].toBool();
}

void register_sparse(torch::Library &ops) {
  using torch::CppFunction;
  library("_", DispatchKey::SparseXLA).fallback(CppFunction::makeFromBoxedFunction<refuse_sparse>());
  ops.def("borrow_sparse_kernel", [](const std::string &name) {
    library("aten", DispatchKey::SparseXLA)
        .impl(name.c_str(), CppFunction::makeFromBoxedFunction<borrow_sparse_kernel>());
  });
}

}  // namespace lazuli
