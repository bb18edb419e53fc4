"""An output may take the buffer of an input that is dead."""

import pytest
import torch
from support.harness import randn

import torch_xla

pytestmark = pytest.mark.backends("executor")


def decode(caches, device):
    kept = []
    for step in range(12):
        new = randn(4, 2, 1 + step % 3 * 40, 32, seed=step).to(device)
        caches = [torch.cat([cache, new * layer], -2) for layer, cache in enumerate(caches)]
        if step % 2:
            order = torch.tensor([step % 4, 0, 3, 3], device=device)
            caches = [cache.index_select(0, order) for cache in caches]
        if step % 5 == 0:
            kept.append(caches[1])
        torch_xla.sync()
    return [x.cpu() for x in caches + kept]


def test_caches_that_grow_and_are_reordered():
    caches = [randn(4, 2, 200, 32) for _ in range(4)]
    actual = decode([cache.to("xla") for cache in caches], "xla")
    assert all(map(torch.equal, actual, decode(caches, "cpu")))


def test_a_failed_step_keeps_what_it_would_have_replaced():
    first, second = randn(300, 200), randn(300, 200)
    a, b = first.to("xla"), second.to("xla")
    rows = torch.tensor([0] * 299 + [300]).to("xla")
    torch_xla.sync()
    picked = a.index_select(0, rows)
    a.copy_(b.flip(0))
    b.copy_(picked)
    with pytest.raises((IndexError, RuntimeError), match="index"):
        picked.cpu()
    assert torch.equal(a.cpu(), first)
    assert torch.equal(b.cpu(), second)
