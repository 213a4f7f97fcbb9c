"""Convolution and pooling in the channels-last layout."""

from dataclasses import replace

from thunder_like.executors.cpu.convolution.symbols import PLANNERS
from thunder_like.executors.cpu.machine import Machine
from thunder_like.executors.cpu.planning import planned
from thunder_like.ir import BoundSymbol, Symbol


def implement(line: BoundSymbol, machine: Machine) -> Symbol | None:
    if (planner := PLANNERS.get(line.symbol)) is None:
        return None
    function = planned(line.symbol.name, planner, machine, line.args, line.kwargs)
    return replace(line.symbol, function=function)
