"""A region as an nvFuser definition, and the call that launches it."""

from typing import Any

from thunder_like.executors.nvfuser import library
from thunder_like.executors.nvfuser.layouts import layout_of
from thunder_like.executors.nvfuser.translation import Translator
from thunder_like.ir import Trace
from thunder_like.ir.dataflow import free_proxies, live_lines
from thunder_like.ir.proxies import tensors_in
from thunder_like.ops.lowering import lower_to_prims


class Fusion:
    """nvFuser schedules and compiles the definition when it is first launched."""

    def __init__(self, region: Trace) -> None:
        lowered = lower_to_prims(region)
        lines = live_lines(lowered.lines, lowered.output)
        with library.load().FusionDefinition() as self.definition:
            translator = Translator(self.definition)
            for x in tensors_in(free_proxies(lines, lowered.output)):
                translator.add_input(x)
            for line in lines:
                translator.translate(line)
            for value, x in zip(lowered.output, region.output, strict=True):
                translator.add_output(value, layout_of(x).stride_order)
        self.definition.validate_definition()
        # From the region's inputs to the definition's. Python does the arithmetic on numbers.
        self.arguments = region.derive("", [], output=list(translator.inputs)).function
        self._device = region.output[0].device

    def __call__(self, *inputs: Any) -> Any:
        return self.definition.execute(self.arguments(*inputs), device=self._device)

    @property
    def code(self) -> str:
        """Python that builds the definition, in the form that nvFuser's bug reports use."""
        return repr(self.definition)
