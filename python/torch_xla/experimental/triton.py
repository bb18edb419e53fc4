"""Triton kernels as custom calls. Its name raises when it is used."""

from torch_xla import _refusals

_refusals.refuse(globals(), "triton_call", _refusals.BUILDER)
