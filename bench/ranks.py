#!/usr/bin/env python3
"""Time data-parallel training on ranks that have one core each, and how long a failure takes to end a job.

Every rank trains on a batch of its own: the `resnet18` workload, and a small Llama under FSDP2. The
contenders take turns, and each one's fastest round counts. Then four ranks shard a larger Llama, to see
what each holds.
"""

import argparse
import math
import multiprocessing
import os
import signal
import statistics
import tempfile
import time

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers import LlamaConfig, LlamaForCausalLM
from workloads import cifar_resnet18

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.xla_backend
import torch_xla.distributed.xla_multiprocessing as xmp

PARTS = ("resnet", "llama", "memory", "failures")
BATCH, LLAMA_ROWS, WARM_STEPS = 32, (4, 128), 4


def take_a_core(rank):
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cores[rank % len(cores)]])
    torch.set_num_threads(1)


def join_group(device, rank, size, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    backend = "xla" if device == "xla" else "gloo"
    dist.init_process_group(backend, init_method=f"file://{folder}/store", rank=rank, world_size=size)


def median_seconds(step, steps):
    seconds = []
    for _ in range(WARM_STEPS + steps):
        start = time.perf_counter()
        step()
        torch_xla.sync(wait=True)
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[WARM_STEPS:])


def train_resnet(rank, size, way, steps, folder, result):
    take_a_core(rank)
    device, layout = ("xla" if way.startswith("xla") else "cpu"), torch.contiguous_format
    if way == "gloo, channels-last":
        layout = torch.channels_last
    model = cifar_resnet18().to(device, memory_format=layout)
    if way != "xla":
        join_group(device, rank, size, folder)
        model = DistributedDataParallel(model, gradient_as_bucket_view=way.endswith("views"))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    images, labels = torch.randn(BATCH, 3, 32, 32), torch.randint(10, (BATCH,))

    def step():
        optimizer.zero_grad()
        F.cross_entropy(model(images.to(device, memory_format=layout)), labels.to(device)).backward()
        xm.optimizer_step(optimizer) if way == "xla" else optimizer.step()

    result[rank] = median_seconds(step, steps)
    if way != "xla":
        dist.barrier()


def sharded_llama(device, size, width, layers, rows):
    """The model, its optimizer and a step."""
    config = LlamaConfig(
        vocab_size=2048,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
        use_cache=False,
    )
    with torch.device("meta"):
        model, mesh = LlamaForCausalLM(config), init_device_mesh(device, (size,))
    for part in (*model.model.layers, model):
        fully_shard(part, mesh=mesh)
    model.to_empty(device=device)
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to(device)
    for parameter in model.parameters():
        local = parameter.detach().to_local()
        local.copy_(torch.randn(local.shape) / 50 + (local.dim() == 1))
    optimizer, tokens = torch.optim.AdamW(model.parameters(), 1e-4), torch.randint(2048, rows)

    def step():
        model(tokens.to(device), labels=tokens.to(device)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return model, optimizer, step


def train_llama(rank, size, way, steps, folder, result):
    take_a_core(rank)
    device = "xla" if way.startswith("xla") else "cpu"
    join_group(device, rank, size, folder)
    result[rank] = median_seconds(sharded_llama(device, size, 384, 6, LLAMA_ROWS)[-1], steps)
    dist.barrier()


def resident_bytes(field):
    with open("/proc/self/status") as lines:
        return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(field))


def hold_and_save(rank, size, way, steps, folder, result):
    """The process's growth over all the weights and moments: after a step, and at most during a save."""

    def train_and_save(width, layers):
        model, optimizer, step = sharded_llama("xla", size, width, layers, (1, 32))
        for _ in range(steps):
            step()
        torch_xla.sync(wait=True), dist.barrier()
        with_kept = resident_bytes("VmRSS")
        torch.xla.empty_cache()
        with open("/proc/self/clear_refs", "w") as control:
            control.write("5")  # Starts the peak anew.
        weights, moments = get_state_dict(model, optimizer)
        dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=f"{folder}/{width}")
        return 3 * sum(weight.nbytes for weight in model.parameters()), with_kept, resident_bytes("VmHWM")

    take_a_core(rank)
    join_group("xla", rank, size, folder)
    train_and_save(64, 1)  # So that the code is loaded.
    before = resident_bytes("VmRSS")
    whole, with_kept, peak = train_and_save(768, 24)
    result[rank], result[size + rank] = (with_kept - before) / whole, (peak - before) / whole


def run(function, way, size, steps):
    result = multiprocessing.Array("d", 2 * size)
    with tempfile.TemporaryDirectory() as folder:
        start = xmp.spawn if size > 1 and way.startswith("xla") else torch.multiprocessing.start_processes
        start(function, (size, way, steps, folder, result), size, start_method="fork")
    return list(result)


def compare(function, contenders, items, args):
    """Against the first contender."""
    rounds = [[run(function, *each, args.steps)[0] for each in contenders] for _ in range(args.rounds)]
    best = [min(seconds) for seconds in zip(*rounds, strict=True)]
    rates = [size * items / seconds for (_, size), seconds in zip(contenders, best, strict=True)]
    for (way, size), seconds, rate in zip(contenders, best, rates, strict=True):
        print(
            f"{way:22}{size} x 1 core  step {1e3 * seconds:7.1f} ms  "
            f"{rate:7.1f} a second  {rate / rates[0]:4.2f}"
        )


def fail(rank, is_killed, moment):
    xm.rendezvous("started")
    if rank == 1:
        moment.value = time.monotonic()
        if is_killed:
            os.kill(os.getpid(), signal.SIGKILL)
        raise RuntimeError("planned")
    xm.rendezvous("never")


def seconds_to_end(is_killed):
    moment = multiprocessing.Value("d")
    try:
        xmp.spawn(fail, (is_killed, moment), 3, start_method="fork")
    except (torch.multiprocessing.ProcessRaisedException, torch.multiprocessing.ProcessExitedException):
        return time.monotonic() - moment.value
    raise AssertionError("the job did not fail")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if not 2 <= args.ranks <= len(os.sched_getaffinity(0)) or args.steps < 1 or args.rounds < 1:
        parser.error("--ranks must be from 2 to the number of cores, and --steps and --rounds at least 1")
    if "resnet" in args.parts:
        print("ResNet-18, in images")
        ways = ("xla", "xla, DDP", "xla, DDP with views", "gloo", "gloo, channels-last")
        compare(train_resnet, [("xla", 1), *((way, args.ranks) for way in ways)], BATCH, args)
    if "llama" in args.parts:
        print("Llama, in tokens")
        compare(
            train_llama,
            [("gloo, FSDP2", args.ranks), ("xla, FSDP2", args.ranks)],
            math.prod(LLAMA_ROWS),
            args,
        )
    if "memory" in args.parts:
        shares = run(hold_and_save, "xla", 4, 2)
        print(
            f"Of the weights and moments, a rank of 4 holds {max(shares[4:]):.1%} at most, also while it "
            f"saves. With the free memory that it keeps for the next step, that is {max(shares[:4]):.1%}."
        )
    for is_killed, failure in enumerate(("raises", "is killed") if "failures" in args.parts else ()):
        print(f"A job ends {seconds_to_end(is_killed):.2f} s after a rank {failure}")


if __name__ == "__main__":
    main()
