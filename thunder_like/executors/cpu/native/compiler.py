"""Compiles LLVM IR to machine code and loads it into this process."""

import ctypes
import functools
import os
import sys
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from thunder_like.executors.cpu.native import cache
from thunder_like.executors.cpu.native.target import Target, host_target

# Holding this across a fork keeps the child from inheriting LLVM in the middle of a job.
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )

_loaded: dict[str, list[int]] = {}


def load(
    code: str, names: Sequence[str], target: Target, imports: Mapping[str, int] | None = None
) -> list[int]:
    """The addresses of `names` in a module, which stays loaded for good.

    It may call the C library and `imports`.
    """
    llvm = _llvm()
    key = cache.key_for(code, str(llvm.llvm_version_info), *_description(target))
    with _lock:
        if key not in _loaded:
            image = cache.read(key)
            if image is None:
                image = compile_object(code, target)
                cache.write(key, image)
            _loaded[key] = _link(key, image, names, imports or {})
        return _loaded[key]


def compile_object(code: str, target: Target) -> bytes:
    with _lock:
        return bytes(_machine(target).emit_object(_optimized(code, target)))


def keep_forever(value: Any) -> None:
    """Tensors can outlive every module, and freeing them still needs the pool's code and memory."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def _description(target: Target) -> tuple[str, str, str]:
    return target.triple, target.cpu, target.feature_text


def _optimized(code: str, target: Target) -> Any:
    """The code comes vectorised and unrolled, so all it needs is its variables in registers."""
    llvm, machine = _llvm(), _machine(target)
    module = llvm.parse_assembly(code, llvm.create_context())
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_dead_code_elimination_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(0)))
    return module


def _link(key: str, image: bytes, names: Sequence[str], imports: Mapping[str, int]) -> list[int]:
    builder = _llvm().JITLibraryBuilder().add_object_img(image).add_current_process()
    for name, address in imports.items():
        builder.import_symbol(name, address)
    for name in names:
        builder.export_symbol(name)
    library = builder.link(_linker(), key)
    keep_forever(library)
    return [library[name] for name in names]


@functools.cache
def _llvm() -> Any:
    from llvmlite import binding

    with _lock:
        binding.initialize_all_targets()
        binding.initialize_all_asmprinters()
    return binding


@functools.cache
def _machine(target: Target) -> Any:
    triple, cpu, features = _description(target)
    backend = _llvm().Target.from_triple(triple)
    return backend.create_target_machine(cpu, features, opt=1, reloc="pic", codemodel="small")


@functools.cache
def _linker() -> Any:
    machine = _machine(host_target())
    linker = _llvm().create_lljit_compiler(machine, use_jit_link=sys.platform != "win32")
    keep_forever(linker)
    return linker
