"""Targets that get the tiles of other processors, in code that this one can run."""

from dataclasses import astuple

import pytest

from thunder_like.executors.cpu.native import Target, current_target


class _Roomy(Target):
    registers = 32


class _Cramped(Target):
    registers = 16


LOOKALIKES = [
    pytest.param(kind(*astuple(current_target())).with_vector_bytes(vector_bytes), id=name)
    for name, kind, vector_bytes in (
        ("neon", _Roomy, 16),
        ("avx2", _Cramped, 32),
        ("avx512", _Roomy, 64),
    )
]
