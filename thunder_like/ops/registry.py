"""One `Symbol` for each torch operator, and the way to give an operator rules of our own.

`aten.add.Tensor` and `aten.relu.default` are symbols. An operator with no rule takes its shapes
from torch's meta kernel and its gradient from torch's derivative formula, and is never fused.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from thunder_like import private_names, torch_internals
from thunder_like.ir import BoundSymbol, Symbol, Tag
from thunder_like.ops.inference import infer_pointwise, infer_with_meta_kernel

Rule = TypeVar("Rule", bound=Callable[..., Any])
# Rules for other libraries' operators, by name, since those may be defined at any time.
FOREIGN_GRADIENTS: dict[str, Callable[..., Any]] = {}


@functools.cache
def symbol_for(operator: Any) -> Symbol:
    schema = torch_internals.schema(operator)
    name = str(operator).removesuffix(".default")
    tags = Tag.MAY_RAISE
    infer: Callable[..., Any] = infer_with_meta_kernel
    if operator.is_view:
        tags = Tag.VIEW | Tag.EXACT_LAYOUT
    elif torch.Tag.nondeterministic_seeded in operator.tags:
        tags |= Tag.RANDOM
    elif torch.Tag.pointwise in operator.tags and name.startswith("aten.") and name != "aten.equal":
        tags, infer = Tag.POINTWISE, infer_pointwise
    if not schema.returns:
        tags |= Tag.EFFECT
    if operator.namespace != "aten":
        name = f"torch.ops.{operator}"
        if schema.returns and not operator.is_view:
            tags |= Tag.RANDOM  # nothing says that two calls give the same result
    function = torch_internals.fast_callable(operator)
    infer, rule = functools.partial(infer, operator), FOREIGN_GRADIENTS.get(name)
    return Symbol(name, function, infer, gradient=rule, tags=tags, operator=operator)


class _Overloads:
    def __init__(self, name: str) -> None:
        if name.startswith("_") and not name.endswith("__"):
            self._packet = private_names.find(f"ops.aten.{name}", f"its rules for `{name}`")
        else:
            self._packet = getattr(torch.ops.aten, name)

    def __getattr__(self, overload: str) -> Symbol:
        symbol = vars(self)[overload] = symbol_for(getattr(self._packet, overload))
        return symbol


class _Aten:
    def __getattr__(self, name: str) -> _Overloads:
        overloads = vars(self)[name] = _Overloads(name)
        return overloads


aten = _Aten()


def shape_rule(
    *symbols: Symbol, tags: Tag = Tag.NONE, run: Callable[..., Any] | None = None
) -> Callable[[Rule], Rule]:
    """Give operators a shape rule, and replace their tags.

    A rule must raise, with any exception, wherever eager would and a decomposition would not:
    the call then runs natively and raises eager's error. It may return NotImplemented to defer to
    the meta kernel. `run` is a quicker binding with the same signature, such as `torch.mm`.
    """

    def register(rule: Rule) -> Rule:
        for symbol in symbols:
            symbol.infer = functools.partial(_infer, rule, symbol.operator)
            symbol.tags = tags
            symbol.function = run or symbol.function
        return rule

    return register


def _infer(rule: Callable[..., Any], operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = rule(*args, **kwargs)
    return infer_with_meta_kernel(operator, *args, **kwargs) if result is NotImplemented else result


def decomposition(*symbols: Symbol) -> Callable[[Rule], Rule]:
    """Say how operators are made of prims or of other decomposable operators.

    It runs after the guards are written: see Note [Comparing numbers]. It returns NotImplemented
    for arguments that it does not cover. Results are converted to the operator's dtypes for it.
    """

    def register(rule: Rule) -> Rule:
        for symbol in symbols:
            symbol.decompose = rule
        return rule

    return register


def gradient(*symbols: Symbol) -> Callable[[Rule], Rule]:
    """Replace torch's derivative formula with `rule(needs, cotangent, output, *args, **kwargs)`.

    `needs` is the set of tensors whose gradients are wanted, and `cotangent` is laid out like
    `output`, with None where one is absent. The rule calls symbols, and returns the gradients of
    the leading arguments as a tuple, with None for no gradient, or NotImplemented. Each is then
    summed to its argument's shape and converted to its dtype.
    """

    def register(rule: Rule) -> Rule:
        for symbol in symbols:
            symbol.gradient = rule
        return rule

    return register


EXPANSIONS: dict[Any, Callable[..., Any]] = {}


def expansion(*symbols: Symbol) -> Callable[[Rule], Rule]:
    """Record operators as the torch calls that a rule makes, unless it returns NotImplemented.

    The rule sees what eager's kernel would: tensors, and `SymInt`s for symbolic sizes.
    """

    def register(rule: Rule) -> Rule:
        EXPANSIONS.update({symbol.operator: rule for symbol in symbols})
        return rule

    return register


# Torch functions that would fix symbolic sizes or skip a check, and what is called instead.
SUBSTITUTES: dict[Any, Callable[..., Any]] = {}
# Torch's Python functions that capture steps through, so that their own calls meet those
# substitutes: always, or when they are given a symbolic number.
OPENED: set[Any] = set()
OPENED_FOR_NUMBERS: set[Any] = set()


def named_arguments(line: BoundSymbol) -> dict[str, Any]:
    """A torch operator's arguments by their names in its schema, with the defaults filled in."""
    return dict(bind(line.symbol.operator, line.args, line.kwargs))


def bind(operator: Any, args: Any, kwargs: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for position, parameter in enumerate(torch_internals.schema(operator).arguments):
        given = position < len(args)
        yield (
            parameter.name,
            args[position] if given else kwargs.get(parameter.name, parameter.default_value),
        )


def overloads(name: str, *names: str) -> list[Symbol]:
    return [getattr(getattr(aten, name), overload) for overload in names or ("default",)]
