"""Whatever a call changes or returns is as eager leaves it, and costs few compilations."""

import collections
import contextlib
import copy
import dataclasses
import io
import itertools
import math
import os
import random
import sys

import pytest
import torch

from tests.capture.scenarios import Holder, X, calls, compare, scenario, with_breaks
from tests.interpreter.corpus import attempt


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

    compare(run, fullgraph=True)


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


def test_the_environment_is_read_after_it_was_written(monkeypatch):
    def f(x, value):
        os.environ["THUNDER_LIKE_TEST"] = value
        return x + int(os.getenv("THUNDER_LIKE_TEST"))

    def changing(jit):
        monkeypatch.setenv("THUNDER_LIKE_TEST", "0")
        yield from map(jit(f), [X] * 3, "123")

    compare(changing)


@pytest.mark.parametrize("changes_path", [False, True])
def test_a_first_import_fills_a_table_that_was_read(changes_path, tmp_path, monkeypatch):
    (tmp_path / "late_plugin.py").write_text("import sys\nsys.test_plugins['scale'] = 5")

    def f(x):
        if changes_path:
            sys.path.append(str(tmp_path))
        if "scale" not in sys.test_plugins:
            import late_plugin  # noqa: F401
        return x * sys.test_plugins["scale"]

    def importing(jit):
        monkeypatch.setattr(sys, "test_plugins", {}, raising=False)
        paths = [path for path in sys.path if path != str(tmp_path)]
        monkeypatch.setattr(sys, "path", paths + [str(tmp_path)] * (not changes_path))
        yield from calls(jit(f))
        del sys.modules["late_plugin"]

    compare(importing, fullgraph=not changes_path)
