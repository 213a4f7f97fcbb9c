"""Faults in operators and capture that users meet: lost draws, copies, memory, clashing names."""

import pytest
import torch
import torch.nn.functional as F

import thunder_like
from tests.checking import assert_like_eager, assert_same, compiled_lines
from tests.ops.comparing import assert_jits_like_eager
from thunder_like.ir import Tag


def test_unused_draw_advances_the_generator():
    def program(x):
        torch.rand(5)
        return x + torch.rand(5)

    def scenario(jit):
        f = jit(program)
        return f(torch.zeros(5)), f(torch.zeros(5))

    assert_like_eager(scenario, fullgraph=True)


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: torch.randperm(7),
        lambda x: torch.zeros_like(torch.randn(9)),
        lambda x: torch.empty(4).normal_().zero_(),
        lambda x: torch.empty(4).uniform_().copy_(x[0]),
        lambda x: torch.multinomial(x.exp(), 2).shape,
        lambda x: torch.randn_like(x) * x,
    ],
)
@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_draw_that_nothing_needs_is_still_made(draw, requires_grad):
    def scenario(jit):
        f = jit(lambda x: (draw(x), x.sin())[1])
        x = torch.ones(3, 4, requires_grad=requires_grad)
        return f(x), f(x), torch.rand(3)

    assert_like_eager(scenario, fullgraph=True)


@pytest.mark.parametrize("name", ["with_strides", "undone_on_error", "undoable", "aten", "cpu"])
def test_argument_named_like_a_helper(name):
    source = f"""def f({name}, q, table):
        table.index_add_(0, torch.arange(2), q[:2])
        crossed = torch.linalg.cross({name}[:, :3], q[:, :3]).sum()
        return crossed + torch.sort({name}.T @ q)[0][1:].cumsum(0)
    """
    exec(source, namespace := {"torch": torch})

    def scenario(jit):
        f, leaves = jit(namespace["f"]), [torch.randn(n, 4, requires_grad=True) for n in (4, 5)]
        table = torch.zeros(4096, 4)
        return table, [
            torch.autograd.grad(f(x, torch.randn(x.shape), table).sum(), x) for x in leaves
        ]

    assert_like_eager(scenario, fullgraph=True)


# Small writes to a large buffer


def _replace_row(table, rows, values):
    old = table[3].clone()
    table[3] = values[0]
    return old * 2


def _enqueue(table, rows, values):
    total = table.sum(0)
    table[5:7] = values
    return total[rows % 4]


SMALL_WRITES = {
    "index_add_": lambda table, rows, values: table.index_add_(0, rows, values, alpha=2),
    "index_fill_": lambda table, rows, values: table.index_fill_(0, rows, 2.0),
    "index_copy_": lambda table, rows, values: table.index_copy_(0, rows, table[rows] + values),
    "index_reduce_": lambda table, rows, values: table.index_reduce_(0, rows, values, "amax"),
    "scatter_": lambda table, rows, values: table.scatter_(0, rows[None], 3.0),
    "scatter_add_": lambda table, rows, values: table.scatter_add_(0, rows[None], values),
    "scatter_reduce_": lambda table, rows, v: table.scatter_reduce_(0, rows[None], v, "prod"),
    "accumulate": lambda table, rows, values: table.index_put_((rows,), values, accumulate=True),
    "increment": lambda table, rows, values: table.__setitem__(rows, table[rows] + values),
    "row": lambda table, rows, values: table[3].add_(values[0]),
    "row from another": lambda table, rows, values: table[3].copy_(table[4]),
    "flat": lambda table, rows, values: table.view(-1).index_add_(0, rows, values[:, 0]),
    "transposed": lambda table, rows, values: table.T[:, 2].mul_(values[0]),
    "in a part": lambda table, rows, values: table[100:].index_add_(0, rows, values),
    "in a reshaped part": lambda t, rows, v: t[100:].view(-1, 8).index_add_(0, rows, v[:, :8]),
    "twice": lambda t, rows, v: t.index_add_(0, rows, v).index_add_(0, rows + 1, t[rows]),
    "old row is kept": _replace_row,
    "queue": _enqueue,
}


def _copies_of(f, table):
    lines = [part for line in compiled_lines(f) for part in line.children or (line,)]
    large = [line for line in lines if any(x.bytes_hint > table.nbytes / 4 for x in line.outputs)]
    return [n for n in large if not n.has(Tag.VIEW | Tag.WRITES) or n.symbol.name == "prims.write"]


def test_small_write_to_a_large_buffer_is_quick():
    def accumulate(table, rows, values):
        table.index_add_(0, rows, values)

    table = torch.ones(5000, 16)
    f = assert_jits_like_eager(accumulate, [table, torch.tensor([3, 4000]), torch.randn(2, 16)])
    assert not _copies_of(f, table)


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("name", SMALL_WRITES)
def test_a_small_write_copies_nothing_and_happens_once_if_a_later_line_raises(name):
    def program(table, rows, values, later):
        result = SMALL_WRITES[name](table, rows, values)
        return table[later], result if name in ("old row is kept", "queue") else None

    table, rows, values = torch.randn(1000, 16), torch.tensor([3, 800]), torch.randn(2, 16)
    f = assert_jits_like_eager(program, [table, rows, values, torch.tensor([3, 5])])
    assert not _copies_of(f, table)
    tables = table.clone(), table.clone()
    for function, written in zip((f, program), tables, strict=True):
        with pytest.raises(IndexError):
            function(written, rows, values, torch.tensor([3, 1000]))
    assert_same(*tables)


@pytest.mark.parametrize("name", ["index_add_", "scatter_add_", "accumulate", "twice"])
@pytest.mark.parametrize("length", [10, 1000])
def test_a_write_that_raises_halfway_gets_as_far_as_in_eager(name, length):
    program, values = SMALL_WRITES[name], torch.randn(2, 16)
    f = assert_jits_like_eager(program, [torch.ones(length, 16), torch.tensor([3, 4]), values])
    for rows in ([3, length], [3, -1], [3, length - 1]):
        outcomes = []
        for function in (f, program):
            table, error = torch.ones(length, 16), None
            try:
                function(table, torch.tensor(rows), values)
            except (IndexError, RuntimeError) as raised:
                error = type(raised).__name__
            outcomes.append((table, error))
        assert_same(*outcomes)


# Memory


def _most_bytes_alive(trace):
    last = {trace.storage(x): index for index, n in enumerate(trace.lines) for x in n.inputs}
    made = {x: i for i, n in enumerate(trace.lines) for x in n.outputs if trace.storage(x) is x}
    return max(
        sum(x.bytes_hint for x, start in made.items() if start <= index <= last.get(x, start))
        for index in range(len(trace.lines))
    )


@pytest.mark.parametrize(
    "piece",
    [
        lambda part, centres: (part - centres.T).abs() @ centres,
        lambda part, centres: (part - centres.T).abs().median(1, keepdim=True).values,
        lambda part, centres: torch.cdist(part, centres).square().sum(1, keepdim=True),
        lambda part, centres: (part * centres.T).sort().values[:, :2].clone(),
        lambda part, centres: (part * centres.T).sort().values[0, :2].clone(),
    ],
)
def test_pieces_of_a_loop_are_not_all_alive(piece, monkeypatch):
    """There are 24 pieces, each half as large as the limit."""
    monkeypatch.setattr("thunder_like.executors.partition._MOST_HELD_BYTES", 2 * 16 * 512 * 4)
    monkeypatch.setattr("thunder_like.transforms.simplify._LARGE_BYTES", 512)

    def smoothed(points, centres):
        return torch.cat([piece(part, centres) for part in points.split(16)])

    f = assert_jits_like_eager(smoothed, [torch.randn(24 * 16, 1), torch.randn(512, 1)])
    assert _most_bytes_alive(thunder_like.last_traces(f)[-1]) < 8 * 16 * 512 * 4


def _guard_count(f):
    return sum(len(str(prologue).splitlines()) for prologue in thunder_like.last_prologue_traces(f))


@pytest.mark.parametrize("kind", [list, tuple, set, frozenset, dict.fromkeys])
def test_large_vocabulary_is_cheap_to_consult(kind):
    words, x = kind(f"k{i}" for i in range(10_000)), torch.ones(3)

    def scenario(jit):
        f = jit(lambda x, word: x * 2 if word in words else x + 2)
        return [f(x, word) for word in ("k2", "k2", "a", "k77", "b", "k9999", "c", "k5")]

    f = assert_like_eager(scenario, fullgraph=True)
    assert _guard_count(f) < 100 and thunder_like.cache_misses(f) <= 3


@pytest.mark.parametrize(
    ("consult", "is_whole"),
    [
        (lambda words: words.index("k3"), True),
        (lambda words: words.count("k3") + ("new" in words), True),
        (lambda words: len("".join(words[1:4])), True),
        (lambda words: len(max(words)) + len(sorted(words)[0]), False),
        (lambda words: len(set(words)), False),
    ],
)
def test_a_large_list_is_not_guarded_item_by_item_and_its_changes_are_seen(consult, is_whole):
    def scenario(jit):
        words, results = [f"k{i}" for i in range(10_000)], []
        f = jit(lambda x: x * consult(words))
        for change in ("k2", "k2", "k3", "new"):
            words[2] = change
            results.append(f(torch.ones(3)))
        return results

    f = assert_like_eager(scenario, fullgraph=is_whole)
    assert compiled_lines(f) and _guard_count(f) < 200


# Strides


@pytest.mark.parametrize("requires_grad", [False, True])
def test_pooling_a_transposed_sequence_gives_eager_strides(requires_grad):
    x = torch.randn(2, 9, 4, requires_grad=requires_grad)
    assert_jits_like_eager(lambda x: F.max_pool1d(x.mT, 2), [x])


def test_a_draw_shaped_like_a_transposed_tensor_has_eager_strides():
    def scenario(jit):
        f = jit(lambda x: (torch.bernoulli(x, 0.5), x.bernoulli(0.5), x.clone().bernoulli_(0.5)))
        return [y.stride() for _ in range(2) for y in f(torch.ones(3, 4).T)]

    assert_like_eager(scenario, fullgraph=True)


@pytest.mark.parametrize(
    "make",
    [
        lambda x: torch.randint_like(x, 5),
        lambda x: torch.randint_like(x, 2, 5),
        lambda x: torch.linspace(x[0], x[1], 4),
        lambda x: torch.logspace(x[0], 1, 4),
        lambda x: x.new_empty_strided((4,), (1,)).fill_(2),
        lambda x: torch.full_like(x, 3),
    ],
)
def test_no_gradient_passes_through_a_factory(make):
    def scenario(jit):
        f, results = jit(lambda x: (make(x) * x.sin(), make(x))), []
        for _ in range(2):
            x = torch.linspace(0, 1, 4, requires_grad=True)
            product, made = f(x)
            results.append((product, made.requires_grad, torch.autograd.grad(product.sum(), x)))
        return results

    assert_like_eager(scenario, fullgraph=True)
