"""The meshes that are printed for Shardy. The `check_` functions run in a child with six devices."""

import re
import sys

import pytest
import torch
from support.devices import checks_of, run_checks

import torch_xla.distributed.spmd as xs
from lazuli import runtime
from lazuli.sharding import sharding_of

pytestmark = [pytest.mark.xdist_group(__name__), pytest.mark.backends("xla")]


def sharded(host, ids, shape, spec):
    return xs.ShardingSpec(xs.Mesh(ids, shape), spec).upload(host, "xla")


def meshes_of(*tensors):
    return re.findall(r"sdy.mesh @mesh\d+ = (.*)", runtime.stablehlo(list(tensors)))


def check_the_specs_of_one_mesh_share_it_and_so_propagate():
    host = torch.randn(6, 6)
    for ids in range(6), (4, 0, 5, 2, 1, 3):
        both, rows, columns = (
            sharded(host, ids, (3, 2), spec) for spec in [((0, 1), None), (0, None), (None, 1)]
        )
        product, doubled = rows * columns, both * 2
        (mesh,) = meshes_of(doubled, product)
        assert ("device_ids" in mesh) == (ids != range(6))
        assert sharding_of(product) == sharding_of(sharded(host, ids, (3, 2), (0, 1)))
        assert sharding_of(doubled) == sharding_of(both) and torch.equal(product.cpu(), host * host)


def check_a_step_may_mix_meshes():
    host = torch.randn(6, 6)
    grids = [(range(6), (3, 2)), (range(6), (2, 3)), ((4, 0, 5, 2, 1, 3), (2, 3))]
    a, b, c = (sharded(host, *grid, (0, 1)) for grid in grids)
    result = a @ b + c
    assert len(meshes_of(result)) == 3
    torch.testing.assert_close(result.cpu(), host @ host + host)


def check_splits_that_do_not_divide_enter_and_leave_a_step():
    for dtype in torch.float32, torch.bool, torch.complex64:
        host = torch.randint(2, (4, 5)).to(dtype)
        updated, marked = sharded(host, range(6), (3, 2), (0, 1)), host.to("xla").flip(0)
        xs.mark_sharding(marked, xs.Mesh(range(6), (3, 2)), (1, 0))
        updated.mul_(marked)
        assert (sharding_of(updated).parts, sharding_of(marked).parts) == ((3, 2), (2, 3))
        assert torch.equal(updated.cpu(), host * host.flip(0)) and torch.equal(marked.cpu(), host.flip(0))


CHECKS = checks_of(sys.modules[__name__])


@pytest.fixture(scope="module")
def outcomes():
    return run_checks(sys.modules[__name__], 6, CHECKS, XLA_USE_SPMD="1", LAZULI_PADDING="0")


@pytest.mark.parametrize("name", CHECKS)
def test_meshes(name, outcomes):
    assert not outcomes[name], outcomes[name]
