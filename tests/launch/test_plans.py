"""Plans, with Python functions for kernels."""

import pytest
import torch

from thunder_like.launch.memory import Memory, lay_out
from thunder_like.launch.plan import Buffer, Deferred, Either, Formula, Launch, Plan
from thunder_like.launch.printing import function_of
from thunder_like.launch.status import Declined, Status, raise_for
from thunder_like.launch.storing import plan_from_bytes, plan_to_bytes

MEMORY = Memory(lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype))
LENGTH = Formula("n")


def vector(length=LENGTH):
    return Buffer((length,), (1,), torch.float32)


def scaled(result, x, factor):
    result.copy_(x * factor)


def test_a_stored_plan_prints_and_runs_as_before():
    x, middle, result = vector(), vector(), vector()
    launches = [
        Launch(("scaled",), (middle, x, Formula("2 * n"))),
        Launch(("scaled",), (result, middle, 0.5)),
    ]
    plan = Plan(launches, [result], [x, LENGTH], donors={result: x})
    copy = plan_from_bytes(plan_to_bytes(plan), tuple)
    first, second = (function_of(n.linked(lambda _: scaled), "f", MEMORY) for n in (plan, copy))
    assert first.loop_ir == second.loop_ir
    for length in (3, 5):
        given = torch.ones(length)
        (found,) = second(given, length)
        assert found is given and found.tolist() == [length] * length


def test_sizes_choose_between_two_kernels():
    x, result = vector(), vector()
    either = Either(Formula("n > 3"), scaled, lambda result, x, factor: result.fill_(factor))
    plan = Plan([Launch(either, (result, x, 3.0))], result, [x, LENGTH])
    function = function_of(plan, "f", MEMORY)
    assert [function(torch.full((n,), 2.0), n)[0] for n in (3, 4)] == [3, 6]


def test_another_plan_is_made_when_a_launch_first_declines():
    x, result, made = vector(2), vector(2), []

    def check(x):
        if x.isnan().any():
            raise_for(Status.NOT_FINITE)

    def otherwise():
        made.append(None)
        return Plan([Launch(torch.nan_to_num, (x,), out=result)], result)

    launches = [Launch(check, (x,)), Launch(scaled, (result, x, Deferred(lambda: torch.tensor(3))))]
    function = function_of(
        Plan(launches, result, [None], {"x": x}, otherwise=otherwise), "f", MEMORY
    )
    assert function("ignored", x=torch.ones(2)).tolist() == [3, 3] and not made
    for _ in range(2):
        assert function("ignored", x=torch.tensor([1, torch.nan])).tolist() == [1, 0]
    assert len(made) == 1


@pytest.mark.parametrize("status", Status)
def test_only_a_bad_index_is_an_index_error(status):
    errors = {Status.BAD_INDEX: IndexError, Status.NO_MEMORY: MemoryError}
    with pytest.raises(errors.get(status, Declined)):
        raise_for(int(status))


def test_buffers_share_memory_only_if_no_step_needs_both():
    first, second, third = vector(100), vector(10), vector(100)
    offsets, _ = lay_out([[first, second], [second, third]])
    assert offsets[first] == offsets[third] and offsets[second] >= offsets[first] + first.bytes
