"""Products in groups. The groups' sizes are data, so each is planned when it comes."""

import torch

from thunder_like.executors.cpu.machine import Machine
from thunder_like.executors.cpu.native import pool
from thunder_like.executors.cpu.planning import planned_for_any_sizes
from thunder_like.executors.cpu.products.planning import plan_product_into
from thunder_like.ir import BoundSymbol, Symbol, Tag
from thunder_like.ir.numbers import same
from thunder_like.ir.strides import contiguous_strides
from thunder_like.ops.rules import grouped


def implement_grouped(line: BoundSymbol, machine: Machine) -> Symbol | None:
    if not grouped.is_plain(*line.args):
        return None
    left, right = line.args[:2]
    is_dense = same(line.output.strides, contiguous_strides(line.output.shape))
    if not (is_dense and same(left.shape[1], right.shape[-2])):
        return None
    name, dtype = "cpu_grouped_mm", left.dtype
    multiply = planned_for_any_sizes(name, plan_product_into, machine, *[dtype] * 3)

    def run(left: torch.Tensor, right: torch.Tensor, ends: torch.Tensor, *_: None) -> torch.Tensor:
        result = pool.empty(grouped.result_shape(left, right, ends), dtype)
        return grouped.multiply_groups(multiply, result, left, right, ends)

    return Symbol(name, run, line.symbol.infer, tags=Tag.EXACT_LAYOUT)
