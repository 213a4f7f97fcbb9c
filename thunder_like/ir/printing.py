"""Turns a trace into Python source, and that source into a function."""

from __future__ import annotations

import functools
import keyword
import math
import types
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from thunder_like.ir.highlighting import highlighted
from thunder_like.ir.numbers import NumberProxy, source
from thunder_like.ir.proxies import TensorProxy, tensors_in
from thunder_like.ir.strides import same_layout
from thunder_like.ir.symbols import BoundSymbol, Symbol, Tag
from thunder_like.ir.undoing import undone_on_error

if TYPE_CHECKING:
    from thunder_like.ir.trace import Trace


@dataclass(eq=False, repr=False)
class Listing:
    """The source of one function, and the global names that it needs."""

    name: str
    text: str
    namespace: dict[str, Any]
    origins: dict[int, Any] = field(default_factory=dict)  # what each line number came from

    @functools.cached_property
    def function(self) -> Callable[..., Any]:
        namespace = dict(self.namespace)
        exec(compile(self.text, f"<thunder_like {self.name}>", "exec"), namespace)
        function: Callable[..., Any] = namespace.pop(self.name)  # popped, to leave no cycle
        return function

    def __repr__(self) -> str:
        return self.text

    def _repr_html_(self) -> str:
        return highlighted(self.text)


def with_strides(tensor: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    """Keep Note [Strides are a promise] for a library kernel that chooses its own layout."""
    if tensor.stride() == strides or same_layout(tensor.shape, tensor.stride(), strides):
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def print_trace(trace: Trace, comments: bool = True) -> Listing:
    printer = _Printer({trace.name, *(x.name for x in (*trace.inputs, *trace.producers))})
    text = [f"# {trace.stage}"] if trace.stage else []
    parameters = trace.groups or [proxy.name for proxy in trace.inputs]
    text.append(f"def {trace.name}({', '.join(parameters)}):")
    for name, members in trace.groups.items():
        if members:
            text += [f"    {printer.value(tuple(members))} = {name}", f"    {name}.clear()"]
    if comments:
        text += [f"    # {_annotation(tensor)}" for tensor in tensors_in(trace.inputs)]
    dying = _last_uses(trace) if trace.frees else {}
    origins = {}
    location = None
    tracked = True
    body = "    "
    if any(line.has(Tag.UNDOABLE) for line in trace.lines):
        text.append(f"    with {printer.helper(undone_on_error)}():")
        body += "    "
    for line in trace.lines:
        if trace.differentiable and line.tracked != tracked:
            tracked = line.tracked
            text += [] if tracked else [f"{body}with torch.no_grad():"]
        indent = body if tracked else f"{body}    "
        if comments and line.location not in (None, location):
            location = line.location
            text.append(f"{indent}# {location}")
        text.append(indent + printer.statement(line, comments))
        origins[len(text)] = line
        if comments:
            text += [f"{indent}  # {part}" for part in _parts(line)]
        for tensor in line.outputs if line.check_layout else ():
            call = f"{printer.helper(with_strides)}({tensor.name}, {printer.value(tensor.strides)})"
            text.append(f"{indent}{tensor.name} = {call}")
        if line in dying:
            text.append(f"{indent}del {', '.join(dying[line])}")
    text.append(f"    return {printer.value(trace.output)}")
    return Listing(trace.name, "\n".join(text) + "\n", printer.namespace(), origins)


def _parts(line: BoundSymbol) -> Iterator[str]:
    location = line.location
    for body in line.args[0] if line.args and type(line.args[0]) is tuple else ():
        if _is_trace(body):  # see Note [Bodies]
            yield from (text for text in body.listing.text.splitlines() if text[0] != "#")
    for child in line.children:
        if child.executor and child.location not in (None, location):
            location = child.location
            yield str(location)
        yield _Printer(set()).statement(child)
        yield from (f"  {part}" for part in _parts(child))


def _is_trace(value: Any) -> bool:
    return hasattr(type(value), "listing")


def _annotation(tensor: TensorProxy) -> str:
    return f'{tensor.name}: "{tensor.type_text}"'


def _last_uses(trace: Trace) -> dict[BoundSymbol, list[str]]:
    seen = set(tensors_in(trace.output))
    if not trace.groups:
        seen.update(tensors_in(trace.inputs))  # the caller holds them anyway
    dying: dict[BoundSymbol, list[str]] = {}
    for line in reversed(trace.lines):
        for tensor in (*line.inputs, *line.outputs):
            if tensor not in seen:
                seen.add(tensor)
                dying.setdefault(line, []).append(tensor.name)
    return dying


class _Printer:
    def __init__(self, local_names: set[str]) -> None:
        self._locals = local_names
        self._globals: dict[str, Any] = {"torch": torch, "math": math}
        self._names: dict[Any, str] = {}

    def statement(self, line: BoundSymbol, comments: bool = True) -> str:
        arguments = [self.value(argument) for argument in line.args]
        for name, argument in line.kwargs.items():
            plain = name.isidentifier() and not keyword.iskeyword(name)
            text = self.value(argument)
            arguments.append(f"{name}={text}" if plain else f"**{{{name!r}: {text}}}")
        call = f"{self._symbol(line.symbol)}({', '.join(arguments)})"
        if not line.defines:
            return call
        annotations = list(map(_annotation, line.outputs)) if comments else ()
        comment = "  # " + ", ".join(annotations) if annotations else ""
        return f"{self._target(line.output)} = {call}{comment}"

    def value(self, value: Any) -> str:
        if type(value) is int:
            return repr(value)
        if isinstance(value, (TensorProxy, NumberProxy)):
            return value.name
        if isinstance(value, list):
            return f"[{', '.join(map(self.value, value))}]"
        if isinstance(value, tuple):
            return tuple_text([self.value(item) for item in value])
        if isinstance(value, slice):
            return f"slice{self.value((value.start, value.stop, value.step))}"
        if value is None or value is ... or type(value) in (bool, int, float, complex, str):
            return source(value)
        if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
            return str(value)
        if isinstance(value, torch.device):
            return self._global(value, str(value).replace(":", ""), value)
        return self._global(id(value), value.name if _is_trace(value) else "constant", value)

    def helper(self, function: Callable[..., Any]) -> str:
        return self._global(function, function.__name__, function)

    def namespace(self) -> dict[str, Any]:
        """Nest dotted names. `aten.sum` is both a function and the parent of other overloads."""
        root = types.SimpleNamespace()
        for name, value in sorted(self._globals.items()):
            *path, last = name.split(".")
            parent = root
            for part in path:
                child = vars(parent).get(part, types.SimpleNamespace())
                if callable(child) and not isinstance(child, _Overloaded):
                    child = _Overloaded(child)
                vars(parent)[part] = child
                parent = child
            vars(parent)[last] = value
        return vars(root)

    def _target(self, output: Any) -> str:
        if isinstance(output, (list, tuple)):
            return tuple_text([self._target(item) for item in output])
        return output.name if isinstance(output, (TensorProxy, NumberProxy)) else "_"

    def _symbol(self, symbol: Symbol) -> str:
        if symbol.name.startswith("torch."):
            return symbol.name
        return self._global(symbol, symbol.name, symbol.function)

    def _global(self, key: Any, wish: str, value: Any) -> str:
        if key not in self._names:
            first, dot, rest = wish.partition(".")
            while first in self._locals:
                first += "_"
            name = stem = first + dot + rest
            count = 0
            while self._globals.setdefault(name, value) is not value:
                count += 1
                name = f"{stem}_{count}"
            self._names[key] = name
        return self._names[key]


class _Overloaded(functools.partial[Any]):
    """A function that can be given attributes."""


def tuple_text(items: Sequence[str]) -> str:
    return f"({items[0]},)" if len(items) == 1 else f"({', '.join(items)})"
