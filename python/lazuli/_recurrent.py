"""Decomposes recurrent layers as PyTorch does for CUDA without cuDNN, but with all inputs projected at once.

For xla its composites would make two products and a dozen small operators for each element of the sequence,
and would pad each step's gradient to the whole of a packed one.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lazuli import _packing

_library = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
_aten: Any = torch.ops.aten

# The hidden state, and for an LSTM the cell's.
State = Sequence[Tensor]


def _lstm_step(projection: Tensor, state: State, weight: Tensor, _bias: None) -> State:
    return _aten._thnn_fused_lstm_cell.default(projection, state[0].mm(weight), state[1])[:2]  # type: ignore[no-any-return]


def _gru_step(projection: Tensor, state: State, weight: Tensor, bias: Tensor | None) -> State:
    gates = state[0].mm(weight) if bias is None else bias.addmm(state[0], weight)
    return _aten._thnn_fused_gru_cell.default(projection, gates, state[0])[:1]  # type: ignore[no-any-return]


class _Cell(NamedTuple):
    step: Callable[[Tensor, State, Tensor, Any], State]
    state_count: int = 1
    joins_biases: bool = True  # Whether the hidden bias may be added with the input's.


_CELLS = {
    "lstm": _Cell(_lstm_step, state_count=2),
    "gru": _Cell(_gru_step, joins_biases=False),
    "rnn_tanh": _Cell(lambda projection, state, weight, _: (projection.addmm(state[0], weight).tanh(),)),
    "rnn_relu": _Cell(lambda projection, state, weight, _: (projection.addmm(state[0], weight).relu(),)),
}


class _Options(NamedTuple):
    has_biases: bool
    layers: int
    dropout: float
    training: bool
    bidirectional: bool


Step = Callable[[Tensor, State], State]


def _join(states: Sequence[State]) -> State:
    return states[0] if len(states) == 1 else [torch.cat(parts) for parts in zip(*states, strict=True)]


def _split(state: State, sizes: list[int]) -> list[State]:
    if len(sizes) == 1:
        return [state]
    return list(zip(*(part.split_with_sizes(sizes) for part in state), strict=True))


def _run_forwards(
    step: Step, projections: Sequence[Tensor], sizes: list[int], state: State
) -> tuple[list[Tensor], State]:
    """Each step's output, and the last state. The sequences that end first are the last of the batch."""
    outputs, ended, running = [], [], sizes[0]
    for projection, size in zip(projections, sizes, strict=True):
        if size < running:
            state, rest = _split(state, [size, running - size])
            ended.append(rest)
        state, running = step(projection, state), size
        outputs.append(state[0])
    return outputs, _join([state, *reversed(ended)])


def _run_backwards(
    step: Step, projections: Sequence[Tensor], sizes: list[int], state: State
) -> tuple[list[Tensor], State]:
    """The same from the last step to the first, so that sequences join the batch and none leaves."""
    distinct = sorted(set(sizes))
    waiting = iter(
        _split(state, [size - before for before, size in zip([0, *distinct], distinct, strict=False)])
    )
    outputs, state, running = [], next(waiting), sizes[-1]
    for projection, size in zip(reversed(projections), reversed(sizes), strict=True):
        if size > running:
            state = _join([state, next(waiting)])
        state, running = step(projection, state), size
        outputs.append(state[0])
    return outputs[::-1], state


def _run_direction(
    cell: _Cell, x: Tensor, sizes: list[int], state: State, weights: list[Tensor], backwards: bool
) -> tuple[Tensor, State]:
    of_input, of_hidden, *biases = weights
    input_bias, hidden_bias = biases or (None, None)
    if biases and cell.joins_biases:
        input_bias, hidden_bias = biases[0] + biases[1], None
    projections = F.linear(x, of_input, input_bias).split_with_sizes(sizes)
    of_hidden = of_hidden.t()
    run = _run_backwards if backwards else _run_forwards
    outputs, state = run(lambda p, s: cell.step(p, s, of_hidden, hidden_bias), projections, sizes, state)
    return torch.cat(outputs), state


def _run_layers(
    cell: _Cell, x: Tensor, sizes: list[int], state: State, weights: list[Tensor], options: _Options
) -> tuple[Tensor, ...]:
    """`x` has the rows of all steps, `sizes[t]` of them for step t. So has the first result."""
    each, directions = 4 if options.has_biases else 2, 1 + options.bidirectional
    firsts, lasts = list(zip(*(part.unbind() for part in state), strict=True)), []
    for layer in range(options.layers):
        if layer:
            x = F.dropout(x, options.dropout, options.training)
        runs = [
            _run_direction(cell, x, sizes, firsts[i], weights[i * each : (i + 1) * each], i % directions == 1)
            for i in range(layer * directions, (layer + 1) * directions)
        ]
        x = torch.cat([run[0] for run in runs], 1) if options.bidirectional else runs[0][0]
        lasts += [run[1] for run in runs]
    return x, *map(torch.stack, zip(*lasts, strict=True))


def _is_plain(
    cell: _Cell, x: Tensor, batch: int, state: State, weights: list[Tensor], options: _Options
) -> bool:
    """The composite is left projections, what the fused cells cannot differentiate, and wrong arguments."""
    runs = options.layers * (1 + options.bidirectional)
    return (
        len(state) == cell.state_count
        and len(weights) == (4 if options.has_biases else 2) * runs > 0
        and x.numel() > 0
        and all(part.shape[:-1] == (runs, batch) and part.shape == state[0].shape for part in state)
        and x.dtype in (torch.float32, torch.float64)
        and not torch.is_autocast_enabled("xla")
        and not torch._C._are_functorch_transforms_active()
        and torch.autograd.forward_ad._current_level < 0
    )


def _run_padded(name: str, x: Tensor, first: Tensor | State, weights: list[Tensor], *settings: Any) -> Any:
    cell, options, batch_first = _CELLS[name], _Options(*settings[:-1]), settings[-1]
    state = [first] if isinstance(first, Tensor) else first
    if x.dim() != 3 or not _is_plain(cell, x, x.shape[0 if batch_first else 1], state, weights, options):
        return _packing.run_composite(getattr(_aten, name).input, x, first, weights, *settings)
    x = x.transpose(0, 1) if batch_first else x
    steps, batch = x.shape[:2]
    y, *last = _run_layers(cell, x.flatten(0, 1), [batch] * steps, state, weights, options)
    y = torch.unflatten(y, 0, (steps, batch))
    return y.transpose(0, 1) if batch_first else y, *last


def _run_packed(
    name: str, x: Tensor, batch_sizes: Tensor, first: Tensor | State, weights: list[Tensor], *settings: Any
) -> Any:
    cell, options, sizes = _CELLS[name], _Options(*settings), _packing.checked_sizes(x, batch_sizes)
    state = [first] if isinstance(first, Tensor) else first
    if x.dim() != 2 or not sizes or not _is_plain(cell, x, sizes[0], state, weights, options):
        return _packing.run_composite(getattr(_aten, name).data, x, batch_sizes, first, weights, *settings)
    return _run_layers(cell, x, sizes, state, weights, options)


def install() -> None:
    kernels: dict[str, Callable[..., Any]] = dict(_packing.KERNELS)
    for name in _CELLS:
        kernels[f"{name}.input"] = functools.partial(_run_padded, name)
        kernels[f"{name}.data"] = functools.partial(_run_packed, name)
    for name, kernel in kernels.items():
        for key in ("XLA", "AutogradXLA"):
            _library.impl(name, kernel, key)  # type: ignore[no-untyped-call]
