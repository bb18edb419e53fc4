"""Exports outside Lazuli's Python: in C, in JAX by the code that docs/export.md gives, and as bytecode."""

import os
import re
import runpy
import subprocess
import sys

import numpy as np
import pytest
import torch
from support import TESTS
from support.harness import assert_close, randint, randn
from torch import nn
from torchvision.models.resnet import BasicBlock

import torch_xla.core.xla_model as xm
from lazuli import _native
from torch_xla.stablehlo import StableHLOGraphModule, save_torch_model_as_stablehlo

IN_PYTHON, IN_JAX = re.findall(r"```python\n(.*?)```", (TESTS.parent / "docs/export.md").read_text(), re.S)

RUN_EACH = """
import sys, numpy

for folder, inputs in zip(sys.argv[1::2], sys.argv[2::2]):
    numpy.savez(inputs, *run_export(folder, *numpy.load(inputs).values()))
assert not {"torch", "lazuli"} & sys.modules.keys()
"""


def run_in_jax(scratch, *calls):
    """Each call is a folder and its inputs. They share a process, since JAX is slow to start."""
    paths = [scratch / f"{index}.npz" for index in range(len(calls))]
    command = [sys.executable, "-c", IN_JAX + RUN_EACH]
    for path, (folder, *inputs) in zip(paths, calls, strict=True):
        np.savez(path, *inputs)
        command += [folder, path]
    subprocess.run(command, env={**os.environ, "JAX_PLATFORMS": "cpu"}, check=True, timeout=300)
    return [list(map(torch.from_numpy, np.load(path).values())) for path in paths]


def test_the_manuals_first_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(IN_PYTHON, names := {})
    x = randn(4, 8)
    assert_close(names["module"](x), names["model"](x))


def test_jax_gives_the_same_results(tmp_path):
    convnet = nn.Sequential(nn.Conv2d(3, 8, 3), nn.MaxPool2d(2), BasicBlock(8, 8), nn.AdaptiveAvgPool2d(2))
    convnet(randn(2, 3, 12, 12))
    encoder = nn.Sequential(nn.Embedding(9, 8), nn.TransformerEncoderLayer(8, 2, 16, activation="gelu"))
    cases = [
        (tmp_path / "convnet", convnet.eval(), randn(2, 3, 12, 12)),
        (tmp_path / "encoder", encoder.eval(), randint(0, 9, 5, 2)),
    ]
    for folder, model, x in cases:
        save_torch_model_as_stablehlo(model, (torch.zeros_like(x),), folder)
    stored, tokens, total = TESTS / "exports/version1", torch.tensor([3, 0, 1]), randn(2)

    *results, good, bad = run_in_jax(
        tmp_path,
        *((folder, x) for folder, _, x in cases),
        *((stored, each, total, np.uint64(5), np.uint64(0)) for each in (tokens, tokens + 1)),
    )

    for (folder, model, x), result in zip(cases, results, strict=True):
        assert_close(result[0], model(x), strides=False)
        assert_close(StableHLOGraphModule.load(folder)(x), result[0], rtol=1e-6, atol=1e-6)
    torch.manual_seed(5)
    ours = StableHLOGraphModule.load(stored)(tokens, total)
    assert_close([*ours.values(), torch.tensor(1), total, torch.tensor([False])], good, rtol=0, atol=0)
    assert bad[-1].tolist() == [True]


def test_a_hugging_face_encoder_runs_from_c_at_any_size(tmp_path):
    transformers = pytest.importorskip("transformers")
    examples, native, program = TESTS.parent / "examples/c", _native.folder(), tmp_path / "embed"
    sizes = {"vocab_size": 20, "hidden_size": 8, "intermediate_size": 8, "max_position_embeddings": 12}
    encoder = transformers.BertModel(
        transformers.BertConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    )
    example = runpy.run_path(examples / "export_encoder.py")
    example["export"](encoder, tmp_path)
    flags = [f"-I{native}", f"-L{native}", "-llazuli", f"-Wl,-rpath,{native}"]
    subprocess.run(["cc", examples / "embed_tokens.c", *flags, "-o", program], check=True)

    def embed(*sentences):
        words = [",".join(map(str, sentence)) for sentence in sentences]
        return subprocess.run([program, tmp_path, *words], capture_output=True, text=True, timeout=60)

    for sentences in [[7]], [[1, 2, 3], [4], range(11)]:
        found = torch.from_numpy(np.loadtxt(embed(*sentences).stdout.splitlines(), np.float32, ndmin=2))
        alone = [torch.tensor([sentence]) for sentence in sentences]
        expected = torch.cat([example["Embedder"](encoder)(x, torch.ones_like(x)) for x in alone])
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
    assert "dimension 1 of input 0 (tokens) must be at most 11, but is 12" in embed(range(12)).stderr


def test_bytecode_holds_the_program():
    from jaxlib.mlir import ir
    from jaxlib.mlir.dialects import stablehlo

    pending = randn(3).to("xla").tanh()
    module = StableHLOGraphModule.load(TESTS / "exports/version1")
    for text, bytecode in (
        (module.get_stablehlo_text(), module.get_stablehlo_bytecode("forward")),
        (xm.get_stablehlo([pending]), xm.get_stablehlo_bytecode([pending])),
    ):
        with ir.Context() as context:
            read = str(stablehlo.deserialize_portable_artifact(context, bytecode))
        operations = [set(re.findall(r"(?<!#)stablehlo\.(?!return)\w+", each)) for each in (text, read)]
        assert bytecode.startswith(b"ML\xefR") and operations[0] >= operations[1] != set()


def test_bytecode_of_functions_that_stablehlo_lacks():
    x = randn(3).to("xla")
    pending = x.erf() + x.tanh().asin()
    assert "chlo.erf" in xm.get_stablehlo([pending])
    from jaxlib.mlir import ir
    from jaxlib.mlir.dialects import stablehlo

    with ir.Context() as context:
        read = str(stablehlo.deserialize_portable_artifact(context, xm.get_stablehlo_bytecode([pending])))
    assert "stablehlo.tanh" in read and "chlo.erf %" not in read


def test_bytecode_without_jaxlib_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "jaxlib.mlir.dialects.stablehlo", None)
    with pytest.raises(ImportError, match="pip install jaxlib"):
        xm.get_stablehlo_bytecode([randn(3).to("xla") + 1])
