"""Calls of the rows of the operator table that OpInfo's first samples do not reach."""

import functools

import torch
import torch.nn.functional as F

import torch_xla

aten = torch.ops.aten
FLOATS = "float32", "bfloat16", "float16", "float64"
ALL = *FLOATS, "int64"


def _indices(*numbers):
    return torch.tensor(numbers).to("xla")


def _fused(optimizer, **options):
    def step(new):
        weight = new(4, 3)
        weight.grad = new(4, 3).detach()
        optimizer([weight], fused=True, **options).step()
        return weight

    return step


def _unscale(new):
    gradient, found, scale = new(4).detach(), new(1).detach().float(), new(1).detach().float()
    torch._amp_foreach_non_finite_check_and_unscale_([gradient], found, scale)
    return gradient, torch._amp_update_scale_(scale, _indices(1).int(), found, 2.0, 0.5, 10)


def _bags(new):
    table, indices, offsets = new(5, 3), _indices(0, 4, 2, 2), _indices(0, 1)
    weighted = F.embedding_bag(indices, table, offsets, mode="sum", per_sample_weights=new(4))
    return weighted, F.embedding_bag(indices, table.detach(), offsets)


def _draw(new):
    x = new(4, 3).detach()
    return (
        torch._sample_dirichlet(x),
        torch._standard_gamma(x),
        torch.poisson(x),
        torch.binomial(x * 9, x / 4),
    )


def _codes(dtype, *shape):
    return torch.randint(16, shape, dtype=dtype).to("xla")


def _int_mm(new):
    """cuBLAS takes only sizes that are multiples of 4."""
    sizes = (1, 7, 5), (32, 64, 16)
    return tuple(torch._int_mm(_codes(torch.int8, m, k), _codes(torch.int8, k, n)) for m, k, n in sizes)


def _quantized_weights(new):
    x, factors = new(3, 64).detach(), new(2, 16, 2).detach()
    for_cpu = aten._convert_weight_to_int4pack_for_cpu(_codes(torch.int32, 16, 64), 1)
    for_cuda = torch._convert_weight_to_int4pack(_codes(torch.uint8, 16, 32), 2)
    return (
        torch._weight_int8pack_mm(x, _codes(torch.int8, 16, 64), new(16).detach()),
        aten._weight_int4pack_mm_for_cpu(x, for_cpu, 32, factors),
        torch._weight_int4pack_mm(x, for_cuda, 32, factors),
    )


def _float8(new):
    a, b, scale = new(4, 16).detach(), new(8, 16).detach().t(), torch.rand([]).to("xla")
    one = F.ScalingType.TensorWise
    casts = a.float(), a.double(), a.long(), (b.double() / 3).to(a.dtype), a.to(torch.float8_e5m2fnuz)
    moves = torch.cat([a, a.flip(1)])[_indices(7, 0), 1::2], F.pad(a, [1, 1]), a.view(torch.int32) + 1
    return *casts, *moves, torch._scaled_mm(a, b, scale, scale), F.scaled_mm(a, b, scale, one, scale, one)


def _resize(rank, mode, **options):
    return lambda new: F.interpolate(new(1, 2, *[5] * rank), size=3, mode=mode, **options)


def _pad(rank, mode):
    return lambda new: F.pad(new(1, 2, *[4] * rank), [1, 2] * rank, mode)


# The dtypes, and a call that gets a function for making its tensors.
_CALLS = {
    "shifts": (["int64"], lambda new: (new(4) << new(4), new(4) >> 1)),
    "randperm": (["int64"], lambda new: torch.randperm(9, device="xla")),
    "repeat by a tensor": (ALL, lambda new: new(3).repeat_interleave(_indices(1, 0, 3), output_size=4)),
    "distributions": (FLOATS, _draw),
    "gradient scaler": (FLOATS, _unscale),
    "fused adagrad": (FLOATS, _fused(torch.optim.Adagrad)),
    "fused adam": (FLOATS, _fused(torch.optim.Adam, amsgrad=True)),
    "fused adamw": (FLOATS, _fused(torch.optim.AdamW)),
    "fused sgd": (FLOATS, _fused(torch.optim.SGD, momentum=0.9)),
    "batch norm with no update": (
        FLOATS,
        lambda new: aten._batch_norm_no_update(new(2, 3).detach(), *new(4, 3).detach(), 0.1, 1e-5)[0],
    ),
    "weight norm": (FLOATS, lambda new: torch._weight_norm_interface(new(4, 3), new(4, 1))[0]),
    "lstm cell": (FLOATS, lambda new: aten._thnn_fused_lstm_cell(new(2, 12), new(2, 12), new(2, 3))[:2]),
    "gru cell": (FLOATS, lambda new: aten._thnn_fused_gru_cell(new(2, 9), new(2, 9), new(2, 3))[0]),
    "embedding bags": (FLOATS, _bags),
    "embedding renorm": (FLOATS, lambda new: F.embedding(_indices(0, 2), new(4, 3), max_norm=1.0)),
    "float8": ([name for name in dir(torch) if name.startswith("float8_")], _float8),
    "integer matmul": (["int8"], _int_mm),
    "quantized weights": (["float32", "bfloat16", "float16"], _quantized_weights),
    "bicubic antialias": (FLOATS, _resize(2, "bicubic", antialias=True)),
    **{f"{mode} {n}d": (FLOATS, _resize(n, mode)) for mode in ("nearest", "nearest-exact") for n in (1, 3)},
    **{f"{mode} pad {n}d": (ALL, _pad(n, mode)) for mode in ("reflect", "replicate") for n in (1, 3)},
}
if hasattr(aten, "_upsample_lanczos2d_aa"):
    _CALLS["lanczos antialias"] = FLOATS, _resize(2, "lanczos", antialias=True)


def _run(call, dtype):
    leaves = []  # Their gradients are computed only while they live.

    def new(*shape):
        leaves.append((torch.rand(shape) * 2 + 1).to(dtype).to("xla").requires_grad_(dtype.is_floating_point))
        return leaves[-1]

    results = call(new)
    results = results if isinstance(results, tuple) else (results,)
    if losses := [result.sum() for result in results if result.grad_fn]:
        sum(losses).backward()
    torch_xla.sync(wait=True)


def tasks():
    return {
        f"{name} {dtype}": functools.partial(_run, call, getattr(torch, dtype))
        for name, (dtypes, call) in _CALLS.items()
        for dtype in dtypes
    }
