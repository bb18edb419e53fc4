"""Runs an FX graph by replaying the nodes that its operators recorded once."""

import contextlib
import itertools
import operator
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from lazuli import _marks, _native, runtime

# Each new shape or integer argument needs a capture. Past this many, a graph seldom sees one twice.
_MOST_CAPTURES = 64
_REPLAYED_TYPES = {Tensor, torch.nn.Parameter, int}

_capture_lock = threading.Lock()


class _NotReplayable(Exception):
    pass


class _Result(NamedTuple):
    """One of a graph's results: a constant, or one of its input and new tensors, or a view of that."""

    source: int | None
    value: Any = None  # The constant, or the view's sizes, strides and offset from its source.

    def take(self, tensors: Sequence[Tensor]) -> Any:
        if self.source is None:
            return self.value
        tensor = tensors[self.source]
        if self.value is None:
            return tensor
        sizes, strides, offset = self.value
        return tensor.as_strided(sizes, strides, tensor.storage_offset() + offset)


def _is_pure(node: fx.Node) -> bool:
    """Whether recording the node is all that running it does."""
    if node.op != "call_function":
        return node.op in ("placeholder", "get_attr", "output")
    if not isinstance(node.target, torch._ops.OpOverload):
        return node.target is operator.getitem or isinstance(node.meta.get("val"), torch.types.py_sym_types)
    if _marks.is_mark(node):
        return not _marks.outlasts_graph(node)
    schema = node.target._schema
    if torch.Tag.nondeterministic_seeded in node.target.tags:
        if node.kwargs.get("generator") is not None:
            return False
        drawn = node.meta.get("val")
        if not getattr(drawn[0] if isinstance(drawn, (tuple, list)) else drawn, "is_xla", False):
            return False
    # Batch normalization's schema hides that it writes its statistics.
    is_mutable = schema.is_mutable or schema.name == "aten::native_batch_norm"
    return node.target.namespace in ("aten", "prims") and bool(schema.returns) and not is_mutable


def sees_layout(node: fx.Node) -> bool:
    return any(name in str(node.target) for name in ("as_strided", "stride.", "storage_offset"))


def _is_whole(tensor: Tensor) -> bool:
    """Whether it has each element of its storage once."""
    return bool(
        tensor.storage_offset() == 0
        and tensor.nbytes == tensor.untyped_storage().nbytes()
        and torch.ops.aten.is_non_overlapping_and_dense(tensor)
    )


def _whole_storage(tensor: Tensor) -> Tensor:
    for whole in (tensor._base, tensor):
        if whole is not None and whole.dtype == tensor.dtype and _is_whole(whole):
            return whole
    return tensor.as_strided([tensor.untyped_storage().nbytes() // tensor.itemsize], [1], 0)


def _describe(
    values: Sequence[Any], tensors: Sequence[Tensor], stand_ins: list[Tensor]
) -> tuple[list[_Result], list[Tensor]]:
    """How to make each value of the inputs and of a new tensor for each other storage; and those tensors."""
    sources = list(stand_ins)
    places = {source.untyped_storage()._cdata: place for place, source in enumerate(sources)}
    results = []
    for value in values:
        if value is None or isinstance(value, (int, float)):
            results.append(_Result(None, value))
            continue
        if not isinstance(value, Tensor) or value.device.type != "xla" or value.is_conj() or value.is_neg():
            raise _NotReplayable
        place = places.setdefault(value.untyped_storage()._cdata, len(sources))
        if place == len(sources):
            sources.append(_whole_storage(value))
        source = sources[place]
        if value.dtype != source.dtype or (
            place < len(tensors) and source.stride() != tensors[place].stride()
        ):
            raise _NotReplayable
        view = None if value is source else (value.shape, value.stride(), value.storage_offset())
        results.append(_Result(place, view))
    return results, sources[len(stand_ins) :]


@contextlib.contextmanager
def capture(index: int, for_export: bool = False) -> Iterator[None]:
    with _capture_lock, torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        try:
            _native.call("begin_export" if for_export else "begin_capture", index)
            yield
        finally:
            _native.core().lz_capture_end()


class _CapturedGraph:
    def __init__(self, graph: "ReplayedGraph", arguments: Sequence[Any], tensors: list[Tensor]) -> None:
        self._device = tensors[0].get_device() if tensors else runtime.current_device()
        self._signature = _native.call("signature", tensors)
        if any(t.get_device() != self._device or t.is_conj() or t.is_neg() for t in tensors):
            raise _NotReplayable
        places = list(itertools.accumulate(isinstance(argument, Tensor) for argument in arguments))
        updated = [places[position] - 1 for position in graph.updated_arguments]
        with capture(self._device):
            stand_ins = [torch.empty_like(tensor) for tensor in tensors]
            layouts = [[(t.stride(), t.storage_offset()) for t in group] for group in (tensors, stand_ins)]
            if graph.sees_layout and layouts[0] != layouts[1]:
                raise _NotReplayable
            _native.call("declare_inputs", stand_ins)
            self._results, outputs = _describe(graph.interpret(arguments, stand_ins), tensors, stand_ins)
            self._address = _native.call("create_captured_graph", outputs + [stand_ins[i] for i in updated])
        weakref.finalize(self, _native.core().lz_captured_graph_release, self._address).atexit = False
        for output, place in enumerate(updated, len(outputs)):
            _native.call("update_input", self._address, output, place)
        if graph.is_inference:
            _native.core().lz_captured_graph_allow_apart(self._address)

    def replay(self, tensors: list[Tensor]) -> tuple[Any, ...] | None:
        """None if the tensors are unlike those that it was captured for."""
        outputs = _native.call("replay", self._address, self._device, self._signature, tensors)
        if outputs is None:
            return None
        sources = tensors + outputs
        return tuple([result.take(sources) for result in self._results])


def _is_update(node: fx.Node) -> bool:
    target = node.args[0] if node.target is torch.ops.aten.copy_.default else None
    return isinstance(target, fx.Node) and target.op == "placeholder"


class ReplayedGraph:
    """Called like its module. What cannot be replayed runs operator by operator.

    A graph `from_aot` may end by copying into its arguments. AOTAutograd has then seen to it that those share
    no memory with others, and counts the writes for autograd.
    """

    def __init__(self, module: fx.GraphModule, from_aot: bool = False, is_inference: bool = False) -> None:
        nodes = module.graph.nodes
        attributes = {
            node: operator.attrgetter(node.target)(module) for node in nodes if node.op == "get_attr"
        }
        self._module = module
        # Those on the device are inputs like the others.
        self._constants = {
            node: value for node, value in attributes.items() if getattr(value, "is_xla", False)
        }
        updates = {node for node in nodes if from_aot and _is_update(node)}
        updated = {node.args[0] for node in updates}
        placeholders = (node for node in nodes if node.op == "placeholder")
        self.updated_arguments = [position for position, node in enumerate(placeholders) if node in updated]
        self._is_pure = all(node in updates or _is_pure(node) for node in nodes) and isinstance(
            module.graph.output_node().args[0], (tuple, list)
        )
        self._captures: dict[tuple[Any, ...], _CapturedGraph | None] = {}
        self._latest: dict[tuple[int, ...], _CapturedGraph] = {}  # By the integer arguments.
        self.sees_layout = any(map(sees_layout, nodes))
        self.is_inference = is_inference

    def __call__(self, *arguments: Any) -> Any:
        results = self._replay(arguments) if self._is_pure else None
        _native.core().lz_counter_add(b"DynamoRetrace" if results is None else b"DynamoReplay", 1)
        return self._module(*arguments) if results is None else results

    def _replay(self, arguments: tuple[Any, ...]) -> tuple[Any, ...] | None:
        kinds = set(map(type, arguments))
        if not kinds <= _REPLAYED_TYPES:
            return None
        integers = tuple([a for a in arguments if type(a) is int]) if int in kinds else ()
        tensors = [a for a in arguments if type(a) is not int] if integers else list(arguments)
        tensors += self._constants.values()
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            return None
        if (captured := self._latest.get(integers)) and (results := captured.replay(tensors)) is not None:
            return results
        if not (captured := self._captured(arguments, tensors, integers)):
            return None
        self._latest[integers] = captured
        return captured.replay(tensors)

    def _captured(
        self, arguments: Sequence[Any], tensors: list[Tensor], integers: tuple[int, ...]
    ) -> _CapturedGraph | None:
        if not all(tensor.device.type == "xla" for tensor in tensors):
            return None
        key = (_native.call("signature", tensors), *integers)
        if key not in self._captures and len(self._captures) < _MOST_CAPTURES:
            try:
                self._captures[key] = _CapturedGraph(self, arguments, tensors)
            except Exception:
                # Such as a fallback, which needs values. An error of the user's is raised by the real run.
                self._captures[key] = None
        return self._captures.get(key)

    def interpret(self, arguments: Sequence[Any], tensors: Sequence[Tensor]) -> Any:
        """Runs the graph with other tensors in the places of its arguments and then of its constants."""
        given = iter(tensors)
        arguments = [next(given) if isinstance(argument, Tensor) else argument for argument in arguments]
        constants: dict[fx.Node, Any] = dict(zip(self._constants, given, strict=True))
        return fx.Interpreter(self._module).run(*arguments, initial_env=constants, enable_io_processing=False)
