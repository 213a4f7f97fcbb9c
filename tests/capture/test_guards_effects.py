"""What a call changes, how often it is compiled, and what its cache keeps."""

import collections
import contextlib
import copy
import dataclasses
import gc
import io
import itertools
import math
import random
import traceback
import warnings
import weakref

import pytest
import torch

import thunder_like
from tests.capture.scenarios import X, calls, scenario, with_breaks
from tests.interpreter.corpus import attempt
from thunder_like.runtime import compiler


class Holder:
    def __init__(self, **attributes):
        vars(self).update(attributes)


@scenario(most_compilations=2)
def test_counters_everywhere(jit):
    @dataclasses.dataclass(slots=True)
    class Slotted:
        count: int = 0

    class Counted:
        count = 0

    holder, slotted, table, items, cell = (
        Holder(count=0),
        Slotted(),
        collections.Counter(a=0),
        [0],
        0,
    )

    def f(x):
        nonlocal cell
        cell += 1
        holder.count += cell
        slotted.count += holder.count
        Counted.count += 1
        table["a"] += Counted().count
        items[0] += 1
        return x * (cell + table["a"] + items[0] + slotted.count)

    f = jit(f)
    for _ in range(5):
        yield f(X), holder, slotted.count, Counted.count, table, items, cell


@scenario(most_compilations=3)
def test_growing_logs(jit):
    log, window, groups, by_step = (
        [],
        collections.deque(maxlen=3),
        collections.defaultdict(list),
        {},
    )

    def f(x, step):
        log.append(x * step)
        log.extend([f"step {step}", {"size": len(log)}])
        window.append(step)
        groups["loss"].append(log[-3])
        by_step[step] = by_step[f"again {step}"] = log[-1]

    f = jit(f)
    for step in range(8):
        yield f(X, step), log, window, groups, by_step


@with_breaks(most_compilations=8)
def test_a_growing_log_that_is_read(jit):
    log = []

    def f(x):
        log.append(x.sum().item())
        return x * (sum(log) / len(log)) + sum(log[-3:]) + max(log)

    f = jit(f)
    for step in range(25):
        yield f(X * step)


@with_breaks(most_compilations=3)
def test_reports_of_a_tensors_value(jit):
    state = Holder(best=math.inf, lines=[])

    def f(x):
        loss = x.sum().item()
        if math.isnan(loss) or not math.isfinite(loss):
            return None
        state.best = min(state.best, loss)
        state.lines.append(f"{loss:.2f} {round(loss, 1)} {math.exp(-loss)} {int(loss)}")
        return x / loss

    f = jit(f)
    for step in range(1, 9):
        yield f(X * step / 7), state


@scenario
def test_the_order_of_keys(jit):
    def f(table):
        table["new"] = 1
        table["a"] = table.pop("a", 0) + 1
        table["b"] = 2
        table["gone"] = 0
        del table["gone"]
        table["new"] = 3

    f = jit(f)
    for table in ({"a": 1, "b": 1}, {"b": 1, "a": 1, "z": 0}, {"gone": 1, "new": 0, "a": 1}, {}):
        yield f(table), table


@scenario
def test_varying_keys_that_turn_out_equal(jit):
    def f(table, a, b):
        table[a] = 1
        table[b] = 2
        table[a] = 3

    f = jit(f)
    for a, b in ((0, 1), (2, 3), (4, 4), (5, 6)):
        table = {}
        yield f(table, a, b), table


@pytest.mark.parametrize(
    ("make", "change", "read"),
    [
        (lambda: [0], lambda a: a.append(1), len),
        (lambda: [0, 1], lambda a: a.reverse(), lambda b: b[0]),
        (lambda: {0}, lambda a: a.add(1), lambda b: 1 in b),
        (dict, lambda a: a.update(key=1), lambda b: b.get("key")),
        (Holder, lambda a: setattr(a, "key", 1), lambda b: hasattr(b, "key")),
        (Holder, lambda a: setattr(a, "key", 1), lambda b: list(vars(b))),
        (collections.deque, lambda a: a.append(1), list),
    ],
)
def test_arguments_that_become_one_object(make, change, read):
    def run(jit):
        for order in ((False, True, False), (True, False, True)):
            f = jit(lambda a, b: (change(a), read(b)))
            for is_shared in order:
                a = make()
                b = a if is_shared else make()
                yield f(a, b), a, b

    scenario(run)()


@scenario
def test_results_are_the_objects_that_eager_returns(jit):
    holder = Holder(items=[X], table={})

    def f(x):
        fresh = holder.table["fresh"] = Holder(owner=holder, value=x + 1)
        fresh.itself = fresh
        return holder.items, holder.items[0], fresh, fresh.value, vars(fresh), holder.table.keys()

    f = jit(f)
    yield f(X), f(X), holder, X


@scenario
def test_closures_that_are_returned(jit):
    def f(x):
        total, size = x * 2, len(x)

        def add(step=size):
            nonlocal total
            total = total + step
            return total

        return add, lambda: total

    f = jit(f)
    (add, read), (_, other) = f(X), f(torch.ones(4))
    yield add(), add(1), read(), other(), f(torch.ones(5))[0].__defaults__


@with_breaks
def test_iterators_that_are_kept(jit):
    holder = Holder()

    def f(x):
        holder.pairs = enumerate([x + 1, x + 2])
        return (x * i for i in range(3)), itertools.repeat(x, 2), iter([x])

    f = jit(f)
    for _ in range(2):
        made = *f(X), holder.pairs
        yield [type(iterator) for iterator in made], [list(iterator) for iterator in made]


@with_breaks
def test_iterators_that_existed_before(jit):
    sources = iter([1, 2, 3, 4]), itertools.count(5), (x * x for x in range(9)), random.Random(0)
    f = jit(lambda x: [x * next(source) for source in sources[:3]] + [x + sources[3].random()])
    yield from calls(f, lambda: None)


@with_breaks
def test_effects_before_an_error_are_kept(jit):
    log = []

    def f(x, n):
        log.append(x + n)
        try:
            x = x.view(n) + [1, 2, 3, 4][n]
        finally:
            log.append("finally")
        if x.sum() > 100:
            raise KeyError(n)
        log.append("end")

    f = jit(f)
    for x, n in ((X, 3), (X, 2), (X, 3), (torch.ones(4), 4), (X * 100, 3), (X, 3)):
        yield attempt(f, x, n), log


@with_breaks
def test_native_code_sees_effects_in_order(jit):
    log = []

    def f(x):
        log.append(1)
        print(log, x + 1)
        log.append(2)
        log[0] += 1
        print(log, copy.deepcopy(log))

    with contextlib.redirect_stdout(io.StringIO()) as output:
        yield from calls(jit(f), lambda: None)
    yield output.getvalue()


NUMBERS = list(range(30))
LOOPS = {
    "range": lambda: range(30),
    "list": lambda: NUMBERS,
    "tuple": lambda: tuple(NUMBERS),
    "reversed": lambda: reversed(NUMBERS),
    "enumerate": lambda: (i + n for i, n in enumerate(NUMBERS)),
    "zip": lambda: itertools.starmap(max, zip(NUMBERS, range(30), strict=True)),
    "strings": lambda: (len(key) + n for key, n in {f"key{n}": n for n in range(30)}.items()),
    "integer keys": lambda: dict(enumerate(NUMBERS)).values(),
    "tensor": lambda: torch.arange(30),
    "native": lambda: itertools.dropwhile(bool, NUMBERS),
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_with_a_break_closes(name):
    def f(x):
        parts = []
        for item in LOOPS[name]():
            x = x + item
            if x.sum() > 50:
                x = x - 40
            parts.append(x)
        return torch.stack(parts)

    jitted = thunder_like.jit(f, executors=["torch"])
    with warnings.catch_warnings(action="error"):
        for _ in range(2):
            assert torch.equal(jitted(X), f(X))
    assert len(set(thunder_like.last_prologue_traces(jitted))) <= 14
    assert any("add" in str(trace) for trace in thunder_like.last_traces(jitted))


def fail_deep_inside(x, after_a_break):
    if after_a_break and x.sum() > 0:
        x = x + 1
    return sorted([x], key=lambda y: y.view(7))


@pytest.mark.parametrize("after_a_break", [False, True])
def test_a_traceback_shows_the_users_lines(after_a_break):
    def lines(function):
        with pytest.raises(RuntimeError, match="invalid for input") as caught:
            function(X, after_a_break)
        entries = traceback.extract_tb(caught.value.__traceback__)
        assert entries[-1].filename == __file__
        return [(entry.name, entry.lineno) for entry in entries if entry.filename == __file__]

    jitted = thunder_like.jit(fail_deep_inside)
    assert lines(jitted) == lines(jitted) == lines(fail_deep_inside)


def uses_everything(model, x, options):
    def run(y):
        return model(y) * options.scale

    try:
        options.absent  # noqa: B018
    except AttributeError:
        options.latest = {model: run(x), x: x.shape}
    for parameter in model.parameters():
        if options.has_break and parameter.sum() > 0:
            x = x + 1
    return options.apply(x)


@pytest.mark.parametrize("has_break", [False, True])
def test_the_cache_keeps_nothing_alive(has_break):
    jitted = thunder_like.jit(uses_everything, executors=["torch"], fullgraph=not has_break)
    for size in (2, 3, 4):
        model, x = torch.nn.Linear(3, 3), torch.ones(size, 3)
        options = Holder(scale=torch.ones(3), has_break=has_break, apply=model.forward)
        result = jitted(model, x, options)
        references = [weakref.ref(y) for y in (model, model.weight, x, options.scale, result)]
        gc.disable()
        try:
            del model, x, options, result
            assert [reference() for reference in references] == [None] * 5
        finally:
            gc.enable()


def test_an_unknown_python_warns_once_and_runs_natively(monkeypatch):
    monkeypatch.setattr(compiler, "IS_SUPPORTED", False)
    first, second = thunder_like.jit(lambda x: x + 1), thunder_like.jit(torch.nn.ReLU())
    with warnings.catch_warnings(record=True, action="default") as caught:
        results = first(X), first(X), second(X)
    assert ["version of Python" in str(warning.message) for warning in caught] == [True]
    assert [result.tolist() for result in results] == [[2, 3, 4], [2, 3, 4], [1, 2, 3]]
    assert thunder_like.last_traces(first) == []
    with pytest.raises(thunder_like.GraphBreakError, match="version of Python"):
        thunder_like.jit(lambda x: x, fullgraph=True)(X)
