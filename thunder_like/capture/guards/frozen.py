"""The check that the weights which `freeze=True` has folded are still what they were."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from thunder_like import torch_internals
from thunder_like.capture.guards.misses import Change, Describe, Miss
from thunder_like.ir.strides import last_offset
from thunder_like.ops.dtypes import FLOATS

_SAMPLED_WORDS = 16


class WeightCheck:
    """Whether a frozen weight has been replaced or written.

    Batch norm, fused optimizers and writes through `.data` move no version counter. So on a CPU
    bytes are compared too: all that may be running statistics, and a sample of each other weight.
    """

    def __init__(self, weights: list[torch.Tensor]) -> None:
        # These keep the storages' addresses from being used again. Torch would refuse to swap a
        # tensor that had a weak reference itself.
        self._storages = [StorageWeakRef(x.untyped_storage()) for x in weights]
        self._windows = list(map(_window, weights))
        self._state, self._bytes = _state_of(weights), self._read()

    def __call__(self, *weights: torch.Tensor) -> bool:
        # The windows are read last, when their memory is known to be the weights' still.
        return _state_of(weights) != self._state or self._read() != self._bytes

    def _read(self) -> list[bytes]:
        return list(map(memoryview.tobytes, self._windows))

    def is_superseded_by(self, newer: WeightCheck) -> bool:
        """Whether some weight is gone, or had changed by the time of the newer check."""
        latest = newer._contents()
        return any(storage.expired() for storage in self._storages) or any(
            latest.get(place, contents) != contents for place, contents in self._contents().items()
        )

    def _contents(self) -> dict[Any, Any]:
        storages, addresses, identities, versions = self._state
        places = zip(storages, addresses, strict=True)
        return dict(zip(places, zip(identities, versions, self._bytes, strict=True), strict=True))

    def describer(self, variables: list[str], paths: list[str]) -> Describe:
        def describe(names: dict[str, Any]) -> Miss:
            now = WeightCheck([names[variable] for variable in variables])
            states = (zip(*check._state, check._bytes, strict=True) for check in (self, now))
            different = (path for path, a, b in zip(paths, *states, strict=True) if a != b)
            return Miss(f"{next(different, 'a weight')} is frozen, and has changed", Change.WEIGHT)

        return describe


def _state_of(weights: Sequence[torch.Tensor]) -> tuple[list[int], ...]:
    return (
        list(map(torch_internals.storage_address, weights)),
        list(map(torch.Tensor.data_ptr, weights)),
        list(map(id, weights)),
        torch_internals.versions(weights),
    )


def _window(weight: torch.Tensor) -> memoryview:
    if not (weight.is_cpu and weight.numel() and weight.data_ptr()):
        return memoryview(b"")
    size = (last_offset(weight.shape, weight.stride()) + 1) * weight.itemsize
    memory = memoryview((ctypes.c_char * size).from_address(weight.data_ptr())).cast("B")
    is_statistic = type(weight) is torch.Tensor and weight.ndim == 1 and weight.dtype in FLOATS
    if is_statistic or size <= 64 * _SAMPLED_WORDS:
        return memory
    # Spread from the last word to the first, since some rows never change, as padding's does.
    words = memory[size % 8 :].cast("Q")
    return words[:: -((len(words) - 1) // (_SAMPLED_WORDS - 1))]
