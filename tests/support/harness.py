"""One-line tests against the CPU, which is the oracle.

    assert_matches_cpu(torch.addmm, randn(3), randn(2, 4), randn(3, 4).t(), beta=0.5)
    assert_matches_cpu(nn.Conv2d(3, 4, 2), randn(1, 3, 5, 5))
    assert_matches_cpu(torch.arange, 5, device=DEVICE)
    assert_same_error(torch.mm, randn(2, 3), randn(4, 5))

Arguments are given on the CPU and are never changed: each device works on its own copy.
"""

import contextlib
import copy
import dataclasses
import functools
import inspect

import torch
from torch import nn
from torch.utils import _pytree as pytree

import lazuli.metrics
import lazuli.runtime
import torch_xla.debug.metrics

# Otherwise a GPU keeps only ten bits of a convolution's float32 factors.
torch.backends.cudnn.allow_tf32 = False

# As an argument, stands for the device under test.
DEVICE = object()

# (rtol, atol). Any other dtype is compared exactly.
TOLERANCES = {
    torch.float64: (1e-9, 1e-9),
    torch.complex128: (1e-9, 1e-9),
    torch.float32: (1e-5, 1e-5),
    torch.complex64: (1e-5, 1e-5),
    torch.float16: (2e-3, 1e-3),
    torch.bfloat16: (1.6e-2, 1e-2),
}

# ---- Inputs ----


def _generator(shape, seed):
    """Without a seed, draws from the global stream, which conftest.py seeds before each module and test."""
    return None if seed is None else torch.Generator().manual_seed(hash((seed, *shape)) % 2**63)


def randn(*shape, dtype=torch.float32, seed=None):
    """Values around zero in any dtype: normal, small integers, or fair coins."""
    generator = _generator(shape, seed)
    if dtype.is_floating_point or dtype.is_complex:
        return torch.randn(shape, dtype=dtype, generator=generator)
    low, high = (0, 2) if dtype == torch.bool else (-9 if dtype.is_signed else 0, 10)
    return torch.randint(low, high, shape, dtype=dtype, generator=generator)


def rand(*shape, low=0.0, high=1.0, dtype=torch.float32, seed=None):
    return torch.empty(shape, dtype=dtype).uniform_(low, high, generator=_generator(shape, seed))


def randint(low, high, *shape, dtype=torch.int64, seed=None):
    return torch.randint(low, high, shape, dtype=dtype, generator=_generator(shape, seed))


def special_values(dtype=torch.float32):
    return torch.tensor([0.0, -0.0, 1.0, -1.0, 0.5, -2.5, torch.inf, -torch.inf, torch.nan], dtype=dtype)


def strided(tensor):
    """The same values at an offset, with a gap after each element."""
    return tensor.new_zeros(*tensor.shape, 2).select(-1, 1).copy_(tensor)


# ---- Moving ----


def _is_size(node):
    return isinstance(node, torch.Size)


def leaves_of(tree):
    return pytree.tree_leaves(tree, is_leaf=_is_size)


def map_tensors(change, tree):
    return pytree.tree_map_only(torch.Tensor, change, tree, is_leaf=_is_size)


def is_dense(tensor):
    """Whether the elements fill a run of memory, in any order of dimensions."""
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return tensor.detach().permute(order).is_contiguous()


def _copy_storage(tensor, device):
    """A tensor that owns a copy of all of `tensor`'s storage."""
    storage = tensor.untyped_storage()
    fills_storage = tensor.nbytes == storage.nbytes() and is_dense(tensor)
    source = tensor.new_empty(0)
    if fills_storage:
        source.set_(storage, 0, tensor.shape, tensor.stride())
    else:
        source.set_(storage)
    return torch.empty_strided(source.shape, source.stride(), dtype=source.dtype, device=device).copy_(source)


def move(tree, device):
    """Copies nested tensors and modules, keeping strides, offsets, lazy bits and which ones share memory."""
    owners, moved = {}, {}

    def move_tensor(tensor):
        if tensor.layout != torch.strided:
            return tensor.to(device, copy=True)
        key = tensor.untyped_storage()._cdata
        if key not in owners:
            owners[key] = _copy_storage(tensor, device)
        result = torch.empty(0, dtype=tensor.dtype, device=device)
        result.set_(owners[key].untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
        torch._C._set_conj(result, tensor.is_conj())
        torch._C._set_neg(result, tensor.is_neg())
        return result.requires_grad_(tensor.requires_grad)

    def move_leaf(leaf):
        if leaf is DEVICE:
            return torch.device(device)
        if not isinstance(leaf, (torch.Tensor, nn.Module)):
            return leaf
        if id(leaf) not in moved:
            is_module = isinstance(leaf, nn.Module)
            moved[id(leaf)] = copy.deepcopy(leaf).to(device) if is_module else move_tensor(leaf)
        return moved[id(leaf)]

    return pytree.tree_map(move_leaf, tree, is_leaf=_is_size)


def tensors_in(tree):
    """Every tensor of a nested value once, with the parameters and buffers of its modules."""
    found = {}
    for leaf in leaves_of(tree):
        members = [*leaf.parameters(), *leaf.buffers()] if isinstance(leaf, nn.Module) else [leaf]
        found.update((id(member), member) for member in members if isinstance(member, torch.Tensor))
    return list(found.values())


# ---- Running ----


class _Writable(torch.autograd.Function):
    """A leaf's own memory as a tensor that is no leaf, so that autograd lets it be written in place."""

    @staticmethod
    def forward(ctx, leaf):
        return leaf.data

    @staticmethod
    def backward(ctx, grad):
        return grad


@dataclasses.dataclass
class Outcome:
    result: object
    arguments: list
    gradients: tuple = ()


def _gradients(result, leaves):
    outputs = [output for output in tensors_in(result) if output.requires_grad]
    if not outputs or not leaves:
        return ()
    cotangents = [randn(*out.shape, dtype=out.dtype, seed=n).to(out.device) for n, out in enumerate(outputs)]
    return torch.autograd.grad(outputs, leaves, cotangents, allow_unused=True)


def run_on(device, fn, args, kwargs, grad=False):
    """Calls `fn` on copies of the arguments. Reads nothing, so on "xla" the outcome is still pending."""
    fn, args, kwargs = move((fn, args, kwargs), device)
    leaves = []
    if grad:
        inputs = tensors_in((args, kwargs))
        loose = {id(leaf) for leaf in leaves_of((args, kwargs))}
        inputs = [tensor for tensor in inputs if id(tensor) in loose]
        if not any(tensor.requires_grad for tensor in inputs):
            for tensor in inputs:
                tensor.requires_grad_(tensor.is_floating_point() or tensor.is_complex())
        leaves = [tensor for tensor in tensors_in((fn, args, kwargs)) if tensor.requires_grad]
        writable = {id(tensor): _Writable.apply(tensor) for tensor in inputs if tensor.requires_grad}
        args, kwargs = map_tensors(lambda tensor: writable.get(id(tensor), tensor), (args, kwargs))
    result = fn(*args, **kwargs)
    return Outcome(result, tensors_in((fn, args, kwargs)), _gradients(result, leaves))


# ---- Comparing ----


def _significant_strides(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def assert_close(actual, expected, what="result", rtol=None, atol=None, strides=True, values=True):
    """Compares a nested value from "xla" with the CPU's."""
    actual_leaves, expected_leaves = leaves_of(actual), leaves_of(expected)
    assert len(actual_leaves) == len(expected_leaves), (
        f"{what}: {len(actual_leaves)} values, not {len(expected_leaves)}"
    )
    for index, (got, want) in enumerate(zip(actual_leaves, expected_leaves, strict=True)):
        name = f"{what} {index}"
        assert isinstance(got, torch.Tensor) == isinstance(want, torch.Tensor), (
            f"{name}: {type(got).__name__}, not {type(want).__name__}"
        )
        if isinstance(want, (float, complex)):
            got, want = torch.tensor(got), torch.tensor(want)
        if not isinstance(want, torch.Tensor):
            assert got == want, f"{name}: {got!r}, not {want!r}"
            continue
        assert (got.dtype, got.shape) == (want.dtype, want.shape), (
            f"{name}: {got.dtype} {list(got.shape)}, not {want.dtype} {list(want.shape)}"
        )
        if values:
            default_rtol, default_atol = TOLERANCES.get(want.dtype, (0, 0))
            is_exact = want.dtype not in TOLERANCES
            torch.testing.assert_close(
                got.detach().cpu(),
                want.detach(),
                rtol=default_rtol if rtol is None or is_exact else rtol,
                atol=default_atol if atol is None or is_exact else atol,
                equal_nan=True,
                msg=lambda message, name=name: f"{name}: {message}",
            )
        if strides and want.layout == torch.strided and want.numel() > 0 and is_dense(want):
            assert _significant_strides(got) == _significant_strides(want), (
                f"{name}: strides {got.stride()}, not {want.stride()}, for sizes {list(want.shape)}"
            )


def assert_on_xla(outcome):
    for tensor in tensors_in((outcome.result, outcome.gradients)):
        assert tensor.device.type == "xla", f"a result is on {tensor.device}"


def assert_same_outcome(actual, expected, strides=True, **options):
    assert_close(actual.result, expected.result, "result", strides=strides, **options)
    assert_close(actual.arguments, expected.arguments, "argument", strides=strides, **options)
    assert_close(actual.gradients, expected.gradients, "gradient", strides=False, **options)


def assert_matches_cpu(fn, *args, grad=True, rtol=None, atol=None, strides=True, fallback=False, **kwargs):
    """Asserts that `fn(*args, **kwargs)` does on "xla" what it does on the CPU, with no fallback.

    Compares the results (values, dtype, shape, device and, if dense, `strides`), the arguments after the
    call, and with `grad` the gradients for random cotangents. Those are taken for the arguments that require
    grad, or if none does for every floating one; there are none with `out=`. `fn` and the arguments may be
    modules, whose parameters and buffers count as arguments. `fallback=True` allows the host fallback.
    """
    grad = grad and "out" not in kwargs
    expected = run_on("cpu", fn, args, kwargs, grad)
    with contextlib.nullcontext() if fallback else no_fallback():
        actual = run_on("xla", fn, args, kwargs, grad)
        assert_on_xla(actual)
        assert_same_outcome(actual, expected, rtol=rtol, atol=atol, strides=strides)


def same_as_cpu(scenario):
    """Makes a test of a function whose first argument is a device: it must return the same on both."""

    @functools.wraps(scenario)
    def test(**parameters):
        assert_close(scenario("xla", **parameters), scenario("cpu", **parameters))

    signature = inspect.signature(scenario)
    test.__signature__ = signature.replace(parameters=list(signature.parameters.values())[1:])
    return test


def error_on(device, fn, args, kwargs):
    """What the call raises, or None, and whether it took a read to raise it."""
    is_late = False
    try:
        outcome = run_on(device, fn, args, kwargs)
        is_late = True
        for tensor in tensors_in((outcome.result, outcome.arguments)):
            tensor.cpu()
    except Exception as error:
        return error, is_late
    return None, False


def assert_same_error(fn, *args, **kwargs):
    """Asserts that both devices raise the same type, and returns the error of "xla".

    What only the run can know, such as an index out of range, may instead be an IndexError at the next read.
    """
    expected, _ = error_on("cpu", fn, args, kwargs)
    assert expected is not None, "the CPU raises nothing"
    actual, is_late = error_on("xla", fn, args, kwargs)
    assert actual is not None, f"nothing raised; the CPU raises {expected!r}"
    # The CPU reports an unsupported dtype as NotImplementedError, which is one kind of RuntimeError.
    wanted = RuntimeError if isinstance(expected, NotImplementedError) else type(expected)
    assert isinstance(actual, (IndexError, wanted) if is_late else wanted), (
        f"raised {actual!r}{' at the read' if is_late else ''}; the CPU raises {expected!r}"
    )
    return actual


# ---- Counting ----


def _fallback_counts():
    return {name: count for name, count in lazuli.metrics.counters().items() if name.startswith("aten::")}


@contextlib.contextmanager
def record_fallbacks():
    """Yields a set that, after the block, holds the operators that the host computed in it."""
    before, names = _fallback_counts(), set()
    try:
        yield names
    finally:
        names.update(name for name, count in _fallback_counts().items() if count > before.get(name, 0))


@contextlib.contextmanager
def no_fallback():
    with record_fallbacks() as names:
        yield
    assert not names, f"fell back to the host: {', '.join(sorted(names))}"


def _sample_count(metric):
    data = torch_xla.debug.metrics.metric_data(metric)
    return data[0] if data else 0


@dataclasses.dataclass
class Tally:
    count: int = 0


@contextlib.contextmanager
def count_compiles():
    """`with count_compiles() as compiles: ...`, and afterwards `compiles.count`."""
    before, tally = _sample_count("CompileTime"), Tally()
    yield tally
    tally.count = _sample_count("CompileTime") - before


@contextlib.contextmanager
def padding(policy):
    lazuli.runtime.set_padding(policy)
    try:
        yield
    finally:
        lazuli.runtime.set_padding("changing")
