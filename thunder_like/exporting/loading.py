"""`load`, and the callable that it returns."""

from __future__ import annotations

import os
import stat
from typing import Any

import torch

from thunder_like import torch_internals
from thunder_like.capture import handles
from thunder_like.exporting import archive, constants, tensors, traces
from thunder_like.exporting.compiling import Compiled, Contents
from thunder_like.exporting.errors import decoding, refusal
from thunder_like.exporting.signature import Signature
from thunder_like.exporting.sizes import Sizes
from thunder_like.ir import Unsupported
from thunder_like.ir.symbols import printable
from thunder_like.launch import cache
from thunder_like.runtime.compiler import Compiler
from thunder_like.runtime.lock import compiler_lock
from thunder_like.runtime.segments import Options


def load(path: str | os.PathLike[str]) -> LoadedProgram:
    """Read a file that `export` wrote. It may hold machine code: trust it as you would a library.

    Raises:
        ExportError: The file is truncated, altered, of a newer format or of another kind.
    """
    name = os.fspath(path)
    if not stat.S_ISREG(os.stat(name).st_mode):
        raise refusal(name, "it is a folder or a device, and not a file")
    with open(name, "rb") as file, decoding(name), torch_internals.compiler_context():
        return LoadedProgram(archive.Reader(file, name))


class LoadedProgram:
    """Each stored trace is compiled when a call first needs it."""

    def __init__(self, reader: archive.Reader) -> None:
        manifest = reader.manifest
        _require_operators(reader)
        self.__qualname__ = printable(manifest["name"])
        self._default_dtype = constants.dtype_named(manifest["default_dtype"])
        self._signature = signature = Signature.decode(manifest["signature"])
        self._sizes = [Sizes(variant, signature.arguments) for variant in manifest["variants"]]
        self._prologues = [sizes.prologue() for sizes in self._sizes]
        self._contents = Contents(
            reader.name,
            signature.arguments,
            manifest["variants"],
            [reader.json_bytes(archive.trace_member(i)) for i in range(len(self._sizes))],
            _read_weights(reader),
            frozenset(manifest["state"]),
        )
        entries = tensors.read(*reader.seek(archive.KERNELS)) if reader.has(archive.KERNELS) else {}
        # The kernel cache looks in it for as long as it is alive.
        self._kernels = cache.Overlay({k: bytes(tensors.memory_of(x)) for k, x in entries.items()})
        # It compiles nothing. It keeps the segments and the counts where `explain` looks for them.
        self._jit_compiler = Compiler(Options(freeze=True))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # or it would trace our compiler
            return torch.compiler.disable(self._call)(args, kwargs)
        return self._call(args, kwargs)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        compiler, leaves = self._jit_compiler, self._signature.leaves(args, kwargs)
        was_enabled = torch.is_grad_enabled()
        torch_internals.set_grad_enabled(False)
        try:
            segment: Any
            for segment in compiler.entry.segments:
                if segment.modes.check() and (numbers := segment.prologue(*leaves)) is not None:
                    break
            else:
                segment = self.compile(leaves)
                numbers = segment.prologue(*leaves)
            compiler.calls += 1
            compiler.latest = segment.alone
            return segment.call(leaves, numbers)
        finally:
            torch_internals.set_grad_enabled(was_enabled)

    def compile(self, leaves: list[Any]) -> Compiled:
        """Add a segment that fits these, or raise if no variant does."""
        if (dtype := torch.get_default_dtype()) != self._default_dtype:
            raise TypeError(f"the default dtype is {dtype}, but {self._default_dtype} was expected")
        fitting = (i for i, x in enumerate(self._prologues) if x.function(*leaves) is not None)
        if (index := next(fitting, None)) is None:
            nearest = min(self._sizes, key=lambda sizes: sizes.distance(leaves))
            raise ValueError(nearest.complaints(leaves)[0])
        with compiler_lock.held():
            # The stored kernels were made for the stored hints. But the passes may assume more of
            # the sizes than the trace does, and then need those of this call.
            segment = Compiled(self._contents, index)
            if segment.prologue(*leaves) is None:
                segment = Compiled(self._contents, index, leaves)
            self._jit_compiler.misses += 1
            self._jit_compiler.entry.segments.append(segment)
        return segment

    def __reduce__(self) -> Any:
        raise TypeError("a loaded program cannot be pickled or copied: load its file again")

    def __repr__(self) -> str:
        return f"<exported {self.__qualname__}{self._signature}>"


@handles(LoadedProgram.__call__)
def _run_natively(tracer: Any, /, *args: Any, **kwargs: Any) -> Any:
    raise Unsupported("a loaded program is called, which is compiled already")


def _require_operators(reader: archive.Reader) -> None:
    if missing := [x for x in reader.manifest["operators"] if traces.symbol_named(x) is None]:
        cause = f"it needs the operator {missing[0]}, which is unknown here"
        versions = f"torch {reader.manifest['torch']}, and this is {torch.__version__}"
        raise refusal(reader.name, f"{cause}. It was exported with {versions}")


def _read_weights(reader: archive.Reader) -> dict[str, torch.Tensor]:
    weights = tensors.read(*reader.seek(archive.WEIGHTS))
    for name, device in reader.manifest["devices"].items():
        try:
            weights[name] = weights[name].to(torch.device(device))
        except (AssertionError, RuntimeError) as error:  # the first, from a build without CUDA
            raise refusal(reader.name, f"it needs the device {device}: {error}") from None
    return weights
