"""Runs an FX graph by replaying the nodes that its operators recorded once."""

import contextlib
import operator
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from lazuli import _native, runtime

# Each new shape or integer argument needs a capture. Past this many, a graph seldom sees one twice.
_MOST_CAPTURES = 64
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)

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
        if any(t.get_device() != self._device or t.is_conj() or t.is_neg() for t in tensors):
            raise _NotReplayable
        with capture(self._device):
            stand_ins = [torch.empty_like(tensor) for tensor in tensors]
            layouts = [[(t.stride(), t.storage_offset()) for t in group] for group in (tensors, stand_ins)]
            if graph.sees_layout and layouts[0] != layouts[1]:
                raise _NotReplayable
            _native.call("declare_inputs", stand_ins)
            self._results, outputs = _describe(graph.interpret(arguments, stand_ins), tensors, stand_ins)
            self._address = _native.call("create_captured_graph", outputs)
        weakref.finalize(self, _native.core().lz_captured_graph_release, self._address).atexit = False

    def replay(self, tensors: list[Tensor]) -> tuple[Any, ...]:
        sources = tensors + _native.call("replay", self._address, self._device, tensors)
        return tuple([result.take(sources) for result in self._results])


class ReplayedGraph:
    """Called like its module. What cannot be replayed runs operator by operator."""

    def __init__(self, module: fx.GraphModule) -> None:
        nodes = module.graph.nodes
        attributes = {
            node: operator.attrgetter(node.target)(module) for node in nodes if node.op == "get_attr"
        }
        self._module = module
        # Those on the device are inputs like the others.
        self._constants = {
            node: value for node, value in attributes.items() if getattr(value, "is_xla", False)
        }
        self._is_pure = all(map(_is_pure, nodes)) and isinstance(
            module.graph.output_node().args[0], (tuple, list)
        )
        self._captures: dict[tuple[Any, ...], _CapturedGraph | None] = {}
        self.sees_layout = any(map(sees_layout, nodes))

    def __call__(self, *arguments: Any) -> Any:
        tensors = [argument for argument in arguments if type(argument) in _PLAIN_TYPES and argument.is_xla]
        others = (
            [a for a in arguments if not (type(a) in _PLAIN_TYPES and a.is_xla)]
            if len(tensors) < len(arguments)
            else []
        )
        tensors += self._constants.values()
        can_replay = self._is_pure and all(type(other) is int for other in others)
        if can_replay and torch.is_grad_enabled():
            can_replay = not any(tensor.requires_grad for tensor in tensors)
        captured = self._captured(arguments, tensors, others) if can_replay else None
        _native.core().lz_counter_add(b"DynamoReplay" if captured else b"DynamoRetrace", 1)
        return captured.replay(tensors) if captured else self._module(*arguments)

    def _captured(
        self, arguments: Sequence[Any], tensors: list[Tensor], integers: list[int]
    ) -> _CapturedGraph | None:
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
