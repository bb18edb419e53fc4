"""One export at many sizes, beside the model on the CPU."""

import concurrent.futures
import io
import json

import pytest
import torch
import torch.nn.functional as F
from support.harness import assert_close, count_compiles, randint, randn, strided
from test_export import Function, assert_same
from torch import nn
from torch.export import Dim

from torch_xla.stablehlo import StableHLOExportOptions, StableHLOGraphModule, exported_program_to_stablehlo

BATCH, LENGTH = Dim("batch", min=1, max=64), Dim("length", min=1, max=32)


def traced(model, args, dims):
    shapes = (tuple(dims),) if isinstance(model, Function) else tuple(dims)
    return torch.export.export(model, tuple(args), dynamic_shapes=shapes)


def export(model, args, dims):
    return exported_program_to_stablehlo(traced(model, args, dims))


def written(x):
    y = x.transpose(0, 1).clone()
    y[0] = 1
    y[:, -1, 1:3].mul_(x.shape[0])
    y.unsqueeze_(0).transpose_(1, 2)
    z = x + 1
    z.view(-1, 2)[:, 0] += 3
    torch.add(x[..., 0], 2, out=z[..., 1])
    return y, z


def factories(x):
    batch, length, _ = x.shape
    return (
        torch.arange(length) + torch.arange(1, 2 * length + 1, 2),
        torch.ones(length, length, dtype=torch.bool).tril(),
        torch.full((batch, 2), length),
        x.new_zeros(batch + 1, dtype=torch.int32),
        torch.full_like(x, -torch.inf).double(),
        torch.eye(length) * torch.tensor([2.0]),
    )


def arithmetic(x):
    n = x.shape[1]
    return (
        x / n,
        x * n**-0.5,
        x + (n - 7) // 2 + (n - 7) % 3 + n * n,
        x - torch.sym_max(n, 3),
        x * torch.sym_int(n * 0.6),
    )


# Of a tensor [batch, length, 4].
FUNCTIONS = {
    "views": lambda x: (
        x.transpose(0, 1).reshape(-1, 2),
        x.permute(2, 0, 1).flatten(1)[::2],
        x[:, -1],
        x[:, None, :, :1].squeeze(-1).expand(-1, 3, -1),
        *x.chunk(2, -1),
        *x.unbind(2),
    ),
    "strides": lambda x: (
        x.unfold(2, 2, 1) * 2,
        x.unflatten(2, (2, 2)).diagonal(0, 2, 3),
        x[..., 2:].view(torch.int32),
        torch.view_as_real(torch.view_as_complex(x.unflatten(2, (2, 2))).conj() * 2j),
    ),
    "writes": written,
    "factories": factories,
    "arithmetic": arithmetic,
    "joins": lambda x: (torch.cat([x, x, x[:, :1]], 1), x.repeat(2, 1, 1), F.pad(x, (0, 0, 2, 0))[:, 1:]),
    "reductions": lambda x: (
        x.mean(1),
        x.softmax(1),
        x.cumsum(0),
        x.sort(1).values,
        x.var((0, 2)),
        x.norm(dim=1),
    ),
    "products": lambda x: (x @ x.mT, torch.einsum("bld,bmd->lm", x, x), F.linear(x, x[0]), F.normalize(x)),
    "attention": lambda x: [
        F.scaled_dot_product_attention(*[x[:, None]] * 3, **options)
        for options in ({"is_causal": True}, {"attn_mask": x[:, None, None, :, 0] < 9})
    ],
    "indices": lambda x: (x[torch.arange(x.shape[0]), x[..., 0].argmax(1)], torch.where(x > 0, x, 0.5)),
    "resizing": lambda x: (
        F.interpolate(x[:, None], scale_factor=2),
        F.interpolate(x[:, None], (5, 3), mode="bilinear"),
    ),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions(name):
    model = Function(lambda self, x: FUNCTIONS[name](x))
    module = export(model, [randn(3, 5, 4)], [{0: BATCH, 1: LENGTH}])
    for batch, length in (2, 7), (1, 1), (4, 1):
        assert_same(module, model, randn(batch, length, 4))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(9, 8), nn.Parameter(randn(32, 8))
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)

    def forward(self, tokens, padding):
        return self.layer(self.words(tokens) + self.places[: tokens.shape[1]], src_key_padding_mask=padding)


def sentences(batch, length):
    return randint(0, 9, batch, length), torch.arange(length) > randint(0, length, batch, 1)


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    model, folder = Encoder().eval(), tmp_path_factory.mktemp("encoder")
    export(model, sentences(2, 5), [{0: BATCH, 1: Dim("length", min=1, max=31)}] * 2).save(folder)
    return model, folder


@pytest.mark.backends("executor", "xla")
def test_an_encoder_runs_at_any_size_and_with_any_strides(encoder):
    model, module = encoder[0], StableHLOGraphModule.load(encoder[1])
    for sizes in (1, 1), (64, 3), (3, 31):
        inputs = sentences(*sizes)
        assert_close(module(*(strided(x.to("xla")) for x in inputs)), model(*inputs), strides=False)
    with pytest.raises(IndexError, match=r"embedding: .*out of range"):
        module(inputs[0] + 9, inputs[1])


def test_sizes_that_are_out_of_bounds_or_disagree_are_named(encoder):
    module = StableHLOGraphModule.load(encoder[1])
    tokens, padding = sentences(2, 5)
    for inputs, message in [
        (sentences(2, 32), r"dimension 1 of input 0 \(tokens\) must be at most 31, but is 32"),
        ((tokens, padding[:0]), r"dimension 0 of input 1 \(padding\) must be at least 1, but is 0"),
        (
            (tokens, padding[:1]),
            r"padding.shape\[0\] == tokens.shape\[0\], but tokens is \[2, 5\], padding is \[1, 5\]",
        ),
        ((tokens[0], padding), r"input 0 \(tokens\) was exported as int64\[2, 5\], but is int64\[5\]"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            module(*inputs)


def test_the_program_is_for_the_examples_or_for_chosen_shapes(encoder, tmp_path):
    module, inputs = StableHLOGraphModule.load(encoder[1]), sentences(7, 3)
    assert "-> (tensor<2x5x8xf32>" in module.get_stablehlo_text()
    module.with_shapes_of(*inputs).save(tmp_path)
    # Without its calls, an export runs as its program.
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    del manifest["calls_file"]
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    fixed = StableHLOGraphModule.load(tmp_path)
    assert_same(fixed, encoder[0], *inputs)
    with pytest.raises(RuntimeError, match=r"exported as int64\[7, 3\], but is int64\[2, 5\]"):
        fixed(*sentences(2, 5))
    with pytest.raises(RuntimeError, match="must be at most 64"):
        module.with_shapes_of(*sentences(65, 3))


def test_a_convnet_takes_any_height_and_width():
    model = nn.Sequential(nn.Conv2d(3, 4, 3, 2), nn.BatchNorm2d(4), nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1))
    model.eval().to(memory_format=torch.channels_last)
    module = export(model, [randn(2, 3, 16, 20)], [{0: Dim("batch"), 2: Dim.DYNAMIC, 3: Dim.DYNAMIC}])
    for shape in (1, 3, 11, 30), (3, 3, 24, 13), (0, 3, 16, 16):
        assert_same(module, model, randn(*shape))


def test_derived_dimensions_and_empty_inputs():
    model, n = (
        Function(lambda self, odd, more: odd[1::2].sum() + more[1:] * odd[:-1].view(-1, 2).sum(1)),
        Dim("n"),
    )
    exported = traced(model, [randn(7), randn(4)], [{0: 2 * n + 1}, {0: n + 1}])
    module = exported_program_to_stablehlo(exported)
    for size in 5, 1, 0:
        assert_same(module, model, randn(2 * size + 1), randn(size + 1))
    with pytest.raises(RuntimeError, match=r"args_0.shape\[0\] to be 2\*n \+ 1 for a whole n"):
        module(randn(8), randn(4))
    with pytest.raises(RuntimeError, match=r"args_1.shape\[0\] == .*args_0.shape\[0\]"):
        module(randn(7), randn(5))


@pytest.mark.parametrize("form", ["traced", "loaded", "decomposed"])
def test_a_branch_on_sizes_holds_only_where_it_was_traced(form):
    model = Function(lambda self, x: x + 1 if x.shape[0] % 3 else x - 1)
    exported = traced(model, [randn(4)], [{0: Dim.AUTO}])
    if form == "loaded":
        torch.export.save(exported, file := io.BytesIO())
        exported = torch.export.load(io.BytesIO(file.getvalue()))
    module = exported_program_to_stablehlo(
        exported.run_decompositions() if form == "decomposed" else exported
    )
    for size in 1, 11:
        assert_same(module, model, randn(size))
    with pytest.raises(RuntimeError, match=r"needs .*shape\[0\] % 3\)? != 0, but args_0 is \[6\]"):
        module(randn(6))


def test_a_least_size_of_2_is_a_bound_if_it_was_asked_for():
    module = export(nn.ReLU(), [randn(4)], [{0: Dim("n", min=2)}])
    with pytest.raises(RuntimeError, match="must be at least 2, but is 1"):
        module(randn(1))


def test_a_slice_that_is_shorter_than_it_was_traced_raises():
    model = Function(lambda self, x: x[:2].double())
    module = export(model, [randn(4)], [{0: LENGTH}])
    assert_same(module, model, randn(2))
    with pytest.raises(RuntimeError, match="traced for more elements in dimension 0"):
        module(randn(1))


@pytest.mark.backends("executor", "xla")
def test_updates_last_and_a_failure_halfway_makes_none():
    def function(self, x, total):
        self.seen += x.shape[0]
        total += F.embedding(x, self.table)
        return total[1] + self.seen

    model = Function(function, seen=torch.zeros(()), table=randn(4, 2))
    module = export(model, [randint(0, 4, 3), randn(3, 2)], [{0: BATCH}] * 2)
    for size in 2, 5:
        for wrong in torch.tensor([3]), torch.tensor([4]), torch.tensor([0, 4]):
            total = torch.ones(len(wrong), 2, device="xla")
            with pytest.raises(IndexError, match="out of range"):
                module(wrong, total)
            assert total.eq(1).all()
        x, expected = randint(0, 4, size), randn(size, 2)
        total = strided(expected.to("xla"))
        assert_close((module(x, total), total), (model(x, expected), expected), strides=False)


def test_threads_share_an_export_and_lose_no_update():
    model = Function(
        lambda self, i: self.counts.index_add_(0, i, torch.ones(i.shape)) + 0, counts=torch.zeros(2)
    )
    module = export(model, [randint(0, 2, 3)], [{0: BATCH}])

    def run(size):
        if size % 3:
            return module(torch.ones(size, dtype=torch.int64))
        with pytest.raises(IndexError):
            module(torch.arange(size))

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        list(pool.map(run, range(1, 60)))
    assert run(1).tolist() == [0, 1 + sum(size for size in range(60) if size % 3)]


def test_random_numbers_follow_the_seed_as_on_the_device():
    model = Function(
        lambda self, x: F.dropout(x) + torch.randn(x.shape, device=x.device) + torch.rand_like(x)
    )
    module, x, draws = export(model, [randn(4)], [{0: BATCH}]), randn(50).to("xla"), []
    for function in (module, model):
        torch.manual_seed(5)
        draws.append([function(x[:size]).cpu() for size in (50, 9)])
    torch.testing.assert_close(*draws)


@pytest.mark.backends("xla")
def test_lengths_share_compiles():
    model = nn.Sequential(nn.Linear(4, 4), nn.Softmax(0))
    module = export(model, [randn(3, 4)], [{0: BATCH}])
    with count_compiles() as compiles:
        for size in range(33, 49):
            assert_same(module, model, randn(size, 4))
    assert compiles.count <= 3


@pytest.mark.backends("executor")
@pytest.mark.parametrize("dims", [None, {0: BATCH}])
def test_on_the_cpu_an_export_gives_the_very_bits_of_the_tuned_kernels(dims):
    model, x = nn.Sequential(nn.Linear(300, 70), nn.GELU(), nn.LayerNorm(70)), randn(9, 300)
    module = export(model, [x], [dims])
    assert torch.equal(module(x), model.to("xla")(x.to("xla")))


def test_overrides_may_have_any_size_within_the_bounds():
    exported = traced(nn.ReLU(), [randn(4)], [{0: BATCH}])
    exported_program_to_stablehlo(exported, StableHLOExportOptions(override_tracing_arguments=(randn(9),)))
    with pytest.raises(ValueError, match="override_tracing_arguments has"):
        exported_program_to_stablehlo(
            exported, StableHLOExportOptions(override_tracing_arguments=(randn(65),))
        )


def test_a_dynamic_number_is_refused_as_an_argument_and_as_a_result():
    with pytest.raises(NotImplementedError, match="a result that is a dynamic size"):
        export(Function(lambda self, x: (x + 1, x.shape[0])), [randn(4)], [{0: BATCH}])
    with pytest.raises(NotImplementedError, match="not an argument that is a number"):
        export(Function(lambda self, x, n: x * n), [randn(4), 3], [None, Dim.DYNAMIC])
