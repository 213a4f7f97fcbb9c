"""Records a CPU's recurrent layers as scans, which are compiled once for any length.

The inputs of all steps are projected in one product before the loop.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from thunder_like import torch_internals
from thunder_like.ir import TensorProxy, builder
from thunder_like.ir.numbers import hint
from thunder_like.ir.proxies import leaves, map_leaves
from thunder_like.ops.dtypes import FLOATS
from thunder_like.ops.recording import computed, unwrap, wrap
from thunder_like.ops.recording.aliasing import tracking
from thunder_like.ops.registry import SUBSTITUTES, aten
from thunder_like.ops.rules.control_flow import Proxies, scan_with

# Takes the state, the projected input, the recurrent weight and what follows it. Gives the state.
Cell = Callable[..., Proxies]
_MOST_PADDING = 3  # times the rows of a packed sequence. Past it, torch's own loop is quicker
_WIDE_BATCH, _LSTM_MODE = 64, 2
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


class _Settings(NamedTuple):
    biased: bool
    layers: int
    dropout: float
    training: bool
    bidirectional: bool
    batch_first: bool = False


def _suits_library(x: Any, others: Sequence[Any]) -> bool:
    """For a wide batch with no backward, oneDNN's loop is quicker than ours."""
    is_watched = torch.is_grad_enabled() and any(t.requires_grad for t in (x, *others))
    is_wide = x.dtype == torch.float32 and hint(unwrap(x).shape[1]) >= _WIDE_BATCH
    onednn = torch.backends.mkldnn
    return is_wide and not is_watched and onednn.is_available() and bool(onednn.enabled)


def _library_lstm(x: Any, state: Sequence[Any], weights: Sequence[Any], reverse: bool) -> Any:
    """Unlike `torch.lstm`, its operator for one layer takes a symbolic length."""
    operands = [t.contiguous() for t in (x, *weights, *state)]
    settings: Any = [], _LSTM_MODE, state[0].shape[1], 1, True, False, False, False
    with torch.no_grad():
        outputs, hidden, cell, _ = torch.ops.aten.mkldnn_rnn_layer(*operands, reverse, *settings)
    return hidden, cell, outputs


def _direction(
    cell: Cell, x: Any, present: Any, state: Sequence[Any], weights: Sequence[Any], biased: bool,
    reverse: bool,
) -> Any:  # fmt: skip
    """The last state, followed by the outputs. A row that is not `present` keeps its state."""
    is_plain_lstm = cell is _lstm_cell and biased and len(weights) == 4 and present is None
    if is_plain_lstm and _suits_library(x, [*state, *weights]):
        return _library_lstm(x, state, weights, reverse)
    of_input, of_state, *rest = weights
    bias = rest.pop(0) if biased else None
    if biased and cell is not _gru_cell:  # whose reset gate scales its second bias
        bias = bias + rest.pop(0)
    sequences = [F.linear(x, of_input, bias), *([] if present is None else [present])]
    groups = state, sequences, [of_state, *rest]
    is_watched = torch.is_grad_enabled() and any(t.requires_grad for t in leaves(groups))
    with torch_internals.without_current_modes(), tracking(is_watched):
        first, sequences, shared = map_leaves(unwrap, groups)

        def step(old: Proxies, elements: Proxies) -> Proxies:
            new = cell(old, elements[0], *shared)
            for mask in elements[1:]:
                new = [aten.where.self(mask, *pair) for pair in zip(new, old, strict=True)]
            return [*new, new[0]]

        return [*map(computed if is_watched else wrap, scan_with(step, first, sequences, reverse))]


def _layers(
    cell: Cell, x: Any, present: Any, states: Sequence[Any], weights: Sequence[Any], how: _Settings
) -> Any:
    directions = 1 + how.bidirectional
    count = len(weights) // (how.layers * directions)
    x = x.transpose(0, 1).contiguous() if how.batch_first else x
    last = []
    for layer in range(how.layers):
        if layer and how.dropout and how.training:
            x = SUBSTITUTES[torch.dropout](x, how.dropout, True)
        outputs = []
        for direction in range(directions):
            index = layer * directions + direction
            own, state = weights[index * count :][:count], [each[index] for each in states]
            *final, output = _direction(cell, x, present, state, own, how.biased, direction == 1)
            last.append(final)
            outputs.append(output)
        x = torch.cat(outputs, 2) if how.bidirectional else outputs[0]
    return x.transpose(0, 1) if how.batch_first else x, *map(torch.stack, zip(*last, strict=True))


def _packed_layers(
    cell: Cell,
    rows: Any,
    counts: Any,
    states: Sequence[Any],
    weights: Sequence[Any],
    how: _Settings,
) -> Any:
    """Each step has `counts` of the rows. All steps are padded to the whole batch."""
    batch, total, ends = states[0].shape[1], rows.shape[0], counts.cumsum(0)
    is_sorted = (counts[1:] <= counts[:-1]).all() & (counts[0] == batch) & (counts[-1] > 0)
    torch_internals.assert_later(is_sorted & (ends[-1] == total))
    starts, members, numbers = (
        ends - counts,
        *(torch.arange(n, device="cpu") for n in (batch, total)),
    )
    present = (members < counts[:, None])[..., None]
    sources = (starts[:, None] + members).clamp(max=total - 1)
    padded = torch.where(present, F.embedding(sources, rows), 0)
    outputs, *last = _layers(cell, padded, present, states, weights, how)
    steps = torch.searchsorted(ends, numbers, right=True)
    return outputs.flatten(0, 1).index_select(0, steps * batch + numbers - starts[steps]), *last


def _are_consistent(
    gates: int, x: Any, states: Sequence[Any], weights: Sequence[Any], how: _Settings
) -> bool:
    """Torch's own function is left to refuse, or to broadcast, anything else."""
    if len(states) != 1 + (gates == 4) or any(t.ndim != 3 or not t.numel() for t in states):
        return False
    emitted, hidden, directions = states[0].shape[2], states[-1].shape[2], 1 + how.bidirectional
    rows, wanted = gates * hidden, []
    for layer in range(how.layers):
        shapes = [(rows, directions * emitted if layer else x.shape[-1]), (rows, emitted)]
        shapes += [(rows,)] * (2 * how.biased) + [(emitted, hidden)] * bool(emitted != hidden)
        wanted += shapes * directions
    leading = how.layers * directions, states[0].shape[1]
    is_shaped = [tuple(weight.shape) for weight in weights] == wanted
    return is_shaped and all(tuple(state.shape[:2]) == leading for state in states)


def _suits_padding(rows: Any, counts: Any, batch: Any, how: _Settings) -> bool:
    if rows.ndim != 2 or counts.ndim != 1 or counts.dtype != torch.int64 or not counts.is_cpu:
        return False
    if how.dropout and how.training and builder().draws_like_eager:  # the padding would draw too
        return False
    return bool(0 < counts.shape[0] * batch <= _MOST_PADDING * rows.shape[0])


def _recurrence(function: Any, cell: Cell, gates: int, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs or len(args) != 9 or torch.is_autocast_enabled("cpu"):
        return function(*args, **kwargs)
    is_packed = type(args[3]) is not bool  # it has one more tensor, and one setting fewer
    x, counts = args[:2]
    state, weights, *settings = args[1 + is_packed :]
    states, how = state if isinstance(state, list | tuple) else [state], _Settings(*settings)
    # In lower precision oneDNN's LSTM is quicker, and keeps its gates unrounded.
    dtypes = (torch.float32, torch.float64) if cell is _lstm_cell else FLOATS
    is_plain = all(t.dtype == x.dtype and t.is_cpu for t in (x, *states, *weights))
    if (
        is_plain
        and x.dtype in dtypes
        and x.numel()
        and _are_consistent(gates, x, states, weights, how)
    ):
        batch = states[0].shape[1]
        if is_packed and _suits_padding(x, counts, batch, how):
            return _packed_layers(cell, x, counts, states, weights, how)
        if not is_packed and x.ndim == 3 and x.shape[0 if how.batch_first else 1] == batch:
            return _layers(cell, x, None, states, weights, how)
    return function(*args)


_KINDS: dict[Any, tuple[Cell, int]] = {
    torch.rnn_tanh: (functools.partial(_plain_cell, _tanh), 1),
    torch.rnn_relu: (functools.partial(_plain_cell, aten.relu.default), 1),
    torch.gru: (_gru_cell, 3),
    torch.lstm: (_lstm_cell, 4),
}
SUBSTITUTES.update({key: functools.partial(_recurrence, key, *how) for key, how in _KINDS.items()})
