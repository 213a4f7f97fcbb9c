"""These tests need no torch. Where it is absent, the package's `__init__` must not run."""

import importlib.util
import pathlib
import sys
import types

if importlib.util.find_spec("torch") is None:
    package = sys.modules["thunder_like"] = types.ModuleType("thunder_like")
    package.__path__ = [str(pathlib.Path(__file__).parents[2] / "thunder_like")]
