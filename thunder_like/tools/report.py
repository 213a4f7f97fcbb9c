"""What `explain` returns, and how it reads in a terminal, in a notebook and as JSON."""

from __future__ import annotations

import html
import json
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from thunder_like.ir import Location
from thunder_like.ir.symbols import printable

_MOST_METHODS = 8


@dataclass(frozen=True)
class Finding:
    """A break, recompilation, fallback or native run."""

    reason: str
    location: Location | None
    way_out: str

    def __str__(self) -> str:
        return f"{self.location}: {self.reason}" if self.location else self.reason


@dataclass(frozen=True)
class Work:
    """What one executor runs. Views are not counted."""

    operators: int
    bytes: int  # that those operators would read and write if none were fused


@dataclass(frozen=True)
class SegmentReport:
    start: Location | None  # None at the start of the call
    end: Location | None  # of its break, if it has one
    in_latest_call: bool
    work: dict[str, Work]  # of the forward and the backwards compiled so far, by executor
    regions: list[str]
    seconds: dict[str, float]  # of compilation, by stage
    saved_bytes: int  # for the backward, apart from the inputs, which exist anyway


class _Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


@dataclass(frozen=True, repr=False)
class Report:
    name: str
    cache_hits: int
    cache_misses: int
    segments: list[SegmentReport]
    breaks: list[Finding]
    recompilations: list[Finding]
    fallbacks: list[Finding]
    native_runs: list[Finding]
    compiled_time_share: float | None = None  # measured, if `explain` was given arguments
    native_share: float = 0.0  # of the latest call's time, without compiling or any `backward()`
    is_inlined: bool = False  # whether it is part of another jitted object's trace
    native_methods: list[str] = field(default_factory=list)  # of a module, beside `forward`
    without_graphs: list[Finding] = field(default_factory=list)  # under `cuda_graphs=True`

    @property
    def work(self) -> dict[str, Work]:
        """Of the latest call, by executor."""
        found: dict[str, Work] = {}
        for segment in self.segments:
            for name, work in segment.work.items() if segment.in_latest_call else ():
                before = found.get(name, Work(0, 0))
                found[name] = Work(before.operators + work.operators, before.bytes + work.bytes)
        return found

    @property
    def shares(self) -> dict[str, float]:
        """The latest call's `native` part, by time. The executors divide the rest by `work`."""
        total = sum(work.bytes for work in self.work.values()) or 1
        rest = 1 - self.native_share
        shares = {name: rest * work.bytes / total for name, work in self.work.items()}
        return shares | {"native": self.native_share} if self.native_share else shares

    @property
    def seconds(self) -> dict[str, float]:
        """Of all compilations, by stage."""
        return dict(sum((Counter(segment.seconds) for segment in self.segments), Counter()))

    @property
    def saved_bytes(self) -> int:
        """By the latest call, at the sizes that it was compiled with."""
        return sum(segment.saved_bytes for segment in self.segments if segment.in_latest_call)

    def to_dict(self) -> dict[str, Any]:
        totals = {
            "work": {name: asdict(work) for name, work in self.work.items()},
            "shares": self.shares,
            "seconds": self.seconds,
            "saved_bytes": self.saved_bytes,
        }
        return asdict(self, dict_factory=_with_plain_locations) | totals

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2)

    def __repr__(self) -> str:
        blocks = ["\n".join(map(printable, self._summary()))]
        for title, findings in self._findings():
            blocks.append("\n".join([title, *_finding_lines(findings)]))
        blocks += ["\n".join([table.title, *_aligned(table)]) for table in self._tables()]
        return "\n\n".join(blocks)

    def _repr_html_(self) -> str:
        header = ["line", "reason", "way out"]
        tables = [
            _Table(title, header, [(str(n.location or ""), n.reason, n.way_out) for n in findings])
            for title, findings in self._findings()
        ]
        summary = "<br>".join(map(html.escape, self._summary()))
        body = "".join(map(_html_table, [*tables, *self._tables()]))
        # The classes keep MathJax from reading the dollar signs in users' code.
        return f'<div class="tex2jax_ignore mathjax_ignore"><p>{summary}</p>{body}</div>'

    def _summary(self) -> Iterator[str]:
        calls = self.cache_hits + self.cache_misses
        if calls:
            yield from self._totals(calls)
        elif self.native_methods:
            yield f"{self.name} has compiled nothing: only calling it or its `forward` compiles."
        elif not self.is_inlined:
            yield f"{self.name} has not been called yet."
        if self.is_inlined:
            yield f"{self.name} is part of another jitted object's trace: explain that one."
        if methods := self.native_methods:
            names = ", ".join(methods[:_MOST_METHODS]) + ", ..." * (len(methods) > _MOST_METHODS)
            yield f"Called from outside, these methods run natively: {names}."
            yield "To compile one, write `module.method = jit(module.method)`."

    def _totals(self, calls: int) -> Iterator[str]:
        counts = [
            _counted(len(self.segments), "segment"),
            _counted(len(self.breaks), "break"),
            _counted(len(self.recompilations), "recompilation"),
            _counted(len(self.fallbacks), "fallback"),
        ]
        yield f"{self.name}: {_counted(calls, 'call')}, of which {self.cache_misses} compiled."
        yield f"{', '.join(counts)}."
        if self.segments:
            stages = ", ".join(f"{stage} {seconds:.2f}" for stage, seconds in self.seconds.items())
            yield f"Compiling took {sum(self.seconds.values()):.2f} s: {stages}."
            yield f"Saved for backward, beyond the inputs: {_size(self.saved_bytes)}."
        if self.native_share == 1:
            yield "The latest call ran natively."
        elif self.native_share:
            yield f"Native code took {_percent(self.native_share)} of the latest call's time."
        if self.compiled_time_share is not None:
            yield f"Compiled code ran for {_percent(self.compiled_time_share)} of the call's time."

    def _findings(self) -> list[tuple[str, list[Finding]]]:
        sections = {
            "Breaks": self.breaks,
            "Recompilations": self.recompilations,
            "Fallbacks": self.fallbacks,
            "Native runs": self.native_runs,
            "Without a CUDA graph": self.without_graphs,
        }
        return [(title, findings) for title, findings in sections.items() if findings]

    def _tables(self) -> list[_Table]:
        work = [
            (name, str(work.operators), _size(work.bytes), _percent(self.shares[name]))
            for name, work in self.work.items()
        ]
        if self.native_share:
            work.append(("native", "", "", _percent(self.native_share)))
        segments = [
            (
                f"{index}{'*' * segment.in_latest_call}",
                _short(segment.start, "start"),
                _short(segment.end, "return"),
                str(sum(work.operators for work in segment.work.values())),
                str(len(segment.regions)),
                _size(segment.saved_bytes),
                f"{sum(segment.seconds.values()):.2f} s",
            )
            for index, segment in enumerate(self.segments)
        ]
        columns = ["", "from", "to", "operators", "regions", "saved", "compiling"]
        tables = [
            _Table("Work of the latest call", ["executor", "operators", "bytes", "share"], work),
            _Table("Segments (* ran in the latest call)", columns, segments),
        ]
        return [table for table in tables if table.rows]


def _with_plain_locations(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    return {name: x._asdict() if isinstance(x, Location) else x for name, x in fields}


def _finding_lines(findings: list[Finding]) -> Iterator[str]:
    """One change of mode recompiles every segment of a call, so each reason is given once."""
    places: dict[tuple[str, str], dict[Location | None, None]] = {}
    for finding in findings:
        places.setdefault((finding.reason, finding.way_out), {})[finding.location] = None
    for (reason, way_out), locations in places.items():
        yield from (f"  {location or '(no line)'}" for location in locations)
        for text in (printable(reason), f"Way out: {way_out}"):
            yield textwrap.fill(text, 100, initial_indent=" " * 4, subsequent_indent=" " * 6)


def _aligned(table: _Table) -> Iterator[str]:
    rows = [table.header, *table.rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  " + printable("  ".join(map(str.ljust, row, widths))).rstrip()


def _html_table(table: _Table) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        parts = [f'<{tag} style="text-align:left">{html.escape(cell)}</{tag}>' for cell in cells]
        return f"<tr>{''.join(parts)}</tr>"

    body = "".join(row("td", cells) for cells in table.rows)
    return f"<b>{table.title}</b><table>{row('th', table.header)}{body}</table>"


def _short(location: Location | None, otherwise: str) -> str:
    return str(location).partition(": ")[0] if location else otherwise


def _percent(share: float) -> str:
    """Only all is 100%, and only nothing 0%."""
    return "<1%" if 0 < share < 0.01 else ">99%" if 0.99 < share < 1 else f"{share:.0%}"


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _size(count: int) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if count >> shift:
            return f"{count / (1 << shift):.1f} {unit}"
    return f"{count} B"
