"""What `torch.compile` does only for the devices that it knows."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._pytree import tree_leaves

from lazuli import _marks, _settings, runtime
from lazuli._replay import ReplayedGraph
from lazuli.patches import registry
from lazuli.patches.imports import after_import

_WITHOUT_INDEX = torch.device("xla")


def _has_xla_tensor(graph: fx.GraphModule, inputs: Sequence[Any]) -> bool:
    made = [node.meta.get("example_value") for node in graph.graph.nodes]
    return any(isinstance(x, torch.Tensor) and x.device.type == "xla" for x in tree_leaves([inputs, made]))


def _compile_fx(
    inductor: Callable[..., Any], model_: fx.GraphModule, example_inputs_: Any, *args: Any, **kwargs: Any
) -> Any:
    if _has_xla_tensor(model_, example_inputs_):
        return torch._dynamo.lookup_backend("openxla")(model_, example_inputs_)
    return inductor(model_, example_inputs_, *args, **kwargs)


def _compile_graph(graph: fx.GraphModule, _inputs: Any, is_inference: bool = False) -> Callable[..., Any]:
    if _settings.flag("XLA_DYNAMO_DEBUG"):
        print(f"lazuli: torch.compile has a new graph:\n{graph.print_readable(False)}", file=sys.stderr)
    replayed = ReplayedGraph(graph, from_aot=True, is_inference=is_inference)

    def run(arguments: list[Any]) -> Any:
        return replayed(*arguments)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def _configure_openxla(module: Any) -> None:
    """An input that is written after the graph is still alive while that runs, and so would be copied."""
    module.openxla.kwargs.update(
        fw_compiler=_compile_graph,
        inference_compiler=functools.partial(_compile_graph, is_inference=True),
        keep_inference_input_mutations=True,
        partition_fn=_marks.partition,
    )


def _initialize_fake(initialize: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    """While tracing, "xla" would be another device than the "xla:0" of every real tensor."""
    initialize(self, *args, **kwargs)
    if self.fake_device == _WITHOUT_INDEX:
        self.fake_device = torch.device("xla", runtime.current_device())


# ---- A checkpoint's recomputation draws what its first run drew ----


def _generator_for(args: Any, kwargs: dict[str, Any]) -> torch.Generator | None:
    """That of an operator's device, if it is xla."""
    places = (x.device if isinstance(x, torch.Tensor) else x for x in (kwargs.get("device"), *args))
    device = next((place for place in places if isinstance(place, torch.device)), None)
    return runtime.default_generator(device.index) if device and device.type == "xla" else None


def _extend_random_operators(module: Any) -> None:
    key = torch.DispatchKey.BackendSelect
    saving, restoring = module.run_and_save_rng_state, module.run_with_rng_state
    save_elsewhere, restore_elsewhere = saving.py_kernels.pop(key), restoring.py_kernels.pop(key)

    def run_and_save(op: Any, *args: Any, **kwargs: Any) -> Any:
        if (generator := _generator_for(args, kwargs)) is None:
            return save_elsewhere(op, *args, **kwargs)
        return generator.get_state(), op(*args, **kwargs)

    def run_with(state: torch.Tensor, op: Any, *args: Any, **kwargs: Any) -> Any:
        if (generator := _generator_for(args, kwargs)) is None:
            return restore_elsewhere(state, op, *args, **kwargs)
        latest = generator.get_state()
        generator.set_state(state)
        try:
            return op(*args, **kwargs)
        finally:
            generator.set_state(latest)

    for operator, kernel in ((saving, run_and_save), (restoring, run_with)):
        operator.py_impl(key)(kernel)
        registry.put(module, operator.name(), operator)


def install() -> None:
    registry.around(FakeTensor, "__init__")(_initialize_fake)
    after_import(
        "torch._inductor.compile_fx", lambda module: registry.around(module, "compile_fx")(_compile_fx)
    )
    after_import("torch._dynamo.backends.torchxla", _configure_openxla)
    after_import("torch._prims.rng_prims", _extend_random_operators)
