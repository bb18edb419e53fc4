"""Composite operations in an export. Its name raises when it is used."""

from torch_xla import _refusals

_refusals.refuse(
    globals(),
    "StableHLOCompositeBuilder",
    "an export has only plain StableHLO. Leave out the marks, and the same region is exported inline",
)
