"""ZeRO's first stage: every rank has the whole model, but only a part of the optimizer's state.

A parameter's parts are equal runs along its first dimension, with zeros after the last, as in PyTorch/XLA.
"""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from lazuli.ranks import jobs, place
from lazuli.ranks.jobs import Groups
from torch_xla import _buckets, _collectives

# The stages of a reduce-scatter, each with "sharding_group", "group_size" and "scale_factor".
_Scheme = Sequence[Mapping[str, Any]]


def _padded(tensor: Tensor, count: int) -> Tensor:
    tensor = tensor.reshape(tensor.shape or 1)
    extra = -len(tensor) % count
    return F.pad(tensor, (0, 0) * (tensor.dim() - 1) + (0, extra)) if extra else tensor


def _copy_options(sources: Iterable[dict[str, Any]], targets: Iterable[dict[str, Any]]) -> None:
    for source, target in zip(sources, targets, strict=True):
        target.update({name: value for name, value in source.items() if name != "params"})


class ZeroRedundancyOptimizer(Optimizer):
    """Runs `optimizer_class(parts, **defaults)` on this rank's part of each parameter.

    `step` averages the gradients over each of `sharding_groups`, clips them to `max_norm` unless told not to,
    and gives every rank the new weights. The result is that of one optimizer if it treats each element alike.
    """

    def __init__(
        self,
        params: Any,
        optimizer_class: Callable[..., Optimizer],
        optimizer_dtype: torch.dtype | None = None,
        grad_clipping: bool = True,
        max_norm: float | None = None,
        pin_layout: bool = True,
        sharding_groups: Groups | None = None,
        grad_norm_groups: Groups | None = None,
        lazy_init: bool = False,
        bucket_cap_mb_all_gather: float = 0,
        bucket_cap_mb_reduce_scatter: float = 0,
        use_grad_acc_hook: bool = False,
        save_master_weights: bool = False,
        higher_cc_precision: bool = False,
        **defaults: Any,
    ) -> None:
        self.inited = False
        super().__init__(params, defaults)
        self.global_rank, self.global_world_size = place.current()[:2]
        self.optimizer_class, self.optimizer_dtype = optimizer_class, optimizer_dtype or torch.float32
        self.grad_clipping, self.max_norm = grad_clipping, 1.0 if max_norm is None else max_norm
        self.pin_layout = pin_layout
        self.bucket_cap_mb_all_gather = bucket_cap_mb_all_gather
        self.bucket_cap_mb_reduce_scatter = bucket_cap_mb_reduce_scatter
        self.use_grad_acc_hook, self.higher_cc_precision = use_grad_acc_hook, higher_cc_precision
        self.save_master_weights = save_master_weights
        self._sharding_groups = sharding_groups or [list(range(self.global_world_size))]
        self._grad_norm_groups = grad_norm_groups
        self._chosen_dtype, self._base_options = optimizer_dtype, dict(defaults)
        self._grad_norm: Tensor | None = None
        self._hooks: list[RemovableHandle] = []
        if not lazy_init:
            self.init_zero()

    @property
    def sharding_groups(self) -> Groups:
        return self._sharding_groups

    @sharding_groups.setter
    def sharding_groups(self, groups: Groups) -> None:
        if self.inited:
            raise RuntimeError("sharding_groups can be set only with lazy_init=True, before init_zero()")
        self._sharding_groups = groups

    @property
    def grad_norm(self) -> Tensor | None:
        """The norm of the last step's gradients, before they were clipped."""
        return self._grad_norm

    @property
    def _averages_over_all_ranks(self) -> bool:
        """Tells `xm.optimizer_step` that it need not."""
        return len(self._sharding_groups[0]) == self.global_world_size

    def init_zero(self) -> None:
        """Takes this rank's parts, and starts a new optimizer on them."""
        self.remove_hooks()
        group = jobs.group_of(self._sharding_groups).members
        self.local_rank, self.local_world_size = group.index(self.global_rank), len(group)
        groups = [self._shard_group(group) for group in self.param_groups]
        self.base_optimizer = self.optimizer_class(groups, **self._base_options)
        # Schedulers look here for the options that were left to their defaults.
        self.defaults = dict(self.base_optimizer.defaults)
        _copy_options(self.base_optimizer.param_groups, self.param_groups)
        self.inited = True

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if self.inited:
            self.base_optimizer.add_param_group(self._shard_group(self.param_groups[-1]))

    def remove_hooks(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _dtype_for(self, parameter: Tensor) -> torch.dtype:
        return self._chosen_dtype or torch.promote_types(parameter.dtype, torch.float32)

    def _part_of(self, parameter: Tensor) -> Tensor:
        padded = _padded(parameter.detach(), self.local_world_size)
        length = len(padded) // self.local_world_size
        return padded.narrow(0, self.local_rank * length, length)

    def _shard_group(self, group: dict[str, Any]) -> dict[str, Any]:
        parts = []
        for parameter in group["params"]:
            if not parameter.is_xla:
                raise ValueError(
                    f"ZeroRedundancyOptimizer takes xla parameters, but got one on {parameter.device}"
                )
            if getattr(parameter, _collectives.IS_SHARD, False) and self.local_world_size > 1:
                raise ValueError(
                    "FSDP has sharded these parameters already, so give them to a plain optimizer"
                )
            values = self._part_of(parameter).to(self._dtype_for(parameter), copy=True)
            parts.append(nn.Parameter(values, parameter.requires_grad))
            if self.use_grad_acc_hook and parameter.requires_grad:
                self._hooks.append(parameter.register_post_accumulate_grad_hook(self._accumulate))
        return {**group, "params": parts}

    def _accumulate(self, parameter: Any) -> None:
        """Adds up a narrow parameter's gradients in the optimizer's dtype."""
        if parameter.grad is not None:
            gradient, parameter.grad = parameter.grad.to(self._dtype_for(parameter)), None
            earlier = getattr(parameter, "main_grad", None)
            parameter.main_grad = gradient if earlier is None else earlier + gradient

    def _gradient_of(self, parameter: Tensor) -> Tensor | None:
        if not self.use_grad_acc_hook:
            return parameter.grad
        self._accumulate(parameter)  # One that was set by hand, or before this optimizer was made.
        return getattr(parameter, "main_grad", None)

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def _pairs(self) -> list[tuple[Tensor, Tensor]]:
        """Each parameter with its part."""
        if not self.inited:
            raise RuntimeError("this optimizer was made with lazy_init=True, so call init_zero() first")
        parts = [part for group in self.base_optimizer.param_groups for part in group["params"]]
        return list(zip(self._parameters(), parts, strict=True))

    def _checked_scheme(self, scheme: _Scheme | None) -> _Scheme:
        if scheme is None:
            return [
                {
                    "sharding_group": self._sharding_groups,
                    "group_size": self.local_world_size,
                    "scale_factor": 1,
                }
            ]
        position, count = 0, 1
        for stage in scheme:
            group = jobs.group_of(stage["sharding_group"]).members
            position, count = position * len(group) + group.index(self.global_rank), count * len(group)
        if (position, count) != (self.local_rank, self.local_world_size):
            raise ValueError(
                f"sharding_scheme gives this rank part {position} of {count}, but sharding_groups gives it "
                f"part {self.local_rank} of {self.local_world_size}"
            )
        return scheme

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        """Other keywords than `sharding_scheme` go to the base optimizer's `step`."""
        with torch.enable_grad():
            loss = closure() if closure else None
        pairs = self._pairs()
        scheme = self._checked_scheme(kwargs.pop("sharding_scheme", None))
        active = self._scatter_gradients(pairs, scheme)
        if self.grad_clipping and active:
            self._clip([part for _, part in active])
        for parameter, part in active:
            # Something else may have written the parameter: a checkpoint, a broadcast or a clamp.
            current = self._part_of(parameter)
            if part.dtype != current.dtype:
                current = part.where(part.to(current.dtype) == current, current.to(part.dtype))
            part.copy_(current)
        _copy_options(self.param_groups, self.base_optimizer.param_groups)
        self.base_optimizer.step(**kwargs)
        self.base_optimizer.zero_grad()
        _copy_options(self.base_optimizer.param_groups, self.param_groups)
        self._gather(active, scheme)
        return loss

    def _scatter_gradients(
        self, pairs: list[tuple[Tensor, Tensor]], scheme: _Scheme
    ) -> list[tuple[Tensor, Tensor]]:
        """Gives each part its share of the mean gradient. Returns the pairs that have one."""
        active, gradients, unused = [], [], []
        for position, (parameter, part) in enumerate(pairs):
            if (gradient := self._gradient_of(parameter)) is not None:
                active.append((parameter, part))
                gradient = gradient.to(part.dtype) if self.higher_cc_precision else gradient
                gradients.append(_padded(gradient, self.local_world_size))
            elif parameter.requires_grad:
                unused.append(position)
        if unused:  # A flat buffer would hide that ranks left out different parameters of one size.
            group = jobs.group_of(self._sharding_groups).members
            _collectives.rendezvous(f"ZeRO, with no gradients for the parameters {unused}", replicas=group)
        for stage in scheme:
            gradients = _buckets.reduce_scatter_bucketized(
                _collectives.REDUCE_SUM,
                gradients,
                stage["scale_factor"] / stage["group_size"],
                scatter_dim=0,
                shard_count=stage["group_size"],
                groups=stage["sharding_group"],
                bucket_cap_mb=self.bucket_cap_mb_reduce_scatter or _buckets.DEFAULT_CAP_MB,
            )
        for (_, part), gradient in zip(active, gradients, strict=True):
            part.grad = gradient.to(part.dtype)
        return active

    def _clip(self, parts: list[Tensor]) -> None:
        norm = nn.utils.get_total_norm([part.grad for part in parts if part.grad is not None])
        square = norm.to(torch.promote_types(norm.dtype, torch.float32)).square()
        for groups in filter(None, (self._sharding_groups, self._grad_norm_groups)):
            square = _collectives.all_reduce(_collectives.REDUCE_SUM, square, groups=groups)
        self._grad_norm = square.sqrt()
        nn.utils.clip_grads_with_norm_(parts, self.max_norm, self._grad_norm)

    @torch.no_grad()
    def _gather(self, pairs: list[tuple[Tensor, Tensor]], scheme: _Scheme) -> None:
        values = [part.to(parameter.dtype) for parameter, part in pairs]
        cap = self.bucket_cap_mb_all_gather or _buckets.DEFAULT_CAP_MB
        for stage in reversed(scheme):
            values = _buckets.all_gather_bucketized(values, groups=stage["sharding_group"], bucket_cap_mb=cap)
        for (parameter, _), padded in zip(pairs, values, strict=True):
            parameter.copy_(padded[: len(parameter)] if parameter.dim() else padded[0])

    def allgather_weights_and_update_full_parameter(self, sharding_scheme: _Scheme | None = None) -> None:
        """Overwrites the parameters with the ranks' parts."""
        self._gather(self._pairs(), self._checked_scheme(sharding_scheme))

    def zero_grad(self, set_to_none: bool = False) -> None:
        super().zero_grad(set_to_none)
        for parameter in self._parameters() if self.use_grad_acc_hook else ():
            if (total := vars(parameter).pop("main_grad", None)) is not None and not set_to_none:
                vars(parameter)["main_grad"] = torch.zeros_like(total)

    def get_shape_info(self) -> dict[int, torch.Size]:
        return {position: parameter.shape for position, parameter in enumerate(self._parameters())}

    def state_dict(self) -> dict[str, Any]:
        """This rank's state, so each rank saves its own."""
        parts = [part.detach() for _, part in self._pairs()]
        state = super().state_dict() | {
            "base_state": self.base_optimizer.state_dict()["state"],
            "shape_info": self.get_shape_info(),
            "part": (self.local_rank, self.local_world_size),
        }
        return state | (
            {"sharded_master_weights": dict(enumerate(parts))} if self.save_master_weights else {}
        )

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """If the state has master weights, every rank must call this, and they replace the model's."""
        if not self.inited:
            self.init_zero()
        self._check_state(state_dict)
        super().load_state_dict({"state": {}, "param_groups": state_dict["param_groups"]})
        # A copy, since the base optimizer would go on to update the caller's tensors.
        base_state = copy.deepcopy(state_dict["base_state"])
        self.base_optimizer.load_state_dict({"state": base_state, "param_groups": state_dict["param_groups"]})
        if (masters := state_dict.get("sharded_master_weights")) is not None:
            for position, (_, part) in enumerate(self._pairs()):
                part.detach().copy_(masters[position])
            self.allgather_weights_and_update_full_parameter()

    def _check_state(self, state: dict[str, Any]) -> None:
        if "base_state" not in state:
            raise ValueError("this is no state of a ZeroRedundancyOptimizer: it has no 'base_state'")
        # PyTorch/XLA's states do not say whose they are.
        here = self.local_rank, self.local_world_size
        if (saved := tuple(state.get("part", here))) != here:
            raise ValueError(
                f"this state is part {saved[0]} of {saved[1]}, but this rank's is {here[0]} of {here[1]}. "
                "Each rank must save its own, with xm.save(..., master_only=False), and load that one."
            )
        shapes = self.get_shape_info()
        for position, shape in state.get("shape_info", {}).items():
            if position not in shapes or tuple(shape) != shapes[position]:
                raise ValueError(
                    f"parameter {position} was {list(shape)} when this state was saved, but is "
                    f"{list(shapes[position]) if position in shapes else 'missing'}"
                )
