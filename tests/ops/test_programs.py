"""Random programs against eager, since the faults of passes and fusers live between operators."""

import functools
import statistics

import pytest
import torch
from hypothesis import assume, given, note
from hypothesis import strategies as st

import thunder_like
from tests.ops.comparing import assert_call_like_eager, copied, described, eager_error
from tests.ops.drawing import Draw, examples
from tests.ops.programs import (
    EMPTY_PROGRAM,
    KINDS,
    KINDS_WITH_FOUND_SIZES,
    define,
    draw_inputs,
    draw_program,
)
from tests.ops.transforming import TRANSFORMS

pytestmark = pytest.mark.filterwarnings("ignore")


def draw_arguments(draw, make, sizes):
    return (
        *make([draw.choice(*sizes) for _ in range(3)]),
        draw.integer(1, 3),
        draw.choice(0.7, 1.5),
    )


def check_program(draw, executor, dynamic, kinds=KINDS, depth=0):
    """Returns how often compiled code ran on other arguments than its own, and the report.

    The program is put inside up to `depth` derivatives and batching transforms.
    """
    torch.manual_seed(draw.integer(0, 1000))
    make = draw_inputs(draw)
    first = draw_arguments(draw, make, (4, 3, 6, 2, 9))

    transforms = [draw.choice(*TRANSFORMS) for _ in range(depth and draw.integer(1, depth))]

    def transformed(source):
        return functools.reduce(lambda inner, x: x(inner), transforms, define(source))

    def results(source):
        fails = eager_error(define(source), first) or eager_error(transformed(source), first)
        return None if fails else define(source)(*copied(first))

    assume(results(EMPTY_PROGRAM))
    source = draw_program(draw, results, kinds)
    note((source, [x.__name__ for x in transforms]))
    program = transformed(source)
    compiled = thunder_like.jit(program, executors=[executor], dynamic=dynamic)
    others = [draw_arguments(draw, make, (4, 3, 6, 5, 2, 17, 1)) for _ in range(3 * dynamic)]
    for arguments in (first, first, *others):
        note(([*map(described, arguments[:3])], arguments[3:]))
        if error := eager_error(program, arguments):
            assert eager_error(compiled, arguments) is error
        else:
            assert_call_like_eager(compiled, program, arguments)
    return thunder_like.cache_hits(compiled) - 1, thunder_like.explain(compiled)


def check_programs(count, *args, **options):
    outcomes = []

    @examples(count)
    @given(st.data())
    def check(data):
        outcomes.append(check_program(Draw(data), *args, **options))

    check()
    return zip(*outcomes, strict=True)


def share_in_one_trace(reports):
    return statistics.mean(bool(report.segments and not report.breaks) for report in reports)


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "symbolic"])
@pytest.mark.parametrize(("executor", "count"), [("torch", 30), ("cpu", 15)])
def test_any_call_that_passes_the_guards_equals_eager(executor, count, dynamic):
    reuses, reports = check_programs(count, executor, dynamic)
    assert statistics.mean(bool(report.segments) for report in reports) >= 0.9
    assert sum(reuses) >= len(reuses) or not dynamic


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "symbolic"])
def test_nested_derivatives_and_batching_equal_eager(dynamic):
    _, reports = check_programs(12, "cpu", dynamic, depth=3)
    # Some of torch's own rules take sizes only as constants, and later calls may raise.
    assert share_in_one_trace(reports) >= (0.25 if dynamic else 0.6)


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "symbolic"])
def test_sizes_from_data_equal_eagers(dynamic):
    _, reports = check_programs(12, "cpu", dynamic, KINDS_WITH_FOUND_SIZES)
    assert share_in_one_trace(reports) >= 0.6
