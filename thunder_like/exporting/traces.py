"""A trace of ATen operators and prims as JSON."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from thunder_like import torch_internals
from thunder_like.exporting import constants, nesting
from thunder_like.exporting.errors import ExportError
from thunder_like.exporting.sizes import Sizes
from thunder_like.ir import (
    BoundSymbol,
    Location,
    NumberProxy,
    Symbol,
    Tag,
    TensorProxy,
    Trace,
    building,
)
from thunder_like.ir.numbers import current
from thunder_like.ops import prims, structure, symbol_for, views
from thunder_like.ops.rules import control_flow as flow
from thunder_like.ops.rules import random

# The format promises what these mean, and in which order they take their arguments.
_PRIMS = {
    symbol.name: symbol
    for symbol in (
        prims.relayout, prims.write, random.mask, structure.data, structure.filled, structure.keep,
        structure.keep_history, views.restride, views.same_elements, *flow.KINDS.values(),
    )
}  # fmt: skip


def symbol_named(name: str) -> Symbol | None:
    match name.split("."):
        case ["aten", packet, overload]:
            overloads = getattr(torch.ops.aten, packet, None)
            if isinstance(overloads, torch_internals.OpOverloadPacket):
                found = getattr(overloads, overload, None)
                return symbol_for(found) if isinstance(found, torch_internals.OpOverload) else None
    return _PRIMS.get(name)


def _name_of(line: BoundSymbol) -> str:
    name = str(line.symbol.operator) if line.symbol.is_aten else line.symbol.name
    if symbol_named(name) is not (flow.kind_of(line) or line.symbol):
        raise ExportError(f"{name} is not one of torch's own operators, at {line.location}")
    return name


def encode(
    trace: Trace,
    arguments: Sequence[TensorProxy | None],
    weights: Mapping[TensorProxy, str],
    add_constant: Callable[[torch.Tensor], str],
    numbers: Sequence[NumberProxy],
    result: nesting.Node,
) -> dict[str, Any]:
    """The leaves of `result` count through the trace's output, and then through `numbers`."""
    layouts: dict[Any, tuple[int, Any]] = {}
    places: dict[str, int] = {}

    def size(n: Any) -> Any:
        return n.text if isinstance(n := current(n), NumberProxy) else n

    def value(x: Any) -> Any:
        if type(x) is TensorProxy:
            layout = {
                "dtype": constants.name_of(x.dtype),
                "device": str(x.device),
                "shape": list(map(size, x.shape)),
                "strides": list(map(size, x.strides)),
                "offset": size(x.offset),
            }
            places[x.name] = layouts.setdefault(repr(layout), (len(layouts), layout))[0]
            return {"tensor": x.name}
        if isinstance(x, list | tuple):
            items = list(map(value, x))
            return items if isinstance(x, list) else {"tuple": items}
        x = current(x)
        return {"number": x.text} if isinstance(x, NumberProxy) else constants.encode(x)

    def block(body: Trace, closed: Sequence[TensorProxy]) -> dict[str, Any]:
        name, parameters, lines, output = flow.opened(body, closed)
        ends = {"parameters": value(list(parameters)), "output": value(list(output))}
        return {"name": name, "lines": encode_lines(lines), **ends}

    def encode_line(line: BoundSymbol) -> dict[str, Any]:
        name, location, given, extra = _name_of(line), line.location, line.args, {}
        if flow.kind_of(line):
            bodies, given, closed, _ = line.args
            extra["bodies"] = [block(body, closed) for body in bodies]
        try:
            args, kwargs = value(list(given)), {k: value(x) for k, x in line.kwargs.items()}
        except TypeError as error:
            raise ExportError(f"{error} as an argument of {name}, at {location}") from None
        source = location and [os.path.basename(location.file), location.line]
        parts = {"args": args, "kwargs": kwargs, "output": value(line.output), "source": source}
        return {"operator": name, **parts, **extra}

    def encode_lines(lines: Sequence[BoundSymbol]) -> list[dict[str, Any]]:
        encoded = []
        for line in lines:
            if line.has(Tag.CONSTANT) and not line.args:
                stored[line.output] = add_constant(line.symbol.function())
            else:
                encoded.append(encode_line(line))
        return encoded

    stored = dict(weights)
    lines = encode_lines(trace.lines)
    return {
        "arguments": list(map(value, arguments)),
        "weights": {name: value(x) for x, name in stored.items()},
        "lines": lines,
        "output": value(list(trace.output)),
        "numbers": value(list(numbers)),
        "result": nesting.encode(result),
        "tensors": places,
        "layouts": [layout for _, layout in layouts.values()],
    }


def operators_in(lines: Sequence[dict[str, Any]]) -> Iterator[str]:
    for line in lines:
        yield line["operator"]
        for body in line.get("bodies", ()):
            yield from operators_in(body["lines"])


class Decoded(NamedTuple):
    trace: Trace  # takes the tensors among `arguments`, then the weights, then the variables
    arguments: list[TensorProxy | None]
    weights: dict[str, TensorProxy]
    numbers: list[Any]
    result: nesting.Node


def decode(encoded: dict[str, Any], sizes: Sizes) -> Decoded:
    layouts = [
        (
            list(map(sizes.parse, x["shape"])),
            constants.dtype_named(x["dtype"]),
            torch.device(x["device"]),
            list(map(sizes.parse, x["strides"])),
            sizes.parse(x["offset"]),
        )
        for x in encoded["layouts"]
    ]
    given = zip(encoded["arguments"], sizes.argument_names, strict=True)
    names = {x["tensor"]: name for x, name in given if x}
    proxies = {
        name: TensorProxy(*layouts[place], name=names.get(name) or sizes.names.like(name))
        for name, place in encoded["tensors"].items()
    }

    def value(x: Any) -> Any:
        if type(x) is list:
            return [value(item) for item in x]
        if type(x) is dict:
            if "tensor" in x:
                return proxies[x["tensor"]]
            if "tuple" in x:
                return tuple(value(x["tuple"]))
            if "number" in x:
                return sizes.parse(x["number"])
        return constants.decode(x)

    def block(body: dict[str, Any]) -> flow.Block:
        name, lines = sizes.names.like(body["name"]), [*map(decode_line, body["lines"])]
        return flow.Block(name, value(body["parameters"]), lines, value(body["output"]))

    def decode_line(line: dict[str, Any]) -> BoundSymbol:
        if (symbol := find_symbol(line["operator"])) is None:
            raise ValueError(f"{line['operator']} is not an operator")
        args, kwargs = value(line["args"]), {name: value(x) for name, x in line["kwargs"].items()}
        if symbol.name in flow.KINDS:
            with building(sizes.names) as built:
                flow.call(symbol, [*map(block, line["bodies"])], args, **kwargs)
            symbol, args = built.lines[-1].symbol, built.lines[-1].args
        # The brackets keep `linecache` from showing a line of whatever file has that name here.
        location = line["source"] and Location(f"<{line['source'][0]}>", int(line["source"][1]))
        parts = tuple(args), kwargs, value(line["output"])
        return BoundSymbol(symbol, *parts, location=location, tracked=False)

    find_symbol = functools.cache(symbol_named)
    lines = [*map(decode_line, encoded["lines"])]
    weights = {name: value(x) for name, x in encoded["weights"].items()}
    arguments = value(encoded["arguments"])
    inputs = [*filter(None, arguments), *weights.values(), *sizes.variables]
    output = tuple(value(encoded["output"]))
    trace = Trace("computation", inputs, lines, output, sizes.names, "As exported")
    result = nesting.decode(encoded["result"])
    return Decoded(trace, arguments, weights, value(encoded["numbers"]), result)
