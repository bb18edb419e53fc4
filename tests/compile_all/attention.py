"""Attention with its gradients, in each form that a GPU gives it."""

import dataclasses
import functools

import torch
from support.attention import CASES

import torch_xla


def _attend(case, layers=1):
    kept = [case.results(*case.tensors()) for _ in range(layers)]  # noqa: F841  Or it would not be computed.
    torch_xla.sync(wait=True)


def _in_two_steps(case):
    kept = case.results(*case.tensors(), between=torch_xla.sync)  # noqa: F841
    torch_xla.sync(wait=True)


def _infer(case):
    q, k, v, _, mask = case.tensors()
    with torch.no_grad():
        kept = case.forward(q, k, v, mask)  # noqa: F841
    torch_xla.sync(wait=True)


def _deterministically(case):
    """Two equal calls, since XLA treats the second in another way."""
    torch.use_deterministic_algorithms(True)
    try:
        _attend(case, layers=2)
    finally:
        torch.use_deterministic_algorithms(False)


def _at_changing_lengths(case):
    """The third program is padded."""
    for less in 9, 5, 2:
        _attend(dataclasses.replace(case, queries=case.queries - less, keys=case.keys - 2 * less))


def _by_the_operator():
    """Only a GPU's attention is routed to it, but a script may call it anywhere."""
    x = torch.randn(1, 2, 8, 8, dtype=torch.bfloat16).to("xla").requires_grad_()
    torch.ops.aten._scaled_dot_product_efficient_attention(x, x, x, None, True, 0.1)[0].sum().backward()
    torch_xla.sync(wait=True)


def tasks():
    found = {name: functools.partial(_attend, case) for name, case in CASES.items()}
    found["by the memory-efficient operator"] = _by_the_operator
    for how, run, names in (
        ("in two steps", _in_two_steps, ["lowest float", "dropout with a mask"]),
        ("without gradients", _infer, ["repeated", "cached keys", "very low with half a tile"]),
        ("at changing lengths", _at_changing_lengths, ["plain", "grouped", "repeated", "dropout"]),
        ("deterministically", _deterministically, ["grouped", "dropout with a mask"]),
    ):
        found |= {f"{name}, {how}": functools.partial(run, CASES[name]) for name in names}
    return {f"attention {name}": task for name, task in found.items()}
