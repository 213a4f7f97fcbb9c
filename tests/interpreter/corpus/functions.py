"""Calls, closures, decorators, globals, imports and generators."""

import functools

from . import attempt, program, program_with_breaks


def _everything(a, b=2, /, c=3, *rest, d, e=5, **others):
    return a, b, c, rest, d, e, others


@program
def parameters(n):
    args, kwargs = [n, 1], {"d": n}
    return (
        _everything(n, d=4),
        _everything(1, 2, 3, 4, n, d=0, z=1, a=2),
        _everything(*args, *args, **kwargs, **{"e": 0}),
        _everything(*iter(args), c=0, **kwargs),
        (lambda *args, **kwargs: (args, kwargs))(),
    )


@program
def calls_that_do_not_fit(n):
    def message(function):
        try:
            function()
        except TypeError as error:
            return str(error)

    return [
        message(lambda: _everything(n)),
        message(lambda: _everything(1, 2, 3, c=n, d=1)),
        message(lambda: (lambda x: x)(1, n)),
        message(lambda: (lambda x: x)(1, y=n)),
        message(lambda: n()),
        message(lambda: len(n)),
        message(lambda: n[0]),
        attempt(lambda: _everything(1, d=1, **{"d": n})),
        attempt(lambda: _everything(1, **{n: 1})),
        attempt(lambda: _everything(*n)),
    ]


@program
def defaults_and_annotations(n):
    def collect(item: int, into=[], *, scale: float = n) -> list:
        """Documented."""
        into.append(item * scale)
        return into

    collect(1)
    collect.note = n
    return collect(2), collect.__defaults__, collect.__kwdefaults__, collect.__doc__, collect.note


@program_with_breaks
def a_function_across_a_break(n):
    def scaled(item: int, scale=n, *, shift=[n]) -> list:
        return item * scale + shift[0] + n

    scaled.note = n
    id(object())
    return scaled(2), scaled.__annotations__, scaled.__qualname__, vars(scaled)


@program
def closures(n):
    def counter(start):
        def step(by=1):
            nonlocal start
            start += by
            return start

        return step, lambda: start + n

    step, read = counter(n)
    other, _ = counter(0)
    n += 10
    return step(), step(5), other(), read()


@program
def empty_cells(n):
    def read():
        return late

    def forget():
        nonlocal late
        del late

    before = attempt(read)
    late = n
    return before, read(), forget(), attempt(read), attempt(forget)


@program
def recursion(n):
    def even(k):
        return k == 0 or odd(k - 1)

    def odd(k):
        return k != 0 and even(k - 1)

    def fibonacci(k):
        return k if k < 2 else fibonacci(k - 1) + fibonacci(k - 2)

    return even(n), fibonacci(n)


@program
def decorators(n):
    log = []

    def noting(label):
        def decorate(function):
            @functools.wraps(function)
            def wrapper(*args, **kwargs):
                log.append(label)
                return function(*args, **kwargs)

            return wrapper

        return decorate

    @noting("outer")
    @noting("inner")
    def double(x):
        """Doubles."""
        return 2 * x

    return double(n), log, double.__name__, double.__doc__, double.__wrapped__.__wrapped__(1)


@program
def global_variables(n):
    global _scratch, len
    _scratch = n
    _scratch += 1
    seen = _scratch, globals()["_scratch"]
    del _scratch
    len = lambda value: "shadowed"
    shadowed = len([])
    del len
    return seen, shadowed, len([n]), attempt(lambda: _scratch)


@program
def imports(n):
    import collections.abc
    import math as mathematics
    import os.path as paths
    from operator import add, mul as times

    from . import expressions

    def absent_module():
        import thunder_like_has_no_such_module

    def absent_name():
        from math import nothing

    found = collections.abc.Sized, paths.sep, expressions.__name__, mathematics.floor(n / 2)
    return found, add(n, times(n, 2)), attempt(absent_module), attempt(absent_name)


def _echo(log):
    try:
        received = yield "ready"
        while received != "stop":
            try:
                received = yield received
            except KeyError as error:
                log.append(error.args)
                received = "recovered"
        return "stopped"
    finally:
        log.append("finished")


@program
def generators_are_lazy(n):
    log = []

    def numbers():
        for i in range(n):
            log.append(("made", i))
            yield i

    generator = numbers()
    log.append("created")
    for i in generator:
        log.append(("used", i))
    return log, list(generator), next(generator, None), iter(generator) is generator


@program
def sending(n):
    log = []
    generator = _echo(log)
    replies = [attempt(generator.send, n), next(generator), generator.send(n)]
    try:
        generator.send("stop")
    except StopIteration as stop:
        replies.append(stop.value)
    return replies, attempt(generator.send, n), log


@program
def throwing(n):
    log = []
    generator, unstarted = _echo(log), _echo(log)
    next(generator)
    generator.send(1)
    replies = (
        generator.throw(KeyError(n)),
        generator.throw(KeyError),
        attempt(generator.throw, OSError),
    )
    return replies, attempt(generator.throw, IndexError), attempt(unstarted.throw, KeyError), log


@program
def closing(n):
    def stubborn():
        try:
            yield 1
        except GeneratorExit:
            yield 2

    def returning():
        try:
            yield 1
        except GeneratorExit:
            return n

    log = []
    generators = _echo(log), stubborn(), returning()
    for generator in generators:
        next(generator)
    return [attempt(x.close) for x in generators * 2], _echo(log).close(), log


@program
def delegation(n):
    log = []

    def outer():
        log.append((yield from _echo(log)))
        log.append((yield from range(2)))
        try:
            yield from _echo(log)
        except OSError:
            yield from [n]
        yield from _echo(log)

    generator = outer()
    replies = [next(generator), generator.send(n), generator.throw(KeyError(1))]
    replies += [generator.send("stop"), next(generator), next(generator), generator.throw(OSError)]
    return replies, next(generator), generator.close(), log


@program
def a_delegating_generator_is_dropped(n):
    def leaves(tree):
        for node in tree:
            yield from leaves(node) if isinstance(node, list) else [node]

    return next(leaves([[[n], 1], 2])), list(leaves([[[n], 1], 2]))


@program
def generator_errors(n):
    def leaking():
        yield next(iter(()))

    def reentrant():
        yield next(generator)

    def returning_a_pair():
        return n, n
        yield

    def receiving():
        yield (yield from returning_a_pair())

    generator = reentrant()
    return (
        attempt(list, leaking()),
        attempt(next, generator),
        next(receiving()),
        attempt(lambda: (x for x in n)),
    )


@program_with_breaks
def a_dropped_generator_is_closed(n):
    log = []
    for _ in _echo(log):
        break
    log.append(n)
    return log


@program_with_breaks
def generators_across_breaks(n):
    def numbers():
        for i in range(n):
            id(object())
            yield i

    doubled = (2 * x for x in numbers())
    return [(id(object()) and x, y) for x, y in zip(doubled, numbers())], list(doubled)


@program_with_breaks
def coroutines(n):
    async def double(x):
        return 2 * x

    async def main():
        return await double(n)

    try:
        main().send(None)
    except StopIteration as stop:
        return stop.value
