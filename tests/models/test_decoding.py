"""Decoding with transformers: the CPU's tokens, from programs that are compiled once."""

import copy

import pytest
import torch
from support.harness import count_compiles, no_fallback

import torch_xla

SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}


def make_model(name):
    import transformers

    if name == "distilgpt2":
        return transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    # Large weights, so that each token depends on those before it.
    config = transformers.LlamaConfig(vocab_size=50, num_key_value_heads=2, initializer_range=1.0, **SIZES)
    return transformers.LlamaForCausalLM(config).eval()


@pytest.fixture(scope="module", params=["llama", pytest.param("distilgpt2", marks=pytest.mark.slow)])
def models(request):
    torch.manual_seed(0)
    model = make_model(request.param)
    return model, copy.deepcopy(model).to("xla")


@torch.no_grad()
def decode(model, prompt, count):
    """Yields each token as a number, so that reading it is all that ends a step."""
    from transformers import StaticCache

    cache, tokens = StaticCache(model.config, max_cache_len=32), prompt.to(model.device)
    for _ in range(count):
        tokens = model(tokens, past_key_values=cache, use_cache=True).logits[:, -1:].argmax(-1)
        yield tokens.item()


def test_a_loop_over_a_static_cache_compiles_nothing_after_its_third_token(models):
    torch_xla.sync()
    prompt = torch.tensor([[32, 11, 33, 11]])  # "A,B," to GPT-2.
    expected, actual = (decode(model, prompt, 16) for model in models)
    with no_fallback():
        tokens = [next(actual) for _ in range(3)]
        with count_compiles() as compiles:
            tokens += actual
    assert compiles.count == 0
    assert tokens == list(expected) and len(set(tokens)) > 1


@pytest.mark.parametrize("cache", ["dynamic", pytest.param("static", marks=pytest.mark.slow)])
def test_generate_compiles_nothing_for_lengths_that_it_has_seen(models, cache):
    def generate(model, prompt):
        tokens = torch.tensor([prompt], device=model.device)
        options = {"min_new_tokens": 4, "max_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
        return model.generate(
            tokens, attention_mask=torch.ones_like(tokens), cache_implementation=cache, **options
        ).tolist()

    torch_xla.sync()
    for prompt in ([5, 17, 31, 8], [9, 4, 44, 23]):
        with count_compiles() as compiles, no_fallback():
            assert generate(models[1], prompt) == generate(models[0], prompt)
    assert compiles.count == 0
