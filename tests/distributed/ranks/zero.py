"""Checks of the ZeRO optimizer.

PYTHONPATH=tests CPU_NUM_DEVICES=4 python tests/distributed/ranks/zero.py
"""

import io

import pytest
import torch
import torch.nn.functional as F
from support import jobs
from support.harness import no_fallback
from torch import nn

import lazuli
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.xla_multiprocessing as xmp
import torch_xla.runtime as xr
from torch_xla.distributed.zero_redundancy_optimizer import ZeroRedundancyOptimizer as ZeRO

SGD = {"optimizer_class": torch.optim.SGD, "lr": 0.1, "momentum": 0.9, "weight_decay": 0.01}


class Odd(nn.Module):
    """Has a 0-dim, a frozen and an unused parameter."""

    def __init__(self):
        super().__init__()
        self.layers = jobs.make_model()
        self.scale, self.unused = nn.Parameter(torch.tensor(0.5)), nn.Parameter(torch.ones(3))
        self.layers[0].bias.requires_grad_(False)

    def forward(self, images):
        return self.layers(images) * self.scale


def through_a_file(state):
    xm.save(state, file := io.BytesIO(), master_only=False)
    return torch.load(io.BytesIO(file.getvalue()))


def clipped_step(max_norm, norms):
    def update(optimizer):
        norms.append(nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], max_norm))
        optimizer.step()

    return update


def check_it_trains_as_one_cpu_with_each_option():
    size = xr.world_size()
    pairs = [[rank, rank + 1] for rank in range(0, size, 2)] if size > 1 else None
    for options in (
        {},
        {"bucket_cap_mb_all_gather": 1e-4, "bucket_cap_mb_reduce_scatter": 1e-4, "pin_layout": False},
        {"use_grad_acc_hook": True, "higher_cc_precision": True, "optimizer_dtype": torch.float64},
        {"sharding_groups": pairs},  # optimizer_step then averages over all.
    ):
        model = Odd().to("xla")
        optimizer = ZeRO(model.parameters(), grad_clipping=False, **SGD, **options)
        with no_fallback():
            jobs.train(model, jobs.own_batches(), xm.optimizer_step, optimizer)
        jobs.assert_as_on_one_cpu(model.state_dict(), Odd())
        kept = optimizer.state_dict()["base_state"]
        assert kept[4]["momentum_buffer"].shape == (-(-7 // optimizer.local_world_size), 12) and 1 not in kept


def check_it_clips_by_the_whole_norm():
    model, norms = jobs.make_model().to("xla"), []
    optimizer = ZeRO(model.parameters(), max_norm=0.2, **SGD)

    def update(optimizer):
        xm.reduce_gradients(optimizer)  # Needless, and harmless.
        optimizer.step()

    jobs.train(model, jobs.own_batches(), update, optimizer)
    jobs.assert_as_on_one_cpu(model.state_dict(), update=clipped_step(0.2, norms))
    torch.testing.assert_close(optimizer.grad_norm.cpu(), norms[-1])
    assert min(norms) > 0.2


def check_it_runs_in_one_graph():
    model = Odd().to("xla")
    optimizer = ZeRO(model.parameters(), max_norm=0.2, **SGD)
    step = torch_xla.compile(lambda batch: jobs.train(model, [batch], optimizer=optimizer), full_graph=True)
    for batch in jobs.own_batches():
        step(batch)
    jobs.assert_as_on_one_cpu(model.state_dict(), Odd(), update=clipped_step(0.2, []))


def check_it_reduces_in_stages_and_adds_norms_over_other_groups():
    size, model = xr.world_size(), jobs.make_model().to("xla")
    width = min(size, 2)
    grid = torch.arange(size).view(-1, width)
    scheme = [
        {"sharding_group": groups.tolist(), "group_size": groups.size(1), "scale_factor": 1}
        for groups in (grid.t(), grid)
    ]
    optimizer = ZeRO(model.parameters(), max_norm=0.2, grad_norm_groups=grid.tolist(), lazy_init=True, **SGD)
    with pytest.raises(RuntimeError, match=r"call init_zero\(\) first"):
        optimizer.step()
    optimizer.init_zero()
    jobs.train(model, jobs.own_batches(), lambda zero: zero.step(sharding_scheme=scheme), optimizer)
    jobs.assert_as_on_one_cpu(model.state_dict(), update=clipped_step(0.2 / width**0.5, []))
    if size > 1:
        with pytest.raises(ValueError, match="sharding_scheme gives this rank part"):
            optimizer.step(sharding_scheme=scheme[:1])


def check_it_resumes_with_groups_and_a_scheduler():
    def start(device, make, **options):
        model = jobs.make_model().to(device)
        optimizer = make(model[:4].parameters(), lr=0.01, eps=1e-3, **options)
        optimizer.add_param_group({"params": model[4:].parameters(), "weight_decay": 0.5})
        return model, optimizer, torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.05, 0.02], 6)

    def train(model, optimizer, scheduler, batches):
        return jobs.train(model, batches, lambda _: (optimizer.step(), scheduler.step()), optimizer)

    expected = train(*start("cpu", torch.optim.AdamW), map(jobs.batch, range(4))).state_dict()
    for has_masters in (False, True):
        options = {
            "optimizer_class": torch.optim.AdamW,
            "grad_clipping": False,
            "save_master_weights": has_masters,
        }
        first, second = start("xla", ZeRO, **options), start("xla", ZeRO, **options)
        train(*first, jobs.own_batches(range(2)))
        # The model's weights come last, or with master weights not at all.
        for saved, resumed in list(zip(first, second, strict=True))[has_masters:][::-1]:
            resumed.load_state_dict(through_a_file(saved.state_dict()))
        state = train(*second, jobs.own_batches(range(2, 4))).state_dict()
        torch.testing.assert_close(state, expected, check_device=False)


def check_narrow_weights_keep_small_updates_and_sums():
    weight = nn.Parameter(torch.ones(5, dtype=torch.bfloat16, device="xla"))
    options = {"grad_clipping": False, "use_grad_acc_hook": True, "save_master_weights": True}
    optimizer = ZeRO([weight], torch.optim.SGD, lr=2**-10, **options)
    for _ in range(4):
        optimizer.zero_grad()
        for slope in (1, 2**-9):
            (weight * slope).sum().backward()
        optimizer.step()
    assert weight.tolist() == [1 - 2**-8] * 5
    master = optimizer.state_dict()["sharded_master_weights"][0]
    assert xm.all_gather(master)[:5].tolist() == [1 - 2**-8 - 2**-17] * 5
    weight.detach().fill_(3)
    optimizer.zero_grad()
    optimizer.step(lambda: (weight * 1024).sum().backward())
    assert weight.tolist() == [2] * 5


def check_bad_states_and_parameters_are_refused():
    model = jobs.make_model().to("xla")
    optimizer = ZeRO(model.parameters(), **SGD)
    F.cross_entropy(model(jobs.batch(0)[0].to("xla")), jobs.batch(0)[1].to("xla")).backward()
    optimizer.step()
    states = xm.mesh_reduce("states", optimizer.state_dict(), list)
    with pytest.raises(ValueError, match=r"parameter 0 was \[3, 2, 3, 3\] .* but is \[7, 12\]"):
        ZeRO(model[3:].parameters(), **SGD).load_state_dict(optimizer.state_dict())
    with pytest.raises(ValueError, match="has no 'base_state'"):
        optimizer.load_state_dict(jobs.make_optimizer(model).state_dict())
    with pytest.raises(ValueError, match="but got one on cpu"):
        ZeRO(jobs.make_model().parameters(), **SGD)
    with pytest.raises(RuntimeError, match="only with lazy_init"):
        optimizer.sharding_groups = [[0]]
    if xr.world_size() > 1:
        with pytest.raises(ValueError, match="Each rank must save its own"):
            optimizer.load_state_dict(states[xr.global_ordinal() - 1])


def check_ranks_that_train_different_parameters_are_told():
    """Last, since the job is then over."""
    weights = [nn.Parameter(torch.ones(4, device="xla")) for _ in range(2)]
    weights[xr.global_ordinal() % 2].sum().backward()
    if xr.world_size() > 1:
        with pytest.raises(lazuli.RankMismatchError, match=r"no gradients for the parameters \[0\]"):
            ZeRO(weights, **SGD).step()


def main(index):
    jobs.run_checks(globals())


if __name__ == "__main__":
    xmp.spawn(main, start_method="fork")
