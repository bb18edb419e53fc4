"""512 tokens from `generate`, with each kind of cache. Run them with `jobs.py --jobs jobs_long.py`."""

import functools

import torch
from workloads_jobs import moved, padded_tokens


def long_text(device, dtype, cache):
    """The second pass is short, and shows what another prompt costs."""
    from transformers import AutoModelForCausalLM

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device)

    def run(rng, turn):
        count = 32 if turn else 512
        out = model.generate(
            **moved(padded_tokens(rng, 1, 20 + 50 * turn, 30 + 50 * turn), device),
            min_new_tokens=count,
            max_new_tokens=count,
            do_sample=False,
            cache_implementation=cache,
        )
        # As bytes, no other token is within the tolerance.
        return out[0].cpu().view(torch.uint8).float().tolist()

    return run


JOBS = {cache: functools.partial(long_text, cache=cache) for cache in ("dynamic", "static")}
