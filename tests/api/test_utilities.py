"""The smaller modules: saving, comparing, barriers, random state, accumulation and nested values."""

import argparse
import copy
import os
import re
import weakref
from collections import OrderedDict

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support.harness import assert_close, count_compiles, no_fallback, randn, same_as_cpu
from torch import nn

import lazuli.runtime
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.model_comparator as mc
import torch_xla.distributed.spmd as xs
import torch_xla.experimental.pjrt_backend
import torch_xla.runtime as xr
import torch_xla.utils.serialization as xser
import torch_xla.utils.utils as xu
from lazuli.ranks import place
from torch_xla import _XLAC
from torch_xla.distributed.fsdp.utils import apply_xla_patch_to_nn_linear, checkpoint_module
from torch_xla.experimental import custom_kernel
from torch_xla.experimental.assume_pure import PureModule, assume_pure
from torch_xla.experimental.gradient_accumulation import gradient_accumulation
from torch_xla.experimental.stablehlo_custom_call import place_to_device, place_to_host
from torch_xla.test.test_utils import mp_test

# ---- The streaming saver ----


def test_the_streaming_saver_keeps_values_types_and_sharing(tmp_path):
    weight = nn.Parameter(randn(3, 4).to("xla"))
    data = OrderedDict(weight=weight, row=weight.data[1], rest=(weight.detach().bfloat16().t(), randn(2)))
    data["options"] = argparse.Namespace(mask=weight > 0, empty=torch.empty(0, 2, device="xla"))
    for path in tmp_path / "model", str(tmp_path / "model"):
        xser.save(data, path)
        loaded = xser.load(path)
    assert type(loaded) is OrderedDict and type(loaded["weight"]) is nn.Parameter
    assert_close(
        [data["weight"], data["row"], data["rest"]], [loaded["weight"], loaded["row"], loaded["rest"]]
    )
    assert_close(vars(data["options"]), vars(loaded["options"]))
    assert loaded["row"].data_ptr() == loaded["weight"][1].data_ptr() and os.listdir(tmp_path) == ["model"]


def test_the_streaming_saver_holds_few_storages(tmp_path, monkeypatch):
    copies, held, download = [], [], torch.UntypedStorage.cpu

    def watched(storage):
        held.append(sum(copy() is not None for copy in copies))
        copies.append(weakref.ref(result := download(storage)))
        return result

    monkeypatch.setattr(torch.UntypedStorage, "cpu", watched)
    xser.save([randn(8).to("xla") for _ in range(6)], tmp_path / "model")
    assert len(held) == 6 and max(held) <= 1


def test_a_save_that_fails_or_is_another_ranks_leaves_the_file(tmp_path, monkeypatch):
    path, x = tmp_path / "model", torch.ones(2, device="xla")
    xser.save(x, path)
    with pytest.raises(Exception, match="local"):
        xser.save([x * 2, lambda: None], path)
    monkeypatch.setattr(place.replica, "place", place.Place(1, 2, 1, 2))
    xser.save(x * 3, path)
    assert xser.load(path).tolist() == [1, 1]
    xser.save(x * 4, path, master_only=False)
    assert xser.load(path).tolist() == [4, 4]


def test_files_of_pytorch_xlas_streaming_saver_load(tmp_path):
    (tmp_path / "model.tensors").mkdir()
    torch.save(torch.arange(3), tmp_path / "model.tensors" / "tensor_7.pt")
    reference = xser.TensorReference()
    reference.tid = 7
    torch.save({"layer": [reference], "epoch": 2}, tmp_path / "model")
    assert_close(xser.load(tmp_path / "model"), {"layer": [torch.arange(3)], "epoch": 2})


# ---- Comparing runs ----


def test_the_comparator_names_what_differs(tmp_path):
    for folder, device, change in ("cpu", "cpu", 0), ("xla", "xla", 0), ("other", "xla", 1):
        mc.configure(tmp_path / folder)
        x = torch.tensor([[0, 1], [torch.nan, torch.inf]], device=device)
        assert mc.save(None, x) is x
        for step in 1, 1, 2:
            x[0, 1] += change * (step == 2)
            mc.save("layer", x, step)
    mc.save("extra", x)
    mc.configure(None)
    mc.save("nowhere", x)
    assert mc.compare(tmp_path / "cpu", tmp_path / "xla") == ""
    assert mc.compare(tmp_path / "cpu", tmp_path / "other").splitlines() == [
        f"extra.0 is not in {tmp_path / 'cpu'}",
        "step-2/layer.0:",
        "  [0, 1]: 1.0 and 2.0 differ by 1.0",
    ]
    report = mc.compare_tensors(
        torch.tensor([0, 0, 0, 1e9]), torch.tensor([1, torch.nan, 2, 1e9 + 64]), max_diffs=2
    )
    assert re.findall(r"^\[(\d)]|and (\d) more", report, re.M) == [("1", ""), ("2", ""), ("", "1")]
    assert mc.compare_tensors(torch.tensor(1), torch.tensor(2)) and mc.compare_tensors(x, x[0])
    with pytest.raises(FileNotFoundError, match="missing"):
        mc.compare(tmp_path / "missing", tmp_path / "missing")


# ---- Barriers and random state ----


@pytest.mark.backends("executor", "xla")
@same_as_cpu
def test_a_barrier_changes_no_value_and_no_gradient(device):
    leaf, flat = randn(3, 4, seed=1).to(device).requires_grad_(), randn(8, seed=2).to(device)
    hidden = leaf.sin()
    saved = hidden.exp()
    flat[2:4].neg_()
    filled, phase = (
        torch.full((2,), 3.0, device=device),
        randn(2, dtype=torch.cfloat, seed=3).to(device).conj(),
    )
    tensors = [
        leaf,
        hidden,
        hidden.t(),
        saved,
        flat[2:4],
        flat,
        flat[::2],
        flat[:0],
        filled,
        filled.expand(2, 2),
        phase,
    ]
    if device == "xla":
        xm.optimization_barrier_(tensors)
        xm.optimization_barrier_([])
    (saved * hidden).sum().backward()
    return tensors, leaf.grad


@pytest.mark.backends("xla")
@pytest.mark.parametrize("is_pending", [False, True])
def test_work_is_not_shared_across_a_barrier(is_pending):
    x = randn(5).to("xla").neg() if is_pending else randn(5).to("xla")
    first = x.tanh()
    xm.optimization_barrier_([x])
    assert re.search(r"optimization_barrier.*tanh", xm.get_stablehlo([first, x.tanh()]), re.S)
    with pytest.raises(RuntimeError, match="expected xla tensors"):
        xm.optimization_barrier_([torch.ones(1)])


def draw():
    return torch.rand(3, device="xla").tolist()


def test_a_forked_stream_goes_on_as_if_nothing_was_drawn():
    expected = [draw() for _ in range(4)]
    torch.manual_seed(0)
    drawn = [draw()]
    with pytest.raises(KeyError), xm.fork_rng():
        assert draw() == expected[1]
        raise KeyError
    drawn.append(draw())
    with xm.fork_rng("xla:0", enabled=False):
        drawn.append(draw())
    assert [*drawn, draw()] == expected


def test_pure_functions_and_modules():
    noise = assume_pure(lambda x: x + torch.rand_like(x), add_rng_seed_argument=True)
    x, state = torch.zeros(3, device="xla"), torch.xla.get_rng_state()
    first, again, other = (noise(x, rng_seed=seed).tolist() for seed in (1, torch.tensor(1), 2))
    assert first == again != other and torch.equal(torch.xla.get_rng_state(), state)
    assert assume_pure(lambda a, c: a + c)(x, c=2).tolist() == [2, 2, 2]
    layer = nn.Linear(3, 1).to("xla")
    (pure := PureModule(layer))(x + 2).backward()
    assert layer.weight.grad.tolist() == [[2, 2, 2]] and "_module.bias" in pure.state_dict()


# ---- Accumulating gradients ----


@pytest.mark.backends("executor", "xla")
def test_accumulated_gradients_are_those_of_the_whole_batch():
    model, data, target = nn.Linear(3, 2), randn(4, 5, 3), randn(4, 5, 2)
    model.bias.requires_grad_(False)
    twin, batch = copy.deepcopy(model).to("xla"), (data.to("xla"), target.to("xla"))
    loss = F.mse_loss(model(data), target)
    (2 * loss).backward()

    def step(x, y, count, total):
        return F.mse_loss(output := twin(x), y), count + 1, total + output.sum()

    zero = torch.zeros((), device="xla")
    assert_close(gradient_accumulation(lambda x, y: F.mse_loss(twin(x), y), batch, twin), loss)
    results = gradient_accumulation(step, batch, twin, zero.long(), zero)
    assert_close(results, (loss, torch.tensor(4), model(data).sum()))
    assert_close(twin.weight.grad, model.weight.grad)
    assert twin.bias.grad is None and not any(result.requires_grad for result in results)
    for bad, cause in (
        ((), "empty"),
        ((1,), "not a tensor"),
        ((zero,), "no rows"),
        ((data, target[1:]), "3 rows"),
    ):
        with pytest.raises(ValueError, match=cause):
            gradient_accumulation(step, bad, twin)


@pytest.mark.backends("xla")
def test_more_microbatches_cost_no_more_compiles():
    counts = []
    for rows in 4, 9:
        xr.clear_computation_cache()
        layer = nn.Linear(3, 1).to("xla")
        with count_compiles() as compiles:
            gradient_accumulation(nn.Sequential(layer, nn.Flatten(0)), [randn(rows, 3).to("xla")], layer)
        counts.append(compiles.count)
        assert layer.bias.grad.item() == pytest.approx(1)
    assert 0 < counts[1] <= counts[0]


# ---- Nested values ----


class Packed(xu.DataWrapper):
    def __init__(self, moved, kept):
        self.moved, self.kept = moved, kept

    def get_tensors(self):
        return [self.moved[:]]

    def from_tensors(self, tensors):
        return tensors[0], self.kept


def test_keys_sets_and_wrappers_are_converted():
    one, two, three = (torch.tensor([n]) for n in (1, 2, 3))
    data = {one: {two, "text"}, "packed": Packed(three, one), "again": two}
    arena = xm.ToXlaTensorArena(lambda all: _XLAC._xla_tensors_from_aten(all, ["xla"] * 3), torch.is_tensor)
    for result in arena.transform(data), xm.send_cpu_data_to_device(data, "xla"):
        key, *_ = result
        assert key.is_xla and result[key] == {result["again"], "text"} and result["again"].is_xla
        assert result["packed"][0].is_xla and result["packed"][1] is one
    cycle, seen = argparse.Namespace(items={"a": (1, "b")}), []
    cycle.own = cycle
    xu.for_each_instance(cycle, lambda item: isinstance(item, str), seen.append)
    assert seen == ["a", "b"]
    assert xu.for_each_instance_rewrite(cycle, lambda item: item == "b", str.upper).items == {"a": (1, "B")}


def test_shared_views_are_found():
    x = torch.ones(4, device="xla")
    xm.check_view_sharing({"a": x, "b": [x, x + 1]})
    with pytest.raises(RuntimeError, match=r"\[2\] is sharing a view with one of \[4\]"):
        xm.check_view_sharing([x, argparse.Namespace(part=x[2:])])


# ---- The rest ----


def test_small_helpers(monkeypatch, capsys):
    assert xu.timed(lambda: 3, "took ") == xu.timed(lambda: 3, "silent ", None) == 3
    assert re.fullmatch(r"took \d+\.\d{3}ms\n", capsys.readouterr().err)
    assert len(set(xu.get_free_tcp_ports(3))) == 3 and xu.parallel_work(2, pow, [2, 3], [3, 2]) == [8, 9]
    monkeypatch.setenv("DEBUG", "2")
    assert (
        xu.get_print_fn() is xu.eprint and xu.check_env_flag("UNSET", "1") and not xu.check_env_flag("UNSET")
    )
    folder = xu.TmpFolder()
    assert os.path.isdir(name := folder.name)
    del folder
    assert not os.path.exists(name)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_an_isolated_test_reports_its_failure():
    mp_test(os._exit)(0)
    with pytest.raises(AssertionError, match="status 3"):
        mp_test(os._exit)(3)


def test_the_extension_describes_tensors():
    x = torch.ones(2, 3, dtype=torch.bfloat16, device="xla").tanh()
    assert re.search(r"XLA Shape: bf16\[2,3].*tanh", _XLAC._get_xla_tensor_debug_info(x), re.S)
    dtypes = torch.bool, torch.uint8, torch.int64, torch.half, torch.cfloat
    assert [_XLAC._get_xla_tensor_shape_type(x.to(dtype)) for dtype in dtypes] == [
        "pred",
        "u8",
        "s64",
        "f16",
        "c64",
    ]
    assert _XLAC._get_xla_tensor_dimension_size(x.nonzero(), 0).item() == 6
    _XLAC._replace_xla_tensor(x, source := torch.arange(2.0, device="xla"))
    assert (x.add_(1).tolist(), source.tolist()) == ([1, 2], [0, 1])
    assert _XLAC._xla_real_devices(_XLAC._xla_get_devices()) == torch_xla.real_devices()
    assert torch.ops.xla.dynamo_set_buffer_donor_(x, True).tolist() == [1, 2]


def test_programs_in_memory_are_counted():
    torch_xla.sync()
    xr.clear_computation_cache()
    for operator in torch.sin, torch.cos, torch.sin:
        operator(randn(3).to("xla")).tolist()
    assert xr.get_num_cached_compilation_graph() == 2 and xr.runtime_device_attributes("xla:0") == {}


def test_a_lone_rank_meets_itself():
    assert next(dist.rendezvous("pjrt://"))[1:] == (0, 1) and xm.xla_rendezvous(b"own") == [b"own"]


@pytest.mark.parametrize("platform", ["cpu", "tpu"])
def test_an_offloaded_tensor_keeps_its_gradient(platform, monkeypatch):
    monkeypatch.setattr(lazuli.runtime, "platform", lambda: platform)
    leaf = torch.arange(3.0, device="xla", requires_grad=True)
    offloaded = place_to_host(leaf * 2)
    place_to_device(offloaded).square().sum().backward()
    assert offloaded.is_cpu == (platform == "tpu") and leaf.grad.tolist() == [0, 8, 16]


@pytest.mark.parametrize(("length", "expected"), [(4, [5, 5, 7, 7]), (7, [5, 5, 7, 7, 7, 8, 8])])
def test_repeating_to_a_fixed_size(length, expected):
    values, repeats = torch.tensor([4, 5, 6, 7, 8], device="xla"), torch.tensor([0, 2, 0, 3, 0], device="xla")
    with no_fallback():
        assert custom_kernel.repeat_with_fixed_output_size(values, repeats, length).tolist() == expected


def test_a_checkpointed_module_runs_again_to_its_end_with_the_same_draws():
    outputs = []

    class Noisy(nn.Linear):
        def forward(self, x):
            outputs.append(F.dropout(super().forward(x)))
            return outputs[-1]

    checkpoint_module(Noisy(8, 8).to("xla"))(randn(8).to("xla")).sum().backward()
    assert len(outputs) == 2 and torch.equal(*outputs)


def test_a_patched_linear_layer_gives_the_same_values():
    layer, x = nn.Linear(2, 4, bias=False), randn(5, 3, 2)
    twin = apply_xla_patch_to_nn_linear(copy.deepcopy(layer).to("xla"), xs.xla_patched_nn_linear_forward)
    output = twin(x.to("xla"))
    assert twin.forward.__func__ is xs.xla_patched_nn_linear_forward
    assert_close(output, layer(x))
