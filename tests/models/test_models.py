"""Well-known networks, at small sizes, train a step with no fallback and match the CPU."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support.harness import no_fallback, randint, randn
from torch import nn


def image_model(name, size=32, **config):
    def make():
        import torchvision.models

        model = getattr(torchvision.models, name)(num_classes=5, **config)
        return model, {"x": randn(4, 3, size, size)}

    return make


def resnet():
    from torchvision.models.resnet import BasicBlock, ResNet

    return ResNet(BasicBlock, [1, 1, 1, 1], num_classes=5), {"x": randn(4, 3, 64, 64)}


def vit():
    from torchvision.models import VisionTransformer

    model = VisionTransformer(16, 4, num_layers=2, num_heads=2, hidden_dim=16, mlp_dim=32, num_classes=5)
    nn.init.normal_(model.heads.head.weight)  # It starts at zero, which would hide every other gradient.
    return model, {"x": randn(4, 3, 16, 16)}


def text_model(name, **config):
    def make():
        import transformers

        kind = getattr(transformers, name)
        tokens, mask = randint(1, 50, 2, 8), torch.ones(2, 8, dtype=torch.int64)
        mask[1, 6:] = 0
        model = kind(kind.config_class(vocab_size=50, bos_token_id=1, eos_token_id=2, **config))
        return model, {"input_ids": tokens, "attention_mask": mask, "labels": tokens}

    return make


SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}

QUICK = {"resnet": resnet, "vit": vit}
SLOW = {
    "alexnet": image_model("alexnet", size=96, dropout=0),
    "vgg": image_model("vgg11", dropout=0),
    "efficientnet": image_model("efficientnet_b0", size=64, dropout=0, stochastic_depth_prob=0),
    "mobilenet_v2": image_model("mobilenet_v2", size=64, width_mult=0.25),
    "mobilenet_v3": image_model("mobilenet_v3_small", size=64, width_mult=0.5),
    "densenet": image_model("DenseNet", size=64, growth_rate=4, block_config=(2, 2, 2), num_init_features=8),
    "inception_v3": image_model("inception_v3", size=139, aux_logits=False, init_weights=False),
    "gpt2": text_model("GPT2LMHeadModel", n_embd=16, n_layer=2, n_head=2, n_positions=8),
    "bert": text_model("BertForMaskedLM", **SIZES),
    "t5": text_model(
        "T5ForConditionalGeneration",
        **{"d_model": 16, "d_kv": 4, "d_ff": 32, "num_layers": 2, "num_heads": 4},
        **{"dropout_rate": 0.0, "decoder_start_token_id": 0},
    ),
    "llama": text_model("LlamaForCausalLM", num_key_value_heads=2, **SIZES),
}


def train_step(model, inputs, device, dtype):
    """The loss, the gradients, and how the parameters and buffers changed, each as one vector."""
    model = copy.deepcopy(model).to(device, dtype)
    inputs = {name: x.to(device, dtype if x.is_floating_point() else x.dtype) for name, x in inputs.items()}
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0, momentum=0.9)
    before = [x.detach().cpu().clone() for x in model.parameters()]
    output = model(**inputs)
    loss = output.loss if "labels" in inputs else F.cross_entropy(output, torch.arange(4, device=device))
    loss.backward()
    optimizer.step()
    parts = {
        "loss": [loss],
        "gradients": [x.grad for x in model.parameters() if x.grad is not None],
        "updates": [x.cpu() - old for x, old in zip(model.parameters(), before, strict=True)],
        "buffers": [x for x in model.buffers() if x.is_floating_point()],
    }
    return {name: torch.cat([x.detach().cpu().flatten() for x in xs]) for name, xs in parts.items() if xs}


def distance(actual, expected):
    return float((actual - expected).norm() / expected.norm())


@pytest.mark.parametrize(
    "make",
    [pytest.param(make, id=name) for name, make in QUICK.items()]
    + [pytest.param(make, id=name, marks=pytest.mark.slow) for name, make in SLOW.items()],
)
@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    # In float32 a few inputs of a ReLU round to the other side of zero. float64 checks the formulas tightly.
    [
        pytest.param(torch.float32, 2e-2, id="float32"),
        pytest.param(torch.float64, 1e-6, id="float64", marks=pytest.mark.slow),
    ],
)
def test_training_step_matches_cpu(make, dtype, tolerance):
    model, inputs = make()
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0  # The devices draw different random numbers.
    expected = train_step(model, inputs, "cpu", dtype)
    with no_fallback():
        actual = train_step(model, inputs, "xla", dtype)
    for name, want in expected.items():
        error = distance(actual[name], want)
        allowed = tolerance if name in ("gradients", "updates") else min(tolerance, 1e-4)
        if error >= allowed and dtype == torch.float32 and name in ("gradients", "updates"):
            # In a network as deep as Inception the CPU is itself that far from its float64 result.
            exact = train_step(model, inputs, "cpu", torch.float64)[name]
            error, allowed = distance(actual[name], exact), 2 * distance(want, exact)
        assert error < allowed, f"{name} differ by {error:.1e} of their norm"


def test_a_mixture_of_experts_matches_cpu():
    """Its grouped matmul has no float64 kernel on any device."""
    make = text_model("MixtralForCausalLM", num_key_value_heads=2, num_local_experts=4, **SIZES)
    test_training_step_matches_cpu(make, torch.float32, 1e-4)
