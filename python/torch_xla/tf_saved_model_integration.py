"""An export as TensorFlow's SavedModel, which holds its StableHLO program. Needs `pip install tensorflow`."""

import argparse
import importlib
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy
import safetensors
import torch
from torch.utils import _pytree as pytree

from torch_xla.stablehlo import StableHLOGraphModule, exported_program_to_stablehlo

_SERVING_KEY = "serving_default"
_CALL_MODULE_VERSION = 5  # Of XlaCallModule: the last that does not tie a program to named platforms.


def _tensorflow(submodule: str = "") -> Any:
    try:
        return importlib.import_module(f"tensorflow{submodule}")
    except ImportError as error:
        raise ImportError(f"a SavedModel needs TensorFlow: pip install tensorflow ({error})") from error


def _variables(module: StableHLOGraphModule) -> list[Any]:
    """The weights, in the order of the program's arguments."""
    tf, entries = _tensorflow(), module._files.described()["weights"]
    if entries and not module._files.weights:
        raise ValueError("this export has no weights: it was made with save_weights or export_weights off")
    stored = dict(safetensors.deserialize(module._files.weights)) if entries else {}  # type: ignore[no-untyped-call]
    variables = []
    for entry in entries:
        values = numpy.frombuffer(stored[entry["name"]]["data"], tf.as_dtype(entry["dtype"]).as_numpy_dtype)
        name = re.sub(r"[^A-Za-z0-9]+", "_", entry["name"]).lstrip("_")
        variables.append(tf.Variable(values.reshape(entry["shape"]), trainable=False, name=name))
    return variables


def _as_function(module: StableHLOGraphModule, weights: Sequence[Any]) -> Callable[..., list[Any]]:
    tf, manifest = _tensorflow(), module._files.described()
    if dynamic := [entry["name"] for entry in manifest["inputs"] if "bounds" in entry]:
        raise NotImplementedError(
            f"a SavedModel with dynamic sizes is not implemented, and {dynamic[0]} has one. "
            "Export at fixed sizes, or choose some with `module.with_shapes_of(*args)`."
        )
    call_module = _tensorflow(".compiler.tf2xla.python.xla").call_module
    # As text, since TensorFlow runs CHLO, such as `erf`, but cannot put it in a portable artifact.
    program = module.get_stablehlo_text()
    # The layout of the arguments and results is in docs/export.md.
    outputs, checks = manifest["outputs"], manifest["checks"]
    updated = [entry for entry in manifest["weights"] + manifest["inputs"] if entry.get("is_updated")]
    results = outputs + updated + ([{"dtype": "bool", "shape": [len(checks)]}] if checks else [])
    targets = [
        each for each, entry in zip(weights, manifest["weights"], strict=True) if entry.get("is_updated")
    ]

    def forward(*args: Any) -> list[Any]:
        inputs = [
            tf.convert_to_tensor(arg, entry["dtype"])
            for arg, entry in zip(args, manifest["inputs"], strict=True)
        ]
        if manifest["random_draws"]:
            seed = tf.random.uniform([], maxval=tf.int64.max, dtype=tf.int64)
            inputs += [tf.cast(seed, tf.uint64), tf.constant(0, tf.uint64)]
        values = call_module(
            [*weights, *inputs],
            version=_CALL_MODULE_VERSION,
            module=program,
            Tout=[tf.as_dtype(entry["dtype"]) for entry in results],
            Sout=[entry["shape"] for entry in results],
        )
        asserts = [tf.Assert(~values[-1][i], [check["message"]]) for i, check in enumerate(checks)]
        with tf.control_dependencies(asserts):  # A call that fails a check writes nothing.
            for target, value in zip(targets, values[len(outputs) :], strict=False):
                target.assign(value)
            return [tf.identity(value) for value in values[: len(outputs)]]

    return forward


def make_tf_function(stablehlo_program: StableHLOGraphModule) -> Callable[..., list[Any]]:
    """A function from the export's input tensors, in their order, to the list of its outputs."""
    return _as_function(stablehlo_program, _variables(stablehlo_program))


def save_stablehlo_graph_as_tf(
    stablehlo_program: StableHLOGraphModule,
    path: str | os.PathLike[str],
    serving_key: str = _SERVING_KEY,
    function_alias: str = "",
) -> None:
    """The saved object's `f` is that function. Its signature calls the inputs `args_0`, `args_1`, ..."""
    tf = _tensorflow()
    signature = [
        tf.TensorSpec(entry["shape"], entry["dtype"], f"args_{i}")
        for i, entry in enumerate(stablehlo_program._files.described()["inputs"])
    ]
    saved = tf.Module()
    saved.weights = _variables(stablehlo_program)
    saved.f = tf.function(_as_function(stablehlo_program, saved.weights), signature, autograph=False)
    options = tf.saved_model.SaveOptions(
        function_aliases={function_alias: saved.f} if function_alias else None
    )
    tf.saved_model.save(saved, os.fspath(path), {serving_key: saved.f.get_concrete_function()}, options)


def save_torch_module_as_tf_saved_model(
    torch_model: torch.nn.Module,
    args: Sequence[Any],
    saved_model_dir: str | os.PathLike[str],
    dynamic_shapes: Any = None,
    serving_key: str = _SERVING_KEY,
    function_alias: str = "",
) -> None:
    """Exports the model for arguments with the shapes and dtypes of `args`."""
    _tensorflow()  # Before the export, which can take long.
    if not isinstance(args, (tuple, list)):
        raise TypeError(f"args must be a tuple of the model's arguments, not a {type(args).__name__}")
    # Copies, because torch.export takes a tensor that it is given twice for one input.
    examples = pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), tuple(args))
    module = exported_program_to_stablehlo(
        torch.export.export(torch_model, examples, dynamic_shapes=dynamic_shapes)
    )
    save_stablehlo_graph_as_tf(module, saved_model_dir, serving_key, function_alias)


def main() -> None:
    """The command `stablehlo-to-saved-model`."""
    parser = argparse.ArgumentParser(description="Converts an export to a SavedModel of TensorFlow.")
    parser.add_argument("input_dir", help="the export's folder")
    parser.add_argument("output_dir", help="a folder for the SavedModel")
    parser.add_argument(
        "-a", "--function_alias", default="", help="a name by which converters find the function"
    )
    parser.add_argument("-k", "--serving_key", default=_SERVING_KEY, help="the name of its signature")
    given = parser.parse_args()
    try:
        module = StableHLOGraphModule.load(given.input_dir)
        save_stablehlo_graph_as_tf(module, given.output_dir, given.serving_key, given.function_alias)
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        parser.exit(1, f"{parser.prog}: {error}\n")


if __name__ == "__main__":
    main()
