"""A trace prints as the Python that runs, and the verifier refuses malformed ones."""

import math
from dataclasses import replace

import pytest
import torch

from thunder_like.ir import Location, Names, TensorProxy, Trace, building
from thunder_like.ir.numbers import Environment
from thunder_like.ir.verify import MalformedTraceError, verify, verify_pair
from thunder_like.ops import aten, prims


def build(function, *shapes, numbers=(), name="x"):
    names = Names()
    cpu = torch.device("cpu")
    inputs = [TensorProxy(shape, torch.float32, cpu, name=names.like(name)) for shape in shapes]
    with building(names) as built:
        output = function(*inputs)
    return Trace("f", [*inputs, *numbers], built.lines, output, names)


def size():
    return Environment().integer("s0", 4, 2)


def test_the_text_has_types_sizes_and_source_lines(tmp_path):
    (tmp_path / "model.py").write_text("y = x.t().relu()\n")
    s0 = size()
    trace = build(lambda x: aten.relu.default(aten.t.default(x)), (s0, 3), numbers=[s0])
    for line in trace.lines:
        line.location = Location(str(tmp_path / "model.py"), 1)
    assert str(trace).splitlines() == [
        "def f(x, s0):",
        '    # x: "cpu f32[s0, 3]"',
        "    # model.py:1: y = x.t().relu()",
        '    t0 = aten.t(x)  # t0: "cpu f32[3, s0] strides [1, 3]"',
        '    t1 = aten.relu(t0)  # t1: "cpu f32[3, s0] strides [1, 3]"',
        "    return t1",
    ]


def test_the_text_is_what_runs():
    s0 = size()
    trace = build(lambda x: aten.view.default(x, [2 * s0, 1, 3]), (s0, 6), numbers=[s0])
    namespace = dict(trace.listing.namespace)
    exec(str(trace), namespace)
    x = torch.randn(7, 6)
    assert torch.equal(namespace["f"](x, 7), x.view(14, 1, 3))


@pytest.mark.parametrize("number", [math.inf, -math.inf, math.nan, -0.0, 1e-320, complex(-0.0, 1)])
def test_numbers_survive_printing(number):
    trace = build(lambda x: aten.mul.Tensor(x, number), (2,))
    x = torch.tensor([1.0, -2.0])
    assert repr(trace(x)) == repr(x * number)


@pytest.mark.parametrize("name", ["lambda", "aten", "math", "0.weight", "t0", "max", "a\nb", ""])
def test_any_name_becomes_a_distinct_identifier(name):
    trace = build(lambda x, y: aten.sub.Tensor(x, y), (2,), (2,), name=name)
    verify(trace)
    assert trace(torch.ones(2), torch.zeros(2)).tolist() == [1, 1]


def test_an_operator_and_its_other_overloads_share_a_name():
    trace = build(lambda x: aten.sum.default(aten.sum.dim_IntList(x, [0])), (2, 3))
    assert trace(torch.ones(2, 3)) == 6


def test_temporaries_are_freed_at_their_last_use():
    trace = build(lambda x: aten.cos.default(aten.sin.default(x)), (2,))
    assert str(replace(trace, frees=True)).splitlines()[-2:] == ["    del t0", "    return t1"]


def test_a_result_with_other_strides_is_given_those_of_its_proxy():
    trace = build(lambda x: aten.sin.default(x), (2, 3))
    trace.lines[0].check_layout = True
    assert trace(torch.ones(3, 2).t()).stride() == (3, 1)


def chain():
    trace = build(lambda x: aten.cos.default(aten.t.default(x)), (2, 3))
    verify(trace)
    return trace


def test_the_verifier_refuses_a_use_before_its_binding():
    trace = chain()
    with pytest.raises(MalformedTraceError, match=r"t0.* is used but not bound"):
        verify(trace.derive("", trace.lines[::-1]))


def test_the_verifier_refuses_a_second_binding():
    trace = chain()
    with pytest.raises(MalformedTraceError, match="bound twice"):
        verify(trace.derive("", trace.lines * 2))


def test_the_verifier_refuses_a_view_with_wrong_strides():
    trace = chain()
    trace.lines[0].output.set_layout((3, 2), (2, 1), 0)
    with pytest.raises(MalformedTraceError, match="not what its rule gives"):
        verify(trace)


def test_the_verifier_finds_a_variable_that_occurs_only_within_a_size():
    environment = Environment()
    s0, s1 = environment.integer("s0", 2, 2), environment.integer("s1", 3, 2)
    verify(build(aten.sin.default, (s0 + s1,), numbers=[s0, s1]))
    with pytest.raises(MalformedTraceError, match="s1 is used but not bound"):
        verify(build(aten.sin.default, (s0 + s1,), numbers=[s0]))


def test_the_verifier_refuses_a_read_of_a_view_of_overwritten_memory():
    def stale(x, y):
        view = aten.t.default(x)
        prims.write(x, y)
        return aten.sin.default(view)

    with pytest.raises(MalformedTraceError, match="after its memory was overwritten"):
        verify(build(stale, (2, 3), (2, 3)))


def test_the_verifier_wants_saved_numbers_to_be_the_same_variables_on_both_sides():
    def check(saved, taken):
        forward = Trace("forward", [], [], ((), ((), saved)), Names())
        groups = {"saved": [], "numbers": list(taken)}
        verify_pair(forward, Trace("backward", [], [], (), Names(), groups=groups))

    s0 = size()
    check((s0,), (s0,))
    with pytest.raises(MalformedTraceError, match="`numbers` differs"):
        check((s0,), ())
    with pytest.raises(MalformedTraceError, match="not a variable"):
        check((s0 + 1,), (s0 + 1,))
