"""Each operator that decomposes, alone in a region, against eager's kernel."""

import pytest
from hypothesis import assume, given, note, reject
from hypothesis import strategies as st

from tests.ops.calls import CALLS, draw_call, one_line
from tests.ops.comparing import assert_same_metadata, assert_same_values, tensors
from tests.ops.drawing import Draw, examples
from thunder_like.executors.cpu import CpuExecutor
from thunder_like.ir import Tag
from thunder_like.ir.proxies import tensors_in
from thunder_like.ops import symbol_for

pytestmark = pytest.mark.filterwarnings("ignore:.*degrees of freedom")
_EXECUTOR = CpuExecutor()
_OPERATORS = [o for o in CALLS if symbol_for(o).decompose and not symbol_for(o).tags & Tag.VIEW]


@pytest.mark.parametrize("operator", _OPERATORS, ids=str)
def test_operator(operator):
    @examples(3)
    @given(st.data())
    def check(data):
        # Whether eager's running mean turns an infinity into NaN depends on where it stands.
        args, kwargs = draw_call(operator, Draw(data, special="_mean" not in str(operator)))
        note((args, kwargs))
        try:
            expected = tensors(operator(*args, **kwargs))
        except (RuntimeError, IndexError, ValueError):
            reject()
        trace = one_line(operator, args, kwargs)
        assume(_EXECUTOR.can_fuse(trace.lines[0]))  # the test fails if no call can be fused
        region = trace.derive("", trace.lines, output=tuple(tensors_in(trace.output)))
        results = _EXECUTOR.compile(region)(*tensors(args))
        for actual, result in zip(results, expected, strict=True):
            assert_same_metadata(actual, result)
            assert_same_values(actual, result, tensors(args))

    check()
