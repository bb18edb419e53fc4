"""What an export computes, beside the model on the CPU, and what it refuses."""

import collections
import copy
import json

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from support.harness import assert_close, count_compiles, randint, randn, strided
from torch import nn

import lazuli.runtime
from torch_xla.stablehlo import (
    StableHLOExportOptions,
    StableHLOGraphModule,
    exported_program_to_stablehlo,
    save_as_stablehlo,
    save_torch_model_as_stablehlo,
)

# An export of fixed sizes runs as its calls on the first, and as its program on the second.
pytestmark = [
    pytest.mark.backends("executor", "xla"),
    pytest.mark.filterwarnings("error:This export will run"),
]


class Function(nn.Module):
    """`function(self, ...)` as a module, with buffers."""

    def __init__(self, function, **buffers):
        super().__init__()
        self.function = function
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def export(model, *args, **kwargs):
    return exported_program_to_stablehlo(torch.export.export(model, args, kwargs))


@pytest.fixture
def reloaded(tmp_path):
    def save_and_load(model, *args, **kwargs):
        export(model, *args, **kwargs).save(tmp_path)
        return StableHLOGraphModule.load(tmp_path)

    return save_and_load


def assert_same(module, model, *args, **kwargs):
    with torch.no_grad():
        assert_close(module(*args, **kwargs), model(*args, **kwargs), strides=False)


def saved_weights(folder):
    return safetensors.torch.load_file(next(folder.glob("*.safetensors")))


def test_a_convnet_runs_on_new_inputs_of_any_layout_and_compiles_once(tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten())
    model(randn(2, 3, 8, 8))
    model.eval().to(memory_format=torch.channels_last)
    save_torch_model_as_stablehlo(model, (randn(2, 3, 8, 8),), tmp_path)
    module = StableHLOGraphModule.load(tmp_path)
    with count_compiles() as compiles:
        assert_same(module, model, randn(2, 3, 8, 8))
        assert_same(module, model, randn(2, 3, 8, 8))
    assert compiles.count == 1 and "custom_call" not in module.get_stablehlo_text("forward")
    x = randn(2, 3, 8, 8)
    for given in (x.to("xla") + 0, strided(x.to("xla")), x.to("xla", memory_format=torch.channels_last)):
        assert_close(module.evaluate("forward", (given,)), model(x))
    torch.testing.assert_close(saved_weights(tmp_path), model.state_dict(), rtol=0, atol=0)


def test_a_model_on_the_device_is_exported_with_its_pending_weights():
    model, x = nn.Linear(3, 2), randn(4, 3)
    on_device = copy.deepcopy(model).to("xla")
    for each in (model, on_device):
        each.weight.data.mul_(3)
    assert_same(export(on_device, x.to("xla")), model, x)


def test_tied_weights_are_saved_once(reloaded, tmp_path):
    model = nn.Sequential(nn.Embedding(9, 8), nn.TransformerEncoderLayer(8, 2, 8), nn.Linear(8, 9)).eval()
    model[2].weight = model[0].weight
    assert_same(reloaded(model, randint(0, 9, 5, 2)), model, randint(0, 9, 5, 2))
    assert len(saved_weights(tmp_path)) == len(model.state_dict()) - 1


def test_weights_of_every_dtype_and_layout(reloaded):
    dtypes = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64".split()  # noqa: SIM905
    buffers = {f"a_{name}": randn(3, 2, dtype=getattr(torch, name)).t() for name in dtypes}
    whole = randn(8)
    buffers |= {"odd": whole[1::2], "head": whole[:3], "wide": whole[:1].expand(4), "größe": whole[5]}
    buffers |= {"none": randn(0, 2), "conjugate": randn(2, dtype=torch.complex64).conj()}
    model = Function(
        lambda self, x: [b * b for b in self.buffers()] + [x @ self.none + self.plain], **buffers
    )
    model.plain = randn(2)
    model.register_buffer("unsaved", randn(2), persistent=False)
    assert_same(reloaded(model, randn(3, 0)), model, randn(3, 0))


def test_nests_keywords_constants_and_unused_inputs(reloaded):
    def function(self, batch, unused, times, *, mask, mode):
        y = batch["x"] * times + batch["rest"][0].sum()
        return {"y": y, "again": [y, mask, y.t()[1:]], "flags": (None, 3, -torch.inf), "ones": torch.ones(2)}

    def arguments():
        batch = {"x": randn(2, 3), "rest": [randn(2, dtype=torch.bfloat16)]}
        return (batch, randn(7), 2), {"mask": randn(2, dtype=torch.bool), "mode": "fast"}

    (args, kwargs), model = arguments(), Function(function)
    module = reloaded(model, *args, **kwargs)
    (batch, unused, _), kwargs = arguments()
    assert_same(module, model, dict(reversed(batch.items())), unused, 2, **dict(reversed(kwargs.items())))
    assert list(module(*args, **kwargs)) == ["y", "again", "flags", "ones"]
    with pytest.raises(ValueError, match=r"args\[2\] was exported as 2, but is 3"):
        module(batch, unused, 3, **kwargs)
    with pytest.raises(TypeError, match=r"takes .*kwargs\['mask'\]"):
        module(batch, unused, 2)
    for wrong in (randn(8), unused.int()):
        with pytest.raises(RuntimeError, match=r"input 2 .* was exported as float32\[7\], but is"):
            module(batch, wrong, 2, **kwargs)


def test_a_named_tuple_is_loaded_as_a_tuple(reloaded):
    Pair = collections.namedtuple("Pair", "low high")
    model, x = Function(lambda self, x: Pair(x - 1, x + 1)), randn(2)
    assert_close(export(model, x)(x).high, x + 1)
    assert_same(reloaded(model, x), model, x)


def test_one_tensor_given_twice_is_two_inputs(tmp_path):
    model, x = Function(lambda self, a, b: a - 2 * b), randn(3)
    save_torch_model_as_stablehlo(model, (x, x), tmp_path)
    assert_same(StableHLOGraphModule.load(tmp_path), model, x, randn(3))


def test_numbers_are_constants_that_round_as_on_the_cpu():
    model = Function(lambda self, x: (x / 41, (x / 41).floor(), x / 7 + 12582912.0 - 12582912.0))
    x = torch.arange(200.0) * 41
    module = export(model, x)
    assert module.get_stablehlo_text().partition("{")[0].count("%v") == 1
    assert_close(module(x), model(x), rtol=0, atol=0)


def test_an_export_owes_nothing_to_earlier_ones():
    def text(start):
        return export(Function(lambda self, x: x[start : start + 2] * 2), randn(9)).get_stablehlo_text()

    texts = [text(start) for start in (1, 2, 3, 1)]
    assert texts[0] == texts[3] != texts[1]


def test_regions_of_no_grad_and_autocast():
    def function(self, x):
        with torch.no_grad():
            y = x.to("cpu", torch.float64) + torch.arange(3)
        with torch.autocast("cpu", dtype=torch.bfloat16):
            return y, x @ x

    model, x = Function(function), randn(3, 3)
    assert_same(export(model, x), model, randn(3, 3))
    exported = torch.export.export(model := nn.Linear(3, 3), (x,))
    with torch.autocast("xla"):
        module = exported_program_to_stablehlo(exported)
    assert_same(module, model, x)


def test_random_numbers_follow_the_seed_as_on_the_device(reloaded):
    model, x = Function(lambda self, x: F.dropout(x, 0.5) + torch.rand_like(x)), randn(64).to("xla")
    module = reloaded(model, x.cpu())
    draws = []
    for function in (module, model):
        torch.manual_seed(5)
        draws.append([function(x).cpu() for _ in range(2)])
    torch.testing.assert_close(*draws)
    assert not torch.equal(*draws[0])


@pytest.mark.parametrize("is_functional", [False, True])
def test_updated_buffers_last_from_call_to_call_and_updated_inputs_are_written(is_functional, tmp_path):
    def function(self, x, cache):
        cache[1:] += self.norm(x)[0]
        return self.norm.running_mean + self.norm.num_batches_tracked

    model, caches = Function(function), [randn(2, 3)]
    model.norm = nn.BatchNorm1d(3, affine=False)
    exported = torch.export.export(model, (randn(4, 3), randn(2, 3)))
    save_as_stablehlo(exported.run_decompositions({}) if is_functional else exported, tmp_path)
    assert model.norm.num_batches_tracked == 0
    caches += [caches[0].clone(), caches[0].to("xla"), strided(caches[0].to("xla"))]
    module = StableHLOGraphModule.load(tmp_path)
    for cache in caches[1:]:
        x, expected = randn(4, 3), caches[0].clone()
        assert_close(module(x, cache), model(x, expected))
        assert_close(cache, expected, strides=False)
    for x in (randn(4, 3), randn(4, 3).to("xla")):
        with pytest.raises(RuntimeError, match=r"overlap|shares its memory"):
            module(x, x[:2])


def test_a_bad_index_raises_and_updates_nothing(reloaded):
    model = Function(
        lambda self, i: F.embedding(i, self.table) + self.calls.add_(1), table=randn(4, 2), calls=randn(1)
    )
    module = reloaded(model, torch.tensor([0, 1]))
    with pytest.raises(IndexError, match=r"embedding: .*out of range"):
        module(torch.tensor([0, 4]))
    assert_same(module, model, torch.tensor([3, 2]))


WHOLE = torch.zeros(4)
REFUSED = {
    "a read": (Function(lambda self, x: x * x.sum().item()), "aten.item.* values on the host"),
    "a read of a weight": (
        Function(lambda self, x: x * self.w.item(), w=torch.ones(1)),
        "values on the host",
    ),
    "a size from values": (Function(lambda self, x: x.nonzero()), "aten.nonzero.* values on the host"),
    "a fallback": (Function(lambda self, x: torch.linalg.eigvalsh(x)), r"(?s)not lowered.*test_export\.py"),
    "a branch": (
        Function(lambda self, x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))),
        "control flow",
    ),
    "shared memory": (
        Function(lambda self, x: self.a.add_(1) + self.b, a=WHOLE[:2], b=WHOLE[1:3]),
        "shares memory",
    ),
    "strides": (Function(lambda self, x: self.a.as_strided([2], [1], 0), a=WHOLE[2:]), "uses strides"),
    "complex128": (Function(lambda self, x: self.a * 2, a=WHOLE.cdouble()), "no complex128"),
    "no tensor": (Function(lambda self, x: 3), "must return or update a tensor"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_one_program_cannot_do_is_refused(name, tmp_path):
    model, message = REFUSED[name]
    pending = torch.ones(2).to("xla") + 1
    steps = lazuli.runtime.step_count()
    with pytest.raises(RuntimeError, match=message):
        save_torch_model_as_stablehlo(model, (torch.eye(2),), tmp_path / "export")
    assert not (tmp_path / "export").exists() and lazuli.runtime.step_count() == steps
    assert (pending * 2).tolist() == [4, 4]


def test_what_cannot_be_written_as_calls_runs_as_its_program(reloaded):
    model, x = Function(lambda self, x: (x + 1).resize_(2)), randn(3)
    with pytest.warns(UserWarning, match="through XLA.*resize_"):
        assert_same(reloaded(model, x), model, x)


def test_options(tmp_path):
    model, x = nn.Linear(2, 2), randn(2)
    exported = torch.export.export(model, (x,))

    def convert(**options):
        return exported_program_to_stablehlo(exported, StableHLOExportOptions(**options))

    module = convert(override_tracing_arguments=(randn(2),), include_human_readable_text=False)
    assert_same(module, model, x)
    with pytest.raises(ValueError, match=r"\[2\], but override_tracing_arguments has .*\[3\]"):
        convert(override_tracing_arguments=(randn(3),))
    for name, value in (
        ("inline_all_constant", False),
        ("export_node_metadata", True),
        ("custom_ops_allowed_in_graph", {"a"}),
    ):
        with pytest.raises(NotImplementedError, match=name):
            convert(**{name: value})

    module.save(tmp_path, StableHLOExportOptions(save_weights=False))
    assert not list(tmp_path.glob("*.safetensors"))
    assert [w["name"] for w in json.loads((tmp_path / "manifest.json").read_text())["weights"]] == [
        "weight",
        "bias",
    ]
    for bare in (StableHLOGraphModule.load(tmp_path), convert(export_weights=False)):
        assert bare.get_stablehlo_text() == module.get_stablehlo_text()
        with pytest.raises(RuntimeError, match="without its weights"):
            bare(x)


def test_weights_without_values_need_export_weights_off():
    with torch.device("meta"):
        exported = torch.export.export(nn.Linear(2, 2), (torch.empty(2),))
    with pytest.raises(ValueError, match="weight has no values"):
        exported_program_to_stablehlo(exported)
    module = exported_program_to_stablehlo(exported, StableHLOExportOptions(export_weights=False))
    assert "dot_general" in module.get_stablehlo_text()
