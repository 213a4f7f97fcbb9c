"""Other processors: real ones to compile for, and lookalikes whose code this one can run."""

from dataclasses import astuple, replace

import pytest

from thunder_like.executors.cpu.native import Target, compiler, current_target

_X86 = "x86_64-unknown-linux-gnu"
SSE = Target(_X86, "x86-64-v2", frozenset({"sse4.2"}), 16)
AVX2 = Target(_X86, "x86-64-v3", SSE.features | {"avx2", "fma", "f16c"}, 32)
AVX512 = Target(_X86, "x86-64-v4", AVX2.features | {"avx512f", "avx512bw", "avx512vl"}, 64)
NEON = Target("aarch64-unknown-linux-gnu", "generic", frozenset({"neon"}), 16)


def with_vector_bytes(vector_bytes, kind=Target):
    """Runs on this processor, since LLVM splits vectors that are too wide."""
    return replace(kind(*astuple(current_target())), vector_bytes=vector_bytes)


def assembly(code, target):
    return str(compiler._machine(target).emit_assembly(compiler._optimized(code, target)))


class _Roomy(Target):
    registers = 32


class _Cramped(Target):
    registers = 16


LOOKALIKES = [
    pytest.param(with_vector_bytes(vector_bytes, kind), id=name)
    for name, kind, vector_bytes in (
        ("neon", _Roomy, 16),
        ("avx2", _Cramped, 32),
        ("avx512", _Roomy, 64),
    )
]
