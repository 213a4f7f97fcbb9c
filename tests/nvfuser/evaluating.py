"""Checks definitions with nvFuser's own evaluator, which needs no GPU."""

from dataclasses import replace

import torch

from thunder_like.executors.nvfuser import NvFuserExecutor, library
from thunder_like.ops import prims
from thunder_like.ops.lowering import lower_to_prims

# The prims that the evaluator cannot compute on tensors, and how each shows in nvFuser's IR. It
# takes `quotient` for true division, which a kernel does not.
NOT_EVALUATED = {
    **{name: f"{name}f(" for name in ("sqrt", "expm1", "floor", "trunc")},
    **{name: f"{name}f(" for name in ("log", "log1p", "log2", "log10")},
    "round": "nearbyintf(",
    "maximum": "max(",
    "minimum": "min(",
    "quotient": " / ",
    "shift_right": " >> ",
}
NOT_EVALUATED_ON_BOOL = {
    "bitwise_not": "!",
    **dict.fromkeys(["bitwise_and", "minimum"], " && "),
    **dict.fromkeys(["bitwise_or", "maximum"], " || "),
}


def not_evaluated(dtype):
    return NOT_EVALUATED_ON_BOOL if dtype == torch.bool else NOT_EVALUATED


def validate(fusion, inputs, results):
    """Raise unless the definition gives these results."""
    check = library.load().validate_with_auto_inferred_outputs
    check(fusion.definition.fusion, list(results), fusion.arguments(*inputs))


def _evaluable(line):
    """A line that the evaluator cannot compute gives way to one of the same form that it can."""
    dtype = line.inputs[-1].dtype if line.inputs else None
    if line.symbol.name.removeprefix("prims.") not in not_evaluated(dtype):
        return line
    if dtype == torch.bool:
        return replace(line, symbol=prims.ne, args=(*line.args, True)[:2])
    return replace(line, symbol=prims.abs, args=line.inputs[:1])


class Evaluating(NvFuserExecutor):
    """Builds each definition. In place of a launch, it evaluates that and then runs the prims."""

    def __init__(self):
        super().__init__()
        self.built, self.evaluated = [], set()

    def compile(self, region):
        fusion, lowered = super().compile(region), lower_to_prims(region)
        assert fusion.definition.validate_definition()[0]
        self.built.append(fusion)
        altered = lowered.derive("", [*map(_evaluable, lowered.lines)])
        evaluable = fusion if altered.lines == lowered.lines else super().compile(altered)

        def launch(*inputs):
            validate(evaluable, inputs, altered(*inputs))
            self.evaluated.add(fusion)
            return lowered(*inputs)

        return launch
