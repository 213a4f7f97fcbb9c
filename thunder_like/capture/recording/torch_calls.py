"""Hands a torch call to the recorder, and its results back to the frames."""

from __future__ import annotations

import contextlib
import functools
import operator
import types
from collections.abc import Callable
from typing import Any

import torch

from thunder_like import torch_internals
from thunder_like.capture.effects.subclasses import Shell, Subclassed
from thunder_like.capture.guards.prologue import Source
from thunder_like.capture.polyfills import torch_parts
from thunder_like.capture.pure import call_pure, plain
from thunder_like.capture.stops import Failed, NotPlain
from thunder_like.capture.tracer import Tracer
from thunder_like.capture.values import (
    SymbolicSize,
    Varying,
    is_constant,
    is_instance,
    is_singleton,
    is_symbolic,
    is_tensor,
    make_size,
    numpy_types,
    type_of,
)
from thunder_like.ir import BoundSymbol, NumberProxy, Obstacle, Symbol, Trace, Unsupported
from thunder_like.ir.proxies import leaves, map_leaves, tensors_in
from thunder_like.ops.finding import FINDING
from thunder_like.ops.recording import TracedTensor, transformed_base, unwrap
from thunder_like.ops.registry import OPENED, OPENED_FOR_NUMBERS
from thunder_like.ops.symbolic import SYMBOLIC_TYPES, from_torch, to_torch

# These use a tensor's memory, identity or place in autograd's graph, of which a trace has none.
_NATIVE = {
    "apply_", "backward", "const_data_ptr", "data_ptr", "detach_", "from_file",
    "frombuffer", "is_pinned", "is_set_to", "is_shared", "is_inference", "map2_", "map_",
    "module_load", "numpy", "pin_memory", "record_stream", "register_hook",
    "register_post_accumulate_grad_hook", "retain_grad", "set_", "share_memory_", "storage",
    "storage_type", "untyped_storage", "__array__", "__array_wrap__", "__deepcopy__", "__dir__",
    "__dlpack__", "__dlpack_device__", "__format__", "__reduce_ex__", "__repr__", "__setstate__",
}  # fmt: skip
_READ_VALUES = {"item", "__bool__", "__int__", "__float__", "__index__", "int", "float", "nonzero"}
_OBSTACLES = {
    **dict.fromkeys(
        ("__bool__", "equal", "allclose", "is_nonzero", "__contains__"), Obstacle.TRUTH
    ),
    **dict.fromkeys(("numpy", "__array__", "__array_wrap__"), Obstacle.NUMPY),
    **dict.fromkeys(("__format__", "__repr__"), Obstacle.OUTPUT),
    "backward": Obstacle.BACKWARD,
    "nonzero": Obstacle.SHAPE,
}
_OPERATOR_TYPES = (torch_internals.OpOverload, torch_internals.OpOverloadPacket)
_KEEP_ARRAYS = {"from_numpy", "as_tensor", "asarray", "new"}  # as `FloatTensor` and the like do
_PYTHON_MODULES = {"torch.nn.functional", "torch.functional", torch.masked.sum.__module__}


def _is_torchs_python(function: Any) -> bool:
    """What a user has put in its place must be stepped through, since it may read anything."""
    if type(function) is not types.FunctionType:
        return False
    return str(function.__globals__.get("__name__")).startswith("torch.")


@functools.cache
def _operations() -> dict[int, tuple[Any, str]]:
    """Every function that the recorder can follow, with a name that reaches it."""
    found: dict[str, Any] = {}
    for prefix, namespace in torch_internals.OPERATOR_NAMESPACES.items():
        names = [name for name in dir(namespace) if not name.startswith("__")]
        found |= {f"{prefix}.{name}": getattr(namespace, name) for name in names}
    modules = torch.linalg, torch.special, torch.fft, torch.nn.functional, torch.masked
    for prefix, module in [*((x.__name__, x) for x in modules), ("torch", torch.functional)]:
        known = set(map(id, found.values()))
        for name, value in vars(module).items():
            is_own = getattr(value, "__module__", None) in _PYTHON_MODULES and name[0] != "_"
            if id(value) in known or (is_own and _is_torchs_python(value)):
                found[f"{prefix}.{name}"] = value
    for name in dir(torch.Tensor):
        method = getattr(torch.Tensor, name)
        owner = getattr(method, "__objclass__", None)
        is_own = owner is torch_internals.TensorBase or _is_torchs_python(method)
        if is_own and (name[0] != "_" or name.endswith("__") or hasattr(torch.ops.aten, name)):
            found[f"torch.Tensor.{name}"] = method
    return {id(value): (value, name) for name, value in found.items() if callable(value)}


def is_torch_operation(function: Any) -> bool:
    return id(function) in _operations() or issubclass(type(function), _OPERATOR_TYPES)


def is_operand(value: Any) -> bool:
    """Whether an operator between it and a tensor is torch's to carry out."""
    return (
        is_tensor(value)
        or is_instance(value, (int, float, *numpy_types("number")))
        or is_constant(value)
    )


def _symbol(function: Any) -> Symbol | None:
    if id(function) in _operations():
        name = _operations()[id(function)][1]
        with contextlib.suppress(AttributeError):
            if operator.attrgetter(name.removeprefix("torch."))(torch) is function:
                return Symbol(name, function)
    name = getattr(function, "__name__", "")
    return (
        Symbol(f"operator.{name}", function)
        if id(vars(operator).get(name)) == id(function)
        else None
    )


class Arguments:
    """Turns what frames hold into what torch's own code can take."""

    def __init__(
        self, tracer: Tracer, name: str, payload: Callable[[Any], Any] | None = None
    ) -> None:
        self._tracer, self._payload = tracer, payload
        # To the others a NumPy number is just a number.
        self._sees_dtypes = name in ("tensor", "as_tensor", "asarray")
        self.arrays: list[Any] = []
        self.wrappers: list[TracedTensor] = []
        self.is_transformed = torch_internals.are_transforms_active()

    def convert_call(self, args: Any, kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        return list(map(self.convert, args)), {key: self.convert(x) for key, x in kwargs.items()}

    def convert(self, value: Any) -> Any:
        tracer, kind = self._tracer, type(value)
        if is_constant(value):
            return value
        if is_tensor(value):
            if base := transformed_base(value):
                self.wrappers += base
                self.is_transformed = True
                return value
            if self._payload is not None:
                return self._payload(value)
            self.wrappers.append(tracer.tensors.wrapper(value, tracer.steps))
            return self.wrappers[-1]
        if issubclass(kind, NumberProxy):
            return to_torch(value)
        if kind is Varying and is_instance(value, numpy_types("number")) and not self._sees_dtypes:
            return self.convert(call_pure(tracer, type(value.hint).item, (value,), {}))
        if issubclass(kind, list | tuple):
            items = [self.convert(item) for item in tracer.sequences.items(value)]
            if kind is SymbolicSize:  # `x.new(size)` would take a tuple for data
                return torch.Size(items)
            return items if issubclass(kind, list) else tuple(items)
        if kind is slice:
            return slice(*self.convert((value.start, value.stop, value.step)))
        if kind is Varying or (
            is_singleton(value) and (is_instance(value, type) or not callable(value))
        ):
            return plain(tracer, value)
        known = tracer.outside.find(value)
        if kind is torch.Generator and known:
            if tracer.outside.history.keeps_being_replaced(known.path, id(value)):
                raise Unsupported(
                    f"{known.path} is another generator on each call", Obstacle.KEEPS_CHANGING
                )
            return tracer.outside.pin(known).value
        if issubclass(kind, numpy_types("ndarray")) and not known:
            self.arrays.append(tracer.arrays.read(value))
            return value.copy("K")
        raise NotPlain(f"a {type_of(value).__name__} is given to a torch function")


def for_frames(tracer: Tracer, value: Any) -> Any:
    kind = type(value)
    if kind is TracedTensor:
        visible = tracer.tensors.visible(value)
        if (
            visible is value
            and value.requires_grad
            and value.alias.parent is None
            and value.is_leaf
        ):
            tracer.histories.add_leaf(value, tracer.steps)
        return visible
    if kind is Shell and (holder := tracer.tensors.subclasses.holder(value)) is not value:
        return holder
    if transformed_base(value):
        return value
    if kind in SYMBOLIC_TYPES:
        return from_torch(value)
    if kind is torch.Size:
        return make_size([from_torch(size) for size in value])
    if issubclass(kind, list | tuple):
        return kind([for_frames(tracer, item) for item in value])
    if not is_constant(value):
        raise Unsupported(f"a torch function returned a {kind.__name__} that cannot be traced")
    return value


def _is_opened(function: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    if function not in OPENED_FOR_NUMBERS:
        return function in OPENED
    values = [*args, *kwargs.values()]
    values += [x for value in values if type(value) in (tuple, list, SymbolicSize) for x in value]
    return any(map(is_symbolic, values))


def call_torch(tracer: Tracer, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    try:
        return (tracer.dispatch_torch or trace_torch_call)(tracer, function, args, kwargs)
    except Subclassed:
        pass
    return tracer.call(torch_parts.call_on_subclasses, (function, tuple(args), kwargs), {})


def trace_torch_call(tracer: Tracer, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name = getattr(function, "__name__", "")
    if name in _NATIVE:
        raise Unsupported(f"{name} needs a real tensor", _OBSTACLES.get(name, Obstacle.REAL_TENSOR))
    if type(function) is types.FunctionType and _is_opened(function, args, kwargs):
        raise NotPlain(f"{name} is stepped through")
    if "attention" in name:
        tracer.modes.guard_attention()
    arguments, built, recorder = Arguments(tracer, name), tracer.builder, tracer.tensors.recorder
    args, kwargs = arguments.convert_call(args, kwargs)
    built.location, writes = tracer.location(), recorder.writes
    try:
        operands = () if arguments.is_transformed else map_leaves(unwrap, (args, kwargs))
        roots = {x.alias.root: x.alias.root.read() for x in arguments.wrappers}
        start = len(built.lines)
        result = recorder.run(function, args, kwargs)
        visible = for_frames(tracer, result)
    except Unsupported as error:
        if name in _READ_VALUES:
            raise Unsupported(
                f"{name.strip('_')}() needs a tensor's values", _OBSTACLES.get(name, Obstacle.VALUE)
            ) from None
        raise Failed(f"{name or function}: {error}", _OBSTACLES.get(name, error.obstacle)) from None
    except Exception as error:
        if torch_internals.asked_for_values(error):
            raise Failed(f"{name or function} needs a tensor's values", Obstacle.OTHER) from None
        raise Failed(
            f"{name or function} raised {type(error).__name__}: {error}", Obstacle.RAISES
        ) from None
    if name in _KEEP_ARRAYS or name.endswith("Tensor"):
        for array in arguments.arrays:
            tracer.arrays.share(array, result)
    if any(map(_may_use_current_device, built.lines[start:])):
        getter = tracer.guards.constant(torch.cuda.current_device)
        source = Source(f"{getter}()", "the current CUDA device")
        tracer.guards.require_equal(source, torch.cuda.current_device())
    for proxy in recorder.placed:
        require_no_offset(tracer, tracer.tensors.by_proxy[proxy].wrapper)
    recorder.placed.clear()
    if recorder.writes != writes:
        tracer.tensors.note_writes(roots, tracer.steps)
    elif operands and len(built.lines) > start and not torch_internals.is_any_autocast_enabled():
        children = tuple(built.lines[start:])
        is_plain = not any(child.symbol in FINDING for child in children)
        if (
            is_plain
            and (symbol := _symbol(function))
            and all(type(x) is TracedTensor for x in leaves(result))
        ):
            output = map_leaves(unwrap, result)
            line = BoundSymbol(
                symbol, tuple(operands[0]), operands[1], output, children, built.location
            )
            line.tracked, line.recompute = children[0].tracked, built.recompute
            tracer.calls.append(line)
    return visible


def _may_use_current_device(line: BoundSymbol) -> bool:
    """Whether its result is on a GPU that none of its operands is on, where there are several."""
    devices = {x.device for x in line.outputs}.difference(x.device for x in line.inputs)
    return any(device.type == "cuda" for device in devices) and torch.cuda.device_count() > 1


def require_no_offset(tracer: Tracer, wrapper: TracedTensor) -> None:
    """A trace takes every input to start where its storage starts."""
    if entry := tracer.tensors.input_under(wrapper):
        offset = entry.known.value.storage_offset()
        tracer.guards.forbid(
            f"{'not ' if offset else ''}{entry.known.name}.storage_offset()",
            f"{entry.known.path} starts elsewhere in its storage",
        )
        if offset:
            raise Unsupported(f"the place of {entry.known.path} in its storage is used")


def grouped_by_call(trace: Trace, calls: list[BoundSymbol]) -> Trace:
    """Show the user's calls, wherever the rest of the trace needs nothing but their results."""
    returned = set(tensors_in(trace.output))
    parents: dict[BoundSymbol, BoundSymbol] = {}
    for call in calls:
        inside = call.children
        if (
            len(inside) == 1
            and call.outputs == inside[0].outputs
            and call.inputs == inside[0].inputs
        ):
            parents[inside[0]] = call  # the commonest case, in which nothing is hidden
            continue
        made = {x for child in call.children for x in child.outputs}
        hidden = made.difference(call.outputs)
        is_closed = made.issuperset(call.outputs) and returned.isdisjoint(hidden)
        # `x.view_as(y)` names a tensor that its operators do not read, so it may be no input.
        is_closed &= all(x in trace.consumers or x in trace.producers for x in call.inputs)
        is_uniform = all(child.tracked == call.tracked for child in call.children)
        if (
            is_closed
            and is_uniform
            and all(set(inside).issuperset(trace.consumers.get(x, ())) for x in hidden)
        ):
            parents.update(dict.fromkeys(call.children, call))
    lines = list(dict.fromkeys(parents.get(line, line) for line in trace.lines))
    return trace.derive(trace.stage, lines)
