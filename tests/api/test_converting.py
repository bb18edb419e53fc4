"""Marked regions in an export, and exports as SavedModels. Most of the latter run only beside TensorFlow."""

import sys

import pytest
import torch
import torch.nn.functional as F
from support.harness import assert_close, randn
from torch import nn

from torch_xla import stablehlo
from torch_xla import tf_saved_model_integration as saving
from torch_xla.experimental.mark_pattern_utils import StableHLOCompositeBuilder

pytestmark = pytest.mark.backends("executor")


@pytest.mark.parametrize("strict", [False, True])
def test_a_marked_region_is_exported_inline(strict):
    class Marked(nn.Linear):
        builder = StableHLOCompositeBuilder("test.attention", {"scale": 0.25})

        def forward(self, x):
            q, k = self.builder.mark_inputs(super().forward(x), x)
            return self.builder.mark_outputs(F.scaled_dot_product_attention(q, k, k, scale=0.25)) + x

    model, x = Marked(4, 4), randn(2, 3, 4)
    expected = F.scaled_dot_product_attention(F.linear(x, *model.parameters()), x, x, scale=0.25) + x
    module = stablehlo.exported_program_to_stablehlo(torch.export.export(model, (x,), strict=strict))
    assert_close(module(x), expected.detach())
    assert "composite" not in module.get_stablehlo_text()
    with pytest.raises(ValueError, match="only tensors, not a float"):
        model.builder.mark_inputs(x, 0.25)


def test_without_tensorflow_it_says_to_install_it(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    with pytest.raises(ImportError, match="pip install tensorflow"):
        saving.save_torch_module_as_tf_saved_model(nn.Tanh(), (randn(2),), tmp_path)


@pytest.fixture
def tf():
    return pytest.importorskip("tensorflow")


def test_the_command_converts_an_export(tf, monkeypatch, tmp_path, capsys):
    layers = [
        nn.Conv2d(3, 4, 3),
        nn.BatchNorm2d(4),
        nn.GELU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(36, 2),
    ]
    model, x = nn.Sequential(*layers).eval(), randn(2, 3, 8, 8)
    arguments = [str(tmp_path / "export"), str(tmp_path / "saved"), "-k", "predict", "-a", "model"]
    monkeypatch.setattr(sys, "argv", ["convert", *arguments])
    with pytest.raises(SystemExit):
        saving.main()
    assert "is not an export" in capsys.readouterr().err
    stablehlo.save_torch_model_as_stablehlo(model, (torch.zeros_like(x),), arguments[0])
    saving.main()
    served = tf.saved_model.load(arguments[1]).signatures["predict"](args_0=x.numpy())
    torch.testing.assert_close(torch.tensor(served["output_0"].numpy()), model(x))


def test_a_saved_model_keeps_state_draws_and_checks(tf, tmp_path):
    class Counting(nn.Embedding):
        def __init__(self):
            super().__init__(5, 2, dtype=torch.bfloat16)
            self.register_buffer("_calls", torch.tensor(0))

        def forward(self, ids, more):
            self._calls.add_(1)
            return super().forward(ids).float(), self._calls + more, torch.rand(8)

    model, ids = Counting(), torch.tensor([4, 1])
    saving.save_torch_module_as_tf_saved_model(model, (ids, ids), tmp_path)
    saved = tf.saved_model.load(str(tmp_path))
    first = saved.f([4, 1], [0, 10])
    with pytest.raises(tf.errors.InvalidArgumentError, match="index"):
        saved.f([5, 1], [0, 10])
    second = saved.f([4, 1], [0, 10])
    assert first[0].numpy().tolist() == model.weight[ids].tolist()
    assert [each[1].numpy().tolist() for each in (first, second)] == [[1, 11], [2, 12]]
    assert (first[2].numpy() != second[2].numpy()).all()


def test_what_a_saved_model_cannot_hold_is_refused(tf, tmp_path):
    model, x = nn.Linear(2, 2), randn(3, 2)
    with pytest.raises(NotImplementedError, match="dynamic"):
        saving.save_torch_module_as_tf_saved_model(model, (x,), tmp_path, ({0: torch.export.Dim("rows")},))
    exported, options = (
        torch.export.export(model, (x,)),
        stablehlo.StableHLOExportOptions(export_weights=False),
    )
    with pytest.raises(ValueError, match="no weights"):
        saving.make_tf_function(stablehlo.exported_program_to_stablehlo(exported, options))
    assert not list(tmp_path.iterdir())
    (result,) = saving.make_tf_function(stablehlo.exported_program_to_stablehlo(exported))(x.numpy())
    torch.testing.assert_close(torch.tensor(result.numpy()), model(x))
