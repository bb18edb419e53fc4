"""The FSDP wrapper, which gathers its module's parameters around the forward and the backward pass."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from lazuli.ranks.jobs import Groups
from torch_xla import _devices, _nests, _steps
from torch_xla.distributed.fsdp import _parts, state_dict_utils
from torch_xla.distributed.fsdp._shards import Shards
from torch_xla.distributed.fsdp.wrap import wrap_children


class _AfterBackward(torch.autograd.Function):
    """Stands before a module. Autograd runs later nodes first, so this runs when the module's are done."""

    @staticmethod
    def forward(ctx: Any, action: Callable[[], None], *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.action = action
        ctx.set_materialize_grads(False)
        return tuple(tensor.clone() for tensor in inputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        ctx.action()
        return None, *grads


class XlaFullyShardedDataParallel(nn.Module):
    """Shards the parameters of `module` over the ranks, and averages their gradients in the backward pass.

    The options without a use here are accepted for scripts that pass them: a collective is a step of its own,
    always of one flat buffer, so nothing needs barriers, layouts, flattening or buckets.
    """

    def __init__(
        self,
        module: nn.Module,
        reshard_after_forward: bool = True,
        flatten_parameters: bool = False,
        execute_sharding_on_init: bool = True,
        optimization_barrier_in_forward: bool = True,
        optimization_barrier_in_backward: bool = True,
        sync_on_finalization: bool = False,
        disable_reshard_on_root: bool = True,
        compute_dtype: torch.dtype | None = None,
        buffer_dtype: torch.dtype | None = None,
        fp32_reduce_scatter: bool = False,
        sharding_groups: Groups | None = None,
        sharding_rank: int | None = None,
        sharding_world_size: int | None = None,
        shard_param_on_dim_0: bool = False,
        pin_layout_in_collective_ops: bool = True,
        reduce_scatter_bucket_size_mb: int = 0,
        coalesce_all_gather_ops: bool = False,
        auto_wrap_policy: Callable[..., bool] | None = None,
        auto_wrapper_callable: Callable[..., nn.Module] | None = None,
        param_init_fn: Callable[[nn.Module], None] | None = None,
        mark_step_on_finalization: bool = False,
    ) -> None:
        if isinstance(module, XlaFullyShardedDataParallel):
            raise ValueError("this module is already an FSDP wrapper")
        super().__init__()
        self._shards = Shards(type(module).__name__, sharding_groups)
        self.rank, self.world_size = self._shards.position, self._shards.count
        if sharding_rank not in (None, self.rank) or sharding_world_size not in (None, self.world_size):
            raise ValueError(
                f"sharding_rank and sharding_world_size are {sharding_rank} and {sharding_world_size}, but "
                f"sharding_groups makes this rank {self.rank} of {self.world_size}"
            )
        self.reshard_after_forward = reshard_after_forward
        self.compute_dtype = compute_dtype
        self._keeps_root = disable_reshard_on_root
        self._reduces_in_float32 = fp32_reduce_scatter
        self._syncs_at_the_end = sync_on_finalization or mark_step_on_finalization
        self._divisors = (1.0, float(self.world_size))
        self._is_root, self._is_in_backward, self._reduces = True, False, True

        if auto_wrap_policy is not None:
            wrap = functools.partial(
                auto_wrapper_callable or XlaFullyShardedDataParallel,
                reshard_after_forward=reshard_after_forward,
                compute_dtype=compute_dtype,
                buffer_dtype=buffer_dtype,
                fp32_reduce_scatter=fp32_reduce_scatter,
                sharding_groups=sharding_groups,
                param_init_fn=param_init_fn,
            )
            wrap_children(module, auto_wrap_policy, wrap)
        if param_init_fn is not None and any(parameter.is_meta for parameter in module.parameters()):
            param_init_fn(module)
        self._fsdp_wrapped_module = module
        self._shards.take(module, _devices.device(), compute_dtype)
        for item in self._shards.items:
            _parts.mark(item.part, item.whole.shape, sharding_groups)
        _move_buffers(module, buffer_dtype or compute_dtype)
        for inner in self._wrappers()[1:]:
            inner._is_root = False

    @property
    def module(self) -> nn.Module:
        return self._fsdp_wrapped_module

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("_fsdp_wrapped_module"), name)

    def __getitem__(self, key: Any) -> Any:
        return self._fsdp_wrapped_module[key]  # type: ignore[index]

    def extra_repr(self) -> str:
        return f"rank={self.rank}, world_size={self.world_size}"

    def _wrappers(self) -> list["XlaFullyShardedDataParallel"]:
        return [module for module in self.modules() if isinstance(module, XlaFullyShardedDataParallel)]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._is_root and self.compute_dtype:
            args, kwargs = tree_map_only(
                Tensor, functools.partial(_cast, dtype=self.compute_dtype), (args, kwargs)
            )
        if self._is_in_backward and torch._C._current_graph_task_id() == -1:
            self._is_in_backward = False  # That backward pass has raised.
        if not self._is_in_backward:  # Otherwise a checkpoint around this module is computing it again.
            self._shards.gather()
        stays_gathered = self._is_in_backward or (
            torch.is_grad_enabled()
            and (not self.reshard_after_forward or (self._is_root and self._keeps_root))
        )
        try:
            args, kwargs = self._watch_inputs((args, kwargs))
            return _nests.map_tensors(self._fsdp_wrapped_module(*args, **kwargs), self._watch_output)
        finally:
            if not stays_gathered:
                self._shards.free()

    def _watch_inputs(self, inputs: Any) -> Any:
        leaves, structure = tree_flatten(inputs)
        needed = {id(leaf): leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.requires_grad}
        if not needed or not torch.is_grad_enabled():
            return inputs
        watched = _AfterBackward.apply(self._end_backward, *needed.values())
        replacements = dict(zip(needed, watched, strict=True))
        return tree_unflatten([replacements.get(id(leaf), leaf) for leaf in leaves], structure)

    def _watch_output(self, output: Tensor) -> Tensor:
        # A copy costs nothing here. A view would lose its hook if written to, or its values if freed.
        if output.requires_grad and torch.is_grad_enabled():
            output = output.clone()
            output.register_hook(self._begin_backward)  # type: ignore[no-untyped-call]
        elif any(output.untyped_storage() is item.whole.untyped_storage() for item in self._shards.items):
            output = output.clone()
        return output

    def _begin_backward(self, _grad: Tensor) -> None:
        if not self._shards.is_gathered:
            self._shards.gather()
        self._is_in_backward = True
        # Inputs that need no gradient leave nothing else to say when this module is done.
        torch.autograd.Variable._execution_engine.queue_callback(self._finalize)

    def _end_backward(self) -> None:
        self._is_in_backward = False
        self._shards.free()
        if self._reduces:
            self._shards.reduce_gradients(self._divisors, self._reduces_in_float32)

    def _finalize(self) -> None:
        self._end_backward()
        if self._syncs_at_the_end and self._is_root:
            _steps.sync()

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes in this block add up whole gradients, which the first one after it reduces."""
        before = [(wrapper, wrapper._reduces) for wrapper in self._wrappers()]
        for wrapper, _ in before:
            wrapper._reduces = False
        try:
            yield
        finally:
            for wrapper, reduces in before:
                wrapper._reduces = reduces

    def set_gradient_divide_factors(self, pre: float, post: float, recursive: bool) -> None:
        """What gradients are divided by before and after their sum; at first 1 and the number of ranks."""
        for wrapper in self._wrappers() if recursive else [self]:
            wrapper._divisors = (pre, post)

    def clip_grad_norm_(
        self, max_norm: float, norm_type: float = 2.0, groups: Groups | None = None
    ) -> Tensor:
        """As `torch.nn.utils.clip_grad_norm_`, with the norm over all ranks' parts."""
        return _parts.clip_grad_norm_(self.parameters(), max_norm, norm_type, groups)

    def get_original_names_and_sharded_parameters(self) -> list[tuple[str, nn.Parameter]]:
        return [(state_dict_utils.original_name(name), part) for name, part in self.named_parameters()]

    def get_shard_metadata(self) -> dict[str, Any]:
        """What consolidation needs beside this rank's `state_dict()`."""
        shapes = {
            id(item.part): list(item.whole.shape)
            for wrapper in self._wrappers()
            for item in wrapper._shards.items
        }
        named = self.named_parameters(remove_duplicate=False)
        return {
            "format": state_dict_utils.FORMAT,
            "rank": self.rank,
            "world_size": self.world_size,
            "shapes": {name: shapes[id(part)] for name, part in named if id(part) in shapes},
        }


def _cast(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    return tensor.to(dtype) if dtype and tensor.is_floating_point() else tensor


def _move_buffers(module: nn.Module, dtype: torch.dtype | None) -> None:
    """Leaves alone those of inner wrappers, which may have another dtype."""
    for buffer in module.buffers(recurse=False):
        buffer.data = _cast(buffer, dtype).to(_devices.device())
    for child in module.children():
        if not isinstance(child, XlaFullyShardedDataParallel):
            _move_buffers(child, dtype)
