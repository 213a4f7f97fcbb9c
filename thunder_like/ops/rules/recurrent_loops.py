"""Records a CPU's recurrent layers as scans, which are compiled once for any length.

The inputs of all steps are projected in one product before the loop.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from thunder_like import torch_internals
from thunder_like.ir import TensorProxy
from thunder_like.ops.dtypes import FLOATS
from thunder_like.ops.recording import computed, unwrap, wrap
from thunder_like.ops.recording.aliasing import tracking
from thunder_like.ops.registry import SUBSTITUTES, aten
from thunder_like.ops.rules.control_flow import Proxies, scan_with

# Takes the state, the projected input, the recurrent weight and what follows it. Gives the state.
Cell = Callable[..., Proxies]
_add, _mul = aten.add.Tensor, aten.mul.Tensor
_sigmoid, _tanh = aten.sigmoid.default, aten.tanh.default


def _linear(x: TensorProxy, weight: TensorProxy, addend: TensorProxy | None = None) -> Any:
    right = aten.t.default(weight)
    return aten.mm.default(x, right) if addend is None else aten.addmm.default(addend, x, right)


def _gates(x: TensorProxy, count: int) -> Any:
    return aten.split.Tensor(x, x.shape[1] // count, 1)


def _plain_cell(activation: Any, state: Proxies, x: TensorProxy, weight: TensorProxy) -> Proxies:
    return [activation(_linear(state[0], weight, x))]


def _gru_cell(state: Proxies, x: TensorProxy, *weight_and_bias: TensorProxy) -> Proxies:
    given, hidden = _gates(x, 3), _gates(_linear(state[0], *weight_and_bias), 3)
    reset, update = (_sigmoid(_add(given[n], hidden[n])) for n in (0, 1))
    new = _tanh(_add(given[2], _mul(hidden[2], reset)))
    return [_add(_mul(aten.sub.Tensor(state[0], new), update), new)]


def _lstm_cell(
    state: Proxies, x: TensorProxy, weight: TensorProxy, projection: TensorProxy | None = None
) -> Proxies:
    admit, forget, new, emit = _gates(_linear(state[0], weight, x), 4)
    cell = _add(_mul(_sigmoid(forget), state[1]), _mul(_sigmoid(admit), _tanh(new)))
    hidden = _mul(_sigmoid(emit), _tanh(cell))
    return [hidden if projection is None else _linear(hidden, projection), cell]


def _direction(
    cell: Cell, x: Any, state: Sequence[Any], weights: Sequence[Any], biased: bool, reverse: bool
) -> Any:
    """The last state, followed by the outputs."""
    of_input, of_state, *rest = weights
    bias = rest.pop(0) if biased else None
    if biased and cell is not _gru_cell:  # whose reset gate scales its second bias
        bias = bias + rest.pop(0)
    operands = [F.linear(x, of_input, bias), *state, of_state, *rest]
    is_watched = torch.is_grad_enabled() and any(x.requires_grad for x in operands)
    with torch_internals.without_current_modes(), tracking(is_watched):
        projected, *others = map(unwrap, operands)

        def step(carried: Proxies, elements: Proxies) -> Proxies:
            new = cell(carried, *elements, *others[len(state) :])
            return [*new, new[0]]

        results = scan_with(step, others[: len(state)], [projected], reverse)
        return [*map(computed if is_watched else wrap, results)]


def _layers(
    cell: Cell, x: Any, states: Sequence[Any], weights: Sequence[Any], biased: bool, layers: int,
    dropout: float, training: bool, bidirectional: bool, batch_first: bool,
) -> Any:  # fmt: skip
    directions = 1 + bidirectional
    count = len(weights) // (layers * directions)
    x = x.transpose(0, 1).contiguous() if batch_first else x
    last = []
    for layer in range(layers):
        if layer and dropout and training:
            x = SUBSTITUTES[torch.dropout](x, dropout, True)
        outputs = []
        for direction in range(directions):
            index = layer * directions + direction
            own, state = weights[index * count :][:count], [each[index] for each in states]
            *final, output = _direction(cell, x, state, own, biased, reverse=direction == 1)
            last.append(final)
            outputs.append(output)
        x = torch.cat(outputs, 2) if bidirectional else outputs[0]
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*last, strict=True))


def _are_consistent(
    gates: int, x: Any, states: Sequence[Any], weights: Sequence[Any], biased: bool, layers: int,
    dropout: float, training: bool, bidirectional: bool, batch_first: bool,
) -> bool:  # fmt: skip
    """Torch's own function is left to refuse, or to broadcast, anything else."""
    if len(states) != 1 + (gates == 4) or any(t.ndim != 3 or not t.numel() for t in (x, *states)):
        return False
    emitted, hidden, directions = states[0].shape[2], states[-1].shape[2], 1 + bidirectional
    rows, wanted = gates * hidden, []
    for layer in range(layers):
        shapes = [(rows, directions * emitted if layer else x.shape[2]), (rows, emitted)]
        shapes += [(rows,)] * (2 * biased) + [(emitted, hidden)] * bool(emitted != hidden)
        wanted += shapes * directions
    leading = layers * directions, x.shape[0 if batch_first else 1]
    is_shaped = [tuple(weight.shape) for weight in weights] == wanted
    return is_shaped and all(tuple(state.shape[:2]) == leading for state in states)


def _recurrence(function: Any, cell: Cell, gates: int, /, *args: Any, **kwargs: Any) -> Any:
    # A packed sequence has the weights one place later.
    if kwargs or len(args) != 9 or type(args[3]) is not bool or torch.is_autocast_enabled("cpu"):
        return function(*args, **kwargs)
    x, state, weights, *settings = args
    states = state if isinstance(state, list | tuple) else [state]
    # In lower precision oneDNN's LSTM is quicker, and keeps its gates unrounded.
    dtypes = (torch.float32, torch.float64) if cell is _lstm_cell else FLOATS
    is_plain = x.dtype in dtypes and all(
        t.dtype == x.dtype and t.device.type == "cpu" for t in (x, *states, *weights)
    )
    if not (is_plain and _are_consistent(gates, x, states, weights, *settings)):
        return function(*args)
    return _layers(cell, x, states, weights, *settings)


_KINDS: dict[Any, tuple[Cell, int]] = {
    torch.rnn_tanh: (functools.partial(_plain_cell, _tanh), 1),
    torch.rnn_relu: (functools.partial(_plain_cell, aten.relu.default), 1),
    torch.gru: (_gru_cell, 3),
    torch.lstm: (_lstm_cell, 4),
}
SUBSTITUTES.update({key: functools.partial(_recurrence, key, *how) for key, how in _KINDS.items()})
