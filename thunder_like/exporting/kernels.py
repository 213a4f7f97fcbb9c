"""Adds the kernels that a file's traces need on this machine, so that loading need not make them.

A new process finds them by loading the file and calling it. This one would not ask the cache for
the kernels that it already holds.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import subprocess
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from thunder_like.exporting import archive, constants, tensors
from thunder_like.exporting.loading import LoadedProgram, load
from thunder_like.exporting.signature import Argument, Signature
from thunder_like.exporting.sizes import LEAST_SYMBOLIC
from thunder_like.ir import NumberProxy, Tag
from thunder_like.ir.proxies import tensors_in
from thunder_like.ir.trace import evaluator
from thunder_like.launch import cache

_SCALES = [2.0**power for power in range(-4, 8)]
_MOST_BYTES = 256 << 20  # in all the tensors of a call that is larger than the example
_COMMAND = "import sys, thunder_like.exporting.kernels as kernels; kernels.main(*sys.argv[1:])"


def add_to(path: Path) -> None:
    """The file is complete without them, so a failure is only a warning."""
    if getattr(sys, "frozen", False):
        return  # the executable is an application, and no Python
    before = path.stat().st_size
    package_folder = str(Path(__file__).parents[2])
    # Threads that spin while they wait make this several times slower on a busy machine.
    environment = (
        {"OMP_WAIT_POLICY": "passive"}
        | os.environ
        | {"PYTHONPATH": os.pathsep.join([package_folder, *map(str, sys.path)])}
    )
    command = [sys.executable, "-P", "-c", _COMMAND, str(path), str(torch.get_num_threads())]
    try:
        subprocess.run(command, env=environment, capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        output = getattr(error, "stderr", b"").decode(errors="replace").strip()
        cause = output.rpartition("\n")[2] or error
        if path.stat().st_size != before:
            raise OSError(f"the kernels could not be written: {cause}") from None
        warnings.warn(f"the file has no kernels, so `load` will make them: {cause}", stacklevel=3)


def main(path: str, threads: str) -> None:
    torch.set_num_threads(int(threads))
    with open(path, "rb") as file:
        manifest = archive.Reader(file, path).manifest
    torch.set_default_dtype(constants.dtype_named(manifest["default_dtype"]))
    program = load(path)
    arguments = Signature.decode(manifest["signature"]).arguments
    is_on_host = all(x.device.type == "cpu" for x in arguments if x.device)
    with cache.recording() as entries, torch.no_grad():
        for variant in manifest["variants"] if is_on_host else ():  # a GPU's are not in our cache
            program._jit_compiler.reset()  # each variant has its own copy of the packed weights
            gc.collect()
            _exercise(program, variant, arguments)
    stored = {
        key: torch.frombuffer(bytearray(data), dtype=torch.uint8)
        for key, data in sorted(entries.items())
        if data
    }
    with (
        archive.appending(Path(path)) as members,
        archive.new_member(members, archive.KERNELS) as member,
    ):
        tensors.write(member, stored)


def _exercise(program: LoadedProgram, variant: dict[str, Any], arguments: list[Argument]) -> None:
    """Some kernels are chosen by the sizes of a call, so it is made at several scales."""
    hints = {name: constants.decode(hint) for name, hint in variant["hints"].items()}

    def leaves(scale: float, make: Callable[..., torch.Tensor]) -> list[Any]:
        def scaled(size: int | str) -> int:
            return size if type(size) is int else max(round(hints[size] * scale), LEAST_SYMBOLIC)

        return [
            make(list(map(scaled, shape)), dtype=x.dtype) if x.device else hints[shape]
            for x, shape in zip(arguments, variant["shapes"], strict=True)
        ]

    shapes_only = functools.partial(torch.empty, device="meta")
    segment = program.compile(leaves(1, shapes_only))
    trace = segment.compilation.stages[0]
    made = [x for line in trace.lines if not line.has(Tag.VIEW) for x in line.outputs]
    varying = sum(
        x.numel * x.dtype.itemsize for x in (*tensors_in(trace.inputs), *made) if x.variables
    )
    count_bytes = evaluator([x for x in trace.inputs if isinstance(x, NumberProxy)], varying)
    seen = set()
    for scale in _SCALES:
        variables = segment.prologue(*leaves(scale, shapes_only))
        if variables is None or variables in seen:
            continue
        seen.add(variables)
        if scale <= 1 or count_bytes(*variables) <= _MOST_BYTES:
            # The program may well reject values that are made up.
            with contextlib.suppress(ArithmeticError, IndexError, RuntimeError, ValueError):
                segment.call(leaves(scale, _made_up), variables)


def _made_up(shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    """Zero is a valid index, and a true mask hides nothing."""
    if dtype.is_floating_point or dtype.is_complex:
        return torch.randn(shape).to(dtype)
    return torch.full(shape, dtype == torch.bool, dtype=dtype)
