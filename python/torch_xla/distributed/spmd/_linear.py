"""PyTorch/XLA's forms of `nn.Linear`. Here they are `F.linear`, which merges the leading dimensions."""

import torch
import torch.nn.functional as F


class XLAPatchedLinear:
    apply = staticmethod(F.linear)


def xla_patched_nn_linear_forward(m: torch.nn.Linear, input: torch.Tensor) -> torch.Tensor:
    return F.linear(input, m.weight, m.bias)


def apply_xla_patch_to_nn_linear(module: torch.nn.Module) -> torch.nn.Module:
    """The module as it is, since its layers already compute that."""
    return module
