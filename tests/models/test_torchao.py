"""torchao's quantized models, which must give what they give on the CPU."""

import copy

import pytest
import torch
from support.harness import assert_close, no_fallback, randint, randn
from torch import nn

import lazuli.metrics

ao = pytest.importorskip("torchao.quantization")


def packed_int4():
    from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig

    return PrototypeInt4WeightOnlyConfig(32, set_inductor_config=False)


# Each with the kernel that reads its weights.
CONFIGS = {
    "int8": (lambda: ao.Int8WeightOnlyConfig(set_inductor_config=False), "gemm"),
    "int8 groups": (
        lambda: ao.Int8WeightOnlyConfig(granularity=ao.PerGroup(32), set_inductor_config=False),
        "quantized_gemm",
    ),
    "int4 in bytes": (lambda: ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)), "quantized_gemm"),
    "packed int4": (packed_int4, "quantized_gemm"),
    "int8 activations": (
        lambda: ao.Int8DynamicActivationInt8WeightConfig(set_inductor_config=False),
        "byte_gemm",
    ),
}


def quantized(model, name):
    model = copy.deepcopy(model)
    ao.quantize_(model, CONFIGS[name][0]())
    return model


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize(
    "way", ["moved", "quantized there", pytest.param("compiled", marks=pytest.mark.slow)]
)
@torch.no_grad()
def test_a_quantized_layer(name, way, backend):
    dtype = torch.bfloat16 if way == "moved" else torch.float32
    model, x = nn.Sequential(nn.Linear(64, 80, dtype=dtype)), randn(2, 3, 64, dtype=dtype)
    expected = quantized(model, name)(x)
    counter = f"Kernel::{CONFIGS[name][1]}"
    before = lazuli.metrics.counters().get(counter, 0)
    with no_fallback():
        ours = (
            quantized(model.to("xla"), name) if way == "quantized there" else quantized(model, name).to("xla")
        )
        forward = torch.compile(ours, fullgraph=True) if way == "compiled" else ours
        assert_close(forward(x.to("xla")), expected)
    assert backend != "executor" or lazuli.metrics.counters().get(counter, 0) > before


@torch.no_grad()
def test_weights_that_were_packed_for_a_gpu():
    codes, factors = randint(0, 16, 8, 1024, dtype=torch.uint8), (randn(8, 8, 2) / 99).bfloat16()
    packed = torch._convert_weight_to_int4pack((codes[:, ::2] << 4 | codes[:, 1::2]).to("xla"), 8).cpu()
    weight = ao.Int4TilePackedTo4dTensor(packed, factors, [1, 128], torch.Size([5, 256]))
    scale, zero = factors.float().repeat_interleave(128, 0).permute(2, 1, 0)
    x = randn(3, 256, dtype=torch.bfloat16)
    expected = x.float() @ ((codes - 8.0) * scale + zero)[:5, :256].t()
    with no_fallback():
        assert_close(nn.functional.linear(x.to("xla"), weight.to("xla")), expected.bfloat16(), strides=False)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["int8", "int4 in bytes", "packed int4"])
def test_transformers_quantizes_as_it_loads(name, tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM, TorchAoConfig

    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=80, **sizes)).save_pretrained(tmp_path)

    def logits(device):
        config = TorchAoConfig(CONFIGS[name][0]())
        model = LlamaForCausalLM.from_pretrained(tmp_path, device_map=device, quantization_config=config)
        options = {"do_sample": False, "return_dict_in_generate": True, "output_logits": True}
        return model.generate(torch.arange(3, 13).view(2, 5).to(device), max_new_tokens=3, **options).logits

    expected = logits("cpu")
    with no_fallback():
        assert_close(logits("xla"), expected)
