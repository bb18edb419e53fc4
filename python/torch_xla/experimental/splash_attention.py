"""A Pallas kernel. Its names raise when they are used."""

from torch_xla import _refusals

_refusals.refuse(globals(), "SplashAttentionConfig splash_attention", _refusals.PALLAS)
