"""One launch of a kernel that reads a packed weight, and the same as part of a recipe."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from thunder_like.executors.cpu.convolution.epilogue import Epilogue
from thunder_like.executors.cpu.convolution.weights import Format, FrozenWeight, Weight, packed
from thunder_like.executors.cpu.native.recipes import Fresh, Scratch


class _Address(int):
    """Of a tensor, which it keeps alive."""

    tensor: torch.Tensor


@dataclass(frozen=True)
class Step:
    """The kernel takes the source, the weight, scratch, the result, the epilogue and `numbers`."""

    launch: Callable[..., None]
    tasks: int
    form: Format
    thread_words: int
    numbers: tuple[int, ...]

    def __call__(
        self, source: torch.Tensor, weight: Weight, result: torch.Tensor, epilogue: Epilogue
    ) -> None:
        panels, scratch, _memory = packed(weight, self.form, self.thread_words)
        self.launch(self.tasks, source, panels, scratch, result, *epilogue, *self.numbers)

    def launches(self, source: Any, weight: Any, result: Fresh, epilogue: Epilogue) -> list[Any]:
        """See Note [Recipes]."""
        form, scratch = self.form, Scratch(torch.get_num_threads() * self.thread_words)
        if isinstance(weight, FrozenWeight):
            panels: Any = _Address(weight.packed(form).data_ptr())
            panels.tensor, packing = weight.packed(form), []
        else:
            panels = Fresh((form.words,), (1,), torch.float32)
            packing = [(form.launch, form.tasks, weight, panels, *form.numbers)]
        operands = source, panels, scratch, result, *epilogue
        return [*packing, (self.launch, self.tasks, *operands, *self.numbers)]
