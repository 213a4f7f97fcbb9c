"""A kernel's whole source, and the variant of it that given sizes call for."""

import functools
import hashlib
import itertools
import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from thunder_like.executors.triton.machine import Machine
from thunder_like.executors.triton.tiling import Form, choose_tile
from thunder_like.executors.triton.writing import COUNTS, Body

# Lanes beyond the domain count on by up to a tile, and must not wrap around to a valid offset.
_NARROW = 2**31 - 2**24


@dataclass(frozen=True)
class Kernel:
    """One launch runs the body for each of `members` sets of arguments."""

    body: Body
    members: int = 1

    @functools.cached_property
    def name(self) -> str:
        digest = hashlib.sha256(repr(self).encode()).hexdigest()
        return f"{self.body.shape.form.value}_{digest[:6]}"

    @functools.cached_property
    def _own_parameters(self) -> list[list[str]]:
        """The pointers, floats and sizes of one member."""
        body = self.body
        sizes = [*COUNTS, *(f"n{n}" for n in range(body.size_count - len(COUNTS)))]
        pointers = [f"p{n}" for n in range(len(body.pointers))]
        return [pointers, [f"f{n}" for n in range(body.float_count)], sizes]

    @functools.cached_property
    def used_sizes(self) -> list[int]:
        words = set(re.findall(r"\w+", self.body.text))
        return [place for place, name in enumerate(self._own_parameters[2]) if name in words]

    @functools.cached_property
    def parameters(self) -> list[list[str]]:
        """The pointers, floats and integers of a launch."""
        pointers, floats, sizes = self._own_parameters
        groups = [pointers, floats, [sizes[place] for place in self.used_sizes]]
        if self.members == 1:
            return groups
        groups = [[f"{x}_{n}" for n in range(self.members) for x in group] for group in groups]
        groups[2] += [f"first_{n}" for n in range(1, self.members)]
        return groups

    @functools.cached_property
    def source(self) -> str:
        constants = [f"{name}: tl.constexpr" for name in ("ROWS", "COLUMNS", "OFFSET")]
        listed = [", ".join(group) + "," for group in [*self.parameters, constants] if group]
        lines = ["@triton.jit", f"def {self.name}("]
        lines += [f"    {line}" for group in listed for line in textwrap.wrap(group, 96)]
        lines += ["):", "    program = tl.program_id(0).to(OFFSET)"]
        return "\n".join([*lines, *self._choosing(), self.body.text, ""])

    def _choosing(self) -> list[str]:
        """Finds the member that the program belongs to, and takes its arguments."""
        if self.members == 1:
            return []
        names = [name for group in Kernel(self.body).parameters for name in group]

        def taking(member: int, first: str) -> str:
            return f"first, {', '.join(names)} = {first}, " + ", ".join(
                f"{x}_{member}" for x in names
            )

        lines = [f"    {taking(0, 'program * 0')}"]
        for n in range(1, self.members):
            lines += [f"    if program >= first_{n}:", f"        {taking(n, f'first_{n}')}"]
        return [*lines, "    program -= first"]


class Variant(NamedTuple):
    """All that machine code depends on."""

    kernel: Kernel
    rows: int
    columns: int
    warps: int
    is_wide: bool  # whether offsets have 64 bits
    is_aligned: bool  # whether every pointer is a multiple of 16
    factors: tuple[int, ...]  # of each integer. Triton needs them to load 16 bytes at once


class Schedule(NamedTuple):
    variant: Variant
    programs: int
    integers: list[int]


def schedule(kernel: Kernel, sizes: Sequence[int], is_aligned: bool, machine: Machine) -> Schedule:
    """`sizes` has those of each member, and then how far the offsets and counters can reach."""
    step = kernel.body.size_count
    members = [sizes[start : start + step] for start in range(0, kernel.members * step, step)]
    tiles = [
        choose_tile(kernel.body.shape, rows, columns, copies, machine)
        for rows, columns, _, copies, *_ in members
    ]
    *firsts, programs = itertools.accumulate(tile.programs for tile in tiles)
    integers = [member[place] for member in members for place in kernel.used_sizes]
    # Of the counts, only the one along memory decides how wide a load can be.
    along = COUNTS.index("rows" if kernel.body.shape.runs_down else "columns")
    matter = {along, *range(len(COUNTS), step)}
    if kernel.body.shape.form is Form.TILED:
        matter.add(COUNTS.index("columns"))
    factors = [
        min(_factor(member[place]) for member in members) if place in matter else 1
        for place in kernel.used_sizes
    ]
    every = (*factors * kernel.members, *[1] * len(firsts))
    is_wide = max(map(abs, sizes)) >= _NARROW
    variant = Variant(kernel, *tiles[0][:3], is_wide, is_aligned, every)
    return Schedule(variant, programs, integers + firsts)


def _factor(size: int) -> int:
    return 8 if size % 8 == 0 else 4 if size % 4 == 0 else 1
