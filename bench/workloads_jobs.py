"""Whole jobs whose shapes keep changing, for jobs.py.

Each takes a device and a dtype, loads its model, and returns `run(rng, turn)`. That does the job on
inputs whose lengths depend on the turn, and returns numbers to compare with eager's. The first three
download a small model.
"""

import torch
import torch.nn.functional as F
from torch import nn


def padded_tokens(rng, count, shortest, longest):
    lengths = torch.randint(shortest, longest + 1, (count,), generator=rng)
    mask = torch.arange(int(lengths.max())) < lengths[:, None]
    return {
        "input_ids": torch.randint(1000, 20000, mask.shape, generator=rng) * mask,
        "attention_mask": mask.long(),
    }


def moved(batch, device):
    return {name: value.to(device) for name, value in batch.items()}


def generate(device, dtype):
    """32 tokens from a language model, with transformers' default cache, which grows by one each time."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=dtype).to(
        device
    )

    def run(rng, turn):
        prompt = moved(padded_tokens(rng, 1, 20 + 50 * turn, 30 + 50 * turn), device)
        out = model.generate(
            **prompt,
            min_new_tokens=32,
            max_new_tokens=32,
            do_sample=False,
            return_dict_in_generate=True,
            output_logits=True,
        )
        return [
            logits.float().logsumexp(-1).item()
            for logits in out.logits[: 32 if dtype == torch.float32 else 1]
        ]

    return run


def embed(device, dtype):
    """Sentence embeddings for 24 batches, each padded to its longest text."""
    from transformers import AutoModel

    model = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2", dtype=dtype).to(device)

    def run(rng, turn):
        batches = [padded_tokens(rng, 8, 4, 8 + 5 * k + 2 * turn) for k in range(24)]
        with torch.inference_mode():
            return [model(**moved(b, device)).last_hidden_state[:, 0].float().norm().item() for b in batches]

    return run


def finetune(device, dtype):
    """12 AdamW steps on a text classifier, each batch padded to its longest text. bfloat16 means autocast."""
    from transformers import AutoModelForSequenceClassification

    model = AutoModelForSequenceClassification.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").to(
        device
    )
    optimizer = torch.optim.AdamW(model.parameters(), 2e-5, fused=True)

    def run(rng, turn):
        losses = []
        for k in range(12):
            batch = padded_tokens(rng, 16, 4, 16 + 6 * k + 3 * turn) | {
                "labels": torch.randint(2, (16,), generator=rng)
            }
            with torch.autocast(device, torch.bfloat16, enabled=dtype == torch.bfloat16):
                loss = model(**moved(batch, device)).loss
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        return losses

    return run


def graphs(device, dtype):
    """60 Adam steps of message passing, each on a graph of another size. Always float32."""
    layers = nn.ModuleList(
        nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.ReLU()) for _ in range(4)
    ).to(device)
    optimizer = torch.optim.Adam(layers.parameters(), 1e-3)

    def run(rng, turn):
        losses = []
        for _ in range(60):
            nodes = int(torch.randint(500, 2000, (), generator=rng))
            x = torch.randn(nodes, 64, generator=rng).to(device)
            source, target = torch.randint(nodes, (2, 4 * nodes), generator=rng).to(device)
            for layer in layers:
                x = x + layer(torch.zeros_like(x).index_add_(0, target, x[source]))
            loss = F.cross_entropy(x[source], target % 64)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    return run


def photos(device, dtype):
    """A ResNet-18 on 16 pictures, one at a time, each of its own size."""
    from torchvision.models import resnet18

    model = resnet18().eval().to(device, dtype)

    def run(rng, turn):
        sizes = torch.randint(200, 400, (16, 2), generator=rng).tolist()
        with torch.no_grad():
            return [
                model(torch.randn(1, 3, *s, generator=rng).to(device, dtype)).float().norm().item()
                for s in sizes
            ]

    return run


def packed(device, dtype):
    """16 steps of a bidirectional LSTM over packed sequences. Always float32."""
    lstm = nn.LSTM(64, 128, bidirectional=True, batch_first=True).to(device)
    optimizer = torch.optim.SGD(lstm.parameters(), 0.1)

    def run(rng, turn):
        losses = []
        for _ in range(16):
            x, lengths = torch.randn(32, 24, 64, generator=rng), torch.randint(3, 25, (32,), generator=rng)
            states = lstm(
                nn.utils.rnn.pack_padded_sequence(x.to(device), lengths, True, enforce_sorted=False)
            )[0]
            loss = nn.utils.rnn.pad_packed_sequence(states, True, total_length=24)[0].square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    return run


def episodes(device, dtype):
    """A tiny policy acts, with a read for each action, and learns from 20 episodes. Always float32."""
    policy = nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 2)).to(device)
    optimizer = torch.optim.Adam(policy.parameters(), 1e-3)

    def run(rng, turn):
        losses = []
        for length in torch.randint(10, 100, (20,), generator=rng).tolist():
            chosen = []
            for state, luck in zip(
                torch.randn(length, 4, generator=rng), torch.rand(length, generator=rng).tolist(), strict=True
            ):
                log_odds = policy(state.to(device)).log_softmax(-1)
                chosen.append(log_odds[int(log_odds[0].exp().item() < luck)])
            loss = -torch.stack(chosen).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    return run


JOBS = {f.__name__: f for f in (generate, embed, finetune, graphs, photos, packed, episodes)}
