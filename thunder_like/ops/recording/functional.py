"""Finds the operator that returns what a mutating one writes."""

import functools
from typing import Any, NamedTuple

import torch

from thunder_like import torch_internals
from thunder_like.ir import Unsupported
from thunder_like.ops.recording.foreign import written_names

_FACTORY_OPTIONS = {"dtype", "layout", "device", "pin_memory"}


class Functional(NamedTuple):
    """Its last results are the new values of the arguments named in `written`."""

    operator: Any
    written: list[str]
    outputs_only: bool  # the written arguments are `out=` ones, which it does not take
    options: set[str]  # what a factory takes instead of reading it from `out`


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
                return Functional(candidate, [a.name for a in written], outputs_only, options)
    raise Unsupported(f"{operator} writes to its arguments and has no functional form")
