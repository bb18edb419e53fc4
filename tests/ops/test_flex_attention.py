"""The CPU's flex_attention has no backward pass, so the oracle is its formula."""

import math

import pytest
import torch
from support.harness import count_compiles, randn
from torch.nn.attention.flex_attention import (
    AuxRequest,
    BlockMask,
    and_masks,
    create_block_mask,
    flex_attention,
)

import torch_xla.debug.metrics as met

pytestmark = [
    pytest.mark.backends("executor"),
    pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile"),
]

BATCH, HEADS, LENGTH = 2, 4, 12
POSITIONS = torch.meshgrid(*map(torch.arange, (BATCH, HEADS, LENGTH, LENGTH)), indexing="ij")


@pytest.fixture(autouse=True)
def _no_fallback():
    met.clear_all()
    yield
    assert not met.executed_fallback_ops()


def operands(device, length=LENGTH):
    """The query is laid out as a projection leaves it, and two heads share each key."""
    shapes = [(BATCH, length, HEADS, 8), (BATCH, length, 2, 8), (BATCH, length, 2, 6)]
    return [
        randn(*shape, seed=n).transpose(1, 2).to(device).requires_grad_() for n, shape in enumerate(shapes)
    ]


def causal(batch, head, query, key):
    return query >= key


def documents_on(device):
    """No position attends to padding, or from it."""
    ids = torch.tensor([[1] * 5 + [2] * 7, [1] * 9 + [0] * 3], device=device)
    return and_masks(causal, lambda b, h, q, k: (ids[b, q] == ids[b, k]) & (ids[b, k] > 0))


def formula(query, key, value, score_mod, mask):
    key, value = (x.repeat_interleave(2, 1) for x in (key, value))
    scores = query @ key.mT / math.sqrt(8)
    scores = score_mod(scores, *POSITIONS) if score_mod else scores
    is_empty = ~mask.any(-1)
    masked = scores.masked_fill(~mask, -math.inf)
    safe = masked.masked_fill(is_empty[..., None], 0)
    output = (safe.softmax(-1) @ value).masked_fill(is_empty[..., None], 0)
    return output, safe.logsumexp(-1).masked_fill(is_empty, -math.inf), masked.detach().amax(-1)


@pytest.mark.parametrize(("has_bias", "compiled"), [(False, False), (True, False), (True, True)])
def test_outputs_and_gradients(has_bias, compiled):
    def run(device):
        inputs, bias = operands(device), randn(HEADS, 2 * LENGTH, seed=3).to(device).requires_grad_()
        score_mod = (lambda s, b, h, q, k: 3 * (s / 3).tanh() + bias[h, q - k + LENGTH]) if has_bias else None
        if device == "cpu":
            results = formula(*inputs, score_mod, documents_on(device)(*POSITIONS))
        else:
            create, attend = (
                torch.compile(f) if compiled else f for f in (create_block_mask, flex_attention)
            )
            mask = create(documents_on(device), BATCH, None, LENGTH, LENGTH, device, BLOCK_SIZE=4)
            output, aux = attend(*inputs, score_mod, mask, enable_gqa=True, return_aux=AuxRequest(True, True))
            assert output.transpose(1, 2).is_contiguous()
            results = output, *aux
        loss = results[0].sin().sum() + results[1].clamp(min=-9).cos().sum()
        return [x.cpu() for x in (*results, *torch.autograd.grad(loss, inputs + [bias] * has_bias))]

    torch.testing.assert_close(run("xla"), run("cpu"), rtol=1e-5, atol=1e-5)


def test_a_score_that_is_undefined_where_it_is_masked():
    inputs, mask = operands("xla"), create_block_mask(causal, None, None, LENGTH, LENGTH, "xla")
    output = flex_attention(*inputs, lambda s, b, h, q, k: s * (q - k).sqrt(), mask, enable_gqa=True)
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(output.square().sum(), inputs))


def test_compiled_it_skips_the_blocks_that_are_not_listed():
    counts, blocks = torch.tensor([[[1, 2, 1]]]), torch.tensor([[[[0, 1, 2], [2, 0, 1], [1, 0, 2]]]])
    mask = BlockMask.from_kv_blocks(counts.int().to("xla"), blocks.int().to("xla"), BLOCK_SIZE=4)
    with torch.inference_mode():
        found = torch.compile(flex_attention)(*operands("xla"), block_mask=mask, enable_gqa=True)
    listed = torch.tensor([[1, 0, 0], [1, 0, 1], [0, 1, 0]]).bool()[POSITIONS[2] // 4, POSITIONS[3] // 4]
    torch.testing.assert_close(found.cpu(), formula(*operands("cpu"), None, listed)[0])


def test_autocast():
    with torch.autocast("xla"):
        found = flex_attention(*operands("xla"), enable_gqa=True)
    expected = formula(*operands("cpu"), None, POSITIONS[0] >= 0)[0]
    torch.testing.assert_close(found.cpu(), expected.bfloat16(), rtol=2e-2, atol=2e-2)


@pytest.mark.backends("xla")
def test_a_new_mask_compiles_nothing():
    def step(window):
        limit = torch.tensor(window, device="xla")
        mask = create_block_mask(lambda b, h, q, k: (q - k).abs() < limit, None, None, LENGTH, LENGTH, "xla")
        inputs = operands("xla")
        flex_attention(*inputs, lambda s, b, h, q, k: s / limit, mask, enable_gqa=True).sum().backward()
        return inputs[0].grad.cpu()

    step(2)
    with count_compiles() as compiles:
        found = step(5)
    inputs, mask = operands("cpu"), (POSITIONS[2] - POSITIONS[3]).abs() < 5
    formula(*inputs, lambda s, *_: s / 5, mask)[0].sum().backward()
    torch.testing.assert_close(found, inputs[0].grad)
    assert compiles.count == 0


@pytest.mark.slow
def test_a_hugging_face_model_trains():
    from transformers import LlamaConfig, LlamaForCausalLM

    def run(device, attention):
        torch.manual_seed(0)
        sizes = {
            "hidden_size": 32,
            "intermediate_size": 16,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
        }
        config = LlamaConfig(vocab_size=50, num_hidden_layers=2, attn_implementation=attention, **sizes)
        model, ids = LlamaForCausalLM(config).to(device), torch.randint(50, (2, 9)).to(device)
        mask = torch.tensor([[1] * 9, [1] * 6 + [0] * 3], device=device)
        loss = model(ids, mask, labels=ids.masked_fill(mask == 0, -100)).loss
        return [x.cpu() for x in (loss, *torch.autograd.grad(loss, list(model.parameters())))]

    torch.testing.assert_close(run("xla", "flex_attention"), run("cpu", "eager"))
