"""Exports a sample of each operator in PyTorch's OpInfo database, with all the sizes dynamic that can be."""

import os
import warnings
from pathlib import Path

import pytest
import torch
from support.harness import assert_close
from torch.export import Dim
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

from torch_xla.stablehlo import exported_program_to_stablehlo

pytestmark = pytest.mark.slow


class Call(torch.nn.Module):
    def __init__(self, function, sample):
        super().__init__()
        self.function = function
        self.leaves, self.spec = pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs))

    def tensors(self):
        return [leaf for leaf in self.leaves if isinstance(leaf, torch.Tensor)]

    def forward(self, tensors):
        given = iter(tensors)
        leaves = [next(given) if isinstance(leaf, torch.Tensor) else leaf for leaf in self.leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self.spec)
        return pytree.tree_leaves(self.function(*args, **kwargs))


def largest_call(info):
    if not (dtypes := [dtype for dtype in (torch.float32, torch.int64) if info.supports_dtype(dtype, "cpu")]):
        pytest.skip("other dtypes")
    calls = [Call(info.op, sample) for sample in info.sample_inputs("cpu", dtypes[0])]
    return max(calls, key=lambda call: sum(size > 1 for tensor in call.tensors() for size in tensor.shape))


def convert(exported):
    """Without calls, an export of fixed sizes would only warn."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "This export will run through XLA")
        return exported_program_to_stablehlo(exported)


def on_device(call, tensors):
    torch.manual_seed(42)  # As OpInfo's random operators do for themselves.
    return pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, call([each.to("xla") for each in tensors]))


# Those with no values to compare, that change a storage, or that are lowered only for small matrices.
LEFT_OUT = ("empty", "resize", "inv_ex", "solve_ex")


@pytest.mark.parametrize(
    "info",
    [each for each in op_db if not any(word in each.name for word in LEFT_OUT)],
    ids=lambda info: info.full_name,
)
def test_an_export_does_what_the_device_does(info):
    call = largest_call(info)
    tensors = [tensor.clone() for tensor in call.tensors()]
    try:
        fixed = torch.export.export(call, (tensors,))
        dims = [dict.fromkeys(range(tensor.dim()), Dim.AUTO) for tensor in tensors]
        dynamic = torch.export.export(call, (tensors,), dynamic_shapes=(dims,))
        expected = on_device(call, tensors)
    except Exception:
        pytest.skip("torch.export or the device refuses it")
    try:
        modules = [convert(fixed)]
    except RuntimeError:
        pytest.skip("it has no program")
    modules.append(convert(dynamic))
    if corpus := os.environ.get("LAZULI_TEST_CORPUS"):
        Path(corpus, info.full_name).write_bytes(modules[1]._files.manifest + b"\0" + modules[1]._files.calls)
    for module in modules:
        assert_close(on_device(module, tensors), expected, strides=False, rtol=1e-4, atol=1e-4)

    # Equal sizes stay equal.
    larger = [torch.kron(x.contiguous(), x.new_ones([1 + (size > 1) for size in x.shape])) for x in tensors]
    try:
        dynamic.module()([each.clone() for each in larger])
        expected = on_device(call, larger)
    except Exception:
        return
    assert_close(on_device(modules[1], larger), expected, strides=False, rtol=1e-4, atol=1e-4)
