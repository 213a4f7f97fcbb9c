"""A compiled trace as a function: the forward, then its autograd nodes and its edge."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from thunder_like import torch_internals
from thunder_like.ir import BoundSymbol, Proxy, Symbol, Tag, TensorProxy, Trace
from thunder_like.ir.dataflow import free_proxies
from thunder_like.ops.recording.generators import generators_of
from thunder_like.runtime.bridge import Backward, attach
from thunder_like.runtime.lock import compiler_lock
from thunder_like.runtime.pipeline import Compilation, run_passes
from thunder_like.runtime.profiling import with_named_regions
from thunder_like.runtime.replay import Replay

Pick = Callable[[Sequence[Any]], Sequence[Any]]


def _run_placeholder(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Any:
    return torch.empty_strided(shape, (0,) * len(shape), dtype=dtype, device=device)


# Stands in autograd's graph for a value that passes between two nodes and that nobody can see.
_placeholder = Symbol("placeholder", _run_placeholder)


class _Step(NamedTuple):
    """Attaches a node, or runs some lines of the edge."""

    inputs: Pick
    outputs: list[int]
    function: Any
    node: int | None = None
    results: Any = None
    held: Any = None


class Program:
    """`function` takes the trace's inputs, in the grad and autocast modes of its compilation."""

    def __init__(self, captured: Trace, compilation: Compilation) -> None:
        self.compilation = compilation
        self._grad_enabled = torch.is_grad_enabled()
        self._autocast = torch_internals.is_any_autocast_enabled()
        with compiler_lock.held(), torch_internals.compiler_context():
            compiled = run_passes(captured, compilation)
        self.forward, edge, core = compiled.forward, compiled.edge, compiled.differentiated
        saved = self.forward.output[1:] if compiled.nodes else ()
        self._forward = compilation.function_of(self.forward, saved)
        self.backwards: list[Backward] = []

        # The slots of a call's values: inputs, what the forward gives, and all that comes later.
        given = [*captured.inputs, *edge.owners, *compiled.numbers]
        self._slots: dict[Proxy, int] = {x: i for i, x in enumerate(given)}
        self._size = len(self._slots)
        kept = len(edge.owners) + len(edge.writes)
        outside: dict[Any, Any] = dict(zip(core.output[kept:], edge.views, strict=True))
        for node in compiled.nodes:  # a rewritten view may have become a node's own result
            outside = {x: y for x, y in outside.items() if x not in node.outputs}
        outside.update(zip(core.output, edge.owners, strict=False))
        outside.update((x, x) for x in captured.inputs)
        hidden = {x: x.fresh() for n in compiled.nodes for x in n.outputs if x not in outside}
        self._steps: list[_Step] = []
        self._add_lines([_placeholder_line(x, stand_in) for x, stand_in in hidden.items()], core)
        waiting = {outside[x] for node in compiled.nodes for x in node.outputs if x in outside}
        tail = self._add_ready_lines(edge.tail, waiting, core)
        self._preserved: list[tuple[int, int]] = []
        originals: dict[Proxy, Proxy] = {}
        for index, node in enumerate(compiled.nodes):
            replay = Replay(core, node, {x for x in node.inputs if x in outside})
            for x in edge.overwritten.intersection(replay.inputs).difference(originals):
                originals[x] = x.fresh()
                self._preserved.append((self._slots[x], self._slot(originals[x])))
            held = [originals.get(x) or outside.get(x, x) for x in replay.inputs]
            inputs, outputs = (
                [outside.get(x) or hidden[x] for x in group]
                for group in (node.inputs, node.outputs)
            )
            self.backwards.append(Backward(compiled.backwards[index], node, replay, compilation))
            slots = [self._slot(x) for x in outputs]
            picks = self._pick(outputs), self._pick(held)
            self._steps.append(_Step(self._pick(inputs), slots, self.backwards[-1], index, *picks))
            waiting.difference_update(outputs)
            tail = self._add_ready_lines(tail, waiting, core)
        self._add_lines(tail, core)
        self._generators = generators_of(core.lines) if compiled.nodes else []
        self._output = self._pick(edge.output)

        watched = self._grad_enabled and any(getattr(x, "requires_grad", 0) for x in core.inputs)
        direct = not (self._steps or watched or self._autocast) and list(edge.output) == edge.owners
        self.function: Callable[..., Any] = self._call_directly if direct else self.__call__

    def _call_directly(self, *inputs: Any) -> Any:
        return (self if torch_internals.is_profiling() else self._forward)(*inputs)

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        set_grad_enabled = torch_internals.set_grad_enabled
        values: list[Any] = [*inputs, *(None,) * (self._size - len(inputs))]
        random_state: Any = self._generators and [(x, x.get_state()) for x in self._generators]
        profiled = torch_internals.is_profiling()
        forward = with_named_regions(self.forward) if profiled else self._forward
        try:
            for source, copy in self._preserved:
                set_grad_enabled(True)
                values[copy] = inputs[source].clone()
            set_grad_enabled(False)
            if self._autocast:
                with torch_internals.without_autocast():
                    results = forward(*inputs)
            else:
                results = forward(*inputs)
            set_grad_enabled(True)
            owners = results[0] if self.backwards else results
            values[len(inputs) : len(inputs) + len(owners)] = owners
            for pick, slots, function, node, outputs, held in self._steps:
                if node is None:
                    made = function(*pick(values))
                else:
                    kept = function.replay.hold(held(values), random_state)
                    call = function, results[1 + node], outputs(values), kept
                    made = attach(call, *pick(values))
                for position, slot in enumerate(slots):
                    values[slot] = made[position]
        finally:
            set_grad_enabled(self._grad_enabled)
        return self._output(values)

    def failed_line(self, error: BaseException) -> BoundSymbol | None:
        """The line of the forward that raised, if it is safe to run the segment again."""
        traceback = error.__traceback__
        name = self.forward.function.__code__.co_filename
        while traceback is not None and traceback.tb_frame.f_code.co_filename != name:
            traceback = traceback.tb_next
        line = traceback and self.forward.code.origins.get(traceback.tb_lineno)
        if line is None or line.has(Tag.MAY_RAISE):  # see Note [Writing early]
            return line
        done = self.forward.lines[: self.forward.lines.index(line) + 1]
        wrote = any(part.has(Tag.WRITES) for step in done for part in step.children or (step,))
        return None if wrote else line

    def _slot(self, proxy: Proxy) -> int:
        if proxy not in self._slots:
            self._slots[proxy] = self._size
            self._size += 1
        return self._slots[proxy]

    def _pick(self, proxies: Sequence[Proxy]) -> Pick:
        slots = [self._slots[proxy] for proxy in proxies]
        if len(slots) > 1:
            return operator.itemgetter(*slots)
        return lambda values: (values[slots[0]],) if slots else ()

    def _add_ready_lines(
        self, lines: Sequence[BoundSymbol], waiting: set[TensorProxy], core: Trace
    ) -> list[BoundSymbol]:
        """Add the views whose bases have their history by now, and return the other lines."""
        blocked, ready, rest = set(waiting), [], []
        for line in lines:
            if line.has(Tag.WRITES) or not blocked.isdisjoint(line.inputs):
                blocked.update(line.outputs)
                rest.append(line)
            else:
                ready.append(line)
        self._add_lines(ready, core)
        return rest

    def _add_lines(self, lines: list[BoundSymbol], core: Trace) -> None:
        if lines:
            inputs = free_proxies(lines, ())
            output = tuple(x for line in lines for x in line.outputs)
            for x in output:
                x.name = x.name or core.names.numbered("t")
            trace = Trace("edge", inputs, lines, output, core.names, differentiable=True)
            self._steps.append(
                _Step(self._pick(inputs), [*map(self._slot, output)], trace.function)
            )


def _placeholder_line(like: TensorProxy, output: TensorProxy) -> BoundSymbol:
    return BoundSymbol(_placeholder, (like.shape, like.dtype, like.device), {}, output)
