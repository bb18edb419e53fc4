"""The devices' random streams. A seed gives them all the same one, and without a seed each has its own."""

import contextlib
import os
import secrets
from collections.abc import Iterator

import torch

from lazuli import _native, runtime
from lazuli.ranks import place

# The first device's seed, while it is one that nobody chose.
_unchosen_seed: int | None = None
_unchosen_cpu_seed: int | None = None


def _seed_apart(seed: int) -> None:
    global _unchosen_seed
    _unchosen_seed = seed
    runtime.manual_seed(seed, apart=True)


def _part_from_parent() -> None:
    if runtime.default_generator(0).initial_seed() == _unchosen_seed:
        _seed_apart(secrets.randbits(64))


def start(is_chosen: bool) -> None:
    """Takes over the CPU's seed."""
    global _unchosen_cpu_seed
    _unchosen_cpu_seed = None if is_chosen else torch.initial_seed()
    (runtime.manual_seed if is_chosen else _seed_apart)(torch.initial_seed())
    os.register_at_fork(after_in_child=_part_from_parent)


def share_unchosen(seed: int) -> None:
    """For processes that must draw the same numbers. It leaves alone a stream that the user has seeded."""
    if runtime.default_generator(0).initial_seed() == _unchosen_seed:
        _seed_apart(seed)
    if torch.initial_seed() == _unchosen_cpu_seed:
        torch.default_generator.manual_seed(seed)


def _own_device() -> int | None:
    """A thread that is a rank has one device, and any other caller has them all."""
    return runtime.current_device() if place.replica.place else None


def seed_own(seed: int) -> None:
    global _unchosen_seed
    if seed == _unchosen_seed:
        _unchosen_seed = None
    runtime.manual_seed(seed, _own_device())


@contextlib.contextmanager
def forked() -> Iterator[None]:
    """Puts the caller's streams back afterwards. Does not start the runtime."""
    index = _own_device()
    saved = _native.call("save_streams")
    try:
        yield
    finally:
        _native.call("restore_streams", saved, -1 if index is None else index)
