"""Matrix products and attention, on kernels of our own."""

from thunder_like.executors.base import Context
from thunder_like.executors.cpu.native import current_target
from thunder_like.executors.cpu.products.attention.planning import (
    implement_flash,
    implement_general,
    is_worth_fusing,
)
from thunder_like.executors.cpu.products.layouts import planned
from thunder_like.executors.cpu.products.planning import plan_product
from thunder_like.executors.cpu.products.prepacking import prepack
from thunder_like.executors.cpu.toolkit.tiles import may_narrow
from thunder_like.ir import BoundSymbol, Symbol, Tag, Trace
from thunder_like.ops.dtypes import SUMMED_AS_FLOAT32
from thunder_like.ops.registry import aten
from thunder_like.ops.rules import attention
from thunder_like.transforms.optimize.attention import fuse_attention
from thunder_like.transforms.optimize.products import improve_products

_PRODUCTS = {
    getattr(aten, name).default for name in ["mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot"]
}


def implement(line: BoundSymbol) -> Symbol | None:
    if line.symbol in (attention.flash, attention.flash_backward):
        return implement_flash(line)
    if line.symbol in (attention.general, attention.general_backward):
        return implement_general(line)
    if line.symbol not in _PRODUCTS or line.kwargs:
        return None
    first = line.inputs[0]
    if first.device.type != "cpu" or first.dtype not in SUMMED_AS_FLOAT32:
        return None
    if may_narrow(current_target(), first.dtype, "matmul"):
        return None
    function = planned(plan_product, (current_target(), first.dtype), line.inputs)
    name = line.symbol.name.replace("aten.", "cpu_")
    return Symbol(name, function, line.symbol.infer, tags=Tag.EXACT_LAYOUT)


def before_grad(trace: Trace, context: Context) -> Trace:
    return trace if context.exact else fuse_attention(trace, is_worth_fusing)


def after_grad(trace: Trace, context: Context) -> Trace:
    merged = trace if context.exact else improve_products(trace, context.cotangents)
    return prepack(merged, context.frozen)
