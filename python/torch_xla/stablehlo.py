"""Saves a model as StableHLO with safetensors weights, for Python, C or JAX to run. See docs/export.md."""

import dataclasses
import os
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

import lazuli.runtime
from lazuli.export import bytecode, convention, files, models, saving

_METHOD = "forward"


@dataclasses.dataclass
class StableHLOExportOptions:
    include_human_readable_text: bool = True  # No effect: the program is always text.
    # Only checked against the exported shapes, since no value is needed to trace.
    override_tracing_arguments: tuple[Any, ...] | None = None
    override_tracing_kwargs: Mapping[str, Any] | None = None
    save_weights: bool = True
    inline_all_constant: bool = True
    export_weights: bool = True
    custom_ops_allowed_in_graph: set[str] = dataclasses.field(default_factory=set)
    export_node_metadata: bool = False


class StableHLOGraphModule:
    """An export. It is called like the model, and is loaded on each device at its first call there."""

    def __init__(self, bundle: files.Files, out_spec: pytree.TreeSpec | None = None) -> None:
        self._files = bundle
        self._convention = convention.Convention(bundle.described(), out_spec)
        self._models: dict[int, models.Model] = {}
        self._loading = threading.Lock()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Takes tensors on any device, and returns them on xla, outside autograd."""
        inputs: list[Any] = self._convention.flatten(args, kwargs)
        indices = [tensor.get_device() for tensor in inputs if tensor.is_xla]
        index = indices[0] if indices else lazuli.runtime.current_device()
        if index not in self._models:
            with self._loading:
                if index not in self._models:
                    self._models[index] = models.Model(self._files, index)
        return self._convention.unflatten(self._models[index].run(inputs))

    def evaluate(self, method_name: str, args: Sequence[Any]) -> Any:
        _check_method(method_name)
        return self(*args)

    def with_shapes_of(self, /, *args: Any, **kwargs: Any) -> "StableHLOGraphModule":
        """The export for arguments with just these shapes, and so with a StableHLO program for them."""
        from lazuli.export import tracing

        bundle = tracing.fix_sizes(self._files, self._convention.flatten(args, kwargs))
        return StableHLOGraphModule(bundle, self._convention.out_spec)

    def get_stablehlo_text(self, method_name: str | None = None) -> str:
        """The program's sizes are fixed. For a dynamic export they are those of its examples."""
        _check_method(method_name)
        return self._files.program.decode()

    def get_stablehlo_bytecode(self, method_name: str | None = None) -> bytes:
        return bytecode.from_text(self.get_stablehlo_text(method_name))

    def save(
        self, directory_path: str | os.PathLike[str], options: StableHLOExportOptions | None = None
    ) -> None:
        """Saves the weights as they were exported, without what calls have written to them since."""
        with_weights = options is None or options.save_weights
        saving.save(self._files if with_weights else self._files.without_weights(), Path(directory_path))

    @classmethod
    def load(cls, directory_path: str | os.PathLike[str]) -> "StableHLOGraphModule":
        folder = Path(directory_path)
        if not (folder / files.MANIFEST).exists():
            if (folder / "functions").is_dir():
                raise NotImplementedError(
                    f"loading PyTorch/XLA's format is not implemented: export {folder} again"
                )
            raise FileNotFoundError(f"{folder} is not an export: there is no {folder / files.MANIFEST}")
        return cls(models.read(folder))


def _check_method(name: str | None) -> None:
    if name not in (None, _METHOD):
        raise KeyError(f"an export has only the method {_METHOD!r}, not {name!r}")


def _check_options(options: StableHLOExportOptions) -> None:
    plain = StableHLOExportOptions()
    for name in ("inline_all_constant", "custom_ops_allowed_in_graph", "export_node_metadata"):
        if bool(getattr(options, name)) != bool(getattr(plain, name)):
            raise NotImplementedError(f"{name}={getattr(options, name)!r} is not implemented")


def _check_overrides(
    options: StableHLOExportOptions, module: StableHLOGraphModule, trace: files.Trace
) -> None:
    if options.override_tracing_arguments is None:
        return
    tensors = module._convention.flatten(
        options.override_tracing_arguments, options.override_tracing_kwargs or {}
    )
    for port, tensor in zip(trace.inputs, tensors, strict=True):
        ends = zip(tensor.shape, port.bounds, strict=False)
        is_within = all(least <= size <= (size if most is None else most) for size, (least, most) in ends)
        if (tensor.dtype, tensor.dim()) != (port.dtype, len(port.shape)) or not is_within:
            raise ValueError(
                f"{port.name} was exported as {port.dtype}{port.shape}, but override_tracing_arguments has "
                f"{tensor.dtype}{list(tensor.shape)}"
            )


def exported_program_to_stablehlo(
    exported_model: ExportedProgram, options: StableHLOExportOptions | None = None
) -> StableHLOGraphModule:
    """Takes what `torch.export.export` returns, and a copy of its weights as they are now."""
    if not isinstance(exported_model, ExportedProgram):
        raise TypeError(f"expected the result of torch.export.export, not a {type(exported_model).__name__}")
    options = options or StableHLOExportOptions()
    _check_options(options)
    from lazuli.export import tracing  # It loads sympy, which would slow every import of torch_xla.

    trace, specs = tracing.trace(exported_model), exported_model.call_spec
    bundle = files.encode(
        trace, convention.describe(trace, specs.in_spec, specs.out_spec), options.export_weights
    )
    module = StableHLOGraphModule(bundle, specs.out_spec)
    _check_overrides(options, module, trace)
    return module


def save_as_stablehlo(
    exported_model: ExportedProgram,
    stablehlo_dir: str | os.PathLike[str],
    options: StableHLOExportOptions | None = None,
) -> None:
    exported_program_to_stablehlo(exported_model, options).save(stablehlo_dir, options)


def save_torch_model_as_stablehlo(
    torchmodel: torch.nn.Module,
    args: Sequence[Any],
    path: str | os.PathLike[str],
    options: StableHLOExportOptions | None = None,
) -> None:
    """Exports the model for arguments with the shapes and dtypes of `args`."""
    if not isinstance(args, (tuple, list)):
        raise TypeError(f"args must be a tuple of the model's arguments, not a {type(args).__name__}")
    # Copies, because torch.export takes a tensor that it is given twice for one input.
    examples = pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), tuple(args))
    save_as_stablehlo(torch.export.export(torchmodel, examples), path, options)
