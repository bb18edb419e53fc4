#!/usr/bin/env python3
"""Time single operators, each as a whole step, beside PyTorch eager in one process.

    operators.py [NAME ...] [--seconds 0.04]

A name selects the cases that start with it. The inputs are on the device already. A backward time includes
the forward pass, and takes the gradient of every float input. The results must agree with eager's.
"""

import argparse
import sys
import time
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, randint, randn

import torch_xla

# A name, the operator, and what makes its inputs.
Case = tuple[str, Callable[..., Tensor], Callable[[], list[Tensor]]]


def floats(*shapes: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Callable[[], list[Tensor]]:
    return lambda: [randn(shape).to(dtype) for shape in shapes]


def llama_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def row_cases() -> Iterator[Case]:
    for shape, dim in (
        ((2048, 1024), 1),
        ((16, 32000), 1),
        ((65536, 10), 1),
        ((8, 21, 64, 64), 1),
        ((512, 2048), 0),
    ):
        yield f"softmax {shape} {dim}", lambda x, dim=dim: x.softmax(dim), floats(shape)
    yield "softmax bfloat16", lambda x: x.softmax(-1), floats((8, 12, 128, 128), dtype=torch.bfloat16)
    yield "log_softmax", lambda x: x.log_softmax(-1), floats((2048, 1000))
    yield "cross_entropy", F.cross_entropy, lambda: [randn(256, 8000), randint(8000, (256,))]
    for dtype in torch.float32, torch.bfloat16:
        yield (
            f"rms_norm {dtype}",
            lambda x, w: F.rms_norm(x, (768,), w),
            floats((2048, 768), (768,), dtype=dtype),
        )
        yield f"rms_norm written out {dtype}", llama_norm, floats((2048, 768), (768,), dtype=dtype)
        inputs = floats((2048, 768), (768,), (768,), dtype=dtype)
        yield f"layer_norm {dtype}", lambda x, w, b: F.layer_norm(x, (768,), w, b), inputs
    for shape, groups in ((8, 128, 32, 32), 32), ((2, 64, 128, 128), 8), ((64, 512, 7, 7), 32):
        inputs = floats(shape, shape[1:2], shape[1:2])
        yield f"group_norm {shape}", lambda x, w, b, groups=groups: F.group_norm(x, groups, w, b), inputs

    def last() -> list[Tensor]:
        return [randn(8, 128, 32, 32).contiguous(memory_format=torch.channels_last), randn(128), randn(128)]

    yield "group_norm channels-last", lambda x, w, b: F.group_norm(x, 32, w, b), last


def index_cases() -> Iterator[Case]:
    for shape, dim in ((1024, 1024), 1), ((1024, 1024), 0), ((32, 256, 128), 1), ((1 << 20,), 0):

        def inputs(shape: tuple[int, ...] = shape, dim: int = dim) -> list[Tensor]:
            return [randn(shape), randint(shape[dim], shape), randn(shape)]

        yield f"gather {shape} {dim}", lambda x, i, dim=dim: x.gather(dim, i), lambda f=inputs: f()[:2]
        yield f"scatter_add {shape} {dim}", lambda x, i, y, dim=dim: x.scatter_add(dim, i, y), inputs

    def edges() -> list[Tensor]:
        return [randn(4000, 64), randint(4000, (20000, 1)), randn(20000, 64)]

    yield "gather rows", lambda x, i: x.gather(0, i.expand(-1, 64)), lambda: edges()[:2]
    yield "scatter_add rows", lambda x, i, y: x.scatter_add(0, i.expand(-1, 64), y), edges
    for shape, count in ((1024, 2048), 1024), ((64, 20000), 8000), ((64, 512, 32), 300):
        yield (
            f"index_select {shape} 1",
            lambda x, i: x.index_select(1, i),
            lambda shape=shape, count=count: [randn(shape), randint(shape[1], (count,))],
        )


def image_cases() -> Iterator[Case]:
    for shape, mode, padding in (
        ((4, 3, 256, 256), "bilinear", "zeros"),
        ((4, 64, 64, 64), "bilinear", "border"),
        ((4, 16, 96, 96), "nearest", "reflection"),
        ((2, 8, 96, 96), "bicubic", "zeros"),
        ((2, 4, 32, 32, 32), "bilinear", "zeros"),
    ):
        yield (
            f"grid_sample {shape} {mode}",
            lambda x, grid, mode=mode, padding=padding: F.grid_sample(x, grid, mode, padding, False),
            lambda s=shape: [randn(s), torch.rand(s[0], *s[2:], len(s) - 2) * 2.2 - 1.1],
        )
    for mode in "reflect", "replicate":
        for shape, width in ((8, 64, 64, 64), 1), ((4, 3, 256, 256), 3), ((16, 64, 2048), 7):
            amounts = [width] * (2 * len(shape) - 4)
            yield f"pad {mode} {shape}", lambda x, a=amounts, mode=mode: F.pad(x, a, mode), floats(shape)
    for shape, shifts, dims in (
        ((8, 56, 56, 96), (-3, -3), (1, 2)),
        ((2048, 1024), 5, 1),
        ((2048, 1024), 100, 0),
    ):
        yield f"roll {shape} {dims}", lambda x, s=shifts, d=dims: x.roll(s, d), floats(shape)
    for shape, factor in ((4, 256, 48, 48), 2), ((2, 27, 128, 128), 3), ((4, 48, 96, 96), 4):
        yield f"pixel_shuffle {shape} {factor}", lambda x, r=factor: F.pixel_shuffle(x, r), floats(shape)


def wide_cases() -> Iterator[Case]:
    for form in "none", "tanh":
        inputs = floats((1024, 1024), dtype=torch.float64)
        yield f"gelu float64 {form}", lambda x, form=form: F.gelu(x, approximate=form), inputs
    for rows, depth, cols in (512, 512, 512), (16, 1024, 1024):
        inputs = floats((rows, depth), (depth, cols), dtype=torch.float64)
        yield f"matmul float64 {rows, depth, cols}", torch.matmul, inputs
    yield "matmul int64", torch.matmul, lambda: [randint(-99, 99, (256, 256)), randint(-99, 99, (256, 256))]


def measure(
    function: Callable[..., Tensor], inputs: list[Tensor], grad: Tensor | None, device: str, seconds: float
) -> tuple[float, list[Tensor]]:
    """Returns the least time of a step, and its results."""
    inputs = [
        x.to(device).detach().requires_grad_(grad is not None and x.is_floating_point()) for x in inputs
    ]
    grad = None if grad is None else grad.to(device)
    times: list[float] = []
    while len(times) < 4 or sum(times[1:]) < seconds:
        start = time.perf_counter()
        results = [function(*inputs)]
        if grad is not None:
            results += torch.autograd.grad(results[0], [x for x in inputs if x.requires_grad], grad)
        if device == "xla":
            torch_xla.sync(wait=True)
        times.append(time.perf_counter() - start)
    return min(times), [x.detach().cpu() for x in results]


def agree(ours: Tensor, eager: Tensor) -> bool:
    tolerance = {torch.float32: 1e-4, torch.bfloat16: 2e-2, torch.float64: 1e-12, torch.int64: 0}[ours.dtype]
    return bool((ours - eager).abs().max() <= tolerance * eager.abs().max())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--seconds", type=float, default=0.04, help="for each timing")
    args = parser.parse_args()
    cases = [*row_cases(), *index_cases(), *image_cases(), *wide_cases()]
    for name in args.names:
        if not any(case[0].startswith(name) for case in cases):
            parser.error(f"no case starts with {name!r}")
    print(f"{'ms, ours / eager':44}{'forward':>24}{'and backward':>26}")
    for name, function, make_inputs in cases:
        if args.names and not name.startswith(tuple(args.names)):
            continue
        torch.manual_seed(0)
        inputs, line = make_inputs(), f"{name:44}"
        y = function(*inputs)
        for grad in (None, torch.randn_like(y)) if y.is_floating_point() else (None,):
            eager, expected = measure(function, inputs, grad, "cpu", args.seconds)
            if y.dtype == torch.bfloat16:  # Eager sums some gradients in bfloat16.
                expected = measure(function, [x.float() for x in inputs], grad, "cpu", 0)[1]
            time.sleep(0.01)  # PyTorch's threads spin for a while after their work.
            ours, results = measure(function, inputs, grad, "xla", args.seconds)
            if not all(map(agree, results, expected)):
                sys.exit(f"{name}: the results differ from eager's")
            line += f"{1e3 * ours:8.2f} /{1e3 * eager:7.2f} = {ours / eager:4.2f}  "
        print(line.rstrip(), flush=True)


if __name__ == "__main__":
    main()
