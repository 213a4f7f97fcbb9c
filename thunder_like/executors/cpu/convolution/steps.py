"""One launch of a kernel that reads a packed weight."""

from collections.abc import Callable
from dataclasses import dataclass

from thunder_like.executors.cpu.convolution.epilogue import Epilogue
from thunder_like.executors.cpu.convolution.weights import Format, Weight, packed
from thunder_like.launch.plan import Buffer, Launch, Scratch

# Takes the operands and then the result, and gives the launches that fill that in.
Method = Callable[..., list[Launch]]


@dataclass(frozen=True)
class Step:
    """The kernel takes the source, the weight, scratch, the result, the epilogue and `numbers`."""

    launch: Callable[..., None]
    tasks: int
    form: Format
    thread_words: int
    numbers: tuple[int, ...]

    def __call__(
        self, source: Buffer, weight: Weight, result: Buffer, epilogue: Epilogue
    ) -> list[Launch]:
        panels, packing = packed(weight, self.form)
        scratch = Scratch(self.thread_words, is_per_thread=True) if self.thread_words else None
        operands = source, panels, scratch, result, *epilogue
        return [*packing, Launch(self.launch, (self.tasks, *operands, *self.numbers))]
