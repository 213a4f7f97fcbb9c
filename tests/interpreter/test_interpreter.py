"""The interpreter against the CPython that runs it."""

import contextlib
import dataclasses
import dis
import logging
import sys
import traceback
import types
import warnings
import weakref

import pytest

from tests.interpreter.corpus import PROGRAMS, snapshot
from tests.interpreter.stepping import Stepping, frame_for, interpret
from thunder_like.interpreter import IS_SUPPORTED, Interpreter, Undecodable, decode

ONLY_FOR_CPYTHON = {"local_namespaces": "uses locals", "exception_groups": "uses the instruction"}
DECODABLE = [name for name in PROGRAMS if name not in ONLY_FOR_CPYTHON]
# Here generators are the interpreter's own, as they are meant to be.
DECODABLE.remove("iterators_that_are_returned")


def test_this_version_is_supported():
    assert IS_SUPPORTED


@pytest.mark.parametrize("kind", [Interpreter, Stepping])
@pytest.mark.parametrize("name", DECODABLE)
def test_a_program_gives_what_cpython_gives(name, kind):
    for n in (3, 4, 5):
        assert snapshot(interpret(PROGRAMS[name], n, kind=kind)) == snapshot(PROGRAMS[name](n))


@pytest.mark.parametrize("name", ONLY_FOR_CPYTHON)
def test_what_only_cpython_can_run_is_refused(name):
    with pytest.raises(Undecodable, match=ONLY_FOR_CPYTHON[name]):
        decode(PROGRAMS[name].__code__)


class Forgetting(Stepping):
    """Spoils every variable that the analysis says is dead, as a break may."""

    def step(self):
        for frame in self.frames:
            waiting = frame is not self.frames[-1]
            for index, value in enumerate(frame.variables):
                is_plain = isinstance(value, int | list | tuple | dict | types.CellType)
                if is_plain and not frame.code.is_live(index, frame.position, waiting):
                    frame.variables[index] = None
        super().step()


@pytest.mark.parametrize("name", [name for name in DECODABLE if name != "extended_arguments"])
def test_dead_variables_are_never_read(name):
    assert snapshot(interpret(PROGRAMS[name], 4, kind=Forgetting)) == snapshot(PROGRAMS[name](4))


def code_objects(code):
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from code_objects(constant)


@pytest.mark.parametrize("module", [contextlib, dataclasses, dis, logging, traceback])
def test_the_functions_of_the_standard_library_are_decoded(module):
    with open(module.__file__, encoding="utf-8") as file:
        everything = code_objects(compile(file.read(), module.__file__, "exec"))
    reasons = set()
    for code in everything:
        if "__annotate__" not in code.co_name and code.co_flags & 1:  # not a class or the module
            try:
                decode(code)
            except Undecodable as error:
                reasons.add(str(error))
    assert not [reason for reason in reasons if "instruction" in reason]


@pytest.mark.skipif(sys.version_info < (3, 12), reason="needs newer syntax")
def test_newer_syntax_is_right_or_refused():
    namespace = {}
    source = """
def program(n):
    def generic[T](x: T) -> T:
        return x
    def aliased():
        type Number = int
        return Number.__name__
    return generic(n), generic.__type_params__[0].__name__, aliased(), f"{f"{n}":>{n}}"
"""
    exec(source, namespace)
    assert interpret(namespace["program"], 3) == namespace["program"](3)


@pytest.mark.skipif(sys.version_info < (3, 15), reason="needs newer syntax")
def test_a_lazy_import_is_done_when_its_name_is_read():
    namespace = {}
    exec("lazy from math import floor\ndef program(n): return floor(n / 2)", namespace)
    assert interpret(namespace["program"], 5) == 2


def inner(divisor):
    return 1 // divisor


def outer(divisor):
    try:
        return [inner(divisor)]
    finally:
        divisor = None


def test_a_traceback_has_the_lines_of_the_program():
    def lines(run):
        with pytest.raises(ZeroDivisionError) as caught:
            run()
        entries = traceback.extract_tb(caught.value.__traceback__)
        return [(entry.filename, entry.name, entry.lineno, entry.line) for entry in entries[-2:]]

    assert lines(lambda: interpret(outer, 0)) == lines(lambda: outer(0))


def test_a_warning_blames_the_interpreted_caller():
    def deprecated():
        warnings.warn("old", stacklevel=2)

    def caller():
        deprecated()

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        caller()
        interpret(caller)
    assert len(caught) == 2
    assert len({(warning.filename, warning.lineno) for warning in caught}) == 1


@pytest.mark.usefixtures("without_cycle_collector")
def test_a_caught_exception_keeps_nothing_alive():
    class Large:
        pass

    def catching(large):
        try:
            inner(0)
        except ZeroDivisionError:
            return None

    for kind in (Interpreter, Stepping):
        large = Large()
        reference = weakref.ref(large)
        interpret(catching, large, kind=kind)
        del large
        assert reference() is None


def test_recursion_does_not_use_the_native_stack():
    def depth(n):
        return n and 1 + depth(n - 1)

    interpreter = Stepping([frame_for(depth, [sys.getrecursionlimit() + 100], {})])
    interpreter.run()
    assert interpreter.outcome() == sys.getrecursionlimit() + 100
