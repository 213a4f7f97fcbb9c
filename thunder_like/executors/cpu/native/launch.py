"""Calls generated code from Python, on torch's own threads.

The launcher is itself generated code, wrapped as a builtin function: a call through ctypes would
cost more than most small kernels.
"""

from __future__ import annotations

import array
import contextlib
import ctypes
import functools
import os
import re
import struct
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from thunder_like import torch_internals
from thunder_like.executors.cpu.native import compiler, openmp
from thunder_like.executors.cpu.native.emitter import Function, Value, module_text
from thunder_like.executors.cpu.native.libraries import torch_symbol
from thunder_like.executors.cpu.native.target import Target, host_target
from thunder_like.launch.status import Status, raise_for

_METH_FASTCALL = 0x80
_TYPE_SLOT = object.__basicsize__ // 8 - 1

# The words of the record that one launch shares with its threads. The first five are the kernel's.
_KERNEL, _GRAIN, _DYNAMIC, _HELPS, _IS_BRIEF = range(5)
_TASKS, _ARGUMENTS, _NEXT_TASK, _FAILED, _JOB_WORDS = range(5, 10)
# A launch's words are: the cursors' address, its serial number, the number of tasks, and then the
# arguments. These are the places of the first two, from the first argument. See Note [Helping].
CURSORS, SERIAL = -3, -2
HIDDEN_WORDS = 2
CURSOR_SPACING = 16  # words, so that no two are in one pair of cache lines

# OpenMP's threads do not survive a fork, and waiting for them in the child would hang.
_has_threads = ctypes.c_int64(1)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=functools.partial(setattr, _has_threads, "value", 0))


def why_one_thread() -> str | None:
    if not openmp.functions():
        return "no OpenMP was found in torch's libraries"
    return None if _has_threads.value else "this process was forked"


class Kernel(Function):
    """A function that does the tasks from `first` up to `last`, as thread number `thread`.

    Each call of `pointer`, `integer` or `real` declares the next argument of its launcher.
    """

    def __init__(self, target: Target) -> None:
        super().__init__("kernel", "i64", ["ptr", "i64", "i64", "i64"])
        self.target = target
        self._arguments, self.first, self.last, self.thread = self.parameters
        self._argument_count = 0
        self.has_cursors = self.is_brief = self.only_decides = False  # see `Manner`

    def _argument(self, element: str) -> Value:
        self._argument_count += 1
        with self.at_entry():
            return self.load(self._arguments.pointing_to(element) + (self._argument_count - 1))

    def pointer(self, element: str) -> Value:
        """A tensor's data, an address given as an int, or null for None."""
        return self._argument("ptr").pointing_to(element)

    def integer(self) -> Value:
        return self._argument("i64")

    def real(self) -> Value:
        """A Python float, as a double. An int will not do."""
        return self._argument("double")

    def cursors(self) -> tuple[Value, Value]:
        """A shared word for each task, and a serial number that no earlier launch put in one."""
        self.has_cursors = True
        pointer = self.load(self._arguments.pointing_to("ptr") + CURSORS).pointing_to("i64")
        return pointer, self.load(self._arguments.pointing_to("i64") + SERIAL)

    def fail_if(self, condition: Value, status: Status) -> None:
        """Stop, and make the launcher raise the error for a status."""
        with self.when(condition):
            self.finish(self.constant(int(status)))


class Table(int):
    """The address of some integers, which it keeps alive. One argument is quicker than thirty."""

    entries: array.array[int]

    def __new__(cls, entries: Iterable[int]) -> Table:
        stored = array.array("q", entries)
        table = super().__new__(cls, stored.buffer_info()[0])
        table.entries = stored
        return table


class Manner(NamedTuple):
    """How a kernel is launched."""

    is_dynamic: bool = False
    has_cursors: bool = False
    is_brief: bool = False  # whether work that is done on the spot keeps the GIL
    only_decides: bool = False  # whether it writes nothing, and is there to decline


def compile_kernel(kernel: Kernel, grain: int = 1, dynamic: bool = False) -> Callable[..., None]:
    """Return `launch(tasks, *arguments)`, which has the kernel do the tasks `range(tasks)`.

    Each thread gets one run of at least `grain` tasks, so fewer than twice as many are done on the
    spot. If `dynamic`, the threads instead keep taking `grain` tasks until none is left.
    """
    manner = Manner(dynamic, kernel.has_cursors, kernel.is_brief, kernel.only_decides)
    return launcher(load_kernel(str(kernel), kernel.target), grain, manner=manner)


def load_kernel(code: str, target: Target) -> compiler.Code:
    imports = {name: torch_symbol(name) for name in re.findall(r"@(Sleef\w+)", code)}
    return compiler.load(code, "kernel", target, imports)


class Settings(bytearray):
    """The `__self__` of a launcher, which keeps its kernel loaded."""

    code: compiler.Code
    grain_in_sequence: int
    manner: Manner

    def complete(self) -> None:
        """The kernel's address is zero until its first launch, which calls this."""
        struct.pack_into("q", self, 8 * _KERNEL, self.code.address)


def settings_of(kernel: Any) -> Settings | None:
    """None for a function that is not one of our launchers."""
    settings = getattr(kernel, "__self__", None)
    return settings if isinstance(settings, Settings) else None


def launcher(
    code: compiler.Code, grain: int = 1, grain_in_sequence: int = 0, *, manner: Manner
) -> Callable[..., None]:
    """`compile_kernel`, for a kernel that is loaded."""
    words = 0, grain, manner.is_dynamic, manner.has_cursors, manner.is_brief
    settings = Settings(struct.pack("5q", *words))
    settings.code, settings.manner = code, manner
    settings.grain_in_sequence = grain_in_sequence or grain
    launch: Callable[..., None] = _new_builtin(ctypes.addressof(_launcher()), settings, None)
    return launch


class _MethodDefinition(ctypes.Structure):
    _fields_ = [
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    ]


_new_builtin = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))


@functools.cache
def _launcher() -> _MethodDefinition:
    threaded = bool(openmp.functions())
    objects = {
        "tensor_type": torch.Tensor,
        "float_type": float,
        "none": None,
        "raise_for": raise_for,
        "complete": Settings.complete,
        "runtime_error": RuntimeError,
        "get_num_threads": torch.get_num_threads,
    }
    imports = {name: id(value) for name, value in objects.items()}
    imports["has_threads"] = ctypes.addressof(_has_threads)
    functions = [_launch(threaded), *([_work()] if threaded else [])]
    code = "\n".join([module_text(*functions), *(f"@{n} = external global i64" for n in imports)])
    imports["data_pointer"] = torch_internals.DATA_POINTER_FUNCTION
    imports |= openmp.functions()
    for name in functions[0].declarations:
        if name.startswith("Py"):
            imports[name] = ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0
    loaded = compiler.load(code, "launch", host_target(), imports)
    definition = _MethodDefinition(b"launch", loaded.address, _METH_FASTCALL, None)
    compiler.keep_forever((definition, loaded))
    return definition


def _symbol(function: Function, name: str, pointee: str = "i64") -> Value:
    return Value(function, "ptr", 1, f"@{name}", pointee)


def _launch(threaded: bool) -> Function:
    function = Function("launch", "ptr", ["ptr", "ptr", "i64"])
    settings, objects, count = function.parameters
    # Other threads may run meanwhile, so this comes before any tensor's address is taken.
    stored = function.call("PyByteArray_AsString", "ptr", settings).pointing_to("i64")
    with function.when(function.load(stored + _KERNEL).equals(0), is_rare=True):
        none = function.call("PyObject_CallOneArg", "ptr", _symbol(function, "complete"), settings)
        with function.when(none.equals(0)):
            function.finish(none)
        function.call("Py_DecRef", "void", none)
    words = function.room_for(count + (1 + HIDDEN_WORDS)) + HIDDEN_WORDS
    with function.loop(0, count) as position:
        _unpack(function, function.load(objects.pointing_to("ptr") + position), words + position)
    with function.when(function.call("PyErr_Occurred", "ptr").differs(0)):
        function.finish(function.constant(0, "ptr"))

    job = function.local("i64", _JOB_WORDS)
    for word in (_KERNEL, _GRAIN, _DYNAMIC):
        function.store(job + word, function.load(stored + word))
    tasks, zero = function.select(count > 0, function.load(words), 0), function.constant(0)
    fields = {_TASKS: tasks, _ARGUMENTS: words + 1, _NEXT_TASK: zero, _FAILED: zero}
    for word, value in fields.items():
        function.store(job + word, value)
    workers = function.select(function.load(stored + _HELPS).differs(0), tasks, 0)
    cursors = (
        function.room_for((function.maximum(workers, 0) + 2) * CURSOR_SPACING) + CURSOR_SPACING
    )
    with function.loop(0, workers) as worker:
        function.store(cursors + worker * CURSOR_SPACING, zero)
    function.store(words + (1 + CURSORS), cursors)
    function.store(words + (1 + SERIAL), function.constant(1))
    with function.when(tasks < function.load(job + _GRAIN) * 2) as otherwise:
        with function.when(function.load(stored + _IS_BRIEF).differs(0)) as may_be_long:
            _run(function, job, zero, tasks, zero)
            may_be_long()  # with one thread, a whole network is one task
            with _without_gil(function):
                _run(function, job, zero, tasks, zero)
        otherwise()
        _run_large(function, job, threaded)

    with function.when(function.load(job + _FAILED).differs(0)):
        status = function.call("PyLong_FromLongLong", "ptr", function.load(job + _FAILED))
        null = function.call("PyObject_CallOneArg", "ptr", _symbol(function, "raise_for"), status)
        function.call("Py_DecRef", "void", status)
        function.finish(null)
    function.call("Py_IncRef", "void", _symbol(function, "none"))
    function.finish(_symbol(function, "none"))
    return function


def _check_memory(function: Function, tensor: Value) -> None:
    """Sharding and offloading free a tensor's storage and leave its shape."""
    if words := torch_internals.tensor_words():
        inner = function.load(tensor.pointing_to("ptr") + words.implementation).pointing_to("i64")
        storage = function.load(inner.pointing_to("ptr") + words.storage).pointing_to("i64")
        is_empty = function.load(storage + words.storage_size).equals(0)
        with function.when(is_empty & (function.load(inner + words.elements) > 0), is_rare=True):
            message, text = function.local("i8", 64), b"a tensor's storage has been freed"
            function.store(message, function.constant(text.ljust(64, b"\0"), "i8"))
            function.call("PyErr_SetString", "void", _symbol(function, "runtime_error"), message)
            function.finish(function.constant(0, "ptr"))


def _unpack(function: Function, item: Value, word: Value) -> None:
    kind = function.load(item.pointing_to("ptr") + _TYPE_SLOT)
    tensor_type = _symbol(function, "tensor_type")
    with function.when(
        function.call("PyType_IsSubtype", "i32", kind, tensor_type).differs(0)
    ) as otherwise:
        function.store(word, function.call("data_pointer", "ptr", item))
        _check_memory(function, item)
        otherwise()
        with function.when(kind.equals(_symbol(function, "float_type"))) as not_a_float:
            function.store(word, function.call("PyFloat_AsDouble", "double", item))
            not_a_float()
            function.store(word, function.constant(0))
            with function.when(item.differs(_symbol(function, "none"))):
                function.store(word, function.call("PyLong_AsLongLong", "i64", item))


def _run_large(function: Function, job: Value, threaded: bool) -> None:
    # Asking torch also passes its thread count on to OpenMP, if this thread is new to it.
    answer = function.call("PyObject_CallNoArgs", "ptr", _symbol(function, "get_num_threads"))
    with function.when(answer.equals(0)):
        function.finish(answer)
    threads = function.call("PyLong_AsLongLong", "i64", answer)
    function.call("Py_DecRef", "void", answer)
    zero, has_threads = function.constant(0), _symbol(function, "has_threads")
    with (
        _without_gil(function),
        function.when((threads > 1) & function.load(has_threads).differs(0) & threaded) as alone,
    ):
        if threaded:
            openmp.fork(function, job, threads)
        alone()
        _run(function, job, zero, function.load(job + _TASKS), zero)


@contextlib.contextmanager
def _without_gil(function: Function) -> Iterator[None]:
    state = function.call("PyEval_SaveThread", "ptr")
    yield
    function.call("PyEval_RestoreThread", "void", state)


def _work() -> Function:
    function, job = openmp.new_worker()
    job = job.pointing_to("i64")
    tasks, grain = function.load(job + _TASKS), function.load(job + _GRAIN)
    thread, team = openmp.thread_and_team(function)
    with function.when(function.load(job + _DYNAMIC).differs(0)) as otherwise:
        with function.repeat() as leave_if:
            first = function.instruction(
                f"atomicrmw add {job + _NEXT_TASK}, {grain} monotonic", "i64"
            )
            leave_if(first >= tasks)
            _run(function, job, first, function.minimum(first + grain, tasks), thread)
        otherwise()
        team = function.minimum(team, tasks // grain)
        with function.when(thread < team):
            _run(function, job, tasks * thread // team, tasks * (thread + 1) // team, thread)
    return function


def _run(function: Function, job: Value, first: Value, last: Value, thread: Value) -> None:
    kernel, arguments = (
        function.load(job.pointing_to("ptr") + word) for word in (_KERNEL, _ARGUMENTS)
    )
    with function.when(first < last):
        failed = function.call(kernel, "i64", arguments, first, last, thread)
        with function.when(failed.differs(0)):
            function.store(job + _FAILED, failed)
