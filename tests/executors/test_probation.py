"""A region's first launch is compared with eager, if its executor asks for that."""

import pytest
import torch

import thunder_like
from thunder_like.executors.cpu import CpuExecutor


class Unproven(CpuExecutor):
    is_on_probation = True

    def __init__(self, spoil=lambda x: x):
        super().__init__()
        self.spoil, self.launches = spoil, 0

    def compile(self, region):
        function = super().compile(region)

        def run(*inputs):
            self.launches += 1
            return [self.spoil(x) for x in function(*inputs)]

        return run


def update(state, x):
    state.mul_(0.5).add_(x.sin())
    return (state @ x.T).tanh() + 1


def run_twice(executor):
    jitted = thunder_like.jit(update, executors=[executor], fullgraph=True)
    x, ours, theirs = torch.randn(8, 8), torch.ones(8, 8), torch.ones(8, 8)
    for _ in range(2):
        torch.testing.assert_close((jitted(ours, x), ours), (update(theirs, x), theirs))
    return jitted


def test_a_right_region_is_tried_once_and_writes_once():
    executor = Unproven()
    trace = thunder_like.last_traces(run_twice(executor))[-1]
    assert executor.launches == 3 * len(thunder_like.regions(trace)) > 0


@pytest.mark.parametrize(
    "spoil",
    [lambda x: x.mul_(1.001), lambda x: x.index_fill_(0, torch.tensor(3), torch.nan)],
    ids=["a little off", "not a number"],
)
def test_a_wrong_region_goes_to_the_next_executor(lenient, spoil):
    with pytest.warns(UserWarning, match="its results differ from eager's") as warned:
        run_twice(Unproven(spoil))
    assert len(warned) == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sums_that_cancel_and_numbers_that_are_not_finite(dtype):
    def centred(x):
        return (x - x.mean(0)).sum(0), x.log(), 1 / (x > 0), x.argmax(1)

    executor, x = Unproven(), torch.randn(3000, 40).to(dtype)
    jitted = thunder_like.jit(centred, executors=[executor], fullgraph=True)
    for _ in range(2):
        torch.testing.assert_close(jitted(x)[1:], centred(x)[1:], equal_nan=True)
    assert executor.launches >= 3 and not thunder_like.explain(jitted).fallbacks


def test_agreeing_on_zeros_proves_nothing(lenient):
    jitted = thunder_like.jit(torch.tanh, executors=[Unproven(lambda x: x * 2)], fullgraph=True)
    assert not jitted(torch.zeros(8)).any()
    x = torch.randn(8)
    with pytest.warns(UserWarning, match="its results differ from eager's"):
        torch.testing.assert_close(jitted(x), x.tanh())
