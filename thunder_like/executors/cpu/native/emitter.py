"""Writes LLVM IR as text, which is many times quicker than building it with `llvmlite.ir`.

Wherever values meet, Python numbers become constants and scalars are repeated across lanes.
Integers are signed. Floats keep IEEE semantics: only `fma` merges two roundings into one.
"""

from __future__ import annotations

import contextlib
import ctypes
import math
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from thunder_like.launch.status import Status

BITS = {"i1": 1, "i8": 8, "i16": 16, "i32": 32, "i64": 64, "ptr": 64}
BITS |= {"half": 16, "float": 32, "double": 64}
FLOATS = ("half", "float", "double")

_LARGEST_ON_STACK = 4 << 10  # bytes. All of a thread's stack may be as small as 32 KB.
_IDENTITIES = {"add": "0", "sub": "0", "mul": "1", "sdiv": "1", "shl": "0", "or": "0"}
_FLOAT_PREDICATES = {"slt": "olt", "sle": "ole", "sgt": "ogt", "sge": "oge", "eq": "oeq"}


def type_text(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


def _operator(integer: str, real: str = "", reflected: bool = False) -> Callable[..., Value]:
    def apply(left: Value, right: Any) -> Value:
        operands = (right, left) if reflected else (left, right)
        return left.function.binary(real if left.is_float else integer, *operands)

    return apply


def _comparison(predicate: str) -> Callable[..., Value]:
    def apply(left: Value, right: Any) -> Value:
        chosen = _FLOAT_PREDICATES.get(predicate, "une") if left.is_float else predicate
        return left.function.compare(chosen, left, right)

    return apply


class Value:
    """A scalar, a vector or a pointer. Adding an integer to a pointer counts `pointee` elements."""

    __slots__ = ("element", "function", "lanes", "pointee", "text", "type")

    def __init__(
        self, function: Function, element: str, lanes: int, text: str, pointee: str = "i8"
    ) -> None:
        self.function, self.element, self.lanes = function, element, lanes
        self.text, self.pointee, self.type = text, pointee, type_text(element, lanes)

    @property
    def is_float(self) -> bool:
        return self.element in FLOATS

    def pointing_to(self, element: str) -> Value:
        return Value(self.function, "ptr", self.lanes, self.text, element)

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    def __bool__(self) -> bool:
        raise TypeError("a value is known only at run time: use `Function.when` or `select`")

    def __add__(self, other: Any) -> Value:
        if self.element == "ptr":
            return self.function.offset(self, other)
        return self.function.binary("fadd" if self.is_float else "add", self, other)

    def __neg__(self) -> Value:
        if self.is_float:
            return self.function.instruction(f"fneg {self}", self.element, self.lanes)
        return 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    __radd__ = __add__
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", True)
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __truediv__, __rtruediv__ = _operator("", "fdiv"), _operator("", "fdiv", True)
    # These two round toward zero, unlike Python's.
    __floordiv__, __rfloordiv__ = _operator("sdiv"), _operator("sdiv", "", True)
    __mod__, __rmod__ = _operator("srem"), _operator("srem", "", True)
    __and__ = __rand__ = _operator("and")
    __or__ = __ror__ = _operator("or")
    __xor__ = __rxor__ = _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("ashr")
    __lt__, __le__ = _comparison("slt"), _comparison("sle")
    __gt__, __ge__ = _comparison("sgt"), _comparison("sge")
    equals, differs = _comparison("eq"), _comparison("ne")
    shifted_right = _operator("lshr")  # fills with zeros


class Variable:
    """A value that loops and branches may change. It ends up in a register."""

    def __init__(self, function: Function, initial: Value) -> None:
        self._like, self._slot = initial, function.local(initial.type)
        self.set(initial)

    def get(self) -> Value:
        like = self._like
        code = f"load {like.type}, {self._slot}"
        return like.function.instruction(code, like.element, like.lanes, like.pointee)

    def set(self, value: Any) -> None:
        function = self._like.function
        function.emit(f"store {function.like(value, self._like)}, {self._slot}")


class Function:
    """One LLVM function under construction. `str()` gives a module that defines it."""

    # Otherwise LLVM simplifies how addresses follow loops, which is half the time that it takes.
    hides_counters = False

    def __init__(self, name: str, result: str, parameters: Sequence[str]) -> None:
        self.name, self.result = name, result
        self.parameters = [Value(self, kind, 1, f"%p{n}") for n, kind in enumerate(parameters)]
        self.declarations: dict[str, str] = {}
        self._entry: list[str] = []
        self._lines: list[str] = []
        self._count = 0
        self._heap_bytes = 0

    # Instructions

    def emit(self, code: str) -> None:
        self._lines.append(code)

    def instruction(self, code: str, element: str, lanes: int = 1, pointee: str = "i8") -> Value:
        """Any instruction that has a result."""
        self._count += 1
        self._lines.append(f"%v{self._count} = {code}")
        return Value(self, element, lanes, f"%v{self._count}", pointee)

    def constant(self, number: Any, element: str = "i64", lanes: int = 1) -> Value:
        """A number in every lane, or a sequence of numbers as a vector."""
        if not isinstance(number, int | float) and len(number) == 1:
            number, lanes = number[0], 1  # a value with one lane is always a scalar
        if not isinstance(number, int | float):
            items = [f"{element} {_literal(item, element)}" for item in number]
            return Value(self, element, len(items), f"<{', '.join(items)}>")
        text = _literal(number, element)
        return Value(self, element, lanes, text if lanes == 1 else f"splat ({element} {text})")

    def index(self, value: Value | int) -> Value:
        return value if isinstance(value, Value) else self.constant(value)

    def like(self, value: Any, model: Value) -> Value:
        """A number or a scalar, in the type of `model`."""
        if not isinstance(value, Value):
            return self.constant(value, model.element, model.lanes)
        return self.splat(value, model.lanes)

    def unify(self, *operands: Any) -> list[Value]:
        values = [operand for operand in operands if isinstance(operand, Value)]
        model = max(values, key=lambda value: value.lanes) if values else self.constant(0)
        return [self.like(operand, model) for operand in operands]

    def binary(self, operation: str, left: Any, right: Any) -> Value:
        left, right = self.unify(left, right)
        if _IDENTITIES.get(operation) == right.text:
            return left
        return self.instruction(f"{operation} {left}, {right.text}", left.element, left.lanes)

    def compare(self, predicate: str, left: Any, right: Any) -> Value:
        """By any of LLVM's predicates, such as "ult" or "uno"."""
        left, right = self.unify(left, right)
        kind = "fcmp" if left.is_float else "icmp"
        return self.instruction(f"{kind} {predicate} {left}, {right.text}", "i1", left.lanes)

    def select(self, condition: Value, chosen: Any, other: Any) -> Value:
        chosen, other = self.unify(chosen, other)
        if condition.lanes > chosen.lanes:
            chosen, other = self.splat(chosen, condition.lanes), self.splat(other, condition.lanes)
        code = f"select {condition}, {chosen}, {other}"
        return self.instruction(code, chosen.element, chosen.lanes, chosen.pointee)

    def minimum(self, left: Any, right: Any) -> Value:
        """For floats, `right` if either is NaN."""
        left, right = self.unify(left, right)
        return self.select(left < right, left, right)

    def maximum(self, left: Any, right: Any) -> Value:
        """For floats, `right` if either is NaN."""
        left, right = self.unify(left, right)
        return self.select(left > right, left, right)

    def fma(self, left: Any, right: Any, addend: Any) -> Value:
        """`left * right + addend`, in one instruction where the processor has one."""
        return self.intrinsic("fmuladd", left, right, addend)

    def cast(self, operation: str, value: Value, element: str) -> Value:
        """By "zext", "sext", "trunc", "fpext", "fptrunc", "sitofp", "fptosi" and so on."""
        code = f"{operation} {value} to {type_text(element, value.lanes)}"
        return self.instruction(code, element, value.lanes)

    def bitcast(self, value: Value, element: str) -> Value:
        lanes = value.lanes * BITS[value.element] // BITS[element]
        return self.instruction(f"bitcast {value} to {type_text(element, lanes)}", element, lanes)

    def call(self, callee: str | Value, element: str, *arguments: Value, lanes: int = 1) -> Value:
        """Call a function by name or through a pointer. `element` may be "void"."""
        result = type_text(element, lanes)
        name = callee.text if isinstance(callee, Value) else f"@{callee}"
        if isinstance(callee, str) and callee not in self.declarations:
            types = ", ".join(argument.type for argument in arguments)
            self.declarations[callee] = f"declare {result} {name}({types})"
        code = f"call {result} {name}({', '.join(map(str, arguments))})"
        if element != "void":
            return self.instruction(code, element, lanes)
        self.emit(code)
        return Value(self, element, 1, "")

    def intrinsic(self, name: str, *operands: Any) -> Value:
        """One whose operands and result share a type, such as "sqrt", "fabs" or "copysign"."""
        values = self.unify(*operands)
        first = values[0]
        return self.call(f"llvm.{name}.{_suffix(first)}", first.element, *values, lanes=first.lanes)

    # Vectors

    def splat(self, scalar: Value, lanes: int) -> Value:
        if scalar.lanes == lanes:
            return scalar
        if not scalar.text.startswith("%"):
            return Value(self, scalar.element, lanes, f"splat ({scalar})")
        vector = self.insert(Value(self, scalar.element, lanes, "poison"), scalar, 0)
        code = f"shufflevector {vector}, {vector.type} poison, <{lanes} x i32> zeroinitializer"
        return self.instruction(code, scalar.element, lanes, scalar.pointee)

    def insert(self, vector: Value, scalar: Value, lane: Value | int) -> Value:
        code = f"insertelement {vector}, {scalar}, {self.index(lane)}"
        return self.instruction(code, vector.element, vector.lanes)

    def extract(self, vector: Value, lane: Value | int) -> Value:
        if vector.lanes == 1:
            return vector
        return self.instruction(f"extractelement {vector}, {self.index(lane)}", vector.element)

    def shuffle(self, left: Value, right: Value | None, picks: Sequence[int]) -> Value:
        """Lanes of `left` followed by `right`."""
        second = f"{left.type} poison" if right is None else right
        code = f"shufflevector {left}, {second}, {self.constant(picks, 'i32')}"
        return self.instruction(code, left.element, len(picks))

    def reduce(self, vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
        """Combine the lanes as a tree."""
        while vector.lanes > 2:
            half = vector.lanes // 2
            low = self.shuffle(vector, None, range(half))
            vector = combine(low, self.shuffle(vector, None, range(half, 2 * half)))
        if vector.lanes == 1:
            return vector
        return combine(self.extract(vector, 0), self.extract(vector, 1))

    def any(self, mask: Value) -> Value:
        if mask.lanes == 1:
            return mask
        return self.call(f"llvm.vector.reduce.or.{_suffix(mask)}", "i1", mask)

    def bits(self, mask: Value) -> Value:
        """A mask as one integer, whose lowest bit is the first lane."""
        packed = self.instruction(f"bitcast {mask} to i{mask.lanes}", f"i{mask.lanes}")
        return self.cast("zext", packed, "i64")

    def compress(self, vector: Value, mask: Value) -> Value:
        """The lanes of a mask, and then zeros."""
        name = f"llvm.experimental.vector.compress.{_suffix(vector)}"
        return self.call(name, vector.element, vector, mask, self.like(0, vector), lanes=mask.lanes)

    def first_lanes(self, count: Value | int, lanes: int) -> Value:
        """A mask of the first `count` lanes. The count may be negative, or above `lanes`."""
        if isinstance(count, int):
            return self.constant([lane < count for lane in range(lanes)], "i1")
        count = self.cast("trunc", self.minimum(self.maximum(count, 0), lanes), "i32")
        return self.constant(range(lanes), "i32") < count

    def transpose(self, rows: Sequence[Value]) -> list[Value]:
        """Transpose a square of vectors."""
        size, rows = len(rows), list(rows)
        distance = size // 2
        while distance:
            low = [n + (size - distance) * bool(n & distance) for n in range(size)]
            high = [n + distance for n in low]
            for row in range(size):
                if not row & distance:
                    pair = rows[row], rows[row + distance]
                    rows[row] = self.shuffle(*pair, low)
                    rows[row + distance] = self.shuffle(*pair, high)
            distance //= 2
        return rows

    # Memory

    def offset(self, pointer: Value, count: Value | int) -> Value:
        count = self.index(count)
        if count.text == "0":
            return pointer
        code = f"getelementptr {pointer.pointee}, {pointer}, {count}"
        return self.instruction(code, "ptr", max(pointer.lanes, count.lanes), pointer.pointee)

    def load(self, pointer: Value, lanes: int = 1, mask: Value | None = None) -> Value:
        """Lanes outside the mask are zero, and their memory is not touched."""
        element = pointer.pointee
        if pointer.lanes > 1:
            return self._masked_read("gather", pointer, pointer.lanes, mask)
        if mask is not None:
            return self._masked_read("load", pointer, lanes, mask)
        code = f"load {type_text(element, lanes)}, {pointer}, align {BITS[element] // 8}"
        return self.instruction(code, element, lanes)

    def _masked_read(self, kind: str, pointer: Value, lanes: int, mask: Value | None) -> Value:
        zero = self.constant(0, pointer.pointee, lanes)
        if lanes == 1 and mask is not None:
            result = self.variable(zero)
            with self.when(mask):
                result.set(self.load(pointer))
            return result.get()
        mask = self.constant(1, "i1", lanes) if mask is None else self.splat(mask, lanes)
        name = f"llvm.masked.{kind}.{_suffix(zero)}.{_suffix(pointer)}"
        alignment = self.constant(BITS[zero.element] // 8, "i32")
        return self.call(name, zero.element, pointer, alignment, mask, zero, lanes=lanes)

    def store(self, pointer: Value, value: Value, mask: Value | None = None) -> None:
        """Like `load`, it takes a vector of pointers too."""
        alignment = BITS[value.element] // 8
        if mask is None and pointer.lanes == 1:
            self.emit(f"store {value}, {pointer}, align {alignment}")
            return
        kind = "store" if pointer.lanes == 1 else "scatter"
        mask = self.splat(self.constant(1, "i1") if mask is None else mask, value.lanes)
        name = f"llvm.masked.{kind}.{_suffix(value)}.{_suffix(pointer)}"
        self.call(name, "void", value, pointer, self.constant(alignment, "i32"), mask)

    def prefetch(self, pointer: Value, level: int = 1, write: bool = False) -> None:
        settings = [self.constant(n, "i32") for n in (int(write), 4 - level, 1)]
        self.call("llvm.prefetch.p0", "void", pointer, *settings)

    def keep_loads_apart(self) -> None:
        """No load moves past here. LLVM gathers neighbouring ones, even if it must spill them."""
        self.emit('call void asm sideeffect "", "~{memory}"() nounwind')

    def hidden(self, value: Value) -> Value:
        """The same integer or pointer, in a register, and LLVM cannot see where it came from."""
        code = f'call {value.type} asm "", "=r,0"({value}) nounwind memory(none)'
        return self.instruction(code, value.element, 1, value.pointee)

    def room_for(self, count: Value) -> Value:
        """So many words on the stack. It must not be in a loop."""
        return self.instruction(f"alloca i64, {count}", "ptr", pointee="i64")

    def local(self, element: str, count: int = 1) -> Value:
        """Memory that lasts for the call. If it is large and cannot be had, the call fails."""
        size = count * BITS[element] // 8 if count > 1 else 0
        with self.at_entry():
            if size <= _LARGEST_ON_STACK:
                return self.instruction(
                    f"alloca {element}, i64 {count}, align 64", "ptr", 1, element
                )
            start, self._heap_bytes = self._heap_bytes, self._heap_bytes + (size + 63 & -64)
            return (Value(self, "ptr", 1, "%heap") + start).pointing_to(element)

    def variable(self, initial: Value | int) -> Variable:
        return Variable(self, self.index(initial))

    # Control flow

    def _label(self) -> str:
        self._count += 1
        return f"b{self._count}"

    @contextlib.contextmanager
    def loop(self, start: Value | int, stop: Value | int, step: Value | int = 1) -> Iterator[Value]:
        """Like `for index in range(start, stop, step)`, with a positive step."""
        body, after = self._label(), self._label()
        counter = self.variable(start)
        self.emit(f"br {self.index(start) < stop}, label %{body}, label %{after}\n{body}:")
        index = counter.get()
        yield self.hidden(index) if self.hides_counters else index
        following = self.binary("add nsw", index, step)
        counter.set(following)
        self.emit(f"br {following < stop}, label %{body}, label %{after}\n{after}:")

    @contextlib.contextmanager
    def repeat(self) -> Iterator[Callable[[Value], None]]:
        """An endless loop. It yields a function that leaves the loop if a condition holds."""
        body, after = self._label(), self._label()

        def leave_if(condition: Value) -> None:
            rest = self._label()
            self.emit(f"br {condition}, label %{after}, label %{rest}\n{rest}:")

        self.emit(f"br label %{body}\n{body}:")
        yield leave_if
        self.emit(f"br label %{body}\n{after}:")

    @contextlib.contextmanager
    def when(self, condition: Value, is_rare: bool = False) -> Iterator[Callable[[], None]]:
        """A branch. It yields a function that starts the `else` part."""
        then, otherwise, after = self._label(), self._label(), self._label()
        pending = [otherwise]

        def start_otherwise() -> None:
            self.emit(f"br label %{after}\n{pending.pop()}:")

        weights = ', !prof !{!"branch_weights", i32 1, i32 2000}' if is_rare else ""
        self.emit(f"br {condition}, label %{then}, label %{otherwise}{weights}\n{then}:")
        yield start_otherwise
        if pending:
            start_otherwise()
        self.emit(f"br label %{after}\n{after}:")

    def finish(self, value: Value | None = None) -> None:
        """Return from the function. Reaching its end returns zero."""
        self.emit(f"ret {'void' if value is None else value}\n{self._label()}:")

    @contextlib.contextmanager
    def at_entry(self) -> Iterator[None]:
        """Emit straight-line code at the start, so that its results can be used anywhere."""
        lines, self._lines = self._lines, self._entry
        yield
        self._lines = lines

    @property
    def definition(self) -> str:
        header = f"define {self.result} @{self.name}({', '.join(map(str, self.parameters))})"
        end = "ret void" if self.result == "void" else f"ret {self.result} zeroinitializer"
        body = [*self._entry, *self._lines, end]
        if self._heap_bytes:
            body = self._with_heap(body)
        return "\n".join([f"{header} nounwind {{", *body, "}"])

    def _with_heap(self, body: list[str]) -> list[str]:
        self.declarations["malloc"] = "declare noalias ptr @malloc(i64)"
        self.declarations["free"] = "declare void @free(ptr)"
        taking = [
            f"%block = call ptr @malloc(i64 {self._heap_bytes + 63})",
            "%address = ptrtoint ptr %block to i64",
            "%negated = sub i64 0, %address",
            "%padding = and i64 %negated, 63",
            "%heap = getelementptr i8, ptr %block, i64 %padding",
        ]
        checking = [
            "%is_missing = icmp eq ptr %block, null",
            "br i1 %is_missing, label %missing, label %start",
            f"missing:\nret {self.result} {Status.NO_MEMORY.value}\nstart:",
        ]
        count, freeing = len(self._entry), "call void @free(ptr %block)\n"
        rest = [freeing + line if line.startswith("ret ") else line for line in body[count:]]
        return [*taking, *body[:count], *checking, *rest]

    def __str__(self) -> str:
        return module_text(self)


def module_text(*functions: Function) -> str:
    definitions = [function.definition for function in functions]
    declarations = {name: text for each in functions for name, text in each.declarations.items()}
    for function in functions:
        declarations.pop(function.name, None)
    return "\n".join([*definitions, *declarations.values()])


def _suffix(value: Value) -> str:
    element = f"f{BITS[value.element]}" if value.is_float else value.element.replace("ptr", "p0")
    return element if value.lanes == 1 else f"v{value.lanes}{element}"


def _literal(number: Any, element: str) -> str:
    if element == "ptr":
        return "null"
    if element == "i1":
        return "true" if number else "false"
    if element not in FLOATS:
        half = 1 << (BITS[element] - 1)
        return str((int(number) + half) % (2 * half) - half)
    rounded = ctypes.c_float(number).value if element == "float" else float(number)
    rounded = math.nan if math.isnan(rounded) else rounded  # keys do not tell NaNs apart
    return f"0x{struct.pack('>d', rounded).hex()}"
