"""Reads the YAML file that holds the lists of models, their sizes, skips and tolerances."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

DEFAULT_PATH = Path(__file__).with_name("suites.yaml")
SUITES = ("torchvision", "timm", "huggingface", "torchbench")
BACKENDS = ("eager", "thunder_like", "torch_compile", "onnxruntime")
PRECISIONS = ("float32", "bfloat16", "autocast")
# What a skip can depend on.
CONDITIONS = ("always", "training", "inference", "dynamic", "multiprocess", *PRECISIONS, *BACKENDS)


class SettingsError(ValueError):
    """The YAML file or the command line asks for something that does not exist."""


@dataclass(frozen=True)
class Settings:
    """Of one model."""

    batch_size: int | None = None  # TorchBench's models have defaults of their own
    size: int | None = None  # the side of an image, or the length of a sequence
    arguments: dict[str, Any] = field(default_factory=dict)  # of the constructor or configuration
    tolerance: dict[str, float] = field(default_factory=dict)  # by precision
    skip: dict[str, str] = field(default_factory=dict)  # reasons, by condition


class _Loader(yaml.SafeLoader):
    """Refuses a key that is given twice. PyYAML would drop its first value."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.YAMLError(f"line {key.start_mark.line + 1}: {key.value} is given twice")
            seen.add(str(key.value))
        return node


class SettingsFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            content = yaml.load(path.read_bytes(), _Loader)
        except (OSError, yaml.YAMLError) as error:
            raise SettingsError(f"{path}: {error}") from None
        top = self._mapping(content, "the top level", ("defaults", *SUITES))
        self._defaults = self._entry(top.get("defaults"), "defaults")
        self._suite_defaults, self._models = {}, {}
        for suite in SUITES:
            section = self._mapping(top.get(suite), suite, ("defaults", "models"))
            self._suite_defaults[suite] = self._entry(section.get("defaults"), f"{suite}.defaults")
            models = self._mapping(section.get("models"), f"{suite}.models")
            self._models[suite] = {
                str(name): self._entry(entry, f"{suite}.models.{name}")
                for name, entry in models.items()
            }

    def names(self, suite: str) -> list[str]:
        return list(self._models[suite])

    def settings(self, suite: str, name: str, small: bool) -> Settings:
        layers = [self._defaults, self._suite_defaults[suite], self._models[suite].get(name, {})]
        layers += [layer.get("small", {}) for layer in layers if small]
        merged: dict[str, Any] = {}
        for layer in layers:
            for key, value in layer.items():
                merged[key] = merged.get(key, {}) | value if isinstance(value, dict) else value
        merged.pop("small", None)
        return Settings(**merged)

    def _entry(
        self, content: Any, where: str, more: Collection[str] = ("small",)
    ) -> dict[str, Any]:
        keys = ("batch_size", "size", "arguments", "tolerance", "skip", *more)
        entry = self._mapping(content, where, keys)
        for key, value in entry.items():
            inner = f"{where}.{key}"
            if key == "small":
                entry[key] = self._entry(value, inner, ())
            elif key == "tolerance":
                given = self._mapping(value, inner, PRECISIONS)
                entry[key] = {name: self._number(x, f"{inner}.{name}") for name, x in given.items()}
            elif key in ("skip", "arguments"):
                entry[key] = self._mapping(value, inner, CONDITIONS if key == "skip" else None)
            elif type(value) is not int or value < 1:
                raise SettingsError(f"{self._path}: {inner} is a positive integer, not {value!r}")
        return entry

    def _mapping(self, content: Any, where: str, keys: Collection[str] | None = None) -> dict:
        if not isinstance(content, dict | None):
            raise SettingsError(f"{self._path}: {where} is a mapping, not {content!r}")
        for key in content or {}:
            if keys is not None and key not in keys:
                valid = ", ".join(keys)
                raise SettingsError(f"{self._path}: {where} has no key {key!r}; it takes {valid}")
        return dict(content or {})

    def _number(self, content: Any, where: str) -> float:
        try:
            number = float(str(content))  # YAML reads 1e-4 as a string
        except ValueError:
            number = -1.0
        if not 0 <= number < float("inf"):
            raise SettingsError(f"{self._path}: {where} is a number from 0 up, not {content!r}")
        return number
