"""Copies and saved files keep shared memory shared, as they do on the CPU."""

import copy
import io
import pickle
import subprocess
import sys

import pytest
import torch
from support import TESTS
from support.harness import count_compiles, randn, same_as_cpu
from torch import nn

import lazuli.runtime
import torch_xla


class Tagged(torch.Tensor):
    """torch's deepcopy wants these of a subclass."""

    def new_empty(self, size):
        return super().new_empty(size).as_subclass(Tagged)

    def clone(self):
        return super().clone().as_subclass(Tagged)


def saved(data, **options):
    torch.save(data, file := io.BytesIO(), **options)
    return io.BytesIO(file.getvalue())


COPIES = {
    "deepcopy": copy.deepcopy,
    "save": lambda data: torch.load(saved(data), weights_only=False),
    "legacy": lambda data: torch.load(saved(data, _use_new_zipfile_serialization=False), weights_only=False),
    "pickle": lambda data: pickle.loads(pickle.dumps(data)),
    "copy": lambda data: [copy.copy(item) for item in data],
}
SOURCES = {
    "uploaded": lambda x: x,
    "pending": lambda x: x * 2,
    "transposed": lambda x: x.T * 2,
    "patched": lambda x: (x[1].fill_(3), x[3].mul_(2), x)[-1],
    "filled": torch.ones_like,
    "bfloat16": lambda x: x.bfloat16(),
    "complex": lambda x: torch.complex(x, -x),
}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("how", COPIES)
@same_as_cpu
def test_a_write_reaches_the_same_tensors(device, how, source):
    whole = SOURCES[source](randn(4, 4, seed=0).to(device))
    originals = [whole[1], whole, whole.T, whole[1:, ::2], whole[0, 0], whole[2].expand(3, 4), whole[:0]]
    originals += [whole.conj(), whole.as_subclass(Tagged)]
    copies = COPIES[how](originals)
    assert all(tensor.device == whole.device for tensor in copies) and type(copies[-1]) is Tagged
    copies[1].copy_(torch.arange(16).view(4, 4))
    layouts = [(tensor.stride(), tensor.storage_offset()) for tensor in copies[:7]]
    return [tensor.as_subclass(torch.Tensor).resolve_conj() for tensor in (*originals, *copies)], layouts


@pytest.mark.parametrize("how", ["deepcopy", "save"])
def test_a_dtype_with_no_typed_storage(how):
    whole = torch.arange(4).to(torch.uint16).to("xla")
    whole, part = COPIES[how]([whole, whole[2:]])
    whole[3] = 9
    assert (part.dtype, part.is_xla, part.tolist()) == (torch.uint16, True, [2, 9])


@pytest.mark.parametrize("how", ["deepcopy", "save"])
@same_as_cpu
def test_tied_weights_gradients_and_attributes(device, how):
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)).to(device)
    model[1].weight = model[0].weight
    leaf = torch.ones(3, device=device, requires_grad=True)
    leaf.grad, leaf.note = torch.full_like(leaf, 2), "kept"
    state, other = COPIES[how]([model.state_dict(), leaf])
    state["0.weight"].fill_(5)
    assert not model[0].weight.eq(5).any()
    return state["1.weight"], other.detach(), other.grad, other.requires_grad, other.is_leaf, other.note


@pytest.mark.parametrize("how", ["deepcopy", "save", "pickle"])
def test_a_copy_compiles_nothing_and_is_the_same_input(how):
    x = randn(5, 3).to("xla")
    with count_compiles() as compiles:
        other = COPIES[how](x)
        torch_xla.sync(wait=True)
    assert compiles.count == 0
    assert lazuli.runtime.stablehlo([other.exp()]) == lazuli.runtime.stablehlo([x.exp()])


def test_a_file_opens_without_lazuli(tmp_path):
    whole = torch.arange(6.0).to("xla")
    torch.save([whole, whole[2:]], tmp_path / "file")
    script = (
        "import sys, torch; whole, part = torch.load(sys.argv[1], map_location='cpu'); whole += 1\n"
        "assert part.tolist() == [3, 4, 5, 6] and 'lazuli' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "file"], check=True)


@pytest.mark.parametrize("device", [None, "cpu"])
def test_a_file_of_the_first_release_opens(device):
    """It has each tensor by itself, with the name of its device."""
    data = torch.load(TESTS / "saved/tensors_apart.pt", map_location=device)
    assert {tensor.device.type for tensor in data.values()} == {device or "xla"}
    assert data["whole"].tolist() == [[0, 1, 2], [3, 4, 5]] and data["row"].tolist() == [3, 4, 5]
    assert isinstance(data["weight"], nn.Parameter) and data["weight"].dtype == torch.bfloat16
