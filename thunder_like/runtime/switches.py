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
_is_dynamo_compiling, _Module = torch.compiler.is_dynamo_compiling, torch.nn.Module


def why_off() -> str | None:
    if _is_dynamo_compiling():
        return ANOTHER_TRACER
    if _Module.__call__ is not torch_internals.MODULE_CALL and torch_internals.is_fx_tracing():
        return ANOTHER_TRACER
    if _KEY in _environment and os.environ.get(_VARIABLE) not in (None, "", "0"):
        return f"{_VARIABLE} is set"
    if torch_internals.STANCE_MODULE in sys.modules and torch_internals.is_eager_forced():
        return 'the stance of `torch.compiler` is "force_eager"'
    return None


def _never() -> None:
    """A jitted object inside another is part of the outer trace, which has asked already."""


substitute(why_off, _never)
