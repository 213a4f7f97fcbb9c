"""`export`: from an example call to a file."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from thunder_like import torch_internals
from thunder_like.exporting import archive, constants, kernels, nesting, tensors, traces
from thunder_like.exporting.errors import ExportError
from thunder_like.exporting.signature import OTHER_KEYWORDS, Argument, Signature
from thunder_like.exporting.sizes import Sizes
from thunder_like.exporting.tracing import Example, Traced
from thunder_like.exporting.variants import Search, requirements
from thunder_like.ir import Tag
from thunder_like.runtime.compiler import definition
from thunder_like.runtime.lock import compiler_lock
from thunder_like.runtime.segments import GraphBreakError


def export(
    f: Any,
    path: str | os.PathLike[str],
    args: tuple[Any, ...] | list[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic: bool | None = None,
) -> None:
    """Trace `f(*args, **kwargs)` for inference, and write one file with the weights, for `load`.

    Args:
        dynamic: `None` makes the sizes symbolic that `mark_dynamic` has marked, `True` every size
            and number among the arguments, and `False` none.

    Raises:
        GraphBreakError: The call is not one trace.
        ExportError: It does something else that a file cannot repeat.
    """
    if not callable(f):
        raise TypeError(f"export takes a function, method or module, not a {type(f).__name__}")
    if not isinstance(args, tuple | list):
        raise TypeError(
            f"`args` is a tuple of arguments, such as (x,), not a {type(args).__name__}"
        )
    if kwargs is not None and not (
        isinstance(kwargs, Mapping) and all(type(k) is str for k in kwargs)
    ):
        raise TypeError("`kwargs` is a mapping from names to arguments")
    if dynamic is not None and type(dynamic) is not bool:
        raise TypeError(f"`dynamic` is None, True or False, not {dynamic!r}")
    if mode := torch_internals.unusual_mode():
        raise ExportError(f"nothing can be exported while {mode} is active")
    with archive.replacing(Path(path)) as temporary:
        with compiler_lock.held(), torch.inference_mode(False):
            signature, variants = _trace(f, tuple(args), dict(kwargs or {}), dynamic)
            _write(temporary, definition(f)[0], signature, variants)
        kernels.add_to(temporary)


def _trace(
    f: Any, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic: bool | None
) -> tuple[Signature, list[Traced]]:
    example, leaves = _example(f, args, kwargs, dynamic, shares=False)
    search = Search(example, leaves, dynamic)
    if search.first.compares_identities:
        example, fewer = _example(f, args, kwargs, dynamic, shares=True)
        example.signature.distinct = True
        search = Search(example, fewer, dynamic)
    signature = example.signature
    variants = search.run()
    signature.distinct |= any(traced.compares_identities for traced in variants)
    if any(map(nesting.has_order, signature.parameters.values())):
        signature.in_order = _depends_on_order(example, search)
    return signature, variants


def _example(
    f: Any, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic: bool | None, shares: bool
) -> tuple[Example, list[Any]]:
    """With `shares`, a tensor that is given twice is one argument."""
    positional, keywords = _parameter_names(f)
    positional += [f"args[{index}]" for index in range(len(positional), len(args))]
    values = dict(zip(positional, args, strict=False))
    if twice := values.keys() & kwargs.keys():
        raise TypeError(f"the argument {min(twice)} is given twice")
    values.update((name, x) for name, x in kwargs.items() if name in keywords)
    if others := {name: x for name, x in kwargs.items() if name not in keywords}:
        values[OTHER_KEYWORDS] = others
    leaves: list[Any] = []
    arguments: list[Argument] = []

    def leaf(value: Any, path: str) -> nesting.Leaf | None:
        if isinstance(value, torch.Tensor):
            if not torch_internals.is_ordinary(value):
                raise ExportError(f"{path} is a subclass, or sparse, nested or the like")
            if shares and (same := [i for i, other in enumerate(leaves) if other is value]):
                return nesting.Leaf(same[0])
            arguments.append(Argument(path, value.dtype, value.device))
        elif dynamic and type(value) in (int, float):
            arguments.append(Argument(path, type(value)))
        else:
            return None
        leaves.append(value)
        return nesting.Leaf(len(leaves) - 1)

    nodes = {name: nesting.describe(x, name.lstrip("*"), leaf) for name, x in values.items()}
    return Example(f, values, len(args), Signature(positional, nodes, arguments)), leaves


def _parameter_names(f: Any) -> tuple[list[str], set[str]]:
    """Those that can be given by position, and those that can be given by keyword."""
    try:
        function = f.forward if isinstance(f, torch.nn.Module) else f
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return [], set()
    positional = [
        f"args[{index}]" if x.kind is x.POSITIONAL_ONLY else x.name
        for index, x in enumerate(parameters)
        if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)
    ]
    keywords = {x.name for x in parameters if x.kind in (x.POSITIONAL_OR_KEYWORD, x.KEYWORD_ONLY)}
    return positional, keywords


def _depends_on_order(example: Example, search: Search) -> bool:
    """Whether the trace changes when every key of every mapping has another place."""
    try:
        rotated = Traced(example, search.leaves_at(), rotates=True)
    except (ExportError, GraphBreakError):
        return True
    one, other = _Weights(), _Weights()
    if one.encode(search.first) != other.encode(rotated):
        return True
    pairs = zip(one.tensors.values(), other.tensors.values(), strict=True)
    is_same = all(x is y or torch.equal(x, y) for x, y in pairs)
    return not is_same or requirements(search.first) != requirements(rotated)


class _Weights:
    """Names each tensor that some variant needs, once."""

    def __init__(self) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self.state: set[str] = set()  # those that a call writes, or hands to its caller
        self._names: dict[int, str] = {}

    def encode(self, traced: Traced) -> dict[str, Any]:
        names = {x: self._add(path, tensor) for x, (path, tensor) in traced.weights.items()}
        trace = traced.trace
        exposed = [*trace.output, *(line.output for line in trace.lines if line.has(Tag.WRITES))]
        self.state.update(names[x] for x in map(trace.storage, exposed) if x in names)
        add_constant = functools.partial(self._add, "constant")
        return traces.encode(
            trace, traced.arguments, names, add_constant, traced.numbers, traced.result
        )

    def _add(self, path: str, tensor: torch.Tensor) -> str:
        if id(tensor) not in self._names:
            name = path if path not in self.tensors else f"{path}#{len(self.tensors)}"
            self._names[id(tensor)], self.tensors[name] = name, tensor
        return self._names[id(tensor)]


def _write(path: Path, name: str, signature: Signature, variants: list[Traced]) -> None:
    weights = _Weights()
    documents = [weights.encode(traced) for traced in variants]
    entries = list(map(requirements, variants))
    manifest = {
        "format": archive.FORMAT,
        "version": archive.VERSION,
        "name": name,
        "torch": str(torch.__version__),
        "default_dtype": constants.name_of(torch.get_default_dtype()),
        "signature": signature.encode(),
        "variants": entries,
        "operators": sorted({name for x in documents for name in traces.operators_in(x["lines"])}),
        "state": sorted(weights.state),
        "devices": {key: str(x.device) for key, x in weights.tensors.items() if not x.is_cpu},
    }
    for document, variant in zip(documents, entries, strict=True):
        # What `load` could not decode should fail here.
        nesting.builder(traces.decode(document, Sizes(variant, signature.arguments)).result)
    with archive.appending(path) as members:
        archive.write_json(members, archive.MANIFEST, manifest)
        for index, document in enumerate(documents):
            archive.write_json(members, archive.trace_member(index), document)
        with archive.new_member(members, archive.WEIGHTS) as member:
            tensors.write(member, weights.tensors)
