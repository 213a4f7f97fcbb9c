"""Tensors in the safetensors format, inside another file.

The safetensors library opens only whole files or bytes. Going through bytes copies each weight
twice more, takes four times as long as this, and leaves the weights unaligned.
"""

import ctypes
import json
import math
from collections.abc import Mapping
from typing import IO, Any

import torch

from thunder_like.exporting.archive import MOST_JSON_BYTES, parse_json
from thunder_like.ir.strides import last_offset

_DTYPES = {
    "BOOL": torch.bool, "U8": torch.uint8, "U16": torch.uint16, "U32": torch.uint32,
    "U64": torch.uint64, "I8": torch.int8, "I16": torch.int16, "I32": torch.int32,
    "I64": torch.int64, "F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32,
    "F64": torch.float64,
}  # fmt: skip
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_LENGTH_BYTES = 8


def write(file: IO[bytes], tensors: Mapping[str, torch.Tensor]) -> None:
    stored = {name: _storable(x.detach()) for name, x in tensors.items()}
    header, end = {}, 0
    for name, x in stored.items():
        start, end = end, end + x.nbytes
        dtype = _DTYPE_NAMES[x.dtype]
        header[name] = {"dtype": dtype, "shape": list(x.shape), "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    file.write(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
    for x in stored.values():
        on_host = x.cpu()
        file.write(memory_of(on_host))


def read(file: Any, size: int) -> dict[str, torch.Tensor]:
    """The tensors together never take more memory than `size`."""
    length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
    if length > min(size, MOST_JSON_BYTES):
        raise ValueError(f"the header of its tensors claims {length} bytes")
    tensors, end, total = {}, 0, size - length - _LENGTH_BYTES
    for name, entry in parse_json(file.read(length)).items():
        dtype, shape = _DTYPES[entry["dtype"]], entry["shape"]
        if not all(type(n) is int and 0 <= n < 1 << 63 for n in shape) or len(shape) > 64:
            raise ValueError(f"the tensor {name} has no valid shape")
        start, end = end, end + math.prod(shape) * dtype.itemsize
        if entry["data_offsets"] != [start, end] or end > total:
            raise ValueError(f"the tensor {name} does not fit its place")
        tensors[name] = torch.empty(shape, dtype=dtype, device="cpu")
        if file.readinto(memory_of(tensors[name])) != end - start:
            raise ValueError(f"the file ends inside the tensor {name}")
    return tensors


def restored(stored: torch.Tensor, like: Any) -> torch.Tensor:
    """The tensor that `write` was given, as a view of the one that `read` returned."""
    typed = stored if stored.dtype == like.dtype else stored.view(like.dtype)
    return typed.as_strided(like.shape, like.strides)


def memory_of(x: torch.Tensor) -> memoryview:
    """It does not keep the tensor alive."""
    if not x.nbytes:
        return memoryview(bytearray())
    return memoryview((ctypes.c_char * x.nbytes).from_address(x.data_ptr())).cast("B")


def _storable(x: torch.Tensor) -> torch.Tensor:
    """The format has no strides and lacks some dtypes. Such a tensor is stored as its memory."""
    if x.is_contiguous() and x.dtype in _DTYPE_NAMES:
        return x
    span = x.as_strided((last_offset(x.shape, x.stride()) + 1 if x.numel() else 0,), (1,))
    return span if x.dtype in _DTYPE_NAMES else span.view(torch.uint8)
