"""Trains for 20,000 steps, and prints as JSON what the process gained over the last 18,000.

Each step has a new batch, new numbers and a new window, and some read, save or fall back.
"""

import ctypes
import gc
import io
import json
import os
import sys
import warnings
from pathlib import Path

import torch
from torch import nn

import lazuli.metrics
import torch_xla
import torch_xla.core.xla_model as xm


class Heap(ctypes.Structure):
    """glibc's struct mallinfo2."""

    _fields_ = (("counts", ctypes.c_size_t * 10),)
    MAPPED_BYTES, USED_BYTES = 4, 7


def measure():
    torch_xla.sync(wait=True)
    gc.collect()
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = Heap
    heap = mallinfo2().counts
    return {
        "allocated_bytes": heap[Heap.MAPPED_BYTES] + heap[Heap.USED_BYTES],
        "resident_bytes": int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE"),
        "python_objects": sys.getallocatedblocks(),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "threads": len(os.listdir("/proc/self/task")),
        "compiles": lazuli.metrics.counters()["UncachedCompile"],
    }


def train(model, optimizer, recent_losses, steps):
    for step in steps:
        optimizer.param_groups[0]["lr"] = 1e-2 / (1 + step / 1000)
        labels = torch.randint(2, (8,))
        images = torch.randn(8, 1, 8, 8) + labels.view(8, 1, 1, 1)
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images.to("xla")), labels.to("xla"))
        loss.backward()
        optimizer.step()
        recent_losses[step % 100] = loss.detach()
        torch_xla.sync()
        if step % 10 == 0:
            assert loss.item() >= 0
        if step % 100 == 99:
            torch.histogram(recent_losses, 2)
            xm.save(model.state_dict(), io.BytesIO())


def main():
    warnings.simplefilter("ignore", lazuli.FallbackWarning)
    torch.set_num_threads(1)  # Idle OpenMP threads spin, which slows a busy machine.
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.Dropout(0.1), nn.Flatten(), nn.Linear(144, 2)).to("xla")
    optimizer, recent_losses = torch.optim.Adam(model.parameters()), torch.zeros(100).to("xla")
    train(model, optimizer, recent_losses, range(2000))
    before = measure()
    train(model, optimizer, recent_losses, range(2000, 20000))
    growth = {name: value - before[name] for name, value in measure().items()}
    print(json.dumps({"loss": recent_losses.cpu().mean().item(), **growth}))


if __name__ == "__main__":
    main()
