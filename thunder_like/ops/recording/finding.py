"""Records the operators whose results depend on values: see Note [Found numbers]."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from thunder_like.ir import (
    BoundSymbol,
    NumberProxy,
    Obstacle,
    Symbol,
    TensorProxy,
    Unsupported,
    builder,
)
from thunder_like.ir.numbers import Environment, bounds
from thunder_like.ir.proxies import leaves, map_leaves, proxies_in
from thunder_like.ir.strides import dimension_order, strides_in_order
from thunder_like.ops import finding, structure
from thunder_like.ops.recording.aliasing import tracking
from thunder_like.ops.recording.examples import Examples
from thunder_like.ops.recording.wrappers import resolve, wrap
from thunder_like.ops.registry import aten, bind
from thunder_like.ops.symbolic import to_torch

_ops = torch.ops.aten
MOST_VALUES = 256  # of one tensor, which each become a variable


class Finder:
    """Makes the lines that define found numbers."""

    def __init__(self, environment: Environment, before_finding: Callable[[], None]) -> None:
        self.examples = Examples()
        self._environment, self._before_finding = environment, before_finding
        self._has_differed = False

    def record(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """NotImplemented for an operator or arguments that it does not cover."""
        given = dict(bind(operator, args, kwargs))
        x, *rest = map_leaves(resolve, [*given.values()])
        if operator is aten._local_scalar_dense.default.operator:
            return to_torch(self.values(x)[0])
        if operator is _ops.nonzero.default and x.ndim:

            def positions(count: Any) -> list[TensorProxy]:
                return [x.fresh((count, x.ndim), torch.int64, (1, count))]

            return self._sized(finding.nonzero, (x,), positions, x.numel)[0]
        if operator in finding.ANSWERING:
            return self._answer(operator, *map_leaves(resolve, (args, kwargs)))
        is_flat_unique = "return_counts" in given and given.get("dim") is None and x.ndim
        if operator in finding.SHAPED and not is_flat_unique:
            return self._shaped(operator, given, *map_leaves(resolve, (args, kwargs)))
        if builder().tracked and any(getattr(n, "requires_grad", False) for n in given.values()):
            return NotImplemented  # eager's result has a history, which raises
        if operator in finding.VECTORS:
            arguments = (x, *rest) if operator is _ops.bincount.default else (x,)
            return self._sized(finding.VECTORS[operator], arguments, None, math.inf)[0]
        return self._unique(x, given) if is_flat_unique else NotImplemented

    def values(self, x: TensorProxy) -> list[NumberProxy]:
        """All of a tensor's elements, in one list."""
        is_real = x.dtype not in (torch.bool, torch.uint64) and not x.dtype.is_complex
        if not (is_real and type(x.numel) is int and x.numel <= MOST_VALUES):
            raise Unsupported("Python needs a tensor's values", Obstacle.VALUE)
        numbers = [*map(self._variable, self._example(finding.values, (x,)))]
        self._add(finding.values, (x,), numbers)
        return numbers

    def _answer(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Two tensors are assumed to be as equal as they are now."""
        answer = self.examples.result_of(operator, args, kwargs)
        if answer is None or (self._has_differed and not answer):
            return NotImplemented  # or a loop that waits for convergence would be unrolled
        self._has_differed |= not answer
        self._before_finding()
        with tracking(False):
            line = BoundSymbol(finding.ANSWERING[operator], args, {**kwargs, "answer": answer}, ())
            builder().add(line)
        return answer

    def _shaped(self, operator: Any, given: dict[str, Any], args: Any, kwargs: Any) -> Any:
        """One size is found. The others are assumed to stay, so the operands' must be constant."""
        if any(x.variables for x in proxies_in((args, kwargs))):
            return NotImplemented
        found = self.examples.result_of(operator, args, kwargs)
        if found is None:
            return NotImplemented
        self._before_finding()
        examples, dims = leaves(found), finding.FOUND_DIMS[operator](given)
        if given.get("return_counts") is False and not examples[-1].numel():
            dims = [*dims[:-1], None]  # some kernels count all the same, and others do not
        counts = [x.shape[dim] for x, dim in zip(examples, dims, strict=True) if dim is not None]
        sizes, layouts, results = [self._variable(n, math.inf) for n in counts[:1]], [], []
        for x, dim in zip(examples, dims, strict=True):
            shape, strides = [*x.shape], x.stride()
            if dim is not None:
                shape[dim] = None
            layouts.append((tuple(shape), strides))
            if dim is not None:
                shape[dim] = sizes[0]
                strides = strides_in_order(shape, dimension_order(strides))
            results.append(TensorProxy(tuple(shape), x.dtype, x.device, strides))
        options = {**kwargs, "layouts": layouts}
        builder().add(BoundSymbol(finding.SHAPED[operator], args, options, (*results, *sizes)))
        self.examples.fixed.update(zip(results, examples, strict=True))
        return tuple(map(wrap, results)) if isinstance(found, tuple) else wrap(results[0])

    def _unique(self, x: TensorProxy, given: dict[str, Any]) -> Any:
        def results(count: Any) -> list[TensorProxy]:
            return [x.fresh((count,)), *(x.fresh(n, torch.int64) for n in (x.shape, (count,)))]

        is_whole = "sorted" in given
        symbol = finding.unique if is_whole else finding.unique_consecutive
        arguments = (x, given["sorted"]) if is_whole else (x,)
        values, *others = self._sized(symbol, arguments, results, x.numel)
        wanted = given["return_inverse"], given["return_counts"]
        with tracking(False):
            nothing = [structure.filled((0,), (1,), 0, torch.int64, x.device) for _ in others]
        return values, *(
            other if is_wanted else wrap(empty)
            for other, is_wanted, empty in zip(others, wanted, nothing, strict=True)
        )

    def _sized(self, symbol: Symbol, args: Any, results: Any, most: Any) -> list[Any]:
        """`results` makes the proxies from their size. By default there is one, a vector."""
        *examples, count = self._example(symbol, args)
        size = self._variable(count, most)
        proxies = results(size) if results else [args[0].fresh((size,), examples[0].dtype)]
        self._add(symbol, args, [*proxies, size])
        self.examples.fixed.update(zip(proxies, examples, strict=True))
        return [*map(wrap, proxies)]

    def _example(self, symbol: Symbol, args: Any) -> Sequence[Any]:
        found: Sequence[Any] | None = self.examples.result_of(symbol.function, args, {})
        if found is None:
            raise Unsupported("its operand cannot be computed while tracing", Obstacle.SHAPE)
        self._before_finding()
        return found

    def _variable(self, value: Any, most: Any = None) -> NumberProxy:
        """With `most`, it is a size."""
        name = builder().names.numbered("d")
        self.examples.found[name] = value
        if most is None:
            return self._environment.find(name, value)
        # The trace is made for the usual size, so that a rare 0 or 1 now does not shape it.
        return self._environment.find(name, max(value, 2), (0, max(bounds(most)[1], 2)))

    @staticmethod
    def _add(symbol: Symbol, args: Any, results: Sequence[Any]) -> None:
        with tracking(False):
            builder().add(BoundSymbol(symbol, tuple(args), {}, tuple(results)))
