"""The parts of the standard library that models use."""

import bisect
import collections
import contextvars
import copy
import dataclasses
import enum
import functools
import inspect
import itertools
import logging
import math
import operator
import re
import threading
import types
import typing

from . import attempt, program, program_with_breaks


@dataclasses.dataclass(order=True)
class Settings:
    size: int
    tags: list = dataclasses.field(default_factory=list)
    double: int = dataclasses.field(init=False, default=0)

    def __post_init__(self):
        self.double = 2 * self.size


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    size: int
    name: str = "frozen"


@program
def data_classes(n):
    settings, frozen = Settings(n), Frozen(n)
    changed = dataclasses.replace(settings, size=1), dataclasses.replace(frozen, name="other")
    tests = (
        settings == Settings(3),
        settings < Settings(4),
        frozen != Frozen(4),
        dataclasses.is_dataclass(frozen),
    )
    names = [field.name for field in dataclasses.fields(settings)]
    return settings, frozen, changed, tests, names, attempt(setattr, frozen, "size", 0)


@program_with_breaks
def data_classes_as_text_and_keys(n):
    return repr(Settings(n)), dataclasses.asdict(Settings(n, [1])), {Frozen(3): 1}.get(Frozen(n))


Span = collections.namedtuple("Span", "start stop", defaults=[9])


class Output(typing.NamedTuple):
    value: int
    extras: list

    def doubled(self):
        return self._replace(value=2 * self.value)


@program
def named_tuples(n):
    span, output = Span(n), Output(n, extras=[n])
    start, stop = span
    read = span.stop, span[0], span._fields, span._asdict(), span == (3, 9), span[:1], span + (1,)
    return (
        read,
        output,
        output.doubled(),
        Span._make([stop, start]),
        attempt(setattr, span, "start", 0),
    )


@program
def default_dictionaries(n):
    groups = collections.defaultdict(list)
    nested = collections.defaultdict(lambda: collections.defaultdict(int), first={})
    for i in range(n):
        groups[i % 2].append(i)
        nested["second"][i % 2] += i
    return groups, nested, groups.get(5), 5 in groups, attempt(lambda: collections.defaultdict()[n])


@program
def ordered_dictionaries(n):
    table = collections.OrderedDict(a=1, b=n, c=3)
    table.move_to_end("a")
    return table.popitem(last=False), table.copy(), list(table.values()), table | {"d": 0}, table


@program
def deques(n):
    window = collections.deque(range(n), maxlen=4)
    window.append("right")
    window.appendleft("left")
    window.rotate(1)
    window.extend([n])
    return (
        window.popleft(),
        window[-1],
        list(window),
        len(window),
        n in window,
        window.copy(),
        window.maxlen,
    )


@program
def counters(n):
    counts = collections.Counter("abca")
    counts["z"] += n
    counts.update(["a"])
    return (
        counts,
        counts["absent"],
        counts.most_common(),
        counts.total(),
        counts + collections.Counter(a=1),
    )


@program
def other_containers(n):
    space = types.SimpleNamespace(size=n)
    space.other = [n]
    chained = collections.ChainMap({"a": n}, {"a": 0, "b": 1})
    wrapped = collections.UserDict(a=n)
    return space, vars(space), chained["a"], chained.get("b"), dict(wrapped), list(wrapped.items())


@program
def shallow_copies(n):
    settings = Settings(n, [n])
    copies = [copy.copy(x) for x in (settings, [settings], {"a": n}, {n}, (n,), Span(n), n)]
    copies[0].size = 0
    return settings, copies


@program_with_breaks
def deep_copies(n):
    settings = Settings(n, [n])
    return settings, copy.deepcopy([settings, settings]), copy.copy(Frozen(n))


@functools.lru_cache
def _table(size):
    return tuple(range(size))


@functools.singledispatch
def _kind(value):
    return "other"


@_kind.register
def _(value: int):
    return "integer", value


@functools.total_ordering
class Version:
    def __init__(self, number):
        self.number, self.reads = number, 0

    def __eq__(self, other):
        return self.number == other.number

    def __lt__(self, other):
        return self.number < other.number

    @functools.cached_property
    def following(self):
        self.reads += 1
        return self.number + 1

    def plus(self, step):
        return self.number + step

    plus_two = functools.partialmethod(plus, 2)


@program
def function_tools(n):
    version = Version(n)
    partial = functools.partial(
        functools.partial(lambda *args, **kwargs: (args, kwargs), n), 1, a=2
    )
    cached = version.following, version.following, version.reads, _table(n)
    folded = functools.reduce(operator.mul, range(1, n), 2), operator.attrgetter("number")(version)
    return (
        partial(3, b=4),
        cached,
        folded,
        _kind(n),
        _kind([]),
        version >= Version(4),
        version.plus_two(),
    )


class _Subtractor:
    def __bool__(self):
        return False

    def __call__(self, total, item):
        return total - item


@program
def iterator_tools(n):
    items = list(range(n))
    iterators = (
        itertools.chain(items, "a"),
        itertools.chain.from_iterable([items, items]),
        itertools.islice(itertools.count(n, 2), 1, 6, 2),
        itertools.accumulate(items, initial=1),
        itertools.accumulate(items, _Subtractor()),
        itertools.pairwise(items),
        itertools.product(items[:2], repeat=2),
        itertools.repeat(n, 2),
        itertools.starmap(operator.add, zip(items, items)),
        itertools.zip_longest(items, "a", fillvalue="-"),
        itertools.combinations(items[:3], 2),
        itertools.permutations(items[:2]),
        itertools.takewhile(lambda x: x < 2, itertools.cycle(items)),
    )
    return [list(iterator) for iterator in iterators]


@program_with_breaks
def native_iterators(n):
    groups = [(key, list(group)) for key, group in itertools.groupby(range(n), lambda x: x // 2)]
    first, second = itertools.tee(x * x for x in range(n))
    return groups, list(zip(first, second)), list(itertools.dropwhile(bool, [n, 0, 1]))


_PATTERN = re.compile(r"layer(\d)")


@program
def text_and_search(n):
    name = f"layer{n}"
    found = _PATTERN.match(name).group(1), re.sub("[34]", "x", name), re.search("5", name) is None
    return found, bisect.bisect_right([2, 4, 6], n)


_LOCAL = threading.local()
_VARIABLE = contextvars.ContextVar("variable", default=0)
_LOGGER = logging.getLogger(__name__)


@program
def ambient_state(n):
    _LOCAL.depth = getattr(_LOCAL, "depth", 0) + n
    token = _VARIABLE.set(n)
    inside = _LOCAL.depth, _VARIABLE.get()
    _VARIABLE.reset(token)
    del _LOCAL.depth
    _LOGGER.debug("this level is off: %s", n)
    return inside, _VARIABLE.get(), hasattr(_LOCAL, "depth")


@program
def introspection(n):
    generator = (x for x in [n])
    kinds = inspect.isgenerator(generator), inspect.isfunction(attempt), callable(n), callable(Span)
    return kinds, list(inspect.signature(attempt).parameters), attempt.__code__.co_argcount


@program
def consumers_that_an_iterator_can_watch(n):
    doubled, queue, unique, members, added = [n], collections.deque([n], 3), [], {0}, [1]
    doubled.extend(doubled[-1] * 2 for _ in range(3))
    queue.extend(map(lambda step: queue[-1] + step, range(4)))
    unique.extend(item for item in [n, 1, n, 1] if item not in unique)
    members.update(len(members) for _ in range(3))
    members.difference_update(len(members) - 1 for _ in range(2))
    added += (sum(added) for _ in range(3))
    partial = []
    failure = attempt(partial.extend, (1 // divisor for divisor in (1, 0)))
    rest = iter([7, 0, 8, 9])
    stops = members.isdisjoint(rest), members.issuperset(rest), list(rest)
    return doubled, queue, unique, members, added, partial, failure, stops


class _Growing(list):
    def __init__(self, n):
        super().__init__(len(self) + n for _ in range(3))


@program
def sums_of_iterators(n):
    item = [n]

    def reused():
        for _ in range(3):
            item[0] += 1
            yield item

    tenths = sum(0.1 for _ in range(10)), sum((x for x in (n, 0.5, 1j)), start=2)
    empty = sum(iter([]), n), math.prod(x + 1 for x in range(3)), attempt(sum, iter("ab"), "")
    return sum(reused(), []), tenths, empty, _Growing(n), list({*range(20, 0, -3)})


class _Dotted(dict):
    __getattr__, __setattr__, __delattr__ = dict.get, dict.__setitem__, dict.__delitem__


class _Counting(list):
    __contains__ = list.count


@program
def built_in_methods_under_other_names(n):
    options = _Dotted(dropped=0)
    options.size = n
    del options.dropped
    return dict(options), vars(options), options.size, options.absent, 1 in _Counting([1, 1])


@program_with_breaks
def a_built_in_method_outlives_a_break(n):
    return _PATTERN.match(f"layer{n}{[id(object())] and ''}").group(1)


@program
def arguments_of_types(n):
    return typing.get_args(int | None), list[int].__origin__, n


class _Loader:
    """Each `iter` starts it again."""

    def __iter__(self):
        self.count = 0
        return self

    def __next__(self):
        if self.count == 3:
            raise StopIteration
        self.count += 1
        return [self.count]


@program
def an_iterator_is_started_once(n):
    pairs = list(zip(_Loader(), range(n + 2))), list(itertools.islice(enumerate(_Loader()), 5))
    spread = list(itertools.islice(itertools.starmap(operator.neg, _Loader()), 5))
    firsts = list(map(next, [iter([n]), iter([]), iter([n])]))
    return pairs, spread, sum(_Loader(), []), firsts


class _Name(str, enum.Enum):
    REAL = "real"


class _Doubling(dict):
    def __getitem__(self, key):
        return dict.__getitem__(self, key) * 2

    def __len__(self):
        return True


@program
def subclasses_of_built_in_types(n):
    table = _Doubling(a=n)
    return getattr(3, _Name.REAL, None), collections.OrderedDict(table), dict(table), len(table)


@program_with_breaks
def unusual_keywords(n):
    named = (lambda **options: list(options.values()))(**{_Name.REAL: n})
    return named, collections.OrderedDict().pop("absent", default=n)
