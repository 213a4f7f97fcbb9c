"""Multiplies by a weight of small integers as it is stored, so that the wide one never exists."""

from typing import Any

import torch

from thunder_like.executors.cpu.machine import Machine
from thunder_like.executors.cpu.planning import Planner, planned
from thunder_like.executors.cpu.products.coded import SMALLEST_GROUP, Coding, Grouped
from thunder_like.executors.cpu.products.planning import plan_coded_product, plan_float_product
from thunder_like.executors.cpu.toolkit.elements import is_supported
from thunder_like.ir import BoundSymbol, Symbol, Tag, TensorProxy, Trace
from thunder_like.ir.numbers import hint, same
from thunder_like.ir.strides import contiguous_strides
from thunder_like.ops import aten, structure
from thunder_like.ops.dtypes import SUMMED_AS_FLOAT32
from thunder_like.transforms.optimize.widening import Spread, Widened, widened_from
from thunder_like.transforms.rewrite import Producers, rewrite

NAME = "cpu_quantized_mm"
_PRODUCTS = (aten.mm.default, aten.addmm.default)


def use_narrow_weights(trace: Trace, machine: Machine) -> Trace:
    """For a trace whose gradients are already known."""

    def rule(line: BoundSymbol, producers: Producers) -> Any:
        if not (weight := _weight_of(line, producers)):
            return None
        *addends, left, _ = line.args
        multiply = _by_bytes if _has_plain_bytes(weight, line.args[-1]) else _by_groups
        result = multiply(left, weight, machine)
        for addend in addends:
            result = aten.add.Tensor(result, addend)
        return structure.converted(result, line.output.dtype)

    has_any = any(_weight_of(line, trace.producers) for line in trace.lines)
    return rewrite(trace, "Weights left narrow", rule) if has_any else trace


def coding_of(line: BoundSymbol) -> Coding | None:
    """Of a line that this pass made. Plain bytes have none."""
    function: Any = line.symbol.function
    return next(iter(function.settings), None)


def _weight_of(line: BoundSymbol, producers: Any) -> Widened | None:
    if line.symbol not in _PRODUCTS or line.kwargs:
        return None
    right = line.args[-1]
    if right.device.type != "cpu" or right.dtype not in SUMMED_AS_FLOAT32:
        return None
    weight = widened_from(right, producers)
    if weight is None or not is_supported(right.dtype):
        return None
    if not all(is_supported(side.tensor.dtype) for side in _sides(weight)):
        return None
    return weight if _has_plain_bytes(weight, right) or _has_groups(weight, right) else None


def _sides(weight: Widened) -> list[Spread]:
    return [x for x in (weight.scales, weight.zeros) if isinstance(x, Spread)]


def _has_plain_bytes(weight: Widened, matrix: TensorProxy) -> bool:
    """Whether the scales can be applied before or after the product."""
    depth, columns = matrix.shape
    shape = weight.scales.shape if isinstance(weight.scales, Spread) else (1, 1)
    return weight.bits == 8 and weight.zeros == 0 and shape in ((1, 1), (1, columns), (depth, 1))


def _has_groups(weight: Widened, matrix: TensorProxy) -> bool:
    depth, columns = map(hint, matrix.shape)
    shapes = [(1, 1), *(x.shape for x in _sides(weight))]
    return all(depth % (n * SMALLEST_GROUP) == 0 and m in (1, columns) for n, m in shapes)


def _by_bytes(left: TensorProxy, weight: Widened, machine: Machine) -> TensorProxy:
    scales = weight.scales.matrix() if isinstance(weight.scales, Spread) else weight.scales
    if isinstance(scales, TensorProxy) and scales.shape[0] > 1:
        left = aten.mul.Tensor(structure.converted(left, torch.float32), aten.t.default(scales))
        scales = 1
    result = _product(plan_float_product, machine, left, weight.codes.matrix())
    is_scaled = isinstance(scales, TensorProxy) or scales != 1
    return aten.mul.Tensor(result, scales) if is_scaled else result


def _by_groups(left: TensorProxy, weight: Widened, machine: Machine) -> TensorProxy:
    depth, codes = hint(left.shape[1]), _down_columns(weight.codes)
    sides = [*map(_down_columns, _sides(weight))]
    if not isinstance(weight.scales, Spread):
        sides.insert(0, structure.filled((1, 1), (1, 1), weight.scales, torch.float32, left.device))
    scales, *zeros = (Grouped(x.dtype, depth // hint(x.shape[0])) for x in sides)
    is_signed = codes.dtype == torch.int8
    zero: Any = zeros[0] if zeros else weight.zeros
    coding = Coding(weight.bits, is_signed, weight.is_high_first, scales, zero)
    if not same(left.strides[1], 1):
        left = structure.with_layout(left, contiguous_strides(left.shape))
    return _product(plan_coded_product, machine, left, codes, *sides, settings=[coding])


def _down_columns(spread: Spread) -> TensorProxy:
    """A copy if it is stored by rows, which is still narrower than the wide weight."""
    x = spread.matrix()
    return x if x.strides[0] == 1 else structure.with_layout(x, (1, x.shape[0]))


def _product(
    planner: Planner, machine: Machine, *operands: TensorProxy, settings: Any = ()
) -> TensorProxy:
    def infer(left: TensorProxy, codes: TensorProxy, *_: TensorProxy) -> TensorProxy:
        return left.fresh((left.shape[0], codes.shape[1]), torch.float32)

    function = planned(NAME, planner, machine, operands, {}, *settings)
    result: TensorProxy = Symbol(NAME, function, infer, tags=Tag.EXACT_LAYOUT)(*operands)
    return result
