"""Decides what a call is: handled, a torch operation, pure, Python to step through, or native."""

from __future__ import annotations

import collections
import functools
import inspect
import operator
import sys
import types
from collections.abc import Sequence
from typing import Any

import torch

from thunder_like import torch_internals
from thunder_like.capture.handlers import DECLINED, HANDLERS, handles, handles_each
from thunder_like.capture.polyfills import OWN_NAMESPACES, protocols
from thunder_like.capture.pure import call_pure, is_pure, plain
from thunder_like.capture.python import ambient
from thunder_like.capture.python.attributes import call_special, field, get_attribute
from thunder_like.capture.python.libraries import obstacle_of, run_transform, runs_natively
from thunder_like.capture.recording.torch_calls import call_torch, is_torch_operation
from thunder_like.capture.stops import NotPlain, natively
from thunder_like.capture.tracer import Tracer
from thunder_like.capture.values import DESCRIPTOR_TYPES, is_singleton, is_tensor, type_of
from thunder_like.interpreter import (
    NULL,
    Frame,
    Generator,
    Raised,
    Undecodable,
    bind,
    decode,
    machine,
    semantics,
)
from thunder_like.ir import Obstacle, Unsupported

_HEAP_TYPE_FLAG = 1 << 9
# The built-in types whose instances the epilogue can make, or leave to a break.
_CONSTRUCTIBLE = (
    object, dict, list, set, collections.OrderedDict, collections.defaultdict, collections.deque,
    types.SimpleNamespace,
)  # fmt: skip


def dispatch(tracer: Tracer, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    kind = type(function)
    if kind is types.MethodType:
        if not tracer.outside.knows(function):
            return tracer.call(function.__func__, (function.__self__, *args), kwargs)
        instance = field(tracer, function, "__self__")
        return tracer.call(field(tracer, function, "__func__"), (instance, *args), kwargs)
    handler, is_torch = HANDLERS.get(id(function)), is_torch_operation(function)
    if handler is not None and not (is_torch and _is_overridden(tracer, function, args)):
        if kind is types.FunctionType and tracer.outside.knows(function):
            _pin(tracer, function)
        result = handler[1](tracer, *args, **kwargs)
        if result is not DECLINED:
            return result
    if kind is types.BuiltinFunctionType and isinstance(function.__self__, type):
        method = semantics.class_attribute(function.__self__, function.__name__)
        if type(method) is types.ClassMethodDescriptorType and id(method) in HANDLERS:
            return tracer.call(method, (function.__self__, *args), kwargs)
    if kind is types.FunctionType and function.__code__ is torch_internals.HIDING_WRAPPER:
        _pin(tracer, function)
        return tracer.call(get_attribute(tracer, function, "__wrapped__"), args, kwargs)
    if kind is types.FunctionType and (inner := torch_internals.without_dynamo_tagging(function)):
        _pin(tracer, function)
        return tracer.call(tracer.outside.trust(inner).value, args, kwargs)
    if kind is types.FunctionType and torch_internals.is_transform(function):
        return tracer.call(run_transform, (function, args, kwargs), {})
    if is_torch:
        _pin(tracer, function)
        try:
            return call_torch(tracer, function, args, kwargs)
        except NotPlain:
            if kind is not types.FunctionType:
                raise
    if kind is types.FunctionType or is_singleton(function) or kind.__module__ == "numpy":
        if is_pure(function):
            _pin(tracer, function)
            return call_pure(tracer, function, args, kwargs)
        if kind is types.FunctionType and not ambient.is_getter(function):
            return enter(tracer, function, args, kwargs)
    if ambient.is_getter(function):
        return ambient.ask(tracer, function, *args, **kwargs)
    if kind is types.BuiltinFunctionType and function.__name__ == "__new__":
        return _allocate(tracer, function.__self__, args, kwargs)
    if kind in DESCRIPTOR_TYPES and function.__name__ == "__init__":
        return _initialize(tracer, function, args, kwargs)
    if kind is types.BuiltinFunctionType or kind in DESCRIPTOR_TYPES:
        raise Unsupported(f"{function.__qualname__} is native code", obstacle_of(function))
    return call_special(tracer, function, "__call__", *args, **kwargs)


def _is_overridden(tracer: Tracer, function: Any, args: Sequence[Any]) -> bool:
    """Whether a subclass gets a torch function before the handler for plain tensors does."""
    if function is torch.Tensor.as_subclass:
        return False
    return any(is_tensor(x) and tracer.tensors.subclasses.overrides(x) for x in args)


def _pin(tracer: Tracer, function: Any) -> None:
    if type(function) is types.FunctionType and (known := tracer.outside.find(function)):
        tracer.outside.pin(known)


def enter(tracer: Tracer, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A frame for a Python function, or a generator that has one."""
    outside, name = tracer.outside, function.__qualname__
    known = outside.find(function)
    is_own = id(function.__globals__) in OWN_NAMESPACES
    closure = list(function.__closure__ or ())
    if known is not None and not (is_own and known.is_pinned) and known not in tracer.entered:
        tracer.entered.add(known)
        source = known.reaching(f"{known.name}.__code__", ".__code__")
        code_name = tracer.guards.constant(function.__code__, f"{name}_code")
        tracer.guards.require_identical(source, function.__code__, code_name)
        if not known.is_pinned:
            source = known.reaching(f"{known.name}.__globals__", ".__globals__")
            tracer.guards.require_identical(
                source, {}, outside.namespace(function.__globals__).name
            )
    if known is not None:
        for index, variable in enumerate(function.__code__.co_freevars):
            source = known.reaching(f"{known.name}.__closure__[{index}]", "")
            closure[index] = outside.defer(closure[index], source._replace(path=variable))
    if not is_own and runs_natively(function):
        raise Unsupported(f"{function.__module__}.{name} runs natively", obstacle_of(function))
    if function.__code__ in outside.history.shared.native_code:
        raise Unsupported(f"{name} runs natively", Obstacle.BUSY_PYTHON)
    if len(tracer.frames) > sys.getrecursionlimit():
        raise Unsupported("the recursion is too deep")
    try:
        code = decode(function.__code__)
    except Undecodable as error:
        raise Unsupported(f"{name} {error}", Obstacle.WHOLE_FUNCTION) from None

    def defaults() -> Sequence[Any]:
        values = function.__defaults__ if is_own else field(tracer, function, "__defaults__")
        return () if values is None else _Defaults(tracer, values)

    def keyword_default(name: str) -> Any:
        values = function.__kwdefaults__ if is_own else field(tracer, function, "__kwdefaults__")
        is_there = values is not None and tracer.mappings.contains(values, name)
        return [tracer.mappings.get(values, name)] if is_there else []

    variables = bind(code, args, kwargs, closure, defaults, keyword_default)
    if variables is None:
        natively(function, *[None] * len(args), **dict.fromkeys(kwargs))  # for CPython's message
    assert variables is not None
    frame = Frame(code, function.__globals__, variables, [])
    return tracer.new_generator(frame) if code.is_generator else frame


class _Defaults(Sequence[Any]):
    """Only the defaults that are used are guarded."""

    def __init__(self, tracer: Tracer, values: tuple[Any, ...]) -> None:
        self._sequences, self._values = tracer.sequences, values

    def __len__(self) -> int:
        return len(self._values)

    def __getitem__(self, index: Any) -> Any:
        return self._sequences.item(self._values, index)


@handles(type.__call__)
def _instantiate(tracer: Tracer, kind: type, /, *args: Any, **kwargs: Any) -> Any:
    lookup = tracer.classes.lookup
    tracer.classes.refuse_finalizer(kind)
    allocator = lookup(kind, "__new__")
    is_handled = allocator is tuple.__new__ or allocator is torch_internals.TensorBase.__new__
    if type(allocator) is types.BuiltinFunctionType and not is_handled:
        _require_constructible(allocator.__self__)
        is_inherited = lookup(kind, "__init__") is lookup(_first_built_in(kind), "__init__")
        if is_inherited and issubclass(kind, BaseException):
            return natively(kind, *args, **kwargs)
    return tracer.call(protocols.construct, (kind, *args), kwargs)


def _first_built_in(kind: type) -> type:
    return next(base for base in kind.__mro__ if not base.__flags__ & _HEAP_TYPE_FLAG)


def _require_constructible(base: Any) -> None:
    if base not in _CONSTRUCTIBLE and not issubclass(base, BaseException):
        raise Unsupported(f"a {base.__name__} is made by native code")


def _allocate(tracer: Tracer, base: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    _require_constructible(base)
    tracer.classes.refuse_finalizer(args[0])
    return natively(base.__new__, *args, **kwargs)


def _initialize(tracer: Tracer, method: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    _require_constructible(method.__objclass__)
    if method is not object.__init__ and tracer.outside.find(args[0]):
        raise Unsupported(f"a {type_of(args[0]).__name__} is initialised again")
    return natively(method, *args, **kwargs)


@handles(semantics.read_global)
def _read_global(tracer: Tracer, namespace: dict[str, Any], name: str) -> Any:
    if id(namespace) in OWN_NAMESPACES:
        return semantics.read_global(namespace, name)
    natively(semantics.end_laziness, namespace, name)  # like any import, it is done while tracing
    for scope in (namespace, semantics.builtins_of(namespace)):
        tracer.outside.namespace(scope)
        if (found := tracer.mappings.get(scope, name)) is not NULL:
            return found
    raise Raised(semantics.undefined(name))


@handles(globals)
def _globals(tracer: Tracer) -> Any:
    return tracer.namespace(tracer.frames[-1])


@handles(semantics.import_module)
def _import(tracer: Tracer, level: int, names: Any, namespace: dict[str, Any], name: str) -> Any:
    search_path = tracer.outside.find(sys.path)
    if search_path and search_path.is_changed:
        raise Unsupported("a module is imported after sys.path has changed")
    try:
        return natively(semantics.import_module, level, names, namespace, name)
    finally:
        if level == 0:
            tracer.mappings.get(tracer.outside.trust(sys.modules, "modules").value, name)


@handles_each(semantics.make_cell, semantics.unbound, semantics.undefined)
def _make(tracer: Tracer, function: Any, *args: Any) -> Any:
    return function(*args)


@handles(semantics.define_function)
def _define_function(tracer: Tracer, *values: Any) -> Any:
    """The closure must be of real cells, so an outside cell stays one."""
    *parts, code, namespace, names = values
    for index, name in enumerate(names):
        if name == "kwdefaults":
            parts[index] = dict(tracer.mappings.items(parts[index]))
        elif name != "annotate":
            parts[index] = tuple(tracer.sequences.items(parts[index]))
    return semantics.define_function(*parts, code, namespace, names)


@handles(semantics.read_cell)
def _read_cell(tracer: Tracer, cell: Any, name: str, is_free: bool) -> Any:
    known = tracer.outside.find(cell)
    if known is None:
        return natively(semantics.read_cell, cell, name, is_free)
    found = tracer.cell_writes.get(known, cell)
    if found is cell:
        if cell == types.CellType():
            raise Unsupported(f"{name} is not bound")
        source = known.reaching(f"{known.name}.cell_contents", "")
        found = tracer.outside.load(cell.cell_contents, source._replace(path=name))
    if found is NULL:
        raise Raised(semantics.unbound(name, is_free))
    return found


@handles(semantics.write_cell)
def _write_cell(tracer: Tracer, cell: Any, value: Any) -> None:
    known = tracer.outside.find(cell)
    if known is None:
        semantics.write_cell(cell, value)
    else:
        known.is_changed = True
        tracer.cell_writes[known] = value


@handles(machine.resume)
def _resume(tracer: Tracer, generator: Generator, message: Any) -> Any:
    generator = tracer.generator(generator)
    if generator.frame is None and type(message) is semantics.Thrown:
        return tracer.call(semantics.raise_thrown, (message,), {})  # it may be from before a break
    return tracer.resumed(generator, message)


@handles_each(sys.exc_info, sys.exception)
def _handled_exception(tracer: Tracer, function: Any) -> Any:
    error = tracer.handled()
    if error is None:
        error = ambient.ask(tracer, sys.exception)  # a caller's
    if function is sys.exception or error is None:
        return error if function is sys.exception else (None, None, None)
    return type(error), error, field(tracer, error, "__traceback__")


@handles_each(functools.partial, types.MethodType, staticmethod, classmethod)
def _wrap_callable(tracer: Tracer, kind: Any, /, *args: Any, **kwargs: Any) -> Any:
    if kind is functools.partial and args and type(args[0]) is functools.partial:
        args = (protocols.forward_call, *args)  # or the two would be merged, unguarded
    return natively(kind, *args, **kwargs)


@handles(functools.partial.__call__)
def _call_partial(tracer: Tracer, partial: Any, /, *args: Any, **kwargs: Any) -> Any:
    function, first, keywords = (field(tracer, partial, x) for x in ("func", "args", "keywords"))
    given = tracer.sequences.items(first)
    if any(item is getattr(functools, "Placeholder", NULL) for item in given):
        return DECLINED
    return tracer.call(function, (*given, *args), dict(tracer.mappings.items(keywords)) | kwargs)


@handles(staticmethod.__call__)
def _call_static(tracer: Tracer, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    return tracer.call(field(tracer, method, "__func__"), args, kwargs)


@handles(types.FunctionType.__call__, types.MethodType.__call__, operator.call)
def _call(tracer: Tracer, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return tracer.call(function, args, kwargs)


@handles(types.FunctionType.__get__)
def _bind(tracer: Tracer, function: Any, instance: Any, owner: Any = None) -> Any:
    return function if instance is None else types.MethodType(function, instance)


@handles_each(operator.attrgetter, operator.itemgetter)
def _make_getter(tracer: Tracer, kind: Any, *keys: Any) -> Any:
    return natively(kind, *plain(tracer, keys))


@handles_each(operator.attrgetter.__call__, operator.itemgetter.__call__)
def _use_getter(tracer: Tracer, method: Any, getter: Any, value: Any) -> Any:
    keys = getter.__reduce__()[1]
    if known := tracer.outside.find(getter):
        keys = tracer.outside.load(keys, known.reaching(f"{known.name}.__reduce__()[1]", ".keys"))
    is_attribute = method.__objclass__ is operator.attrgetter
    return tracer.call(
        protocols.get_attributes if is_attribute else protocols.get_items, (keys, value), {}
    )


@handles(inspect.signature)
def _signature(tracer: Tracer, function: Any) -> Any:
    """It is taken to stay the same for as long as the function's code does."""
    is_method = type(function) is types.MethodType
    inner = get_attribute(tracer, function, "__func__") if is_method else function
    known = tracer.outside.find(inner)
    if known is None or type(inner) is not types.FunctionType:
        return DECLINED
    tracer.outside.pin(known)
    field(tracer, inner, "__code__")
    return tracer.outside.trust(natively(inspect.signature, function)).value
