"""Prints a plan as the Python function that allocates and launches: see Note [Plans]."""

import functools
import math
import re
from collections.abc import Callable
from dataclasses import replace
from types import CodeType
from typing import Any

import torch

from thunder_like import torch_internals
from thunder_like.ir import NumberProxy
from thunder_like.ir.numbers import same, source
from thunder_like.ir.printing import tuple_text
from thunder_like.launch.memory import Memory, lay_out
from thunder_like.launch.plan import (
    Buffer,
    Deferred,
    Either,
    Formula,
    Launch,
    Plan,
    Scratch,
    WorkingBuffer,
    as_formula,
)
from thunder_like.launch.status import Declined

_OWN_NAME = re.compile(
    r"(in|out|t|kernel|threaded_kernel|constant|_)\d+|empty_strided|pooled|reinterpret"
    r"|increment_versions|working_memory|memory|address|otherwise|Declined"
)


def function_of(plan: Plan, name: str, memory: Memory) -> Callable[..., Any]:
    """For a plan whose kernels are callable. The function has its source as `loop_ir`."""
    printer = _Printer(plan, name, memory)
    text, namespace = printer.definition(), printer.namespace
    exec(_compiled(text, name), namespace)
    function: Any = namespace.pop(name)  # popped, to leave no cycle
    function.plan, function.loop_ir = plan, text
    return function


@functools.lru_cache(1024)
def _compiled(text: str, name: str) -> CodeType:
    return compile(text, f"<thunder_like {name}>", "exec")


class _Printer:
    def __init__(self, plan: Plan, name: str, memory: Memory) -> None:
        self.plan, self.name, self.memory = plan, name, memory
        self.namespace: dict[str, Any] = {"math": math, "torch": torch}
        # Numbers have the user's names, so ours give way.
        numbers = [x.text for x in plan.inputs if isinstance(x, NumberProxy | Formula)]
        self.suffix = "_" if any(map(_OWN_NAME.fullmatch, numbers)) else ""
        self.names: dict[Buffer, str] = {}
        for position, x in enumerate(plan.inputs):
            if isinstance(x, Buffer):
                self.names[x] = f"in{position}{self.suffix}"
        self.names |= {x: key for key, x in plan.keywords.items() if isinstance(x, Buffer)}
        self.given, self.present = set(self.names), set(self.names)
        for position, x in enumerate(plan.outputs):
            self.names.setdefault(x, f"out{position}{self.suffix}")
        self.lasting = len(self.names)
        self.uses = [launch.buffers for launch in plan.launches]
        working = [[x for x in step if isinstance(x, WorkingBuffer)] for step in self.uses]
        self.offsets, self.scratch_offset = lay_out(working)
        self.present.update(self.offsets)
        self.lines: list[str] = []

    def definition(self) -> str:
        plan = self.plan
        positional = [self.parameter(position, x) for position, x in enumerate(plan.inputs)]
        self.body()
        lines = self.lines
        if plan.otherwise:
            passed = ", ".join([*positional, *(f"{key}={key}" for key in plan.keywords)])
            otherwise = functools.partial(_other_function, plan, self.name, self.memory)
            lines = ["try:", *(f"    {line}" for line in lines)]
            lines += [f"except {self.helper('Declined', Declined)}:", "    pass"]
            lines += [f"return {self.helper('otherwise', functools.cache(otherwise))}()({passed})"]
        header = f"def {self.name}({', '.join([*positional, *plan.keywords])}):"
        return "\n    ".join([header, *lines])

    def parameter(self, position: int, x: Any) -> str:
        if isinstance(x, NumberProxy | Formula):
            return x.text
        return self.names[x] if isinstance(x, Buffer) else f"_{position}{self.suffix}"

    def body(self) -> None:
        plan = self.plan
        kept = {*self.given, *plan.outputs, *self.offsets}
        last_uses = {x: number for number, step in enumerate(self.uses) for x in step}
        self.reserve_working_memory()
        for number, launch in enumerate(plan.launches):
            self.launch(number, launch)
            dying = [x for x in self.uses[number] if x not in kept and last_uses[x] == number]
            if dying and number + 1 < len(plan.launches):
                self.lines.append(f"del {', '.join(map(self.text, dying))}")
        for buffer in plan.outputs:
            self.allocate(buffer)
        if overwritten := [buffer for buffer in plan.outputs if buffer in self.given]:
            increment = self.helper("increment_versions", torch_internals.increment_versions)
            self.lines.append(f"{increment}({self.text(overwritten)})")
        self.lines.append(f"return {self.text(plan.results)}")

    def reserve_working_memory(self) -> None:
        """Working buffers come first. Each launch's scratch starts after them."""
        scratches = [x for n in self.plan.launches for x in n.arguments if isinstance(x, Scratch)]
        if self.offsets or scratches:
            shared, per_thread = (
                max((x.words for x in scratches if x.is_per_thread == kind), default=0)
                for kind in (False, True)
            )
            reserve = self.helper("working_memory", self.memory.working_memory)
            words = self.scratch_offset // 4 + shared
            self.lines.append(f"memory{self.suffix} = {reserve}({words}, {per_thread})")
        if self.offsets:
            self.lines.append(f"address{self.suffix} = memory{self.suffix}.data_ptr()")

    def launch(self, number: int, launch: Launch) -> None:
        kernel, arguments, out = launch
        if is_returned := out and out not in self.present and not self.memory.pool_for(out):
            self.present.add(out)  # a library allocates quicker than it checks `out=`
        for buffer in self.uses[number]:
            self.allocate(buffer)
        if isinstance(kernel, Either):
            first = self.helper(f"threaded_kernel{number}", kernel.if_true)
            second = self.helper(f"kernel{number}", kernel.if_false)
            function = f"({first} if {kernel.condition.text} else {second})"
        else:
            function = self.helper(f"kernel{number}", kernel)
        texts = [*map(self.text, arguments)]
        texts += [f"out={self.text(out)}"] if out and not is_returned else []
        call = f"{function}({', '.join(texts)})"
        self.lines.append(f"{self.text(out)} = {call}" if is_returned else call)

    def allocate(self, buffer: Buffer) -> None:
        if buffer not in self.present:
            self.present.add(buffer)
            self.lines.append(f"{self.text(buffer)} = {self.memory_for(buffer)}")

    def memory_for(self, buffer: Buffer) -> str:
        layout = f"{self.text(buffer.shape)}, {self.text(buffer.strides)}"
        if donor := self.plan.donors.get(buffer):
            if same((buffer.shape, buffer.strides), (donor.shape, donor.strides)):
                return self.text(donor)
            reinterpret = self.helper("reinterpret", torch_internals.reinterpret_tensor)
            return f"{reinterpret}({self.text(donor)}, {layout}, 0)"
        if pool := self.memory.pool_for(buffer):
            return f"{self.helper('pooled', pool)}({layout}, {buffer.dtype})"
        allocate = self.helper("empty_strided", self.memory.empty_strided)
        return f"{allocate}({layout}, {buffer.dtype})"

    def text(self, value: Any) -> str:
        if value is None or type(value) in (int, bool, float):
            return source(value)
        if isinstance(value, WorkingBuffer | Scratch):
            offset = self.scratch_offset if isinstance(value, Scratch) else self.offsets[value]
            return f"address{self.suffix} + {offset}" if offset else f"memory{self.suffix}"
        if isinstance(value, Buffer):
            return self.names.setdefault(value, f"t{len(self.names) - self.lasting}{self.suffix}")
        if isinstance(value, NumberProxy | Formula):
            return as_formula(value).text
        if isinstance(value, list | tuple):
            return tuple_text([*map(self.text, value)])
        name = f"constant{len(self.namespace)}"
        if isinstance(value, Deferred):
            return f"{self.helper(name, value.make)}()"
        return self.helper(name, value)

    def helper(self, name: str, value: Any) -> str:
        self.namespace[name + self.suffix] = value
        return name + self.suffix


def _other_function(plan: Plan, name: str, memory: Memory) -> Callable[..., Any]:
    assert plan.otherwise
    other = replace(plan.otherwise(), inputs=plan.inputs, keywords=plan.keywords)
    return function_of(other, name, memory)
