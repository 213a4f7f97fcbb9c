"""What makes every jitted object run as the original would."""

import os
import sys
from typing import Any

import torch

from thunder_like import torch_internals
from thunder_like.capture import substitute

ANOTHER_TRACER = "another tracer is following the call"
_VARIABLE = "THUNDER_LIKE_DISABLE"

# Every call asks, and `os.environ.get` takes a microsecond to find that a variable is not set.
_environment: Any = getattr(os.environ, "_data", os.environ)
_KEY = _VARIABLE if _environment is os.environ else os.environ.encodekey(_VARIABLE)
_Module, _CALL = torch.nn.Module, torch_internals.MODULE_CALL
_DYNAMO = torch_internals.STANCE_MODULE


def why_off() -> str | None:
    """Every call runs this, so it usually calls nothing itself."""
    if _DYNAMO in sys.modules:
        if torch.compiler.is_dynamo_compiling():
            return ANOTHER_TRACER
        if torch_internals.is_eager_forced() and not torch_internals.is_fx_tracing():
            return 'the stance of `torch.compiler` is "force_eager"'
    if _Module.__call__ is not _CALL and torch_internals.is_fx_tracing():
        return ANOTHER_TRACER
    if _KEY in _environment and os.environ.get(_VARIABLE) not in (None, "", "0"):
        return f"{_VARIABLE} is set"
    return None


def _never() -> None:
    """A jitted object inside another is part of the outer trace, which has asked already."""


substitute(why_off, _never)
