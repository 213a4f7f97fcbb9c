"""Runs functions on the Triton executor, and tells which kernels they launched."""

import os

import pytest

import thunder_like
from tests.cuda.comparing import final_traces
from tests.ops.comparing import assert_jits_like_eager, copied
from thunder_like.ir import Tag

DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"
on_a_real_gpu = pytest.mark.skipif(DEVICE != "cuda", reason="it needs a real GPU")


def jit(target, **options):
    return thunder_like.jit(target, **{"executors": ["triton"], "fullgraph": True, **options})


def lines_of(jitted):
    return [line for trace in final_traces(jitted) for line in trace.lines]


def kernels(jitted):
    """Of each launch, forward and backward."""
    plans = [n.symbol.function.plan for n in lines_of(jitted) if n.executor == "triton"]
    return [launch.kernel.kernel for plan in plans for launch in plan.launches]


def forms(jitted):
    return [kernel.body.shape.form.value for kernel in kernels(jitted)]


def unfused(jitted):
    """The names of the operators that do work outside Triton's regions."""
    working = [n for n in lines_of(jitted) if not n.has(Tag.VIEW | Tag.CONSTANT)]
    return {n.symbol.name for n in working if n.executor != "triton"} - {"with_strides"}


def assert_fuses(function, *args, left=(), **options):
    jitted = assert_jits_like_eager(function, copied(args, DEVICE), executors=["triton"], **options)
    assert kernels(jitted)
    assert unfused(jitted) == set(left)
    return jitted
