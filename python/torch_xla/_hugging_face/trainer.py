"""transformers' `Trainer` with PyTorch/XLA's two kinds of FSDP. It saves and loads as if there were none."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch import nn

from lazuli.patches import registry
from lazuli.patches.imports import after_import
from lazuli.ranks import place
from torch_xla import _collectives
from torch_xla._hugging_face import torch_fsdp
from torch_xla._save import save
from torch_xla.distributed.fsdp import _plain


def _keep_name(wrapped: nn.Module, model: Any) -> None:
    """Label smoothing shifts the labels only if it finds the name of a causal model."""
    name = getattr(model, "get_base_model", lambda: model)()._get_name()
    vars(wrapped)["_get_name"] = functools.partial(str, name)


def _wrap_model(
    wrap: Callable[..., nn.Module], self: Any, model: Any, *args: Any, **kwargs: Any
) -> nn.Module:
    # It does not know a model that an earlier `train`, or its user, has wrapped.
    wrapped = model if _plain.is_wrapper(model) else wrap(self, model, *args, **kwargs)
    if _plain.is_wrapper(wrapped):
        # Only for its own `model` does it go on to make an optimizer, and to turn on mixed precision.
        self.model = wrapped
        _keep_name(wrapped, wrapped.module)
    elif self.is_fsdp_enabled and self.args.device.type == "xla":
        _keep_name(wrapped, wrapped)  # `fully_shard` is about to change its class.
    if _plain.has_parts(wrapped):
        self.is_fsdp_xla_v1_enabled = True  # Each rank then saves its own optimizer state.
    return wrapped


@contextlib.contextmanager
def _unsharded(trainer: Any, **options: bool) -> Iterator[None]:
    before = trainer.model, trainer.is_fsdp_xla_v1_enabled
    try:
        with _plain.whole(trainer.model, **options) as trainer.model:
            trainer.is_fsdp_xla_v1_enabled = False
            yield
    finally:
        trainer.model, trainer.is_fsdp_xla_v1_enabled = before


def _save_model(
    save_model: Callable[..., None], self: Any, output_dir: str | None = None, *args: Any, **kwargs: Any
) -> None:
    if not (self.is_fsdp_xla_enabled or _plain.is_sharded(self.model)):
        save_model(self, output_dir, *args, **kwargs)
        return
    here = place.current()
    if _plain.has_parts(self.model) and hasattr(self.model, "get_shard_metadata"):
        # The files that scripts give to consolidate_sharded_model_checkpoints.
        (folder := Path(output_dir or self.args.output_dir)).mkdir(parents=True, exist_ok=True)
        shards = {"model": self.model.state_dict(), "shard_metadata": self.model.get_shard_metadata()}
        save(shards, folder / f"rank{here.rank}-of-{here.size}-pytorch_model.bin", master_only=False)
    with _unsharded(self, wants_values=self.args.should_save or here.local_rank == 0):
        save_model(self, output_dir, *args, **kwargs)
    _collectives.rendezvous("Trainer.save_model: the model is written")


def _load_weights(load: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    with _unsharded(self, keeps_changes=True) if _plain.is_sharded(self.model) else contextlib.nullcontext():
        load(self, *args, **kwargs)


def _load_optimizer(load: Callable[..., None], self: Any, checkpoint: str | None) -> None:
    """It would pass over a state that was sharded in another way, and start the optimizer anew."""
    if checkpoint is not None and self.args.device.type == "xla" and not self.is_fsdp_enabled:
        rank, size = place.current()[:2]
        wanted = f"rank{rank}-of-{size}-optimizer.pt" if self.is_fsdp_xla_v1_enabled else "optimizer.pt"
        found = sorted(path.name for path in Path(checkpoint).glob("*optimizer*"))
        if found and wanted not in found:
            raise ValueError(
                f"to resume, this rank needs {wanted}, but {checkpoint} has {', '.join(found)}. Resume with "
                "the same kind of FSDP and number of ranks, or load only its weights with from_pretrained."
            )
    load(self, checkpoint)


def _patch(module: Any) -> None:
    if not hasattr(module.Trainer, "create_accelerator_and_postprocess"):  # Releases from before accelerate.
        return
    registry.around(module.Trainer, "_wrap_model")(_wrap_model)
    registry.around(module.Trainer, "save_model")(_save_model)
    registry.around(module.Trainer, "_load_from_checkpoint")(_load_weights)
    registry.around(module.Trainer, "_load_best_model")(_load_weights)
    registry.around(module.Trainer, "_load_optimizer_and_scheduler")(_load_optimizer)
    torch_fsdp.patch_trainer(module)


def install() -> None:
    after_import("transformers.trainer", _patch)
