"""Train a small Llama on the bytes of a text, with FSDP2 and tensor parallelism. Start it with torchrun.

It resumes from the folder's last whole checkpoint, on any number of ranks.
"""

import os
import shutil
import sys
from pathlib import Path
from pydoc_data.topics import topics

import options
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import LlamaConfig, LlamaForCausalLM

import torch_xla  # noqa: F401

HEADS, KEPT_CHECKPOINTS = 4, 2
COLUMNS = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj")
ROWS = ("self_attn.o_proj", "mlp.down_proj")


def parse():
    parser = options.make_parser(__doc__)
    parser.add_argument(
        "folder", type=Path, help="for the checkpoints and the model; all hosts must share it"
    )
    parser.add_argument("--text", type=Path, help="a file to learn, if not Python's own help")
    parser.add_argument(
        "--tensor-parallel", type=options.positive, default=1, help="ranks that split a layer"
    )
    parser.add_argument("--steps", type=options.positive, default=200, help="in all, with those resumed from")
    parser.add_argument("--save-every", type=options.positive, default=50, help="steps between checkpoints")
    parser.add_argument("--batch-size", type=options.positive, default=16, help="rows a step, over all ranks")
    parser.add_argument("--length", type=options.positive, default=128, help="bytes in a row")
    parser.add_argument("--layers", type=options.positive, default=4, help="of the decoder")
    parser.add_argument("--lr", type=float, default=1e-3, help="AdamW's learning rate")
    args = options.parse(parser, steps=6, save_every=2, batch_size=8, length=16, layers=2)
    ranks = int(os.environ.get("WORLD_SIZE", "1"))
    if ranks % args.tensor_parallel or HEADS % args.tensor_parallel:
        parser.error(f"--tensor-parallel must divide both the {ranks} ranks and the {HEADS} heads")
    if args.batch_size % (ranks // args.tensor_parallel):
        parser.error(f"--batch-size must divide into {ranks // args.tensor_parallel} equal parts")
    return args


def read_tokens(args):
    try:
        text = args.text.read_bytes() if args.text else "\n".join(topics.values()).encode()
    except OSError as error:
        sys.exit(f"Cannot read the text: {error}")
    if len(text) < args.length:
        sys.exit(f"{args.text} has {len(text)} bytes, and a row needs {args.length}")
    return torch.frombuffer(bytearray(text), dtype=torch.uint8)


def batch(tokens, step, args):
    """A function of the step alone, so that a resumed run sees what an unbroken one does."""
    rows = tokens.unfold(0, args.length, 1)
    chosen = torch.randint(len(rows), [args.batch_size], generator=torch.Generator().manual_seed(step))
    return rows[chosen].long()


def make_model(args, mesh):
    torch.manual_seed(0)
    sizes = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 384, "num_attention_heads": HEADS}
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=args.layers, use_cache=False))
    plan = {name: ColwiseParallel() for name in COLUMNS} | {name: RowwiseParallel() for name in ROWS}
    for layer in model.model.layers:
        if args.tensor_parallel > 1:
            parallelize_module(layer, mesh["model"], plan)
        fully_shard(layer, mesh=mesh["data"])
    return fully_shard(model, mesh=mesh["data"])


def whole_checkpoints(folder):
    """Oldest first. A checkpoint gets its metadata last, once every rank has written its part."""
    return sorted(metadata.parent for metadata in folder.glob("step-*/.metadata"))


def state_of(model, optimizer, step):
    weights, moments = states.get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments, "step": step}


def resume(model, optimizer, folder):
    # Rank 0 chooses, since hosts may see a shared folder's newest files at different times.
    found = [whole_checkpoints(folder)]
    dist.broadcast_object_list(found)
    if not found[0]:
        return 0
    state = state_of(model, optimizer, 0)
    dcp.load(state, checkpoint_id=found[0][-1])
    states.set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    say(f"resumed after step {state['step']} on {dist.get_world_size()} ranks")
    return state["step"]


def finish_saving(saving, folder):
    if saving is None:
        return
    saving.result()
    for old in whole_checkpoints(folder)[:-KEPT_CHECKPOINTS] if dist.get_rank() == 0 else ():
        (old / ".metadata").unlink()  # First, so that it is never taken for a whole one.
        shutil.rmtree(old)


def say(text):
    if dist.get_rank() == 0:
        print(text, flush=True)


def main():
    args = parse()
    tokens = read_tokens(args)
    backend = "xla" if args.device == "xla" else "gloo"
    if "RANK" in os.environ:
        dist.init_process_group(backend)
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    shape = dist.get_world_size() // args.tensor_parallel, args.tensor_parallel
    mesh = init_device_mesh(args.device, shape, mesh_dim_names=("data", "model"))
    model = make_model(args, mesh)
    optimizer = torch.optim.AdamW(model.parameters(), args.lr)

    saving, savers = None, dist.new_group()  # Training goes on while a checkpoint is written.
    for step in range(resume(model, optimizer, args.folder) + 1, args.steps + 1):
        rows = batch(tokens, step, args).chunk(shape[0])[mesh["data"].get_local_rank()].to(args.device)
        loss = model(rows, labels=rows).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % args.save_every == 0 or step == args.steps:
            finish_saving(saving, args.folder)
            state, place = state_of(model, optimizer, step), args.folder / f"step-{step:08}"
            saving = dcp.async_save(state, checkpoint_id=place, process_group=savers)
            total = loss.detach().clone()
            dist.all_reduce(total)
            say(f"step {step}: loss {total.item() / dist.get_world_size():.4f}")
    finish_saving(saving, args.folder)

    on_rank_0 = states.StateDictOptions(full_state_dict=True, cpu_offload=True)
    weights = states.get_model_state_dict(model, options=on_rank_0)
    if dist.get_rank() == 0:
        plain = LlamaForCausalLM(model.config)
        plain.load_state_dict(weights)
        plain.save_pretrained(args.folder / "model")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
