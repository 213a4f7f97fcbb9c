"""Random series of partial writes, reads and failures, made in place wherever that is allowed."""

import os
import random

import torch

import thunder_like
from tests.checking import assert_same, compiled_lines
from tests.ops.comparing import assert_call_like_eager, copied, eager_error
from thunder_like.ir import Tag

# Each gives a matrix with at least two rows and columns, or a row of four, from a 4x4x4 tensor.
_MATRICES = """
{x}[1]; {x}[n]; {x}[:, 2]; {x}[1].T; {x}.view(-1, 4); {x}[1:3].view(-1, 4); {x}.permute(2, 0, 1)[1]
{x}[2, 1:]; {x}.view(4, -1).T; {x}.diagonal()
"""
_ROWS = "{m}[0]; {m}[1].clone(); {m}[1].mul(2); {m}[i].sum(0); {m}.mean(0); {m}[j][0]; v; v.sin()"
_WRITES = """
{m}[0] = {r}; {m}[1] += {r}; {m}[i] = {r}; {m}[i] += {r}; {m}[j] *= 2; {m}.index_fill_(0, j, 3.0)
{m}.index_add_(0, i, {r}.expand(2, 4)); {m}.index_copy_(0, j, {r}.expand(2, 4) + 1); {m}[:2].neg_()
{m}.scatter_add_(0, j[None], {r}[None]); {m}.scatter_(1, i[None], 0.5); {m}[{m}[:, 0] > 0] = 1.0
{m}.index_put_((j,), {r}, accumulate=True); {m}[1, 2] = {r}[0]; i.copy_(i.flip(0)); {x}.mul_(2)
kept.append({r}); kept.append({r}); kept.append({m}.sum()); kept.append({r} + kept[-1])
"""
_COUNT = 60 * int(os.environ.get("OPERATOR_TEST_SCALE", "1"))


def _choose(rng, choices):
    return rng.choice([x.strip() for line in choices.strip().splitlines() for x in line.split(";")])


def _arguments(rng):
    tensors = torch.randn(4, 4, 4).double(), torch.randn(4, 4, 4).double(), torch.randn(4).double()
    tensors[2].requires_grad_(rng.random() < 0.2)
    return [*tensors, torch.tensor([1, 0]), torch.tensor([0, 2]), 2]


def _define(steps):
    body = "".join(f"    {step}\n" for step in ["kept, c = [v * 1], a + b", *steps])
    source = f"def program(a, b, v, i, j, n):\n{body}    return [x * 1 for x in kept], c\n"
    exec(source, namespace := {})
    return namespace["program"], source


def _draw_program(rng, arguments):
    def matrix():
        return _choose(rng, _MATRICES).format(x=rng.choice("aaabc"))

    steps = []
    for _ in range(rng.randint(1, 6)):
        row = _choose(rng, _ROWS).format(m=matrix())
        step = _choose(rng, _WRITES).format(m=matrix(), r=row, x=rng.choice("abc"))
        steps += [] if eager_error(_define([*steps, step])[0], arguments) else [step]
    return _define(steps)


def test_writes_in_place_equal_eagers_even_if_a_line_raises(monkeypatch):
    monkeypatch.setattr("thunder_like.transforms.memory.writes._SMALLEST_FILLED_BYTES", 0)
    monkeypatch.setattr("thunder_like.transforms.memory.writes._SMALL_PART", 1)
    undone = 0
    for seed in range(_COUNT):
        rng = random.Random(seed)
        arguments = _arguments(rng)
        program, source = _draw_program(rng, arguments)
        print(seed, source)  # shown for a failure
        executors = None if seed % 4 == 0 else ["torch"]
        compiled = thunder_like.jit(program, executors=executors, dynamic=seed % 3 == 0 or None)
        for _ in range(2):
            assert_call_like_eager(compiled, program, arguments)
        is_undoable = any(line.has(Tag.UNDOABLE) for line in compiled_lines(compiled))
        arguments[4] = torch.tensor([0, 99])
        outcomes = []
        for function in (compiled, program):
            operands, error = copied(arguments), None
            try:
                function(*operands)
            except (IndexError, RuntimeError) as raised:
                error = type(raised).__name__
            outcomes.append((error, operands))
        if outcomes[0][0] or not outcomes[1][0]:  # a bad index that nothing needs may pass
            assert_same(*outcomes)
            undone += is_undoable and outcomes[0][0] is not None
    assert undone >= _COUNT // 10
