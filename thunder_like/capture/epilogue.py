"""The epilogue: a function that makes real whatever the trace's values and effects stand for."""

from __future__ import annotations

import collections
import functools
import operator
import sys
import types
from collections.abc import Callable
from typing import Any

import torch

from thunder_like.capture.effects import mappings, sequences
from thunder_like.capture.effects.histories import as_spent
from thunder_like.capture.effects.reaching import reachable
from thunder_like.capture.effects.subclasses import write_plainly
from thunder_like.capture.guards.outside import Known
from thunder_like.capture.guards.prologue import Source
from thunder_like.capture.polyfills import OWN_NAMESPACES
from thunder_like.capture.stops import Unbuildable
from thunder_like.capture.tracer import Tracer
from thunder_like.capture.values import (
    DESCRIPTOR_TYPES,
    SymbolicSize,
    TracedArray,
    Varying,
    View,
    instance_dict,
    is_constant,
    is_set,
    is_symbolic,
    native_base,
    numpy_types,
)
from thunder_like.interpreter import NULL, UNBOUND, Deferred, Frame, Generator, semantics
from thunder_like.ir import FloatProxy, NumberProxy
from thunder_like.ir.numbers import current, is_found, source
from thunder_like.ir.printing import Listing, tuple_text
from thunder_like.ops import structure
from thunder_like.ops.recording import TracedTensor, wrap
from thunder_like.ops.recording.aliasing import tracking

_BASES = (
    collections.OrderedDict, collections.defaultdict, collections.deque, dict, list, set, tuple,
    types.SimpleNamespace,
)  # fmt: skip
_NO_INSTANCES_FLAG = 1 << 7
_FUNCTION_FIELDS = (
    "__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__",
    "__annotate__" if sys.version_info >= (3, 14) else "__annotations__",
)  # fmt: skip


class Epilogue:
    """Objects that can be part of a cycle are made empty, and filled once all have a name."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer, self._constant = tracer, tracer.guards.constant
        self.tensors: list[TracedTensor] = []
        self.spent: set[int] = set()  # the identities of those whose history has been freed
        self.kept: dict[str, None] = {}  # the prologue's variables that it needs
        self._outputs: list[str] = []
        self._lines: list[str] = []
        self._names: dict[int, str] = {}
        self._unfinished: set[int] = set()
        self._fillings: list[Callable[[], None]] = []
        self._alive: list[Any] = []  # so that no identity is used twice
        self._is_escaping = True  # whether the program will see what is being made

    def listing(self, modes: list[tuple[Any, ...]]) -> Listing:
        """Returns the call's result if it has ended, and otherwise its frames."""
        tracer = self._tracer
        result = self.value(tracer.result)
        self._add_effects()
        self._fill()
        self._is_escaping = False
        result = self.value(tracer.frames) if tracer.frames else result
        for known, generator in tracer.generator_shadows.items():
            self._call(setattr, known.value, "frame", generator.frame)
        self._fill()
        for function, *args in modes:
            self._call(function, *args)
        for generator in tracer.new_generators:
            is_dropped = not self.makes(generator)
            if is_dropped and generator.needs_closing and not tracer.closes_quietly(generator):
                raise Unbuildable(generator, "a generator is dropped before it has finished")
        unpacking = [(self._outputs, "outputs"), (list(self.kept), "kept")]
        start = [f"{tuple_text(names)} = {group}" for names, group in unpacking if names]
        text = "".join(f"    {line}\n" for line in [*start, *self._lines, f"return {result}"])
        return Listing("epilogue", f"def epilogue(outputs, kept):\n{text}", tracer.guards.namespace)

    def makes(self, value: Any) -> bool:
        """Whether a fresh object outlives the segment."""
        return id(value) in self._names

    def value(self, value: Any) -> str:
        """An expression for it, which is valid after the lines so far."""
        kind, tracer = type(value), self._tracer
        if id(value) in self._names:
            return self._names[id(value)]
        if is_constant(value):
            return tracer.guards.literal(value)
        if kind is Deferred:
            return self._keep(value.origin)
        if is_found(value):
            return self._found(current(value))
        if is_symbolic(value):
            return self._keep(
                Source(value.expression if kind is Varying else source(current(value)), "computed")
            )
        if known := tracer.outside.find(value):
            return self._known(known)
        if id(value) in tracer.outside.owners:
            return f"instance_dict({self.value(tracer.outside.owners[id(value)])})"
        if id(value) in tracer.unbuildable:
            raise Unbuildable(value, tracer.unbuildable[id(value)])
        self._alive.append(value)
        if kind is TracedTensor:
            return self._tensor(value)
        if tracer.tensors.subclasses.is_stand_in(value):
            return self._subclass(value)
        if id(value) in OWN_NAMESPACES:
            return self._constant(value)
        if kind in (list, dict):
            return self._display(value)
        return _RULES.get(kind, Epilogue._instance)(self, value)

    def _known(self, known: Known) -> str:
        if known.name not in self._tracer.guards.namespace:
            self.kept[known.name] = None
        return known.name

    def _keep(self, source: Source) -> str:
        name = self._tracer.guards.variable(source)
        self.kept[name] = None
        return name

    def _found(self, number: NumberProxy) -> str:
        """The trace hands each of its variables over in a tensor."""
        for x in number.variables:
            if not is_found(x):
                self.kept[x.name] = None
            elif not self.makes(x):
                dtype = torch.float64 if isinstance(x, FloatProxy) else torch.int64
                with tracking(False):
                    holder = wrap(structure.filled((), (), x, dtype, torch.device("cpu")))
                self._lines.append(f"{x.name} = {self.value(holder)}.item()")
                self._names[id(x)] = x.name
        return f"({number.text})"

    def _assign(self, value: Any, expression: str) -> str:
        if id(value) not in self._names:  # a cycle may have led back to it in the meantime
            name = self._names[id(value)] = self._tracer.guards.names.numbered("v")
            self._lines.append(f"{name} = {expression}")
        return self._names[id(value)]

    def _expression(self, function: Any, *args: Any) -> str:
        return f"{self._constant(function)}({', '.join([self.value(x) for x in args])})"

    def _call(self, function: Any, *args: Any) -> None:
        self._lines.append(self._expression(function, *args))

    def _later(self, function: Any, *args: Any) -> None:
        self._fillings.append(lambda: self._call(function, *args))

    def _fill(self) -> None:
        while self._fillings:
            self._fillings.pop()()

    def _tensor(self, tensor: TracedTensor) -> str:
        if tensor.alias.is_borrowed():
            raise Unbuildable(tensor, "a tensor whose data has been replaced outlives the trace")
        name = self._names[id(tensor)] = self._tracer.guards.names.numbered("v")
        self.tensors.append(self._tracer.tensors.wrapper(tensor, self._tracer.steps))
        self._outputs.append(name)
        if self._tracer.histories.is_spent(tensor):
            self.spent.add(id(tensor))
            self._lines.append(f"{name} = {self._constant(as_spent)}({name})")
        for attribute, item in self._tracer.tensors.attributes.get(id(tensor), {}).items():
            self._later(setattr, tensor, attribute, item)
        return name

    def _subclass(self, stand_in: Any) -> str:
        tensors = self._tracer.tensors
        if attributes := tensors.attributes.get(id(stand_in)):
            self._later(_set_attributes, stand_in, attributes)
        return self._assign(stand_in, self._expression(*tensors.subclasses.recipe(stand_in)))

    def _array(self, array: TracedArray) -> str:
        element = "" if array.kind.__name__ == "ndarray" else "[()]"
        return self._assign(array, f"{self.value(array.tensor)}.numpy(){element}")

    def _display(self, container: Any) -> str:
        """A list or dictionary is written out, unless it turns out to contain itself."""
        is_list = type(container) is list
        if id(container) in self._unfinished:
            return self._assign(container, "[]" if is_list else "{}")
        self._unfinished.add(id(container))
        if is_list:
            text = f"[{', '.join([self.value(item) for item in container])}]"
        else:
            pairs = [f"{self.value(key)}: {self.value(item)}" for key, item in container.items()]
            text = f"{{{', '.join(pairs)}}}"
        if id(container) in self._names:
            self._lines.append(f"{self._names[id(container)]} {'+=' if is_list else '|='} {text}")
        return self._assign(container, text)

    def _tuple(self, items: tuple[Any, ...]) -> str:
        return self._assign(items, tuple_text([self.value(item) for item in items]))

    def _size(self, size: SymbolicSize) -> str:
        return f"torch.Size({self.value(list(size))})"

    def _view(self, view: View) -> str:
        method = getattr(mappings.base_of(view.mapping), view.part)
        return self._assign(view, self._expression(method, view.mapping))

    def _from_parts(self, value: Any) -> str:
        function, args = _PARTS[type(value)](value)
        return self._assign(value, self._expression(function, *args))

    def _cell(self, cell: types.CellType) -> str:
        if cell != types.CellType():
            self._later(semantics.write_cell, cell, cell.cell_contents)
        return self._assign(cell, self._expression(types.CellType))

    def _function(self, function: types.FunctionType) -> str:
        is_helper = id(function.__globals__) in OWN_NAMESPACES and "<" not in function.__qualname__
        if is_helper or id(function) not in self._tracer.births:
            return self._constant(function)
        code, namespace, closure = function.__code__, function.__globals__, function.__closure__
        parts = (
            f"{self._constant(code)}, {self._constant(namespace)}, closure={self.value(closure)}"
        )
        blank = types.FunctionType(code, namespace, closure=closure)
        for name in _FUNCTION_FIELDS:
            item = getattr(function, name)
            if item is not getattr(blank, name) and not _is_empty(item):
                self._later(setattr, function, name, item)
        self._fill_attributes(function)
        return self._assign(function, f"{self._constant(types.FunctionType)}({parts})")

    def _frame(self, frame: Frame) -> str:
        waiting = frame is not self._tracer.frames[-1] if self._tracer.frames else True
        variables = [
            item if item is UNBOUND or type(item) is Deferred or self._tracer.outside.find(item)
            or frame.code.is_live(index, frame.position, waiting)
            or not self._exposed.isdisjoint(self._identities(item)) else None
            for index, item in enumerate(frame.variables)
        ]  # fmt: skip
        if frame.generator is not None:
            self._later(setattr, frame, "generator", frame.generator)
        fixed = (
            f"{self._constant(frame.code, 'code')}, {self._constant(frame.globals, 'namespace')}"
        )
        parts = ", ".join(
            [self.value(x) for x in (variables, frame.stack, frame.position, frame.handled)]
        )
        return self._assign(frame, f"{self._constant(Frame)}({fixed}, {parts})")

    @functools.cached_property
    def _exposed(self) -> set[int]:
        """What the native step can take the address of. Even a dead variable keeps that alive."""
        return self._identities(*self._tracer.frames[-1].stack) if self._tracer.frames else set()

    def _identities(self, *values: Any) -> set[int]:
        found = reachable(self._tracer.outside, *values)
        return {id(x.alias.root if type(x) is TracedTensor else x) for x in found}

    def _generator(self, generator: Generator) -> str:
        for known, shadow in self._tracer.generator_shadows.items():
            if shadow is generator:
                return self._known(known)
        if self._is_escaping:  # ours would be slow, and could not be copied or inspected
            raise Unbuildable(generator, "an iterator outlives the trace")
        self._later(setattr, generator, "frame", generator.frame)
        return self._assign(generator, self._expression(Generator, None))

    def _instance(self, value: Any) -> str:
        kind = type(value)
        if adopted := self._tracer.arrays.adopted.get(id(value)):
            return self.value(adopted[1])
        if (
            issubclass(kind, numpy_types("ndarray"))
            and value.base is None
            and value.dtype != object
        ):
            return self._assign(
                self._tracer.arrays.use(value), f"{self._constant(value)}.copy('K')"
            )
        base: Any = next((base for base in _BASES if issubclass(kind, base)), object)
        native = native_base(kind)
        is_known = issubclass(base, native) or (base is tuple and hasattr(kind, "n_fields"))
        if not is_known or kind.__flags__ & _NO_INSTANCES_FLAG:
            raise Unbuildable(value, f"a {kind.__name__} outlives the trace")
        if base is tuple:
            made = self._expression(native.__new__, kind, list(tuple.__iter__(value)))
        else:
            made = self._expression(native.__new__, kind)
        name = self._assign(value, made)
        if base is collections.deque:
            self._later(base.__init__, value, list(base.__iter__(value)), value.maxlen)
        elif base in (list, set):
            self._later(base.__init__, value, list(base.__iter__(value)))
        elif issubclass(base, dict):
            pairs = list(mappings.base_of(value).items(value))
            self._later(_put_all, mappings.base_of(value), value, pairs)
        self._fill_attributes(value)
        for owner in kind.__mro__:
            has_fields = "__slots__" in vars(owner) or owner is collections.defaultdict
            for slot in vars(owner).values() if has_fields else ():
                if type(slot) is types.MemberDescriptorType and is_set(slot, value):
                    self._later(
                        types.MemberDescriptorType.__set__, slot, value, slot.__get__(value)
                    )
                    self._tracer.outside.trust(slot)
        return name

    def _fill_attributes(self, value: Any) -> None:
        if type(value).__dictoffset__ and (attributes := dict(instance_dict(value))):
            self._later(_set_attributes, value, attributes)

    def _add_effects(self) -> None:
        tracer = self._tracer
        for overlay in tracer.mappings.overlays.values():
            if overlay.writes:
                mapping = overlay.known.value
                self._call(_put_all, mappings.base_of(mapping), mapping, overlay.changes())
        for shadow in tracer.sequences.shadows.values():
            sequence = shadow.known.value
            base = sequences.base_of(sequence)
            if shadow.appended:
                self._call(base.extend, sequence, shadow.appended)
            elif shadow.known.is_changed and shadow.contents is not None:
                self._call(_replace_contents, base, sequence, list(shadow.contents))
        for known, item in tracer.cell_writes.items():
            self._call(semantics.write_cell, known.value, item)
        for (known, slot), item in tracer.field_writes.items():
            self._call(types.MemberDescriptorType.__set__, slot, known.value, item)
        for (kind, name), item in tracer.classes.writes.items():
            self._call(type.__setattr__, kind, name, item)
        for _, *call in tracer.tensors.actions:
            self._call(*call)
        for known, item in tracer.tensors.gradients.items():
            is_subclass = tracer.tensors.subclasses.has_override(known.value)
            self._call(write_plainly if is_subclass else setattr, known.value, "grad", item)
        for switch in tracer.tensors.subclasses.switches:
            self.value(switch)
        for tensor, (method, *rest), *_ in tracer.histories.lasting_requests():
            self._call(tracer.outside.trust(method).value, tensor, *rest)
        for _, token in tracer.modes.variables.values():
            self.value(token)


def _is_empty(item: Any) -> bool:
    return type(item) is dict and not item


def _put_all(base: Any, mapping: Any, pairs: list[tuple[Any, Any]]) -> None:
    for key, item in pairs:
        if item is not NULL:
            base.__setitem__(mapping, key, item)
        elif base.__contains__(mapping, key):
            base.__delitem__(mapping, key)


def _set_attributes(value: Any, attributes: dict[str, Any]) -> None:
    instance_dict(value).update(attributes)


def _replace_contents(base: Any, sequence: Any, items: list[Any]) -> None:
    base.clear(sequence)
    (base.update if base is set else base.extend)(sequence, items)


def _make_method(function: Any, instance: Any) -> Any:
    """The tracer binds built-in methods as it does Python's."""
    if type(function) is types.ClassMethodDescriptorType:
        return function.__get__(None, instance)
    if type(function) in DESCRIPTOR_TYPES and issubclass(type(instance), function.__objclass__):
        return function.__get__(instance, type(instance))  # CPython 3.11 can crash without a type
    return types.MethodType(function, instance)


def _make_partial(function: Any, args: Any, keywords: Any, attributes: Any) -> Any:
    partial = functools.partial(function, *args, **keywords)
    vars(partial).update(attributes)
    return partial


# Immutable objects, as a function and its arguments.
_PARTS: dict[type, Callable[[Any], tuple[Any, Any]]] = {
    slice: lambda x: (slice, (x.start, x.stop, x.step)),
    frozenset: lambda x: (frozenset, (list(x),)),
    types.MethodType: lambda x: (_make_method, (x.__func__, x.__self__)),
    staticmethod: lambda x: (staticmethod, (x.__func__,)),
    classmethod: lambda x: (classmethod, (x.__func__,)),
    super: lambda x: (super, (x.__thisclass__, x.__self__)),
    functools.partial: lambda x: (_make_partial, (x.func, x.args, x.keywords, dict(vars(x)))),
    operator.attrgetter: operator.attrgetter.__reduce__,  # type: ignore[dict-item]
    operator.itemgetter: operator.itemgetter.__reduce__,  # type: ignore[dict-item]
}
_RULES: dict[type, Callable[[Epilogue, Any], str]] = {
    **dict.fromkeys(_PARTS, Epilogue._from_parts),
    tuple: Epilogue._tuple,
    SymbolicSize: Epilogue._size,
    View: Epilogue._view,
    TracedArray: Epilogue._array,
    types.CellType: Epilogue._cell,
    types.FunctionType: Epilogue._function,
    Frame: Epilogue._frame,
    Generator: Epilogue._generator,
}
