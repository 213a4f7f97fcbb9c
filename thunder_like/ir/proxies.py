"""The stand-in for a tensor, and walks over nested arguments."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import torch

from thunder_like.ir.numbers import NumberProxy, Size, hint, same, variables_in
from thunder_like.ir.strides import Shape, contiguous_strides, same_layout

_DTYPE_WORDS = {"bfloat": "bf", "float": "f", "uint": "u", "int": "i", "complex": "c"}


class TensorProxy:
    """A tensor's metadata. It is named when a trace first binds it.

    Note [Strides are a promise]
    At run time a tensor has the strides of its proxy, apart from those of dimensions of size 1.
    Views and generated kernels rely on that. `offset` counts elements from the start of the
    input or fresh result that the tensor is a view of. `requires_grad` is set only on the inputs
    and outputs of a captured trace.
    """

    __slots__ = (
        "device", "dtype", "name", "offset", "requires_grad", "shape", "strides", "variables",
    )  # fmt: skip

    def __init__(
        self,
        shape: Sequence[Size],
        dtype: torch.dtype,
        device: torch.device,
        strides: Sequence[Size] | None = None,
        offset: Size = 0,
        *,
        requires_grad: bool = False,
        name: str = "",
    ) -> None:
        self.name, self.dtype, self.device, self.requires_grad = name, dtype, device, requires_grad
        self.set_layout(shape, contiguous_strides(shape) if strides is None else strides, offset)

    def set_layout(self, shape: Sequence[Size], strides: Sequence[Size], offset: Size) -> None:
        self.shape: Shape = tuple(shape)
        self.strides: Shape = tuple(strides)
        self.offset = offset
        self.variables = variables_in((*shape, *strides, offset))

    def fresh(
        self,
        shape: Sequence[Size] | None = None,
        dtype: torch.dtype | None = None,
        strides: Sequence[Size] | None = None,
    ) -> TensorProxy:
        """A new tensor on this one's device, contiguous unless `strides` says otherwise."""
        shape = self.shape if shape is None else shape
        return TensorProxy(shape, dtype or self.dtype, self.device, strides)

    def viewed(
        self, shape: Sequence[Size], strides: Sequence[Size], shift: Size = 0
    ) -> TensorProxy:
        return TensorProxy(shape, self.dtype, self.device, strides, self.offset + shift)

    def aliased(self) -> TensorProxy:
        """Another name for the same elements."""
        return self.viewed(self.shape, self.strides)

    def renamed(self, name: str) -> TensorProxy:
        """Another tensor with the same layout."""
        twin = object.__new__(TensorProxy)
        twin.name, twin.requires_grad = name, False
        twin.dtype, twin.device = self.dtype, self.device
        twin.shape, twin.strides, twin.offset = self.shape, self.strides, self.offset
        twin.variables = self.variables
        return twin

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> Size:
        return math.prod(self.shape)

    @property
    def bytes_hint(self) -> int:
        sizes = map(hint, self.shape) if self.variables else self.shape
        return int(math.prod(sizes) * self.dtype.itemsize)

    @property
    def is_contiguous(self) -> bool:
        return self.has_layout(contiguous_strides(self.shape))

    def has_layout(self, strides: Sequence[Size]) -> bool:
        return same_layout(self.shape, self.strides, strides)

    def can_replace(self, other: TensorProxy) -> bool:
        """Whether code that was traced for `other` is right for this tensor too."""
        return (
            self.dtype == other.dtype
            and self.device == other.device
            and same(self.shape, other.shape)
            and self.has_layout(other.strides)
        )

    @property
    def signature(self) -> tuple[Any, ...]:
        """All that an operator can know of this tensor, for use as a dictionary key."""
        return self.shape, self.strides, self.dtype, self.device

    @property
    def type_text(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        for word, letters in _DTYPE_WORDS.items():
            dtype = dtype.replace(word, letters)
        layout = "" if self.is_contiguous else f" strides {list(self.strides)}"
        return f"{self.device} {dtype}{list(self.shape)}{layout}"

    def __repr__(self) -> str:
        return f'<{self.name or "tensor"}: "{self.type_text}">'


Proxy: TypeAlias = TensorProxy | NumberProxy


# These walks are the compiler's inner loops, so each deals with the commonest leaves in place.
_SEQUENCES = (list, tuple)
_SIMPLE = frozenset([int, str, type(None), torch.dtype, torch.device])
_FLAT = _SIMPLE | {TensorProxy, float, bool}


def leaves(value: Any) -> list[Any]:
    """Everything inside nested lists, tuples, slices and dictionary values."""
    found: list[Any] = []
    _collect((value,), found)
    return found


def _collect(values: Iterable[Any], found: list[Any]) -> None:
    for value in values:
        kind = type(value)
        if kind in _FLAT:
            found.append(value)
        elif isinstance(value, _SEQUENCES):
            _collect(value, found)
        elif kind is dict:
            if value:
                _collect(value.values(), found)
        elif kind is slice:
            _collect((value.start, value.stop, value.step), found)
        else:
            found.append(value)


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Rebuild a nested value with `function` applied to each of its `leaves`."""
    kind = type(value)
    if kind is list or isinstance(value, tuple):
        items = [function(x) if type(x) in _FLAT else map_leaves(function, x) for x in value]
        return items if kind is list else tuple(items)
    if kind is dict:
        return {key: map_leaves(function, item) for key, item in value.items()} if value else {}
    if kind is slice:
        return slice(*map_leaves(function, (value.start, value.stop, value.step)))
    return function(value)


def substitute(value: Any, replacements: Mapping[Any, Any]) -> Any:
    """Rebuild a nested value with other tensors in it."""
    kind = type(value)
    if kind is TensorProxy:
        return replacements.get(value, value)
    if kind is list or isinstance(value, tuple):
        items = list(value)
        for position, x in enumerate(items):
            if type(x) is TensorProxy:
                items[position] = replacements.get(x, x)
            elif type(x) not in _FLAT:
                items[position] = substitute(x, replacements)
        return items if kind is list else tuple(items)
    if kind is dict:
        return {key: substitute(x, replacements) for key, x in value.items()} if value else {}
    if kind is slice:
        return slice(*substitute((value.start, value.stop, value.step), replacements))
    return value


def tensors_in(value: Any) -> list[TensorProxy]:
    if type(value) is TensorProxy:
        return [value]
    found: list[TensorProxy] = []
    _collect_proxies(value if type(value) is tuple else (value,), found, [])
    return found


def proxies_in(value: Any) -> list[Proxy]:
    """The tensors in a value, then the number variables in it and in those tensors' layouts."""
    tensors: list[Any] = []
    variables: list[NumberProxy] = []
    _collect_proxies(value if type(value) is tuple else (value,), tensors, variables)
    return [*tensors, *dict.fromkeys(variables)] if variables else tensors


def _collect_proxies(
    values: Iterable[Any], tensors: list[TensorProxy], variables: list[NumberProxy]
) -> None:
    for value in values:
        kind = type(value)
        if kind is TensorProxy:
            tensors.append(value)
            variables += value.variables
        elif kind in _FLAT:
            continue
        elif isinstance(value, _SEQUENCES):
            _collect_proxies(value, tensors, variables)
        elif isinstance(value, NumberProxy):
            variables += value.variables
        elif kind is dict or kind is slice:
            _collect_proxies(leaves(value), tensors, variables)


def structure_key(value: Any, tensor_key: Callable[[TensorProxy], Any]) -> Any:
    """A hashable key that tells apart what `==` confuses: 1, 1.0 and True, and the two zeros."""
    kind = type(value)
    if kind is TensorProxy:
        return tensor_key(value)
    if isinstance(value, _SEQUENCES):
        items = list(value)
        for position, x in enumerate(items):
            if type(x) is TensorProxy:
                items[position] = tensor_key(x)
            elif type(x) not in _SIMPLE:
                items[position] = structure_key(x, tensor_key)
        return tuple(items)
    if kind is dict:
        if not value:
            return ()
        return tuple([(key, structure_key(item, tensor_key)) for key, item in value.items()])
    if kind in (float, bool, complex):
        return kind, repr(value)
    return ("tensor", id(value)) if isinstance(value, torch.Tensor) else value
