"""All that the rules for routes, blocks and threads may know of a computer."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch

from thunder_like import torch_internals
from thunder_like.executors.cpu.native.target import Target, host_target


class Machine(NamedTuple):
    target: Target
    threads: int
    first_cache_bytes: int = 32 << 10
    cache_bytes: int = 512 << 10  # a core's second level, within the range that blocking can use
    has_tuned_libraries: bool = True  # for large products in float32
    streams_quickly: bool = False  # whether stores past the caches win, even from a few cores
    multipliers: int = 2  # how many of its widest vectors a core multiplies at once
    are_threads_waiting: bool = False  # as they are in a sequence, which makes them cheap to use
    library_wins: bool | None = None  # for the product in hand, if its kind has been measured

    @property
    def as_timed(self) -> tuple[Any, ...]:
        """All that a measurement on it depends on, in a form whose text is always the same."""
        return self.target.cpu, self.target.feature_text, self[1:]

    def threads_for(self, multiplications: int) -> int:
        """How many are worth using."""
        each = 64_000 if self.are_threads_waiting else 250_000
        return max(1, min(self.threads, multiplications // each))


def host_machine() -> Machine:
    return machine_with(host_target(), torch.get_num_threads())


@functools.cache
def machine_with(target: Target, threads: int) -> Machine:
    """It has this computer's caches. No other code asks who made the processor."""
    first, second = torch_internals.cache_sizes()
    return Machine(
        target,
        threads,
        first or 32 << 10,
        min(max(second or 512 << 10, 256 << 10), 1 << 20),
        has_tuned_libraries="sse4a" not in target.features,  # which only AMD's have
        streams_quickly=target.cpu.startswith("znver"),
        multipliers=1 if target.cpu == "znver4" and target.vector_bytes == 64 else 2,
    )
