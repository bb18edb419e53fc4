"""Has `torch.distributed.checkpoint` bring one xla tensor at a time to the host, and find xla's shards."""

import mmap
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from lazuli.patches import registry
from lazuli.patches.imports import after_import

_IS_DOWNLOAD = "_lazuli_is_download"


def _download(tensor: torch.Tensor) -> torch.Tensor:
    """Into pages of its own. The C library would not reuse a freed block among the tensors that stay."""
    if tensor.nbytes < mmap.PAGESIZE:
        return tensor.cpu()
    pages = mmap.mmap(-1, tensor.nbytes, flags=mmap.MAP_PRIVATE)
    host = torch.frombuffer(pages, dtype=tensor.dtype).view(tensor.shape).detach().copy_(tensor)
    setattr(host.untyped_storage(), _IS_DOWNLOAD, True)
    return host


def _initialize_loader(
    initialize: Callable[..., None], self: Any, resolve: Callable[[Any], Any], *args: Any, **kwargs: Any
) -> None:
    """The loader of a host that has CUDA would leave the tensor on its device."""

    def resolve_on_host(item: Any) -> Any:
        data = resolve(item)
        return _download(data.detach()) if getattr(data, "is_xla", False) else data

    initialize(self, resolve_on_host, *args, **kwargs)


def _write_item(
    write: Callable[..., Any], transforms: Any, stream: Any, data: Any, *args: Any, **kwargs: Any
) -> Any:
    """The writer keeps every tensor until its file is closed, which only safetensors needs."""
    result = write(transforms, stream, data, *args, **kwargs)
    is_written = any(getattr(each, "name", None) == "TORCH_SAVE" for each in (*args, *kwargs.values()))
    if is_written and type(data) is torch.Tensor and hasattr(data.untyped_storage(), _IS_DOWNLOAD):
        data.set_()  # type: ignore[call-overload]
    return result


def _patch_writer(module: Any) -> None:
    for loader in (module._SerialCpuLoader, module._OverlappingCpuLoader):
        registry.around(loader, "__init__")(_initialize_loader)
    registry.around(module, "_write_item")(_write_item)


def _is_held_by_other_xla_ranks(value: Any) -> bool:
    is_sharded = type(value).__name__ == "ShardedTensor"
    return is_sharded and not value.local_shards() and value._process_group._get_backend_name() == "xla"


def _patch_planner(module: Any) -> None:
    @registry.around(module.DefaultLoadPlanner, "create_local_plan")
    def plan(create: Callable[[Any], Any], self: Any) -> Any:
        """A rank that holds none of a tensor would take the checkpoint for one of torch 2.3's."""
        if not any(map(_is_held_by_other_xla_ranks, tree_leaves(getattr(self, "original_state_dict", None)))):
            return create(self)
        is_strict = not self.allow_partial_load
        return module.create_default_local_load_plan(self.state_dict, self.metadata, is_strict)


def _patch_sharded_tensor(module: Any) -> None:
    operators, getter = module._SHARDED_OPS, vars(torch._C.TensorBase)["device"].__get__
    find_device = operators[getter]

    def device(types: Any, args: Any, kwargs: Any, group: Any) -> Any:
        """A rank that holds no shard would be told CUDA's."""
        if _is_held_by_other_xla_ranks(args[0]):
            return torch.device("xla", 0)
        return find_device(types, args, kwargs, group)

    operators[getter] = device
    registry.patched.add("ShardedTensor.device")


def install() -> None:
    after_import("torch.distributed.checkpoint.default_planner", _patch_planner)
    after_import("torch.distributed._shard.sharded_tensor", _patch_sharded_tensor)
    after_import("torch.distributed.checkpoint.filesystem", _patch_writer)
