"""Checks that a trace is well formed. With `THUNDER_LIKE_STRICT=1` every pass is checked."""

import os

from thunder_like.ir.numbers import NumberProxy
from thunder_like.ir.proxies import Proxy, TensorProxy, proxies_in, tensors_in
from thunder_like.ir.symbols import BoundSymbol, Tag
from thunder_like.ir.trace import Trace


class MalformedTraceError(AssertionError):
    """A pass built a trace that breaks the rules of the IR."""


def is_strict() -> bool:
    """Whether faults of the compiler are errors, instead of reasons to fall back."""
    return os.environ.get("THUNDER_LIKE_STRICT", "") not in ("", "0")


def verify(trace: Trace) -> None:
    bound: dict[str, Proxy] = {}
    overwritten: set[TensorProxy] = set()
    aliases: dict[TensorProxy, list[TensorProxy]] = {}

    def fail(problem: str) -> None:
        raise MalformedTraceError(f"{problem}, in:\n{trace}")

    def define(proxy: Proxy) -> None:
        if not proxy.name.isidentifier() or proxy.name in bound:
            fail(f"{proxy!r} is unnamed or bound twice")
        bound[proxy.name] = proxy
        if isinstance(proxy, TensorProxy):
            aliases.setdefault(trace.storage(proxy), []).append(proxy)

    def use(proxy: Proxy) -> None:
        if bound.get(proxy.name) is not proxy:
            fail(f"{proxy!r} is used but not bound")
        if proxy in overwritten:
            fail(f"{proxy!r} is read after its memory was overwritten")

    for proxy in trace.inputs:
        define(proxy)
    for line in trace.lines:
        for proxy in line.uses:
            use(proxy)
        if line.has(Tag.WRITES):
            overwritten.update(aliases.pop(trace.storage(line.inputs[0])))
        for proxy in line.defines:
            define(proxy)
        if not _agrees_with_rule(line):
            fail(f"the results of {line.symbol} {line.outputs} are not what its rule gives")
    for proxy in proxies_in(trace.output):
        use(proxy)


def verify_pair(forward: Trace, backward: Trace, node: int = 0) -> None:
    """The backward takes exactly what the forward saves, and constants are not saved."""
    saved = forward.output[1 + node]
    for group, values in zip(("saved", "numbers"), saved, strict=True):
        if [id(value) for value in values] != [id(value) for value in backward.groups[group]]:
            raise MalformedTraceError(f"`{group}` differs between:\n{forward}\n{backward}")
    if not all(isinstance(number, NumberProxy) and number.is_variable for number in saved[1]):
        raise MalformedTraceError(f"a saved number is not a variable, in:\n{forward}")


def _agrees_with_rule(line: BoundSymbol) -> bool:
    """Only views are inferred again: a wrong one silently reads the wrong memory."""
    if not line.has(Tag.VIEW) or line.has(Tag.PRIM) or line.symbol.infer is None:
        return True
    if any(isinstance(proxy, NumberProxy) for proxy in line.uses):
        return True  # inferring could add a guard, and checking must not change the program
    expected = tensors_in(line.symbol.infer(*line.args, **line.kwargs))
    return all(map(TensorProxy.can_replace, expected, line.outputs))
