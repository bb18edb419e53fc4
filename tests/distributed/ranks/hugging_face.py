"""Checks that Trainer and accelerate train, save and resume sharded models, and end with one CPU's weights.

PYTHONPATH=tests PJRT_DEVICE=CPU CPU_NUM_DEVICES=2 python tests/distributed/ranks/hugging_face.py FOLDER KIND

KIND is "xla" for XlaFullyShardedDataParallel on ranks, "spmd" for SpmdFullyShardedDataParallel, and "torch1"
or "torch2" for that version of PyTorch's FSDP.
"""

import contextlib
import functools
import os
import pathlib
import shutil
import sys
from unittest import mock

import accelerate
import peft
import pytest
import torch
from safetensors.torch import load_file
from support import jobs
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met
import torch_xla.distributed.spmd as xs
import torch_xla.distributed.xla_multiprocessing as xmp
import torch_xla.runtime as xr
from lazuli import sharding
from torch_xla.distributed import fsdp
from torch_xla.distributed.fsdp.wrap import transformer_auto_wrap_policy
from torch_xla.distributed.zero_redundancy_optimizer import ZeroRedundancyOptimizer
from torch_xla.experimental.spmd_fully_sharded_data_parallel import SpmdFullyShardedDataParallel

FOLDER, KIND, DEVICES = pathlib.Path(sys.argv[1]), sys.argv[2], int(os.environ["CPU_NUM_DEVICES"])
RANKS = 1 if KIND == "spmd" else DEVICES
VERSION = {"torch1": 1, "torch2": 2}.get(KIND)
STEPS, BATCH, MAX_NORM = 4, 8, 0.5
ADAM = {"lr": 0.01, "eps": 1e-2}  # With a small eps, Adam would hide a gradient of the wrong scale.
TOKENS = torch.randint(20, (STEPS * BATCH, 6), generator=torch.Generator().manual_seed(0))
SAMPLES = [{"input_ids": row, "labels": row} for row in TOKENS]


def make_model(is_tied=True, has_adapter=False):
    """Some of its sizes divide by no number of ranks."""
    sizes = {"vocab_size": 20, "hidden_size": 6, "intermediate_size": 7, "num_attention_heads": 1}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, tie_word_embeddings=is_tied, **sizes))
    if has_adapter:
        jobs.fill(model)
        model = peft.get_peft_model(
            model, peft.LoraConfig(r=3, target_modules=["q_proj"], task_type="CAUSAL_LM")
        )
    return jobs.fill(model)


def trained_on_one_cpu(model, steps=STEPS, smoothing=0.0):
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0, **ADAM)
    for step, tokens in enumerate(TOKENS.split(BATCH)[:steps]):
        optimizer.zero_grad()
        optimizer.param_groups[0]["lr"] = ADAM["lr"] * (1 - step / STEPS)
        logits = model(tokens).logits[:, :-1].flatten(0, 1)
        torch.nn.functional.cross_entropy(
            logits, tokens[:, 1:].flatten(), label_smoothing=smoothing
        ).backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM) > MAX_NORM or has_adapter(model)
        optimizer.step()
    return model


def has_adapter(model):
    return isinstance(model, peft.PeftModel)


def assert_same(state, expected):
    torch.testing.assert_close(dict(state), dict(expected), atol=2e-5, rtol=1e-4)


def assert_opens_as(folder, expected):
    xm.rendezvous("saved")
    assert (folder / "config.json").exists()  # Or from_pretrained would build a model of 27 GB.
    model, report = LlamaForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == expected.config.tie_word_embeddings
    assert_same(model.state_dict(), expected.state_dict())


def assert_is_sharded(model, optimizer):
    if VERSION:
        trained = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        assert {*map(id, trained)} == {*map(id, model.parameters())}
        moments = [state["exp_avg"] for state in optimizer.state.values()]
        for tensors in (trained, moments):
            own = [getattr(tensor, "_local_tensor", tensor) for tensor in tensors]
            assert all(tensor.is_xla for tensor in own)
            total = xm.mesh_reduce("elements", sum(map(torch.numel, own)), sum)
            assert total == make_model().num_parameters()
        return
    weight = next(parameter for name, parameter in model.named_parameters() if "embed_tokens" in name)
    for tensor in (weight, optimizer.state[weight]["exp_avg"]):
        if KIND == "spmd":
            assert sharding.sharding_of(tensor).parts == (DEVICES, 1)
        else:
            assert tensor.is_xla and tensor.numel() == 20 * 6 // RANKS


def make_trainer(name, model, config=None, **options):
    kind = {"version": VERSION} if VERSION else {"xla": True, "xla_fsdp_v2": KIND == "spmd"}
    options = {
        "max_steps": STEPS,
        "save_steps": 2,
        "per_device_train_batch_size": BATCH // RANKS // options.get("gradient_accumulation_steps", 1),
        "per_device_eval_batch_size": BATCH // RANKS,
        "train_sampling_strategy": "sequential",
        "learning_rate": ADAM["lr"],
        "adam_epsilon": ADAM["eps"],
        "max_grad_norm": MAX_NORM,
        "fsdp": True,
        "fsdp_config": kind | (config or {}),
    } | options
    arguments = TrainingArguments(str(FOLDER / name), report_to=[], disable_tqdm=True, **options)
    return Trainer(model, arguments, train_dataset=SAMPLES, eval_dataset=SAMPLES[:BATCH])


def save_directly(trainer):
    if VERSION:  # As on CUDA, PyTorch's FSDP leaves the gathering to Trainer.
        trainer.save_model()
    else:
        trainer.model.save_pretrained(trainer.args.output_dir, is_main_process=trainer.args.should_save)


def check_trainer_trains_saves_and_resumes():
    expected, folder = trained_on_one_cpu(make_model()), FOLDER / "plain"
    (trainer := make_trainer("plain", make_model())).train()
    assert_is_sharded(trainer.model, trainer.optimizer)
    assert_opens_as(folder / "checkpoint-2", trained_on_one_cpu(make_model(), 2))
    assert_opens_as(folder / "checkpoint-4", expected)
    for resumed in (make_trainer("resumed", make_model()), trainer):
        resumed.train(str(folder / "checkpoint-2"))
        assert_is_sharded(resumed.model, resumed.optimizer)
        resumed.save_model()
        assert_opens_as(pathlib.Path(resumed.args.output_dir), expected)
    assert not met.executed_fallback_ops()
    if KIND == "xla":
        state, _ = fsdp.consolidate_sharded_model_checkpoints(f"{folder}/", "rank*.bin", save_model=False)
        assert_same(state, expected.state_dict())


def check_trainer_with_checkpointing_accumulation_and_smoothing():
    options = {"gradient_accumulation_steps": 2, "label_smoothing_factor": 0.1, "save_strategy": "no"}
    config = {"activation_checkpointing" if VERSION else "xla_fsdp_grad_ckpt": True}
    config["cpu_offload"] = VERSION == 2
    (trainer := make_trainer("options", make_model(is_tied=False), config, **options)).train()
    save_directly(trainer)
    assert_opens_as(FOLDER / "options", trained_on_one_cpu(make_model(is_tied=False), smoothing=0.1))


def check_trainer_evaluates_and_keeps_the_best():
    options = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
    # The worst loss, so that the best is not the last.
    options |= {"metric_for_best_model": "loss", "greater_is_better": True, "activation_checkpointing": True}
    (trainer := make_trainer("best", make_model(), **options)).train()
    expected = trained_on_one_cpu(make_model(), 2)
    loss = expected(TOKENS[:BATCH], labels=TOKENS[:BATCH]).loss.item()
    assert trainer.evaluate()["eval_loss"] == pytest.approx(loss, 1e-4)
    trainer.save_model()
    assert_opens_as(FOLDER / "best", expected)


def check_trainer_resumes_an_adapter():
    make_trainer("adapter", make_model(has_adapter=True)).train()
    xm.rendezvous("saved")
    expected = peft.get_peft_model_state_dict(trained_on_one_cpu(make_model(has_adapter=True)))
    assert_same(load_file(FOLDER / "adapter/checkpoint-4/adapter_model.safetensors"), expected)
    (trainer := make_trainer("adapter", make_model(has_adapter=True))).train(
        str(FOLDER / "adapter/checkpoint-2")
    )
    save_directly(trainer)
    xm.rendezvous("saved")
    assert_same(load_file(FOLDER / "adapter/adapter_model.safetensors"), expected)


def check_wrappers_refuse_a_state_that_was_sharded_otherwise():
    folder = FOLDER / "other"
    if xm.is_master_ordinal():
        shutil.copytree(FOLDER / "plain/checkpoint-2", folder, ignore=shutil.ignore_patterns("*optimizer*"))
        (folder / "rank0-of-9-optimizer.pt").touch()
    xm.rendezvous("copied")
    with pytest.raises(ValueError, match=r"needs .*optimizer\.pt, but .* has rank0-of-9-optimizer\.pt"):
        make_trainer("other", make_model()).train(str(folder))


def check_trainer_resumes_from_a_sharded_checkpoint_in_bfloat16():
    def start():
        model, dtypes = make_model(), set()
        model.lm_head.register_forward_hook(lambda _, __, output: dtypes.add(output.dtype))
        return make_trainer("narrow", model, {"state_dict_type": "SHARDED_STATE_DICT"}, bf16=True), dtypes

    (unbroken, dtypes), (resumed, _) = start(), start()
    unbroken.train()
    xm.rendezvous("saved")
    resumed.train(str(FOLDER / "narrow/checkpoint-2"))
    states = [trainer.accelerator.get_state_dict(trainer.model) for trainer in (unbroken, resumed)]
    assert_same(*states)
    assert dtypes == {torch.bfloat16} and (states[0] or not xm.is_master_ordinal())


def wrapped(model):
    if VERSION:
        return model  # For the plugin.
    policy = functools.partial(transformer_auto_wrap_policy, transformer_layer_cls={LlamaDecoderLayer})
    if KIND == "spmd":
        return SpmdFullyShardedDataParallel(model, xs.get_1d_mesh("fsdp"), auto_wrap_policy=policy)
    return fsdp.XlaFullyShardedDataParallel(model, auto_wrap_policy=policy)


def accelerated(model, make_optimizer=torch.optim.AdamW):
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    options = {"gradient_accumulation_steps": 2, "step_scheduler_with_optimizer": False}
    if VERSION:
        options["fsdp_plugin"] = accelerate.FullyShardedDataParallelPlugin(
            VERSION,
            auto_wrap_policy="transformer_based_wrap",
            state_dict_type="SHARDED_STATE_DICT",
            use_orig_params=VERSION == 1 or None,
        )
    accelerator = accelerate.Accelerator(**options)
    optimizer = make_optimizer(model.parameters(), weight_decay=0, **ADAM)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / STEPS)
    return accelerator, *accelerator.prepare(model, optimizer, schedule)


def train(accelerator, model, optimizer, schedule, steps):
    for step in steps:
        for tokens in TOKENS.split(BATCH)[step].chunk(RANKS)[xr.global_ordinal()].to("xla").chunk(2):
            with accelerator.accumulate(model):
                accelerator.backward(model(tokens, labels=tokens).loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), MAX_NORM)
                optimizer.step()
                optimizer.zero_grad()
        schedule.step()


def resumed_half_way(name, start):
    train(*(first := start()), range(2))
    first[0].save_state(FOLDER / name)
    first[0].wait_for_everyone()
    (second := start())[0].load_state(FOLDER / name)
    if name != "zero":
        assert_is_sharded(*second[1:3])
    train(*second, range(2, STEPS))
    return second[:2]


def check_accelerate_trains_saves_and_resumes():
    accelerator, model = resumed_half_way("state", lambda: accelerated(wrapped(make_model())))
    expected, state = trained_on_one_cpu(make_model()), accelerator.get_state_dict(model)
    if accelerator.is_main_process or not VERSION:
        assert_same(state, expected.state_dict())
    accelerator.save_model(model, FOLDER / "model")
    if accelerator.is_main_process:
        model.config.save_pretrained(FOLDER / "model")
        accelerator.unwrap_model(model).save_pretrained(FOLDER / "pretrained", state_dict=state)
    assert_opens_as(FOLDER / "model", expected)
    assert_opens_as(FOLDER / "pretrained", expected)


def check_wrappers_refuse_to_save_parts_as_the_whole():
    expected, model = make_model(), wrapped(make_model())
    model.save_pretrained(FOLDER / "pretrained", is_main_process=xm.is_master_ordinal())
    with (
        pytest.raises(ValueError, match="only one rank's parts")
        if KIND == "xla"
        else contextlib.nullcontext()
    ):
        model.save_pretrained(FOLDER / "pretrained", xm.is_master_ordinal(), model.state_dict())
    assert_opens_as(FOLDER / "pretrained", expected)


def check_wrappers_on_some_layers_under_accelerate():
    def start():
        model = make_model().to("xla")
        model.model.layers[1] = wrapped(model.model.layers[1])
        return accelerated(model)

    train(*(run := start()), range(STEPS))
    assert_same(run[0].get_state_dict(run[1]), trained_on_one_cpu(make_model()).state_dict())


def check_wrappers_come_before_a_plugin_from_the_environment():
    with mock.patch.dict(os.environ, ACCELERATE_USE_FSDP="true"):
        train(*(run := accelerated(wrapped(make_model()))), range(STEPS))
        assert_same(run[0].get_state_dict(run[1]), trained_on_one_cpu(make_model()).state_dict())
        assert not make_trainer("plain", make_model()).is_fsdp_enabled
        with pytest.raises(NotImplementedError, match="offload with version 2"):
            make_trainer(
                "plain", make_model(), {"xla": False, "xla_fsdp_v2": False, "version": 1, "cpu_offload": True}
            )
        if KIND == "spmd":
            with pytest.raises(RuntimeError, match="Use SpmdFullyShardedDataParallel"):
                make_trainer("plain", make_model(), {"xla": False, "xla_fsdp_v2": False})


def check_wrappers_aside_accelerate_resumes_zero():
    zero = functools.partial(ZeroRedundancyOptimizer, optimizer_class=torch.optim.AdamW, grad_clipping=False)
    accelerator, model = resumed_half_way("zero", lambda: accelerated(make_model().to("xla"), zero))
    assert_same(xm._maybe_convert_to_cpu(model.state_dict()), trained_on_one_cpu(make_model()).state_dict())
    xm.rendezvous("loaded")
    xm.save({"sharded_over_ranks": 9}, FOLDER / "zero/optimizer.bin")
    xm.rendezvous("replaced")
    with pytest.raises(ValueError, match="is sharded over 9 ranks, so it cannot be resumed"):
        accelerator.load_state(FOLDER / "zero")


def main(index):
    if KIND == "spmd":
        xr.use_spmd()
    jobs.run_checks({name: item for name, item in globals().items() if not (VERSION and "wrappers" in name)})


if __name__ == "__main__":
    xmp.spawn(main, nprocs=RANKS, start_method="fork")
