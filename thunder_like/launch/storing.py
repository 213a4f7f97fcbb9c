"""Plans as bytes, for the cache on disk. Reading them runs no code."""

import marshal
from collections.abc import Callable
from typing import Any

import torch

from thunder_like.ir import NumberProxy
from thunder_like.launch.plan import Buffer, Formula, Launch, Plan, as_formula


def plan_to_bytes(plan: Plan) -> bytes:
    """For a region's plan, whose kernels are named tuples of Python's own types."""
    numbers: dict[Buffer, int] = {}

    def encode(value: Any) -> Any:
        if isinstance(value, Buffer):
            return [numbers.setdefault(value, len(numbers))]
        if isinstance(value, NumberProxy | Formula):
            return as_formula(value).text
        return tuple(map(encode, value)) if isinstance(value, list | tuple) else value

    inputs = [x.text if isinstance(x, NumberProxy) else encode(x) for x in plan.inputs]
    launches = [(tuple(launch.kernel), encode(launch.arguments)) for launch in plan.launches]
    rest = encode((plan.results, [*plan.donors.items()]))
    buffers = [(encode(x.shape), encode(x.strides), str(x.dtype).split(".")[1]) for x in numbers]
    return marshal.dumps((buffers, tuple(inputs), launches, rest))


def plan_from_bytes(stored: bytes, make_kernel: Callable[[tuple[Any, ...]], Any]) -> Plan:
    layouts, inputs, launches, rest = marshal.loads(stored)
    formulas: dict[str, Formula] = {}  # equal numbers are one object, as proxies are

    def decode(value: Any) -> Any:
        if isinstance(value, list):
            return buffers[value[0]]
        if isinstance(value, str):
            return formulas.setdefault(value, Formula(value))
        return tuple(map(decode, value)) if isinstance(value, tuple) else value

    buffers = [Buffer(decode(a), decode(b), getattr(torch, dtype)) for a, b, dtype in layouts]
    launches = [Launch(make_kernel(kernel), decode(arguments)) for kernel, arguments in launches]
    results, donors = decode(rest)
    return Plan(launches, results, decode(inputs), donors=dict(donors))
