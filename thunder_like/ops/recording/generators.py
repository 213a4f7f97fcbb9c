"""The random generators that some lines draw from."""

import contextlib
from collections.abc import Iterator, Sequence

import torch

from thunder_like import torch_internals
from thunder_like.ir import BoundSymbol, Tag
from thunder_like.ir.proxies import leaves

RandomState = list[tuple[torch.Generator, torch.Tensor]]


def generators_of(lines: Sequence[BoundSymbol]) -> list[torch.Generator]:
    found: dict[torch.Generator, None] = {}
    for line in lines:
        if line.has(Tag.RANDOM):
            given = [x for x in leaves((line.args, line.kwargs)) if isinstance(x, torch.Generator)]
            default = None if given else torch_internals.default_generator(line.outputs[0].device)
            found.update(dict.fromkeys(given if default is None else [default]))
    return list(found)


@contextlib.contextmanager
def rewound(states: RandomState) -> Iterator[None]:
    """Draw from these states, and then go on as if nothing had been drawn."""
    present = [(generator, generator.get_state()) for generator, _ in states]
    for generator, state in states:
        generator.set_state(state)
    try:
        yield
    finally:
        for generator, state in present:
            generator.set_state(state)
