"""Moving nested data to and from the device, and xm.save."""

import collections
import dataclasses
import gc
import io
import os
import subprocess
import sys
import threading
import weakref

import pytest
import torch
from support.harness import count_compiles
from torch import nn

import torch_xla.core.xla_model as xm

Pair = collections.namedtuple("Pair", "image label")


@dataclasses.dataclass(frozen=True)
class Record:
    value: torch.Tensor
    name: str = "record"


@dataclasses.dataclass(slots=True)
class Slotted:
    value: torch.Tensor


class Image(torch.Tensor):
    pass


CONTAINERS = {
    "list": (lambda t: [1, [t]], lambda c: c[1][0]),
    "tuple": (lambda t: ("text", t), lambda c: c[1]),
    "namedtuple": (lambda t: Pair(t, None), lambda c: c.image),
    "defaultdict": (lambda t: collections.defaultdict(list, key=t), lambda c: c["key"]),
    "UserDict": (lambda t: collections.UserDict(key=t), lambda c: c["key"]),
    "frozen dataclass": (Record, lambda c: c.value),
    "slots": (Slotted, lambda c: c.value),
    "PackedSequence": (lambda t: nn.utils.rnn.pack_sequence([t]), lambda c: c.data),
}


@pytest.mark.parametrize("kind", CONTAINERS)
def test_containers_go_there_and_back(kind):
    pack, unpack = CONTAINERS[kind]
    original = pack(torch.arange(3.0))
    there = xm.send_cpu_data_to_device(original, "xla")
    back = xm._maybe_convert_to_cpu(there)
    assert type(there) is type(back) is type(original)
    assert [unpack(c).device.type for c in (original, there, back)] == ["cpu", "xla", "cpu"]
    assert unpack(back).tolist() == [0, 1, 2]
    assert xm._maybe_convert_to_cpu(there, convert=False) is there


def test_sending_keeps_classes_identity_and_what_is_no_tensor():
    image, weight, other = torch.ones(2).as_subclass(Image), nn.Parameter(torch.ones(2)), [{"a": object()}]
    image.caption = "a cat"
    sent = xm.send_cpu_data_to_device([image, weight, weight, other], "xla")
    assert (type(sent[0]), sent[0].caption, sent[0].is_xla) == (Image, "a cat", True)
    assert type(sent[1]) is nn.Parameter and sent[1].is_leaf and sent[1].requires_grad
    assert sent[1] is sent[2] and sent[3] is other


def test_a_bare_tensor_comes_back_in_a_list():
    (sent,) = xm.send_cpu_data_to_device(torch.ones(2), "xla")
    assert sent.is_xla and sent.shape == (2,)


def test_sent_tensors_are_freed_without_the_garbage_collector():
    gc.disable()
    try:
        sent = weakref.ref(xm.send_cpu_data_to_device([torch.ones(2)], "xla")[0])
        assert sent() is None
    finally:
        gc.enable()


def views(device):
    base = torch.arange(12.0).reshape(3, 4).to(device) * 2
    waves = torch.tensor([1 + 2j, 3 - 1j]).to(device)
    return {
        "row": base[1],
        "base": base,
        "transposed": base.t(),
        "expanded": base[:1].expand(2, 4),
        "bits": (base + 1).view(torch.int32),
        "conjugated": waves.conj(),
        "negated": (waves * 2).conj().imag,
        "mask": torch.tensor([True, False]).to(device),
        "empty": torch.empty(0, 3, device=device),
        "scalar": torch.tensor(1.5, dtype=torch.bfloat16).to(device),
    }


def saved_and_loaded(data, **options):
    file = io.BytesIO()
    xm.save(data, file)
    return torch.load(io.BytesIO(file.getvalue()), **options)


@pytest.mark.parametrize("to_host", [saved_and_loaded, xm._maybe_convert_to_cpu])
def test_views_keep_their_layout_and_still_share(to_host):
    actual, expected = to_host(views("xla")), views("cpu")
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_stride=True)
    for tensors in actual, expected:
        tensors["base"].add_(1)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_saving_compiles_nothing_and_leaves_pending_work_right():
    weight = torch.arange(30.0).reshape(2, 3, 5).to("xla")
    with count_compiles() as compiles:
        saved_and_loaded([weight, weight[1]])
    assert compiles.count == 0
    pending = weight * 4
    weight.sub_(2)
    assert saved_and_loaded(weight)[0, 0].tolist() == [-2, -1, 0, 1, 2]
    assert pending[0, 0].tolist() == [0, 4, 8, 12, 16]


OPEN_WITHOUT_LAZULI = """
import sys, torch
sys.modules["lazuli"] = sys.modules["torch_xla"] = None
state = torch.load(sys.argv[1])
assert state["0.weight"].data_ptr() == state["1.weight"].data_ptr() and state._metadata
model, optimizer = torch.load(sys.argv[2], weights_only=False)
assert model[0].weight is model[1].weight is optimizer.param_groups[0]["params"][0]
assert type(model[0].weight) is torch.nn.Parameter and model[0].weight.requires_grad
assert optimizer.state[model[0].weight]["momentum_buffer"].tolist() == [[1, 1], [1, 1]]
print(state["0.weight"].tolist(), model[0].weight.tolist())
"""


def test_the_file_opens_without_lazuli(tmp_path):
    model = nn.Sequential(
        nn.Embedding.from_pretrained(torch.eye(2), freeze=False), nn.Linear(2, 2, bias=False)
    )
    model[1].weight = model[0].weight
    optimizer = torch.optim.SGD(model.to("xla").parameters(), lr=0.5, momentum=0.9)
    model[0].weight.grad = torch.ones(2, 2).to("xla")
    optimizer.step()
    xm.save(model.state_dict(), str(tmp_path / "state.pt"))
    xm.save((model, optimizer), tmp_path / "whole.pt")
    assert model[0].weight.is_xla
    command = [sys.executable, "-c", OPEN_WITHOUT_LAZULI, tmp_path / "state.pt", tmp_path / "whole.pt"]
    weights = [[0.5, -0.5], [-0.5, 0.5]]
    assert subprocess.check_output(command, text=True, timeout=120) == f"{weights} {weights}\n"


def test_a_failed_save_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "model.pt"
    xm.save("old", path)
    for target in path, tmp_path / "new.pt":
        with pytest.raises(TypeError, match="cannot pickle"):
            xm.save([torch.ones(2).to("xla"), threading.Lock()], target)
    assert (list(tmp_path.iterdir()), torch.load(path)) == ([path], "old")
    with pytest.raises(FileNotFoundError, match="absent does not exist"):
        xm.save("new", tmp_path / "absent" / "model.pt")
    with pytest.raises(IsADirectoryError):
        xm.save("new", tmp_path)


def test_saving_keeps_links_and_permissions(tmp_path):
    path, link = tmp_path / "model.pt", tmp_path / "latest.pt"
    xm.save("old", path)
    path.chmod(0o640)
    link.symlink_to(path)
    xm.save("new", link)
    assert (link.is_symlink(), torch.load(path), path.stat().st_mode & 0o777) == (True, "new", 0o640)


def test_saving_to_a_pipe_writes_into_it(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        xm.save("data", pipe)
        assert pipe.is_fifo() and torch.load(io.BytesIO(reader.read())) == "data"
