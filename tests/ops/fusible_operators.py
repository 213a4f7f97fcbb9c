"""Each operator that decomposes, alone in a region, against eager's kernel."""

from concurrent.futures import Future

import torch
from hypothesis import assume, given, note, reject
from hypothesis import strategies as st

from tests.ops.calls import CALLS, draw_call, one_line
from tests.ops.comparing import assert_same_metadata, assert_same_values, copied, tensors
from tests.ops.drawing import Draw, examples
from thunder_like.ir import Tag
from thunder_like.ir.proxies import tensors_in
from thunder_like.ops import symbol_for

OPERATORS = [o for o in CALLS if symbol_for(o).decompose and not symbol_for(o).tags & Tag.VIEW]


def check_operator(operator, executor, device="cpu"):
    @examples(3)
    @given(st.data())
    def check(data):
        # Whether eager's running mean turns an infinity into NaN depends on where it stands.
        args, kwargs = draw_call(operator, Draw(data, special="_mean" not in str(operator)))
        note((args, kwargs))
        try:
            operator(*args, **kwargs)  # on the host first, since a bad index is fatal on a GPU
            args, kwargs = copied((args, kwargs), device)
            if not tensors(args):
                kwargs["device"] = torch.empty(0, device=device).device
            expected = tensors(operator(*args, **kwargs))
        except (RuntimeError, IndexError, ValueError):
            reject()
        trace = one_line(operator, args, kwargs)
        assume(executor.can_fuse(trace.lines[0]))  # the test fails if no call can be fused
        region = trace.derive("", trace.lines, output=tuple(tensors_in(trace.output)))
        function = executor.compile(region)
        results = (function.result() if isinstance(function, Future) else function)(*tensors(args))
        if device != "cpu" and "nll_loss2d_forward" in str(operator) and args[3] == 0:
            results, expected = results[:1], expected[:1]  # eager leaves the total weight unset
        for actual, result in zip(results, expected, strict=True):
            assert_same_metadata(actual, result)
            assert_same_values(actual, result, tensors(args))

    check()
