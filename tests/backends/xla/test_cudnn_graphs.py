"""What XLA's real CUDA plugin, and the installed cuDNN, make of attention. No kernel runs."""

import re

import null_cuda
import pytest
import torch
import torch.nn.functional as F
from compile_all.attention import tasks
from null_cuda import host
from support import offline
from support.attention import CASES, calls_for, calls_in
from support.cudnn import CAPABILITIES, CudnnCompiler

import torch_xla
import torch_xla.debug.metrics as met
from lazuli import _native
from lazuli.offline import programs
from lazuli.offline.compiler import CompilerError

pytestmark = [pytest.mark.cuda_plugin, pytest.mark.backends("executor")]


def written(name, capability, folder):
    """The paths of a task's programs."""
    folder.mkdir()
    with offline.writing():
        programs.write_to(_native.core(), folder, capability)
        tasks()[name]()
    return [program.path for program in programs.read(folder)]


def build(names, capability, folder):
    with CudnnCompiler(capability) as compiler:
        for number, name in enumerate(names):
            paths = written(name, capability, folder / str(number))
            if case := CASES.get(name.removeprefix("attention ")):
                assert [calls_in(path.read_text()) for path in paths] == [calls_for(case, capability)], name
            for path in paths:
                compiler.compile(path)


@pytest.mark.parametrize(
    ("capability", "name"),
    [
        (80, "width 160"),
        (90, "grouped, deterministically"),
        (100, "repeated"),
        (90, "grouped, at changing lengths"),
    ],
)
def test_cudnn_builds_the_graphs(capability, name, tmp_path):
    build([f"attention {name}"], capability, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("capability", CAPABILITIES)
def test_cudnn_builds_all_the_graphs(capability, tmp_path):
    build(tasks(), capability, tmp_path)


@pytest.mark.parametrize(
    ("name", "mask_type", "has_bias"),
    [
        ("plain", "PADDING", False),
        ("grouped", "PADDING_CAUSAL", False),
        ("repeated", "NO_MASK", True),
        ("dropout", "NO_MASK", True),
    ],
)
def test_padded_attention_stays_on_cudnn(name, mask_type, has_bias, tmp_path):
    exact, _, padded = (
        path.read_text()
        for path in written(f"attention {name}, at changing lengths", 90, tmp_path / "programs")
    )
    assert calls_in(padded) == calls_in(exact) == calls_for(CASES[name], 90)
    assert (
        set(re.findall(r"mask_type\\22: \\22(\w+)", padded)) == {mask_type}
        and ("ScaleBias" in padded) == has_bias
    )
    key_heads = [re.findall(r"fmha.* : \(tensor<\w+>, tensor<2x(\d+)x", text) for text in (exact, padded)]
    assert key_heads[0] == key_heads[1] != []


def test_cudnn_is_really_asked(tmp_path):
    (path,) = written("attention plain", 80, tmp_path / "programs")
    with CudnnCompiler(75) as compiler, pytest.raises(CompilerError, match="requires SM80"):
        compiler.compile(path)


# ---- Refusals, through the real client ----


def steps_with_a_refused_call():
    """Two different ones. Returns how many lost something, came from the disk, and ran as a CUDA graph."""
    case = CASES["width 256"]
    for count in (1, 2):
        kept = [case.results(*case.tensors()) for _ in range(count)]  # noqa: F841
        torch_xla.sync(wait=True)
    counters = [met.counter_value(name) or 0 for name in ("PortableRecompile", "PersistentCacheHit")]
    return *counters, null_cuda.calls("cuGraphLaunch") >= 2


@pytest.mark.xdist_group("null_cuda")
def test_a_refusal_is_met_once_and_costs_no_flag(tmp_path):
    """On compute capability 10.0, the plugin takes this backward call only from cuDNN 9.23 on."""
    variables = {"NULL_CUDA_CAPABILITY": 100, "NULL_CUDA_CUDNN": 91900, "PT_XLA_DEBUG": 1}
    variables |= {"LAZULI_DISK_CACHE_MIB": 64, "XLA_PERSISTENT_CACHE_PATH": tmp_path}
    first, second = (host.call(steps_with_a_refused_call, **variables) for _ in range(2))
    assert (first.result, second.result) == ([2, 0, True], [0, 2, True])
    assert first.printed.count("refused a step") == 1
    assert first.printed.count("refused a call of cuDNN's attention: Num hidden_dim") == 1
    assert "refused" not in second.printed


# ---- Around the calls ----


def kernels_in(compiled):
    """The types of their results, without cuDNN's."""
    entry = compiled.hlo[compiled.hlo.index("\nENTRY") :]
    return re.findall(r" = (.*?) (?:fusion|copy|transpose)\(", entry)


@pytest.mark.xdist_group("h100")
@pytest.mark.parametrize("name", ["causal", "heads first", "grouped"])
def test_operands_are_read_where_they_lie(name):
    case = CASES[name]
    q, k, v, grad, mask = case.tensors()
    leaves, output = case.forward(q, k, v, mask)
    if not case.heads_first[0]:
        output, grad = output.transpose(1, 2).contiguous(), grad.transpose(1, 2).contiguous()
    grads = torch.autograd.grad(output, leaves, grad.to("xla"))
    # A sum, since the step's outputs would be row-major in the order of attention's dimensions.
    assert kernels_in(offline.compile_tensors([sum(x.flatten()[1] for x in (output, *grads))])) == ["bf16[]"]


@pytest.mark.xdist_group("h100")
def test_one_query_reads_the_cache_with_no_copy():
    case = CASES["one query"]
    q, k, v, _, mask = case.tensors()
    assert offline.compile_tensors([case.forward(q, k, v, mask)[1]]).memory.scratch < v.nbytes


@pytest.mark.xdist_group("h100")
def test_dropout_holds_the_mask_of_one_layer_at_a_time():
    y = x = torch.zeros(1, 8, 1024, 8, dtype=torch.bfloat16).to("xla").requires_grad_()
    mask = torch.ones(1, 1024, dtype=torch.bool).to("xla")
    with offline.writing():
        for _ in range(3):
            y = F.scaled_dot_product_attention(y, y, y, mask, dropout_p=0.1)
    compiled = offline.compile_tensors(torch.autograd.grad(y, x, y))
    assert compiled.memory.scratch < 1.5 * (8 * 1024 * 1024 * 2)
