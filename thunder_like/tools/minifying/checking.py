"""Compares a jitted program with eager. The search and the scripts that it writes both use this."""

import contextlib
import functools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from thunder_like.ir.proxies import map_leaves
from thunder_like.ir.strides import last_offset
from thunder_like.jitting import jit
from thunder_like.ops.structure import copy_span

_EAGER_ERRORS = 10  # how much further from float64 than eager a result may be

Program = Callable[..., Sequence[torch.Tensor]]
Results = dict[str, torch.Tensor | None]


class WrongResult(AssertionError):
    """The jitted program does not give what eager gives."""


class EagerError(RuntimeError):
    """The program raises without `jit`, so it shows nothing."""


def scattered(shape: Sequence[int], dtype: torch.dtype, seed: int) -> torch.Tensor:
    """Values that are normally distributed, and the same on every run."""
    wide = torch.complex128 if dtype.is_complex else torch.float64
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(tuple(shape), dtype=wide, generator=generator).to(dtype)


def filled(values: torch.Tensor, strides: Sequence[int], device: Any = "cpu") -> torch.Tensor:
    """The values in the given layout, which may leave gaps or repeat elements."""
    span = 1 + last_offset(values.shape, strides)
    span *= bool(values.numel())
    places = torch.arange(span).as_strided(values.shape, tuple(strides))
    memory = torch.zeros(span, dtype=values.dtype).index_put_((places,), values.cpu())
    return memory.to(device).as_strided(values.shape, tuple(strides))


def check(
    program: Program, inputs: Sequence[torch.Tensor], tolerance: float, **options: Any
) -> None:
    """Raise unless two calls of `jit(program, **options)` agree with eager, gradients included."""
    try:
        expected = _run(program, inputs)
    except Exception as error:
        raise EagerError(f"the program raises in eager too: {error}") from error
    jitted = jit(program, **options)
    rounding = _Rounding(program, inputs)
    for _ in range(2):
        with _faults_raising():
            results = _run(jitted, inputs)
        for name, wanted in expected.items():
            difference = _difference(results[name], wanted, tolerance)
            if difference and not rounding.explains(name, results[name], wanted):
                raise WrongResult(f"{name} {difference}")


@contextlib.contextmanager
def _faults_raising() -> Iterator[None]:
    """Falling back would hide what is being looked for."""
    before = os.environ.get("THUNDER_LIKE_STRICT")
    os.environ["THUNDER_LIKE_STRICT"] = "1"
    try:
        yield
    finally:
        if before is None:
            del os.environ["THUNDER_LIKE_STRICT"]
        else:
            os.environ["THUNDER_LIKE_STRICT"] = before


def _run(program: Program, originals: Sequence[torch.Tensor]) -> Results:
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
        inputs = [_like(x, copy_span(x.detach())) for x in originals]
        outputs = program(*inputs)
        results: Results = {f"result {n}": x.detach().clone() for n, x in enumerate(outputs)}
        results |= {f"input {n}, afterwards,": x.detach() for n, x in enumerate(inputs)}
        ends = [x for x in outputs if x.requires_grad]
        leaves = {n: x for n, x in enumerate(inputs) if originals[n].requires_grad}
        gradients: Sequence[Any] = [None] * len(leaves)
        if ends and leaves:
            # In bfloat16 first, so that every precision gets the same cotangents.
            given = [scattered(x.shape, torch.bfloat16, n).to(x) for n, x in enumerate(ends)]
            gradients = torch.autograd.grad(ends, [*leaves.values()], given, allow_unused=True)
        names = [f"the gradient of input {n}" for n in leaves]
        return results | dict(zip(names, gradients, strict=True))


def _like(original: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    if isinstance(original, torch.nn.Parameter):
        return torch.nn.Parameter(values, original.requires_grad)
    return values.requires_grad_(original.requires_grad)


class _Widening(torch.overrides.TorchFunctionMode):
    """Makes a program that names its dtypes, as one captured under autocast does, use float64."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = map_leaves(
            lambda x: torch.float64 if isinstance(x, torch.dtype) and x.is_floating_point else x,
            (args, kwargs or {}),
        )
        return function(*args, **kwargs)


class _Rounding:
    """Tells whether a difference is no more than eager itself shows."""

    def __init__(self, program: Program, inputs: Sequence[torch.Tensor]) -> None:
        self._program, self._inputs = program, inputs

    def explains(self, name: str, actual: Any, expected: Any) -> bool:
        exact = self._exact.get(name)
        if exact is None or _kind(actual) != _kind(expected) or not exact.is_floating_point():
            return False

        def error(x: Any) -> float:
            return float((x.double() - exact).norm())

        if error(actual) <= _EAGER_ERRORS * error(expected) < math.inf:
            return True
        others = [results[name] for results in self._nudged if results.get(name) is not None]
        return any(error(actual) <= 2 * error(other) < math.inf for other in others)

    @functools.cached_property
    def _exact(self) -> Results:
        return self._run_changed(self._in_float64, torch.Tensor.double)

    @functools.cached_property
    def _nudged(self) -> list[Results]:
        """The gradient of a ReLU or a maximum jumps when its operand rounds the other way.

        These runs move the inputs by a few millionths, but keep round values and ties as they are.
        """
        return [
            self._run_changed(self._program, lambda x, by=by: x + (x - x.bfloat16()) * by)
            for by in (2**-8, -(2**-8))
        ]

    def _in_float64(self, *inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        with _Widening():
            return self._program(*inputs)

    def _run_changed(self, program: Program, change: Callable[..., torch.Tensor]) -> Results:
        inputs = [
            _like(x, filled(change(x.detach()), x.stride(), x.device))
            if x.is_floating_point()
            else x
            for x in self._inputs
        ]
        try:
            return _run(program, inputs)
        except RuntimeError:  # such as an operator that has no kernel for float64
            return {}


def _difference(actual: Any, expected: Any, tolerance: float) -> str | None:
    if _kind(actual) != _kind(expected):
        return f"is {_kind(actual)}, and in eager {_kind(expected)}"
    if actual is None or not actual.numel():
        return None
    if expected.is_floating_point() or expected.is_complex():
        # Sums cancel, so a small element is judged by the size of a typical one.
        typical = float(expected.abs().double().nan_to_num(0, 0).mean())
        wrong = ~torch.isclose(actual, expected, tolerance, tolerance * typical, equal_nan=True)
    else:
        wrong = actual != expected
    if not wrong.any():
        return None
    first = tuple(wrong.nonzero()[0].tolist())
    return (
        f"differs in {int(wrong.sum())} of {wrong.numel()} elements: at {list(first)} it is "
        f"{actual[first].item()}, and in eager {expected[first].item()}"
    )


def _kind(x: torch.Tensor | None) -> str:
    return "None" if x is None else f"{x.dtype}{list(x.shape)}"
