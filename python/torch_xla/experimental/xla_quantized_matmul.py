"""A linear map with int8 weights, as `torch.ops.xla.quantized_matmul` and as a module.

With a `block_size` of -1 the weights are [outputs, inputs], and each output has a scale and a zero point.
Otherwise they are [blocks, block_size, outputs], and those are [blocks, outputs]. A weight stands for
`weight * scale - zero_point`. int4 weights are stored as int8, and computed in the same way.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_PER_CHANNEL = -1

_library = torch.library.Library("xla", "FRAGMENT")  # type: ignore[no-untyped-call]
_library.define(  # type: ignore[no-untyped-call]
    "quantized_matmul(Tensor x, Tensor w, Tensor scale, Tensor? zero_point=None, int? block_size=-1, "
    "bool? int4_weight=False, bool? quantize_activation=False) -> Tensor"
)


def _check(
    inputs: int, outputs: int, block_size: int, weight: Tensor, scale: Tensor, zero_point: Tensor | None
) -> None:
    """Raises AssertionError, as PyTorch/XLA does."""
    if weight.dtype != torch.int8:
        raise AssertionError(f"quantized_matmul: expected weights of torch.int8, but got {weight.dtype}")
    shapes: tuple[list[int], list[int]] = [outputs, inputs], [outputs]
    if block_size != _PER_CHANNEL:
        if block_size < 1 or inputs % block_size:
            raise AssertionError(f"quantized_matmul: cannot cut {inputs} inputs into blocks of {block_size}")
        shapes = [inputs // block_size, block_size, outputs], [inputs // block_size, outputs]
    given = {
        "weights": (weight, shapes[0]),
        "scales": (scale, shapes[1]),
        "zero points": (zero_point, shapes[1]),
    }
    for name, (tensor, shape) in given.items():
        if tensor is not None and list(tensor.shape) != shape:
            raise AssertionError(
                f"quantized_matmul: expected {name} of shape {shape}, but got {list(tensor.shape)}"
            )


def _quantize_tensor(x: Tensor, n_bits: int = 8, dim: int = -1) -> tuple[Tensor, Tensor]:
    """Symmetrically along `dim`: codes as int8, and their scales."""
    largest = 2 ** (n_bits - 1) - 1
    scale = x.abs().amax(dim, keepdim=True) / largest
    codes = (x / scale.masked_fill(scale == 0, 1)).round().clamp(-largest - 1, largest)
    return codes.to(torch.int8), scale


def _with_quantized_activations(
    x: Tensor, weight: Tensor, scale: Tensor, zero_point: Tensor | None
) -> Tensor:
    codes, x_scale = _quantize_tensor(x)
    wide = torch.promote_types(x.dtype, torch.float32)  # The sums would overflow float16.
    sums = torch._int_mm(codes.reshape(-1, x.size(-1)), weight.t()).view(*x.shape[:-1], weight.size(0))
    y = sums.to(wide) * scale
    if zero_point is not None:
        y = y - codes.sum(-1, keepdim=True, dtype=torch.int32).to(wide) * zero_point
    return (y * x_scale).to(torch.promote_types(x.dtype, scale.dtype))


def _per_channel(x: Tensor, weight: Tensor, scale: Tensor, zero_point: Tensor | None) -> Tensor:
    wide = x.float() if x.dtype == torch.float16 else x  # As above.
    y = F.linear(wide, weight.to(wide.dtype)) * scale
    if zero_point is not None:
        y = y - wide.sum(-1, keepdim=True) * zero_point
    return y.to(torch.promote_types(x.dtype, scale.dtype))


def _block_wise(x: Tensor, weight: Tensor, scale: Tensor, zero_point: Tensor | None) -> Tensor:
    x = x.to(torch.promote_types(x.dtype, scale.dtype))
    y = x @ (weight.to(x.dtype) * scale[:, None]).flatten(0, 1)
    if zero_point is not None:
        y = y - torch.unflatten(x, -1, weight.shape[:2]).sum(-1) @ zero_point.to(x.dtype)
    return y


def quantized_matmul(
    x: Tensor,
    w: Tensor,
    scaler: Tensor,
    zero_point: Tensor | None = None,
    block_size: int | None = _PER_CHANNEL,
    int4_weight: bool | None = False,
    quantize_activation: bool | None = False,
) -> Tensor:
    """`quantize_activation` rounds each row of `x` to int8, and sums in int32."""
    if not x.is_floating_point() or x.dim() == 0:
        raise AssertionError(f"quantized_matmul: expected rows of floats, but got {x.dtype} {list(x.shape)}")
    if block_size is None or block_size == _PER_CHANNEL:
        _check(x.size(-1), w.size(0), _PER_CHANNEL, w, scaler, zero_point)
        return (_with_quantized_activations if quantize_activation else _per_channel)(
            x, w, scaler, zero_point
        )
    if quantize_activation:
        raise AssertionError("quantized_matmul: activations cannot be quantized with block-wise weights")
    _check(x.size(-1), w.size(-1), block_size, w, scaler, zero_point)
    return _block_wise(x, w, scaler, zero_point)


quantized_matmul_xla = quantized_matmul
_library.impl("quantized_matmul", quantized_matmul, "CompositeImplicitAutograd")  # type: ignore[no-untyped-call]


class XlaQuantizedLinear(nn.Module):
    """Has no bias. Its weights are zero until `load_quantized_weight` or `load_state_dict`."""

    weight: Tensor
    weight_scaler: Tensor
    zero_point: Tensor | None

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        is_symmetric: bool = False,
        block_size: int = _PER_CHANNEL,
        int4_weight: bool = False,
        quantize_activation: bool = False,
    ) -> None:
        super().__init__()
        self.input_dim, self.output_dim, self.block_size = input_dim, output_dim, block_size
        self.is_symmetric, self.int4_weight = is_symmetric, int4_weight
        self.quantize_activation = quantize_activation
        blocks = [input_dim // block_size] if block_size > 0 else []
        shape = [*blocks, block_size, output_dim] if blocks else [output_dim, input_dim]
        self.register_buffer("weight", torch.zeros(shape, dtype=torch.int8))
        self.register_buffer("weight_scaler", torch.zeros(*blocks, output_dim))
        self.register_buffer("zero_point", None if is_symmetric else torch.zeros(*blocks, output_dim))

    def load_quantized_weight(
        self, weight: Tensor, weight_scaler: Tensor, zero_point: Tensor | None = None
    ) -> None:
        _check(self.input_dim, self.output_dim, self.block_size, weight, weight_scaler, zero_point)
        self.weight, self.weight_scaler, self.zero_point = weight, weight_scaler, zero_point

    def forward(self, x: Tensor) -> Tensor:
        options = self.block_size, self.int4_weight, self.quantize_activation
        y: Tensor = torch.ops.xla.quantized_matmul(
            x, self.weight, self.weight_scaler, self.zero_point, *options
        )
        return y
