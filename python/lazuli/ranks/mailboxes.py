"""Shared memory through which the ranks of one host pass large tensors. Loopback costs twice the time."""

import contextlib
import json
import mmap
import os
import secrets
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor

# Each of a mailbox's two halves. Ranks fill them in turn, so one can be written while the other is read.
_HALF_BYTES = 8 << 20


def _neighbourhood(host: int) -> str:
    """Equal for processes that can find each other under /proc."""
    return f"{host} {Path('/proc/sys/kernel/random/boot_id').read_text()} {os.readlink('/proc/self/ns/pid')}"


def _open(pid: int, descriptor: int, token: str) -> mmap.mmap | None:
    with open(f"/proc/{pid}/fd/{descriptor}", "r+b") as file:
        pages = mmap.mmap(file.fileno(), 2 * _HALF_BYTES)
    return pages if pages[: len(token)] == token.encode() else None


class Mailboxes:
    """One for each member of a group. It writes only its own."""

    def __init__(self, pages: list[mmap.mmap], position: int, barrier: Callable[[], None]) -> None:
        self._pages, self._position, self._barrier = pages, position, barrier
        self._turn = 0

    @classmethod
    def connect(
        cls, host: int, position: int, exchange: Callable[[bytes], list[bytes]], barrier: Callable[[], None]
    ) -> "Mailboxes | None":
        """None, for all members alike, unless each can reach every other's."""
        with contextlib.ExitStack() as cleanup:
            mine: list[object] = []
            found: list[mmap.mmap | None] = []
            with contextlib.suppress(OSError):  # A sandbox may forbid any of this.
                # A file with no name is never left behind, and does not count against /dev/shm.
                descriptor, token = os.memfd_create("lazuli-mailbox"), secrets.token_hex()
                cleanup.callback(os.close, descriptor)
                os.posix_fallocate(descriptor, 0, 2 * _HALF_BYTES)
                os.write(descriptor, token.encode())
                mine = [_neighbourhood(host), os.getpid(), descriptor, token]
            offers = [json.loads(offer) for offer in exchange(json.dumps(mine).encode())]
            with contextlib.suppress(OSError):
                if mine and all(offer[:1] == mine[:1] for offer in offers):
                    found = [_open(*offer[1:]) for offer in offers]
            pages = [each for each in found if each is not None]
            are_all_open = all(exchange(b"open" * (len(pages) == len(offers))))
        return cls(pages, position, barrier) if are_all_open else None

    def share(self, rows: Tensor) -> Iterator[tuple[slice, list[Tensor]]]:
        """Takes one row for all members, or one for each. Gives what each has for this one, in pieces.

        A piece is valid until the next is asked for.
        """
        is_for_all, width = len(rows) == 1, _HALF_BYTES // rows.itemsize // len(rows)
        own = 0 if is_for_all else self._position
        for start in range(0, rows.size(1), width):
            piece, self._turn = rows[:, start : start + width], 1 - self._turn
            boxes = [
                torch.frombuffer(
                    pages, dtype=rows.dtype, count=piece.numel(), offset=self._turn * _HALF_BYTES
                ).view(piece.shape)
                for pages in self._pages
            ]
            for row in range(len(rows)):
                if is_for_all or row != own:
                    boxes[self._position][row].copy_(piece[row])
            self._barrier()
            boxes[self._position] = piece
            yield slice(start, start + width), [box[own] for box in boxes]
