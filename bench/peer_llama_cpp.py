#!/usr/bin/env python3
"""Time a token of a language model beside llama.cpp, in float32 and with 8-bit weights.

    peer_llama_cpp.py [float32] [int8] [--only lazuli] [--llama-bench PATH]

Lazuli runs transformers' `generate` with a static cache under `torch.compile`; its int8 is torchao's
weight-only. Its tokens must be eager's. llama.cpp runs random weights of the same shapes, as F32 or Q8_0,
on as many threads and at the same positions. Neither side's prompt is timed. Needs the `bench` group.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import torch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FORMS = ("float32", "int8")
TARGET = 1.2


def tensor_shapes(config):
    """By the names that llama.cpp gives a Llama's tensors."""
    width, hidden = config.hidden_size, config.intermediate_size
    queries, keys = (config.head_dim * n for n in (config.num_attention_heads, config.num_key_value_heads))
    shapes = {"token_embd": (config.vocab_size, width), "output_norm": (width,)}
    if not config.tie_word_embeddings:
        shapes["output"] = shapes["token_embd"]
    layer = {
        "attn_norm": (width,),
        "attn_q": (queries, width),
        "attn_k": (keys, width),
        "attn_v": (keys, width),
        "attn_output": (width, queries),
        "ffn_norm": (width,),
        "ffn_gate": (hidden, width),
        "ffn_up": (hidden, width),
        "ffn_down": (width, hidden),
    }
    return shapes | {
        f"blk.{k}.{name}": s for k in range(config.num_hidden_layers) for name, s in layer.items()
    }


def write_random_model(path, config, form):
    import gguf

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    for name, shape in tensor_shapes(config).items():
        values = (0.02 * torch.randn(shape) if len(shape) == 2 else torch.ones(shape)).numpy()
        stored = gguf.GGMLQuantizationType["Q8_0" if form == "int8" and len(shape) == 2 else "F32"]
        writer.add_tensor(f"{name}.weight", gguf.quantize(values, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def llama_cpp_ms(form, args):
    from transformers import AutoConfig

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.gguf")
        write_random_model(path, AutoConfig.from_pretrained(args.model), form)
        options = {"-m": path, "-t": args.threads, "-d": args.prompt, "-p": 0, "-n": args.tokens}
        options |= {"-r": args.rounds, "-ngl": 0, "-fa": "0,1", "-o": "json"}
        command = [args.llama_bench, *(str(word) for option in options.items() for word in option)]
        done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{done.stderr[-2000:]}\nllama-bench failed")
    return min(min(test["samples_ns"]) for test in json.loads(done.stdout)) / 1e6 / args.tokens


def load_model(name, form, device):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    if form == "int8":
        from torchao.quantization import Int8WeightOnlyConfig, quantize_

        quantize_(model, Int8WeightOnlyConfig())
    return model.to(device)


def make_generate(form, device, args):
    """A function from a count to that many tokens after the prompt."""
    from transformers import CompileConfig

    model = load_model(args.model, form, device)
    prompt = torch.randint(1000, 20000, (1, args.prompt), generator=torch.Generator().manual_seed(0))
    options = {"do_sample": False, "attention_mask": torch.ones_like(prompt).to(device)}
    if device == "xla":
        # transformers then compiles the step for one token, as it does by itself on a GPU.
        compiling = CompileConfig(fullgraph=True)
        compiling._compile_all_devices = True
        options |= {"cache_implementation": "static", "max_cache_len": args.prompt + args.tokens + 2}
        options |= {"compile_config": compiling}

    def generate(count):
        tokens = model.generate(prompt.to(device), min_new_tokens=count, max_new_tokens=count, **options)
        return tokens[0, args.prompt :].tolist()

    return generate


def token_ms(generate, args):
    def seconds(count):
        start = time.perf_counter()
        generate(count)
        return time.perf_counter() - start

    short, long = (min(seconds(count) for _ in range(args.rounds)) for count in (2, 2 + args.tokens))
    return 1e3 * (long - short) / args.tokens


def lazuli_ms(form, args):
    import torch_xla  # noqa: F401

    generate = make_generate(form, "xla", args)
    ours = generate(max(args.checked_tokens, 3))[: args.checked_tokens]
    if ours and ours != (expected := make_generate(form, "cpu", args)(len(ours))):
        sys.exit(f"{form}: the tokens are {ours}, and eager's are {expected}")
    return token_ms(generate, args)


def parse_arguments(words=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("forms", nargs="*", metavar="FORM")
    parser.add_argument("--only", choices=("lazuli", "llama.cpp"))
    parser.add_argument("--llama-bench", default="llama-bench", help="the program; by default on the PATH")
    parser.add_argument("--model", default=MODEL, help="one with Llama's architecture")
    parser.add_argument("--prompt", type=int, default=32, help="tokens before those that are timed")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--checked-tokens", type=int, default=16, help="how many to compare with eager's")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    args = parser.parse_args(words)
    if unknown := [form for form in args.forms if form not in FORMS]:
        parser.error(f"{unknown[0]} is not one of {', '.join(FORMS)}")
    if min(args.prompt, args.tokens, args.rounds, args.threads) < 1 or args.checked_tokens < 0:
        parser.error("counts must be positive")
    if args.only != "lazuli" and not shutil.which(args.llama_bench):
        parser.error(f"{args.llama_bench} is not found: install llama.cpp, or pass --only lazuli")
    return args


def main():
    args = parse_arguments()
    os.environ["PJRT_NPROC"] = str(args.threads)
    sides = {"lazuli": lazuli_ms, "llama.cpp": llama_cpp_ms}
    for form in args.forms or FORMS:
        times = {name: side(form, args) for name, side in sides.items() if args.only in (None, name)}
        row = "  ".join(f"{name} {ms:6.2f} ms" for name, ms in times.items())
        ratio = "" if args.only else f"  ratio {times['lazuli'] / times['llama.cpp']:.2f} (target {TARGET})"
        print(f"a token, {form:9}{row}{ratio}", flush=True)


if __name__ == "__main__":
    main()
