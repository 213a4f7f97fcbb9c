"""The sizes that one stored trace is valid for, and its expressions in them.

Expressions are stored in Python's syntax. They are parsed into number proxies and never run, so
all code that is run has been printed from proxies.
"""

from __future__ import annotations

import ast
import functools
import math
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

from thunder_like.exporting import constants
from thunder_like.exporting.signature import Argument
from thunder_like.ir import Names, NumberProxy
from thunder_like.ir.numbers import (
    FUNCTIONS,
    Environment,
    apply,
    current,
    maximum,
    minimum,
    specialize,
)
from thunder_like.ir.numbers.values import is_integer
from thunder_like.ir.printing import Listing, tuple_text

LEAST_SYMBOLIC = 2  # sizes of 0 and 1 change what operators mean, so they are always constants
_LONGEST_EXPRESSION = 10_000
_ARITHMETIC: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul,
    ast.Div: operator.truediv, ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod,
    ast.Pow: operator.pow,
}  # fmt: skip
_BITWISE = {ast.BitAnd: "&", ast.BitOr: "|", ast.BitXor: "^", ast.LShift: "<<", ast.RShift: ">>"}
_COMPARISONS: dict[type, Callable[..., Any]] = {
    ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le,
    ast.Gt: operator.gt, ast.GtE: operator.ge,
}  # fmt: skip


class Sizes:
    """Given `leaves` that fit, the compiler takes its hints from them and not from the file."""

    def __init__(
        self, variant: dict[str, Any], arguments: Sequence[Argument], leaves: Sequence[Any] = ()
    ) -> None:
        self.names, self._environment = Names(), Environment()
        self.names.reserve("prologue")
        self._arguments = arguments
        self.argument_names = [self.names.like(argument.path) for argument in arguments]
        self._variables: dict[str, NumberProxy] = {}
        self._places: dict[NumberProxy, tuple[int, int | None]] = {}
        self._parsed: dict[str, Any] = {}

        def variable(name: str, position: int, dim: int | None) -> NumberProxy:
            hint = constants.decode(variant["hints"][name])
            if leaves:
                hint = leaves[position] if dim is None else leaves[position].size(dim)
            if arguments[position].dtype is float:
                made: NumberProxy = self._environment.float(self.names.like(name), float(hint))
            else:
                lower = -math.inf if dim is None else LEAST_SYMBOLIC
                made = self._environment.integer(self.names.like(name), int(hint), lower)
            self._variables[name], self._places[made] = made, (position, dim)
            return made

        # For a tensor its shape, and for a number its variable.
        self.shapes: list[Any] = [
            variable(shape, position, None)
            if argument.device is None
            else [n if type(n) is int else variable(n, position, d) for d, n in enumerate(shape)]
            for position, (argument, shape) in enumerate(
                zip(arguments, variant["shapes"], strict=True)
            )
        ]
        for condition in variant["conditions"]:
            if not self._assume(_syntax_tree(condition)):
                raise ValueError(f"the condition {condition} does not hold for its own example")

    @property
    def variables(self) -> list[NumberProxy]:
        return list(self._places)

    def parse(self, expression: int | str) -> Any:
        if type(expression) is int:
            return expression
        assert isinstance(expression, str)
        if expression not in self._parsed:
            self._parsed[expression] = current(self._evaluate(_syntax_tree(expression)))
        return self._parsed[expression]

    def prologue(self) -> Listing:
        """From the leaves of a call to the variables' values, or to None if they do not fit.

        It also checks what the compiler has assumed by now.
        """
        names, lines = self.argument_names, []
        for name, shape in zip(names, self.shapes, strict=True):
            if type(shape) is list:
                lines.append(f"if {name}.ndim != {len(shape)}: return None")
        for variable, (position, dim) in self._places.items():
            lines.append(f"{variable} = {_reading(names[position], dim)}")
        lines += [f"if not ({condition}): return None" for condition in self._conditions()]
        text = [
            f"def prologue({', '.join(names)}):",
            "    try:",
            *(f"        {line}" for line in lines),
            f"        return {tuple_text([x.name for x in self._places])}",
            "    except (ArithmeticError, ValueError):",
            "        return None\n",
        ]
        return Listing("prologue", "\n".join(text), {"math": math})

    def distance(self, leaves: Sequence[Any]) -> tuple[int, int]:
        """How badly the leaves fit. A variant for a size of 1 says little about any other size."""
        mistaken = sum(
            (type(size) is int and size == 1) != (given == 1)
            for shape, leaf in zip(self.shapes, leaves, strict=True)
            if type(shape) is list
            for size, given in zip(shape, leaf.shape, strict=False)
        )
        return mistaken, len(self.complaints(leaves))

    def complaints(self, leaves: Sequence[Any]) -> list[str]:
        """One sentence for each thing that is wrong with the sizes."""
        paths = [argument.path for argument in self._arguments]
        wrong_ranks = [
            f"{path} has the shape {list(leaf.shape)}, but {len(shape)} dimensions were expected"
            for path, shape, leaf in zip(paths, self.shapes, leaves, strict=True)
            if type(shape) is list and leaf.ndim != len(shape)
        ]
        if wrong_ranks:
            return wrong_ranks
        scope = dict(zip(self.argument_names, leaves, strict=True))
        words = {name: (path, i) for i, (name, path) in enumerate(zip(scope, paths, strict=True))}
        for variable, (position, dim) in self._places.items():
            leaf = leaves[position]
            scope[variable.name] = leaf if dim is None else leaf.size(dim)
            words[variable.name] = _reading(paths[position], dim), position
        failed = [x for x in self._conditions() if not _holds(x, scope)]
        # If a size must be 3, it is of no help to hear that it must be 2 or more.
        failed.sort(key=lambda condition: condition.endswith(f">= {LEAST_SYMBOLIC}"))
        return [self._complaint(condition, words, leaves) for condition in failed]

    def _complaint(self, condition: str, words: dict[str, Any], leaves: Sequence[Any]) -> str:
        facts: dict[str, None] = {}

        def spell(word: re.Match[str]) -> str:
            if word[0] not in words:
                return word[0]
            text, position = words[word[0]]
            leaf, (path, _, device) = leaves[position], self._arguments[position]
            fact = f"{path} has the shape {list(leaf.shape)}" if device else f"{path} is {leaf}"
            facts[fact] = None
            return str(text)

        needed = re.sub(r"(?<![.\w])\w+", spell, condition)
        return f"{' and '.join(facts)}, but {needed} was expected"

    def _conditions(self) -> list[str]:
        conditions = [
            f"{name}.size({dim}) == {size}" if type(size) is int else f"{size} >= {LEAST_SYMBOLIC}"
            for name, shape in zip(self.argument_names, self.shapes, strict=True)
            for dim, size in enumerate(shape if type(shape) is list else ())
        ]
        return [*conditions, *self._environment.guards]

    def _assume(self, node: ast.expr) -> bool:
        """Asking a question of proxies is what makes its answer known, and guarded."""
        match node:
            case ast.UnaryOp(ast.Not(), operand):
                return not self._assume(operand)
            case ast.Compare(ast.Call(ast.Name("type"), [operand]), [ast.Is()], [ast.Name()]):
                self._evaluate(operand)
                return True
            case ast.Compare(ast.Call(ast.Attribute(operand, "hex")), _, [ast.Constant(digits)]):
                return bool(specialize(self._evaluate(operand)).hex() == digits)
            case ast.Compare(left, [relation], [right]) if type(relation) in _COMPARISONS:
                return bool(_COMPARISONS[type(relation)](*map(self._evaluate, (left, right))))
        raise ValueError(f"{ast.unparse(node)} is not a condition on sizes")

    def _evaluate(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(int() | float() as number):
                return number
            case ast.Name(name) if name in self._variables:
                return self._variables[name]
            case ast.Attribute(ast.Name("math"), "inf" | "nan" as name):
                return float(name)
            case ast.UnaryOp(ast.USub(), operand):
                return -self._evaluate(operand)
            case ast.BinOp(left, kind, right) if type(kind) in _ARITHMETIC:
                return _ARITHMETIC[type(kind)](self._evaluate(left), self._evaluate(right))
            case ast.BinOp(left, kind, right) if type(kind) in _BITWISE:
                return apply(_BITWISE[type(kind)], self._evaluate(left), self._evaluate(right))
            case ast.Call(function, args, []) if (name := ast.unparse(function)) in FUNCTIONS:
                operands = [self._evaluate(argument) for argument in args]
                if name in ("min", "max") and all(map(is_integer, operands)):
                    return functools.reduce(minimum if name == "min" else maximum, operands)
                return abs(*operands) if name == "abs" else apply(name, *operands)
        raise ValueError(f"{ast.unparse(node)} is not an expression in sizes")


def _syntax_tree(text: str) -> ast.expr:
    if len(text) > _LONGEST_EXPRESSION:
        raise ValueError(f"an expression has {len(text)} characters")
    try:
        return ast.parse(text, mode="eval").body
    except (SyntaxError, MemoryError):  # the second is how the parser says "too deep"
        raise ValueError(f"{text!r} is not an expression") from None


def _reading(name: str, dim: int | None) -> str:
    return name if dim is None else f"{name}.size({dim})"


def _holds(condition: str, scope: dict[str, Any]) -> bool:
    try:
        return bool(eval(condition, {"math": math}, scope))
    except (ArithmeticError, TypeError, ValueError):
        return False
