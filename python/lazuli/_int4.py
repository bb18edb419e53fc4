"""Tells the core how torch packs int4 weights on this processor, so that packed weights can be moved."""

import platform

import torch

from lazuli import _native


def install() -> None:
    """A block is four of torch's vectors. To pack a sample and look would start its threads."""
    capability = torch.backends.cpu.get_cpu_capability()
    has_neon = platform.machine() == "aarch64" and capability != "SVE256"
    block_cols = 64 if capability == "AVX512" else 16 if has_neon else 32
    _native.core().lz_runtime_set_int4_layout(block_cols, capability in ("AVX2", "AVX512"))
