"""`jit`, and the objects that it returns."""

from __future__ import annotations

import copy
import dataclasses
import functools
import operator
import sys
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, overload

import torch

from thunder_like import torch_internals
from thunder_like.executors.base import Executor
from thunder_like.executors.selection import resolve
from thunder_like.runtime.compiler import Compiler
from thunder_like.runtime.pipeline import Transform
from thunder_like.runtime.segments import Options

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
    **unknown: Any,
) -> Any:
    """Compile a function, method or module. It works as a decorator too, with options or without.

    Args:
        executors: The chain that runs the trace, by name or as `Executor` objects. The names are
            `nvfuser`, `cpu`, `torch_compile` and `torch`, which always comes last.
        transforms: Functions from trace to trace, applied before differentiation.
        dynamic: `None` makes sizes and numbers symbolic once they are seen to change, `True` from
            the first call, and `False` never.
        fullgraph: Raise, naming the line, if a call is not one trace.
        freeze: Let weights be folded and prepacked, for inference.
        exact: Draw the random numbers that eager draws, and use no method that rounds very
            differently from eager's, such as Winograd's convolution.
        cuda_graphs: Record the kernels of a call on a GPU once, and replay them with one launch.
    """
    if unknown:
        valid = ", ".join(field.name for field in dataclasses.fields(Options))
        raise TypeError(f"jit has no option {next(iter(unknown))!r}; its options are {valid}")
    if dynamic is not None and type(dynamic) is not bool:
        raise TypeError(f"`dynamic` is None, True or False, not {dynamic!r}")
    steps = None if callable(transforms) else tuple(transforms)
    if steps is None or not all(map(callable, steps)):
        raise TypeError("`transforms` is a list of functions from trace to trace")
    chain = None if executors is None else resolve(executors)
    switches = map(bool, (fullgraph, freeze, exact, cuda_graphs))
    options = Options(chain, steps, dynamic, *switches)
    return functools.partial(_wrap, options=options) if f is None else _wrap(f, options)


def _wrap(target: Any, options: Options) -> Any:
    if isinstance(target, JittedModule):
        target = target._jit_original
    if isinstance(target, torch.nn.Module):
        return _share_state(_new_wrapper(type(target), options), target)
    if isinstance(target, staticmethod | classmethod):
        return type(target)(JittedFunction(target.__func__, options))
    if not callable(target):
        raise TypeError(f"jit takes a function, method or module, not a {type(target).__name__}")
    return JittedFunction(target, options)


class JittedFunction:
    __slots__ = ("__dict__", "__weakref__", "_jit_compiler", "_jit_original")

    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        self._jit_original, self._jit_compiler = function, Compiler(options)
        functools.update_wrapper(self, function, updated=())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._jit_compiler.call(self._jit_original, args, kwargs)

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
    """Mixed into a subclass of a module's own class. An instance shares the module's `__dict__`."""

    __slots__ = ()
    _jit_original: Any
    _jit_compiler: Compiler

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._jit_compiler.call(self._jit_original, args, kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _wrap, (self._jit_original, self._jit_compiler.options)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        twin = memo[id(self)] = _new_wrapper(type(self._jit_original), self._jit_compiler.options)
        return _share_state(twin, copy.deepcopy(self._jit_original, memo))

    def __copy__(self) -> Any:
        return _wrap(copy.copy(self._jit_original), self._jit_compiler.options)


_wrapper_classes: weakref.WeakValueDictionary[type, type] = weakref.WeakValueDictionary()


def _new_wrapper(kind: Any, options: Options) -> Any:
    wrapper_class = _wrapper_classes.get(kind)
    if wrapper_class is None:

        @functools.wraps(kind.forward)
        def forward(self: JittedModule, /, *args: Any, **kwargs: Any) -> Any:
            method = types.MethodType(kind.forward, self._jit_original)
            return self._jit_compiler.call(method, args, kwargs)

        def construct(wrapper_class: type, /, *args: Any, **kwargs: Any) -> Any:
            """Library code makes siblings with `type(self)(...)`, as slicing a Sequential does."""
            return kind(*args, **kwargs)

        namespace = {
            "__slots__": ("_jit_original", "_jit_compiler"),
            "__new__": construct,
            "forward": forward,
            **{name: getattr(kind, name) for name in ("__module__", "__qualname__", "__doc__")},
        }
        wrapper_class = _wrapper_classes[kind] = type(kind)(
            kind.__name__, (JittedModule, kind), namespace
        )
    wrapper: Any = object.__new__(wrapper_class)
    object.__setattr__(wrapper, "_jit_compiler", Compiler(options))
    return wrapper


def _share_state(wrapper: Any, module: torch.nn.Module) -> Any:
    object.__setattr__(wrapper, "_jit_original", module)
    object.__setattr__(wrapper, "__dict__", vars(module))
    return wrapper


def compiler_of(jitted: Any) -> Compiler:
    for candidate in (jitted, getattr(jitted, "__func__", None), getattr(jitted, "forward", None)):
        if isinstance(candidate, JittedFunction | JittedModule):
            return candidate._jit_compiler
    raise TypeError(f"expected something that `jit` returned, not a {type(jitted).__name__}")


def mark_dynamic(tensor: torch.Tensor, dim: int) -> None:
    """Make one dimension symbolic from the first call that this tensor is given to."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"mark_dynamic takes a tensor, not a {type(tensor).__name__}")
    if not -tensor.ndim <= operator.index(dim) < tensor.ndim:
        raise IndexError(f"a tensor with {tensor.ndim} dimensions has no dimension {dim}")
    marked = torch_internals.marked_dimensions(tensor) | {dim % tensor.ndim}
    setattr(tensor, torch_internals.DYNAMIC_MARK, tuple(sorted(marked)))
