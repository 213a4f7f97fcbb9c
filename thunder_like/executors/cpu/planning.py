"""Runs one line of a trace by a planner's plans.

Note [Planners use real sizes]
A planner picks kernels and block sizes from plain ints. It takes a `Machine`, any settings, and
then the line's own arguments, with a `Buffer` for each tensor and a `Formula` for each float. A
line with static layouts is planned once. One with symbolic sizes looks its plan up on every call.
Kernels take their sizes at run time, so a new plan rarely needs new code.
"""

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from thunder_like.executors.cpu.machine import Machine, host_machine
from thunder_like.executors.cpu.memory import MEMORY
from thunder_like.executors.cpu.native.launch import Table
from thunder_like.ir import FloatProxy, TensorProxy
from thunder_like.ir.numbers import hint, variables_in
from thunder_like.ir.proxies import leaves, map_leaves
from thunder_like.launch.plan import Buffer, Formula, Launch, Plan, Scratch
from thunder_like.launch.printing import function_of

Planner = Callable[..., Plan]

_KEPT_FUNCTIONS = 2048  # sizes may vary without end


class Held:
    """An argument with memory of its own, which no cache may keep alive."""


class _Tensor(NamedTuple):
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    dtype: torch.dtype


@dataclass(frozen=True, eq=False)
class _Family:
    """The plans of lines that differ only in their sizes."""

    name: str
    planner: Planner
    machine: Machine
    settings: tuple[Hashable, ...]
    keywords: tuple[str, ...]
    # The arguments. A symbolic tensor is only its dtype, a float `float`, and symbolic ints `...`.
    template: tuple[Any, ...]

    def plan(self, machine: Machine, layouts: Iterable[Any], numbers: Iterable[Any]) -> Plan:
        """From the shapes and strides of the symbolic tensors, and the other symbolic values."""
        layouts, numbers = iter(layouts), iter(numbers)

        def argument(name: str, kind: Any) -> Any:
            if isinstance(kind, torch.dtype):
                shape, strides = next(layouts)
                return Buffer(tuple(shape), strides, kind)
            if isinstance(kind, _Tensor):
                return Buffer(kind.shape, kind.strides, kind.dtype)
            return Formula(name) if kind is float else next(numbers) if kind is ... else kind

        count = len(self.template) - len(self.keywords)
        names = [*(f"number{n}" for n in range(count)), *self.keywords]
        given = [*map(argument, names, self.template)]
        inputs, keywords = given[:count], dict(zip(self.keywords, given[count:], strict=True))
        plan = self.planner(machine, *self.settings, *inputs, **keywords)
        return replace(plan, inputs=inputs, keywords=keywords)


def planned(
    name: str,
    planner: Planner,
    machine: Machine,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    *settings: Hashable,
) -> Callable[..., Any]:
    """A function of a line's arguments: see Note [Planners use real sizes].

    It has the `settings`, and the `plan` for the traced sizes. `plan_in_sequence` makes others.
    """
    arguments = [*args, *kwargs.values()]
    template = tuple(map(_kind, arguments))
    tensors = [n for n, kind in enumerate(template) if isinstance(kind, torch.dtype)]
    numbers = [n for n, kind in enumerate(template) if kind is ...]
    description = name, planner, machine, settings, tuple(kwargs), template
    function_for: Callable[..., Any]
    if not any(isinstance(x, Held) for x in arguments):
        function_for = functools.partial(_shared_function, _shared_family(*description))
    else:
        keep = functools.lru_cache(_KEPT_FUNCTIONS if tensors or numbers else 0)
        function_for = functools.partial(keep(_function), _Family(*description))

    def look_up(*args: Any, **kwargs: Any) -> Any:
        given = (*args, *kwargs.values()) if kwargs else args
        layouts = tuple([(given[n].shape, given[n].stride()) for n in tensors])
        return function_for(layouts, *[given[n] for n in numbers])(*args, **kwargs)

    def plan_in_sequence(*given: Any) -> Plan:
        layouts = tuple([(given[n].shape, given[n].strides) for n in tensors])
        plan: Plan = function_for(layouts, *[given[n] for n in numbers], in_sequence=True)
        return plan

    hints = tuple(map_leaves(hint, (arguments[n].shape, arguments[n].strides)) for n in tensors)
    expected = function_for(hints, *[map_leaves(hint, arguments[n]) for n in numbers])
    function: Any = look_up if tensors or numbers else expected
    function.plan, function.plan_in_sequence = expected.plan, plan_in_sequence
    function.settings = settings
    return function


def planned_for_any_sizes(
    name: str, planner: Planner, machine: Machine, *dtypes: torch.dtype
) -> Callable[..., Any]:
    """A function of tensors whose sizes are not in the trace."""
    family = _shared_family(name, planner, machine, (), (), dtypes)

    def run(*tensors: torch.Tensor) -> Any:
        return _shared_function(family, tuple([(x.shape, x.stride()) for x in tensors]))(*tensors)

    return run


def planned_on_call(name: str, planner: Planner) -> Callable[..., Any]:
    """For a line that runs before an executor has taken it, as when constants are folded."""

    def run(*args: Any, **kwargs: Any) -> Any:
        return planned(name, planner, host_machine(), args, kwargs)(*args, **kwargs)

    return run


def _kind(argument: Any) -> Any:
    if isinstance(argument, torch.Tensor):
        return _Tensor(tuple(argument.shape), argument.stride(), argument.dtype)
    if isinstance(argument, TensorProxy):
        layout = argument.shape, argument.strides, argument.dtype
        return argument.dtype if argument.variables else _Tensor(*layout)
    if isinstance(argument, float | FloatProxy):
        return float
    return ... if variables_in(leaves(argument)) else argument


def _function(family: _Family, layouts: Any, *numbers: Any, in_sequence: bool = False) -> Any:
    if in_sequence:
        return family.plan(family.machine._replace(are_threads_waiting=True), layouts, numbers)
    return function_of(family.plan(family.machine, layouts, numbers), family.name, MEMORY)


_shared_family = functools.lru_cache(_KEPT_FUNCTIONS)(_Family)
_shared_function = functools.lru_cache(_KEPT_FUNCTIONS)(_function)


def shared_out(
    kernel: Callable[..., None], workers: int, numbers: Iterable[int], words: int, *operands: Any
) -> Launch:
    """The kernel takes a table of the numbers, `words` of scratch for each worker, and operands."""
    scratch = Scratch(words * workers) if words else None
    return Launch(kernel, (workers, Table(numbers), scratch, *operands))
