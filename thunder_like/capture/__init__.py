"""What makes the interpreter a tracer: guards, effects and torch calls.

The modules of `python` and `torch` are imported here because that registers their handlers.
"""

import importlib
import sys

from thunder_like.capture.guards.history import Handover, History, SharedHistory
from thunder_like.capture.guards.misses import Change, Miss, why_missed
from thunder_like.capture.handlers import handles, substitute
from thunder_like.capture.locations import Site, locate, site_of
from thunder_like.capture.python import containers, copying, operators, type_checks  # noqa: F401
from thunder_like.capture.segment import Break, BreakKind, Capture, capture, entry_frame
from thunder_like.capture.torch import (  # noqa: F401
    backward,
    checkpoints,
    control_flow,
    custom_functions,
    distributed,
    distributions,
    flex_attention,
    modes,
    modules,
    optimizers,
    overrides,
    transforms,
)
from thunder_like.capture.tracer import frame_key, slots

# Last, since its handlers go before the others. Torch has imported NumPy if that is installed.
if sys.modules.get("numpy"):
    importlib.import_module(f"{__name__}.numpy")

__all__ = [
    "Break",
    "BreakKind",
    "Capture",
    "Change",
    "Handover",
    "History",
    "Miss",
    "SharedHistory",
    "Site",
    "capture",
    "entry_frame",
    "frame_key",
    "handles",
    "locate",
    "site_of",
    "slots",
    "substitute",
    "why_missed",
]
