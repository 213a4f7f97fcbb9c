"""Matrix products and attention, on kernels of our own."""

from thunder_like.executors.cpu.machine import Machine
from thunder_like.executors.cpu.planning import planned
from thunder_like.executors.cpu.products.attention.planning import (
    implement_flash,
    implement_general,
)
from thunder_like.executors.cpu.products.grouped import implement_grouped
from thunder_like.executors.cpu.products.planning import plan_product
from thunder_like.executors.cpu.toolkit.tiles import may_narrow
from thunder_like.ir import BoundSymbol, Symbol, Tag
from thunder_like.ops.dtypes import SUMMED_AS_FLOAT32
from thunder_like.ops.registry import aten
from thunder_like.ops.rules import attention, grouped

_PRODUCTS = {
    getattr(aten, name).default for name in ["mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot"]
}


def implement(line: BoundSymbol, machine: Machine) -> Symbol | None:
    if line.symbol in (attention.flash, attention.flash_backward):
        return implement_flash(line, machine)
    if line.symbol in (attention.general, attention.general_backward):
        return implement_general(line, machine)
    is_grouped = line.symbol.name in grouped.NAMES
    if not (is_grouped or line.symbol in _PRODUCTS) or line.kwargs:
        return None
    first = line.inputs[0]
    if first.device.type != "cpu" or first.dtype not in SUMMED_AS_FLOAT32:
        return None
    if may_narrow(machine.target, first.dtype, "matmul"):
        return None
    if is_grouped:
        return implement_grouped(line, machine)
    name = line.symbol.name.replace("aten.", "cpu_")
    function = planned(name, plan_product, machine, line.args, {})
    return Symbol(name, function, line.symbol.infer, tags=Tag.EXACT_LAYOUT)
