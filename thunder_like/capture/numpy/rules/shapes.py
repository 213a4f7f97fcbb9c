"""Making, converting, reshaping and joining arrays."""

from typing import Any

import numpy as np
import torch

from thunder_like.capture.numpy.probing import TORCH_DTYPES, Probe, refusal
from thunder_like.capture.numpy.rules.table import CONSTRUCTORS, cast, rule

Tensor = torch.Tensor


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _spread_out(values: tuple[Any, ...]) -> list[Any]:
    """A method takes sizes or axes one by one, or as a sequence."""
    return _listed(values[0]) if len(values) == 1 else list(values)


def _flat_unless(axis: Any, x: Tensor) -> Tensor:
    return x.reshape(-1) if axis is None else x


@rule("full", group=CONSTRUCTORS)
def _full(probe: Probe, shape: Any, fill_value: Any, dtype: Any = None, order: Any = "C") -> Tensor:
    return cast(fill_value, probe.dtype).expand(_listed(shape))


@rule("full_like")
def _full_like(probe: Probe, a: Tensor, fill_value: Any, dtype: Any = None) -> Tensor:
    return _full(probe, a.shape, fill_value)


def _filled(name: str, value: int) -> None:
    rule(name, group=CONSTRUCTORS)(
        lambda probe, shape, dtype=None, order="C": _full(probe, shape, value)
    )
    rule(f"{name}_like")(lambda probe, a, dtype=None, order="K": _full(probe, a.shape, value))


_filled("zeros", 0)
_filled("ones", 1)


@rule("arange", group=CONSTRUCTORS)
def _arange(probe: Probe, *bounds: Any, dtype: Any = None) -> Tensor:
    if not all(isinstance(bound, int | torch.SymInt) for bound in bounds):
        raise refusal("arange of anything but integers is not traced")
    return torch.arange(*bounds, device="cpu").to(probe.dtype)


@rule("eye", group=CONSTRUCTORS)
def _eye(probe: Probe, N: Any, M: Any = None, k: int = 0, dtype: Any = None) -> Tensor:
    rows, columns = (torch.arange(size, device="cpu") for size in (N, N if M is None else M))
    return (rows[:, None] + k == columns).to(probe.dtype)


@rule("array asarray asanyarray astype .astype", *TORCH_DTYPES)
def _convert(probe: Probe, a: Any, /, dtype: Any = None, *, copy: Any = None) -> Tensor:
    return cast(a, probe.dtype)


rule("copy .copy real .conj .conjugate")(lambda probe, a, order="K": cast(a, probe.dtype))


@rule("ascontiguousarray")
def _contiguous(probe: Probe, a: Any, dtype: Any = None) -> Tensor:
    return torch.atleast_1d(cast(a, probe.dtype)).contiguous()


@rule(".reshape")
def _reshape(probe: Probe, a: Tensor, *shape: Any, order: str = "C") -> Tensor:
    sizes = _spread_out(shape)
    if order not in ("C", "F"):
        raise refusal(f"the order {order} is not traced")
    if order == "C":
        return a.reshape(sizes)
    return _transpose(probe, _transpose(probe, a).reshape(sizes[::-1]))


rule("reshape")(lambda probe, a, shape, order="C": _reshape(probe, a, shape, order=order))
rule("ravel .ravel .flatten")(lambda probe, a: a.contiguous().view(-1))
rule("swapaxes .swapaxes")(lambda probe, a, axis1, axis2: a.transpose(axis1, axis2))
rule("matrix_transpose")(lambda probe, a: a.mT)
rule("moveaxis")(lambda probe, a, source, destination: a.movedim(source, destination))
rule("squeeze .squeeze")(
    lambda probe, a, axis=None: a.squeeze() if axis is None else a.squeeze(axis)
)
rule("broadcast_to")(lambda probe, array, shape: array.expand(_listed(shape)))
rule("atleast_1d")(lambda probe, a: torch.atleast_1d(a))
rule("atleast_2d")(lambda probe, a: torch.atleast_2d(a))
rule("tril")(lambda probe, m, k=0: m.tril(k))
rule("triu")(lambda probe, m, k=0: m.triu(k))
rule("diag")(lambda probe, v, k=0: v.diag_embed(k) if v.ndim == 1 else v.diagonal(k))
rule("diagonal .diagonal")(
    lambda probe, a, offset=0, axis1=0, axis2=1: a.diagonal(offset, axis1, axis2)
)
rule("tile")(lambda probe, A, reps: A.tile(_listed(reps)))
rule("flip")(
    lambda probe, m, axis=None: m.flip(list(range(m.ndim)) if axis is None else _listed(axis))
)
rule("fliplr")(lambda probe, m: m.flip(1))
rule("flipud")(lambda probe, m: m.flip(0))


@rule("transpose .transpose")
def _transpose(probe: Probe, a: Tensor, *order: Any, axes: Any = None) -> Tensor:
    dims = _spread_out(order or (axes,))
    return a.permute(list(reversed(range(a.ndim))) if dims == [None] else dims)


@rule("expand_dims")
def _expand_dims(probe: Probe, a: Tensor, axis: Any) -> Tensor:
    for dim in sorted(dim % probe.result.ndim for dim in _listed(axis)):
        a = a.unsqueeze(dim)
    return a


@rule("repeat .repeat")
def _repeat(probe: Probe, a: Tensor, repeats: Any, axis: Any = None) -> Tensor:
    if not isinstance(repeats, int | torch.SymInt):
        raise refusal("repeat with a count for each element is not traced")
    return _flat_unless(axis, a).repeat_interleave(repeats, axis or 0)


@rule("roll")
def _roll(probe: Probe, a: Tensor, shift: Any, axis: Any = None) -> Tensor:
    return a.roll(_listed(shift), [] if axis is None else _listed(axis))


@rule("diff")
def _diff(probe: Probe, a: Tensor, n: int = 1, axis: int = -1) -> Tensor:
    return a.diff(n, axis)


@rule("pad")
def _pad(
    probe: Probe, array: Tensor, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0
) -> Tensor:
    widths = np.broadcast_to(pad_width, (array.ndim, 2)).tolist()
    for dim, (before, after) in enumerate(widths):
        size = array.shape[dim]
        if mode == "constant" and not isinstance(constant_values, list | tuple | Tensor):
            shapes = ([*array.shape[:dim], n, *array.shape[dim + 1 :]] for n in (before, after))
            first, last = (_full(probe, shape, constant_values) for shape in shapes)
            array = torch.cat([first, array, last], dim)
        elif mode in ("edge", "wrap"):
            places = torch.arange(-before, size + after, device="cpu")
            places = places % size if mode == "wrap" else places.clamp(0, size - 1)
            array = array.index_select(dim, places)
        else:
            raise refusal(f"this padding in the mode {mode} is not traced")
    return array


def _parts(probe: Probe, arrays: Any) -> list[Tensor]:
    return [cast(x, probe.dtype) for x in arrays]


@rule("concatenate")
def _concatenate(probe: Probe, arrays: Any, axis: Any = 0, *, dtype: Any = None) -> Tensor:
    return torch.cat([_flat_unless(axis, x) for x in _parts(probe, arrays)], axis or 0)


rule("append")(lambda probe, arr, values, axis=None: _concatenate(probe, [arr, values], axis))
rule("stack")(lambda probe, arrays, axis=0: torch.stack(_parts(probe, arrays), axis))
rule("vstack")(lambda probe, tup: torch.vstack(_parts(probe, tup)))
rule("hstack")(lambda probe, tup: torch.hstack(_parts(probe, tup)))
rule("dstack")(lambda probe, tup: torch.dstack(_parts(probe, tup)))
rule("column_stack")(lambda probe, tup: torch.column_stack(_parts(probe, tup)))


@rule("split array_split")
def _split(probe: Probe, ary: Tensor, indices_or_sections: Any, axis: int = 0) -> Any:
    if isinstance(indices_or_sections, list | tuple):
        return ary.tensor_split(indices_or_sections, axis)
    count = int(indices_or_sections)
    if probe.name == "split" and ary.shape[axis] % count:  # the probe saw only one size
        raise refusal("an array does not split evenly")
    return ary.tensor_split(count, axis)


@rule("meshgrid")
def _meshgrid(probe: Probe, *vectors: Tensor, indexing: str = "xy") -> list[Tensor]:
    order = list(range(len(vectors)))
    if indexing == "xy":
        order[:2] = order[1::-1]
    shape = [vectors[index].numel() for index in order]
    return [
        x.reshape([-1 if other == index else 1 for other in order]).expand(shape)
        for index, x in enumerate(vectors)
    ]
