"""A storage's own methods do what they do on the CPU."""

import copy
import io
import pickle

import pytest
import torch
from support.harness import same_as_cpu
from torch import UntypedStorage

import torch_xla

pytestmark = pytest.mark.backends("executor", "xla")


def numbers(device):
    return torch.tensor([1, 2, 3, 4], dtype=torch.int32).to(device) * 1000


def as_ints(storage):
    return torch.empty(0, dtype=torch.int32, device=storage.device).set_(storage)


def reloaded(data):
    torch.save(data, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.filterwarnings("ignore:TypedStorage")
@same_as_cpu
def test_reading(device):
    whole = numbers(device).untyped_storage()
    part = whole[4:13]
    parts = [whole, part, part[1:][:-2], whole[-3:99], whole[5:5], whole[9:2], part.cpu()]
    parts += [copy.deepcopy(part), pickle.loads(pickle.dumps(as_ints(part[:8]))), reloaded(part).untyped()]
    assert part.device == whole.device and part.data_ptr() == whole.data_ptr() + 4
    return [each.tolist() for each in parts], part[1], whole[-4], reloaded(as_ints(whole[4:12]))


@same_as_cpu
def test_a_slice_shares_its_bytes(device):
    x = numbers(device)
    whole = x.untyped_storage()
    middle, kept = whole[4:12], whole[4:12].clone()
    middle[0] = 7
    middle[4:6].fill_(1)
    whole[12:].copy_(middle[:4])
    torch_xla.sync()
    as_ints(middle).mul_(2)
    x[2] += 5
    whole[:4].byteswap(torch.int16)
    return x, as_ints(middle) + 1, as_ints(middle[4:]).unique(), kept.tolist()


@same_as_cpu
def test_a_slice_outlives_its_tensor(device):
    return numbers(device).untyped_storage()[2:][2:9].tolist()


@same_as_cpu
def test_making_and_moving(device):
    made = [UntypedStorage([1, 2], device=device), UntypedStorage(3, device=device).fill_(9)]
    made += [UntypedStorage(device=device), UntypedStorage([5, 6]).to(device=torch.device(device))]
    assert {storage.device.type for storage in made} == {device}
    return [storage.tolist() for storage in made]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda whole: whole[16], IndexError, "out of range"),
        (lambda whole: whole[::2], RuntimeError, "step"),
        (lambda whole: whole.__delitem__(0), TypeError, "deleted"),
        (lambda whole: whole[4:8].resize_(8), RuntimeError, "not resizable"),
        (lambda whole: as_ints(whole[4:8]).resize_(2), RuntimeError, "not resizable"),
        (lambda whole: as_ints(whole).set_(whole[4:8], 0, [2]), RuntimeError, "not resizable"),
        (lambda whole: as_ints(whole[2:6]) + 1, RuntimeError, "not aligned"),
        (lambda whole: UntypedStorage(-1, device="xla"), RuntimeError, "negative"),
    ],
)
def test_what_is_refused_changes_nothing(call, error, message):
    x = numbers("xla")
    with pytest.raises(error, match=message):
        call(x.untyped_storage())
    assert x.tolist() == [1000, 2000, 3000, 4000]


def test_a_slice_of_a_freed_storage_raises():
    whole = numbers("xla").untyped_storage()
    part = whole[4:8]
    whole.resize_(0)
    with pytest.raises(RuntimeError, match="its storage has 0"):
        part.tolist()
