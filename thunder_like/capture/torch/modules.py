"""The methods of modules that are not simply stepped through, mostly to leave fewer guards."""

from __future__ import annotations

from typing import Any

import torch

from thunder_like import torch_internals
from thunder_like.capture.guards.misses import Change, Miss
from thunder_like.capture.handlers import DECLINED, handles, handles_each
from thunder_like.capture.polyfills import protocols, torch_parts
from thunder_like.capture.python import ambient
from thunder_like.capture.python.attributes import get_attribute
from thunder_like.capture.tracer import Tracer
from thunder_like.interpreter import NULL, Frame


@handles(torch_internals.MODULE_CALL)
def _call_module(tracer: Tracer, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Stepping through it gives the same, with a dozen guards instead of one."""
    # This is a call of its own, so that a replay can repeat it without making the arguments.
    forward = tracer.call(_forward_if_unhooked, (module,), {})
    if forward is NULL:
        return DECLINED
    if type(forward) is Frame:
        return tracer.call(protocols.call_forward, (module, args, kwargs), {})
    return tracer.call_block(module, forward, args, kwargs)


def _forward_if_unhooked(module: Any) -> Any:
    """Only its handler is ever run."""


@handles(_forward_if_unhooked)
def _find_forward(tracer: Tracer, module: Any) -> Any:
    known, parts = tracer.outside.find(module), torch_internals.MODULE_CALL_PARTS
    if known is None or ambient.ask(tracer, torch_internals.has_global_module_hooks):
        return NULL
    namespace = tracer.outside.dict_of(module)
    tables = [namespace.get(name) for name in torch_internals.MODULE_HOOKS]
    if (
        any(tracer.classes.lookup(type(module), name) is not parts[name] for name in parts)
        or any(
            tracer.mappings.has_written(namespace, name)
            for name in (*parts, *torch_internals.MODULE_HOOKS)
        )
        or any(name in namespace for name in parts)
        or any(table is None or table or tracer.mappings.has_written(table) for table in tables)
    ):
        return NULL
    name = tracer.outside.find(namespace).name  # type: ignore[union-attr]
    conditions = [f"{name}[{table!r}]" for table in torch_internals.MODULE_HOOKS]
    conditions += [f"{part!r} in {name}" for part in parts]
    tracer.guards.forbid(
        " or ".join(conditions), Miss(f"{known.source.path} now has a hook", Change.OBJECT)
    )
    return get_attribute(tracer, module, "forward")


@handles(torch.nn.Module.__getattr__)
def _get_member(tracer: Tracer, module: Any, name: Any) -> Any:
    """Torch keeps a name in only one of a module's tables, so the others need no guard."""
    namespace = tracer.outside.dict_of(module)
    known = tracer.outside.find(namespace)
    if known is None or type(name) is not str:
        return DECLINED
    tables = {key: namespace.get(key) for key in torch_internals.MODULE_TABLES}
    has_written = tracer.mappings.has_written
    for key, table in tables.items():
        if type(table) is not dict or has_written(namespace, key) or has_written(table):
            return DECLINED
        if name in table and not any(map(has_written, tables.values())):
            source = known.reaching(f"{known.name}[{key!r}][{name!r}]", f".{name}")
            return tracer.outside.load(table[name], source)
    return DECLINED


@handles_each(torch.nn.TransformerEncoder.forward)
def _encode(tracer: Tracer, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    if tracer.frames[-1].code.original is torch_parts.encode.__code__:
        return DECLINED
    return tracer.call(torch_parts.encode, (forward, *args), kwargs)
