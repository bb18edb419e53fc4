"""What importing torch_xla changes in torch and in other libraries, and what it leaves alone."""

import re
import subprocess
import sys
import threading

import pytest
import torch
import torch.nn.functional as F
from support import CHECKOUT
from support.harness import randn, same_as_cpu
from torch.random import fork_rng as fork_rng_imported_earlier
from torch.utils.checkpoint import checkpoint

import torch_xla.debug.metrics as met

pytestmark = pytest.mark.backends("executor")

PAGE = CHECKOUT / "docs" / "contributing" / "patches.md"


def run(script):
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


CHANGES = """
import sys, torch, torch._dynamo, torch._inductor.compile_fx

def functions():
    modules = [module for name, module in sys.modules.items() if name.split(".")[0] == "torch"]
    classes = {id(x): x for module in modules for x in vars(module).values() if type(x) in kinds}
    return {
        (id(owner), name): (owner, value)
        for owner in (*modules, *classes.values()) for name, value in vars(owner).items()
        if type(value).__name__ in ("function", "_Engine", "_EngineBase")
    }

kinds = (type, type(torch.Tensor), type(torch.autograd.Variable))
before = functions()
owners = {owner for owner, _ in before}
import torch_xla, torch_xla_py, accelerate, kernels
from lazuli.patches import registry

for key, (owner, value) in functions().items():
    if key[0] in owners and before.get(key, [None, None])[1] is not value:
        name = f"{owner.__name__}.{key[1]}" if isinstance(owner, type) else key[1]
        assert name in registry.patched, name
print(*registry.patched)
"""


@pytest.mark.jobs
def test_each_change_is_registered_and_documented():
    patched = run(CHANGES).split()
    documented = re.findall(r"`([\w.]+)`", PAGE.read_text())
    assert {"compile_fx", "Tensor.type", "PartialState.__init__", "_validate_device_type"} <= set(patched)
    assert [name for name in patched if not any(f".{text}".endswith(f".{name}") for text in documented)] == []


def test_a_lone_process_is_accelerates_local_main_and_the_backend_needs_no_import():
    pytest.importorskip("accelerate")
    run(
        "from accelerate import Accelerator; import os, torch\n"
        "assert Accelerator().is_local_main_process and Accelerator().device.type == 'xla'\n"
        "assert 'LOCAL_RANK' not in os.environ\n"
        "torch.distributed.init_process_group('xla', init_method='xla://')"
    )


@same_as_cpu
def test_a_loaded_transformers_model_trains(device, tmp_path):
    transformers = pytest.importorskip("transformers")

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    transformers.LlamaModel(transformers.LlamaConfig(vocab_size=8, **sizes)).save_pretrained(tmp_path)
    load = transformers.AutoModel.from_pretrained
    models = load(tmp_path).to(device).train(), load(tmp_path, device_map=device).train().eval()
    return [model(torch.tensor([[1, 2, 3]], device=device)).last_hidden_state for model in models]


# ---- Autograd's threads ----


@pytest.mark.parametrize("is_on", [True, False])
@pytest.mark.parametrize("root", ["xla", "cpu"])
def test_backward_runs_on_its_caller_and_leaves_the_setting_alone(root, is_on):
    threads = []
    with torch.autograd.set_multithreading_enabled(is_on):
        x = torch.ones(3, device="xla", requires_grad=True)
        x.register_hook(lambda _: threads.append(threading.current_thread()))
        (x * 2).sum().to(root).backward()
        assert torch.autograd.is_multithreading_enabled() == is_on
    assert threads == [threading.current_thread()] and x.grad.tolist() == [2, 2, 2]


# ---- fork_rng ----


@pytest.mark.parametrize("fork_rng", [torch.random.fork_rng, fork_rng_imported_earlier])
@pytest.mark.parametrize(
    "options", [{}, {"devices": []}, {"devices": [torch.device("xla")]}, {"device_type": "xla"}], ids=str
)
def test_fork_rng_restores_the_stream(fork_rng, options):
    torch.rand(3, device="xla")
    before = torch.xla.get_rng_state()
    with pytest.raises(KeyError), fork_rng(**options):
        torch.manual_seed(1)
        torch.rand(3, device="xla")
        raise KeyError
    assert torch.equal(torch.xla.get_rng_state(), before)
    with fork_rng(**options, enabled=False):
        torch.rand(3, device="xla")
    assert not torch.equal(torch.xla.get_rng_state(), before)


# ---- torch.compile ----


@pytest.fixture
def _fresh_dynamo():
    torch._dynamo.reset()
    met.clear_counters()


@pytest.mark.usefixtures("_fresh_dynamo")
@pytest.mark.parametrize(
    "options",
    [{}, {"mode": "reduce-overhead"}, {"mode": "max-autotune"}, {"dynamic": True, "fullgraph": True}],
    ids=str,
)
def test_the_default_backend_is_openxla_on_xla(options):
    model, x = torch.nn.Linear(8, 2), randn(4, 8)
    expected = torch.autograd.grad(model(x).square().sum(), model.weight)
    torch.compile(model.to("xla"), **options)(x.to("xla")).square().sum().backward()
    torch.testing.assert_close(model.weight.grad.cpu(), expected[0])
    assert met.counter_value("DynamoReplay") == 2


@pytest.mark.usefixtures("_fresh_dynamo")
def test_the_default_backend_with_tensors_that_the_graph_makes():
    assert torch.compile(lambda x: x.to("xla") + 1)(torch.ones(2)).tolist() == [2, 2]
    assert torch.compile(lambda x: x + torch.ones(2, device="xla"))(torch.ones(2).to("xla")).tolist() == [
        2,
        2,
    ]
    assert torch.compile(lambda: torch.arange(2, device="xla") * 3)().tolist() == [0, 3]


@pytest.mark.usefixtures("_fresh_dynamo")
def test_other_devices_keep_inductor(monkeypatch):
    def stop(*args, **kwargs):
        raise LookupError("reached Inductor")

    monkeypatch.setattr("torch._inductor.compile_fx._compile_fx_main", stop)
    with pytest.raises(Exception, match="reached Inductor"):
        torch.compile(lambda x: x.type(torch.float64).sin(), fullgraph=True)(torch.ones(2))


@pytest.mark.usefixtures("_fresh_dynamo")
@pytest.mark.parametrize("backend", ["inductor", "openxla", "aot_eager"])
def test_a_compiled_checkpoint_draws_the_same_twice(backend):
    def block(x):
        return F.dropout(x) * torch.rand(256, device="xla")

    compiled = torch.compile(lambda x: checkpoint(block, x, use_reentrant=False), backend=backend)
    results = []
    for _ in range(2):
        x = torch.ones(256, device="xla", requires_grad=True)
        results.append(y := compiled(x))
        drawn = torch.xla.get_rng_state()
        y.sum().backward()
        torch.testing.assert_close(x.grad, y)
        assert torch.equal(torch.xla.get_rng_state(), drawn) and 64 < y.count_nonzero() < 192
    assert not torch.equal(*results)


@pytest.mark.usefixtures("_fresh_dynamo")
def test_a_quantized_weight_is_not_flattened_for_each_call_but_its_changes_are_seen(monkeypatch):
    quantization = pytest.importorskip("torchao.quantization")
    layer, x, graphs = torch.nn.Linear(8, 4), randn(2, 8).to("xla"), []
    quantization.quantize_(layer, quantization.Int8WeightOnlyConfig())
    weight = layer.to("xla").weight
    compiled = torch.compile(lambda x: layer(x), backend=lambda graph, _: graphs.append(graph) or graph)

    def graphs_after_a_call():
        with torch.no_grad():
            torch.testing.assert_close(compiled(x), layer(x))
        return len(graphs)

    assert graphs_after_a_call() == 1
    with monkeypatch.context() as patch:
        patch.setattr(type(weight), "__tensor_flatten__", None)
        assert graphs_after_a_call() == 1
    weight.reduce_range = not weight.reduce_range
    assert graphs_after_a_call() == 2
    weight.act_pre_scale = torch.full((8,), 2.0).to("xla")
    assert graphs_after_a_call() == 3


def test_torchs_scripted_optimizers_can_still_be_imported():
    from torch.distributed.optim import functional_sgd

    weight = torch.ones(2)
    functional_sgd._FunctionalSGD([weight], lr=0.5).step([torch.ones(2)])
    assert weight.tolist() == [0.5, 0.5]
