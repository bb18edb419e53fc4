"""Data and tensor parallelism in one script: say how some tensors are split, and XLA divides the step."""

from torch_xla.distributed.spmd._hybrid_mesh import HybridMesh
from torch_xla.distributed.spmd._mesh import Mesh, get_1d_mesh, get_global_mesh, set_global_mesh
from torch_xla.distributed.spmd._shards import ShardingType, XLAShard
from torch_xla.distributed.spmd.api import auto_policy, xla_distribute_module, xla_distribute_tensor
from torch_xla.distributed.spmd.xla_sharded_tensor import (
    XLAShardedTensor,
    wrap_as_sharded_tensor,
    wrap_if_sharded,
)
from torch_xla.distributed.spmd.xla_sharding import (
    MarkShardingFunction,
    ShardingSpec,
    XLAPatchedLinear,
    annotate_custom_sharding,
    apply_backward_optimization_barrier,
    clear_sharding,
    disable_manual_sharding,
    enable_manual_sharding,
    mark_sharding,
    mark_sharding_with_gradients,
    shard_as,
    xla_patched_nn_linear_forward,
)

__all__ = [
    "HybridMesh",
    "MarkShardingFunction",
    "Mesh",
    "ShardingSpec",
    "ShardingType",
    "XLAPatchedLinear",
    "XLAShard",
    "XLAShardedTensor",
    "annotate_custom_sharding",
    "apply_backward_optimization_barrier",
    "auto_policy",
    "clear_sharding",
    "disable_manual_sharding",
    "enable_manual_sharding",
    "get_1d_mesh",
    "get_global_mesh",
    "mark_sharding",
    "mark_sharding_with_gradients",
    "set_global_mesh",
    "shard_as",
    "wrap_as_sharded_tensor",
    "wrap_if_sharded",
    "xla_distribute_module",
    "xla_distribute_tensor",
    "xla_patched_nn_linear_forward",
]
