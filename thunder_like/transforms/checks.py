"""Gives each line that finds a number the checks on it: see Note [Found numbers]."""

import re
from dataclasses import replace

from thunder_like.ir import BoundSymbol, NumberProxy, Trace


def add_checks(trace: Trace) -> Trace:
    """For a trace whose numbers are sealed. A check waits for the last number that it mentions."""
    found = trace.found_numbers
    if not found or not found[0].environment.checks:
        return trace
    variables = {x.name: x for x in trace.numbers}
    ranks = {name: rank for rank, name in enumerate(variables)}
    waiting: dict[BoundSymbol, dict[str, list[str]]] = {}
    for condition in found[0].environment.checks:
        names = [word for word in re.findall(r"\w+", condition) if word in variables]
        last = variables[max(names, key=ranks.__getitem__)]
        waiting.setdefault(trace.producers[last], {})[condition] = names

    def checking(line: BoundSymbol) -> BoundSymbol:
        own = [x.name for x in line.defines if isinstance(x, NumberProxy)]
        names = dict.fromkeys([*own, *(name for each in waiting[line].values() for name in each)])
        assuming = f"lambda {', '.join(names)}: {' and '.join(waiting[line])}"
        given = tuple(variables[name] for name in names if name not in own)
        return replace(line, kwargs={"assuming": assuming} | ({"given": given} if given else {}))

    return trace.derive("With checks", [checking(n) if n in waiting else n for n in trace.lines])
