"""XLA must neither merge a checkpoint's recomputation with the original, nor run it before it is needed."""

import functools

import pytest
import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from support.harness import assert_matches_cpu, randn
from support.programs import run_python
from torch import nn

import lazuli.runtime
import torch_xla.utils.checkpoint

pytestmark = pytest.mark.backends("xla")

CHECKPOINTS = {
    "reentrant": functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=True),
    "not reentrant": functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=False),
    "torch_xla": torch_xla.utils.checkpoint.checkpoint,
}
each_checkpoint = pytest.mark.parametrize("checkpoint", CHECKPOINTS.values(), ids=CHECKPOINTS)


def make_blocks(dropout=0.0):
    return nn.ModuleList(
        nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 9), nn.GELU(), nn.Dropout(dropout), nn.Linear(9, 4))
        for _ in range(3)
    )


def gradients(blocks, x, run):
    y = x = x.detach().requires_grad_()
    for block in blocks:
        y = y + run(block, y)
    y.square().sum().backward()
    return [x.grad, *(parameter.grad for parameter in blocks.parameters())]


def barriers(tensors, **target):
    text = lazuli.runtime.stablehlo(tensors, **target)
    return [line for line in text.splitlines() if "optimization_barrier" in line]


@each_checkpoint
@pytest.mark.parametrize("target", [{}, {"cuda": True}, {"tpu": True}])
def test_each_recomputation_gets_one_barrier(checkpoint, target):
    found = barriers(gradients(make_blocks(0.5).to("xla"), randn(5, 4).to("xla"), checkpoint), **target)
    assert len(found) == 3
    # The block's input, and the gradient that the recomputation waits for.
    assert all(line.split("->")[1].count("tensor<5x4xf32>") >= 2 for line in found)


@each_checkpoint
def test_the_gradients_are_right(checkpoint):
    assert_matches_cpu(gradients, make_blocks(), randn(5, 4), checkpoint, grad=False, rtol=1e-4, atol=1e-4)


@each_checkpoint
def test_dropout_is_replayed_behind_the_barrier(checkpoint):
    def run(how):
        torch.manual_seed(0)
        return [grad.cpu() for grad in gradients(make_blocks(0.5).to("xla"), randn(5, 4).to("xla"), how)]

    torch.testing.assert_close(run(checkpoint), run(nn.Module.__call__), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_transformers_gets_a_barrier_for_each_layer(use_reentrant):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=20, hidden_size=16, intermediate_size=24, num_hidden_layers=2, num_attention_heads=2
    )
    model, tokens = transformers.LlamaForCausalLM(config).to("xla"), torch.randint(20, (2, 6)).to("xla")

    def count():
        model.zero_grad()
        model(
            tokens,
            attention_mask=torch.ones(1, 1, 6, 6, dtype=torch.bool).tril().to("xla"),
            labels=tokens,
            use_cache=False,
        ).loss.backward()
        return len(barriers([parameter.grad for parameter in model.parameters()], cuda=True))

    assert count() == 0
    lazuli.runtime.end_step()
    model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    assert count() == 2


def test_ordinary_programs_get_none():
    blocks, x = make_blocks(0.5).to("xla"), randn(5, 4).to("xla")
    assert not barriers(gradients(blocks, x, nn.Module.__call__))
    assert not barriers([blocks[0](torch.randn(5, 4, device="xla")) for _ in range(2)])
    state = x
    for _ in range(4):
        state = F.tanh(state + blocks[0][:2](x)[:, :4])
    assert not barriers([state])


def test_the_peak_of_memory_falls():
    source = """
        import re, torch, torch_xla
        from torch import nn
        from torch.utils.checkpoint import checkpoint

        def train(rows, run):
            blocks = [nn.Sequential(nn.Linear(8, 1024), nn.Tanh(), nn.Linear(1024, 8)) for _ in range(12)]
            y = x = torch.randn(rows, 8).to("xla").requires_grad_()
            for block in blocks:
                y = y + run(block.to("xla"), y)
            y.sum().backward()
            x.grad.cpu()
            # Not getrusage, whose peak starts at the parent's.
            return int(re.search("VmHWM:(.*)kB", open("/proc/self/status").read())[1])

        again = lambda block, y: checkpoint(block, y, use_reentrant=False)
        idle, recomputing, keeping = train(8, again), train(8192, again), train(8192, nn.Module.__call__)
        assert recomputing - idle < (keeping - idle) / 2, (idle, recomputing, keeping)
    """
    run_python(source)
