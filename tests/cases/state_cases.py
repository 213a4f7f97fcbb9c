"""State, effects and control flow: each case takes `jit`, and returns what is compared."""

import collections
import contextlib
import contextvars
import dataclasses
import io

import torch
import torch.nn.functional as F
from torch import nn

from tests.checking import gradients, leaf, small_network

_GAIN = 1.0

# Stale cache: Python state


def rebound_global_is_seen(jit):
    """A global read by a callee is rebound between calls."""
    global _GAIN

    def amplify(x):
        return x * _GAIN

    f = jit(lambda x: amplify(x).tanh())
    x, out = torch.randn(4), []
    for gain in (1.0, 1.0, 0.25, torch.full((4,), -2.0), 1.0):
        _GAIN = gain
        out.append(f(x))
    return out


def rebound_closure_cell_is_seen(jit):
    """Captured variables are rebound to another function and another tensor."""
    activation, offset = torch.relu, torch.zeros(4)
    f = jit(lambda x: activation(x + offset))
    x = torch.randn(4)
    out = [f(x), f(x)]
    activation = torch.sigmoid
    out.append(f(x))
    offset = torch.ones(4)
    return out, f(x)


def context_variable_is_read_on_every_call(jit):
    """A setting reached only through a C-level getter changes between calls."""
    temperature = contextvars.ContextVar("temperature", default=1.0)
    f = jit(lambda logits: (logits / temperature.get()).softmax(-1))
    logits = torch.randn(2, 3)
    out = [f(logits), f(logits)]
    token = temperature.set(0.2)
    out.append(f(logits))
    temperature.reset(token)
    return out, f(logits)


# Stale cache: tensor metadata and ambient modes


def changed_stride_is_seen(jit):
    """One shape arrives contiguous, transposed, strided and broadcast."""
    f = jit(lambda a: (a.sigmoid().reshape(-1), a.is_contiguous()))
    a, wide = torch.randn(3, 3), torch.randn(3, 7)
    return [f(t) for t in (a, a, a.mT, wide[:, 1::2], a[0].expand(3, 3))]


def changed_dtype_and_requires_grad_are_seen(jit):
    """One shape arrives with other dtypes, then needing a gradient."""
    f = jit(lambda a: (a * a).sum(0) / 2)
    a, tracked = torch.arange(6.0).view(2, 3), leaf(2, 3)
    out = [f(t) for t in (a, a, a.double(), a.int(), tracked)]
    out[-1].sum().backward()
    return out, tracked.grad


def autocast_state_is_seen(jit):
    """The same call is made outside, inside and again outside autocast."""
    f = jit(lambda x, w: F.linear(x, w).relu())
    x, w = torch.randint(-3, 4, (2, 2, 4)).float()
    out = [f(x, w), f(x, w)]
    with torch.autocast("cpu", dtype=torch.bfloat16):
        out += [f(x, w), f(x.bfloat16(), w)]
    return out, f(x, w)


def default_dtype_is_seen(jit):
    """Factories and integer true division follow the current default dtype."""
    f = jit(lambda counts: (counts / 3, torch.linspace(0, 1, 3)))
    counts = torch.tensor([1, 2, 4])
    out = [f(counts), f(counts)]
    torch.set_default_dtype(torch.float64)
    try:
        out.append(f(counts))
    finally:
        torch.set_default_dtype(torch.float32)
    return out, f(counts)


# Stale cache: modules


def train_eval_switch_is_seen(jit):
    """The mode is switched through the wrapper, the original and one child."""
    model = nn.Sequential(nn.Linear(3, 3), nn.Dropout(1.0))
    f, x, out = jit(model), torch.randn(2, 3), []
    for switch in (f.train, f.train, f.eval, model.train, model[1].eval):
        switch()
        out.append((f(x), f.training, model.training))
    return out


def replaced_parameter_is_used(jit):
    """A parameter is replaced, another has its data swapped and a third is removed."""
    model = small_network()
    f, x = jit(model), torch.randn(2, 3)
    out = [f(x), f(x)]
    old = model[0].weight
    model[0].weight = nn.Parameter(torch.randn(4, 3))
    out.append(f(x))
    model[2].weight.data = torch.randn(2, 4)
    out.append(f(x))
    model[2].bias = None
    f(x).sum().backward()
    return out, old.grad, gradients(model)


def changed_module_attribute_is_seen(jit):
    """Plain attributes of stock layers are edited between calls."""
    model = nn.Sequential(nn.LeakyReLU(0.1), nn.Softmax(dim=0))
    f, x = jit(model), torch.randn(3, 3)
    out = [f(x), f(x)]
    model[0].negative_slope = 0.9
    out.append(f(x))
    model[1].dim = 1
    return out, f(x)


# In-place operations, views and aliased inputs


def inplace_chain_reaches_the_caller(jit):
    """Reads between several writes to an input each see the value of their moment."""

    def update(grid):
        before = grid.clone()
        column = grid[:, 1]
        grid.clamp_(min=0)
        middle = column * 1
        column.sub_(2)
        grid[0] = before[2]
        return before, middle, column.sum()

    f, grid = jit(update), torch.randn(3, 3)
    return [(f(grid), grid.clone()) for _ in range(3)]


def inputs_that_start_to_alias_are_seen(jit):
    """Arguments are distinct, then one tensor, then overlapping windows of one buffer."""

    def decay_then_compare(state, probe):
        state.mul_(0.5)
        return (probe - 1).abs()

    f = jit(decay_then_compare)
    a, b, buffer = torch.randn(3), torch.randn(3), torch.randn(5)
    out = [f(a, b), f(a, b), f(buffer[:3], buffer[1:4]), f(a, a), f(a, b)]
    return out, a, b, buffer


def outputs_alias_only_what_eager_aliases(jit):
    """Writing to a returned view reaches the input; writing to a returned copy does not."""
    f = jit(lambda a: (a.diagonal(), a.clone(), a * 1, a))
    out = []
    for _ in range(3):
        a = torch.randn(3, 3)
        diagonal, cloned, product, same = f(a)
        diagonal.zero_()
        cloned.add_(5)
        product.neg_()
        out.append((a, cloned, product, same is a))
    return out


# Running statistics


def _buffer_copies(module):
    return {name: b.clone() for name, b in module.named_buffers()}


def batch_norm_statistics_follow_training(jit):
    """Statistics advance once per training call and stand still in eval mode."""
    model = nn.Sequential(nn.BatchNorm2d(2), nn.ReLU(inplace=True))
    f, out = jit(model), []
    for training in (True, True, True, False, False, True):
        model.train(training)
        y = f(torch.randn(3, 2, 2, 2) + 1)
        y.square().mean().backward()
        out.append((y, _buffer_copies(model), gradients(model)))
    return out


def batch_norm_cumulative_average_uses_its_counter(jit):
    """Without a momentum the update factor changes on every call."""
    norm = nn.BatchNorm1d(3, momentum=None)
    f = jit(norm)
    return [(f(torch.randn(5, 3) + step), _buffer_copies(norm)) for step in range(4)]


# Python side effects


def outer_containers_are_updated_on_every_call(jit):
    """A captured list and dict record each call exactly once."""
    history, totals = [], {"rows": 0}

    def step(batch):
        loss = batch.square().mean()
        history.append(loss)
        totals["rows"] += len(batch)
        return loss * 2

    f = jit(step)
    return [f(torch.randn(2, 3)) for _ in range(4)], history, totals


def print_runs_on_every_call_with_real_values(jit):
    """Printed text appears once per call, in order, and shows the call's data."""

    def step(ids):
        print("start")
        doubled = ids * 2
        print("doubled", doubled)
        return doubled + 1

    f, text = jit(step), io.StringIO()
    with contextlib.redirect_stdout(text):
        out = [f(torch.arange(3) + shift) for shift in range(3)]
    return out, text.getvalue()


def forward_updates_its_own_attributes(jit):
    """Forward increments an int attribute and rebinds a buffer."""

    class Smoother(nn.Module):
        def __init__(self):
            super().__init__()
            self.steps = 0
            self.register_buffer("level", torch.zeros(3))

        def forward(self, x):
            self.steps += 1
            self.level = 0.8 * self.level + 0.2 * x
            return self.level / (1 - 0.8**self.steps)

    model = Smoother()
    f, first_level = jit(model), model.level
    return [f(torch.randn(3)) for _ in range(4)], model.steps, model.level, first_level


# Data-dependent control flow


def branch_follows_tensor_value(jit):
    """Inputs of one shape take either branch, after a write that must happen once."""

    def limit(x, visits):
        visits.add_(1)
        if x.norm() > 1:
            return x / x.norm()
        return x * 3

    f, visits, out = jit(limit), torch.zeros(()), []
    for scale in (5.0, 4.0, 0.01, 6.0, 0.02):
        x = (torch.randn(4) * scale).requires_grad_()
        y = f(x, visits)
        out.append((y, torch.autograd.grad(y[0], x)))
    return out, visits


def item_sets_slice_length_and_return_value(jit):
    """A number read from a tensor sizes a slice and is returned."""

    def trim(tokens):
        length = (tokens != 0).sum().item()
        return tokens[:length] + 1, length

    f = jit(trim)
    rows = torch.tensor([[4, 2, 0, 0], [7, 1, 0, 0], [3, 3, 3, 9], [0, 0, 0, 0]])
    return [f(row.clone()) for row in rows]


def boolean_mask_selects_varying_counts(jit):
    """Masked reads, masked writes and nonzero select some, all or no elements."""

    def pick(x, threshold):
        keep = x > threshold
        marked = x.clone()
        marked[keep] = x[keep] * 2
        return x[keep], keep.nonzero(), marked

    f, out = jit(pick), []
    for threshold in (0.0, 0.5, -9.0, 9.0):
        x = leaf(2, 3)
        chosen, places, marked = f(x, torch.tensor(threshold))
        (chosen.sum() + marked.sum()).backward()
        out.append((chosen, places, marked, x.grad))
    return out


# Python language features


def generator_runs_lazily(jit):
    """A generator sees writes made between its steps and is closed early."""
    events = []

    def multiples(t):
        try:
            for factor in range(1, 100):
                yield t * factor
        finally:
            events.append("closed")

    def consume(x):
        work = x.clone()
        stream = multiples(work)
        first = next(stream)
        work.add_(1)
        second = next(stream)
        stream.close()
        events.append("done")
        return first, second

    f = jit(consume)
    return [f(torch.randn(3)) for _ in range(3)], events


def context_manager_brackets_its_block(jit):
    """A generator-based context manager overrides a setting only inside its block."""
    settings = {"power": 1}

    @contextlib.contextmanager
    def override(**changes):
        saved = dict(settings)
        settings.update(changes)
        try:
            yield
        finally:
            settings.update(saved)

    def run(x):
        with override(power=3):
            inner = x ** settings["power"]
        return inner, x ** settings["power"]

    f, x = jit(run), torch.randn(3)
    out = [f(x), f(x)]
    settings["power"] = 2
    return out, f(x), settings


def except_clause_catches_value_dependent_error(jit):
    """A factorisation fails for some values only, and the handler takes over."""

    def factor(matrix):
        try:
            return torch.linalg.cholesky(matrix), "exact"
        except torch.linalg.LinAlgError:
            return matrix.abs().sqrt(), "fallback"

    f = jit(factor)
    return [f(torch.eye(2) * scale) for scale in (4.0, 9.0, -4.0, 1.0)]


def dataclass_and_namedtuple_keep_their_types(jit):
    """A namedtuple goes in, and a fresh dataclass holding another comes out."""
    Span = collections.namedtuple("Span", "low high")

    @dataclasses.dataclass
    class Summary:
        span: Span
        label: str
        notes: list = dataclasses.field(default_factory=list)

    f = jit(lambda span: Summary(span._replace(high=span.high.exp()), "wide"))
    results = [f(Span(torch.randn(2), torch.randn(2))) for _ in range(3)]
    results[1].notes.append("edited")
    return [(type(r) is Summary, r.span.low, r.span.high, r.label, r.notes) for r in results]


def dict_subclass_methods_are_honoured(jit):
    """A dict subclass supplies missing keys, and its contents change between calls."""

    class Weights(dict):
        def __missing__(self, key):
            self[key] = float(len(key))
            return self[key]

    f = jit(lambda x, weights: x * weights["main"] + weights["aux"])
    x, weights = torch.randn(3), Weights(main=2.0)
    out = [f(x, weights), f(x, weights)]
    weights["aux"] = -1.0
    return out, f(x, weights), f(x, Weights()), dict(weights)
