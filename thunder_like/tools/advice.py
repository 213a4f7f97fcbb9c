"""The way out of each kind of break, recompilation and native run."""

import ast
import itertools
import linecache
from pathlib import PurePath

from thunder_like.capture import Break, Change, Miss
from thunder_like.ir import Location, Obstacle

_REPORT = "`minify(f, *args)` may write a script that shows the fault. Please report it."
FOR_FALLBACK = f"The next executor runs these lines. {_REPORT}"
FOR_NO_GRAPH = "The code is still compiled, and its kernels are launched one by one."

_OBSTACLES = {
    Obstacle.OTHER: "One step runs natively. Move it out of the jitted call if that is too slow.",
    Obstacle.TRUTH: "Keep the answer as a tensor, and select with `torch.where`.",
    Obstacle.VALUE: "Keep the value as a tensor, or return it and read it after the call.",
    Obstacle.SHAPE: "Keep the size fixed: use `torch.where` or `masked_fill`, or pad to a length.",
    Obstacle.UNEXPECTED: (
        "Nothing is lost if this is rare. If it is not, the line becomes a break, unless "
        "`fullgraph=True`."
    ),
    Obstacle.REAL_TENSOR: "Do this before or after the jitted call.",
    Obstacle.UNUSUAL_TENSOR: "Pass a plain, dense tensor, or jit the parts that get one.",
    Obstacle.SHARED_MEMORY: "Clone the tensor before writing to it.",
    Obstacle.NUMPY: "Use the torch function that does the same.",
    Obstacle.BACKWARD: "Nothing is lost: the backward is compiled all the same.",
    Obstacle.OUTPUT: "Return the values, and show them after the call.",
    Obstacle.SYSTEM: "Do this before the call, and pass in any value that it gives.",
    Obstacle.NATIVE_CODE: (
        "Call it outside and pass its result in. A function of tensors can also be registered "
        "with `torch.library.custom_op`, with a fake kernel."
    ),
    Obstacle.ASKED_FOR: "It is marked with `torch.compiler.disable`. Remove that to compile it.",
    Obstacle.WHOLE_FUNCTION: "All that it calls runs natively too. Jit those functions or modules.",
    Obstacle.CLASS: "Define the class outside the jitted function.",
    Obstacle.RAISES: "Check whether this line raises without `jit` too. If not, please report it.",
    Obstacle.LONG_TRACE: "Jit the body of the loop, and leave the loop outside.",
    Obstacle.BUSY_PYTHON: "Nothing is lost: CPython runs such code faster than a tracer would.",
    Obstacle.KEEPS_CHANGING: (
        "Stop that value from changing: see the recompilations. If it takes only a few more "
        "values, raise `max_compilations`."
    ),
    Obstacle.RESTLESS: (
        "Only this step is native, so that compiling ends. With `fullgraph=True` each value is "
        "compiled instead."
    ),
    Obstacle.MODE: "Make the call outside that mode or transform.",
    Obstacle.SWITCHED_OFF: "Undo that to compile.",
    Obstacle.PYTHON_VERSION: "Use a version of Python that the README lists.",
    Obstacle.TORCH_VERSION: "Use a newer thunder_like, or an older torch.",
    Obstacle.FAULT: f"This is a fault of the compiler. {_REPORT}",
}
# For a line that needs a tensor's values, by what the line does with them.
_CHECK = "Make this check outside the jitted call, or only in some calls."
_LOOP = "Each round is compiled, and only the test is native. A fixed count of rounds has no break."
_BRANCH = "Select with `torch.where`, or branch on a Python value or a size."
_SHOWING = {"print", "debug", "info", "warning", "warn", "error", "write", "add_scalar"}
_NEEDING_AN_EDIT = {
    Obstacle.OTHER, Obstacle.TRUTH, Obstacle.VALUE, Obstacle.SHAPE, Obstacle.REAL_TENSOR,
    Obstacle.NUMPY, Obstacle.OUTPUT, Obstacle.SYSTEM, Obstacle.NATIVE_CODE, Obstacle.ASKED_FOR,
    Obstacle.CLASS,
}  # fmt: skip

_CHANGES = {
    Change.OTHER: "Both versions are kept. If it takes many values, use it outside the call.",
    Change.MODE: "Expected once for each mode; both versions are kept.",
    Change.TYPE: "Each type, dtype, device and rank is compiled once. Convert it to keep to one.",
    Change.SIZE: "The size is symbolic from now on. `mark_dynamic` saves this compilation.",
    Change.SMALL_SIZE: "Sizes of 0 and 1 are compiled apart from larger ones; all are kept.",
    Change.STRIDE: "Give it the same layout on every call, for example with `.contiguous()`.",
    Change.SCALAR: "It is symbolic from now on, so other values normally compile nothing.",
    Change.CONDITION: "Each side of the condition is compiled once; both are kept.",
    Change.CONSTANT: "This line needs it as a constant, so each value is compiled. Keep to a few.",
    Change.LENGTH: "It is read whole, so each set of members is compiled. Keep to a few.",
    Change.ARGUMENTS: "Each way of passing arguments is compiled once. Keep to one.",
    Change.OBJECT: "Make it once, before the first call, and reuse it.",
    Change.WEIGHT: "Leave out `freeze=True` for as long as the weights change.",
}
_STATIC = "`dynamic=False` compiles each value. Leave it out to let this one be symbolic."


def for_miss(miss: Miss, dynamic: bool | None) -> str:
    if dynamic is False and miss.change in (Change.SIZE, Change.SCALAR):
        return _STATIC
    return _CHANGES[miss.change]


def for_break(stop: Break) -> str:
    advice = _OBSTACLES[stop.obstacle]
    if stop.location is None:
        return advice
    if stop.obstacle in (Obstacle.TRUTH, Obstacle.VALUE, Obstacle.OTHER):
        statement = _statement(stop.location)
        if _shows_something(statement):
            advice = _OBSTACLES[Obstacle.OUTPUT]
        elif stop.obstacle is not Obstacle.OTHER:
            advice = _for_test(statement) or advice
    package = _package(stop.location)
    if package and stop.obstacle in _NEEDING_AN_EDIT:
        return f"This line belongs to {package}, which may have a setting that avoids it."
    return advice


def _shows_something(statement: ast.stmt | None) -> bool:
    match statement:
        case ast.Expr(ast.Call(ast.Name(name) | ast.Attribute(attr=name))):
            return name in _SHOWING
    return False


def _for_test(statement: ast.stmt | None) -> str | None:
    match statement:
        case ast.Assert() | ast.If(body=[*_, ast.Raise()]):
            return _CHECK
        case ast.While() | ast.If(body=[*_, ast.Break()]):
            return _LOOP
        case ast.If():
            return _BRANCH
    return None


def _statement(location: Location) -> ast.stmt | None:
    """The innermost one that covers a line."""
    try:
        tree = ast.parse("".join(linecache.getlines(location.file)))
    except (SyntaxError, ValueError):
        return None
    covering = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.stmt) and node.lineno <= location.line <= (node.end_lineno or 0)
    ]
    return max(covering, key=lambda node: node.lineno, default=None)


def _package(location: Location) -> str | None:
    """The installed package that a line is in. Users cannot be asked to edit that."""
    parts = PurePath(location.file).parts
    for folder, package in itertools.pairwise(parts):
        if folder in ("site-packages", "dist-packages"):
            return package.removesuffix(".py")
    return None
