"""Between a Python call, with its nests, keywords and constants, and a model's flat lists of tensors."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.utils import _pytree as pytree

from lazuli.export.files import Port, Trace


def _by_path(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The leaves of a call, under names such as `args[0]` and `kwargs['batch']['image']`."""
    return {
        name + pytree.keystr(path): leaf
        for name, nest in (("args", tuple(args)), ("kwargs", dict(kwargs)))
        for path, leaf in pytree.tree_flatten_with_path(nest)[0]
    }


def _constant(leaf: object) -> str | None:
    """As JSON within a string, since a manifest cannot hold an infinity. None for a tensor."""
    return None if isinstance(leaf, (Port, Tensor)) else json.dumps(leaf, default=repr)


def _plain(spec: pytree.TreeSpec) -> Any:
    """A nest of tuples and dicts with the spec's leaves."""
    if spec.is_leaf():
        return 0
    children = [_plain(spec.child(i)) for i in range(spec.num_children)]
    return dict(zip(spec.context, children, strict=True)) if spec.type is dict else tuple(children)


def _dump(spec: pytree.TreeSpec) -> str:
    try:
        return pytree.treespec_dumps(spec)
    except NotImplementedError:  # It has a class that is not registered under a name, such as a named tuple.
        return pytree.treespec_dumps(pytree.tree_structure(_plain(spec)))


def describe(trace: Trace, in_spec: pytree.TreeSpec, out_spec: pytree.TreeSpec) -> dict[str, Any]:
    """The manifest's "python"."""
    arguments = _by_path(*pytree.tree_unflatten(trace.arguments, in_spec))
    return {
        "arguments": [[path, _constant(leaf)] for path, leaf in arguments.items()],
        "results": [_constant(leaf) for leaf in trace.results],
        "result_tree": _dump(out_spec),
    }


class Convention:
    def __init__(self, manifest: Mapping[str, Any], out_spec: pytree.TreeSpec | None = None) -> None:
        """`out_spec` has the model's own classes, which the manifest may not be able to name."""
        try:
            python = manifest["python"]
            self._arguments: dict[str, str | None] = dict(python["arguments"])
            self._results = [(text is None, text and json.loads(text)) for text in python["results"]]
            self.out_spec = out_spec or pytree.treespec_loads(python["result_tree"])
            is_whole = (
                list(self._arguments.values()).count(None) == len(manifest["inputs"])
                and python["results"].count(None) == len(manifest["outputs"])
                and self.out_spec.num_leaves == len(self._results)
            )
        except Exception as error:
            raise RuntimeError(
                f'manifest.json: "python" is damaged, or names a class that is not yet imported: {error!r}'
            ) from error
        if not is_whole:
            raise RuntimeError('manifest.json: "python" does not fit "inputs" and "outputs"')
        self._flat_form: tuple[object, ...] = ()  # Of a call that had only tensors, in the inputs' order.
        self._returns_tensor = self.out_spec.is_leaf() and python["results"] == [None]

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
        # Walking a nest takes longer than a small model does.
        flat, form = [*args, *kwargs.values()], (len(args), *kwargs)
        is_flat = all([isinstance(value, Tensor) for value in flat])
        if is_flat and form == self._flat_form:
            return flat
        given = _by_path(args, kwargs)
        if given.keys() != self._arguments.keys():
            raise TypeError(
                f"the export takes ({', '.join(self._arguments)}), but was given ({', '.join(given)})"
            )
        for path, wanted in self._arguments.items():
            if (found := _constant(given[path])) != wanted:
                raise ValueError(
                    f"{path} was exported as {wanted or 'a tensor'}, but is {found or 'a tensor'}"
                )
        if is_flat and list(given) == list(self._arguments):
            self._flat_form = form
        return [given[path] for path, constant in self._arguments.items() if constant is None]

    def unflatten(self, outputs: Sequence[Tensor]) -> Any:
        if self._returns_tensor:
            return outputs[0]
        tensors = iter(outputs)
        leaves = [next(tensors) if is_tensor else constant for is_tensor, constant in self._results]
        return pytree.tree_unflatten(leaves, self.out_spec)
