"""Looks up names that torch does not promise to keep.

Note [Missing names]
All are looked up during the import. A missing one is noted with the feature that needs it, and gets
a stand-in, so the import succeeds. The first compilation warns once of all that is switched off.
"""

import functools
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import torch

# The features that others ask about. The rest switch themselves off.
COMPILING = "compiling"
CPU_KERNELS = "its CPU kernels"

missing: dict[str, str] = {}  # the feature that needs each name
_is_importing = True


class _StandIn(type):
    """A class, so that code may derive from it or put it in a table. Calling it raises."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        raise RuntimeError(_lacks([cls.__name__]))

    def __iter__(cls) -> Iterator[Any]:
        return iter(())

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return cls


def find(path: str, feature: str = COMPILING, instead: Any = None) -> Any:
    """What `torch.<path>` is. If there is no such thing, `instead` or a stand-in."""
    found: Any = torch
    reached = "torch"
    for name in path.split("."):
        reached += f".{name}"
        try:
            found = getattr(found, name)
        except AttributeError:
            if (found := sys.modules.get(reached)) is None:  # some packages hide their modules
                if not _is_importing:
                    raise
                missing[f"torch.{path}"] = feature
                return _StandIn(f"torch.{path}", (), {}) if instead is None else instead
    return found


def end_import() -> None:
    """From now on an unknown name raises, since it may be a user's slip."""
    global _is_importing
    _is_importing = False


def why_without(feature: str) -> str | None:
    names = [name for name, needing in missing.items() if needing == feature]
    return _lacks(names) if names else None


@functools.cache
def warn_of_missing() -> None:
    features = [COMPILING] if why_without(COMPILING) else dict.fromkeys(missing.values())
    if parts := [f"{feature}, because {why_without(feature)}" for feature in features]:
        warnings.warn(f"thunder_like does without {'; and without '.join(parts)}", stacklevel=1)


def _lacks(names: list[str]) -> str:
    return f"torch {torch.__version__} has no {' or '.join(names)}"
