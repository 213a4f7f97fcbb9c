"""What a kernel may count on: threads, caches and scratch memory."""

import functools
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from thunder_like.executors.cpu.native import empty
from thunder_like.executors.cpu.native.recipes import Fresh, Recipe, Scratch, Table

_LARGEST_KEPT_WORDS = 4 << 20


class Threads(NamedTuple):
    most: int
    are_waiting: bool = False  # as they are in a sequence, which makes them cheap to use

    def for_work(self, multiplications: int) -> int:
        """How many are worth using."""
        return max(1, min(self.most, multiplications // (64_000 if self.are_waiting else 250_000)))


def first_cache_bytes() -> int:
    return _reported_bytes("index0") or 32 << 10


def cache_bytes() -> int:
    """The size of a core's second-level cache, within the range that blocking can use."""
    return min(max(_reported_bytes("index2") or 512 << 10, 256 << 10), 1 << 20)


@functools.cache
def _reported_bytes(cache: str) -> int | None:
    try:
        text = Path("/sys/devices/system/cpu/cpu0/cache", cache, "size").read_text()
        return int(text.strip().removesuffix("K")) << 10
    except (OSError, ValueError):
        return None


class _Kept(threading.local):
    words = 0
    tensor: torch.Tensor | None = None


_kept = _Kept()


def scratch(words: int) -> torch.Tensor | None:
    """Memory for one launch. A thread keeps getting the same, so that it stays in the caches."""
    if words > _kept.words:
        if words > _LARGEST_KEPT_WORDS:
            return empty((words,), torch.float32)
        _kept.tensor, _kept.words = empty((words,), torch.float32), words
    return _kept.tensor


def launching(
    launch: Callable[..., None],
    workers: int,
    numbers: Iterable[int],
    words: int,
    results: Sequence[Fresh | None],
) -> Any:
    """A function that calls `launch(workers, numbers, scratch, *results, *its arguments)`.

    It returns the results, or the only one. Each worker gets `words` of scratch memory.
    """
    table, words = Table(numbers), words * workers
    wanted = [x for x in results if x]
    allocators, nulls = [x.allocator for x in wanted], (None,) * (len(results) - len(wanted))
    first = allocators[0]

    def run_for_one(*operands: Any) -> torch.Tensor:
        launch(workers, table, scratch(words), out := first(), *operands)
        return out

    def run(*operands: Any) -> list[torch.Tensor]:
        made = [allocate() for allocate in allocators]
        launch(workers, table, scratch(words), *made, *nulls, *operands)
        return made

    def recipe(*operands: Any) -> Recipe:
        fresh = [replace(x) for x in wanted]
        return Recipe([(launch, workers, table, Scratch(words), *fresh, *nulls, *operands)], fresh)

    function: Any = run_for_one if len(results) == 1 else run
    function.recipe = recipe
    return function


def adapted(adapter: Callable[..., Any], plan: Any) -> Callable[..., Any]:
    """`adapter(plan, ...)`, with a recipe if the plan has one."""
    function: Any = functools.partial(adapter, plan)
    if hasattr(plan, "recipe"):
        function.recipe = functools.partial(adapter, plan.recipe)
    return function
