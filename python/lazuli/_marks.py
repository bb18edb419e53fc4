"""The nodes that `mark_sharding` leaves in an FX graph. They return nothing, and split their argument."""

import operator
from typing import Any

import torch
from torch import fx


def is_mark(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.name == "xla::mark_sharding"


def outlasts_graph(mark: fx.Node) -> bool:
    """Whether it splits an argument or a constant, or a view of one."""
    node = mark.all_input_nodes[0]
    while node.target is operator.getitem or getattr(node.target, "is_view", False):
        node = node.all_input_nodes[0]
    return node.op != "call_function"


def partition(joint: fx.GraphModule, *args: Any, **kwargs: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
    """AOTAutograd's default partition, with marks also on what a checkpoint computes again."""
    from torch._functorch.partitioners import default_partition
    from torch.utils.checkpoint import CheckpointPolicy

    marks = {node.all_input_nodes[0].name: node for node in joint.graph.nodes if is_mark(node)}
    for node in filter(is_mark, joint.graph.nodes):
        # Otherwise a side effect is refused in any graph that has a checkpoint.
        node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    forward, backward = default_partition(joint, *args, **kwargs)
    if marks:
        for node in list(backward.graph.nodes):
            if node.op == "call_function" and node.name in marks and not any(map(is_mark, node.users)):
                mark = marks[node.name]
                with backward.graph.inserting_after(node):
                    backward.graph.create_node(mark.op, mark.target, (node, *mark.args[1:]))
        backward.recompile()
    return forward, backward
