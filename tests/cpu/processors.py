"""Other processors: real ones to compile for, and lookalikes whose code this one can run."""

import contextlib
from dataclasses import astuple, replace
from unittest import mock

import pytest
import torch

from thunder_like.executors.cpu import machine
from thunder_like.executors.cpu.native import Target, compiler
from thunder_like.executors.cpu.native.target import host_target
from thunder_like.executors.cpu.toolkit import tiles

# On x86 their code is run, so it must call functions as this system does.
_X86 = host_target().triple if host_target().is_x86 else "x86_64-unknown-linux-gnu"
SSE = Target(_X86, "x86-64-v2", frozenset({"sse4.2"}), 16)
AVX2 = Target(_X86, "x86-64-v3", SSE.features | {"avx2", "fma", "f16c"}, 32)
AVX512 = Target(_X86, "x86-64-v4", AVX2.features | {"avx512f", "avx512bw", "avx512vl"}, 64)
AVX512_BFLOAT16 = replace(AVX512, features=AVX512.features | {"avx512bf16"})
NEON = Target("aarch64-unknown-linux-gnu", "generic", frozenset({"neon"}), 16)


def current_target():
    return machine.host_machine().target


@contextlib.contextmanager
def using_target(target):
    """The CPU executor takes this for the host's. Run code only if the host has its features."""
    with mock.patch.object(machine, "host_target", lambda: target):
        yield


def with_vector_bytes(vector_bytes, kind=Target):
    """Runs on this processor, since LLVM splits vectors that are too wide."""
    return replace(kind(*astuple(current_target())), vector_bytes=vector_bytes)


@contextlib.contextmanager
def using_threads(count):
    usual = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(usual)


def assembly(code, target):
    return str(compiler._machine(target).emit_assembly(compiler._optimized(code, target)))


class _Roomy(Target):
    registers = 32


class _Cramped(Target):
    registers = 16


class _Pretender(Target):
    """Routes are chosen by its features, while its code is this processor's."""

    feature_text = host_target().feature_text


def _pretending(present, absent):
    host = host_target()
    return replace(_Pretender(*astuple(host)), features=host.features - absent | present)


# One that runs everything on our kernels, as AMD's do, and one that prefers the libraries.
OUR_ROUTES = _pretending({"sse4a"}, {"amx-bf16", "amx-fp16", "bf16"})
LIBRARY_ROUTES = _pretending({"amx-bf16", "amx-fp16"}, {"sse4a"})
LOOKALIKES = [
    pytest.param(with_vector_bytes(vector_bytes, kind), id=name)
    for name, kind, vector_bytes in (
        ("neon", _Roomy, 16),
        ("avx2", _Cramped, 32),
        ("avx512", _Roomy, 64),
    )
]


@contextlib.contextmanager
def using_pairs(vector_bytes=None):
    """Routes multiply pairs of bfloat16. With a width of vectors, or without the instruction, tiles
    split their words instead, so any processor can run them."""
    has_instruction = tiles.multiplies_pairs(host_target()) and not vector_bytes
    features, width = OUR_ROUTES.features | {"avx512bf16"}, vector_bytes or OUR_ROUTES.vector_bytes
    # The last field keeps its kernels apart from those that have the instruction.
    mark = frozenset(() if has_instruction else ["avx512bf16"])
    target = replace(OUR_ROUTES, features=features, vector_bytes=width, absent=mark)
    with (
        mock.patch.object(tiles, "multiplies_pairs", lambda _: has_instruction),
        using_target(target),
    ):
        yield
