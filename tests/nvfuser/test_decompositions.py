"""Every operator that has a decomposition, on drawn arguments, through nvFuser's evaluator."""

import pytest
import torch
from hypothesis import given, note
from hypothesis import strategies as st

from tests.cuda.simulation import on_gpu
from tests.nvfuser.evaluating import Evaluating
from tests.ops.calls import CALLS, draw_call
from tests.ops.comparing import described, eager_error, map_tensors, tensors
from tests.ops.drawing import Draw, examples
from thunder_like.ops.recording import record
from thunder_like.ops.registry import symbol_for


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("operator", [x for x in CALLS if symbol_for(x).decompose], ids=str)
def test_what_the_checker_accepts_can_be_built_and_evaluated(operator):
    executor = Evaluating()

    @examples(3)
    @given(st.data())
    def check(data):
        args, kwargs = draw_call(operator, Draw(data, special=False))
        note((map_tensors(described, args), kwargs))
        if eager_error(operator, args, kwargs) is not None:
            return

        def call(*given):
            remaining = iter(given)
            operands, options = map_tensors(lambda x: next(remaining), (args, kwargs))
            if not given:
                options["device"] = torch.device("cuda", 0)
            return tuple(tensors(operator(*operands, **options)))

        inputs = [on_gpu(x) for x in tensors((args, kwargs))]
        region = record(call, *inputs)
        if region.output and all(map(executor.can_fuse, region.lines)):
            executor.compile(region)(*inputs)

    check()
