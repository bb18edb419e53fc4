"""Shows a model as it was before either kind of FSDP wrapped it, to code that saves or loads it by name."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from torch import nn

from torch_xla.distributed.fsdp import _parts
from torch_xla.distributed.fsdp.xla_fully_sharded_data_parallel import XlaFullyShardedDataParallel


def is_wrapper(module: object) -> bool:
    # Only looked up, so that importing torch_xla does not import all of SPMD.
    spmd = sys.modules.get("torch_xla.experimental.spmd_fully_sharded_data_parallel")
    return isinstance(
        module, (XlaFullyShardedDataParallel, getattr(spmd, "SpmdFullyShardedDataParallel", ()))
    )


def has_parts(model: nn.Module) -> bool:
    """Whether this rank holds only parts of some parameters. Under SPMD a parameter is whole."""
    return any(map(_parts.is_part, model.parameters()))


def is_sharded(model: nn.Module) -> bool:
    return any(map(is_wrapper, model.modules())) or has_parts(model)


def original_name(name: str) -> str:
    return name.replace("_fsdp_wrapped_module.", "").replace("_orig_module.", "")


def _inside(module: Any) -> Any:
    while is_wrapper(module):
        module = module.module
    return module


def _replace(stack: contextlib.ExitStack, table: dict[str, Any], name: str, value: object) -> None:
    stack.callback(table.__setitem__, name, table[name])
    table[name] = value


@contextlib.contextmanager
def without_wrappers(model: nn.Module) -> Iterator[nn.Module]:
    """The model with its own names. Parts stay parts."""
    with contextlib.ExitStack() as stack:
        for parent in [module for module in model.modules() if not is_wrapper(module)]:
            for name, child in parent._modules.items():
                if is_wrapper(child):
                    _replace(stack, parent._modules, name, _inside(child))
        yield _inside(model)


@contextlib.contextmanager
def whole(model: nn.Module, *, wants_values: bool = True, keeps_changes: bool = False) -> Iterator[nn.Module]:
    """The model with its own names, and a whole CPU parameter in place of each part. Every rank enters it."""
    with without_wrappers(model) as plain, contextlib.ExitStack() as stack:
        wholes = {
            part: nn.Parameter(_parts.read_whole(part, wants_values), part.requires_grad)
            for part in plain.parameters()
            if _parts.is_part(part)
        }
        uses = [
            (owner, name, part)
            for owner in plain.modules()
            for name, part in owner.named_parameters(recurse=False, remove_duplicate=False)
            if part in wholes
        ]
        for owner, name, part in uses:
            _replace(stack, owner._parameters, name, wholes[part])
            # The attribute through which the wrapper lends its gathered tensor would hide the parameter.
            stack.callback(vars(owner).__setitem__, name, vars(owner).pop(name))
        yield plain
        for owner, name, part in uses if keeps_changes else ():
            _parts.write_whole(part, owner.get_parameter(name))
