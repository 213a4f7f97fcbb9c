"""`jit`, and the objects that it returns."""

from __future__ import annotations

import copy
import dataclasses
import functools
import gc
import operator
import sys
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, overload

import torch

from thunder_like import torch_internals
from thunder_like.executors.base import Executor
from thunder_like.executors.cpu.native.pool import release_memory
from thunder_like.executors.selection import resolve
from thunder_like.exporting.loading import LoadedProgram
from thunder_like.runtime.compiler import Compiler
from thunder_like.runtime.lock import compiler_lock
from thunder_like.runtime.pipeline import Transform
from thunder_like.runtime.segments import MOST_COMPILATIONS, Options
from thunder_like.runtime.switches import ANOTHER_TRACER, why_off

Target = TypeVar("Target", bound=Callable[..., Any])


@overload
def jit(f: Target, **options: Any) -> Target: ...
@overload
def jit(f: None = None, **options: Any) -> Callable[[Target], Target]: ...
def jit(
    f: Any = None,
    *,
    executors: Iterable[str | Executor] | None = None,
    transforms: Iterable[Transform] = (),
    dynamic: bool | None = None,
    fullgraph: bool = False,
    freeze: bool = False,
    exact: bool = False,
    cuda_graphs: bool = False,
    max_compilations: int = MOST_COMPILATIONS,
    **unknown: Any,
) -> Any:
    """Compile a function, method or module. It works as a decorator too, with options or without.

    Args:
        executors: The chain that runs the trace, by name or as `Executor` objects. The names are
            `nvfuser`, `triton`, `cpu`, `torch_compile` and `torch`, which always comes last.
        transforms: Functions from trace to trace, applied before differentiation.
        dynamic: `None` makes sizes and numbers symbolic once they are seen to change, `True` from
            the first call, and `False` never.
        fullgraph: Raise, naming the line, if a call is not one trace.
        freeze: Let weights be folded and prepacked, for inference.
        exact: Draw the random numbers that eager draws, and use no method that rounds very
            differently from eager's, such as Winograd's convolution.
        cuda_graphs: Record the kernels of a call on a GPU once, and replay them with one launch.
        max_compilations: For one place in the program. Past it, the step that reads what keeps
            changing runs natively.
    """
    if unknown:
        valid = ", ".join(field.name for field in dataclasses.fields(Options))
        raise TypeError(f"jit has no option {next(iter(unknown))!r}; its options are {valid}")
    if dynamic is not None and type(dynamic) is not bool:
        raise TypeError(f"`dynamic` is None, True or False, not {dynamic!r}")
    if type(max_compilations) is not int:
        raise TypeError(f"`max_compilations` is an integer, not {max_compilations!r}")
    if max_compilations < 1:
        raise ValueError(f"`max_compilations` must be at least 1, not {max_compilations}")
    steps = None if callable(transforms) else tuple(transforms)
    if steps is None or not all(map(callable, steps)):
        raise TypeError("`transforms` is a list of functions from trace to trace")
    chain = None if executors is None else resolve(executors)
    switches = bool(fullgraph), bool(freeze), bool(exact), bool(cuda_graphs)
    options = Options(chain, steps, dynamic, *switches, max_compilations)
    return functools.partial(_wrap, options=options) if f is None else _wrap(f, options)


def _wrap(target: Any, options: Options) -> Any:
    if isinstance(target, JittedModule):
        target = target._jit_original
    if isinstance(target, torch.nn.Module):
        return _share_state(_new_wrapper(type(target), Compiler(options)), target)
    if isinstance(target, staticmethod | classmethod):
        return type(target)(JittedFunction(target.__func__, options))
    if not callable(target):
        raise TypeError(f"jit takes a function, method or module, not a {type(target).__name__}")
    return JittedFunction(target, options)


class JittedFunction:
    __slots__ = ("__dict__", "__weakref__", "_jit_compiler", "_jit_original", "_jit_unbound")

    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        self._jit_original, self._jit_compiler = function, Compiler(options)
        self._jit_unbound: JittedFunction | None = None
        functools.update_wrapper(self, function, updated=())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (reason := why_off()) is None:
            return self._jit_compiler.call(self._jit_original, args, kwargs)
        if reason is ANOTHER_TRACER:
            return self._jit_original(*args, **kwargs)
        return self._jit_compiler.call_natively(reason, self._jit_original, args, kwargs)

    @property
    def __func__(self) -> JittedFunction:
        """Libraries wrap a method by taking it apart, as `LRScheduler` does an optimizer's step."""
        if self._jit_unbound is None:
            method: Any = self._jit_original
            self._jit_unbound = JittedFunction(method.__func__, self._jit_compiler.options)
            self._jit_unbound._jit_compiler = self._jit_compiler
        return self._jit_unbound

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        binds = instance is not None and hasattr(type(self._jit_original), "__get__")
        is_bound = type(self._jit_original) is types.MethodType
        return types.MethodType(self, instance) if binds and not is_bound else self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_jit_"):
            raise AttributeError(name)
        return getattr(self._jit_original, name)

    def __reduce__(self) -> Any:
        original, name = self._jit_original, getattr(self, "__qualname__", "")
        module = sys.modules.get(self.__module__)
        if (
            name
            and functools.reduce(lambda x, part: getattr(x, part, None), name.split("."), module)
            is self
        ):
            return name  # it has taken the function's place, as a decorator's result does
        if type(original) is types.MethodType:
            # Looking the method up by name could find this very wrapper.
            return _bound, (original.__func__, original.__self__, self._jit_compiler.options)
        return JittedFunction, (original, self._jit_compiler.options)

    def __deepcopy__(self, memo: dict[int, Any]) -> JittedFunction:
        return JittedFunction(copy.deepcopy(self._jit_original, memo), self._jit_compiler.options)

    def __repr__(self) -> str:
        return f"<jitted {self._jit_original!r}>"


def _bound(function: Any, instance: Any, options: Options) -> JittedFunction:
    return JittedFunction(types.MethodType(function, instance), options)


class JittedModule:
    """Mixed into a subclass of a module's own class. An instance shares the module's `__dict__`.

    Other tracers know a module by its place in the model, so for them it acts as the original.
    """

    __slots__ = ()
    _jit_original: Any
    _jit_compiler: Compiler

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Any:
        """Library code copies a module by filling in a blank one."""
        kind: Any = cls.__bases__[1]
        return kind.__new__(kind, *args, **kwargs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (reason := why_off()) is None:
            return self._jit_compiler.call(self._jit_original, args, kwargs)
        if reason is ANOTHER_TRACER:
            return super().__call__(*args, **kwargs)  # type: ignore[misc]
        return self._jit_compiler.call_natively(reason, self._jit_original, args, kwargs)

    @property
    def __class__(self) -> type:
        """Parametrizations and FSDP give a module a new class, which they derive from this one."""
        return type(self._jit_original)

    @__class__.setter
    def __class__(self, kind: type) -> None:
        self._jit_original.__class__ = _plain_class(kind)
        _set_class(self, _wrapper_class(type(self._jit_original)))

    def __getattr__(self, name: str) -> Any:
        """The original may have been given another class since, with more properties."""
        if name in _Slots.__slots__:
            raise AttributeError(name)
        return getattr(self._jit_original, name)

    def _replicate_for_data_parallel(self) -> Any:
        """Replicas are made for every step, so they share what is compiled."""
        replica = self._jit_original._replicate_for_data_parallel()
        return _share_state(_new_wrapper(type(replica), self._jit_compiler), replica)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _wrap, (self._jit_original, self._jit_compiler.options)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        compiler = Compiler(self._jit_compiler.options)
        twin = memo[id(self)] = _new_wrapper(type(self._jit_original), compiler)
        return _share_state(twin, copy.deepcopy(self._jit_original, memo))

    def __copy__(self) -> Any:
        return _wrap(copy.copy(self._jit_original), self._jit_compiler.options)


class _Slots:
    """Python lets an object change its class only if both have their slots from one base."""

    __slots__ = ("_jit_compiler", "_jit_original")


class _WrapperType(type):
    """What library code does with `type(module)` is done with the original's class."""

    def __new__(cls, name: str, bases: tuple[type, ...], namespace: Any, **options: Any) -> Any:
        if bases[0] is JittedModule:
            return super().__new__(cls, name, bases, namespace, **options)
        return type(name, tuple(map(_plain_class, bases)), namespace, **options)

    def __call__(cls, /, *args: Any, **kwargs: Any) -> Any:
        return _plain_class(cls)(*args, **kwargs)


_set_class = vars(object)["__class__"].__set__
_wrapper_classes: weakref.WeakValueDictionary[type, type] = weakref.WeakValueDictionary()


def _plain_class(kind: type) -> type:
    return kind.__bases__[1] if isinstance(kind, _WrapperType) else kind


@functools.cache
def _wrapper_type(metaclass: Any) -> Any:
    if metaclass is type:
        return _WrapperType
    return type(metaclass.__name__, (_WrapperType, metaclass), {})


def _wrapper_class(kind: Any) -> type:
    if (found := _wrapper_classes.get(kind)) is not None:
        return found

    @functools.wraps(kind.forward)
    def forward(self: JittedModule, /, *args: Any, **kwargs: Any) -> Any:
        if (reason := why_off()) is ANOTHER_TRACER:
            return kind.forward(self, *args, **kwargs)
        method = types.MethodType(type(self._jit_original).forward, self._jit_original)
        if reason is None:
            return self._jit_compiler.call(method, args, kwargs)
        return self._jit_compiler.call_natively(reason, method, args, kwargs)

    has_own_layout = kind.__basicsize__ != torch.nn.Module.__basicsize__
    bases = (JittedModule, kind) if has_own_layout else (JittedModule, kind, _Slots)
    namespace = {
        "__slots__": _Slots.__slots__ if has_own_layout else (),
        "forward": forward,
        **{name: getattr(kind, name) for name in ("__module__", "__qualname__", "__doc__")},
    }
    metaclass: Any = type(kind)
    made = _wrapper_type(metaclass)(kind.__name__, bases, namespace)
    return _wrapper_classes.setdefault(kind, made)


def _new_wrapper(kind: type, compiler: Compiler) -> Any:
    wrapper: Any = object.__new__(_wrapper_class(kind))
    object.__setattr__(wrapper, "_jit_compiler", compiler)
    return wrapper


def _share_state(wrapper: Any, module: torch.nn.Module) -> Any:
    object.__setattr__(wrapper, "_jit_original", module)
    object.__setattr__(wrapper, "__dict__", vars(module))
    return wrapper


def _is_jitted_forward(value: Any) -> bool:
    owner = value.__self__ if type(value) is types.MethodType else None
    return isinstance(owner, JittedModule) and value.__func__ is type(owner).forward  # type: ignore[attr-defined]


def compiler_of(jitted: Any) -> Compiler:
    """Also of a method that is jitted in its class, and of a module whose `forward` is jitted."""
    forward = getattr(jitted, "forward", None)
    for candidate in (jitted, *(getattr(x, "__func__", x) for x in (jitted, forward)), forward):
        if isinstance(candidate, JittedFunction | JittedModule | LoadedProgram):
            return candidate._jit_compiler
    if _is_jitted_forward(jitted):
        return compiler_of(jitted.__self__)
    raise _not_jitted(jitted)


def _not_jitted(value: Any) -> TypeError:
    message = f"expected something that `jit` returned, not a {type(value).__name__}"
    if type(value) is types.MethodType and isinstance(value.__self__, JittedModule):
        name = value.__name__
        message += f": `jit(module)` does not compile `{name}`, but `jit(module.{name})` would"
    return TypeError(message)


def unwrap(jitted: Target) -> Target:
    """The function, method or module that was given to `jit`."""
    value: Any = jitted
    if isinstance(value, JittedFunction | JittedModule):
        value = value._jit_original
    elif _is_jitted_forward(value):
        original = value.__self__._jit_original
        value = types.MethodType(type(original).forward, original)
    elif type(value) is types.MethodType and isinstance(value.__func__, JittedFunction):
        value = types.MethodType(unwrap(value.__func__), value.__self__)
    else:
        raise _not_jitted(value)
    return unwrap(value) if isinstance(value, JittedFunction) else value  # type: ignore[return-value]


def reset(jitted: Any) -> None:
    """Forget all that a jitted object has compiled and counted, and free its memory."""
    compiler = compiler_of(jitted)
    with compiler_lock.held():
        compiler.reset()
    gc.collect()  # compiled code is full of reference cycles
    release_memory()


def mark_dynamic(tensor: torch.Tensor, dim: int) -> None:
    """Make one dimension symbolic from the first call that this tensor is given to."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"mark_dynamic takes a tensor, not a {type(tensor).__name__}")
    if not -tensor.ndim <= operator.index(dim) < tensor.ndim:
        raise IndexError(f"a tensor with {tensor.ndim} dimensions has no dimension {dim}")
    marked = torch_internals.marked_dimensions(tensor) | {dim % tensor.ndim}
    setattr(tensor, torch_internals.DYNAMIC_MARK, tuple(sorted(marked)))
