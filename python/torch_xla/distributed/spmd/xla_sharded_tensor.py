"""Seeing how a tensor is split. The sharding belongs to the storage, so computing needs none of this."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch.overrides import get_default_nowrap_functions
from torch.utils._pytree import tree_leaves, tree_map_only

from lazuli.sharding import hardware_count, is_spmd, sharding_of
from torch_xla.distributed.spmd import _placements, _shards
from torch_xla.distributed.spmd._marking import mark
from torch_xla.distributed.spmd._mesh import Mesh, PartitionSpec
from torch_xla.distributed.spmd._shards import ShardingType
from torch_xla.distributed.spmd._shards import XLAShard as XLAShard


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    """An alias, through which gradients flow."""
    with torch._C.DisableTorchFunctionSubclass():  # Dynamo cannot trace as_subclass(torch.Tensor).
        return cast(torch.Tensor, torch.ops.aten.alias.default(tensor))


def _alias(tensor: torch.Tensor) -> "XLAShardedTensor":
    return tensor.as_subclass(XLAShardedTensor)


def _adopt(result: torch.Tensor) -> None:
    """Changes the class of an operator's new result. An alias would be a view, which autograd restricts."""
    if result.device.type == "xla":
        result.__class__ = XLAShardedTensor
    else:
        vars(result)["global_tensor"] = result.detach()


class XLAShardedTensor(torch.Tensor):
    """An xla tensor that can describe its sharding. So can what operators compute from it."""

    # What it was marked with. An operator's result has neither.
    mesh_shape: Sequence[int] | None = None
    partition_spec: PartitionSpec | None = None
    _mesh: Mesh | None = None
    _cached_spec: Any = None
    _original: torch.Tensor | None = None

    def __new__(
        cls,
        elem: torch.Tensor,
        mesh_shape: Sequence[int] | None = None,
        partition_spec: PartitionSpec | None = None,
        requires_grad: bool | None = None,
    ) -> "XLAShardedTensor":
        """An alias of `elem`, which is not marked. With `requires_grad` it is a new leaf."""
        values = unwrap_sharded_tensor(elem)
        if requires_grad is None:
            result = wrap_as_sharded_tensor(values)
            if values.is_leaf and result.requires_grad:
                result.retain_grad()
        else:
            result = torch.Tensor._make_subclass(cls, values.detach(), requires_grad)
        if isinstance(elem, XLAShardedTensor):
            result._describe_as(elem)
        return wrap_as_sharded_tensor(result, mesh_shape, partition_spec)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not all(issubclass(cls, kind) for kind in types):
            return NotImplemented
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
            if func in get_default_nowrap_functions():
                return result
            if torch.compiler.is_compiling():  # Dynamo cannot follow a change of class.
                return tree_map_only(torch.Tensor, _alias, result)
            for item in result if isinstance(result, (tuple, list)) else [result]:
                if type(item) is torch.Tensor and not any(item is x for x in tree_leaves((args, kwargs))):
                    _adopt(item)
        return result

    @property
    def global_tensor(self) -> torch.Tensor:
        """The same tensor, as a plain one."""
        original = None if torch.compiler.is_compiling() else self._original
        return original if original is not None and original.device == self.device else _plain(self)

    # ---- As XLA sees it. These may end the step. ----

    @property
    def sharding_spec(self) -> str:
        """As XLA writes it: "{replicated}", or such as "{devices=[2,1]0,1}"."""
        return str(sharding_of(self))

    @property
    def sharding_type(self) -> ShardingType:
        return _shards.type_of(sharding_of(self))

    @property
    def local_shards(self) -> list[XLAShard]:
        """One for each of this process's devices."""
        return _shards.read_local_shards(_plain(self))

    def load_local_shards_(self, shards: Sequence[XLAShard]) -> None:
        """Writes shards such as `local_shards` gives to the devices that they name."""
        _shards.load_local_shards(_plain(self), shards)

    # ---- As a DTensor ----

    @property
    def _spec(self) -> Any:
        if self.mesh_shape is None or self.partition_spec is None:
            raise ValueError(
                "this tensor has no placements, since it has no mesh_shape and partition_spec. XLA chooses "
                "the sharding of an operator's result: see sharding_spec, or call redistribute."
            )
        if self._cached_spec is None:
            mesh = self._mesh or Mesh(range(hardware_count()), self.mesh_shape)
            self._cached_spec = _placements.dtensor_spec(self, mesh, self.partition_spec)
        return self._cached_spec

    @property
    def placements(self) -> tuple[Any, ...]:
        return tuple(self._spec.placements)

    def redistribute(
        self, device_mesh: Any = None, placements: Sequence[Any] | None = None, *, async_op: bool = False
    ) -> "XLAShardedTensor":
        """A copy that is split as the placements say, over a DeviceMesh, a Mesh, or its own mesh."""
        device_mesh = self._mesh if device_mesh is None else device_mesh
        if device_mesh is None:
            raise ValueError("redistribute needs a mesh, since this tensor was not itself marked with one")
        if placements is None:
            raise ValueError("redistribute needs a placement for each axis of the mesh")
        mesh = _placements.convert_to_xla_mesh(device_mesh)
        spec = _placements.spec_on_mesh(self, mesh, placements)
        return described(wrap_as_sharded_tensor(mark(_plain(self).clone(), mesh, spec)), mesh, spec)

    def full_tensor(self) -> torch.Tensor:
        """A plain copy, through which gradients flow."""
        return _plain(self).clone()

    def to_local(self) -> torch.Tensor:
        """`full_tensor()`, with a copy of the gradient so far: under SPMD a script sees whole tensors."""
        result = self.full_tensor()
        if (self.is_leaf or self.retains_grad) and self.grad is not None:
            result.grad = _plain(self.grad).clone()
        return result

    # ---- What Tensor does otherwise for a subclass ----

    def _describe_as(self, other: "XLAShardedTensor") -> None:
        self._mesh, self.mesh_shape, self.partition_spec = other._mesh, other.mesh_shape, other.partition_spec

    def detach(self) -> "XLAShardedTensor":
        """Keeps the description, so that an nn.Parameter has it."""
        result = cast(XLAShardedTensor, super().detach())
        if isinstance(result, XLAShardedTensor):
            result._describe_as(self)
        return result

    def __repr__(self) -> str:  # type: ignore[override]
        return f"XLAShardedTensor({self.global_tensor!r})"

    def __format__(self, format_spec: str) -> str:
        return format(_plain(self).detach(), format_spec) if format_spec or self.dim() == 0 else repr(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> "XLAShardedTensor":
        twin = XLAShardedTensor(copy.deepcopy(_plain(self).detach(), memo), requires_grad=self.requires_grad)
        vars(twin).update({name: value for name, value in vars(self).items() if name != "_original"})
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Saved as a plain tensor, which loads anywhere."""
        plain: object = _plain(self).detach().requires_grad_(self.requires_grad)
        return plain.__reduce_ex__(protocol)


def described(tensor: XLAShardedTensor, mesh: Mesh | None, spec: PartitionSpec | None) -> XLAShardedTensor:
    """Notes what the tensor was marked with."""
    tensor._mesh, tensor._cached_spec = mesh, None
    tensor.mesh_shape = None if mesh is None else mesh.mesh_shape
    tensor.partition_spec = None if spec is None else tuple(spec)
    return tensor


def wrap_as_sharded_tensor(
    t: torch.Tensor, mesh_shape: Sequence[int] | None = None, partition_spec: PartitionSpec | None = None
) -> XLAShardedTensor:
    """An alias of `t`, or `t` if it is one. The other arguments describe it, and do not mark it."""
    if not isinstance(t, XLAShardedTensor):
        original, t = t, _alias(t)
        t._original = original
    if mesh_shape is not None:
        t.mesh_shape, t._mesh, t._cached_spec = mesh_shape, None, None
    if partition_spec is not None:
        t.partition_spec, t._cached_spec = partition_spec, None
    return t


def unwrap_sharded_tensor(t: torch.Tensor) -> torch.Tensor:
    return t.global_tensor if isinstance(t, XLAShardedTensor) else t


def wrap_if_sharded(x: Any) -> Any:
    """An XLAShardedTensor for a tensor that is split, and anything else as it is. May end the step."""
    if isinstance(x, torch.Tensor) and x.device.type == "xla" and is_spmd():
        is_split = _shards.type_of(sharding_of(x)) is not ShardingType.REPLICATED
        return wrap_as_sharded_tensor(x) if is_split else x
    return x
