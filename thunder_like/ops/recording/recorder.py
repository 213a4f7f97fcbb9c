"""Records the ATen operators that torch calls turn into.

Torch itself parses arguments, applies autocast, expands composites and checks what autograd
forbids. It does so on wrappers that have no data, and what is left reaches the `Recorder`.

Note [Operators with a backward of their own]
A custom operator arrives from inside its autograd function, where gradients are off. Whether they
flow through its line shows only afterwards, when its result has been given a `grad_fn`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Sequence
from typing import Any

import torch

from thunder_like import torch_internals
from thunder_like.ir import (
    BoundSymbol,
    NumberProxy,
    Obstacle,
    Symbol,
    TensorProxy,
    Unsupported,
    builder,
)
from thunder_like.ir.numbers import specialize
from thunder_like.ir.proxies import leaves, map_leaves, tensors_in
from thunder_like.ir.strides import contiguous_strides, is_dense
from thunder_like.ops import prims, structure, views
from thunder_like.ops.inference import CPU, is_data_dependent
from thunder_like.ops.recording import aliasing, constants, foreign
from thunder_like.ops.recording.aliasing import Alias, tracking
from thunder_like.ops.recording.finding import Finder
from thunder_like.ops.recording.functional import drawn_in_place, functional_form
from thunder_like.ops.recording.passing import with_passed_numbers
from thunder_like.ops.recording.ranges import guard_ranges
from thunder_like.ops.recording.wrappers import (
    TracedTensor,
    computed,
    placement,
    resolve,
    transformed_base,
    unwrap,
    wrap,
)
from thunder_like.ops.registry import EXPANSIONS, SUBSTITUTES, aten, bind, symbol_for
from thunder_like.ops.symbolic import SYMBOLIC_TYPES, from_torch, to_torch

_ops = torch.ops.aten
_SPLITS = {
    _ops.unsafe_split.Tensor: _ops.split.Tensor,
    _ops.unsafe_split_with_sizes.default: _ops.split_with_sizes.default,
}


class Recorder(torch_internals.DispatchMode):
    """While it is entered, torch calls add functional lines to the current builder."""

    def __init__(self, finder: Finder | None = None) -> None:
        """Without a `finder`, an operator that needs a tensor's values is unsupported."""
        super().__init__()
        self.finder = finder
        self.inputs: dict[Alias, tuple[TensorProxy, TracedTensor, int]] = {}
        self.writes = 0
        self.placed: set[TensorProxy] = set()  # inputs that are assumed to start their storage

    def add_input(self, proxy: TensorProxy, is_leaf: bool = True) -> TracedTensor:
        wrapper: TracedTensor = wrap(proxy, requires_grad=proxy.requires_grad)
        alias = wrapper.alias
        if not is_leaf:
            wrapper = computed(proxy)
            wrapper.grad_fn.parents, wrapper.grad_fn.input = (), proxy
            wrapper.alias = alias
        self.inputs[alias] = proxy, wrapper, torch_internals.version(wrapper)
        return wrapper

    def run(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Record a torch call. If it cannot work on symbolic numbers, they become constants."""
        function = SUBSTITUTES.get(function, function)
        operands = leaves((args, kwargs))
        wrappers = [leaf for leaf in operands if type(leaf) is TracedTensor]
        inside = [x for leaf in operands for x in transformed_base(leaf)]
        writes = [x.alias.root.writes for x in wrappers + inside]
        for wrapper in wrappers + inside:
            unwrap(wrapper)  # so that no tensor depends on the lines of a failed attempt
        count = len(builder().lines)
        try:
            with self:
                return function(*args, **kwargs)
        except Unsupported:
            raise
        except Exception:
            symbolic = [x for x in wrappers if placement(x).variables]
            has_numbers = any(isinstance(leaf, SYMBOLIC_TYPES) for leaf in operands)
            if not (symbolic or has_numbers or any(placement(x).variables for x in inside)):
                raise
            if writes != [x.alias.root.writes for x in wrappers + inside]:
                raise
        del builder().lines[count:]
        if torch_internals.NEEDS_PYTHON_COMPOSITES:
            try:
                with self, torch_internals.python_dispatcher():
                    return function(*args, **kwargs)
            except Exception:
                if writes != [x.alias.root.writes for x in wrappers + inside]:
                    raise
            del builder().lines[count:]
        for wrapper in symbolic:
            like = placement(wrapper)
            like.set_layout(*map_leaves(specialize, (like.shape, like.strides, like.offset)))
            torch_internals.replace_metadata(wrapper, wrap(like, wrapper.alias))
        args, kwargs = map_leaves(lambda leaf: specialize(from_torch(leaf)), (args, kwargs))
        with self:
            return function(*args, **kwargs)

    def finish(
        self, results: Sequence[TracedTensor], spent: Container[int] = ()
    ) -> list[TensorProxy]:
        """Write the inputs back. Return values for `results` that alias as eager's would.

        Those whose identities are in `spent` need no gradient.
        """
        for result in results:
            unwrap(result)
            if result.alias.is_in_piece() and result.alias.root.writes:
                result.alias.root.writes += 1  # so that pieces are views of their root again
            is_watched = result.requires_grad and id(result) not in spent
            if is_watched and result.alias.root not in self.inputs:
                result.alias.root.read().requires_grad = True
        finals = {root: root.read() for root in self.inputs if root.writes}
        for root, value in finals.items():
            target, wrapper, version = self.inputs[root]
            with tracking(root.has_new_history):
                counted = wrapper.is_inference() or torch_internals.version(wrapper) != version
                root.rebind(prims.write(target if counted else structure.data(target), value))
        return [result.alias.read() for result in results]

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args = with_passed_numbers(operator, args)
        with tracking(torch.is_grad_enabled()):
            return _handler(operator)(self, operator, args, kwargs or {})

    def _call(self, operator: Any, *args: Any, **kwargs: Any) -> Any:
        return _handler(operator)(self, operator, args, kwargs)

    def _compute(self, operator: Any, args: Any, kwargs: Any) -> Any:
        return _wrap_all(_record(symbol_for(operator), args, kwargs))

    def _foreign(self, operator: Any, args: Any, kwargs: Any) -> Any:
        """See Note [Operators with a backward of their own]."""
        named = dict(bind(operator, args, kwargs))
        written = leaves([named[name] for name in foreign.written_names(operator)])
        targets = [x for x in written if x is not None]
        operands = [leaf for leaf in leaves((args, kwargs)) if type(leaf) is TracedTensor]
        values = []
        if targets:
            if any(result.alias_info for result in torch_internals.schema(operator).returns):
                raise Unsupported(f"{operator} writes to its arguments and returns them")
            if builder().tracked and any(x.requires_grad for x in operands):
                raise Unsupported(f"{operator} writes to its arguments while autograd watches")
            for target in targets:
                _check_overlap(target, operands, in_order=False)
            symbol = foreign.on_copies(operator)
            results, values = _wrap_all(symbol(*_operands(args), **_operands(kwargs)))
        else:
            results = self._compute(operator, args, kwargs)
        line = builder().lines[-1]
        for result in leaves(results):
            if result is not None:
                proxy = unwrap(result)
                foreign.expect(proxy, proxy.shape, proxy.dtype)
                result.alias.origin = line
        for target, value in zip(targets, values, strict=True):
            self._write(target, value, False, False)
        return results

    def _scatter(self, operator: Any, args: Any, kwargs: Any) -> Any:
        """Eager's result keeps the gaps between its operand's elements."""
        x, result = unwrap(args[0]), _record(symbol_for(operator), args, kwargs)
        distinct = aliasing.has_distinct_elements(x)
        return wrap(structure.with_layout(result, x.strides) if distinct else result)

    def _composite(self, operator: Any, args: Any, kwargs: Any) -> Any:
        with self:
            return torch_internals.call_composite(operator, args, kwargs)

    def _expand(self, operator: Any, args: Any, kwargs: Any) -> Any:
        with self:
            result = EXPANSIONS[operator](*args, **kwargs)
        if result is NotImplemented:
            return _general_handler(operator)(self, operator, args, kwargs)
        return result

    def _inspect_values(self, operator: Any, args: Any, kwargs: Any) -> Any:
        """An operator that needs values can still run now, if they are constants."""
        try:
            return self._compute(operator, args, kwargs)
        except Unsupported:
            wrappers = [leaf for leaf in leaves((args, kwargs)) if type(leaf) is TracedTensor]
            values = constants.evaluate([unwrap(wrapper) for wrapper in wrappers])
            if values is None:
                found = (
                    self.finder.record(operator, args, kwargs) if self.finder else NotImplemented
                )
                if found is NotImplemented:
                    raise
                return found
        real = dict(zip(map(id, wrappers), values, strict=True))
        args, kwargs = map_leaves(lambda leaf: real.get(id(leaf), leaf), (args, kwargs))
        return map_leaves(
            lambda x: self._lift(operator, [x], {}) if isinstance(x, torch.Tensor) else x,
            operator(*args, **kwargs),
        )

    def _lift(self, operator: Any, args: Any, kwargs: Any) -> Any:
        """A tensor that torch has just built from Python's numbers."""
        value = args[0]
        if type(value) is TracedTensor:
            return value
        if value.numel() == 1 and value.device.type == "cpu":
            layout = tuple(value.shape), value.stride()
            return wrap(structure.filled(*layout, value.item(), value.dtype, value.device))
        return wrap(prims.relayout(structure.constant(value), value.stride()))

    def _view(self, operator: Any, args: Any, kwargs: Any) -> Any:
        if operator is aten._neg_view.default.operator:
            raise Unsupported(f"{operator} returns a lazily negated tensor")
        return self._view_by(symbol_for(operator), args[0], map_leaves(unwrap, args[1:]))

    def _view_by(self, symbol: Symbol, source: TracedTensor, rest: Any) -> Any:
        base = unwrap(source)
        tracked = builder().tracked and symbol is not aten.detach.default
        with tracking(tracked):
            result = symbol(base, *rest)
        if type(result) is TensorProxy:
            return wrap(result, Alias(result, source.alias, (symbol, rest), tracked))
        if symbol not in views.PIECES:
            raise Unsupported(f"{symbol} returns several views")
        return [
            wrap(piece, Alias(piece, source.alias, view, tracked))
            for piece, view in zip(result, views.PIECES[symbol](base, *rest), strict=True)
        ]

    def _unsafe_split(self, operator: Any, args: Any, kwargs: Any) -> Any:
        """Its results are views, although autograd is not told so."""
        pieces = self._call(_SPLITS[operator], *args, **kwargs)
        aliases = [piece.alias for piece in pieces]
        for alias in aliases:
            alias.pieces = aliases
        return pieces

    def _detach(self, operator: Any, args: Any, kwargs: Any) -> Any:
        """Autograd detaches all that it saves, so the line is left until the result is read."""
        (source,) = args
        return wrap(unwrap(source), source.alias.detached())

    def _plain_sizes(self, operator: Any, args: Any, kwargs: Any) -> Any:
        """Older releases ask this when C++ needs the sizes of a wrapper that was ever symbolic."""
        shape = placement(args[0]).shape
        if not all(isinstance(size, int) for size in shape):
            raise RuntimeError("an operator cannot take symbolic sizes")
        return shape

    def _compare_sizes(self, operator: Any, args: Any, kwargs: Any) -> Any:
        """Forward-mode differentiation asks these, to lay a tangent out like its tensor."""
        first, second = map(placement, args)
        if operator is _ops.is_same_size.default:
            return first.shape == second.shape
        return first.numel == second.numel

    def _absent_tangent(self, operator: Any, args: Any, kwargs: Any) -> Any:
        """Eager's has no memory, and stays zero even if it is multiplied by an infinity."""
        zeros = self._call(_ops.zeros.default, *args, **kwargs)
        zeros.alias.is_absent = True
        return zeros

    def _scale(self, operator: Any, args: Any, kwargs: Any) -> Any:
        result = self._compute(operator, args, kwargs)
        factors = args if operator is _ops.mul.Tensor else args[:1]
        if any(type(x) is TracedTensor and x.alias.root.is_absent for x in factors):
            result = wrap(structure.filled_like(unwrap(result), 0))
            result.alias.is_absent = True
        return result

    def _convert(self, operator: Any, args: Any, kwargs: Any) -> Any:
        """`vmap` converts the number in `x + 1` as the tensor that torch has wrapped it in."""
        (x,) = args
        if not isinstance(x, torch.Tensor):
            x = self._call(_ops.scalar_tensor.default, x, dtype=kwargs["dtype"], device=CPU)
        return self._compute(operator, (x,), kwargs)

    def _reshape_alias(self, operator: Any, args: Any, kwargs: Any) -> Any:
        return self._call(_ops.view.default, *args[:2])

    def _as_strided(self, operator: Any, args: Any, kwargs: Any) -> Any:
        source, shape, strides, offset = (value for _, value in bind(operator, args, kwargs))
        base, root = unwrap(source), source.alias.root
        shape, strides, offset = map_leaves(unwrap, (shape, strides, offset))
        shift = 0 if offset is None else offset - from_torch(source.storage_offset())
        if offset is not None and root in self.inputs:
            self.placed.add(self.inputs[root][0])
        wanted = base.viewed(shape, strides, shift)
        if aliasing.is_same_place(wanted, base):  # only strides that mean nothing differ
            return self._view_by(views.same_elements, source, (strides,))
        inside = shift >= 0 and aliasing.last_element(wanted) <= aliasing.last_element(base)
        if not (is_dense(base.shape, base.strides) and inside):
            raise Unsupported("as_strided reaches outside the tensor that it is given")
        if any(number < 0 for number in (*shape, *strides)):
            raise RuntimeError("sizes and strides must not be negative")
        return self._view_by(views.restride, source, (shape, strides, shift))

    def _batch_norm(self, operator: Any, args: Any, kwargs: Any) -> Any:
        """Its schema does not say that it writes the running statistics."""
        mean, variance, training = args[3:6]
        if mean is None and variance is None:
            return self._compute(operator, args, kwargs)
        if mean is None or variance is None:
            raise Unsupported("batch norm with only one of its running statistics")
        if training:
            return self._mutate(aten._native_batch_norm_legit.default.operator, args, kwargs)
        return self._call(
            aten._native_batch_norm_legit_no_training.default.operator, *args[:5], *args[6:]
        )

    def _change_view(self, operator: Any, args: Any, kwargs: Any) -> Any:
        """`t_`, `squeeze_` and the like, which change a tensor's metadata."""
        view = functional_form(operator).operator
        if not view.is_view:
            raise Unsupported(f"{operator} changes a tensor's storage")
        return self._become(args[0], self._call(view, *args, **kwargs))

    def _resize(self, operator: Any, args: Any, kwargs: Any) -> Any:
        wrapper, shape = args[0], args[1].shape if type(args[1]) is TracedTensor else args[1]
        if wrapper.shape == tuple(shape) and not kwargs:
            return wrapper
        if kwargs or wrapper.alias.parent is not None:
            raise Unsupported(f"{operator} changes a tensor's storage")
        if wrapper.numel() == 0:
            return self._become(wrapper, self._call(_ops.new_empty.default, wrapper, shape))
        strides = map_leaves(to_torch, contiguous_strides(map_leaves(unwrap, shape)))
        return self._become(wrapper, self._call(_ops.as_strided.default, wrapper, shape, strides))

    def _become(self, wrapper: TracedTensor, other: TracedTensor) -> TracedTensor:
        if wrapper.alias in self.inputs or wrapper.alias.is_borrowed():
            raise Unsupported("a change to the shape or strides of a tensor from outside the trace")
        self.writes += 1
        torch_internals.replace_metadata(wrapper, other)
        wrapper.alias = other.alias
        return wrapper

    def _mutate(self, operator: Any, args: Any, kwargs: Any) -> Any:
        form = functional_form(operator)
        named = dict(bind(operator, args, kwargs))
        targets = [named[name] for name in form.written]
        if form.outputs_only:
            kwargs = {name: value for name, value in kwargs.items() if name not in form.written}
            kwargs |= {n: getattr(targets[0], n) for n in form.options & {"dtype", "device"}}
        operands = [leaf for leaf in leaves((args, kwargs)) if type(leaf) is TracedTensor]
        in_order = torch.Tag.pointwise in form.operator.tags or len(operands) == 2
        for target in leaves(targets):
            _check_overlap(target, operands, in_order)
            parts = args[0] if form.outputs_only and args and type(args[0]) is list else ()
            if any(part is target for part in parts):  # which `cat` refuses, even if it is empty
                raise Unsupported(
                    "an operator reads the memory that it writes", Obstacle.SHARED_MEMORY
                )
        defaults = list(named.values())[len(args) : form.required]
        results = self._draw_in_place(operator, args, kwargs)
        if results is None:
            results = self._call(form.operator, *args, *defaults, **kwargs)
        results = results if isinstance(results, tuple) else (results,)
        kept, values = results[: -len(targets)], results[-len(targets) :]
        statistics = bool(kept) and not form.outputs_only
        tracked = builder().tracked and not statistics and any(x.requires_grad for x in operands)
        for target, value in zip(leaves(targets), leaves(values), strict=True):
            self._write(target, value, tracked, form.outputs_only)
        count = len(torch_internals.schema(operator).returns)
        returned = kept or tuple(targets)
        return None if count == 0 else returned[0] if count == 1 else returned

    def _draw_in_place(self, operator: Any, args: Any, kwargs: Any) -> Any:
        """None if the functional form will do."""
        is_draw = torch.Tag.nondeterministic_seeded in operator.tags
        fills = functional_form(operator).written == ["self"]
        if not (is_draw and fills and builder().draws_like_eager) or args[0].is_contiguous():
            return None
        x = placement(args[0])
        layout = x.shape, x.strides, x.dtype, x.device
        return wrap(drawn_in_place(operator)(*layout, *_operands(args[1:]), **_operands(kwargs)))

    def _write(self, target: TracedTensor, new: TracedTensor, tracked: bool, is_out: bool) -> None:
        old, value = unwrap(target), unwrap(new)
        if value.dtype != old.dtype and (is_out or not torch.can_cast(value.dtype, old.dtype)):
            raise Unsupported(f"a result of type {value.dtype} is written as {old.dtype}")
        if is_out and old.numel == 0 and target.alias.parent is None:
            self._become(target, new)
            return
        if value.shape != old.shape or value.device != old.device:
            raise Unsupported("a result is written to a tensor of another shape or device")
        if tracked and target.alias.pieces and target.alias.root in self.inputs:
            raise Unsupported("a differentiable write to an unsafe piece of an input")
        self.writes += 1
        keep_history = not tracked and (old.dtype.is_floating_point or old.dtype.is_complex)
        target.alias.write(structure.converted(value, old.dtype), tracked, keep_history)


def _operands(value: Any) -> Any:
    return map_leaves(resolve, value)


def _record(symbol: Symbol, args: Any, kwargs: Any) -> Any:
    args, kwargs = _operands((args, kwargs))
    if kwargs.get("layout") not in (None, torch.strided) or kwargs.get("pin_memory"):
        raise Unsupported("a sparse or pinned tensor")
    if not torch_internals.schema(symbol.operator).returns:
        builder().add(BoundSymbol(symbol, args, kwargs, None))
        return None
    result = symbol(*args, **kwargs)
    if any(isinstance(argument, NumberProxy) for argument in (*args, *kwargs.values())):
        guard_ranges(symbol.operator, args, kwargs, tensors_in(result)[0].dtype)
    return result


def _wrap_all(result: Any) -> Any:
    return map_leaves(lambda leaf: wrap(leaf) if type(leaf) is TensorProxy else leaf, result)


def _check_overlap(target: TracedTensor, operands: list[TracedTensor], in_order: bool) -> None:
    """Eager either refuses to read what it is writing, or gives a result that depends on order."""
    others = [x for x in operands if x.alias.root is target.alias.root]
    if others and others[0] is target:
        del others[0]
    for other in map(placement, others):
        written = placement(target)
        harmless = in_order and aliasing.is_same_place(written, other)
        if not harmless and aliasing.may_overlap(written, other):
            raise Unsupported("an operator reads the memory that it writes", Obstacle.SHARED_MEMORY)


Handler = Callable[[Recorder, Any, Any, Any], Any]
_HANDLERS: dict[Any, Handler] = {
    **{symbol.operator: Recorder._scatter for symbol in views.SCATTERS.values()},
    **dict.fromkeys(_SPLITS, Recorder._unsafe_split),
    _ops.lift_fresh.default: Recorder._lift,
    _ops.detach.default: Recorder._detach,
    _ops.is_same_size.default: Recorder._compare_sizes,
    aten._has_same_storage_numel.default.operator: Recorder._compare_sizes,
    aten._efficientzerotensor.default.operator: Recorder._absent_tangent,
    **dict.fromkeys([_ops.mul.Tensor, _ops.div.Tensor], Recorder._scale),
    aten._to_copy.default.operator: Recorder._convert,
    _ops.size.default: Recorder._plain_sizes,
    aten._reshape_alias.default.operator: Recorder._reshape_alias,
    _ops.resize_.default: Recorder._resize,
    _ops.resize_as_.default: Recorder._resize,
    _ops.as_strided.default: Recorder._as_strided,
    _ops.native_batch_norm.default: Recorder._batch_norm,
}


def _handler(operator: Any) -> Handler:
    return Recorder._expand if operator in EXPANSIONS else _general_handler(operator)


@functools.cache
def _general_handler(operator: Any) -> Handler:
    if operator in _HANDLERS:
        return _HANDLERS[operator]
    if torch_internals.has_kernel(operator, "CompositeImplicitAutograd") and not (
        torch_internals.has_kernel(operator, "CPU")
    ):
        return Recorder._composite  # it arrives whole where autograd is off
    if operator.namespace != "aten" and not operator.is_view:
        return Recorder._foreign
    if torch.Tag.inplace_view in operator.tags:
        return Recorder._change_view
    if torch_internals.schema(operator).is_mutable:
        return Recorder._mutate
    if operator.is_view:
        return Recorder._view
    return Recorder._inspect_values if is_data_dependent(operator) else Recorder._compute
