"""Random programs against eager, since the faults of passes and fusers live between operators."""

import pytest
import torch
from hypothesis import given, note
from hypothesis import strategies as st

import thunder_like
from tests.ops.comparing import assert_call_like_eager, copied, described, eager_error
from tests.ops.drawing import Draw, examples
from tests.ops.programs import define, draw_inputs, draw_program

pytestmark = pytest.mark.filterwarnings("ignore")


def draw_arguments(draw, make, sizes):
    return (
        *make([draw.choice(*sizes) for _ in range(3)]),
        draw.integer(1, 3),
        draw.choice(0.7, 1.5),
    )


def check_program(draw, executor, dynamic):
    """Returns how often compiled code ran on arguments other than those it was compiled for."""
    torch.manual_seed(draw.integer(0, 1000))
    make = draw_inputs(draw)
    first = draw_arguments(draw, make, (4, 3, 6, 2, 9))

    def results(source):
        return None if eager_error(define(source), first) else define(source)(*copied(first))

    source = draw_program(draw, results)
    note(source)
    program = define(source)
    compiled = thunder_like.jit(program, executors=[executor], dynamic=dynamic)
    others = [draw_arguments(draw, make, (4, 3, 6, 5, 2, 17, 1)) for _ in range(3 * dynamic)]
    for arguments in (first, first, *others):
        note(([*map(described, arguments[:3])], arguments[3:]))
        if error := eager_error(program, arguments):
            assert eager_error(compiled, arguments) is error
        else:
            assert_call_like_eager(compiled, program, arguments)
    return thunder_like.cache_hits(compiled) - 1, bool(thunder_like.last_traces(compiled))


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "symbolic"])
@pytest.mark.parametrize(("executor", "count"), [("torch", 30), ("cpu", 15)])
def test_any_call_that_passes_the_guards_equals_eager(executor, count, dynamic):
    outcomes = []

    @examples(count)
    @given(st.data())
    def check(data):
        outcomes.append(check_program(Draw(data), executor, dynamic))

    check()
    reuses, traced = map(sum, zip(*outcomes, strict=True))
    assert traced >= 0.9 * len(outcomes)
    assert reuses >= len(outcomes) or not dynamic
