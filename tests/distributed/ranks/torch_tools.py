"""Checks that PyTorch's own tools for several ranks run unmodified, and train as one CPU does."""

import functools
import pathlib
import sys

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from support import jobs
from support.harness import no_fallback
from torch import nn
from torch.distributed import fsdp, pipelining
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_module,
    distribute_tensor,
    parallel,
)
from torch.nn.parallel import DistributedDataParallel

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.xla_multiprocessing as xmp
import torch_xla.runtime as xr

FOLDER = pathlib.Path(sys.argv[1])
same = functools.partial(torch.testing.assert_close, check_device=False)


@functools.cache
def line():
    """Of all ranks."""
    return init_device_mesh("xla", (xr.world_size(),))


@functools.cache
def grid():
    return init_device_mesh("xla", (dist.get_world_size() // 2, 2), mesh_dim_names=("data", "model"))


def whole_state(model):
    return states.get_model_state_dict(model, options=states.StateDictOptions(full_state_dict=True))


def sharded(model, **options):
    for part in (model[0], model[3], model):
        fully_shard(part, **options)
    return model


def check_dtensors():
    whole, rank, size = jobs.seeded(5, 8, seed=0), dist.get_rank(), dist.get_world_size()
    rows = distribute_tensor(whole + rank, line(), [Shard(0)], src_data_rank=1)
    assert type(rows) is DTensor and rows.to_local().is_xla
    same(rows.full_tensor(), whole + 1)
    same(rows.redistribute(placements=[Shard(1)]).to_local(), (whole + 1).chunk(size, 1)[rank])
    same((rows.t() @ rows).full_tensor(), (whole + 1).t() @ (whole + 1))
    partial = DTensor.from_local(whole.to("xla"), line(), [Partial("avg")])
    same(partial.redistribute(placements=[Shard(1)]).full_tensor(), whole)
    tiles = distribute_tensor(whole, grid(), [Shard(1), Shard(0)], src_data_rank=None)
    same((tiles.sum().full_tensor(), tiles.softmax(0).full_tensor()), (whole.sum(), whole.softmax(0)))
    assert type(distribute_module(nn.Linear(2, 2), line()).weight) is DTensor


def check_dtensors_draw_apart_in_shards_and_alike_in_replicas():
    for placement, distinct in [(Shard(0), dist.get_world_size()), (Replicate(), 1)]:
        drawn = torch.distributed.tensor.randn(8, 3, device_mesh=line(), placements=[placement])
        assert len(xm.all_gather(drawn.to_local()[None]).cpu().unique(dim=0)) == distinct


def check_functional_collectives():
    rank, size, world = dist.get_rank(), dist.get_world_size(), dist.group.WORLD
    everyone = [jobs.seeded(size, 2, seed=other) for other in range(size)]

    def use_all(x):
        return (
            funcol.all_reduce(x, "sum", world) + 1,
            funcol.all_gather_tensor(x, 1, world) + 1,
            funcol.reduce_scatter_tensor(x, "avg", 0, world) + 1,
            funcol.all_to_all_single(x, None, None, world) + 1,
            funcol.broadcast(x, 1, world) + 1,
            funcol.all_reduce_coalesced([x, x[0]], "max", world)[1] + 1,
        )

    stacked = torch.stack(everyone)
    expected = (stacked.sum(0), torch.cat(everyone, 1), stacked.mean(0)[rank, None], stacked[:, rank])
    expected = [x + 1 for x in (*expected, everyone[1], stacked.amax(0)[0])]
    compiled = torch.compile(use_all, backend="openxla", fullgraph=True)
    for form in (use_all, compiled, torch_xla.compile(use_all, full_graph=True)):
        with no_fallback():
            same(list(form(everyone[rank].to("xla"))), expected)


def check_fully_shard_trains_as_one_cpu():
    for options in ({}, {"mesh": line(), "reshard_after_forward": False}, {"mesh": grid()}):
        with no_fallback():
            model = jobs.train(sharded(jobs.make_model(), **options), jobs.own_batches())
        assert model[0].weight.to_local().is_xla
        jobs.assert_as_on_one_cpu(whole_state(model))


def check_fully_shard_with_adam_clipping_and_accumulation_in_one_graph():
    def train(model, rank, size, in_one_graph):
        optimizer, device = torch.optim.AdamW(model.parameters(), 0.01), model[0].weight.device

        @in_one_graph
        def step(images, labels):
            for last, half in enumerate(zip(images.chunk(2), labels.chunk(2), strict=True)):
                getattr(model, "set_requires_gradient_sync", bool)(bool(last))
                F.cross_entropy(model(half[0]), half[1]).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            xm.optimizer_step(optimizer) if device.type == "xla" else optimizer.step()
            optimizer.zero_grad()

        for number in range(jobs.STEPS):
            step(*(x.to(device) for x in jobs.batch(number, rank, size)))
        return model

    with no_fallback():
        model = sharded(jobs.make_model())
        train(
            model,
            dist.get_rank(),
            dist.get_world_size(),
            functools.partial(torch_xla.compile, full_graph=True),
        )
    same(whole_state(model), dict(train(jobs.make_model(), 0, 1, lambda step: step).state_dict()))


def check_fully_shard_from_meta_in_bfloat16_and_with_offload():
    model = jobs.make_model().to("meta")
    policy = fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    sharded(model, mp_policy=policy).to_empty(device="xla")
    options = states.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    states.set_model_state_dict(
        model, jobs.make_model().state_dict() if dist.get_rank() == 0 else {}, options=options
    )
    same(whole_state(model), dict(jobs.make_model().state_dict()))
    expected = jobs.train(jobs.make_model(), [jobs.batch(0)]).state_dict()
    same(whole_state(jobs.train(model, jobs.own_batches([0]))), dict(expected), atol=4e-3, rtol=0)
    offloaded = sharded(jobs.make_model(), offload_policy=fsdp.CPUOffloadPolicy(pin_memory=False))
    batches = [(images.to("xla"), labels.to("xla")) for images, labels in jobs.own_batches()]
    optimizer = jobs.make_optimizer(offloaded)
    for images, labels in batches:
        optimizer.zero_grad(), F.cross_entropy(offloaded(images), labels).backward(), optimizer.step()
    jobs.assert_as_on_one_cpu(whole_state(offloaded))


def check_fsdp_trains_as_one_cpu():
    policy = fsdp.wrap.ModuleWrapPolicy({nn.Linear})
    for options in ({}, {"use_orig_params": True, "sharding_strategy": fsdp.ShardingStrategy.SHARD_GRAD_OP}):
        model = jobs.make_model(seed=dist.get_rank())
        with no_fallback():
            wrapped = fsdp.FullyShardedDataParallel(
                model,
                auto_wrap_policy=policy,
                device_id=dist.get_rank(),
                sync_module_states=True,
                **options,
            )
            torch_xla.compile(jobs.train, full_graph=bool(options))(wrapped, jobs.own_batches())
        jobs.assert_as_on_one_cpu(wrapped.state_dict())


def make_mlp():
    layers = nn.Flatten(), nn.Linear(32, 12), nn.Tanh(), nn.Linear(12, 8), nn.LayerNorm(8), nn.Linear(8, 5)
    return jobs.fill(nn.Sequential(*layers))


def in_parallel(mesh):
    plan = {"1": parallel.ColwiseParallel(), "3": parallel.RowwiseParallel()}
    return parallel.parallelize_module(make_mlp().to("xla"), mesh, plan)


def check_tensor_parallelism_trains_as_one_cpu():
    with no_fallback():
        model = jobs.train(in_parallel(line()), map(jobs.batch, range(jobs.STEPS)))
    jobs.assert_as_on_one_cpu(whole_state(model), make_mlp())


def check_sequence_and_loss_parallelism_give_the_cpus_gradients():
    def make_stack():
        return jobs.fill(nn.Sequential(nn.Embedding(16, 8), nn.RMSNorm(8), nn.Linear(8, 16)))

    plan = {
        "0": parallel.RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "1": parallel.SequenceParallel(),
        "2": parallel.ColwiseParallel(input_layouts=Shard(1), use_local_output=False),
    }
    model, whole = parallel.parallelize_module(make_stack().to("xla"), line(), plan), make_stack()
    tokens = torch.arange(16).view(2, 8) * 7 % 16
    F.cross_entropy(whole(tokens).flatten(0, 1), tokens.flatten()).backward()
    with no_fallback(), parallel.loss_parallel():
        F.cross_entropy(model(tokens.to("xla")).flatten(0, 1), tokens.flatten().to("xla")).backward()
    same([p.grad.full_tensor() for p in model.parameters()], [p.grad for p in whole.parameters()])


def check_two_dimensions_train_as_one_cpu_also_compiled():
    rows = grid()["data"]
    batches = [jobs.batch(step, rows.get_local_rank(), rows.size()) for step in range(jobs.STEPS)]
    for is_compiled in (False, True):
        model = fully_shard(in_parallel(grid()["model"]), mesh=rows)
        if is_compiled:
            model.forward = torch.compile(model.forward, backend="openxla", fullgraph=True)
        with no_fallback():
            jobs.train(model, batches)
        jobs.assert_as_on_one_cpu(whole_state(model), make_mlp())


def check_pipelines_train_as_one_cpu():
    rank, size = dist.get_rank(), dist.get_world_size()

    def make_chain():
        hidden = (nn.Sequential(nn.Linear(6, 6), nn.Tanh()) for _ in range(2 * size - 2))
        return jobs.fill(
            nn.Sequential(nn.Sequential(nn.Flatten(), nn.Linear(32, 6)), *hidden, nn.Linear(6, 5))
        )

    for schedule, per_rank in [
        (pipelining.ScheduleGPipe, 1),
        (pipelining.Schedule1F1B, 1),
        (pipelining.ScheduleInterleaved1F1B, 2),
    ]:
        chain, count, device = make_chain().to("xla"), per_rank * size, torch.device("xla:0")
        length = len(chain) // count
        parts = {index: chain[index * length : (index + 1) * length] for index in range(rank, count, size)}
        stages = [pipelining.PipelineStage(part, index, count, device) for index, part in parts.items()]
        runner = schedule(stages if per_rank > 1 else stages[0], 4, loss_fn=F.cross_entropy)
        optimizer = jobs.make_optimizer(nn.ModuleList(parts.values()))
        for images, labels in map(jobs.batch, range(jobs.STEPS)):
            optimizer.zero_grad()
            runner.step(
                *[images.to(device)] * (rank == 0), target=labels.to(device) if rank == size - 1 else None
            )
            optimizer.step()
        expected = jobs.train(make_chain(), map(jobs.batch, range(jobs.STEPS))).state_dict()
        for part in parts.values():
            same(dict(part.state_dict()), {name: expected[name] for name in part.state_dict()})


def check_ddp_with_a_hook_torchs_zero_and_torch_compile():
    model = DistributedDataParallel(jobs.make_model().to("xla"))
    model.register_comm_hook(None, default_hooks.allreduce_hook)
    options = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01}
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, **options)
    jobs.train(torch.compile(model, backend="openxla"), jobs.own_batches(), optimizer=optimizer)
    jobs.assert_as_on_one_cpu(model.module.state_dict())


def check_images_keep_their_values_and_strides_across_a_collective():
    def train(model, layout, batches, update):
        batches = [(images.to(memory_format=layout), labels) for images, labels in batches]
        seen = []
        model[2].register_forward_hook(lambda module, inputs, output: seen.append(output))
        jobs.train(model.to(memory_format=layout), batches, update)
        return seen[-1].detach()

    def make_convnet():
        layers = nn.Conv2d(2, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 4, 1), nn.MaxPool2d(2), nn.Flatten()
        return jobs.fill(nn.Sequential(*layers, nn.Linear(16, 5)))

    for layout in (torch.contiguous_format, torch.channels_last):
        model, whole = make_convnet().to("xla"), make_convnet()
        model[3].register_forward_hook(lambda *_: dist.all_reduce(torch.ones(1, device="xla")))
        image = train(model, layout, jobs.own_batches(), xm.optimizer_step)
        expected = train(
            whole, layout, map(jobs.batch, range(jobs.STEPS)), lambda optimizer: optimizer.step()
        )
        same(image, expected.chunk(dist.get_world_size())[dist.get_rank()], check_stride=True)
        same(image[1, 2:, :, 3] * 2, image.cpu()[1, 2:, :, 3] * 2)
        same(dict(model.state_dict()), dict(whole.state_dict()))


def check_checkpoints_resume_on_another_mesh():
    def state_of(model, optimizer):
        return dict(zip(("model", "optimizer"), states.get_state_dict(model, optimizer), strict=True))

    for save in (dcp.save, dcp.async_save):
        folder, model = FOLDER / save.__name__, sharded(jobs.make_model())
        optimizer = jobs.make_optimizer(model)
        jobs.train(model, jobs.own_batches([0]), optimizer=optimizer)
        saving = save(state_of(model, optimizer), checkpoint_id=folder)
        jobs.train(model, jobs.own_batches([5, 6]), optimizer=optimizer)  # Changes nothing that is saved.
        getattr(saving, "result", int)(), dist.barrier()

        model = sharded(jobs.make_model(seed=1), mesh=grid())
        optimizer = jobs.make_optimizer(model)
        state = state_of(model, optimizer)
        dcp.load(state, checkpoint_id=folder)
        states.set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        jobs.assert_as_on_one_cpu(
            whole_state(jobs.train(model, jobs.own_batches([1, 2]), optimizer=optimizer))
        )
        if dist.get_rank() == 0:
            dcp_to_torch_save(folder, folder / "whole.pt")
            jobs.assert_as_on_one_cpu(torch.load(folder / "whole.pt")["model"], steps=1)


def main(index):
    line()  # Which also makes the process group.
    jobs.run_checks(globals())
    dist.destroy_process_group()


if __name__ == "__main__":
    xmp.spawn(main, start_method="fork")
