"""Iterators and their consumers.

All are generators, so that only one kind of object has to be rebuilt at a break. None loops
with `for` over what `iter` gave, since a hand-written loader's `__iter__` starts it again.
"""

from collections.abc import Iterable, Iterator
from operator import add, index, mul
from typing import Any

from thunder_like.interpreter import NULL


def iterate_sequence(sequence: Any, base: Any) -> Iterator[Any]:
    position, length, item = 0, base.__len__, base.__getitem__
    while position < length(sequence):
        yield item(sequence, position)
        position += 1


def iterate_backwards(sequence: Any, position: int) -> Iterator[Any]:
    while 0 < position <= len(sequence):
        position -= 1
        yield sequence[position]


def iterate_by_index(sequence: Any) -> Iterator[Any]:
    for position in count():
        try:
            item = sequence[position]
        except (IndexError, StopIteration):
            return
        yield item


def iterate_calls(function: Any, sentinel: Any) -> Iterator[Any]:
    return takewhile(lambda item: not contains([item], sentinel), starmap(function, repeat(())))


def iterate_range(current: int, stop: int, step: int) -> Iterator[int]:
    while current < stop if step > 0 else current > stop:
        yield current
        current += step


def iterate_mapping(mapping: Any, base: Any, keys: list[Any], part: str) -> Iterator[Any]:
    for key in keys:
        if part == "keys":
            yield key
        else:
            value = base.get(mapping, key)
            yield value if part == "values" else (key, value)
        if base.__len__(mapping) != len(keys):
            raise RuntimeError(f"{base.__name__} changed size during iteration")


def next_or(iterator: Any, default: Any) -> Any:
    try:
        return next(iterator)
    except StopIteration:
        return default


def enumerate_(iterable: Any, start: int = 0) -> Iterator[Any]:
    return _enumerate(index(start), iter(iterable))


def _enumerate(position: int, iterator: Any) -> Iterator[Any]:
    while True:
        try:
            item = next(iterator)
        except StopIteration:
            return
        yield position, item
        position += 1


def zip_(*iterables: Any, strict: bool = False) -> Iterator[Any]:
    return _zip([iter(iterable) for iterable in iterables], strict)


def _zip(iterators: list[Any], strict: bool) -> Iterator[Any]:
    while iterators:
        items: list[Any] = []
        for iterator in iterators:
            try:
                items.append(next(iterator))
            except StopIteration:
                if strict and (items or any(next(x, NULL) is not NULL for x in iterators[1:])):
                    raise ValueError("zip() arguments have different lengths") from None
                return
        yield tuple(items)


def zip_longest(*iterables: Any, fillvalue: Any = None) -> Iterator[Any]:
    iterators = [iter(iterable) for iterable in iterables]
    while True:
        items = [next(iterator, NULL) for iterator in iterators]
        if all(item is NULL for item in items):
            return
        yield tuple([fillvalue if item is NULL else item for item in items])


def map_(function: Any, first: Any, /, *others: Any) -> Iterator[Any]:
    return starmap(function, zip_(first, *others))


def starmap(function: Any, iterable: Any) -> Iterator[Any]:
    return _starmap(function, iter(iterable))


def _starmap(function: Any, iterator: Any) -> Iterator[Any]:
    while True:
        try:
            result = function(*next(iterator))
        except StopIteration:  # the function's too, as in `map(next, iterators)`
            return
        yield result


def filter_(function: Any, iterable: Any) -> Iterator[Any]:
    return (item for item in iterable if (item if function is None else function(item)))


def chain(*iterables: Any) -> Iterator[Any]:
    return chain_from(None, iterables)


def chain_from(kind: Any, iterables: Any) -> Iterator[Any]:
    return (item for iterable in iterables for item in iterable)


def count(start: Any = 0, step: Any = 1) -> Iterator[Any]:
    while True:
        yield start
        start = start + step


def repeat(item: Any, times: int | None = None) -> Iterator[Any]:
    return (item for _ in (count() if times is None else range(times)))


def islice(iterable: Any, *limits: Any) -> Iterator[Any]:
    wanted = slice(*limits)
    start, step = wanted.start or 0, 1 if wanted.step is None else wanted.step
    if start < 0 or step < 1 or (wanted.stop or 0) < 0:
        raise ValueError("islice() needs limits that are not negative, and a positive step")
    positions = count() if wanted.stop is None else range(max(start, wanted.stop))
    pairs = zip_(positions, iterable)
    return (x for position, x in pairs if position >= start and (position - start) % step == 0)


def pairwise(iterable: Any) -> Iterator[Any]:
    previous = NULL
    for item in iterable:
        if previous is not NULL:
            yield previous, item
        previous = item


def product(*iterables: Any, repeat: int = 1) -> Iterator[Any]:
    rows: list[Any] = [()]
    for pool in [tuple(iterable) for iterable in iterables] * repeat:
        rows = [(*row, item) for row in rows for item in pool]
    return iter(rows)


def permutations(iterable: Any, r: int | None = None) -> Iterator[Any]:
    pool = tuple(iterable)
    return _choices(pool, len(pool) if r is None else r, lambda row, new: new not in row)


def combinations(iterable: Any, r: int) -> Iterator[Any]:
    return _choices(tuple(iterable), r, lambda row, new: not row or new > row[-1])


def _choices(pool: tuple[Any, ...], size: int, may_follow: Any) -> Iterator[Any]:
    if size < 0:
        raise ValueError("r must be non-negative")
    rows: list[Any] = [()]
    for _ in range(size):
        rows = [(*row, new) for row in rows for new in range(len(pool)) if may_follow(row, new)]
    return (tuple([pool[position] for position in row]) for row in rows)


def cycle(iterable: Any) -> Iterator[Any]:
    seen = []
    for item in iterable:
        seen.append(item)
        yield item
    while seen:
        yield from seen


def takewhile(predicate: Any, iterable: Any) -> Iterator[Any]:
    for item in iterable:
        if not predicate(item):
            return
        yield item


def accumulate(iterable: Any, func: Any = None, *, initial: Any = None) -> Iterator[Any]:
    total = NULL if initial is None else initial
    if initial is not None:
        yield total
    for item in iterable:
        total = item if total is NULL else (add if func is None else func)(total, item)
        yield total


# Consumers of iterables


def reduce(function: Any, iterable: Any, total: Any = NULL) -> Any:
    for item in iterable:
        total = item if total is NULL else function(total, item)
    if total is NULL:
        raise TypeError("reduce() of empty iterable with no initial value")
    return total


def fold(function: Any, iterable: Any, /, *args: Any, **options: Any) -> Any:
    """`sum` or `math.prod`. Only numbers are put aside, for `function` to round as it does."""
    total, step = function((), *args, **options), add if function is sum else mul
    numbers: list[Any] = []
    for item in iterable:
        if type(total) in (int, float) and type(item) in (int, float, bool):
            numbers.append(item)
        else:
            total, numbers = step(function(numbers, start=total) if numbers else total, item), []
    return function(numbers, start=total) if numbers else total


def holds_for_each(method: Any, members: Any, iterable: Any) -> bool:
    return all_(method(members, (item,)) for item in iterable)


def any_(iterable: Any) -> bool:
    for item in iterable:  # noqa: SIM110
        if item:
            return True
    return False


def all_(iterable: Any) -> bool:
    for item in iterable:  # noqa: SIM110
        if not item:
            return False
    return True


def extreme(is_better: Any, iterable: Any, key: Any = None, default: Any = NULL) -> Any:
    best = best_key = NULL
    for item in iterable:
        item_key = item if key is None else key(item)
        if best is NULL or is_better(item_key, best_key):
            best, best_key = item, item_key
    if best is NULL and default is NULL:
        raise ValueError("an empty iterable has no minimum or maximum")
    return default if best is NULL else best


def sorting_order(keys: list[Any], reverse: bool) -> list[int]:
    return sorted(range(len(keys)), key=keys.__getitem__, reverse=reverse)


def sorted_(iterable: Any, /, *, key: Any = None, reverse: bool = False) -> list[Any]:
    items = list(iterable)
    keys = items if key is None else [key(item) for item in items]
    return [items[position] for position in sorting_order(keys, reverse)]


def sort(items: list[Any], /, **options: Any) -> None:
    list.__setitem__(items, slice(None), sorted_(list.copy(items), **options))


def matches(items: Iterable[Any], wanted: Any) -> Iterator[int]:
    return (position for position, item in enumerate(items) if item is wanted or item == wanted)


def contains(items: Iterable[Any], wanted: Any) -> bool:
    return next(matches(items, wanted), None) is not None


def index_of(items: Iterable[Any], wanted: Any) -> int:
    for position in matches(items, wanted):
        return position
    raise ValueError("the item is not in the sequence")


def count_of(items: Iterable[Any], wanted: Any) -> int:
    return len(list(matches(items, wanted)))


def remove(items: list[Any], wanted: Any) -> None:
    list.__delitem__(items, index_of(list.copy(items), wanted))


def sequences_equal(left: list[Any], right: list[Any], equal: bool) -> bool:
    same = len(left) == len(right) and all(a is b or a == b for a, b in zip_(left, right))
    return same == equal
