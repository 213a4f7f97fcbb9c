"""Finds NVIDIA's package, which is optional and slow to import."""

import functools
import importlib
import importlib.util
import warnings
from typing import Any

from torch.torch_version import TorchVersion

_MODULE = "nvfuser_direct"
_OLDEST = "0.2.34"
_ADVICE = (
    "Install NVIDIA's wheel for your versions of CUDA and torch, such as "
    "`pip install nvfuser-cu128-torch210` for torch 2.10 on Python 3.12."
)


@functools.cache
def load() -> Any:
    """The module. If there is no usable one, the ImportError says what to install."""
    try:
        module = importlib.import_module(_MODULE)
    except (ImportError, OSError) as error:
        raise ImportError(f"the nvfuser executor needs {_MODULE} ({error}). {_ADVICE}") from error
    version = str(module.version()).partition("+")[0]
    if TorchVersion(version) < _OLDEST:
        raise ImportError(f"nvFuser {version} is older than {_OLDEST}. {_ADVICE}")
    return module


@functools.cache
def is_available() -> bool:
    """Being absent is ordinary. Being installed and unusable is worth a warning."""
    if importlib.util.find_spec(_MODULE) is None:
        return False
    try:
        load()
    except ImportError as error:
        warnings.warn(f"thunder_like does without nvFuser: {error}", stacklevel=2)
        return False
    return True
