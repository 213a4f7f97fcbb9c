"""What the runner asks of a child process, and the row that comes back."""

import re
from dataclasses import dataclass
from pathlib import Path

from benchmarks.models.settings import Settings


@dataclass(frozen=True)
class Job:
    suite: str
    model: str
    settings: Settings
    backend: str
    training: bool
    precision: str
    dynamic: bool
    processes: int  # more than one for DDP
    threads: int | None
    executors: tuple[str, ...] | None
    freeze: bool
    repeats: int
    warm_cache: bool
    torchbench: Path | None

    @property
    def mode(self) -> str:
        return "training" if self.training else "inference"

    @property
    def skip_reason(self) -> str | None:
        conditions = {"always", self.mode, self.precision, self.backend}
        conditions |= {"dynamic"} if self.dynamic else set()
        conditions |= {"multiprocess"} if self.processes > 1 else set()
        reasons = (str(why) for when, why in self.settings.skip.items() if when in conditions)
        return next(reasons, None)

    @property
    def file_stem(self) -> str:
        name = re.sub(r"[^\w.-]", "_", self.model)  # timm's names can hold `/` and `:`
        return f"{name}_{self.mode}_{self.precision}"


@dataclass
class Row:
    """A line of the CSV file. What a run does not measure is left empty."""

    suite: str
    model: str
    mode: str
    precision: str
    backend: str
    status: str
    batch_size: int | None = None
    segments: int | None = None
    reference: str = ""
    error: float | None = None
    eager_error: float | None = None
    tolerance_needed: float | None = None
    tolerance: float | None = None
    draws: int | None = None
    speedup: float | None = None
    step_ms: float | None = None
    eager_step_ms: float | None = None
    compile_seconds: float | None = None
    peak_megabytes: float | None = None
    detail: str = ""
    reproducer: str = ""
