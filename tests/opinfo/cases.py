"""Turns an OpInfo entry's samples into calls to compare."""

import contextlib
import dataclasses
import fnmatch
import itertools
import random
from collections.abc import Callable

import torch
from support import harness

import torch_xla
import torch_xla.runtime as xr

DTYPES = ("float32", "float64", "bfloat16", "float16", "int64", "uint8", "bool", "complex64")

# They need CUDA whatever their dtypes say.
CUDA_ONLY = ("jiterator_*", "bmm.triton_optimized")
# Their samples name places in the storage, so another layout is another question.
ADDRESS_STORAGE = ("as_strided*", "resize_", "resize_as_")
# The CPU's kernel reads the wrong memory unless the last stride is 1.
NEED_UNIT_STRIDE = ("*flash_attention_for_cpu",)
# The CPU's kernel writes the wrong memory unless `out=` is contiguous.
NEED_CONTIGUOUS_OUT = ("narrow_copy", "nn.functional.avg_pool3d", "nn.functional.gelu")
# The CPU's kernel reads the wrong memory unless an argument's values fit the sizes.
TRUST_SIZES = ("_segment_reduce.*",)
# The CPU's kernel hands a NaN to MKL, which then writes the wrong memory.
CRASH_ON_NAN = ("linalg.eigvals",)
# An infinity has no agreed result in a factorisation, a transform, or a position to sample at.
NEED_FINITE_INPUT = (
    *("linalg.*", "fft.*", "*stft", "cholesky*", "lu*", "svd*", "pca_lowrank", "pinverse", "logdet", "geqrf"),
    *("ormqr", "matrix_exp", "triangular_solve", "norm.nuc", "*grid_sample*"),
)
# Converting a NaN, an infinity or a negative float to these is undefined in C.
CONVERT_TO_INTEGER = ("byte", "char", "short", "int", "long")
# The argument, by position, that PyTorch wants on the CPU whatever the device.
HOST_ARGUMENT = {"tensor_split": 1}


@dataclasses.dataclass
class Case:
    label: str
    fn: Callable
    args: tuple
    kwargs: dict
    grad: bool = False

    def run(self, device):
        return harness.run_on(device, self.fn, self.args, self.kwargs, self.grad)

    def with_tensors(self, change):
        args, kwargs = harness.map_tensors(change, (self.args, self.kwargs))
        return dataclasses.replace(self, args=args, kwargs=kwargs)

    def __str__(self):
        words = [_brief(arg) for arg in self.args] + [f"{k}={_brief(v)}" for k, v in self.kwargs.items()]
        return f"{self.label} ({', '.join(words)})"


def _brief(value):
    if isinstance(value, torch.Tensor):
        is_plain = value.layout != torch.strided or value.is_contiguous()
        return f"{str(value.dtype)[6:]}{list(value.shape)}{'' if is_plain else value.stride()}"
    if isinstance(value, (list, tuple)):
        return f"[{', '.join(map(_brief, value))}]"
    return "xla" if value is harness.DEVICE else repr(value)


def _is_among(op, patterns):
    return any(fnmatch.fnmatch(op.full_name, pattern) for pattern in patterns)


def load_entries():
    # Asking would start CUDA, which the forked workers could then not use.
    torch.cuda.is_available, torch.cuda.device_count = lambda: False, lambda: 0
    # Slow, and it changes torch's global settings, so only a process of its own should import it.
    from torch.testing._internal import common_methods_invocations as database

    # This wrapper hides a call's use of the random stream, which is how a random call is recognised.
    database.wrapper_set_seed = lambda fn, *args, **kwargs: fn(*args, **kwargs)
    return {op.full_name: op for op in database.op_db if not _is_among(op, CUDA_ONLY)}


def runs_on_cpu(op, dtype_name):
    return getattr(torch, dtype_name) in op.supported_dtypes("cpu")


# ---- Samples ----


def _function(op, sample, grad):
    def call(*args, **kwargs):
        at = HOST_ARGUMENT.get(op.name)
        args = [arg.cpu() if n == at and torch.is_tensor(arg) else arg for n, arg in enumerate(args)]
        result = op.op(*args, **kwargs)
        # Some results, such as singular vectors, have a gradient only through a function of them.
        smooth = sample.output_process_fn_grad(result) if grad else result
        return result if smooth is result else (harness.map_tensors(torch.Tensor.detach, result), smooth)

    return call


def _case(label, op, sample):
    def place(value):
        return harness.DEVICE if isinstance(value, (str, torch.device)) and str(value) == "cpu" else value

    args = tuple(map(place, (sample.input, *sample.args)))
    kwargs = {key: place(value) for key, value in sample.kwargs.items()}
    tensors = harness.tensors_in((args, kwargs))
    if op.is_factory_function or (not tensors and "device" in kwargs):
        kwargs["device"] = harness.DEVICE
    grad = any(tensor.requires_grad for tensor in tensors)
    return Case(label, _function(op, sample, grad), args, kwargs, grad)


def _first_tensor(case):
    return next(iter(harness.tensors_in(case.args)), None)


def _choose(cases, limit):
    """A seeded order in which a larger limit only adds cases, and an empty and a 0-dim one come early."""
    order = random.Random(0).sample(cases, len(cases))
    shapes = [getattr(_first_tensor(case), "shape", (1,)) for case in order]
    usual = [n for n, shape in enumerate(shapes) if len(shape) > 0 and 0 not in shape]
    empty = [n for n, shape in enumerate(shapes) if 0 in shape]
    zero_dim = [n for n, shape in enumerate(shapes) if len(shape) == 0]
    ranked = dict.fromkeys([*usual[:2], *empty[:1], *zero_dim[:1], *range(len(order))])
    return [order[n] for n in ranked][: limit or None]


def _kind(op):
    return type(op).__name__


def _samples(op, dtype):
    grad = dtype == torch.float32 and op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    torch.manual_seed(0)
    random.seed(0)
    samples = op.sample_inputs_func(op, "cpu", dtype, grad)
    cases = [_case(f"sample {n}", op, sample) for n, sample in enumerate(samples)]
    if cases and _kind(op) == "UnaryUfuncInfo" and (first := _first_tensor(cases[0])).numel() > 0:
        for label, index in (("empty", slice(0)), ("0-dim", 0)):
            part = first.detach().flatten()[index].clone().requires_grad_(first.requires_grad)
            cases.append(dataclasses.replace(cases[0], label=label, args=(part, *cases[0].args[1:])))
    return cases


# ---- Forms: each derives cases from one sample ----


def _without_grad(case):
    return dataclasses.replace(case.with_tensors(torch.Tensor.detach), grad=False)


def _plain(op, case):
    yield case


def _noncontiguous(op, case):
    def spread(tensor):
        if tensor.layout != torch.strided or tensor.dim() == 0:
            return tensor
        reverse = tuple(reversed(range(tensor.dim())))
        moved = harness.strided(tensor.detach().permute(reverse)).permute(reverse)
        return moved.requires_grad_(tensor.requires_grad)

    if not _is_among(op, ADDRESS_STORAGE + NEED_UNIT_STRIDE) and _first_tensor(case) is not None:
        yield case.with_tensors(spread)


def _in_place(op, case):
    if op.inplace_variant and torch.is_tensor(case.args[0]):
        yield dataclasses.replace(_without_grad(case), fn=op.inplace_variant)


def _out(op, case):
    if not op.supports_out:
        return
    case = _without_grad(dataclasses.replace(case, fn=op.op if case.grad else case.fn))
    try:
        result = case.run("cpu").result
    except Exception:
        return  # The plain form compares the error.
    result = tuple(result) if isinstance(result, tuple) else result
    spread = torch.Tensor.contiguous if _is_among(op, NEED_CONTIGUOUS_OUT) else harness.strided
    for make in (lambda like: spread(torch.ones_like(like)), lambda like: like.new_empty(0)):
        if all(tensor.layout == torch.strided for tensor in harness.tensors_in(result)):
            yield dataclasses.replace(case, kwargs={**case.kwargs, "out": harness.map_tensors(make, result)})


def _without_onednn(fn):
    """On some processors oneDNN spreads a NaN to its neighbours, or makes one of gelu(inf)."""

    def call(*args, **kwargs):
        with torch.backends.mkldnn.flags(enabled=False):
            return fn(*args, **kwargs)

    return call


def _special(op, case):
    """NaNs and infinities: every pair for a pointwise operator, else a few in the first argument."""
    first = case.args[0]
    if not torch.is_tensor(first) or not first.is_floating_point() or first.layout != torch.strided:
        return
    if _is_among(op, NEED_FINITE_INPUT + CONVERT_TO_INTEGER + ADDRESS_STORAGE):
        return
    case = dataclasses.replace(_without_grad(case), fn=_without_onednn(case.fn))
    values = harness.special_values(first.dtype)
    if _kind(op) == "UnaryUfuncInfo":
        yield dataclasses.replace(case, args=(values, *case.args[1:]))
    elif _kind(op) == "BinaryUfuncInfo":
        yield dataclasses.replace(case, args=(values[:, None].repeat(1, len(values)), values, *case.args[2:]))
    elif first.numel() > 0:
        for inserted in ([torch.nan], [torch.inf, -torch.inf]):
            spiked = first.detach().flatten().clone()
            for n, value in enumerate(inserted):
                spiked[(n + 1) * len(spiked) // 3] = value
            yield dataclasses.replace(case, args=(spiked.view(first.shape), *case.args[1:]))


@dataclasses.dataclass
class ResizingCase(Case):
    """A call on slices of padded tensors, after two steps in which the slices were longer."""

    def run(self, device):
        if device == "xla":
            torch_xla.sync()
            xr.clear_computation_cache()
            for extra in (2, 1):
                with contextlib.suppress(Exception):  # Not every operator takes the other sizes.
                    harness.run_on(device, self.fn, (extra, *self.args[1:]), self.kwargs, self.grad)
                with contextlib.suppress(Exception):
                    torch_xla.sync(wait=True)
        return super().run(device)


def _resizing(op, case):
    """Every dimension of one size changes, so that the arguments still fit each other."""
    first, padding = _first_tensor(case), 3
    if first is None or first.dim() == 0 or _is_among(op, ADDRESS_STORAGE + TRUST_SIZES):
        return
    if any(tensor.layout != torch.strided for tensor in harness.tensors_in((case.args, case.kwargs))):
        return
    size = random.Random(case.label).choice(first.shape)

    def corner(tensor, whole, part):
        return tensor[tuple(slice(part if length == whole else None) for length in tensor.shape)]

    def embed(tensor, whole, fill):
        lengths = [size + padding if length == whole else length for length in tensor.shape]
        padded = tensor.new_full(lengths, fill)
        padded[tuple(map(slice, tensor.shape))] = tensor
        return padded

    def pad(tensor):
        fill = torch.nan if tensor.is_floating_point() and not _is_among(op, CRASH_ON_NAN) else 1
        return embed(tensor.detach(), size, fill).requires_grad_(tensor.requires_grad)

    def call(extra, *args, **kwargs):
        args, kwargs = harness.map_tensors(lambda x: corner(x, size + padding, size + extra), (args, kwargs))
        # The results are written to slices, so that their gradients arrive as slices too.
        return harness.map_tensors(lambda x: embed(x, size + extra, 0), case.fn(*args, **kwargs))

    if all(size + padding not in tensor.shape for tensor in harness.tensors_in((case.args, case.kwargs))):
        padded = case.with_tensors(pad)
        yield ResizingCase(case.label, call, (0, *padded.args), padded.kwargs, case.grad)


_DERIVED = {
    "plain": _plain,
    "noncontiguous": _noncontiguous,
    "inplace": _in_place,
    "out": _out,
    "special": _special,
    "resizing": _resizing,
}
FORMS = (*_DERIVED, "errors")


def _errors(op):
    for n, error_input in enumerate(op.error_inputs_func(op, "cpu")):
        yield _without_grad(_case(f"errors {n}", op, error_input.sample_input))


def cases_of(op, dtype, forms, limit):
    """At most `limit` samples, of which a quarter also take the other forms, and every error input."""
    samples = _choose(_samples(op, dtype), limit)
    for form, derive in _DERIVED.items():
        count = None if form == "plain" or not limit else (limit + 3) // 4
        for sample in itertools.islice(samples, count if form in forms else 0):
            for case in derive(op, sample):
                yield dataclasses.replace(case, label=f"{form} {sample.label}")
    if "errors" in forms and dtype == torch.float32 and op.error_inputs_func:
        yield from _errors(op)
