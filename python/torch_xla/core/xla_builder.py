"""PyTorch/XLA's way to write HLO, and to call JAX. Its names raise when they are used."""

from torch_xla import _refusals

_refusals.refuse(
    globals(),
    "Type Shape Op create_builder mkshape mkop mkleaf mkparam tensor_shape create_computation "
    "computation_from_module_proto get_computation_hlo xla_computation_as_func create_placeholder_tensor",
    _refusals.BUILDER,
)
_refusals.refuse(globals(), "call_jax jax_func_to_xla_computation", _refusals.JAX)
