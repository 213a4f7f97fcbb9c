"""Long random programs against eager, with counters to show which optimisations they reach."""

import math
import os
import re
from collections import Counter
from dataclasses import replace

import pytest
import torch
from torch import nn

import thunder_like
from tests.cpu.long_programs import draw_program, make_operands
from tests.cpu.processors import LIBRARY_ROUTES, OUR_ROUTES, using_target, using_threads
from tests.ops.comparing import assert_call_like_eager
from thunder_like.executors import cpu
from thunder_like.executors.cpu import CpuExecutor, routines, sequences
from thunder_like.executors.cpu import planning as lines
from thunder_like.executors.cpu.convolution import compacting, sparsity
from thunder_like.executors.cpu.convolution import planning as convolutions
from thunder_like.executors.cpu.fuser import fusion, plans
from thunder_like.executors.cpu.machine import host_machine
from thunder_like.executors.cpu.products import planning
from thunder_like.executors.cpu.products.attention import backward, decoding, forward
from thunder_like.executors.cpu.products.attention import planning as attention
from thunder_like.fusion import merging, reducing
from thunder_like.ir.strides import is_dense
from thunder_like.launch.plan import Buffer
from thunder_like.runtime import pipeline
from thunder_like.transforms.optimize import products

_MORE = int(os.environ.get("LONG_TEST_PROGRAMS", 0))
_MODES = ["training", "symbolic", "frozen", "inference", "on the library"]
# Whether it is on images, the seed and the mode.
PROGRAMS = [
    *((False, seed, "training") for seed in range(6)),
    (False, 0, "frozen"),
    (False, 3, "inference"),
    (False, 6, "inference"),
    (False, 1, "symbolic"),
    (False, 1, "on the library"),
    (True, 0, "training"),
    (True, 1, "training"),
    (True, 0, "frozen"),
    (True, 1, "inference"),
]


class Frozen(nn.Module):
    def __init__(self, function, weights):
        super().__init__()
        self.function, self.weights = function, nn.ParameterDict(weights).requires_grad_(False)

    def forward(self, h, **activations):
        weights = {name: weight.to(h.dtype) for name, weight in self.weights.items()}
        return self.function(h=h, **activations, **weights)


def check(on_images, seed, mode):
    """Returns the text of the traces that ran."""
    torch.manual_seed(seed)
    program, is_symbolic = draw_program(seed, on_images), mode == "symbolic"
    rows, width = 2 if on_images else 8 + seed % 3, 32 + seed // 8 % 3 * 10
    if mode == "on the library" and not on_images:
        rows, width = rows + 128, 132  # it takes only large products
    trains = mode not in ("frozen", "inference")
    activations, weights = make_operands(program, on_images, rows, width, trains)
    function = program.function
    if mode == "frozen":
        function, weights = Frozen(function, weights), {}
    calls = [activations | weights] * 2
    if is_symbolic:
        others = make_operands(program, on_images, rows + 3, width, trains)[0]
        calls += [others | weights, activations | weights, others | weights]
    jitted = thunder_like.jit(function, fullgraph=True, freeze=mode == "frozen")
    with using_target(LIBRARY_ROUTES if mode == "on the library" else OUR_ROUTES), using_threads(2):
        for operands in calls:
            try:
                assert_call_like_eager(jitted, function, (), operands)
            except AssertionError as error:
                error.add_note(f"{mode}, with seed {seed}:\n{program.source}")
                raise
    traces = [thunder_like.last_traces(jitted)[-1]]
    return "\n".join(map(str, traces + thunder_like.last_backward_traces(jitted)[-1:]))


def _always(result, *arguments):
    return True


def _gives_something(result, *arguments):
    return result is not None


def _changes_the_trace(result, trace, *arguments):
    return result is not trace


def _holds_gaps(result, *arguments):
    return any(not is_dense(x.shape, x.strides) for x in result[0])


_CONVOLUTION_METHODS = [
    name
    for name, value in vars(convolutions).items()
    if name.startswith("plan_") and value.__module__ != convolutions.__name__
]
# Functions, and how to tell from a call that it had an effect. Routes are found by their names, so
# a new one must be reached too.
WATCHED = [
    *((planning, name, _always) for name in vars(planning) if name.startswith("_plan_")),
    *((convolutions, name, _always) for name in _CONVOLUTION_METHODS),
    *((n, "write", _always) for n in (forward.Forward, backward.Backward, decoding.Decoding)),
    (products._Rules, "_only_what_is_read", _gives_something),
    (products._Rules, "_one_long_sum", _gives_something),
    (products._Rules, "accumulate", _gives_something),
    (pipeline, "fill_in_place", _changes_the_trace),
    (pipeline, "add_writes", _changes_the_trace),
    (merging, "merged_stage", _gives_something),
    (reducing, "_reduce_in_shares", _always),
    (plans, "with_tables", lambda stages, stage: len(stages) > 1),
    (plans, "reuse_memory", lambda result, *arguments: bool(result[1])),
    (routines, "lay_out", _holds_gaps),
    (routines.Program, "at", lambda sized, program, numbers: bool(sized and numbers)),
]
# What the other optimisations leave in a trace.
MARKS = [
    r"cpu_sequence\d", r"cpu_pack\(", "cpu_packed_mm", r"cpu_attention(_\d+)?\(.*is_safe",
    "cpu_max_pool_backward", "cpu_average_pool", "prims.normalize_channels",
    "residual=", r"scale=\w+, shift=", "curve=",
]  # fmt: skip


@pytest.fixture
def counts(monkeypatch):
    counter = Counter(dict.fromkeys(MARKS, 0))

    def watch(owner, name, has_effect):
        function, label = getattr(owner, name), f"{owner.__name__}.{name}"

        def counting(*arguments, **keywords):
            result = function(*arguments, **keywords)
            counter[label] += has_effect(result, *arguments)
            return result

        counter[label] = 0
        monkeypatch.setattr(owner, name, counting)

    for watched in WATCHED:
        watch(*watched)

    def counted(step):
        def run(trace, context):
            result = step.run(trace, context)
            counter[step.name] += result is not trace
            return result

        counter[step.name] += 0
        return replace(step, run=run)

    passes = CpuExecutor.passes
    monkeypatch.setattr(CpuExecutor, "passes", lambda self: [*map(counted, passes(self))])
    monkeypatch.setattr(sparsity, "_has_quick_loads", lambda *_: True)
    monkeypatch.setattr(compacting, "_can_compress", lambda tile: True)
    # With one multiplier, the tiles that skip zeros are narrow enough for these images.
    monkeypatch.setattr(cpu, "host_machine", lambda: host_machine()._replace(multipliers=1))
    # Nothing that was planned earlier may be used.
    monkeypatch.setattr(fusion, "_SOURCES", "")
    for cached in (lines._shared_function, attention._kernel):
        cached.cache_clear()
    return counter


def test_long_programs_equal_eager_and_reach_every_optimisation(counts):
    for program in PROGRAMS:
        text = check(*program)
        counts.update({mark: len(re.findall(mark, text)) for mark in MARKS})
    assert all(counts.values()), [name for name, count in counts.items() if not count]


def test_they_find_a_sequence_that_leaves_no_room_for_gaps(monkeypatch):
    """By its results alone, without the verifier of plans."""
    monkeypatch.setattr(Buffer, "bytes", property(lambda x: math.prod(x.shape) * x.dtype.itemsize))
    monkeypatch.setattr(routines.Program, "_verify", lambda *arguments: None)
    # So that what runs past the block's end stays in memory of ours.
    monkeypatch.setattr(
        sequences.MEMORY, "working_memory", lambda words, each: torch.empty(words + (1 << 20))
    )
    with pytest.raises(AssertionError, match="with seed 0"):
        for program in PROGRAMS:
            check(*program)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8, 8 + (_MORE or 15)))
def test_more_long_programs(seed):
    check(seed % 4 == 3, seed, _MODES[seed % len(_MODES)])
