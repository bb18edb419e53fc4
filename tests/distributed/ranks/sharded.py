"""Checks of FSDP.

PYTHONPATH=tests CPU_NUM_DEVICES=3 python tests/distributed/ranks/sharded.py FOLDER
"""

import copy
import functools
import gc
import sys

import pytest
import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from support import jobs
from support.harness import no_fallback
from torch import nn

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.xla_multiprocessing as xmp
import torch_xla.runtime as xr
from torch_xla.distributed import fsdp
from torch_xla.distributed.fsdp import XlaFullyShardedDataParallel as FSDP
from torch_xla.distributed.fsdp import wrap

by_size = functools.partial(wrap.size_based_auto_wrap_policy, min_num_params=45)


class Tangled(nn.Module):
    """Has tied and frozen weights, a buffer, a weight of its own, and a block that runs twice."""

    def __init__(self, around_block=lambda block, x: block(x)):
        super().__init__()
        self.around_block = around_block
        self.first, self.tied, self.last = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 5)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(8, 2, 6, 0, batch_first=True) for _ in range(2)
        )
        self.scale, self.tied.weight = nn.Parameter(torch.ones(1)), self.first.weight
        self.register_buffer("shift", torch.arange(8.0))
        self.last.bias.requires_grad_(False)
        jobs.fill(self)

    def forward(self, images):
        x = self.first(images.view(-1, 4, 8)) + self.shift
        for block in (*self.blocks, self.blocks[0]):
            x = self.around_block(block, x)
        return self.last(self.tied(x).mean(1) * self.scale).mul_(0.5)


by_class = functools.partial(
    wrap.transformer_auto_wrap_policy, transformer_layer_cls={nn.TransformerEncoderLayer}
)


def whole_state(model):
    return fsdp.consolidate_sharded_state_dicts(
        xm.mesh_reduce("states", model.state_dict(), list), model.get_shard_metadata()
    )


def assert_trains(model, wrappers, update=torch.optim.SGD.step, **options):
    wrapped = FSDP(copy.deepcopy(model), **options)
    assert sum(isinstance(module, FSDP) for module in wrapped.modules()) == wrappers
    with no_fallback():
        jobs.train(wrapped, jobs.own_batches(), update)
    jobs.assert_as_on_one_cpu(whole_state(wrapped), model)


def check_one_wrapper():
    assert_trains(
        jobs.make_model(), 1, xm.optimizer_step, flatten_parameters=True, disable_reshard_on_root=False
    )


def check_it_trains_as_one_cpu():
    assert_trains(jobs.make_model(), 3, auto_wrap_policy=by_size)


def check_wrap_policies():
    assert_trains(Tangled(), 3, auto_wrap_policy=by_class, reshard_after_forward=False)
    assert_trains(Tangled(), 12, auto_wrap_policy=wrap.always_wrap_policy)


def check_activation_checkpointing():
    def inside(module, **options):
        module.linear1.register_forward_pre_hook(lambda *_: calls.append(None))
        return FSDP(fsdp.checkpoint_module(module), **options)

    calls = []
    assert_trains(Tangled(), 3, auto_wrap_policy=by_class, auto_wrapper_callable=inside)
    assert len(calls) == 2 * 3 * jobs.STEPS
    for reentrant in (False, True):
        outside = functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=reentrant)
        assert_trains(Tangled(outside), 3, auto_wrap_policy=by_class)


def check_accumulation_and_clipping():
    for norm_type in (2, torch.inf):
        expected, wrapped = jobs.make_model(), FSDP(jobs.make_model(), auto_wrap_policy=by_size)
        for step, (images, labels) in enumerate(jobs.own_batches()):
            with wrapped.no_sync() if step == 1 else torch.enable_grad():
                F.cross_entropy(wrapped(images.to("xla")), labels.to("xla")).backward()
            F.cross_entropy(expected(jobs.batch(step)[0]), jobs.batch(step)[1]).backward()
        norms = (
            wrapped.clip_grad_norm_(0.1, norm_type),
            nn.utils.clip_grad_norm_(expected.parameters(), 0.1, norm_type),
        )
        jobs.make_optimizer(wrapped).step(), jobs.make_optimizer(expected).step()
        torch.testing.assert_close(
            (norms[0].cpu(), whole_state(wrapped)), (norms[1], dict(expected.state_dict()))
        )


def check_bfloat16_compute_keeps_float32_parts():
    expected, wrapped = (
        jobs.make_model(),
        FSDP(jobs.make_model(), compute_dtype=torch.bfloat16, auto_wrap_policy=by_size),
    )
    images = jobs.batch(0)[0]
    result = wrapped(images.to("xla"))
    result.sum().backward()
    torch.testing.assert_close(result.cpu(), expected.bfloat16()(images.bfloat16()), atol=0.03, rtol=0.02)
    assert {tensor.dtype for part in wrapped.parameters() for tensor in (part, part.grad)} == {torch.float32}


def check_checkpoints_resume_and_consolidate():
    def start():
        model = FSDP(Tangled(), auto_wrap_policy=by_class)
        return model, jobs.make_optimizer(model)

    def save():
        state = {"model": model.state_dict(), "shard_metadata": model.get_shard_metadata()}
        xm.save({**state, "optimizer": optimizer.state_dict()}, path, master_only=False)

    path = f"{sys.argv[1]}/run-{xr.global_ordinal()}.pth"
    model, optimizer = start()
    jobs.train(model, jobs.own_batches([0]), optimizer=optimizer), save()
    (model, optimizer), saved = start(), torch.load(path)
    model.load_state_dict(saved["model"]), optimizer.load_state_dict(saved["optimizer"])
    jobs.train(model, jobs.own_batches([1, 2]), optimizer=optimizer), save()
    xm.rendezvous("saved")
    if xm.is_master_ordinal():
        _, file = fsdp.consolidate_sharded_model_checkpoints(f"{sys.argv[1]}/run")
        jobs.assert_as_on_one_cpu(torch.load(file)["model"], Tangled())


def live_bytes():
    torch_xla.sync(wait=True), gc.collect()
    tensors = [item for item in gc.get_objects() if issubclass(type(item), torch.Tensor)]
    return sum(storage.nbytes() for storage in {tensor.untyped_storage() for tensor in tensors})


def check_each_rank_holds_its_share():
    before, held = live_bytes(), []
    model = nn.Sequential(*(nn.Linear(200, 200) for _ in range(6)))
    layer_bytes = sum(parameter.nbytes for parameter in model[0].parameters())
    model[-1].register_forward_hook(lambda *_: held.append(live_bytes() - before))
    wrapped = FSDP(model, auto_wrap_policy=wrap.always_wrap_policy)
    optimizer = torch.optim.Adam(wrapped.parameters())
    wrapped(torch.ones(1, 200, device="xla")).sum().backward()
    optimizer.step(), optimizer.zero_grad()
    share = 6 * layer_bytes / xr.world_size()
    assert held[0] == pytest.approx(share + layer_bytes, rel=0.03)
    assert live_bytes() - before == pytest.approx(3 * share, rel=0.03)


def check_bad_wrapping():
    model = Tangled()
    model.first = FSDP(model.first)
    for make, message in [
        (lambda: FSDP(model), "tied.weight is shared"),
        (lambda: FSDP(model.first), "already"),
        (lambda: FSDP(nn.Linear(2, 2, device="meta")), "param_init_fn"),
        (lambda: FSDP(nn.Linear(2, 2), sharding_world_size=99), "sharding_groups"),
    ]:
        with pytest.raises(ValueError, match=message):
            make()


def check_a_model_on_the_meta_device_is_filled():
    def initialize(module):
        nn.init.ones_(module.to_empty(device="cpu").weight)

    model = nn.Sequential(nn.Linear(7, 7, False, "meta"), nn.Linear(7, 7, False, "meta"))
    wrapped = FSDP(model, auto_wrap_policy=by_size, param_init_fn=initialize)
    with torch.no_grad():
        assert wrapped(torch.ones(7, device="xla")).tolist() == [49] * 7


if __name__ == "__main__":
    xmp.spawn(lambda _: jobs.run_checks(globals()), start_method="fork")
