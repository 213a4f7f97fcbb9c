"""Plain values as JSON. What JSON lacks is an object with one key, which names the type."""

import math
from typing import Any

import torch

_NAMED = {"dtype": torch.dtype, "layout": torch.layout, "memory_format": torch.memory_format}
_NATIVE = (type(None), bool, int, float, str)


def is_storable(value: Any) -> bool:
    return type(value) in (*_NATIVE, complex, torch.device, *_NAMED.values())


def encode(value: Any) -> Any:
    """Also tuples of storable values, which may be the keys of a dictionary."""
    kind = type(value)
    if kind is float and not math.isfinite(value):
        return {"float": repr(value)}
    if kind in _NATIVE:
        return value
    if kind is tuple:
        return {"tuple": [encode(item) for item in value]}
    if kind is complex:
        return {"complex": [encode(value.real), encode(value.imag)]}
    if kind is torch.device or kind in _NAMED.values():
        return {kind.__name__: name_of(value)}
    raise TypeError(f"a {kind.__name__} cannot be stored")


def decode(encoded: Any) -> Any:
    if type(encoded) in _NATIVE:
        return encoded
    ((kind, content),) = encoded.items()
    match kind:
        case "float":
            return float(content)
        case "tuple":
            return tuple(map(decode, content))
        case "complex":
            return complex(*map(decode, content))
        case "device":
            return torch.device(content)
    if type(value := vars(torch).get(content)) is not _NAMED[kind]:
        raise ValueError(f"torch {torch.__version__} has no {kind} {content!r}")
    return value


def name_of(value: Any) -> str:
    return str(value).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    dtype: torch.dtype = decode({"dtype": name})
    return dtype
