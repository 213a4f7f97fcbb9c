"""The opcodes of CPython 3.11 to 3.15 that translate without further thought."""

import builtins
import operator
from collections.abc import Callable
from typing import Any

from thunder_like.interpreter import semantics
from thunder_like.interpreter.instructions import NULL, Operation

_ARITHMETIC = (
    "add", "and_", "floordiv", "lshift", "matmul", "mul", "mod", "or_", "pow", "rshift", "sub",
    "truediv", "xor",
)  # fmt: skip
BINARY = [
    *(getattr(operator, name) for name in _ARITHMETIC),
    *(getattr(operator, f"i{name.rstrip('_')}") for name in _ARITHMETIC),
    operator.getitem,
]
COMPARISONS = {
    "<": operator.lt, "<=": operator.le, "==": operator.eq,
    "!=": operator.ne, ">": operator.gt, ">=": operator.ge,
}  # fmt: skip
CONVERSIONS = (None, str, repr, ascii)
COMMON_CONSTANTS = (
    AssertionError, NotImplementedError, tuple, all, any, list, set, None, "", True, False, -1,
)  # fmt: skip
FUNCTION_PARTS = {1: "defaults", 2: "kwdefaults", 4: "annotations", 8: "closure", 16: "annotate"}
INTRINSICS = {"INTRINSIC_UNARY_POSITIVE": operator.pos, "INTRINSIC_LIST_TO_TUPLE": tuple}

IGNORED = {"NOP", "RESUME", "PRECALL", "EXTENDED_ARG", "COPY_FREE_VARS", "NOT_TAKEN", "KW_NAMES"}
# Opcodes that are one operation with the same argument.
RENAMED = {
    **dict.fromkeys(["LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_FAST_BORROW"], Operation.LOAD),
    "POP_TOP": Operation.POP,
    "LOAD_CLOSURE": Operation.LOAD,
    "LOAD_FAST_AND_CLEAR": Operation.TAKE,
    "STORE_FAST": Operation.STORE,
    "COPY": Operation.COPY,
    "SWAP": Operation.SWAP,
    "LOAD_SMALL_INT": Operation.CONSTANT,
    "RETURN_VALUE": Operation.RETURN,
    "RETURN_GENERATOR": Operation.RECEIVE,
    "PUSH_EXC_INFO": Operation.BEGIN_HANDLER,
    "POP_EXCEPT": Operation.END_HANDLER,
}
PAIRS = {
    "LOAD_FAST_LOAD_FAST": (Operation.LOAD, Operation.LOAD),
    "LOAD_FAST_BORROW_LOAD_FAST_BORROW": (Operation.LOAD, Operation.LOAD),
    "STORE_FAST_LOAD_FAST": (Operation.STORE, Operation.LOAD),
    "STORE_FAST_STORE_FAST": (Operation.STORE, Operation.STORE),
}
CONSTANTS = {
    "PUSH_NULL": NULL,
    "LOAD_ASSERTION_ERROR": AssertionError,
    "LOAD_BUILD_CLASS": builtins.__build_class__,
}
# Opcodes that call a function on so many values, or on as many as their argument says.
APPLIED: dict[str, tuple[Callable[..., Any], int | None]] = {
    "UNARY_POSITIVE": (operator.pos, 1),
    "UNARY_NEGATIVE": (operator.neg, 1),
    "UNARY_INVERT": (operator.invert, 1),
    "TO_BOOL": (operator.truth, 1),
    "BINARY_SUBSCR": (operator.getitem, 2),
    "GET_YIELD_FROM_ITER": (iter, 1),
    "LIST_TO_TUPLE": (tuple, 1),
    "FORMAT_SIMPLE": (format, 1),
    "FORMAT_WITH_SPEC": (format, 2),
    "BUILD_TUPLE": (semantics.build_tuple, None),
    "BUILD_LIST": (semantics.build_list, None),
    "BUILD_SET": (semantics.build_set, None),
    "BUILD_STRING": (semantics.build_string, None),
    "BUILD_SLICE": (slice, None),
}
# Opcodes that add to the container that lies as deep as their argument says.
ADDING: dict[str, tuple[Callable[..., Any], int]] = {
    "LIST_APPEND": (list.append, 1),
    "LIST_EXTEND": (list.extend, 1),
    "SET_ADD": (set.add, 1),
    "SET_UPDATE": (set.update, 1),
    "MAP_ADD": (dict.__setitem__, 2),
    "DICT_UPDATE": (semantics.update_dict, 1),
    "DICT_MERGE": (semantics.merge_keywords, 1),
}
