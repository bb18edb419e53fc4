"""Checks torchao's quantized weights on xla as Dynamo does, but without flattening each twice in every call.

That took as long as a small model needs for a token.
"""

import copy
import operator
import sys
from collections.abc import Callable
from typing import Any

from torch import SymInt
from torch.utils._pytree import tree_leaves

from lazuli.patches import registry
from lazuli.patches.imports import after_import


def _flattens_its_attributes(tensor: Any) -> bool:
    """Whether flattening only collects the attributes that its class names."""
    base = getattr(sys.modules.get("torchao.utils"), "TorchAOBaseTensor", None)
    if base is None or type(tensor).__tensor_flatten__ is not base.__tensor_flatten__:
        return False
    metadata = tensor.__tensor_flatten__()[1]
    return (
        tensor.is_xla
        and not hasattr(tensor, "__metadata_guard__")
        and isinstance(metadata, dict)
        and not any(isinstance(leaf, SymInt) for leaf in tree_leaves(metadata))
    )


def _check_for(tensor: Any) -> Callable[[Any], bool]:
    """The same metadata, and no further inner tensor. Its type and those that it has are guarded anyway."""
    present, metadata = tensor.__tensor_flatten__()
    absent = [name for name in getattr(tensor, "optional_tensor_data_names", ()) if name not in present]
    read = operator.attrgetter("__class__", *metadata, *absent)
    expected = copy.deepcopy(read(tensor))
    return lambda other: read(other) == expected


def _create(create: Callable[..., Any], guard: Any, builder: Any) -> Any:
    lists_tensors = type(guard.originating_source).__name__ == "SubclassAttrListSource"
    if not lists_tensors and guard.create_fn_name() != "TENSOR_SUBCLASS_METADATA_MATCH":
        return create(guard, builder)
    source = guard.originating_source.base if lists_tensors else guard.originating_source
    try:
        tensor = builder.get(source)
        check = _check_for(tensor) if _flattens_its_attributes(tensor) else None
    except (AttributeError, TypeError):  # Another release of torch or of torchao.
        check = None
    if check is None:
        return create(guard, builder)
    if not lists_tensors:
        add, reason = (
            builder.get_guard_manager(guard).add_lambda_guard,
            [f"{guard.name} is quantized as it was"],
        )
        try:
            add(check, reason, guard.user_stack)
        except TypeError:  # Earlier releases take no stack.
            add(check, reason)
    return None


def _patch(module: Any) -> None:
    registry.around(module.Guard, "create")(_create)


def install() -> None:
    after_import("torch._guards", _patch)
