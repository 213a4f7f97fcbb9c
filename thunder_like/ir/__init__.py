"""Numbers, proxies, symbols and traces; printing and verifying them."""

from thunder_like.ir.numbers import FloatProxy, IntegerProxy, NumberProxy, Size
from thunder_like.ir.obstacles import Obstacle
from thunder_like.ir.proxies import Proxy, TensorProxy
from thunder_like.ir.strides import Shape
from thunder_like.ir.symbols import (
    BoundSymbol,
    Location,
    Names,
    Symbol,
    Tag,
    Unsupported,
    builder,
    building,
)
from thunder_like.ir.trace import Trace

__all__ = [
    "BoundSymbol",
    "FloatProxy",
    "IntegerProxy",
    "Location",
    "Names",
    "NumberProxy",
    "Obstacle",
    "Proxy",
    "Shape",
    "Size",
    "Symbol",
    "Tag",
    "TensorProxy",
    "Trace",
    "Unsupported",
    "builder",
    "building",
]
