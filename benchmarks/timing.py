"""Times several candidates in turns, so that a machine's drift falls on all of them alike."""

import statistics
import time
from collections.abc import Callable, Mapping


def seconds(step: Callable[[], object]) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def median_seconds(steps: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    times = [[seconds(step) for step in steps.values()] for _ in range(rounds)]
    return dict(zip(steps, map(statistics.median, zip(*times, strict=True)), strict=True))
