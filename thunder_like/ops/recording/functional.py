"""Finds the operator that returns what a mutating one writes."""

import functools
from typing import Any, NamedTuple

import torch

from thunder_like import torch_internals
from thunder_like.ir import Symbol, Tag, TensorProxy, Unsupported
from thunder_like.ops.recording.foreign import written_names

_FACTORY_OPTIONS = {"dtype", "layout", "device", "pin_memory"}


class Functional(NamedTuple):
    """Its last results are the new values of the arguments named in `written`."""

    operator: Any
    written: list[str]
    outputs_only: bool  # the written arguments are `out=` ones, which it does not take
    options: set[str]  # what a factory takes instead of reading it from `out`
    required: int  # positional arguments, of which the mutating one may have defaults for more


@functools.cache
def functional_form(operator: Any) -> Functional:
    schema = torch_internals.schema(operator)
    written = [a for a in schema.arguments if a.name in written_names(operator)]
    outputs_only = all(argument.kwarg_only for argument in written)
    wanted = [a for a in schema.arguments if not (outputs_only and a in written)]
    name = schema.name.partition("::")[2]
    if not outputs_only:
        name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    namespace = getattr(torch.ops, operator.namespace)
    for packet in filter(None, (getattr(namespace, n, None) for n in (f"{name}_functional", name))):
        for candidate in (getattr(packet, overload) for overload in packet.overloads()):
            theirs = torch_internals.schema(candidate)
            options = {a.name for a in theirs.arguments} - {a.name for a in wanted}
            options &= _FACTORY_OPTIONS if outputs_only else set()
            taken = [a for a in theirs.arguments if a.name not in options]
            if (
                not theirs.is_mutable
                and len(theirs.returns) >= len(written)
                and [str(a.type) for a in taken] == [str(a.type) for a in wanted]
                and [a.kwarg_only for a in taken] == [a.kwarg_only for a in wanted]
            ):
                required = sum(not (a.kwarg_only or a.has_default_value()) for a in taken)
                names = [a.name for a in written]
                return Functional(candidate, names, outputs_only, options, required)
    raise Unsupported(f"{operator} writes to its arguments and has no functional form")


@functools.cache
def drawn_in_place(operator: Any) -> Symbol:
    """Fills a new tensor as an operator such as `normal_` would fill one with the same strides.

    The order of the draws depends on those, and the functional form does not keep them.
    """

    def infer(shape: Any, strides: Any, dtype: Any, device: Any, /, *_: Any, **__: Any) -> Any:
        return TensorProxy(shape, dtype, device, strides)

    def run(shape: Any, strides: Any, dtype: Any, device: Any, /, *args: Any, **kwargs: Any) -> Any:
        target = torch.empty_strided(shape, strides, dtype=dtype, device=device)
        return operator(target, *args, **kwargs)

    name = str(operator).removesuffix(".default").replace(".", "_")
    tags = Tag.RANDOM | Tag.MAY_RAISE | Tag.EXACT_LAYOUT
    return Symbol(f"drawn.{name}", run, infer, gradient=lambda *_, **__: (), tags=tags)
