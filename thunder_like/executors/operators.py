"""An executor that runs single operators, or patterns of them, with its user's kernels."""

import functools
import inspect
import itertools
import re
import warnings
from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from typing import Any, NoReturn, TypeVar

import torch

from thunder_like import torch_internals
from thunder_like.executors.base import Context, Executor
from thunder_like.executors.patterns import Pattern
from thunder_like.executors.supervision import unshared
from thunder_like.ir import BoundSymbol, Names, Symbol, Tag, TensorProxy, Trace, builder, building
from thunder_like.ir.proxies import leaves, map_leaves
from thunder_like.ops.layouts import dense_strides
from thunder_like.ops.recording import foreign
from thunder_like.ops.registry import symbol_for
from thunder_like.transforms.autodiff.pullback import pull_back
from thunder_like.transforms.rewrite import Producers, rewrite

Kernel = TypeVar("Kernel", bound=Callable[..., Any])


def _run_expect(x: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype, name: str) -> None:
    if x.shape != shape or x.dtype != dtype:
        _fail(name, TypeError(f"it gave {x.dtype} {list(x.shape)}, not {dtype} {list(shape)}"))


def _fail(name: str, error: Exception) -> NoReturn:
    """A forward that raises runs again natively, which would hide the error."""
    warnings.warn(f"the kernel {name} raised {error!r}", stacklevel=1)
    raise error


_expect = replace(foreign.expect, name="expect", function=_run_expect)


class OperatorExecutor(Executor):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._claims: list[_Claim] = []
        # What each `claim` was given, from which `minify` writes the same calls.
        self.declared: list[tuple[Any, Any, dict[str, Any]]] = []

    def claim(
        self,
        target: Callable[..., Any],
        *,
        checker: Callable[..., bool] | None = None,
        gradient: Callable[..., Any] | None = None,
        example: Sequence[torch.Tensor] | None = None,
    ) -> Callable[[Kernel], Kernel]:
        """A decorator for the kernel that is to compute `target`, on the same arguments.

        Args:
            target: An operator such as `torch.ops.aten.gelu.default`, or a pattern, which is any
                function from tensors to one tensor.
            checker: Takes those arguments, with proxies for tensors, and says whether to claim.
            gradient: Takes the result's gradient and then those arguments, and returns the
                gradients of the leading ones. Without it, the gradient is that of `target`.
            example: Tensors that a pattern can be recorded on. By default they are matrices.
        """

        def register(kernel: Kernel) -> Kernel:
            self._claims.append(_Claim(self.name, target, kernel, checker, gradient, example))
            options = {"checker": checker, "gradient": gradient, "example": example}
            self.declared.append((target, kernel, options))
            return kernel

        return register

    def before_grad(self, trace: Trace, context: Context) -> Trace:
        def gather(line: BoundSymbol, producers: Producers) -> Any:
            results = (claim.gather(line, producers) for claim in self._claims)
            return next((result for result in results if result is not None), None)

        if all(claim.gathered is None for claim in self._claims):
            return trace
        return rewrite(trace, f"With the patterns of {self.name}", gather)

    def implement(self, line: BoundSymbol) -> Symbol | None:
        return next(filter(None, (claim.implement(line) for claim in self._claims)), None)

    def after_claim(self, trace: Trace) -> Trace:
        """Generated kernels trust the shapes in a trace, and would read out of bounds."""
        with building(trace.names) as built:
            for line in trace.lines:
                is_own = line.executor == self.name
                built.lines.append(replace(line, check_layout=True) if is_own else line)
                for x in line.outputs if is_own else ():
                    built.follow(line)
                    _expect(x, x.shape, x.dtype, line.symbol.name)
        return trace.derive(trace.stage, built.lines)


class _Claim:
    def __init__(
        self, owner: str, target: Any, kernel: Any, checker: Any, gradient: Any, example: Any
    ) -> None:
        self._checker = checker or (lambda *args, **kwargs: True)
        self._kernel = _symbol(owner, kernel)
        self._backward = gradient and _symbol(owner, gradient, _gradients)
        self._operator: Symbol | None = None
        self._pattern: Pattern | None = None
        self._spell_out: Callable[..., Any]
        if isinstance(target, torch_internals.OpOverloadPacket):
            names = ", ".join(f"{target}.{overload}" for overload in target.overloads())
            raise TypeError(f"choose one overload of the operator: {names}")
        if isinstance(target, torch_internals.OpOverload):
            self._operator = self._spell_out = _claimable(target, gradient is not None)
        else:
            example = example or [torch.ones(2, 2, device="cpu")] * _arity(kernel)
            self._pattern = Pattern(target, example)
            self._spell_out = self._pattern.spell_out
        # It stands for the target until it is claimed. A differentiable backward runs it as it is.
        self.gathered = None
        if gradient is not None or self._pattern is not None:
            rule = self._own_gradient if gradient else self._derived_gradient
            tags = self._operator.tags & Tag.MAY_RAISE if self._operator else Tag.MAY_RAISE
            name = self._kernel.name
            self.gathered = Symbol(name, target, self._infer, self._spell_out, rule, tags)

    def gather(self, line: BoundSymbol, producers: Producers) -> Any:
        if self.gathered is None:
            return None
        if self._pattern is None:
            is_claimed = line.symbol is self._operator and self._checker(*line.args, **line.kwargs)
            return self.gathered(*line.args, **line.kwargs) if is_claimed else None
        operands = self._pattern.operands(line, producers)
        if operands is None or not self._checker(*operands):
            return None
        old, new = self._pattern.result_of(line), self.gathered(*operands)
        if len(line.outputs) > 1:
            builder().lines.append(line)  # for whatever reads its other results
        return map_leaves(lambda x: new if x is old else x, line.output)

    def implement(self, line: BoundSymbol) -> Symbol | None:
        if line.symbol is self._backward:
            return line.symbol
        is_claimed = line.symbol is self._operator and self._checker(*line.args, **line.kwargs)
        return self._kernel if is_claimed or line.symbol is self.gathered else None

    def _infer(self, *args: Any, **kwargs: Any) -> Any:
        with building(Names()):
            result = self._spell_out(*args, **kwargs)
        return result.fresh(strides=dense_strides(result))

    def _derived_gradient(
        self, needs: Container[TensorProxy], cotangent: TensorProxy, output: Any, *operands: Any
    ) -> Any:
        lines, wanted = builder().lines, [x for x in dict.fromkeys(operands) if x in needs]
        start, result = len(lines), self._spell_out(*operands)
        found = pull_back(lines[start:], [(result, cotangent)], wanted)
        gradients = dict(zip(wanted, found, strict=True))
        return tuple([gradients.pop(x, None) for x in operands])

    def _own_gradient(
        self, needs: Container[TensorProxy], cotangent: Any, output: Any, *args: Any, **kwargs: Any
    ) -> Any:
        found = tuple(x.fresh() if type(x) is TensorProxy and x in needs else None for x in args)
        builder().add(BoundSymbol(self._backward, (cotangent, *args), kwargs, found))
        return found


def _claimable(operator: Any, has_gradient: bool) -> Symbol:
    schema = torch_internals.schema(operator)
    if operator.is_view or schema.is_mutable:
        raise ValueError(f"{operator} returns a view or writes: claim its functional form")
    if torch_internals.has_kernel(operator, "CompositeImplicitAutograd"):
        raise ValueError(f"{operator} is recorded as other operators: claim it as a pattern")
    symbol = symbol_for(operator)
    is_plain = [str(result.type) for result in schema.returns] == ["Tensor"]
    is_plain &= not any("List[Tensor]" in str(argument.type) for argument in schema.arguments)
    if has_gradient and (not is_plain or symbol.tags & Tag.RANDOM):
        raise ValueError(
            f"a gradient needs one result, no lists and no randomness, unlike {operator}"
        )
    return symbol


def _arity(kernel: Callable[..., Any]) -> int:
    parameters = inspect.signature(kernel).parameters.values()
    return sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)


def _symbol(owner: str, kernel: Callable[..., Any], adapter: Any = None) -> Symbol:
    name = "_".join([owner, *re.findall("[A-Za-z0-9]+", getattr(kernel, "__name__", "kernel"))])
    function = functools.partial(adapter, kernel) if adapter else kernel
    return Symbol(name, functools.partial(_run, name, function))


def _gradients(kernel: Any, cotangent: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """One result for each argument. Traces have no absent gradients, so those become zeros."""
    found = kernel(cotangent, *args, **kwargs)
    found = found if isinstance(found, tuple | list) else (found,)
    return tuple(
        torch.zeros_like(x) if gradient is None and torch.is_tensor(x) else gradient
        for x, gradient in itertools.zip_longest(args, found)
    )


def _run(name: str, kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        result = kernel(*args, **kwargs)
    except Exception as error:
        _fail(name, error)
    owned = iter(unshared(leaves(result), leaves((args, kwargs))))
    return map_leaves(lambda leaf: next(owned), result)
