"""What an exported program takes, apart from sizes: names, nesting, dtypes and devices."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from thunder_like import torch_internals
from thunder_like.exporting import constants, nesting
from thunder_like.ir.symbols import printable

OTHER_KEYWORDS = "**kwargs"  # the key of those that the function has no parameter for
_NUMBERS = {"int": int, "float": float}


class Argument(NamedTuple):
    """A tensor or a symbolic number, anywhere among the arguments."""

    path: str
    dtype: Any  # `int` or `float` for a number
    device: torch.device | None = None

    def check(self, value: Any) -> None:
        if self.device is None:
            if type(value) is not self.dtype:
                raise self._unexpected(f"is a {type(value).__name__}", f"a {self.dtype.__name__}")
        elif not isinstance(value, torch.Tensor):
            raise self._unexpected(f"is a {type(value).__name__}", f"a tensor of {self.dtype}")
        elif value.dtype != self.dtype:
            raise self._unexpected(f"has the dtype {value.dtype}", str(self.dtype))
        elif value.device != self.device:
            raise self._unexpected(f"is on the device {value.device}", str(self.device))
        elif not torch_internals.is_ordinary(value):
            raise self._unexpected("is a subclass, or sparse, nested or the like", "a plain tensor")

    def _unexpected(self, found: str, expected: str) -> TypeError:
        return TypeError(f"{self.path} {found}, but {expected} was expected")


@dataclass
class Signature:
    positional: list[str]  # the names of the arguments that may be given by position
    parameters: dict[str, nesting.Node]
    arguments: list[Argument]  # what the leaves of `parameters` stand for
    in_order: bool = False  # whether the order of the keys in mappings matters
    distinct: bool = False  # whether it matters that no two tensors are one object

    def leaves(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """The value of each of `arguments`. It raises if the call does not fit."""
        given = self._bind(args, kwargs)
        found: dict[int, Any] = {}
        for name, node in self.parameters.items():
            nesting.collect(node, given[name], name.lstrip("*"), found, self.in_order)
        leaves = [found[position] for position in range(len(self.arguments))]
        seen: dict[int, str] = {}
        for argument, value in zip(self.arguments, leaves, strict=True):
            argument.check(value)
            if not self.distinct or argument.device is None:
                continue
            if (other := seen.setdefault(id(value), argument.path)) != argument.path:
                raise ValueError(f"{other} and {argument.path} must be two tensors, not the same")
        return leaves

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        if len(args) > len(self.positional):
            raise self._misfit(f"{len(args)} positional arguments are too many")
        given = dict(zip(self.positional, args, strict=False))
        for name, value in kwargs.items():
            if name in given:
                raise self._misfit(f"the argument {name} is given twice")
            if name in self.parameters or OTHER_KEYWORDS not in self.parameters:
                given[name] = value
            else:
                given.setdefault(OTHER_KEYWORDS, {})[name] = value
        if OTHER_KEYWORDS in self.parameters:
            given.setdefault(OTHER_KEYWORDS, {})
        if given.keys() != self.parameters.keys():
            problems = [
                f"the argument {x} is unexpected" for x in given if x not in self.parameters
            ]
            problems += [f"the argument {x} is missing" for x in self.parameters if x not in given]
            raise self._misfit(", and ".join(problems))
        return given

    def _misfit(self, problem: str) -> TypeError:
        return TypeError(f"{problem}: the program was exported with {self}")

    def __str__(self) -> str:
        others = self.parameters.get(OTHER_KEYWORDS)
        names = [name for name in self.parameters if name != OTHER_KEYWORDS]
        names += others.items if isinstance(others, nesting.Container) else ()
        return printable(f"({', '.join(names)})")

    def encode(self) -> dict[str, Any]:
        return {
            "positional": self.positional,
            "parameters": {name: nesting.encode(node) for name, node in self.parameters.items()},
            "arguments": [
                {"path": path, "dtype": constants.name_of(dtype), "device": str(device)}
                if device
                else {"path": path, "number": dtype.__name__}
                for path, dtype, device in self.arguments
            ],
            "in_order": self.in_order,
            "distinct": self.distinct,
        }

    @staticmethod
    def decode(encoded: dict[str, Any]) -> Signature:
        arguments = [
            Argument(printable(x["path"]), _NUMBERS[x["number"]])
            if "number" in x
            else Argument(
                printable(x["path"]), constants.dtype_named(x["dtype"]), torch.device(x["device"])
            )
            for x in encoded["arguments"]
        ]
        parameters = {name: nesting.decode(node) for name, node in encoded["parameters"].items()}
        switches = encoded["in_order"], encoded["distinct"]
        return Signature(list(encoded["positional"]), parameters, arguments, *switches)
