"""Adds the kernels that a file's traces need on this machine, so that loading need not make them.

A new process finds them by loading the file and calling it. This one would not ask the cache for
the kernels that it already holds.
"""

from __future__ import annotations

import contextlib
import gc
import os
import subprocess
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from thunder_like.exporting import archive, constants, tensors
from thunder_like.exporting.loading import load
from thunder_like.exporting.signature import Signature
from thunder_like.launch import cache

_COMMAND = "import sys, thunder_like.exporting.kernels as kernels; kernels.main(*sys.argv[1:])"


def add_to(path: Path) -> None:
    """The file is complete without them, so a failure is only a warning."""
    if getattr(sys, "frozen", False):
        return  # the executable is an application, and no Python
    before = path.stat().st_size
    package_folder = str(Path(__file__).parents[2])
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([package_folder, *map(str, sys.path)])
    }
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
    with cache.recording() as entries, torch.no_grad():
        for leaves in _calls(manifest):
            program._jit_compiler.reset()  # each variant has its own copy of the packed weights
            gc.collect()
            program.compile(leaves)
            # Some kernels are made by the first call. The program may reject its made-up values.
            with contextlib.suppress(ArithmeticError, IndexError, RuntimeError, ValueError):
                program.run(leaves)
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


def _calls(manifest: dict[str, Any]) -> Iterator[list[Any]]:
    arguments = Signature.decode(manifest["signature"]).arguments
    if any(x.device and x.device.type != "cpu" for x in arguments):
        return  # only the CPU's kernels are in our cache
    for variant in manifest["variants"]:
        hints = {name: constants.decode(hint) for name, hint in variant["hints"].items()}
        yield [
            _made_up([hints.get(size, size) for size in shape], x.dtype)
            if x.device
            else hints[shape]
            for x, shape in zip(arguments, variant["shapes"], strict=True)
        ]


def _made_up(shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    """Zero is a valid index, and a true mask hides nothing."""
    if dtype.is_floating_point or dtype.is_complex:
        return torch.randn(shape).to(dtype)
    return torch.full(shape, dtype == torch.bool, dtype=dtype)
