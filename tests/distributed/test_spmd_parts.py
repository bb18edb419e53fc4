"""Reading and writing one device's part of a tensor. The `check_` functions run on four devices."""

import sys

import pytest
import torch
from support.devices import checks_of, run_checks

import torch_xla.debug.metrics as met
import torch_xla.runtime as xr
from lazuli import sharding
from lazuli.sharding import Sharding

pytestmark = [pytest.mark.xdist_group(__name__), pytest.mark.backends("xla")]

ROWS = Sharding((4, 1), (0, 1, 2, 3))
GRID = Sharding((2, 2), (3, 1, 0, 2))
PAIRS = Sharding((1, 2), (1, 0, 0, 1))
WHOLE = Sharding((1, 1), (0, 0, 0, 0))


def parts_of(host, split):
    return {device: host[split.indices(host.shape, device)] for device in range(4)}


def assert_parts(tensor, host):
    for device, part in parts_of(host, sharding.sharding_of(tensor)).items():
        assert torch.equal(sharding.read_shard(tensor, device), part)


def check_one_process_has_every_device():
    xr.use_spmd()
    assert sharding.local_devices() == [0, 1, 2, 3]
    assert [sharding.process_of(device) for device in range(4)] == [0] * 4
    with pytest.raises(IndexError, match="no device 4"):
        sharding.process_of(4)


def check_parts_come_back_in_any_layout_without_a_program():
    met.clear_all()
    for split in (ROWS, GRID, PAIRS, WHOLE):
        for dtype in (torch.float32, torch.int64, torch.bfloat16, torch.complex64):
            host = torch.arange(35).reshape(5, 7).to(dtype)  # ROWS leaves the last device nothing.
            for tensor in (
                torch.empty(5, 7, dtype=dtype, device="xla"),
                torch.empty_like(host.T, device="xla").contiguous().T,
            ):
                sharding.write_shards(tensor, split, parts_of(host, split))
                assert sharding.sharding_of(tensor) == split
                assert_parts(tensor, host)
                assert torch.equal(tensor.cpu(), host)
    assert met.metric_data("ExecuteTime") is None


def check_written_parts_keep_their_sharding_through_a_step():
    host = torch.arange(35.0).reshape(5, 7)
    tensor = torch.zeros(5, 7, device="xla")
    version = tensor._version
    sharding.write_shards(tensor, GRID, parts_of(host.double(), GRID))
    assert tensor._version > version
    assert sharding.sharding_of(tensor.mul_(2)) == GRID
    assert_parts(tensor, host * 2)


def check_only_the_named_device_is_read():
    tensor = torch.empty(2, 2, device="xla")
    sharding.write_shards(tensor, PAIRS, {device: torch.full((2, 1), float(device)) for device in range(4)})
    assert [sharding.read_shard(tensor, device)[0].item() for device in range(4)] == [0, 1, 2, 3]


def check_parts_of_views_constants_and_conjugates():
    host = torch.randn(8, 6, dtype=torch.complex64)
    tensor = torch.empty_like(host, device="xla")
    sharding.write_shards(tensor.conj(), ROWS, parts_of(host.conj(), ROWS))
    for view in (lambda t: t, torch.conj, lambda t: t.T, lambda t: t[4:, 1:], lambda t: t.conj().imag):
        assert_parts(view(tensor), view(host))
    sharding.write_shards(tensor[2:7], GRID, parts_of(host[:5], GRID))
    assert torch.equal(tensor.cpu(), torch.cat([host[:2], host[:5], host[7:]]))
    for shape in ((8, 6), (0, 6)):
        ones = torch.ones(shape, device="xla")
        sharding.shard(ones, ROWS)
        assert_parts(ones, torch.ones(shape))


def check_wrong_parts_are_refused():
    host = torch.zeros(8, 6)
    tensor, parts = host.to("xla"), parts_of(host, ROWS)
    with pytest.raises(ValueError, match=r"each of the devices \[0, 1, 2, 3\], but got \[0\]"):
        sharding.write_shards(tensor, ROWS, {0: parts[0]})
    with pytest.raises(ValueError, match=r"device 2 holds \[2, 6\] of \[8, 6\].*it is \[8, 6\] on cpu"):
        sharding.write_shards(tensor, ROWS, parts | {2: host})
    with pytest.raises(ValueError, match="does not fit 1 over 4"):
        sharding.write_shards(tensor[0], ROWS, parts)
    with pytest.raises(RuntimeError, match="equally many devices"):
        sharding.write_shards(tensor, Sharding((4, 1), (0, 0, 0, 1)), parts)
    with pytest.raises(ValueError, match="device 4 is not one of this process's"):
        sharding.read_shard(tensor, 4)


CHECKS = checks_of(sys.modules[__name__])


@pytest.fixture(scope="module")
def outcomes():
    return run_checks(sys.modules[__name__], 4, CHECKS)


@pytest.mark.parametrize("name", CHECKS)
def test_parts(name, outcomes):
    assert not outcomes[name], outcomes[name]
