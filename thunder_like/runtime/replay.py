"""The backward for `create_graph=True`, and for cotangents that the compiled one cannot take.

Saved intermediates have no history, so the node's forward is run again under eager autograd, from
the same inputs and random state, and autograd differentiates that.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from thunder_like import torch_internals
from thunder_like.ir import Proxy, Tag, TensorProxy, Trace, building
from thunder_like.ir.dataflow import free_proxies
from thunder_like.ir.printing import with_strides
from thunder_like.ops import aten
from thunder_like.ops.recording.generators import RandomState, rewound
from thunder_like.transforms.autodiff.grad import Node


class Held(NamedTuple):
    values: Sequence[Any]  # for `Replay.inputs`
    versions: list[int]
    random_state: RandomState

    def handed_over(self, saved: Sequence[torch.Tensor]) -> tuple[Held, list[torch.Tensor]]:
        """Leave the tensors to saved-tensor hooks, whose purpose is to free them.

        Returns what is still held, and all that has to be saved, beginning with `saved`.
        """
        tensors = list(saved)
        positions = {id(x): position for position, x in enumerate(tensors)}
        values = list(self.values)
        for index, x in enumerate(values[: len(self.versions)]):
            lives_on = isinstance(x, torch.nn.Parameter) or (x.is_leaf and x.requires_grad)
            if not (lives_on or x.is_inference() or 0 in x.stride()):
                if id(x) not in positions:
                    positions[id(x)] = len(tensors)
                    tensors.append(x)
                values[index] = _Packed(
                    positions[id(x)], x.stride(), StorageWeakRef(x.untyped_storage())
                )
        return self._replace(values=values), tensors

    def taken_back(self, tensors: Sequence[torch.Tensor]) -> Held:
        """`tensors` are what the hooks have unpacked."""
        values, versions = list(self.values), list(self.versions)
        for index, packed in enumerate(values):
            if type(packed) is _Packed:
                with torch.enable_grad():
                    x = values[index] = with_strides(tensors[packed.position], packed.strides)
                if torch_internals.storage_address(x) != packed.storage.cdata:
                    versions[index] = torch_internals.version(x)  # no write has reached a copy
        return Held(values, versions, self.random_state)


class _Packed(NamedTuple):
    position: int  # among the saved tensors
    strides: tuple[int, ...]
    storage: StorageWeakRef


class Replay:
    def __init__(self, trace: Trace, node: Node, available: Collection[Proxy]) -> None:
        """`available` are the node's inputs that exist as real tensors."""
        self._trace, self._node = trace, node
        draws = trace.random_lines  # all of them, so that each finds the generator as it was
        given = {*available, *trace.found_numbers}
        lines = trace.cone([*node.outputs, *(x for line in draws for x in line.uses)], given)
        self._lines = sorted({*lines, *draws}, key=trace.positions.__getitem__)
        self.inputs = free_proxies(self._lines, node.inputs)
        self._tensor_count = sum(type(proxy) is TensorProxy for proxy in self.inputs)

    def hold(self, values: Sequence[Any], random_state: RandomState) -> Held:
        return Held(values, torch_internals.versions(values[: self._tensor_count]), random_state)

    def gradients(self, held: Held, cotangents: Sequence[Any]) -> Sequence[Any]:
        if self.hold(held.values, []).versions != held.versions:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                "inplace operation: a differentiable backward needs all of a jitted call's inputs"
            )
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad(), torch_internals.without_autocast(), rewound(held.random_state):
            outputs, inputs = self._program(*held.values)
        pairs = [
            (output, cotangent)
            for output, cotangent in zip(outputs, cotangents, strict=True)
            if cotangent is not None and output.requires_grad
        ]
        wanted = [x for x in inputs if x.requires_grad]
        if not pairs:
            return [None] * len(inputs)
        outputs, cotangents = zip(*pairs, strict=True)
        found = iter(
            torch.autograd.grad(
                outputs, wanted, cotangents, create_graph=create_graph, allow_unused=True
            )
        )
        return [next(found) if x.requires_grad else None for x in inputs]

    @functools.cached_property
    def _program(self) -> Trace:
        """The node reads its inputs through aliases, since one may be computed from another."""
        members, inputs = set(self._node.lines), set(self._node.inputs)
        aliases: dict[TensorProxy, TensorProxy] = {}
        with building(self._trace.names) as built:

            def add_aliases(tensors: Sequence[TensorProxy]) -> None:
                for x in tensors:
                    if x in inputs and x not in aliases:
                        aliases[x] = aten.alias.default(x)

            for line in self._lines:
                if line in members:
                    add_aliases(line.inputs)
                    line = line.substitute(aliases)
                built.lines.append(replace(line, check_layout=not line.has(Tag.VIEW)))
            add_aliases(self._node.inputs)
        output = (tuple(self._node.outputs), tuple(aliases[x] for x in self._node.inputs))
        changes = {"inputs": self.inputs, "output": output, "differentiable": True}
        return self._trace.derive("Replayed under autograd", built.lines, **changes)
