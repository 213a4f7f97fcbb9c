"""Exceptions, context managers and pattern matching."""

import collections
import contextlib
import dataclasses
import sys
import traceback

from . import attempt, program, program_with_breaks


class Problem(Exception):
    def __init__(self, code):
        super().__init__(f"problem {code}")
        self.code = code


def _fail(error):
    raise error


def _history(error):
    """The types in an exception's chain."""
    return error and (
        type(error), error.__suppress_context__, _history(error.__cause__), _history(error.__context__)
    )  # fmt: skip


def _history_of(function):
    try:
        function()
    except Exception as error:
        return _history(error)


@program
def clauses(n):
    log = []
    for error in (None, KeyError(n), Problem(n), OSError, UnicodeError("text")):
        try:
            if error:
                _fail(error)
        except LookupError as caught:
            log.append(caught.args)
        except (Problem, ValueError) as caught:
            log.append((str(caught), getattr(caught, "code", None)))
        except:
            log.append("bare")
        else:
            log.append("else")
        finally:
            log.append("finally")
    return log, attempt(lambda: caught)


@program
def leaving_through_finally(n):
    log = []

    def returning():
        try:
            return "try"
        finally:
            log.append("cleanup")

    def replacing():
        try:
            raise KeyError
        finally:
            raise IndexError

    for i in range(n):
        try:
            try:
                if i == 0:
                    continue
                if i == 3:
                    break
                raise KeyError
            finally:
                log.append(i)
        except KeyError:
            continue
    return returning(), _history_of(replacing), log


@program
def chaining(n):
    def handling(action):
        def run():
            try:
                1 // (n - n)
            except ZeroDivisionError as error:
                action(error)

        return _history_of(run)

    def explicit(error):
        raise KeyError from error

    def suppressed(error):
        raise KeyError from None

    def bare(error):
        raise

    def cyclic(error):
        try:
            raise KeyError
        except KeyError:
            raise error

    def raised_before(error):
        try:
            raise KeyError
        except KeyError as first:
            kept = first
        try:
            raise IndexError
        except IndexError:
            raise kept

    def from_a_class(error):
        raise KeyError from OSError

    actions = explicit, suppressed, bare, cyclic, raised_before, from_a_class, lambda _: [][n]
    return [handling(action) for action in actions]


@program
def raising_what_is_no_exception(n):
    def catching():
        try:
            raise KeyError
        except n:
            pass

    def caused():
        raise KeyError from n

    def asserting():
        if n == 3:
            raise AssertionError(n)
        assert n == 4

    return (
        attempt(_fail, n),
        attempt(_fail, int),
        attempt(catching),
        attempt(caused),
        attempt(asserting),
    )


@program_with_breaks
def raising_again_outside_a_handler(n):
    def again():
        raise

    return attempt(again)


@program
def the_handled_exception(n):
    def current():
        return sys.exc_info()[0]

    def generator():
        try:
            raise OSError
        except OSError:
            yield current()
        yield current()

    seen, steps = [current()], generator()
    try:
        raise KeyError(n)
    except KeyError as error:
        seen += [current(), sys.exception() is error, next(steps), current(), next(steps)]
        try:
            raise IndexError
        except IndexError:
            seen.append(current())
        seen.append(current())
    return seen, sys.exc_info()


@program_with_breaks
def tracebacks(n):
    try:
        _fail(Problem(n))
    except Problem as error:
        saved = error.__traceback__
    try:
        _fail(Problem(n))
    except Problem:
        last = traceback.format_exc().splitlines()[-1]
    return [(entry.name, entry.lineno, entry.line) for entry in traceback.extract_tb(saved)], last


@program_with_breaks
def exceptions_that_are_returned(n):
    try:
        try:
            raise Problem(n)
        except Problem as error:
            raise KeyError(n) from error
    except KeyError as error:
        return error


_SHARED = KeyError("shared")


@program_with_breaks
def raising_an_older_exception(n):
    _SHARED.__context__ = None
    try:
        raise IndexError if n > 3 else OSError
    except Exception:
        attempt(_fail, _SHARED)
    return _history(_SHARED)


@program_with_breaks
def exception_groups(n):
    log = []
    try:
        raise ExceptionGroup("both", [KeyError(n), OSError()])
    except* KeyError as group:
        log.append(group.exceptions[0].args)
    except* OSError:
        log.append("other")
    return log


@program_with_breaks
def breaks_while_handling(n):
    log = []
    try:
        try:
            id(object())
            raise Problem(n)
        except Problem:
            log.append(id(object()) and sys.exc_info()[0])
            raise
        finally:
            log.append(id(object()) and "finally")
    except Problem as error:
        return log, error.code


class Manager:
    def __init__(self, log, name, swallows=False):
        self.log, self.name, self.swallows = log, name, swallows

    def __enter__(self):
        self.log.append(("enter", self.name))
        return self.name, self

    def __exit__(self, kind, error, where):
        self.log.append(("exit", self.name, kind, error and error.args, where is None))
        return self.swallows


@program
def with_blocks(n):
    log = []

    def returning():
        with Manager(log, "returning"):
            return n

    with Manager(log, "a") as (name, _), Manager(log, "b", swallows=[0]), Manager(log, "c"):
        raise KeyError(n)
    for i in range(3):
        with Manager(log, i):
            if i == 0:
                continue
            break

    def not_a_manager():
        with n:
            pass

    return name, returning(), attempt(not_a_manager), log


@contextlib.contextmanager
def _managed(log, name):
    log.append(("start", name))
    try:
        yield name
    except KeyError:
        log.append("swallowed")
    finally:
        log.append(("end", name))


@program
def generator_managers(n):
    log = []
    with _managed(log, n) as name, contextlib.nullcontext(1) as one:
        raise KeyError

    @_managed(log, "decorator")
    def failing():
        raise OSError

    with contextlib.suppress(OSError):
        failing()
    return name, one, log


@program
def exit_stacks(n):
    log = []
    with contextlib.ExitStack() as stack:
        stack.enter_context(_managed(log, n))
        stack.callback(log.append, "callback")
        stack.enter_context(Manager(log, "inner"))
        if n > 3:
            raise KeyError(n)
    return log


@dataclasses.dataclass
class Point:
    x: int
    y: int


def _classify(subject):
    match subject:
        case None | True:
            return "singleton"
        case 3 | "three":
            return "literal"
        case int(value) if value > 4:
            return "guarded", value
        case str() | bytes():
            return "text"
        case []:
            return "empty"
        case [first, [*inner], *_, last]:
            return "nested", first, inner, last
        case (first, *rest):
            return "sequence", first, rest
        case {"kind": "a", "value": value, **others}:
            return "mapping", value, others
        case Point(0, y=y) | Point(y, 3):
            return "point", y
        case Point() as point:
            return "any point", point.x
        case _:
            return "other"


@program
def pattern_matching(n):
    sequences = [], [n, (1, 2), 3, 4], (n, 2), collections.deque([n]), range(2)
    mappings = {"kind": "a", "value": n, "more": 1}, {"kind": "b"}, collections.defaultdict(list)
    subjects = None, n, 1.0, "x", *sequences, *mappings, Point(0, n), Point(1, n)
    return [_classify(subject) for subject in subjects], mappings


@program
def faulty_patterns(n):
    def too_many():
        match Point(n, n):
            case Point(1, 2, 3):
                pass

    def twice():
        match Point(n, n):
            case Point(1, x=2):
                pass

    def not_a_class():
        match n:
            case attempt():
                pass

    return attempt(too_many), attempt(twice), attempt(not_a_class)
