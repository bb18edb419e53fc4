"""Published models with their real weights, which are downloaded from Hugging Face."""

import pytest
import torch
from support.harness import no_fallback

pytestmark = pytest.mark.slow


def test_resnet50_gives_the_cpus_top_classes():
    from sklearn.datasets import load_sample_images
    from transformers import AutoImageProcessor, AutoModelForImageClassification

    name = "microsoft/resnet-50"
    photos = [photo.copy() for photo in load_sample_images().images]
    pixels = AutoImageProcessor.from_pretrained(name)(photos, return_tensors="pt").pixel_values
    model = AutoModelForImageClassification.from_pretrained(name).eval()
    with torch.no_grad():
        expected = model(pixels).logits
        with no_fallback():
            logits = model.to("xla")(pixels.to("xla")).logits
            assert logits.topk(5).indices.tolist() == expected.topk(5).indices.tolist()
    torch.testing.assert_close(logits.cpu(), expected, rtol=1e-4, atol=1e-4)


def test_distilgpt2_gives_the_cpus_greedy_text():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name).eval()
    prompt = tokenizer("The deep blue of lapis lazuli comes from", return_tensors="pt")
    options = {"max_new_tokens": 8, "do_sample": False, "pad_token_id": tokenizer.eos_token_id}
    expected = model.generate(**prompt, **options)
    with no_fallback():
        tokens = model.to("xla").generate(**prompt.to("xla"), **options)
    assert tokens.shape[1] == prompt.input_ids.shape[1] + 8
    assert tokens.tolist() == expected.tolist()
