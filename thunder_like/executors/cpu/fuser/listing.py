"""Prints loops, and decides which of their numbers are arguments.

Note [Kernels are keyed by their text]
Nearly every size and stride is an argument, even a static one, so layers of different sizes share
their machine code. Equal texts must mean equal code: the generator may read a number only through
`Arguments`, and nothing of the loops that is not printed.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from thunder_like.executors.cpu.fuser.loops import (
    Accumulate,
    Carry,
    Loop,
    Prefetch,
    Reduction,
    Reload,
    Statement,
    Step,
    Stream,
)
from thunder_like.fusion.expressions import Index, Node, number_key
from thunder_like.fusion.stages import Store
from thunder_like.ir import FloatProxy, NumberProxy
from thunder_like.launch.plan import Buffer

_LARGEST_LITERAL = 2


class Argument:
    def __init__(self, name: str, value: Buffer | NumberProxy | int) -> None:
        self.name, self.value = name, value

    def __str__(self) -> str:
        return self.name

    @property
    def declaration(self) -> str:
        if isinstance(self.value, Buffer):
            return f"{self.name}: {_dtype_text(self.value.dtype)}[]"
        return f"{self.name}: {'float' if isinstance(self.value, FloatProxy) else 'int'}"


class Arguments:
    """Each method returns an `Argument`, or a plain number if that is to be part of the code."""

    def __init__(self) -> None:
        self._found: dict[Any, Argument] = {}

    def __iter__(self) -> Iterator[Argument]:
        return iter(self._found.values())

    def _argument(self, prefix: str, key: Any, value: Any) -> Argument:
        if key not in self._found:
            self._found[key] = Argument(f"{prefix}{len(self._found)}", value)
        return self._found[key]

    def buffer(self, buffer: Buffer) -> Argument:
        return self._argument("p", buffer, buffer)

    def size(self, size: int | NumberProxy) -> Any:
        is_literal = isinstance(size, int) and abs(size) <= _LARGEST_LITERAL
        return size if is_literal else self._argument("n", number_key(size), size)

    def constant(self, value: Any) -> Any:
        """A number that the code is much quicker for knowing, such as a divisor."""
        return self.size(value) if isinstance(value, NumberProxy) else value

    def number(self, member: Node) -> Any:
        is_count = type(member.data) is int and member.dtype.is_floating_point
        is_count = is_count and abs(member.data) < 2**63
        return self.size(member.data) if is_count else self.constant(member.data)


def _dtype_text(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def print_loops(body: Sequence[Statement]) -> tuple[str, Arguments]:
    printer = _Printer()
    printer.block(body, "    ")
    declarations = ", ".join(argument.declaration for argument in printer.arguments)
    return "\n".join([f"kernel({declarations}):", *printer.lines]), printer.arguments


class _Printer:
    def __init__(self) -> None:
        self.arguments = Arguments()
        self.lines: list[str] = []
        self.names: dict[Any, str] = {}

    def name(self, member: Any, prefix: str = "v") -> str:
        return self.names.setdefault(member, f"{prefix}{len(self.names)}")

    def block(self, body: Sequence[Statement], indent: str) -> None:
        for statement in body:
            if isinstance(statement, Loop):
                if statement.axes or statement.part:
                    self.lines.append(indent + self.header(statement))
                self.block(statement.body, indent + "    " * bool(statement.axes or statement.part))
            elif isinstance(statement, Reduction):
                for result in statement.results:
                    kind = f"{result.data} of {_dtype_text(result.dtype)} x {statement.lanes}"
                    self.lines.append(f"{indent}{self.name(result)} = accumulator({kind})")
                self.block(statement.body, indent)
            else:
                self.lines.append(indent + self.statement(statement))

    def header(self, loop: Loop) -> str:
        axes = ", ".join(self.name(member, "i") for member in loop.axes) or "_"
        extents = " x ".join(str(self.arguments.size(member.extent)) for member in loop.axes)
        notes = [f"for {axes} in {extents or 1}"]
        if loop.part is not None and loop.block:
            notes.append(f"block {self.name(loop.part)} of size {self.arguments.size(loop.block)}")
        elif loop.part is not None:
            notes.append(f"share {self.name(loop.part)}")
        notes += ["in parallel"] * loop.is_parallel + [f"{loop.lanes} lanes"] * (loop.lanes > 1)
        notes += ["stepping back"] * loop.steps_back + ["then scalars"] * loop.ends_in_scalars
        return ", ".join(notes) + ":"

    def statement(self, statement: Step) -> str:
        match statement:
            case Store(buffer, index, value, combine):
                place = self.element(buffer, index)
                merged = f"{combine}({place}, {self.name(value)})" if combine else self.name(value)
                return f"{place} = {merged}"
            case Accumulate(result):
                return f"{self.name(result)}.{result.data}({self.name(result.operands[0])})"
            case Carry(result):
                return f"{self.name(result)}.carry()"
            case Stream(store):
                return (
                    f"stream({self.element(store.buffer, store.index)}, {self.name(store.value)})"
                )
            case Prefetch(buffer, index):
                return f"prefetch({self.element(buffer, index)})"
            case Reload(store):
                return f"{self.name(store.value)} = {self.element(store.buffer, store.index)}"
        return f"{self.name(statement)}: {_dtype_text(statement.dtype)} = {self.value(statement)}"

    def value(self, member: Node) -> str:
        match member.operation:
            case "load":
                return self.element(member.data, member.index)
            case "index":
                return self.index(member.index)
            case "number":
                return str(self.arguments.number(member))
            case "quotient" if member.index is not None:
                return f"({self.index(member.index)}) // {self.arguments.constant(member.data)}"
            case "checked":
                return (
                    f"checked({self.name(member.operands[0])}, {self.arguments.size(member.data)})"
                )
        return f"{member.operation}({', '.join(map(self.name, member.operands))})"

    def element(self, buffer: Buffer, index: Index) -> str:
        name = self.name(buffer, "scratch") if buffer.is_scratch else self.arguments.buffer(buffer)
        return f"{name}[{self.index(index)}]"

    def index(self, index: Index) -> str:
        steps = {self.name(atom): self.arguments.size(step) for atom, step in index.terms.items()}
        terms = [name if step == 1 else f"{step} * {name}" for name, step in steps.items()]
        constant = self.arguments.size(index.constant)
        return " + ".join(terms if terms and constant == 0 else [*terms, str(constant)])
