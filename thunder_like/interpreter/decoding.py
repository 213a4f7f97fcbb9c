"""Translates CPython's bytecode. What is regular is a row in `opcodes`, and the rest a method."""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
import operator
import sys
import types
from typing import Any

from thunder_like.interpreter import opcodes, semantics
from thunder_like.interpreter.instructions import (
    NULL,
    UNBOUND,
    Application,
    Code,
    Exhaustion,
    Handler,
    Instruction,
    Operation,
    Undecodable,
    variable_names,
)

VERSION = sys.version_info[:2]
IS_SUPPORTED = sys.implementation.name == "cpython" and (3, 11) <= VERSION <= (3, 15)

# Since 3.15 an index lies above each iterator on the stack. Ours is always `NULL`.
_ITERATOR_SLOTS = 2 if VERSION >= (3, 15) else 1
_ASYNCHRONOUS = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR | inspect.CO_ITERABLE_COROUTINE


def decode(code: types.CodeType) -> Code:
    """Raises `Undecodable` for what only CPython can run."""
    return _decode(id(code), code)  # code objects from different files can be equal


@functools.lru_cache(maxsize=8192)
def _decode(identity: int, code: types.CodeType) -> Code:
    if code.co_flags & _ASYNCHRONOUS:
        raise Undecodable("is asynchronous")
    instructions = _Decoder(code).run()
    targets = {x.handler.target for x in instructions if x.handler}
    return Code(code, instructions, {x for x in targets if _is_except_clause(instructions, x)})


def _is_except_clause(instructions: list[Instruction], start: int) -> bool:
    """A bare one drops the exception at once. Another begins by matching it."""
    if instructions[start].operation is not Operation.BEGIN_HANDLER:
        return False
    for instruction in itertools.islice(instructions, start + 1, None):
        if instruction.operation in (Operation.JUMP_IF, Operation.RAISE, Operation.BEGIN_HANDLER):
            break
        if (
            instruction.operation is Operation.APPLY
            and instruction.argument.function is semantics.exception_matches
        ):
            return True
    return instructions[start + 1].operation is Operation.POP


class _Decoder:
    def __init__(self, code: types.CodeType) -> None:
        self.code, self.names = code, variable_names(code)
        self.source = [i for i in dis.get_instructions(code) if i.opname != "EXTENDED_ARG"]
        self.output: list[Instruction] = []
        self.index = 0
        self.line = code.co_firstlineno
        self.handler: Handler | None = None

    def run(self) -> list[Instruction]:
        handlers = self._handlers()
        starts: dict[int, int] = {}
        offset = 0
        for self.index, instruction in enumerate(self.source):  # noqa: B020
            # A jump may land on the EXTENDED_ARG before an instruction.
            starts.update(dict.fromkeys(range(offset, instruction.offset + 1), len(self.output)))
            offset = instruction.offset + 1
            self.line = (instruction.positions and instruction.positions.lineno) or self.line
            self.handler = handlers.get(instruction.offset)
            self._translate(instruction.opname, instruction.arg or 0, instruction.argval)
        for emitted in self.output:
            if emitted.target is not None:
                emitted.target = starts[emitted.target]
            if emitted.handler is not None:
                emitted.handler = emitted.handler._replace(target=starts[emitted.handler.target])
        return self.output

    def _handlers(self) -> dict[int, Handler]:
        # The interpreter itself turns a generator's StopIteration into a RuntimeError.
        skipped = {i.offset for i in self.source if i.argrepr == "INTRINSIC_STOPITERATION_ERROR"}
        return {
            offset: Handler(entry.target, entry.depth, entry.lasti)
            for entry in dis.Bytecode(self.code).exception_entries  # type: ignore[attr-defined]
            if entry.target not in skipped
            for offset in range(entry.start, entry.end, 2)
        }

    def _emit(self, operation: Operation, argument: Any = None, target: int | None = None) -> None:
        instruction = Instruction(operation, argument, self.line, self.handler, target)
        first, last, start, end = self.source[self.index].positions or (None,) * 4
        if first == last and start is not None and end is not None:
            instruction.columns = start, end
        self.output.append(instruction)

    def _apply(self, function: Any, size: int, *constants: Any, order: Any = None) -> None:
        self._emit(Operation.APPLY, Application(function, size, constants, order))

    def _perform(self, function: Any, size: int, *constants: Any, order: Any = None) -> None:
        self._apply(function, size, *constants, order=order)
        self._emit(Operation.POP)

    def _before(self, distance: int = 1) -> dis.Instruction:
        earlier = [
            i for i in self.source[max(self.index - 4, 0) : self.index] if i.opname != "PRECALL"
        ]
        return earlier[-min(distance, len(earlier))]

    def _translate(self, name: str, argument: int, value: Any) -> None:
        if name in opcodes.RENAMED:
            self._emit(opcodes.RENAMED[name], argument)
        elif name in opcodes.PAIRS:
            self._emit(opcodes.PAIRS[name][0], argument >> 4)
            self._emit(opcodes.PAIRS[name][1], argument & 15)
        elif name in opcodes.CONSTANTS:
            self._emit(Operation.CONSTANT, opcodes.CONSTANTS[name])
        elif name in opcodes.APPLIED:
            function, size = opcodes.APPLIED[name]
            self._apply(function, argument if size is None else size)
        elif name in opcodes.ADDING:
            function, size = opcodes.ADDING[name]
            self._emit(Operation.COPY, argument + size)
            self._perform(function, size + 1, order=(size, *range(size)))
        elif "JUMP" in name:
            self._jump(name, value)
        elif name not in opcodes.IGNORED:
            rule = getattr(self, f"_{name.lower()}", None)
            if rule is None:
                raise Undecodable(f"uses the instruction {name}")
            rule(argument, value)

    def _jump(self, name: str, target: int) -> None:
        if "IF" not in name:
            self._emit(Operation.JUMP, target=target)
            return
        if name.endswith("OR_POP"):
            self._emit(Operation.COPY, 1)
        if name.endswith("NONE"):
            self._apply(operator.is_, 1, None)
        elif VERSION < (3, 13):
            self._apply(operator.truth, 1)
        self._emit(Operation.JUMP_IF, "TRUE" in name or name.endswith("IF_NONE"), target)
        if name.endswith("OR_POP"):
            self._emit(Operation.POP)

    # Variables and attributes

    def _load_const(self, argument: int, value: Any) -> None:
        self._emit(Operation.CONSTANT, value)

    def _load_common_constant(self, argument: int, value: Any) -> None:
        self._emit(Operation.CONSTANT, opcodes.COMMON_CONSTANTS[argument])

    def _return_const(self, argument: int, value: Any) -> None:
        self._emit(Operation.CONSTANT, value)
        self._emit(Operation.RETURN)

    def _delete_fast(self, argument: int, name: str) -> None:
        self._emit(Operation.LOAD, argument)
        self._emit(Operation.POP)
        self._emit(Operation.CONSTANT, UNBOUND)
        self._emit(Operation.STORE, argument)

    def _make_cell(self, argument: int, name: str) -> None:
        self._emit(Operation.TAKE, argument)
        self._apply(semantics.make_cell, 1)
        self._emit(Operation.STORE, argument)

    def _load_deref(self, argument: int, name: str) -> None:
        self._emit(Operation.LOAD, argument)
        self._apply(semantics.read_cell, 1, name, name in self.code.co_freevars)

    def _store_deref(self, argument: int, name: str) -> None:
        self._emit(Operation.LOAD, argument)
        self._perform(semantics.write_cell, 2, order=(1, 0))

    def _delete_deref(self, argument: int, name: str) -> None:
        self._load_deref(argument, name)
        self._emit(Operation.POP)
        self._emit(Operation.LOAD, argument)
        self._perform(semantics.write_cell, 1, NULL)

    def _load_global(self, argument: int, name: str) -> None:
        if name in ("locals", "eval", "exec", "breakpoint"):
            raise Undecodable(f"uses {name}()")
        if argument & 1 and VERSION < (3, 13):
            self._emit(Operation.CONSTANT, NULL)
        self._emit(Operation.GLOBALS)
        self._apply(semantics.read_global, 1, name)
        if argument & 1 and VERSION >= (3, 13):
            self._emit(Operation.CONSTANT, NULL)

    def _store_global(self, argument: int, name: str) -> None:
        self._emit(Operation.GLOBALS)
        self._perform(operator.setitem, 2, name, order=(1, 2, 0))

    def _delete_global(self, argument: int, name: str) -> None:
        self._emit(Operation.GLOBALS)
        self._perform(semantics.delete_global, 1, name)

    def _load_attr(self, argument: int, name: str) -> None:
        if name in ("_getframe", "currentframe"):
            raise Undecodable("inspects its own frame")
        self._apply(getattr, 1, name)
        if argument & 1 and VERSION >= (3, 12):
            self._emit(Operation.CONSTANT, NULL)

    def _load_method(self, argument: int, name: str) -> None:
        self._load_attr(0, name)
        self._emit(Operation.CONSTANT, NULL)

    def _load_super_attr(self, argument: int, name: str) -> None:
        self._apply(semantics.super_attribute, 3, name)
        if argument & 1:
            self._emit(Operation.CONSTANT, NULL)

    def _store_attr(self, argument: int, name: str) -> None:
        self._perform(setattr, 2, name, order=(1, 2, 0))

    def _delete_attr(self, argument: int, name: str) -> None:
        self._perform(delattr, 1, name)

    def _import_name(self, argument: int, name: str) -> None:
        self._emit(Operation.GLOBALS)
        self._apply(semantics.import_module, 3, name)

    def _import_from(self, argument: int, name: str) -> None:
        self._emit(Operation.COPY, 1)
        self._apply(semantics.import_from, 1, name)

    # Operators and containers

    def _unary_not(self, argument: int, value: Any) -> None:
        self._apply(operator.truth, 1)
        self._apply(operator.is_, 1, False)

    def _binary_op(self, argument: int, value: Any) -> None:
        self._apply(opcodes.BINARY[argument], 2)

    def _compare_op(self, argument: int, symbol: str) -> None:
        self._apply(opcodes.COMPARISONS[symbol], 2)
        if argument & 16 and VERSION >= (3, 13):
            self._apply(operator.truth, 1)

    def _is_op(self, argument: int, value: Any) -> None:
        self._apply(operator.is_not if argument else operator.is_, 2)

    def _contains_op(self, argument: int, value: Any) -> None:
        self._apply(operator.contains, 2, order=(1, 0))
        if argument:
            self._apply(operator.is_, 1, False)

    def _store_subscr(self, argument: int, value: Any) -> None:
        self._perform(operator.setitem, 3, order=(1, 2, 0))

    def _delete_subscr(self, argument: int, value: Any) -> None:
        self._perform(operator.delitem, 2)

    def _binary_slice(self, argument: int, value: Any) -> None:
        self._apply(slice, 2)
        self._apply(operator.getitem, 2)

    def _store_slice(self, argument: int, value: Any) -> None:
        self._apply(slice, 2)
        self._store_subscr(argument, value)

    def _call_intrinsic_1(self, argument: int, value: Any) -> None:
        name = self.source[self.index].argrepr
        if name in opcodes.INTRINSICS:
            self._apply(opcodes.INTRINSICS[name], 1)
        elif name != "INTRINSIC_STOPITERATION_ERROR":
            raise Undecodable(f"uses the instruction {name}")

    def _build_map(self, argument: int, value: Any) -> None:
        self._apply(semantics.build_dict, 2 * argument)

    def _build_const_key_map(self, argument: int, value: Any) -> None:
        self._apply(semantics.build_dict_from_keys, argument + 1)

    def _unpack_sequence(self, argument: int, value: Any) -> None:
        self._apply(semantics.unpack, 1, argument)
        self._emit(Operation.SPREAD, argument)

    def _unpack_ex(self, argument: int, value: Any) -> None:
        self._apply(semantics.unpack_with_star, 1, argument & 255, argument >> 8)
        self._emit(Operation.SPREAD, (argument & 255) + 1 + (argument >> 8))

    def _convert_value(self, argument: int, value: Any) -> None:
        self._apply(opcodes.CONVERSIONS[argument], 1)

    def _format_value(self, argument: int, value: Any) -> None:
        size = 2 if argument & 4 else 1
        if argument & 3:
            self._emit(Operation.SWAP, size)
            self._convert_value(argument & 3, value)
            self._emit(Operation.SWAP, size)
        self._apply(format, size)

    # Functions and calls

    def _make_function(self, flags: int, value: Any) -> None:
        """Since 3.13 the parts are set one by one, but a closure cannot be set afterwards."""
        parts = [name for flag, name in opcodes.FUNCTION_PARTS.items() if flags & flag]
        for later in self.source[self.index + 1 : self.index + 6]:
            if later.opname != "SET_FUNCTION_ATTRIBUTE":
                break
            parts.insert(0, opcodes.FUNCTION_PARTS[later.arg or 0])
        self._emit(Operation.GLOBALS)
        self._apply(semantics.define_function, len(parts) + 2, tuple(parts))

    def _set_function_attribute(self, argument: int, value: Any) -> None:
        """Already done by `_make_function`."""

    def _call(self, count: int, value: Any) -> None:
        before = self._before()
        if count == 0 and before.opname == "LOAD_GLOBAL":
            if before.argval in ("vars", "dir"):
                raise Undecodable(f"uses {before.argval}()")
            if before.argval == "super":
                count = self._implicit_super_arguments()
        if count == 0 and VERSION >= (3, 15) and self._starts_generator_expression():
            self._apply(iter, 1)  # see `_get_iter`
        names = self.code.co_consts[before.arg or 0] if before.opname == "KW_NAMES" else ()
        self._emit(Operation.CALL, (count, names))

    def _starts_generator_expression(self) -> bool:
        """Its iterable is where a plain call has `NULL`. A decorator's call is on another line."""
        here = self.source[self.index].positions
        return self.output[-1].argument is not NULL and here in self._generator_expressions

    @functools.cached_property
    def _generator_expressions(self) -> set[Any]:
        loads = (i for i in self.source if type(i.argval) is types.CodeType)
        return {i.positions for i in loads if i.argval.co_name == "<genexpr>"}

    def _implicit_super_arguments(self) -> int:
        if "__class__" not in self.code.co_freevars or not self.code.co_argcount:
            raise Undecodable("uses super() outside a method")
        self._load_deref(self.names.index("__class__"), "__class__")
        if self.names[0] in self.code.co_cellvars:
            self._load_deref(0, self.names[0])
        else:
            self._emit(Operation.LOAD, 0)
        return 2

    def _call_kw(self, count: int, value: Any) -> None:
        self._emit(Operation.POP)
        self._emit(Operation.CALL, (count, self._before().argval))

    def _call_function_ex(self, argument: int, value: Any) -> None:
        self._apply(semantics.call_unpacked, 4 if argument & 1 or VERSION >= (3, 14) else 3)

    # Loops and generators

    def _advance(self, target: int, pushes_value: bool) -> None:
        """Since 3.12 the instructions at the target remove the iterator."""
        self.output[-1].target = target
        old = VERSION < (3, 12)
        self.output[-1].exhaustion = Exhaustion(int(old), pushes_value or not old)

    def _get_iter(self, argument: int, value: Any) -> None:
        if self.source[self.index + 1].opname == "RETURN_GENERATOR":
            # CPython runs this when the generator is made, and we run nothing until it is resumed.
            # So its maker has called `iter`, and the first message must come back to the top.
            self._emit(Operation.SWAP, 2)
            self._emit(Operation.CONSTANT, NULL)
            self._emit(Operation.SWAP, 2)
            return
        self._apply(iter, 1)
        if _ITERATOR_SLOTS == 2:
            self._emit(Operation.CONSTANT, NULL)

    def _pop_iter(self, argument: int, value: Any) -> None:
        for _ in range(_ITERATOR_SLOTS):
            self._emit(Operation.POP)

    def _for_iter(self, argument: int, target: int) -> None:
        self._emit(Operation.COPY, _ITERATOR_SLOTS)
        self._apply(next, 1)
        self._advance(target, False)

    def _end_for(self, argument: int, value: Any) -> None:
        for _ in range(2 if VERSION == (3, 12) else 1):
            self._emit(Operation.POP)

    def _send(self, argument: int, target: int) -> None:
        self._emit(Operation.COPY, _ITERATOR_SLOTS + 1)
        self._apply(semantics.delegate, 2, order=(1, 0))
        self._advance(target, True)

    def _end_send(self, argument: int, value: Any) -> None:
        self._emit(Operation.SWAP, _ITERATOR_SLOTS + 1)
        self._pop_iter(argument, value)

    def _yield_value(self, argument: int, value: Any) -> None:
        if self._before().opname == "SEND":  # which passes a thrown exception on
            self.handler = self.output[-1].handler
            self._emit(Operation.YIELD)
        else:
            self._emit(Operation.YIELD)
            self._emit(Operation.RECEIVE)

    def _cleanup_throw(self, argument: int, value: Any) -> None:
        self._emit(Operation.RAISE, False)

    # Exceptions and context managers

    def _raise_varargs(self, count: int, value: Any) -> None:
        if count == 0:
            self._emit(Operation.HANDLED)
        self._apply(semantics.as_exception if count else semantics.reraised, max(count, 1))
        self._emit(Operation.RAISE, count > 0)

    def _reraise(self, argument: int, value: Any) -> None:
        self._emit(Operation.RAISE, False)

    def _check_exc_match(self, argument: int, value: Any) -> None:
        self._emit(Operation.COPY, 2)
        self._apply(semantics.exception_matches, 2, order=(1, 0))

    def _before_with(self, argument: int, value: Any) -> None:
        self._emit(Operation.COPY, 1)
        self._apply(semantics.context_method, 1, "__exit__")
        self._emit(Operation.SWAP, 2)
        self._load_special(0, value)
        self._emit(Operation.CALL, (0, ()))

    def _load_special(self, argument: int, value: Any) -> None:
        self._apply(semantics.context_method, 1, ("__enter__", "__exit__")[argument])
        self._emit(Operation.CONSTANT, NULL)

    def _with_except_start(self, argument: int, value: Any) -> None:
        self._emit(Operation.COPY, 4 if VERSION < (3, 14) else 5)
        self._emit(Operation.COPY, 2)
        self._apply(semantics.exit_context, 2)

    # Pattern matching

    def _get_len(self, argument: int, value: Any) -> None:
        self._emit(Operation.COPY, 1)
        self._apply(len, 1)

    def _match_mapping(self, argument: int, value: Any) -> None:
        self._emit(Operation.COPY, 1)
        self._apply(semantics.has_flag, 1, semantics.MAPPING_FLAG)

    def _match_sequence(self, argument: int, value: Any) -> None:
        self._emit(Operation.COPY, 1)
        self._apply(semantics.has_flag, 1, semantics.SEQUENCE_FLAG)

    def _match_keys(self, argument: int, value: Any) -> None:
        self._emit(Operation.COPY, 2)
        self._emit(Operation.COPY, 2)
        self._apply(semantics.match_keys, 2)

    def _match_class(self, argument: int, value: Any) -> None:
        self._apply(semantics.match_class, 3, argument)
