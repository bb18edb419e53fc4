"""Fine-tuning published models as their users write it. The weights are downloaded from Hugging Face."""

import json

import pytest
import torch
from safetensors.torch import load_file
from support import CHECKOUT
from support.example_runs import assert_stayed_on_the_device
from support.harness import no_fallback
from support.jobs import run_script

pytestmark = pytest.mark.examples


def fine_tune(folder, *options):
    """What the example prints, its losses, and its adapter's weights."""
    done = run_script(CHECKOUT / "examples/finetune_lora.py", folder, "--quick", *options)
    assert done.returncode == 0, done.stderr[-4000:]
    history = json.loads((folder / "checkpoint-3/trainer_state.json").read_text())["log_history"]
    losses = [entry["loss"] for entry in history]
    assert done.stdout.count("{'loss':") == len(losses) == 3
    return done.stdout, losses, load_file(folder / "adapter/adapter_model.safetensors")


def answer(output):
    return next(line for line in output.splitlines() if line.startswith("What is Lazuli?"))


def test_lora_example_gives_the_cpus_losses(tmp_path):
    """On some processors PyTorch takes minutes in bfloat16, so the oracle is its float32."""
    options = ("--dtype", "float32", "--lr", "1e-3")
    cpu_output, cpu_losses, cpu_adapter = fine_tune(tmp_path / "cpu", "--device", "cpu", *options)
    output, losses, adapter = fine_tune(tmp_path / "xla", *options)
    assert losses == pytest.approx(cpu_losses, rel=1e-4) and losses[2] < losses[0] - 0.1
    assert answer(output) == answer(cpu_output)
    ours, cpus = (
        torch.cat([w.flatten() for n, w in ws.items() if "lora_B" in n]) for ws in (adapter, cpu_adapter)
    )
    assert (ours - cpus).norm() < 0.01 * cpus.norm()
    assert_stayed_on_the_device(output, most_compiles=15)

    # The defaults: the model's own bfloat16, and a rate at which three steps change little.
    output, losses, adapter = fine_tune(tmp_path / "defaults")
    assert losses == pytest.approx(cpu_losses[:1] * 3, rel=2**-6) and answer(output) == answer(cpu_output)
    assert all(weight.any() for weight in adapter.values())
    assert_stayed_on_the_device(output, most_compiles=15)


def bert():
    from transformers import AutoModelForMaskedLM, AutoTokenizer

    name = "google-bert/bert-base-uncased"
    tokenize = AutoTokenizer.from_pretrained(name)
    texts = ["Lapis lazuli is a deep {} stone.", "The sky is {}."]
    batch = tokenize([text.format("[MASK]") for text in texts], padding=True, return_tensors="pt")
    is_masked = batch.input_ids == tokenize.mask_token_id
    labels = torch.where(is_masked, tokenize.convert_tokens_to_ids("blue"), -100)
    # The devices draw different random numbers.
    options = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    return lambda: AutoModelForMaskedLM.from_pretrained(name, **options), {**batch, "labels": labels}


def vit():
    from sklearn.datasets import load_sample_images
    from transformers import AutoImageProcessor, AutoModelForImageClassification

    name = "google/vit-base-patch16-224"
    batch = AutoImageProcessor.from_pretrained(name)(
        load_sample_images().images[1].copy(), return_tensors="pt"
    )
    return lambda: AutoModelForImageClassification.from_pretrained(name), {
        **batch,
        "labels": torch.tensor([985]),
    }


@pytest.mark.parametrize("prepare", [bert, vit])
def test_a_training_step_of_a_pretrained_model(prepare):
    load, batch = prepare()

    def train(device):
        model, given = load().to(device).train(), {name: x.to(device) for name, x in batch.items()}
        optimizer, before = torch.optim.SGD(model.parameters(), 1e-4), model(**given).loss
        before.backward()
        optimizer.step()
        with torch.no_grad():
            after = model(**given).loss
        return before.item(), after.item(), torch.cat([p.grad.cpu().flatten() for p in model.parameters()])

    *expected, expected_gradient = train("cpu")
    with no_fallback():
        *losses, gradient = train("xla")
    assert losses == pytest.approx(expected, rel=1e-3) and losses[1] < 0.99 * losses[0]
    assert torch.dist(gradient, expected_gradient) < 1e-3 * expected_gradient.norm()
