"""Runs a scenario twice, without `jit` and with it, and compares all that it yields.

A scenario is a generator. It takes `jit`, calls what it compiles, and changes state in between.
"""

import functools

import torch

import thunder_like
from tests.interpreter.corpus import snapshot

X = torch.tensor([1.0, 2.0, 3.0])


class Holder:
    def __init__(self, **attributes):
        vars(self).update(attributes)


def compare(scenario, most_compilations=None, **options):
    compiled = []

    def jit(function):
        compiled.append(thunder_like.jit(function, executors=["torch"], **options))
        return compiled[-1]

    expected = [snapshot(value) for value in scenario(lambda function: function)]
    for index, (value, wanted) in enumerate(zip(scenario(jit), expected, strict=True)):
        assert (got := snapshot(value)) == wanted, f"result {index} is {got}, not {wanted}"
    assert all(thunder_like.last_prologue_traces(function) for function in compiled)
    if most_compilations is not None:
        for function in compiled:
            misses = thunder_like.cache_misses(function)
            assert misses <= most_compilations, thunder_like.explain(function)


def scenario(function=None, /, **options):
    """Turns a scenario into a test. Each call must be one trace, unless the options differ."""
    if function is None:
        return functools.partial(scenario, **options)

    def test():
        compare(function, **{"fullgraph": True, **options})

    test.scenario = function
    return test


with_breaks = functools.partial(scenario, fullgraph=False)


def calls(function, *changes, args=(X,)):
    """Two calls, and two more after each change."""
    for change in (lambda: None, *changes):
        change()
        yield function(*args)
        yield function(*args)


def setting(owner, name, *values):
    return [functools.partial(setattr, owner, name, value) for value in values]
