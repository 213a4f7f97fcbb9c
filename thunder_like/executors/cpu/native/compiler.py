"""Compiles LLVM IR to machine code and loads it into this process."""

import ctypes
import functools
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from thunder_like.executors.cpu.native import background
from thunder_like.executors.cpu.native.target import Target, host_target
from thunder_like.launch import cache

# Holding this across a fork keeps the child from inheriting LLVM in the middle of a job.
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


class Code:
    """A function in machine code, which stays loaded while this object lives."""

    def __init__(self, make: Callable[[], Any], name: str) -> None:
        self._make, self._name = make, name
        self._library: Any = None  # `keep_forever` must hold it too, when the finalizers are gone

    @property
    def address(self) -> int:
        """Reading it waits until the code is compiled and linked."""
        if self._library is None:
            with _lock:
                if self._library is None:
                    self._library = self._make()
                    del self._make
                    weakref.finalize(self, _unload, self._library).atexit = False
        return int(self._library[self._name])


_loaded: weakref.WeakValueDictionary[str, Code] = weakref.WeakValueDictionary()
_unused: list[Any] = []
# The linker never takes a name twice, not even that of a library whose loading was interrupted.
_library_numbers = itertools.count()


def load(text: str, name: str, target: Target, imports: Mapping[str, int] | None = None) -> Code:
    """The function `name` of a module, which may call the C library and `imports`.

    It may not be ready yet, and any error comes from asking for its address.
    """
    key = cache.key_for(text, str(_llvm().llvm_version_info), *_description(target))
    if (code := _loaded.get(key)) is None:
        stored = cache.read(key)

        def image() -> bytes:
            nonlocal stored
            with _lock:
                if stored is None:
                    cache.write(key, stored := compile_object(text, target))
                return stored

        code = _loaded[key] = Code(lambda: _link(image(), name, imports or {}), name)
        if stored is None:
            background.begin(image)  # that thread must not hold `code`, or it would stay loaded
    return code


def _unload(library: Any) -> None:
    """The collector may call this anywhere, so it must not wait. The next call catches up."""
    _unused.append(library)
    if _lock.acquire(blocking=False):
        try:
            while _unused:
                _unused.pop().close()
        finally:
            _lock.release()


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


def _link(image: bytes, name: str, imports: Mapping[str, int]) -> Any:
    builder = _llvm().JITLibraryBuilder().add_object_img(image).add_current_process()
    for imported, address in imports.items():
        builder.import_symbol(imported, address)
    return builder.export_symbol(name).link(_linker(), f"library{next(_library_numbers)}")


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
    # The linker for Windows may put code, constants and imports any distance apart.
    reloc, model = ("static", "large") if target.is_windows else ("pic", "small")
    return backend.create_target_machine(cpu, features, opt=1, reloc=reloc, codemodel=model)


@functools.cache
def _linker() -> Any:
    """llvmlite has JITLink everywhere but on Windows, where the older RuntimeDyld links."""
    target = host_target()
    linker = _llvm().create_lljit_compiler(_machine(target), use_jit_link=not target.is_windows)
    keep_forever(linker)
    return linker
