"""Runs frozen convolutions in oneDNN, for a processor whose matrix unit beats our kernels.

The weight is scaled and packed once, and the rest of the epilogue goes with the call.

Note [Bounds]
oneDNN's clamps turn a NaN into a number, where eager's keep it. So a clamp is fused only in a call
whose sums are sure to be finite. Each call gives a bound on the size of its result to the calls
that read it, and so few of them need a pass over their input to measure it.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch

from thunder_like.executors.cpu import onednn
from thunder_like.executors.cpu.convolution import symbols
from thunder_like.executors.cpu.convolution.epilogue import Fields
from thunder_like.executors.cpu.convolution.geometry import Settings, result_shape
from thunder_like.executors.cpu.onednn import NOTHING, Activation
from thunder_like.ir import BoundSymbol, Symbol, TensorProxy, Trace
from thunder_like.ir.numbers import hint
from thunder_like.ir.strides import channels_last_strides
from thunder_like.ops import aten, structure
from thunder_like.transforms.optimize.freeze import frozen_value
from thunder_like.transforms.rewrite import Producers, rewrite

_LARGEST = 1e38  # of float32 and bfloat16, with room to spare
_RELU: Activation = "relu", [], None
_CURVES: dict[str, Activation] = {
    "hardswish": ("hardswish", [], None),
    "silu": ("swish", [], None),
    "gelu": ("gelu", [], "none"),
}


class PackedLayer:
    """A frozen convolution with its epilogue, but for the residual."""

    def __init__(
        self, x: TensorProxy, weight: torch.Tensor, settings: Settings, activation: Activation,
        scale: torch.Tensor | None = None, shift: torch.Tensor | None = None,
    ) -> None:  # fmt: skip
        if scale is not None:
            weight = (weight * scale.view(-1, *[1] * (weight.ndim - 1))).to(weight.dtype)
        self.shape, self.settings, self._activation = weight.shape, settings, activation
        self._options = settings.padding, settings.stride, settings.dilation, settings.groups
        shape = [*map(hint, x.shape)]
        self._weight = onednn.pack_filters(weight.contiguous(), self._options, shape)
        self._bias = None if shift is None else shift.to(weight.dtype)
        self._gain = float(weight.flatten(1).abs().sum(1, dtype=torch.float32).max())
        self._offset = 0.0 if shift is None else _magnitude(shift)

    def __call__(self, x: torch.Tensor, residual: Any, bounds: Any) -> Any:
        """The result and its bound. `bounds` has those of the operands, or None where unknown."""
        name, limits, _ = activation = self._activation
        bound = self._bound(*(math.inf if n is None else float(n) for n in bounds))
        clamps = name in ("relu", "hardtanh")
        if clamps and not bound < _LARGEST:
            bound = self._bound(*(_magnitude(n) for n in (x, residual) if n is not None))
        clamps_later = clamps and not bound < _LARGEST
        result = onednn.convolution(
            x, residual, self._weight, self._bias, self._options,
            NOTHING if clamps_later else activation,
        )  # fmt: skip
        if clamps_later:
            result.clamp_(*limits or [0.0])
        return result, x.new_full((), bound, dtype=torch.float64)

    def _bound(self, source: float, residual: float = 0.0) -> float:
        """Doubled, for the roundings. No activation that is fused makes a number larger."""
        return 2 * (self._gain * source + self._offset + residual)


def _magnitude(x: torch.Tensor) -> float:
    """At least that of the largest element. It is NaN if an element is."""
    low, high = torch.aminmax(x.movedim(1, -1) if x.ndim > 1 else x)
    return abs(float(low)) + abs(float(high))


def _infer(x: TensorProxy, layer: PackedLayer, residual: Any, bounds: Any) -> Any:
    shape = result_shape(x, layer, layer.settings)
    return x.fresh(shape, strides=channels_last_strides(shape)), x.fresh((), torch.float64)


_convolution = Symbol("onednn_convolution", lambda x, layer, *rest: layer(x, *rest), _infer)


def use_library(trace: Trace, frozen: Mapping[TensorProxy, Any]) -> Trace:
    """Replaces the convolutions that were routed here, once their epilogues are fused."""
    bounds: dict[TensorProxy, TensorProxy] = {}

    def replace(line: BoundSymbol, producers: Producers) -> Any:
        if not _is_for_library(line):
            return None
        x, weight, settings = line.args
        settings, rest = Settings(*settings), dict(line.kwargs)
        if (filters := frozen_value(trace, frozen, weight)) is None:
            unpadded = (0,) * (x.ndim - 2)
            options = *settings[:3], False, unpadded, settings.groups
            return _finished(aten.convolution.default(x, weight, None, *options), rest)
        affine = {n: frozen_value(trace, frozen, rest[n]) for n in ("scale", "shift") if n in rest}
        residual, activation = None, NOTHING
        if any(value is None for value in affine.values()):
            affine = {}
        else:
            rest = {name: value for name, value in rest.items() if name not in affine}
            residual = rest.pop("residual", None)
            if (found := _activation(rest)) and (residual is None or found == _RELU):
                activation, rest = found, {}
        layer = PackedLayer(x, filters, settings, activation, **affine)
        known = [bounds.get(operand) for operand in (x, residual) if operand]
        result, bounds[result] = _convolution(x, layer, residual, known)
        return _finished(result, rest)

    is_needed = any(map(_is_for_library, trace.lines))
    return rewrite(trace, "Convolutions in oneDNN", replace) if is_needed else trace


def _is_for_library(line: BoundSymbol) -> bool:
    return line.symbol is symbols.convolution and "library" in Settings(*line.args[2]).shortcuts


def _activation(fields: Fields) -> Activation | None:
    if "curve" in fields:
        return _CURVES[fields["curve"]]
    limits = [fields.get("low", -math.inf), fields.get("high", math.inf)]
    if limits == [0, math.inf]:
        return _RELU
    return ("hardtanh", limits, None) if -math.inf < limits[0] <= 0 < limits[1] < math.inf else None


def _finished(sums: TensorProxy, fields: Fields) -> Any:
    """What the library cannot take of an epilogue is left to the fuser."""
    if not fields:
        return sums
    y = structure.converted(sums, torch.float32)
    by_channel = (sums.shape[1], *[1] * (sums.ndim - 2))
    for name, combine in (("scale", aten.mul.Tensor), ("shift", aten.add.Tensor)):
        y = combine(y, structure.reshaped(fields[name], by_channel)) if name in fields else y
    y = aten.add.Tensor(y, fields["residual"]) if "residual" in fields else y
    if "curve" in fields:
        y = getattr(aten, fields["curve"]).default(y)
    elif "low" in fields or "high" in fields:
        y = aten.clamp.default(y, fields.get("low"), fields.get("high"))
    return structure.converted(y, sums.dtype)
