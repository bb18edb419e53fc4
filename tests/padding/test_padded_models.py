"""Whole jobs whose sizes change give the CPU's results in a few programs."""

import random

import pytest
import torch
import transformers
from support import offline
from support.harness import count_compiles

import torch_xla.debug.metrics as met

# While programs are written for a GPU, the executor runs the steps that a GPU would get, and counts them.
pytestmark = [
    pytest.mark.backends("executor"),
    pytest.mark.filterwarnings("error::lazuli.CompileStormWarning"),
]

SMALL = {
    "vocab_size": 500,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}


def llama():
    options = {"num_key_value_heads": 2, "initializer_range": 0.2, "eos_token_id": None, "pad_token_id": 0}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL, **options))


def t5():
    sizes = {"vocab_size": 500, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
    return transformers.T5ForConditionalGeneration(
        transformers.T5Config(**sizes, dropout_rate=0, decoder_start_token_id=0)
    )


def tokens(rng, count, longest, device):
    lengths = torch.tensor([rng.randint(longest // 2, longest) for _ in range(count)])
    mask = torch.arange(int(lengths.max())) < lengths[:, None]
    return {
        "input_ids": (torch.randint(3, 500, mask.shape) * mask).to(device),
        "attention_mask": mask.long().to(device),
    }


def programs_of(job):
    """Compares `job(device, rng)` with the CPU's."""
    failures = met.counter_value("PaddingFailure")
    torch.manual_seed(0)
    want = job("cpu", random.Random(0))
    with offline.writing(), count_compiles() as compiles:
        torch.manual_seed(0)
        torch.testing.assert_close(job("xla", random.Random(0)), want, rtol=1e-4, atol=1e-4)
    assert met.counter_value("PaddingFailure") == failures
    return compiles.count


@pytest.mark.parametrize(
    ("make", "count", "options", "most"),
    [
        (llama, 512, {}, 8),
        (llama, 512, {"cache_implementation": "static"}, 8),
        (llama, 60, {"num_beams": 3}, 8),
        (llama, 60, {"repetition_penalty": 1.3}, 8),
        (t5, 60, {"num_beams": 2}, 16),
    ],
)
def test_generation(make, count, options, most):
    def job(device, rng):
        lengths = {"min_new_tokens": count, "max_new_tokens": count}
        return make().eval().to(device).generate(**tokens(rng, 1, 20, device), **lengths, **options).cpu()

    assert programs_of(job) <= most


@pytest.mark.parametrize(("make", "most"), [(llama, 18), (t5, 18)])
def test_fine_tuning_on_batches_of_any_length(make, most):
    def job(device, rng):
        model = make().to(device)
        optimizer, losses = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9), []
        for _ in range(30):
            batch = tokens(rng, 4, rng.randint(10, 90), device)
            labels = (
                batch["input_ids"]
                if make is llama
                else tokens(rng, 4, rng.randint(8, 30), device)["input_ids"]
            )
            loss = model(**batch, labels=labels).loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses, [weight.detach().cpu() for weight in model.parameters()]

    assert programs_of(job) <= most
