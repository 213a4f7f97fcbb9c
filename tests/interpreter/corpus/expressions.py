"""Operators, displays, unpacking, strings and control flow."""

import math
import operator

from . import attempt, program, program_with_breaks


@program
def arithmetic(n):
    x = n * 1.5
    integers = n + 2, n - 7, n * n, n // 2, -n // 2, n % 3, -n % 3, n**3, n**-1, 2**n, -n, +n
    floats = x / 4, x // 2, x % 2, x**0.5, abs(-x), round(x), round(x / 7, 2), divmod(x, 2)
    return (
        integers,
        floats,
        n << 2,
        n >> 1,
        n & 6,
        n | 8,
        n ^ 5,
        ~n,
        n + 2j,
        True + n,
        pow(n, exp=3, mod=5),
    )


@program
def augmented_assignment(n):
    x, items, table = n, [n], {"a": n}
    alias = items
    x += 1; x *= 7; x -= 2; x //= 2; x %= 11; x **= 2; x <<= 2; x >>= 1; x |= 1; x &= 63; x ^= 9  # fmt: skip
    items += (1, 2)
    items *= 2
    items[0] += 5
    items[1:3] += [9]
    table["a"] /= 2
    table |= {"b": x}
    return x, items, alias, table


@program
def arithmetic_errors(n):
    return [
        attempt(lambda: 1 / (n - 3)),
        attempt(lambda: 1 // (n - 4)),
        attempt(lambda: math.sqrt(3.5 - n)),
        attempt(lambda: n + "a"),
        attempt(lambda: n < "a"),
        attempt(lambda: None + n),
        attempt(lambda: [n] + (n,)),
        attempt(lambda: -[n]),
        attempt(lambda: int("x" * n)),
        (3.5 - n) ** 0.5,
    ]


@program
def comparisons(n):
    nothing, x = None, n / 2
    chains = 1 < n < 4, 1 < n <= 4 != n, n == 3.0, x >= 2, (n, 1) < (4, 0), [n] == [3]
    members = n in (1, 3), n not in [4], n in {3: 0}, n in {4}, n in range(4), "a" in "abc"
    return chains, members, nothing is None, n is not None, not n, not nothing, {1: n} == {1: 3}


@program
def short_circuits(n):
    log = []

    def note(value):
        log.append(value)
        return value

    results = note(0) and note(1), note(n) or note(2), note([]) or note("") or note(n - 3)
    if note(n > 3) and not note(None) or note(()):
        log.append("taken")
    return results, log, note(1) if n % 2 else note(2)


@program
def number_functions(n):
    x = n / 3
    checks = math.isnan(x), math.isfinite(x), math.isclose(x, 1), x.is_integer(), bool(n - 3)
    extremes = (
        min(n, 4),
        max(n, 3.5),
        max([n, 4, 2]),
        min((), default=n),
        max(n, 4, key=lambda v: -v),
    )
    others = math.gcd(n, 12), math.erf(x), math.log(n, 2), n.bit_length(), math.prod([n, 2]), int(x)
    return checks, extremes, others, sum([n, 1], 2), float(n), math.ceil(x), hash(n), n.real


@program
def displays(n):
    items, table = [n, n + 1], {"a": n}
    nested = [*items, 0, *range(2), *"ab"], (*items, n), {*items, 1}, {1, 2, 3}, [1, 2, 3]
    return nested, {**table, "b": items, **{"a": 0}}, {"x": n, "y": items}, {n: 1, n + 0.0: 2}


@program
def shared_and_cyclic_results(n):
    inner = [n]
    ring = [inner, inner]
    ring.append((ring, {"ring": ring}))
    table = dict([("inner", inner)], again=inner)
    table["table"] = table
    return ring, table, list(ring), dict(zip("a", [inner]))


@program
def subscripts(n):
    items = list(range(10))
    read = items[n], items[-n], items[n:], items[:n], items[n::2], items[::-1], "abcdefgh"[1:n]
    items[1:3] = "xyz"
    items[::5] = [n, n, n]
    del items[n], items[-2:]
    return read, items, attempt(lambda: (1, 2, 3, 4)[n]), attempt(lambda: {3: 0}[n]), slice(n)


@program
def unpacking(n):
    a, (b, c), *rest = n, [1, 2], 3, 4
    *first, last = range(n)
    head, *middle, tail = (x for x in "abcd")
    a, b, c = c, a, b
    [key], () = {"k": 0}, []
    return a, b, c, rest, first, last, head, middle, tail, key


@program
def unpacking_errors(n):
    def exact(value):
        a, b, c = value
        return a, b, c

    def starred(value):
        a, b, *c, d, e = value
        return c

    sources = range(n), iter([n, n]), n, (x for x in range(n))
    return [attempt(exact, x) for x in sources], attempt(starred, range(n)), attempt(lambda: {**n})


@program
def formatted_strings(n):
    x, word = n / 7, "é" * n
    specified = f"{x:.2f} {n:>{n}} {word!r:^12} {word!a} {n=} {x!s} {{}}", f"{n}", f"{[n, (x,)]}"
    others = "%d %s" % (n, x), "{} {b}".format(n, b=word), str(n) + repr(word), format(n, "03b")
    return (
        specified,
        others,
        "-".join(str(i + n) for i in range(3)),
        f"{n:{'<' if n > 3 else '^'}5}|",
    )


@program
def string_methods(n):
    text = f"layer.{n}.weight"
    tests = text == "layer.3.weight", text in ("a", "layer.4.weight"), "4" in text, text < "layer.4"
    parts = text.split("."), text.rpartition("."), text.upper(), text[6], len(text), text.find("5")
    return tests, parts, text.startswith(("layer.3", "x")), {text: 1}, int(text[6]), list(text)[:2]


@program
def a_long_string(n):
    text = ""
    for _ in range(110):
        text = (text + str(n)).strip()
    return text


@program
def comprehensions(n):
    x = "outer"
    squares = [x * x for x in range(n) if x != 1]
    pairs = {x: y for x in range(2) for y in range(x, n) if y}
    nested = [[x + y for x in range(y)] for y in range(3)]
    late = [f() for f in [lambda: x for x in range(n)]]
    return x, squares, pairs, nested, late, {x % 2 for x in range(n)}, tuple(x for x in "ab")


class _Announced:
    def __init__(self, log, n):
        self.log, self.n = log, n

    def __iter__(self):
        self.log.append("iter")
        return iter(range(self.n))


@program
def a_generator_expression_begins_to_iterate_when_it_is_made(n):
    log = []
    source = _Announced(log, n)

    def wrapped(function):
        return lambda: (x + 1 for x in (function() if n > 1 else source))

    @wrapped
    def nested():
        return (x for x in (y * 2 for y in source))

    made = (x for x in source), nested()
    log.append("made")
    return log, [list(each) for each in made], attempt(lambda: (x for x in n))


@program
def a_failed_comprehension_restores_its_variable(n):
    x = n
    try:
        [1 // x for x in (1, 0)]
    except ZeroDivisionError:
        return x


@program
def walrus(n):
    total = 0
    sums = [total := total + x for x in range(n)]
    found = any((last := x) > 1 for x in range(n))
    while (total := total - 4) > 0:
        sums.append(total)
    return sums, total, found, last


@program
def loops(n):
    log = []
    for i in range(n):
        if i == 1:
            continue
        for j in reversed(range(i)):
            if j == 2:
                break
            log.append((i, j))
        else:
            log.append("else")
    while n:
        n -= 1
        if n == 3:
            break
    else:
        log.append("exhausted")
    for _ in ():
        log.append("never")
    return log, i, n


@program
def changes_while_iterating(n):
    items, table = [0], {"a": 1}
    for item in items:
        if item < n:
            items.append(item + 1)
    backwards = []
    for item in reversed(items):
        backwards.append(item)
        del items[-2:]

    def grow():
        for key in table:
            table[key * 2] = 0

    def grow_set():
        members = {1, 2}
        for member in members:
            members.add(-member)

    return items, backwards, attempt(grow), table, attempt(grow_set)


@program
def deletion(n):
    def read_deleted():
        x = n
        del x
        return x

    def maybe_bound():
        if n > 3:
            x = 1
        return x

    def delete_twice():
        x = n
        del x
        del x

    return (
        attempt(read_deleted),
        attempt(maybe_bound),
        attempt(delete_twice),
        attempt(lambda: nowhere),
    )


@program
def iterator_functions(n):
    items = list(range(n))
    iterator = iter(items)
    made = enumerate(items, 1), zip(items, "abcd"), map(pow, items, items), filter(None, items)
    return (
        [list(x) for x in made],
        (next(iterator), list(iterator), next(iterator, "end"), attempt(next, iterator)),
        attempt(lambda: list(zip(items, "abc", strict=True))),
        (sorted(items, key=lambda x: (x % 2, -x)), sorted([n, 4, 3], reverse=True)),
        (all(items), any(items), all(x < 4 for x in items), list(iter(items.copy().pop, 1))),
        list(map(operator.itemgetter(1, 0), zip(items, items[1:]))),
    )


@program
def list_methods(n):
    items = [3, n, 1]
    items.insert(1, "x")
    items.extend(i for i in range(2))
    items.remove("x")
    found = items.pop(), items.pop(0), items.index(1), items.count(n), attempt(items.remove, 99)
    items.sort()
    items.reverse()
    copied = items.copy()
    items.clear()
    return found, items, copied, copied * 2, 2 * (n,), copied + [n], copied.append, type(copied.pop)


@program
def dictionary_methods(n):
    table = dict.fromkeys("abc", n)
    keys = table.keys()
    table.update({"d": 1}, e=2)
    table.update([("a", 0)])
    found = table.pop("b"), table.pop("b", 7), table.setdefault("f", []), table.popitem()
    del table["c"]
    table["c"] = n
    views = list(keys), len(keys), list(reversed(table.items())), 0 in table.values(), keys & {"a"}
    return found, views, table | {"z": 1}, table.get(n), attempt(lambda: table | 1), keys


@program
def set_methods(n):
    members = {1, 2, n}
    members.add((n, 1))
    members.discard(2)
    members |= {7}
    algebra = members & {1, 3}, members - {1}, members ^ {4}, members.union([9]), frozenset(members)
    return (
        algebra,
        members >= {1, 3},
        len(members),
        attempt(members.remove, 4),
        attempt(members.add, []),
    )


@program_with_breaks
def iterators_that_are_returned(n):
    return [type(x) for x in keep(zip([n]), enumerate([n]), iter([n]), (x for x in [n]))]


KEPT = []


def keep(*values):
    KEPT[:] = values
    id(object())
    return KEPT


@program_with_breaks
def local_namespaces(n):
    x = n + 1
    return sorted(locals()), eval("x * n"), dir(), vars()["x"]


def _large_function():
    """It needs EXTENDED_ARG for variables, constants, attributes and jumps."""
    lines = [f"            v{i} = {i + 0.5}" for i in range(270)]
    source = "\n".join(
        [
            "def extended_arguments(n):",
            "    for turn in range(2):",
            "        try:",
            "            if turn: raise KeyError",
            *lines,
            "        except KeyError:",
            "            return v0 + v269 + n, dict(first=v268), (lambda: v267)()",
        ]
    )
    namespace = {"__name__": __name__}
    exec(source, namespace)
    return namespace["extended_arguments"]


program(_large_function())
