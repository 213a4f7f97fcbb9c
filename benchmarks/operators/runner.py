"""Replays the logs, and ranks the operators by the time that compiling them loses."""

from __future__ import annotations

import argparse
import functools
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from benchmarks.arguments import output_folder, pattern, positive
from benchmarks.operators import database, replaying
from benchmarks.operators.database import Call, MalformedLogError, TensorSpec
from benchmarks.tables import aligned, headline, write_csv

LOGS = Path(__file__).with_name("logs")
DTYPES = ("float32", "bfloat16", "float16", "float64")


@dataclass
class Row:
    operator: str
    arguments: str
    count: int
    status: str = "pass"
    eager_us: float | None = None
    thunder_like_us: float | None = None
    torch_compile_us: float | None = None
    lost_us: float | None = None  # to the faster rival, times the count
    detail: str = ""


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.operators", description=__doc__)
    add = parser.add_argument
    add("--logs", type=Path, default=LOGS, metavar="PATH", help="a log, or a folder of them")
    add("--suite", nargs="+", metavar="NAME", help="the folders of logs to take")
    add("--model", type=pattern, metavar="REGEX", help="the names of the logs to take")
    add("--operator", type=pattern, metavar="REGEX", help="such as addmm or 'norm|softmax'")
    add(
        "--dtype",
        choices=DTYPES,
        default="float32",
        help="replay the logs' float32 tensors in this dtype",
    )
    add("--samples", type=positive, metavar="N", help="each operator's N calls with the most data")
    add("--check-only", action="store_true", help="compare with eager, and time nothing")
    add("--torch-compile", action=argparse.BooleanOptionalAction, default=True, help="as a rival")
    add("--milliseconds", type=positive, default=20, metavar="N", help="to time each call for")
    add("--list", action="store_true", help="print the calls that are selected")
    add(
        "--output", type=output_folder, default="results", metavar="FOLDER", help="default: results"
    )
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    try:
        calls = _select(options)
    except (MalformedLogError, OSError) as error:
        parser.exit(2, f"{error}\n")
    if not calls:
        parser.error(f"no call in {options.logs} is selected")
    if options.list:
        print(*(f"{count}x {x.operator}({x.text})" for x, count in calls.items()), sep="\n")
        return 0
    options.output.mkdir(parents=True, exist_ok=True)
    table, rows = options.output / "operators.csv", list[Row]()
    try:
        for number, (call, count) in enumerate(calls.items(), 1):
            print(f"[{number}/{len(calls)}] {call.operator}({call.text}): ", end="", flush=True)
            rows.append(row := _measure(call, count, options))
            eager, ours = row.eager_us, row.thunder_like_us
            ratio = f"{eager / ours:.2f}x eager" if eager and ours else ""
            print(*filter(None, (row.status, ratio, row.detail)), flush=True)
    finally:
        write_csv(table, Row, sorted(rows, key=lambda row: -(row.lost_us or 0)))
    statuses = Counter(row.status for row in rows)
    if not options.check_only:
        print(f"\n{ranking(rows)}")
    print(f"\n{', '.join(f'{n} {status}' for status, n in statuses.items())}. See {table}")
    return int(statuses["fail"] > 0)


def _select(options: argparse.Namespace) -> dict[Call, int]:
    counts: Counter[Call] = Counter()
    for path in sorted(options.logs.rglob("*.txt")) if options.logs.is_dir() else [options.logs]:
        in_suite = not options.suite or path.parent.name in options.suite
        if in_suite and (not options.model or options.model.search(path.stem)):
            for call, count in database.read(path).items():
                counts[_in_dtype(call, options.dtype)] += count
    by_operator = defaultdict(list)
    for call in sorted(counts):
        is_wanted = not options.operator or options.operator.search(call.operator)
        if is_wanted and not replaying.is_view_or_constructor(call):
            by_operator[call.operator].append(call)

    def elements(call: Call) -> int:
        return counts[call] * sum(math.prod(spec.shape) for spec in replaying.specs(call))

    return {
        call: counts[call]
        for calls in by_operator.values()
        for call in sorted(calls, key=elements, reverse=True)[: options.samples]
    }


def _in_dtype(call: Call, name: str) -> Call:
    def convert(value: Any) -> Any:
        if isinstance(value, TensorSpec):
            return replace(value, dtype=convert(value.dtype))
        return getattr(torch, name) if value is torch.float32 else value

    return Call.of(call.operator, *call.mapped(convert), call.origin)


def _measure(call: Call, count: int, options: argparse.Namespace) -> Row:
    row = Row(call.operator, call.text, count)
    try:
        replay = replaying.Replay(call)
    except Exception as error:  # eager itself cannot make the call from what the log holds
        row.status, row.detail = "skipped", f"{call.origin}: {headline(error)}"
        return row
    try:
        compiled = [replay.compiled("thunder_like")]
    except Exception as error:
        row.status, row.detail = "fail", headline(error)
        return row
    if options.check_only:
        return row
    try:
        compiled += [replay.compiled("torch_compile")] if options.torch_compile else []
    except Exception as error:
        row.detail = f"torch.compile: {headline(error)}"
    args, kwargs = replay.arguments()
    calls = [functools.partial(x, *args, **kwargs) for x in (replay.eager, *compiled)]
    eager, ours, *rival = replaying.microseconds(calls, options.milliseconds / 1e3)
    row.eager_us, row.thunder_like_us, row.torch_compile_us = eager, ours, next(iter(rival), None)
    row.lost_us = count * max(0.0, ours - min([eager, *rival]))
    return row


def ranking(rows: Sequence[Row]) -> str:
    """Totals by operator. What one call gains does not make up for what another loses."""
    columns = ("lost_us", "eager_us", "thunder_like_us", "torch_compile_us")
    totals: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for row in rows:
        if row.lost_us is not None:
            totals[row.operator]["calls"] += row.count
            totals[row.operator]["lost_us"] += row.lost_us
            for column in columns[1:]:
                totals[row.operator][column] += row.count * (getattr(row, column) or float("nan"))
    table = [["operator", "calls", "lost ms", "eager ms", "thunder_like ms", "torch.compile ms"]]
    for operator, total in sorted(totals.items(), key=lambda item: -item[1]["lost_us"]):
        times = [f"{total[column] / 1e3:.2f}".replace("nan", "-") for column in columns]
        table.append([operator, f"{total['calls']:.0f}", *times])
    return aligned(table)
