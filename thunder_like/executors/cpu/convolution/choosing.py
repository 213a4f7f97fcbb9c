"""Measures whether our kernels or the library are quicker for a kind of convolution.

One small layer is timed for each kind. Its forward stands for the gradients too.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from thunder_like.executors.cpu import onednn
from thunder_like.executors.cpu.convolution.geometry import Settings
from thunder_like.executors.cpu.convolution.planning import plan_convolution
from thunder_like.executors.cpu.convolution.weights import FrozenWeight
from thunder_like.executors.cpu.machine import Machine
from thunder_like.executors.cpu.native import Target, background, pool
from thunder_like.executors.cpu.planning import planned
from thunder_like.executors.cpu.toolkit.tiles import has_matrix_unit, library_keeps_up, may_narrow
from thunder_like.ir import TensorProxy
from thunder_like.ir.numbers import hint
from thunder_like.launch import tuning
from thunder_like.launch.tuning import LIBRARY, OURS

_FEWEST_CHANNELS = 32  # of a layer that the timed one can stand for
_CHANNELS, _SIDE = 128, 24
# The library wins only within this part of our time, since the race does not see that our kernels
# also skip zeros and join sequences.
_WORTH_THE_LIBRARY = 0.8


class Kind(NamedTuple):
    dtype: torch.dtype
    is_pointwise: bool
    takes_winograd: bool
    is_packed: bool  # whether the weight is frozen, and either candidate could pack it once


def kind_of(
    weight: TensorProxy, settings: Settings, is_packed: bool, target: Target
) -> Kind | None:
    """None if no timed layer is like it, or if the winner is not in doubt."""
    dtype, sizes = weight.dtype, [*map(hint, weight.shape)]
    if len(sizes) < 4 or min(sizes[:2]) < _FEWEST_CHANNELS or hint(settings.groups) > 1:
        return None
    steps = {*map(hint, (*settings.stride, *settings.dilation))}
    takes_winograd = "winograd" in settings.shortcuts and sizes[-2:] == [3, 3] and steps == {1}
    # With the same instructions, no library makes up for four times as many multiplications.
    is_close = library_keeps_up(target, dtype) and not takes_winograd
    if may_narrow(target, dtype, "conv") or not (is_close or has_matrix_unit(target, dtype)):
        return None
    return Kind(dtype, max(sizes[2:]) == 1, takes_winograd, is_packed)


def begin(machine: Machine, kind: Kind) -> None:
    if not tuning.is_answered(_question(machine, kind)):
        pool.prepare()
        _ours(machine, kind)


def is_ours(machine: Machine, kind: Kind) -> bool:
    usual = LIBRARY if has_matrix_unit(machine.target, kind.dtype) else OURS
    prepare, margins = functools.partial(_candidates, machine, kind), {LIBRARY: _WORTH_THE_LIBRARY}
    return tuning.fastest(_question(machine, kind), usual, prepare, margins) == OURS


def _question(machine: Machine, kind: Kind) -> Any:
    return "convolution", kind, machine.as_timed


def _layer(kind: Kind) -> tuple[torch.Tensor, torch.Tensor, Settings]:
    taps, channels = (1, 2 * _CHANNELS) if kind.is_pointwise else (3, _CHANNELS)
    x, weight = (
        torch.full(shape, 0.125, dtype=kind.dtype, device="cpu")
        for shape in [(1, _SIDE, _SIDE, channels), (channels, channels, taps, taps)]
    )
    settings = Settings((1, 1), (taps // 2,) * 2, (1, 1), 1, ("winograd",) * kind.takes_winograd)
    return x.movedim(-1, 1), weight, settings


def _ours(machine: Machine, kind: Kind) -> Callable[[], Any]:
    x, weight, settings = _layer(kind)
    arguments = x, FrozenWeight(weight) if kind.is_packed else weight, tuple(settings)
    function = planned("cpu_convolution", plan_convolution, machine, arguments, {})
    return functools.partial(function, *arguments)


def _candidates(machine: Machine, kind: Kind) -> dict[str, Callable[[], Any]]:
    ours, (x, weight, settings) = _ours(machine, kind), _layer(kind)
    library = functools.partial(torch.conv2d, x, weight, padding=settings.padding)
    if kind.is_packed:
        options = settings.padding, settings.stride, settings.dilation, 1
        packed = onednn.pack_filters(weight, options, x.shape)
        library = functools.partial(onednn.convolution, x, None, packed, None, options)
    background.finish()  # LLVM would take a core from whichever candidate ran meanwhile
    return {OURS: ours, LIBRARY: library}
