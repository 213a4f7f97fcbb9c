"""Holds compiled code that is not ours to the rules of a trace, and replaces it if it fails."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from thunder_like import torch_internals
from thunder_like.ir import NumberProxy, Tag, Trace
from thunder_like.ir.printing import with_strides
from thunder_like.ir.trace import evaluator
from thunder_like.ir.verify import is_strict


def unshared(results: Iterable[Any], operands: Iterable[Any]) -> list[Any]:
    """The results, each at the start of memory that neither an operand nor another result shows."""
    taken = {torch_internals.storage_identity(x) for x in operands if isinstance(x, torch.Tensor)}
    owned = []
    for x in results:
        if isinstance(x, torch.Tensor):
            storage = torch_internals.storage_identity(x)
            if storage in taken or x.storage_offset():
                x = x.clone()
            elif torch_internals.is_view(x):
                x = x.detach()  # autograd restricts writes to views
            taken.add(storage)
        owned.append(x)
    return owned


class Supervised:
    """A compiled region. It shows the attributes of the function that it was given."""

    def __init__(
        self,
        function: Callable[..., Any],
        region: Trace,
        substitute: Callable[[], Callable[..., Any]],
        complain: Callable[[Exception], None],
    ) -> None:
        """`substitute` compiles the region with the executors further down."""
        self._original = function
        self._substitute, self._complain = substitute, complain
        self._replacement: Callable[..., Any] | None = None
        once = Tag.WRITES | Tag.EFFECT
        self._can_repeat = not any(line.has(once) for line in region.lines)
        self._may_raise = any(line.has(Tag.MAY_RAISE) for line in region.lines)
        self._written = [region.storage(x) in set(region.inputs) for x in region.output]
        self._tensor_count = sum(not isinstance(x, NumberProxy) for x in region.inputs)
        layouts = tuple((x.shape, x.strides, x.dtype, x.device) for x in region.output)
        numbers = region.inputs[self._tensor_count :]
        self._layouts = evaluator(numbers, layouts)

    def __call__(self, *inputs: Any) -> Sequence[torch.Tensor]:
        if self._replacement is not None:
            return self._replacement(*inputs)
        try:
            return self._conformed(self._original(*inputs), inputs)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            if not self._can_repeat or (is_strict() and not self._may_raise):
                raise
            failure = error.with_traceback(None)
        replacement = self._substitute()
        results = replacement(*inputs)  # if this raises too, the fault is the program's
        if is_strict():
            raise failure
        self._replacement = replacement
        self._complain(failure)
        return results

    def _conformed(self, results: Any, inputs: Sequence[Any]) -> list[torch.Tensor]:
        layouts = self._layouts(*inputs[self._tensor_count :])
        if not isinstance(results, list | tuple) or len(results) != len(layouts):
            raise TypeError(f"a region must return a tuple of {len(layouts)} tensors")
        for x, (shape, _, dtype, device) in zip(results, layouts, strict=True):
            if x.shape != shape or x.dtype != dtype or x.device != device:
                raise TypeError(
                    f"a result is {x.device} {x.dtype} {list(x.shape)}, "
                    f"not {device} {dtype} {list(shape)}"
                )
        owned = unshared(results, inputs)
        return [
            given if is_written else with_strides(x, layout[1])
            for given, x, layout, is_written in zip(
                results, owned, layouts, self._written, strict=True
            )
        ]

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_original"), name)
