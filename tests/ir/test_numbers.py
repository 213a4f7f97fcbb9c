"""The simplifier, its bounds and its guards against Python's own numbers."""

import contextlib
import itertools
import math
import operator

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from thunder_like.ir.numbers import (
    Environment,
    SealedError,
    apply,
    bounds,
    current,
    hint,
    maximum,
    minimum,
    same,
    source,
    specialize,
)

LOWER_BOUNDS = {"a": 2, "b": 0, "c": -math.inf}
ASSIGNMENTS = list(itertools.product((2, 3, 4, 9), (0, 1, 2, 3, 6), (-5, -1, 0, 2, 3)))
COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]
INTEGER_STEPS = [
    operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, minimum, maximum,
    lambda x, y: abs(x), lambda x, y: -x, lambda x, y: x**2, lambda x, y: x * y // y,
    lambda x, y: (x + y - 1) // y, lambda x, y: specialize(x), *COMPARISONS,
]  # fmt: skip
FLOAT_STEPS = [
    operator.add, operator.sub, operator.mul, operator.truediv, operator.floordiv, operator.mod,
    lambda x, y: x**-1, lambda x, y: x**0.5, lambda x, y: abs(x), lambda x, y: -x,
    lambda x, y: x * 0.1, lambda x, y: specialize(x), lambda x, y: apply("max", x, y),
    lambda x, y: apply("int", x), lambda x, y: apply("float", x),
    lambda x, y: apply("math.log", x), *COMPARISONS,
]  # fmt: skip


def programs(steps):
    operand = st.integers(0, 6) | st.integers(-3, -1)
    return st.lists(st.tuples(st.sampled_from(steps), operand, operand), min_size=2, max_size=8)


def run(program, variables):
    """Every value that is computed, and the answer to each comparison."""
    values, answers = [*variables, 1, 2, -3, 4], []
    for step, left, right in program:
        result = step(values[left], values[right])
        if isinstance(result, complex):
            raise ValueError("not a real number")
        (answers if step in COMPARISONS else values).append(result)
    return values, answers


def passes(environment, namespace):
    with contextlib.suppress(ArithmeticError, ValueError):
        return all(eval(guard, namespace) for guard in environment.guards)
    return False


def check_program(program, environment, variables, assignments):
    hints = [hint(variable) for variable in variables]
    try:
        run(program, hints)
    except (ArithmeticError, ValueError) as error:
        with pytest.raises(type(error)):
            run(program, variables)
        return
    values, answers = run(program, variables)
    texts = [(source(value), source(current(value))) for value in values]
    expressions = compile(repr(texts).replace("'", ""), "<values>", "eval")
    limits = [bounds(value) if type(hint(value)) is int else None for value in values]
    for assignment in (hints, *assignments):
        namespace = {"math": math, **dict(zip("abc", assignment, strict=True))}
        if not passes(environment, namespace):
            assert assignment is not hints
            continue
        expected, expected_answers = run(program, assignment)
        assert answers == expected_answers
        assert repr(eval(expressions, namespace)) == repr([(x, x) for x in expected])
        for value, limit in zip(expected, limits, strict=True):
            assert limit is None or limit[0] <= value <= limit[1]


@settings(max_examples=300, derandomize=True, database=None, deadline=None)
@given(programs(INTEGER_STEPS), st.sampled_from(ASSIGNMENTS))
def test_integers_that_pass_the_guards_give_pythons_values(program, hints):
    environment = Environment()
    variables = list(map(environment.integer, LOWER_BOUNDS, hints, LOWER_BOUNDS.values()))
    check_program(program, environment, variables, ASSIGNMENTS)


MIXED = list(itertools.product((-2, 0, 1, 3), (0.0, -0.0, 0.1, -2.5, math.nan), (1.0, math.inf)))


@settings(max_examples=150, derandomize=True, database=None, deadline=None)
@given(programs(FLOAT_STEPS), st.sampled_from(MIXED))
def test_floats_that_pass_the_guards_give_pythons_values(program, hints):
    environment = Environment()
    makers = (environment.integer, environment.float, environment.float)
    variables = [make(name, value) for make, name, value in zip(makers, "abc", hints, strict=True)]
    check_program(program, environment, variables, MIXED)


@pytest.fixture
def sizes():
    environment = Environment()
    return environment, environment.integer("s0", 8, 2), environment.integer("s1", 8, 2)


def test_what_bounds_settle_leaves_no_guard(sizes):
    environment, s0, s1 = sizes
    assert s0 != 1 and s0 * s1 > s0 and 2 * s0 != 2 * s1 + 1 and s0 % 4 < 4
    assert (6 * s0 * s1) // (3 * s1) is s0 + s0
    assert (4 * s0 + 2) % 4 == 2 and maximum(s0, 1) is s0 and (s0 - 1) // s0 == 0
    assert not environment.guards


def test_sizes_that_coincide_are_equal_only_under_a_guard(sizes):
    environment, s0, s1 = sizes
    assert not same(s0, s1) and not environment.guards
    assert s0 + 1 == s1 + 1
    assert same(s0 * 3, s1 * 3) and list(environment.guards) == ["s0 == s1"]


def test_a_comparison_guards_the_range_and_not_the_value(sizes):
    environment, s0, _ = sizes
    assert not s0 > 512
    assert s0 < 1000 and list(environment.guards) == ["512 >= s0"]
    assert bounds(2 * s0 + 1) == (5, 1025)


def test_a_sealed_environment_answers_only_what_it_knows(sizes):
    environment, s0, s1 = sizes
    assert s0 < 10
    environment.sealed = True
    assert s0 < 11
    with pytest.raises(SealedError, match="s1 < 10"):
        assert s1 < 10


def test_an_expression_does_not_grow_without_bound():
    value, expected = Environment().float("x", 0.5), 0.5
    for _ in range(200):
        value, expected = value * value + 0.1, expected * expected + 0.1
    assert hint(value) == expected and len(source(value)) <= 1000
