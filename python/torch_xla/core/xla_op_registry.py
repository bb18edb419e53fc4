"""Operators written with `xla_builder`. Its names raise when they are used."""

from torch_xla import _refusals

_refusals.refuse(globals(), "Op register", _refusals.BUILDER)
