"""The code behind the fused regions of a trace."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from thunder_like.ir import BoundSymbol, Trace
from thunder_like.ops.rules.control_flow import bodies_of


@dataclass(frozen=True, repr=False)
class RegionCode:
    """`loop_ir` and `code` are None if the executor does not give them."""

    executor: str
    operators: tuple[str, ...]
    loop_ir: str | None
    code: str | None

    def __repr__(self) -> str:
        return f"<{self.executor} region of {', '.join(self.operators)}>"


def regions(trace: Trace) -> dict[str, RegionCode]:
    """The fused regions of a trace as it ran, such as `last_traces(jf)[-1]`, by their names."""
    if not isinstance(trace, Trace):
        raise TypeError(
            f"regions takes a trace, such as last_traces(jf)[-1], not a {type(trace).__name__}"
        )
    return {
        line.symbol.name: RegionCode(
            line.executor,
            tuple(child.symbol.name for child in line.children),
            getattr(line.symbol.function, "loop_ir", None),
            getattr(line.symbol.function, "code", None),
        )
        for line in claimed_lines(trace.lines)
        if line.children
    }


def claimed_lines(lines: Iterable[BoundSymbol]) -> Iterator[BoundSymbol]:
    """The single lines and the regions that executors took, also inside sequences and bodies."""
    for line in lines:
        if any(child.executor for child in line.children):
            yield from claimed_lines(line.children)
        elif bodies := bodies_of(line):
            yield from claimed_lines(inner for body in bodies for inner in body.lines)
        elif line.executor:
            yield line
