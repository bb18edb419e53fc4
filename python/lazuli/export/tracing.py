"""Runs an ExportedProgram twice without values: in a capture for its program, and on fakes for its calls."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import FakeTensorMode
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind
from torch.utils import _pytree as pytree

from lazuli import _native, _replay, metrics, runtime
from lazuli.export import files
from lazuli.export.calls import Writer
from lazuli.export.files import Files, Port, Program, Trace, memory_of
from lazuli.export.sizes import Sizes, example_of, is_symbolic

_WEIGHT_KINDS = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)


@dataclass
class _Source:
    """A tensor that the program takes."""

    port: Port
    example: Tensor  # With no symbolic size.
    is_weight: bool
    placeholders: list[fx.Node]


def _describe(tensor: Tensor) -> str:
    return f"{tensor.dtype}{list(map(example_of, tensor.shape))}"


class _Recorder(fx.Interpreter):
    """Runs a graph on the device, wherever it was traced."""

    def __init__(self, module: fx.GraphModule, device: torch.device, sizes: Sizes | None = None) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._device = device
        self._sizes = sizes

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is torch.ops.aten._assert_tensor_metadata.default:
            return None
        if isinstance(target, torch._ops.HigherOrderOperator):
            if target.__name__ != "wrap_with_set_grad_enabled":
                raise NotImplementedError("control flow and other operators on subgraphs are not implemented")
            return _Recorder(args[1], self._device, self._sizes).run(*args[2:])
        args, kwargs = pytree.tree_map_only(torch.device, lambda _: self._device, (args, dict(kwargs)))
        return target(*args, **kwargs)

    def run_node(self, node: fx.Node) -> Any:
        try:
            result = super().run_node(node)
            if node.op == "call_function" and node.users:
                _check_result(result, node.meta.get("val"))
            if self._sizes:
                self._sizes.check_still_dynamic()
        except Exception as error:
            reason = str(error)
            if "no values to read" in reason:
                reason = "it needs a tensor's values on the host, to read them or because it is not lowered"
            place = node.meta.get("stack_trace")
            message = f"cannot export {node.target}: {reason}" + (f"\n{place}" if place else "")
            raise (NotImplementedError if type(error) is NotImplementedError else RuntimeError)(
                message
            ) from error
        return result


def _check_result(result: object, traced: object) -> None:
    if not isinstance(result, Tensor) or not isinstance(traced, Tensor):
        return
    if result.device.type != "xla":
        raise RuntimeError(f"it computes on {result.device}, outside the program")
    if _describe(result) != _describe(traced):
        raise RuntimeError(f"it gives {_describe(result)} on xla, but was traced as {_describe(traced)}")


def _without_autocast(exported: ExportedProgram) -> ExportedProgram:
    """A region of autocast holds only for the device that it names, so its casts must be spelled out."""
    graphs = (
        module.graph for module in exported.graph_module.modules() if isinstance(module, fx.GraphModule)
    )
    has_region = any(
        "autocast" in str(node.target) for g in graphs for node in g.nodes if node.op == "call_function"
    )
    return exported.run_decompositions({}) if has_region else exported


def _find_sources(exported: ExportedProgram) -> tuple[list[_Source], dict[fx.Node, Any], list[Any]]:
    """The weights and then the inputs; the other placeholders' constants; and the leaves of a call."""
    weights: dict[tuple[Any, ...], _Source] = {}
    inputs, constants = [], {}
    arguments: list[Any] = []
    state = {**exported.constants, **exported.state_dict}
    placeholders = exported.graph.find_nodes(op="placeholder")
    for node, spec in zip(placeholders, exported.graph_signature.input_specs, strict=True):
        example = node.meta.get("val")
        if spec.kind in _WEIGHT_KINDS:
            value = state[str(spec.target)]
            assert isinstance(value, Tensor)
            view = (
                value.storage_offset(),
                value.shape,
                value.stride(),
                value.dtype,
                value.is_conj(),
                value.is_neg(),
            )
            source = _Source(Port(str(spec.target), value.dtype, list(value.shape)), value, True, [])
            weights.setdefault((memory_of(value), *view), source).placeholders.append(node)
        elif spec.kind == InputKind.USER_INPUT and isinstance(spec.arg, ConstantArgument):
            constants[node] = spec.arg.value
            arguments.append(spec.arg.value)
        elif isinstance(example, Tensor) and spec.kind == InputKind.USER_INPUT:
            example = _at_example_sizes(example)
            inputs.append(
                _Source(Port(node.name, example.dtype, list(example.shape)), example, False, [node])
            )
            arguments.append(inputs[-1].port)
        elif isinstance(example, torch.types.py_sym_types):
            raise NotImplementedError(
                f"cannot export {node.name}: only sizes can be dynamic, not an argument that is a number"
            )
        else:
            raise NotImplementedError(f"cannot export {node.name}: it is neither a tensor nor a constant")
    return [*weights.values(), *inputs], constants, arguments


def _at_example_sizes(fake: Tensor) -> Tensor:
    shape, strides, offset = pytree.tree_map(
        example_of, (list(fake.shape), fake.stride(), fake.storage_offset())
    )
    return torch.empty_strided(shape, strides, dtype=fake.dtype, device="meta").as_strided(
        shape, strides, offset
    )


def _stand_in(example: Tensor, device: torch.device) -> Tensor:
    """Dense, with the example's order of dimensions, on which the graph's views may rely."""
    layout = torch.empty_like(torch.empty_strided(example.shape, example.stride(), device="meta"))
    return torch.empty_strided(example.shape, layout.stride(), dtype=example.dtype, device=device)


def _check_layouts(
    exported: ExportedProgram, sources: Sequence[_Source], stand_ins: Sequence[Tensor]
) -> None:
    """Refuses what would tell a stand-in, which has its own dense memory, from its example."""
    sees_layout = any(map(_replay.sees_layout, exported.graph.nodes))
    for source, stand_in in zip(sources, stand_ins, strict=True):
        example, port = source.example, source.port
        is_moved = example.stride() != stand_in.stride()
        if (is_moved and port.is_updated) or (sees_layout and (is_moved or example.storage_offset())):
            raise NotImplementedError(
                f"cannot export {port.name}: the model writes to it or uses strides, but it is a part of a "
                "larger tensor. Clone it first."
            )
        for other in sources if port.is_updated and source.is_weight else ():
            if other is not source and other.is_weight and memory_of(other.example) == memory_of(example):
                raise NotImplementedError(
                    f"cannot export {port.name}: the model writes to it, but it shares memory with "
                    f"{other.port.name}. Clone it first."
                )


def _write_back(exported: ExportedProgram, values: Sequence[Any], known: dict[fx.Node, Any]) -> list[Any]:
    """Makes the writes that a functional graph returns instead, and leaves what the user gets."""
    signature = exported.graph_signature
    targets = {
        spec.arg.name if spec.kind == InputKind.USER_INPUT else spec.target: known[node]
        for node, spec in zip(exported.graph.find_nodes(op="placeholder"), signature.input_specs, strict=True)
    }
    # Copies, since a value may be a view of another's target.
    copies = [value.clone() if isinstance(value, Tensor) else value for value in values]
    results = []
    for spec, value in zip(signature.output_specs, copies, strict=True):
        if spec.kind == OutputKind.USER_OUTPUT:
            results.append(value)
        elif spec.kind.name.endswith("_MUTATION"):
            targets[spec.target].copy_(value)
        else:
            raise NotImplementedError(f"cannot export a result of the kind {spec.kind.name}")
    return results


def _check_no_fallback(earlier: dict[str, int]) -> None:
    """For operators that needed no tensor's values to run on the host."""
    for name, count in metrics.counters().items():
        if name.startswith("aten::") and count > earlier.get(name, 0):
            raise RuntimeError(f"cannot export {name}: it is not lowered, and runs on the host")


@contextlib.contextmanager
def _capture() -> Iterator[torch.device]:
    device = torch.device("xla", runtime.current_device())
    with (
        _replay.capture(device.index, for_export=True),
        torch.no_grad(),
        torch.autocast("xla", enabled=False),
    ):
        yield device


def _export_capture(stand_ins: list[Tensor], outputs: list[Tensor]) -> tuple[Program, list[bool]]:
    """Also says which of the stand-ins were written."""
    text, draws, is_updated, messages, is_index, tpu_text, tpu_refusal = _native.call(
        "export_capture", stand_ins, outputs
    )
    return Program(text, tpu_text, tpu_refusal, draws, list(zip(messages, is_index, strict=True))), is_updated


def _run(
    exported: ExportedProgram,
    recorder: _Recorder,
    sources: Sequence[_Source],
    tensors: Sequence[Tensor],
    known: dict[fx.Node, Any],
) -> list[Any]:
    """Gives what the user gets, and adds the placeholders of the sources to `known`."""
    for source, tensor in zip(sources, tensors, strict=True):
        # A view, whose shape the model may change in place.
        known |= dict.fromkeys(source.placeholders, tensor.detach())
    values = recorder.run(initial_env=dict(known), enable_io_processing=False)
    return _write_back(exported, values, known)


def _trace_program(
    exported: ExportedProgram, sources: Sequence[_Source], known: dict[fx.Node, Any]
) -> tuple[Program, list[Any]]:
    """At the examples' sizes. Also gives the results, and marks the sources that are updated."""
    counters = metrics.counters()
    with _capture() as device:
        stand_ins = [_stand_in(source.example, device) for source in sources]
        _native.call("declare_inputs", stand_ins)
        results = _run(exported, _Recorder(exported.graph_module, device), sources, stand_ins, known)
        _check_no_fallback(counters)
        program, is_updated = _export_capture(stand_ins, [r for r in results if isinstance(r, Tensor)])
    for source, stand_in, flag in zip(sources, stand_ins, is_updated, strict=True):
        source.port.is_updated = flag
        if any(
            known[node].shape != stand_in.shape or known[node].stride() != stand_in.stride()
            for node in source.placeholders
        ):
            raise NotImplementedError(
                f"cannot export {source.port.name}: the model changes its shape in place"
            )
    _check_layouts(exported, sources, stand_ins)
    return program, results


def _laid_out(tensor: Tensor, order: tuple[int, ...]) -> Tensor:
    """A row-major tensor, or a copy with its dimensions in that order."""
    if list(order) == sorted(order):
        return tensor
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def _trace_calls(
    exported: ExportedProgram, sources: Sequence[_Source], known: dict[fx.Node, Any], sizes: Sizes
) -> tuple[bytes, list[Any]]:
    """Also gives the results, with their symbolic sizes."""
    device = torch.device("xla", runtime.current_device())
    orders = [_stand_in(source.example, torch.device("meta")).dim_order() for source in sources]
    with (
        torch._C.DisableTorchFunction(),
        torch.utils._python_dispatch._disable_current_modes(),
        FakeTensorMode(shape_env=sizes.environment),
        enable_python_dispatcher() if sizes.is_dynamic else contextlib.nullcontext(),
        torch.no_grad(),
        torch.autocast("xla", enabled=False),
        torch._C._AutoDispatchBelowAutograd(),
    ):
        traced = [s.example if s.is_weight else s.placeholders[0].meta["val"] for s in sources]
        arguments = [torch.empty(each.shape, dtype=each.dtype, device=device) for each in traced]
        writer = Writer(sizes, arguments)
        with writer:
            tensors = list(map(_laid_out, arguments, orders))
            results = _run(exported, _Recorder(exported.graph_module, device, sizes), sources, tensors, known)
            for source, argument, tensor in zip(sources, arguments, tensors, strict=True):
                if source.port.is_updated and tensor is not argument:
                    argument.copy_(tensor)
    if any(map(is_symbolic, results)):
        raise NotImplementedError("cannot export a result that is a dynamic size. Return it in a tensor.")
    calls = [*({"op": "require", "args": args} for args in sizes.requirements()), *writer.calls]
    outputs = [writer.number_of(result) for result in results if isinstance(result, Tensor)]
    return files.encode_calls(calls, outputs), results


def _add_calls(
    trace: Trace, exported: ExportedProgram, sources: Sequence[_Source], known: dict[fx.Node, Any]
) -> None:
    """A model of fixed sizes can do without them, and run as its program."""
    inputs = {s.port.name: s.placeholders[0].meta["val"] for s in sources if not s.is_weight}
    sizes = Sizes(exported, inputs)
    for port in trace.inputs:
        port.bounds = list(map(sizes.bounds, inputs[port.name].shape))
    try:
        trace.calls, results = _trace_calls(exported, sources, known, sizes)
        for port, result in zip(trace.outputs, (r for r in results if isinstance(r, Tensor)), strict=True):
            port.bounds = [(0, None) if is_symbolic(size) else sizes.bounds(size) for size in result.shape]
        with _capture() as device:
            _record_calls(files.encode(trace, {}, with_weights=False), trace.inputs, device)
    except Exception as error:
        if sizes.is_dynamic:
            error.args = (f"with dynamic sizes: {error}",)
            raise
        trace.calls = b""
        warnings.warn(
            f"This export will run through XLA, without the tuned CPU kernels: {error}", stacklevel=4
        )


def trace(exported: ExportedProgram) -> Trace:
    exported = _without_autocast(exported)
    sources, known, arguments = _find_sources(exported)
    program, results = _trace_program(exported, sources, dict(known))
    outputs: list[Port] = []
    for place, result in enumerate(results):
        if isinstance(result, Tensor):
            outputs.append(Port(f"output{len(outputs)}", result.dtype, list(result.shape)))
            results[place] = outputs[-1]
    weights = [source for source in sources if source.is_weight]
    traced = Trace(
        program=program,
        weights=[source.port for source in weights],
        values=[source.example for source in weights],
        inputs=[source.port for source in sources if not source.is_weight],
        outputs=outputs,
        arguments=arguments,
        results=results,
    )
    _add_calls(traced, exported, sources, known)
    return traced


def _record_calls(
    bundle: Files, inputs: Sequence[Port | Tensor], device: torch.device
) -> tuple[list[Tensor], list[Tensor]]:
    """In a capture. Gives the stand-ins for the weights and the inputs, and the outputs."""
    types = [(entry["shape"], getattr(torch, entry["dtype"])) for entry in bundle.described()["weights"]]
    types += [(each.shape, each.dtype) for each in inputs]
    stand_ins = [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in types]
    _native.call("declare_inputs", stand_ins)
    return stand_ins, _native.call("record_calls", bundle.manifest, bundle.calls, device.index, stand_ins)


def fix_sizes(bundle: Files, inputs: Sequence[Tensor]) -> Files:
    """The export for inputs of just these shapes, with programs for them."""
    if not bundle.calls:
        raise NotImplementedError("this export runs only at the shapes with which it was made")
    with _capture() as device:
        stand_ins, outputs = _record_calls(bundle, inputs, device)
        program, is_updated = _export_capture(stand_ins, outputs)
    return bundle.with_program(program, inputs, outputs, is_updated)
