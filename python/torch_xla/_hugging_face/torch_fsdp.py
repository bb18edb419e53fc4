"""Lets accelerate's `FullyShardedDataParallelPlugin`, and so `Trainer`, use PyTorch's own FSDP on xla ranks.

accelerate would pass over the plugin and train unsharded. Only `AcceleratorState` is changed to say FSDP:
`PartialState` still says XLA, so loaders and `gather` go on using `xm`.
"""

import contextvars
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from lazuli import sharding
from lazuli.patches import registry
from torch_xla.distributed.fsdp import _plain

_takes_cudas_path = contextvars.ContextVar("takes_cudas_path", default=False)


def _set_type(state: Any, name: str) -> None:
    state.distributed_type = type(state.distributed_type)[name]


def _is_in_use(state: Any) -> bool:
    return state.backend == "xla" and vars(state).get("fsdp_plugin") is not None


def _initialize_state(initialize: Callable[..., None], state: Any, *args: Any, **kwargs: Any) -> None:
    is_first = "dynamo_plugin" not in state._shared_state
    initialize(state, *args, **kwargs)
    if is_first and state.backend == "xla" and (plugin := kwargs.get("fsdp_plugin")) is not None:
        state.fsdp_plugin = plugin
        if hasattr(plugin.cpu_offload, "pin_memory"):
            plugin.cpu_offload.pin_memory = False  # Pinning is CUDA's.
        if state.mixed_precision != "no":
            plugin.set_mixed_precision(state.mixed_precision)
    if _is_in_use(state):  # Each construction has copied the type from PartialState again.
        _set_type(state, "FSDP")


def _pass_over_plugin(state: Any) -> None:
    """Scripts also set ACCELERATE_USE_FSDP for PyTorch/XLA's kinds, and accelerate then makes a plugin."""
    if _is_in_use(state):
        state.fsdp_plugin = None
        _set_type(state, "XLA")


def _start(plugin: Any) -> None:
    if plugin.fsdp_version == 1 and getattr(plugin.cpu_offload, "offload_params", False):
        raise NotImplementedError("FSDP 1 offloads to CUDA's pinned memory. On xla, offload with version 2.")
    if sharding.is_spmd():
        raise RuntimeError(
            "PyTorch's FSDP shards over ranks, and SPMD has only one. Use SpmdFullyShardedDataParallel, or "
            'give Trainer fsdp_config={"xla": True, "xla_fsdp_v2": True}.'
        )
    if not dist.is_initialized():
        dist.init_process_group("xla", init_method="xla://")
    elif "xla" not in dist.get_backend():
        raise RuntimeError(
            f'FSDP on xla needs the backend "xla", but the process group has {dist.get_backend()!r}'
        )


def _prepare(prepare: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    models = [item for item in (*args, *kwargs.values()) if isinstance(item, torch.nn.Module)]
    if models and _is_in_use(self.state):
        if any(map(_plain.is_sharded, models)):
            _pass_over_plugin(self.state)
        else:
            _start(self.state.fsdp_plugin)
    return prepare(self, *args, **kwargs)


def _find_accelerator(find: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """For `sync_module_states`, which refuses a process that has no other accelerator."""
    uses_xla = sys.modules["accelerate.utils"].is_torch_xla_available()
    return ("xla", torch.get_device_module("xla")) if uses_xla else find(*args, **kwargs)


def _identify(identify: Callable[[Any], int], parameter: Any) -> int:
    """By their address, a rank's empty shards would all be one parameter to the optimizer."""
    is_on_xla = getattr(getattr(parameter, "_local_tensor", None), "is_xla", False)
    return id(parameter) if is_on_xla else identify(parameter)


def _load_optimizer(
    load: Callable[..., Any], plugin: Any, accelerator: Any, optimizer: Any, *args: Any, **kwargs: Any
) -> Any:
    """FSDP 1 reads from a sharded checkpoint only the state that exists, and a new optimizer has none."""
    from torch.distributed.checkpoint.state_dict import _init_optim_state

    if (
        _is_in_use(accelerator.state)
        and plugin.fsdp_version == 1
        and plugin.state_dict_type.name != "FULL_STATE_DICT"
    ):
        optimizer.optimizer.zero_grad()
        _init_optim_state(optimizer.optimizer)
    return load(plugin, accelerator, optimizer, *args, **kwargs)


def patch_accelerate(module: Any) -> None:
    """Takes `accelerate.accelerator`."""
    dataclasses = sys.modules["accelerate.utils.dataclasses"]
    registry.around(module.AcceleratorState, "__init__")(_initialize_state)
    registry.around(module.Accelerator, "prepare")(_prepare)
    registry.around(module.Accelerator, "prepare_model")(_prepare)
    registry.around(module, "load_fsdp_optimizer")(_load_optimizer)
    if hasattr(module, "_get_parameter_id"):
        registry.around(module, "_get_parameter_id")(_identify)
    if hasattr(dataclasses, "get_torch_accelerator_backend"):
        registry.around(dataclasses, "get_torch_accelerator_backend")(_find_accelerator)


# ---- Trainer ----


def _create_accelerator(create: Callable[..., None], self: Any) -> None:
    create(self)
    if not _is_in_use(self.accelerator.state):
        return
    if (self.args.fsdp and self.args.fsdp_config.get("xla")) or _plain.is_sharded(self.model):
        _pass_over_plugin(self.accelerator.state)
        self.is_fsdp_enabled = False
    else:
        _start(self.accelerator.state.fsdp_plugin)


def _as_on_cuda(method: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    """These ask for xla before they ask for FSDP, and would save one rank's shards as the whole."""
    token = _takes_cudas_path.set(self.is_fsdp_enabled)
    try:
        return method(self, *args, **kwargs)
    finally:
        _takes_cudas_path.reset(token)


def _with_base_model(
    method: Callable[..., Any], plugin: Any, accelerator: Any, *args: Any, **kwargs: Any
) -> Any:
    """Under FSDP 1, peft would load an adapter by the wrong names and so resume with an untrained one."""
    if _is_in_use(accelerator.state) and plugin.fsdp_version == 1:
        kwargs.pop("adapter_only", None)
    return method(plugin, accelerator, *args, **kwargs)


def _is_xla_available(is_available: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
    return not _takes_cudas_path.get() and is_available(*args, **kwargs)


def patch_trainer(module: Any) -> None:
    """Takes `transformers.trainer`."""
    find_mode, modes = module.TrainingArguments.parallel_mode.fget, module.ParallelMode

    def parallel_mode(arguments: Any) -> Any:
        mode, config = find_mode(arguments), arguments.fsdp_config
        wants_fsdp = arguments.fsdp and not (isinstance(config, dict) and config.get("xla"))
        return modes.DISTRIBUTED if wants_fsdp and mode == modes.TPU else mode

    registry.put(module.TrainingArguments, "parallel_mode", property(parallel_mode))
    registry.around(module, "is_torch_xla_available")(_is_xla_available)
    registry.around(module.Trainer, "create_accelerator_and_postprocess")(_create_accelerator)
    if hasattr(module, "load_fsdp_optimizer"):  # Not without accelerate.
        registry.around(module, "load_fsdp_optimizer")(_load_optimizer)
        registry.around(module, "save_fsdp_model")(_with_base_model)
        registry.around(module, "load_fsdp_model")(_with_base_model)
    for name in ("save_model", "_save_optimizer_and_scheduler", "_load_optimizer_and_scheduler"):
        registry.around(module.Trainer, name)(_as_on_cuda)
