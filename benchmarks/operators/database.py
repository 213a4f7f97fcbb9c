"""The text format of the operator logs. It is parsed, and nothing in it is evaluated.

An operator's name stands alone on a line. Each line below it is a count and that call's arguments:

    aten.addmm.default
      12x f32[768], f32[512, 3072], f32[3072, 768]{1, 3072}
    aten.embedding.default
      1x f32[30522, 768], i64[4, 128]<30519, 0

Braces hold the strides of a tensor that is not contiguous. An integer tensor's values are below the
number after `<`, so that it can be replayed as an index. `#` starts a comment.
"""

from __future__ import annotations

import codecs
import itertools
import json
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

DTYPES = {
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f32": torch.float32,
    "f64": torch.float64,
    "c64": torch.complex64,
    "c128": torch.complex128,
    "b8": torch.bool,
    "u8": torch.uint8,
    "i8": torch.int8,
    "i16": torch.int16,
    "i32": torch.int32,
    "i64": torch.int64,
}
_WORDS: dict[str, Any] = {
    **DTYPES,
    "None": None,
    "True": True,
    "False": False,
    "cpu": torch.device("cpu"),
    "strided": torch.strided,
    "contiguous_format": torch.contiguous_format,
    "preserve_format": torch.preserve_format,
    "channels_last": torch.channels_last,
    "channels_last_3d": torch.channels_last_3d,
}
_NUMBER = r"-?(?:inf\b|nan\b|\d+(?:\.\d*)?(?:[eE][-+]?\d+)?)"
_TOKEN = re.compile(rf'{_NUMBER}|\w+|"(?:[^"\\]|\\.)*"|#.*|\S', re.ASCII)
_OPERATOR = re.compile(r"(\w+\.\w+\.\w+)\s*(?:#.*)?", re.ASCII)
_CALL = re.compile(r"([1-9][0-9]*)x\b(.*)")
_DEEPEST_LIST = 8


class MalformedLogError(ValueError):
    """Its message starts with the file and the line's number."""


@dataclass(frozen=True)
class TensorSpec:
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None = None  # if it is not contiguous
    bound: int | None = None  # of an integer tensor's values


@dataclass(frozen=True, order=True)
class Call:
    """Calls are equal if they are written alike, which tells 1 from 1.0 and True."""

    operator: str
    text: str
    args: Sequence[Any] = field(compare=False)
    kwargs: dict[str, Any] = field(compare=False)
    origin: str = field(compare=False, default="")  # the file and line that it was read from

    @classmethod
    def of(
        cls, operator: str, args: Sequence[Any], kwargs: dict[str, Any], origin: str = ""
    ) -> Call:
        """Raises TypeError for an argument that the format cannot hold."""
        named = (f"{name}={_spell(value)}" for name, value in sorted(kwargs.items()))
        return cls(operator, ", ".join([*map(_spell, args), *named]), args, kwargs, origin)

    def mapped(self, function: Callable[[Any], Any]) -> tuple[list[Any], dict[str, Any]]:
        """The arguments, with a function applied to all that is not a list."""
        args = _mapped(function, self.args)
        return args, {name: _mapped(function, value) for name, value in self.kwargs.items()}


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    is_list = isinstance(value, list | tuple)
    return [_mapped(function, item) for item in value] if is_list else function(value)


def _spell(value: Any) -> str:
    if isinstance(value, TensorSpec):
        strides = "" if value.strides is None else f"{{{_spell(value.strides)[1:-1]}}}"
        bound = "" if value.bound is None else f"<{value.bound}"
        return f"{_spell(value.dtype)}{_spell(value.shape)}{strides}{bound}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_spell, value))}]"
    if type(value) in (int, float):
        return repr(value)
    if isinstance(value, str):
        return json.dumps(value)
    for word, meaning in _WORDS.items():
        if type(meaning) is type(value) and meaning == value:
            return word
    raise TypeError(f"a log cannot hold {value!r}")


def write(path: Path, counts: Mapping[Call, int]) -> None:
    lines = []
    for operator, calls in itertools.groupby(sorted(counts), lambda call: call.operator):
        lines += [operator, *(f"  {counts[call]}x {call.text}".rstrip() for call in calls)]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8", newline="\n")


def read(path: Path) -> Counter[Call]:
    content = path.read_bytes()
    is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = content.decode("utf-16" if is_wide else "utf-8", errors="replace")
    counts: Counter[Call] = Counter()
    operator = None
    for number, raw in enumerate(re.split(r"\r*\n|\r", text), 1):
        line = raw.lstrip("\ufeff").strip()  # files that were joined have a mark at each joint
        try:
            if heading := _OPERATOR.fullmatch(line):
                operator = heading[1]
            elif call := _CALL.fullmatch(line):
                if operator is None:
                    raise ValueError("a call comes before any operator's name")
                args, kwargs = _Parser(call[2]).arguments()
                counts[Call.of(operator, args, kwargs, f"{path}:{number}")] += int(call[1])
            elif line and not line.startswith("#"):
                raise ValueError(
                    "expected a name such as `aten.mm.default` or a count such as `2x`, "
                    f"not {line[:40]!r}"
                )
        except ValueError as error:
            raise MalformedLogError(f"{path}:{number}: {error}") from None
    return counts


class _Parser:
    def __init__(self, text: str) -> None:
        tokens = [x for x in _TOKEN.findall(text) if not x.startswith("#") and not x.isspace()]
        self._remaining = ["", "", *reversed(tokens)]  # the empty token is the end of the line

    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        args: list[Any] = []
        kwargs: dict[str, Any] = {}

        def argument() -> None:
            if self._remaining[-2] == "=" and self._remaining[-1].isidentifier():
                name, _ = self._remaining.pop(), self._remaining.pop()
                if name in kwargs:
                    raise ValueError(f"{name} is given twice")
                kwargs[name] = self._value()
            elif kwargs:
                raise self._unexpected("name=value")
            else:
                args.append(self._value())

        self._items(argument, "")
        return tuple(args), kwargs

    def _value(self, depth: int = 0) -> Any:
        token = self._remaining[-1]
        if depth < _DEEPEST_LIST and self._accept("["):
            return self._items(lambda: self._value(depth + 1), "]")
        is_number = re.fullmatch(_NUMBER, token, re.ASCII)
        if not (is_number or token in _WORDS or (token.startswith('"') and len(token) > 1)):
            raise self._unexpected("a tensor, number, string, list or constant")
        self._remaining.pop()
        if is_number:
            return int(token) if token.lstrip("-").isdigit() else float(token)
        if token in DTYPES and self._accept("["):
            return self._tensor(DTYPES[token])
        return _WORDS[token] if token in _WORDS else json.loads(token)

    def _tensor(self, dtype: torch.dtype) -> TensorSpec:
        shape = tuple(self._items(self._size, "]"))
        strides = tuple(self._items(self._size, "}")) if self._accept("{") else None
        if strides is not None and len(strides) != len(shape):
            raise ValueError(f"a tensor has {len(shape)} sizes and {len(strides)} strides")
        bound = self._size() if self._accept("<") else None
        if bound is not None and not (bound and has_bound(dtype)):
            raise ValueError("a bound is positive, and only an integer tensor has one")
        return TensorSpec(dtype, shape, strides, bound)

    def _size(self) -> int:
        if not re.fullmatch("[0-9]+", self._remaining[-1]):
            raise self._unexpected("a whole number")
        return int(self._remaining.pop())

    def _items(self, item: Callable[[], Any], closing: str) -> list[Any]:
        items: list[Any] = []
        while not self._accept(closing):
            if items and not self._accept(","):
                raise self._unexpected(f"',' or {_shown(closing)}")
            items.append(item())
        return items

    def _accept(self, token: str) -> bool:
        is_next = self._remaining[-1] == token
        if is_next:
            self._remaining.pop()
        return is_next

    def _unexpected(self, wanted: str) -> ValueError:
        return ValueError(f"expected {wanted}, not {_shown(self._remaining[-1])}")


def _shown(token: str) -> str:
    return repr(token) if token else "the end of the line"


def has_bound(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex or dtype is torch.bool)
