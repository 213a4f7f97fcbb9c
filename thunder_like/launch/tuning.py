"""Finds which of several ways to do one thing is the fastest here, and keeps the answer on disk."""

import os
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

from thunder_like.launch import cache

Candidates = Mapping[str, Callable[[], Any]]

OURS, LIBRARY = "ours", "library"  # the candidates that most races have
_ROUNDS = 5
_CLEAR_WIN = 0.93  # of the usual candidate's time
_HOPELESS = 3  # times the best so far. Such a candidate is not run again
_STEADY = 1.25  # how far a candidate's middle time may be above its least

_answers: dict[str, str] = {}


def is_allowed() -> bool:
    """Candidates round differently, so runs that must repeat bit for bit go by rule."""
    is_switched_off = os.environ.get("THUNDER_LIKE_TUNING") == "0"
    return not (is_switched_off or torch.are_deterministic_algorithms_enabled())


def fastest(
    question: Any,
    usual: str,
    prepare: Callable[[], Candidates],
    margins: Mapping[str, float] | None = None,
) -> str:
    """The text of `question` must hold all that the answer depends on.

    A candidate in `margins` wins only within that part of the usual one's time.
    """
    key = _key(question)
    if (stored := cache.read(key)) is not None:
        return _answers.setdefault(key, stored.decode())
    if key not in _answers:
        winner = _race(prepare(), usual, {**(margins or {}), usual: 1})
        _answers[key] = winner or usual
        if winner:
            cache.write(key, winner.encode())
    return _answers[key]


def is_answered(question: Any) -> bool:
    return (key := _key(question)) in _answers or cache.read(key) is not None


def _key(question: Any) -> str:
    return cache.key_for("tuning", torch.__version__, repr(question))


def _race(candidates: Candidates, usual: str, margins: Mapping[str, float]) -> str | None:
    """None if the computer is too busy to tell. They take turns, so drift falls on all alike."""
    times: dict[str, list[float]] = {name: [] for name in candidates}
    for run in candidates.values():
        run()
    for _ in range(_ROUNDS):
        best = min(min(seconds, default=0.0) for seconds in times.values())
        for name, seconds in times.items():
            if len(seconds) < 2 or min(seconds) < _HOPELESS * best:
                seconds.append(_seconds(candidates[name]))
    least = {name: min(x) / margins.get(name, _CLEAR_WIN) for name, x in times.items()}
    winner = min(least, key=least.__getitem__)
    judged = [sorted(times[name]) for name in (winner, usual)]
    return winner if all(x[len(x) // 2] <= _STEADY * x[0] for x in judged) else None


def _seconds(run: Callable[[], Any]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start
