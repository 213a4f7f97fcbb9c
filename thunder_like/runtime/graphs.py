"""Records the kernels of a forward or a backward as a CUDA graph, and replays them.

A graph has its addresses built in. An input that stays where it was, as a weight does, is read in
place, and any other is copied to memory of the graph's own. Results are copied out, so nothing that
a user holds is ever overwritten. What a forward saves for its backward is only lent.

Note [Sharing a pool]
The graphs of a stream share one pool, and each keeps its own results allocated. So a replay can
overwrite only its own results, and those of later graphs, which may lie where it had temporaries.
While any of those is lent out, the call runs without its graph.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from thunder_like import torch_internals
from thunder_like.ir import Location, Tag, TensorProxy, Trace
from thunder_like.ir.numbers import same
from thunder_like.ir.proxies import leaves, map_leaves, tensors_in
from thunder_like.ops import finding
from thunder_like.ops.registry import aten, named_arguments
from thunder_like.ops.rules.control_flow import kind_of
from thunder_like.ops.structure import copy_span

MOST_GRAPHS = 8  # of one trace: there is one for each set of sizes, and for each stream
_MOST_SIGHTINGS = 256
_BYTES_FOR_A_CALL = 32 * 2**20  # a GPU copies these in about the time that Python makes a call
_EFFICIENT_ATTENTION = (
    aten._scaled_dot_product_efficient_attention.default,
    aten._scaled_dot_product_efficient_attention_backward.default,
)
_address = torch.Tensor.data_ptr

Note = Callable[[tuple[str, Location | None]], None]


def with_graphs(trace: Trace, note: Note, saved: Any = ()) -> Callable[..., Any]:
    """The trace's function. `note` is told why it has no graph, and the line that is the cause."""
    if obstacle := _obstacle(trace):
        note(obstacle)
        return trace.function
    lent = set(tensors_in(saved)) - set(tensors_in(trace.output[:1]))
    if not _is_worth_copying(trace, [x for x in tensors_in(trace.output) if x not in lent]):
        note(("copying its results out of a graph would take longer than its launches", None))
        return trace.function
    return _Graphed(trace, note, lent)


def _obstacle(trace: Trace) -> tuple[str, Location | None] | None:
    devices = [x.device for line in trace.lines for x in line.outputs if x.device.type == "cuda"]
    if not devices:
        return "it does no work on a GPU", None
    for line in (part for step in trace.lines for part in step.children or (step,)):
        name = line.symbol.name
        tensors = [*line.inputs, *line.outputs]
        if line.symbol in _EFFICIENT_ATTENTION:
            # It keeps its random state on the host, or on the GPU while it is recorded. A backward
            # that is not recorded would read a GPU's address as the host's.
            if not same(named_arguments(line)["dropout_p"], 0):
                return f"{name} has dropout", line.location
            tensors = line.outputs[:1]
        if other := next((x.device for x in tensors if x.device != devices[0]), None):
            return f"{name} uses a tensor on {other}", line.location
        if kind_of(line):
            return f"{name} chooses on the host which kernels run", line.location
        if line.symbol in (*finding.FINDING, finding.check):
            return "Python needs a tensor's values in the middle of it", line.location
        if line.symbol.is_foreign:
            return f"{name} may do work that a graph would not repeat", line.location
        if any(isinstance(leaf, torch.Generator) for leaf in leaves((line.args, line.kwargs))):
            return f"{name} has a generator of its own", line.location
    return None


def _is_worth_copying(trace: Trace, results: Sequence[TensorProxy]) -> bool:
    calls = sum(not line.has(Tag.VIEW) for line in trace.lines)
    return sum(x.bytes_hint for x in results) <= _BYTES_FOR_A_CALL * calls


class Driver:
    """What graphs need of CUDA, for one stream."""

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._side = _side_stream(stream.device)
        self._pool = torch.cuda.graph_pool_handle()
        self._first: Any = None

    @staticmethod
    def current_stream(device: torch.device) -> Any:
        """None while the caller records a graph of their own."""
        is_recording = torch.cuda.is_current_stream_capturing()
        return None if is_recording else torch.cuda.current_stream(device)

    def record(self, work: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        """A function that replays the work, which has not run yet, and the work's results."""
        graph = torch.cuda.CUDAGraph()
        self._first = self._first or graph  # torch frees a pool with its last graph
        with torch.cuda.stream(self._side), _refusing_to_wait():
            with torch_internals.compiler_context():  # it makes tensors that every replay writes
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                results = work()
            finally:
                graph.capture_end()
        return graph.replay, results


_side_stream = functools.cache(torch.cuda.Stream)


@contextlib.contextmanager
def _refusing_to_wait() -> Iterator[None]:
    """Torch then raises before it waits for the GPU. CUDA's own error would spoil the stream."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(mode)


class _Pool:
    """See Note [Sharing a pool]."""

    def __init__(self, stream: Any) -> None:
        self.driver = Driver(stream)
        self.count = 0
        self.loans: weakref.WeakSet[_Loan] = weakref.WeakSet()
        self.lenders: weakref.WeakValueDictionary[int, _Graph] = weakref.WeakValueDictionary()

    def is_free_for(self, graph: _Graph) -> bool:
        return all(loan.serial < graph.serial for loan in self.loans)


class _Loan:
    """The tensors that one replay has lent hold this, so it lives as long as any of them."""

    def __init__(self, serial: int) -> None:
        self.serial = serial


_pools: weakref.WeakValueDictionary[Any, _Pool] = weakref.WeakValueDictionary()
_lock = threading.RLock()  # from copying the inputs in to copying the results out


class _Sighting(NamedTuple):
    """The inputs of the first call with some sizes."""

    addresses: list[int]
    borrowed: set[int]


def _borrowed(addresses: list[int], pool: _Pool | None) -> set[int]:
    """Which of them a graph has lent. Ask at once: a freed address may be a graph's later."""
    return {n for n, address in enumerate(addresses) if pool and address in pool.lenders}


class _Graphed:
    """A set of sizes runs once as it is, which also starts the libraries, and is then recorded."""

    def __init__(self, trace: Trace, note: Note, lent: set[TensorProxy]) -> None:
        self.trace, self.note = trace, note
        self.device = next(
            x.device for x in tensors_in([*trace.producers]) if x.device.type == "cuda"
        )
        self.tensor_places = [n for n, x in enumerate(trace.inputs) if type(x) is TensorProxy]
        self.number_places = [n for n, x in enumerate(trace.inputs) if type(x) is not TensorProxy]
        parts = [part for line in trace.lines for part in line.children or (line,)]
        inner = trace.derive("", parts)
        written = {inner.storage(part.inputs[0]) for part in parts if part.has(Tag.WRITES)}
        self.written = [n for n, x in enumerate(trace.inputs) if x in written]
        self.lent = [type(x) is TensorProxy and x in lent for x in leaves(trace.output)]
        self.graphs: dict[Any, _Graph] = {}
        self.sightings: dict[Any, _Sighting] = {}
        self.has_failed = False

    def __call__(self, *arguments: Any) -> Any:
        stream = Driver.current_stream(self.device)
        if stream is None or self.has_failed or torch_internals.has_saved_tensor_hooks():
            return self.trace.function(*arguments)
        inputs = [x for group in arguments for x in group] if self.trace.groups else [*arguments]
        with _lock:
            if graph := self.graph_for(stream, inputs):
                return graph.replay(inputs)
        del inputs  # a backward frees them as it goes
        return self.trace.function(*arguments)

    def graph_for(self, stream: Any, inputs: list[Any]) -> _Graph | None:
        # A cotangent may come in any layout, or not at all.
        varying = inputs[len(inputs) - len(self.trace.groups.get("cotangents", ())) :]
        layouts = tuple(x if x is None else x.stride() for x in varying)
        key = stream, repr([inputs[n] for n in self.number_places]), layouts
        addresses = [
            0 if x is None else _address(x) for x in map(inputs.__getitem__, self.tensor_places)
        ]
        graph = self.graphs.get(key)
        if graph is not None and graph.fits(addresses):
            return graph if graph.pool.is_free_for(graph) else None
        if graph is None and len(self.graphs) == MOST_GRAPHS:
            self.note((f"it has graphs for {MOST_GRAPHS} other sets of sizes and numbers", None))
            return None
        if graph is None and key not in self.sightings:
            if len(self.sightings) == _MOST_SIGHTINGS:
                self.sightings.clear()
            self.sightings[key] = _Sighting(addresses, _borrowed(addresses, _pools.get(stream)))
            return None
        pool = _pools.get(stream) or _pools.setdefault(stream, _Pool(stream))
        earlier = graph or self.sightings[key]
        borrowed = _borrowed(addresses, pool)
        if any(earlier.addresses[n] in pool.lenders for n in earlier.borrowed - borrowed):
            return None  # the forward ran without its graph, this once
        fixed = [
            address if address == earlier.addresses[n] or n in borrowed else None
            for n, address in enumerate(addresses)
        ]
        try:
            self.graphs[key] = _Graph(self, pool, inputs, fixed)
        except RuntimeError as error:
            self.has_failed = True
            self.note((f"recording it failed: {str(error).strip().splitlines()[0]}", None))
        return None if self.has_failed else self.graphs[key]

    def run(self, inputs: list[Any]) -> Any:
        rest = iter(inputs)
        groups = [[next(rest) for _ in group] for group in self.trace.groups.values()]
        return self.trace.function(*groups or inputs)


class _Graph:
    def __init__(
        self, owner: _Graphed, pool: _Pool, inputs: list[Any], addresses: list[Any]
    ) -> None:
        """`addresses` has None for each tensor that moves."""
        self.pool, self.addresses, self.written = pool, addresses, owner.written
        self.borrowed = _borrowed(addresses, pool)
        self.fixed = [n for n, address in enumerate(addresses) if address is not None]
        self.expected = [addresses[n] for n in self.fixed]
        self.moving = [
            p for p, at in zip(owner.tensor_places, addresses, strict=True) if at is None
        ]
        with torch_internals.compiler_context():  # a later call may not be in inference mode
            own = {n: copy_span(inputs[n]) for n in self.moving}
        given = [own.get(n, x) for n, x in enumerate(inputs)]
        self.launch, results = pool.driver.record(lambda: owner.run(given))
        self.serial = pool.count = pool.count + 1
        self.copies = [_span(own[n]) for n in self.moving]
        self.stale = [(n, _span(own[n])) for n in self.written if n in own]

        # Each result is an input, a view of memory that the graph or an input has, or a number.
        self.sources: list[tuple[Callable[..., Any], Any]] = []
        places = {id(x): n for n, x in enumerate(given) if isinstance(x, torch.Tensor)}
        storages = {torch_internals.storage_identity(given[n]): n for n in places.values()}
        slots: dict[int, _Slot] = {}
        for x, is_lent in zip(leaves(results), owner.lent, strict=True):
            if not isinstance(x, torch.Tensor) or id(x) in slots:
                continue
            slots[id(x)] = _Slot(len(self.sources))
            if id(x) in places:
                self.sources.append((_input, places[id(x)]))
            elif (base := storages.get(torch_internals.storage_identity(x))) is not None:
                shift = x.storage_offset() - given[base].storage_offset()
                self.sources.append((_view_of_input, (base, x.shape, x.stride(), shift)))
            else:
                self.sources.append((_lend if is_lent else _fresh, x))
        self.layout = map_leaves(lambda x: slots.get(id(x), x), results)
        self.copied = [n for n, (make, _) in enumerate(self.sources) if make is _fresh]
        self.originals = [_span(self.sources[n][1]) for n in self.copied]
        self.lent = [n for n, (make, _) in enumerate(self.sources) if make is _lend]
        pool.lenders.update({_address(self.sources[n][1]): self for n in self.lent})

    def fits(self, addresses: list[int]) -> bool:
        return [*map(addresses.__getitem__, self.fixed)] == self.expected

    def replay(self, inputs: list[Any]) -> Any:
        torch_internals.copy_all(self.copies, [_span(inputs[n]) for n in self.moving])
        self.launch()
        made = [make(source, inputs) for make, source in self.sources]
        torch_internals.copy_all([_span(made[n]) for n in self.copied], self.originals)
        for place, copy in self.stale:
            _span(inputs[place]).copy_(copy)
        torch_internals.increment_versions([inputs[n] for n in self.written])
        if self.lent:
            loan = _Loan(self.serial)
            self.pool.loans.add(loan)
            for n in self.lent:
                made[n]._thunder_like_loan = loan
        return map_leaves(lambda x: made[x] if type(x) is _Slot else x, self.layout)


class _Slot(int):
    """The place of a result among those of a replay."""


def _input(place: int, inputs: list[Any]) -> Any:
    return inputs[place]


def _view_of_input(view: Any, inputs: list[Any]) -> Any:
    place, shape, strides, shift = view
    return inputs[place].as_strided(shape, strides, inputs[place].storage_offset() + shift)


def _lend(x: torch.Tensor, inputs: list[Any]) -> Any:
    return x.detach()


def _fresh(x: torch.Tensor, inputs: list[Any]) -> Any:
    return x.new_empty_strided(x.shape, x.stride())


def _span(x: torch.Tensor) -> torch.Tensor:
    """A tensor that can be copied to: all the memory that an expanded one shows, and no more."""
    if 0 not in x.stride():
        return x
    shape = [
        size if stride else min(size, 1) for size, stride in zip(x.shape, x.stride(), strict=True)
    ]
    return x.as_strided(shape, x.stride())
