"""The processor that code is generated for."""

import functools
from dataclasses import dataclass

from thunder_like import torch_internals


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: frozenset[str]  # by LLVM's names, such as "avx2" and "avx512bf16"
    vector_bytes: int
    absent: frozenset[str] = frozenset()  # what `cpu` implies, but this machine does not have

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_windows(self) -> bool:
        return "windows" in self.triple

    @property
    def registers(self) -> int:
        """How many vector registers there are."""
        return 16 if self.is_x86 and "avx512f" not in self.features else 32

    @property
    def has_fma(self) -> bool:
        return not self.is_x86 or "fma" in self.features

    def lanes(self, itemsize: int = 4) -> int:
        return self.vector_bytes // itemsize

    @functools.cached_property
    def feature_text(self) -> str:
        present = [f"+{name}" for name in sorted(self.features)]
        return ",".join(present + [f"-{name}" for name in sorted(self.absent)])


@functools.cache
def host_target() -> Target:
    from llvmlite import binding

    try:
        known = dict(binding.get_host_cpu_features())
    except RuntimeError:  # some systems do not say, and then the processor's name must do
        known = {}
    triple, cpu = binding.get_process_triple(), binding.get_host_cpu_name()
    if triple.startswith("aarch64") and "linux" in triple:
        # LLVM never reports the first. It takes the second from the processor's name, even where
        # the system has switched it off.
        known = {"bf16": torch_internals.arm_has_bfloat16(), "sve": False} | known
    if "windows" in triple:
        triple += "-elf"  # RuntimeDyld gives COFF's data wrong addresses, and may abort on it
    features = frozenset(name for name, present in known.items() if present)
    vector_bytes = 64 if "avx512bw" in features else 32 if "avx2" in features else 16
    return Target(triple, cpu, features, vector_bytes, frozenset(known) - features)
