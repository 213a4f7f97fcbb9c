"""What makes the interpreter a tracer: sources, guards, effects and torch calls."""

# Importing these registers their handlers.
from thunder_like.capture import (  # noqa: F401
    autograd,
    containers,
    copying,
    distributed,
    modules,
    operators,
    optimizers,
    type_checks,
)
from thunder_like.capture.handlers import handles, substitute
from thunder_like.capture.history import Handover, History, SharedHistory
from thunder_like.capture.locations import Site, locate, site_of
from thunder_like.capture.misses import Change, Miss, why_missed
from thunder_like.capture.segment import Break, BreakKind, Capture, capture, entry_frame
from thunder_like.capture.tracer import frame_key, slots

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
