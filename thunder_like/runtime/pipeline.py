"""The passes that take a captured trace to a program that can run."""

import contextlib
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

from thunder_like import private_names, torch_internals
from thunder_like.executors.base import Context, Executor, Pass, Phase
from thunder_like.executors.chain import Compiled, claim, is_fused
from thunder_like.executors.selection import default_chain, usable
from thunder_like.ir import Location, NumberProxy, TensorProxy, Trace, building
from thunder_like.ir.dataflow import live_lines
from thunder_like.ir.proxies import tensors_in
from thunder_like.ir.verify import is_strict, verify, verify_pair
from thunder_like.ops import prims
from thunder_like.runtime.graphs import with_graphs
from thunder_like.runtime.lock import compiler_lock
from thunder_like.runtime.logs import log
from thunder_like.transforms.autodiff.control_flow import merge_scans
from thunder_like.transforms.autodiff.grad import Node, differentiate
from thunder_like.transforms.autodiff.pullback import expand_gradients
from thunder_like.transforms.autodiff.split import are_separable, read_by_backward, split
from thunder_like.transforms.bodies import change_bodies, claim_bodies
from thunder_like.transforms.checks import add_checks
from thunder_like.transforms.memory.edges import Edge, flatten, own_memory, peel
from thunder_like.transforms.memory.writes import add_writes, fill_in_place
from thunder_like.transforms.simplify import settle_numbers, simplify

Transform = Callable[[Trace], Trace]


@dataclass
class Compilation:
    """The settings of one run of the pipeline, and the record of what it did."""

    executors: Sequence[Executor] | None = None
    transforms: Sequence[Transform] = ()
    exact: bool = False
    cuda_graphs: bool = False
    draws_like_eager: bool = False
    frozen: Mapping[TensorProxy, Any] = field(default_factory=dict)
    bucket_bytes: int | None = None
    stages: list[Trace] = field(default_factory=list)
    seconds: Counter[str] = field(default_factory=Counter)
    fallbacks: list[tuple[str, Location | None]] = field(default_factory=list)
    without_graphs: dict[tuple[str, Location | None], None] = field(default_factory=dict)
    # A model that returns each layer's cache has a backward for each layer, and they are alike.
    regions: Compiled = field(default_factory=dict)

    @contextlib.contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[stage] += time.perf_counter() - start  # type: ignore[assignment]

    def keep(self, trace: Trace) -> Trace:
        if not self.stages or trace is not self.stages[-1]:
            self.stages.append(checked(trace))
        return trace

    def run(self, passes: Sequence[Pass], phase: Phase, trace: Trace, context: Context) -> Trace:
        for step in self._due(passes, phase):
            before, trace = trace, self.keep(step.run(trace, context))
            if trace is not before:
                log.debug("the pass %r changed the trace", step.name)
        return trace

    def run_in_bodies(
        self, passes: Sequence[Pass], phase: Phase, trace: Trace, context: Context
    ) -> Trace:
        """See Note [Bodies]."""
        tidy = simplify if phase is Phase.AFTER_GRAD else settle_numbers

        def change(body: Trace, repeated: frozenset[TensorProxy]) -> Trace:
            inner = replace(context, frozen={}, cotangents={}, repeated=repeated)
            body = tidy(body)
            for step in self._due(passes, phase):
                body = step.run(body, inner)
            return tidy(body)

        return self.keep(change_bodies(merge_scans(trace), change, phase is Phase.AFTER_GRAD))

    def claim(self, trace: Trace) -> Trace:
        trace = claim_bodies(trace, self.claim)
        with self.timing("executors"):
            chain, trace = self.executors or (), fill_in_place(trace)
            claimed = checked(claim(trace, chain, self._note_fallback, self._reclaim, self.regions))
        log.debug("%s", claimed)
        return claimed

    def function_of(self, claimed: Trace, saved: Any = ()) -> Callable[..., Any]:
        """`saved` is the part of a forward's output that only its backwards see."""
        if not self.cuda_graphs:
            return claimed.function
        return with_graphs(claimed, self.without_graphs.setdefault, saved)

    def _due(self, passes: Sequence[Pass], phase: Phase) -> list[Pass]:
        return [x for x in passes if x.phase is phase and not (x.reorders and self.exact)]

    def _reclaim(self, region: Trace, executors: Sequence[Executor]) -> Trace:
        with compiler_lock.held(), torch_internals.compiler_context(), self.timing("executors"):
            return checked(
                claim(region, executors, self._note_fallback, self._reclaim, self.regions)
            )

    def _note_fallback(self, reason: str, location: Location | None) -> None:
        log.info("falling back at %s: %s", location, reason)
        self.fallbacks.append((reason, location))
        if len(self.fallbacks) == 1:  # what breaks one region usually breaks hundreds
            where = f" at {location}" if location else ""
            message = f"thunder_like uses the next executor{where}, because {reason}"
            warnings.warn(f"{message}. `explain` lists all such regions.", stacklevel=2)


@dataclass
class Traces:
    """What the passes make of a captured trace."""

    forward: Trace  # as it runs; without `nodes` it returns just the owners of `edge`
    edge: Edge
    numbers: list[NumberProxy]  # found ones that the forward returns after the owners
    differentiated: Trace  # the core that `nodes` describe
    nodes: list[Node]
    backwards: list[Trace]  # not yet claimed, since they may never run


def checked(trace: Trace) -> Trace:
    if is_strict():
        verify(trace)
    return trace


def run_passes(captured: Trace, compilation: Compilation) -> Traces:
    """`captured` returns a tuple of tensors. Its numbers are sealed afterwards."""
    private_names.warn_of_missing()
    keep = compilation.keep
    context = Context(
        compilation.frozen, exact=compilation.exact, draws_like_eager=compilation.draws_like_eager
    )
    with compilation.timing("passes"):
        core, edge = peel(flatten(keep(settle_numbers(captured))))
        chain = compilation.executors = usable(compilation.executors or default_chain(core))
        keep(core)
        for transform in compilation.transforms:
            core = keep(_transformed(core, transform))
        for executor in chain:
            executor.anticipate(core, context)
        passes = [step for executor in chain for step in executor.passes()]
        core = compilation.run_in_bodies(passes, Phase.BEFORE_GRAD, core, context)
        core = compilation.run(passes, Phase.BEFORE_GRAD, core, context)
    with compilation.timing("grad"):
        core = _with_distinct_owners(keep(_differentiating(expand_gradients, core)), edge)
        joint, nodes = _differentiating(_joint, core, edge, compilation.bucket_bytes)
    with compilation.timing("passes"):
        joint = compilation.run_in_bodies(passes, Phase.AFTER_GRAD, keep(joint), context)
        safe = _safe_to_save(joint, nodes, edge)
        joint = plain = keep(simplify(joint))
        cotangents = {x: index for index, node in enumerate(nodes) for x in node.cotangents}
        context = replace(context, cotangents=cotangents)
        joint = compilation.run(passes, Phase.AFTER_GRAD, joint, context)
        if joint is not plain:
            joint = keep(simplify(joint) if are_separable(joint, nodes) else plain)
        joint = settle_numbers(change_bodies(joint, lambda body, _: settle_numbers(body)))
        for number in captured.numbers:
            number.environment.sealed = True
        joint = keep(add_checks(joint))
    with compilation.timing("split"):
        numbers = joint.found_numbers if nodes or edge.tail else []
        forward, backwards = _split(joint, nodes, edge, safe, chain, numbers)
    forward = keep(compilation.claim(keep(forward)))
    return Traces(forward, edge, numbers, core, nodes, backwards)


def _transformed(trace: Trace, transform: Transform) -> Trace:
    result = transform(trace)
    name = getattr(transform, "__name__", transform)
    if not isinstance(result, Trace):
        raise TypeError(f"the transform {name} returned {type(result).__name__}, not a Trace")
    verify(result)
    if len(result.output) != len(trace.output) or len(result.inputs) != len(trace.inputs):
        raise ValueError(f"the transform {name} changed the trace's inputs or outputs")
    return result


def _with_distinct_owners(core: Trace, edge: Edge) -> Trace:
    """A rewrite may have merged two results, which still need their own places in the graph."""
    seen = set(tensors_in(core.inputs))
    output = list(core.output)
    with building(core.names) as built:
        for position, x in enumerate(output[: len(edge.owners)]):
            output[position] = prims.relayout(x, x.strides) if x in seen else x
            seen.add(x)
    return core.derive(core.stage, core.lines + built.lines, output=tuple(output))


def _differentiating(function: Callable[..., Any], *args: Any) -> Any:
    """During a backward, derivative formulas skip the gradients that *that* one does not need."""

    def work() -> Any:
        with torch_internals.compiler_context(), torch_internals.without_saved_tensor_hooks():
            return function(*args)

    if not torch_internals.is_in_backward():
        return work()
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()


def _joint(core: Trace, edge: Edge, bucket_bytes: int | None) -> tuple[Trace, list[Node]]:
    kept = len(edge.owners) + len(edge.writes)
    results = [x for x, wanted in zip(core.output, edge.differentiable, strict=False) if wanted]
    bases = {*results, *core.inputs}
    views = [x for x in core.output[kept:] if x not in bases and core.storage(x) in bases]
    values = core.derive(core.stage, core.lines, output=core.output[:kept])
    return differentiate(values, results, [*results, *views], bucket_bytes)


def _safe_to_save(joint: Trace, nodes: list[Node], edge: Edge) -> set[TensorProxy]:
    """The inputs and owners that eager saves, and that users therefore must not overwrite."""
    read = read_by_backward(joint, nodes) if nodes else set()
    values = zip(edge.owners, joint.output[0], strict=False)
    safe = {owner for owner, value in values if joint.storage(value) in read}
    return safe.union(x for x in tensors_in(joint.inputs) if x in read) - edge.overwritten


def _split(
    joint: Trace,
    nodes: list[Node],
    edge: Edge,
    safe: set[TensorProxy],
    chain: Sequence[Executor],
    numbers: list[NumberProxy],
) -> tuple[Trace, list[Trace]]:
    values, gradients = joint.output
    count = len(edge.owners)
    with building(joint.names) as built:
        owned: Any = own_memory(joint, values[:count], [x.strides for x in edge.owners])
    output = ((*owned, *values[count:]), gradients)
    joint = joint.derive(joint.stage, live_lines(joint.lines + built.lines, output), output=output)
    fragile = set(tensors_in(joint.inputs)) - safe
    fragile.update(
        joint.storage(x) for x, o in zip(owned, edge.owners, strict=True) if o not in safe
    )
    forward, backwards = split(joint, nodes, fragile, lambda line: is_fused(chain, line))
    if is_strict():
        for index, backward in enumerate(backwards):
            verify_pair(forward, checked(backward), index)
    returned = ((*owned, *numbers), *forward.output[1:]) if nodes else (*owned, *numbers)
    forward = forward.derive(forward.stage, forward.lines, output=returned)
    return add_writes(forward, edge.writes, values[count:]), backwards
