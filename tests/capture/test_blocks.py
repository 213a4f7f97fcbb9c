"""Repeated layers are replayed, and layers that only look alike are not taken for one another."""

import contextvars
import functools
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import thunder_like
from tests.capture.replaying import assert_replays_as_interpreted
from tests.capture.scenarios import Holder
from tests.checking import gradients
from thunder_like.capture.tracer import Tracer

LAYERS, ODD_ONE = 7, 5
REPLAYED = LAYERS - 2  # the first two are taped


class Layer(nn.Module):
    def __init__(self, index, body, shared):
        super().__init__()
        self.index, self.shared, self.scale, self.mode = index, shared, 0.5, "plain"
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.activation, self.body = torch.tanh, body
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x, state, **options):
        return self.body(self, x, state)


class Stack(nn.Module):
    def __init__(self, body, layers=LAYERS):
        super().__init__()
        self.shared = Holder(factor=2.0, calls=0, log=[], table=dict(enumerate("abcdefgh")))
        self.gain = nn.Parameter(torch.ones(()))
        self.layers = nn.ModuleList(Layer(i, body, self.shared) for i in range(layers))

    def forward(self, x):
        x = x * self.gain
        state = Holder(slots=[Holder(value=None) for _ in self.layers], seen=[], total=0, first=x)
        for layer in self.layers:
            x = layer(x, state, unused=True)
        return x, [slot.value for slot in state.slots], state.seen, state.total


def check(body, prepare=None, change=None, rows=(3,), context=None, **options):
    def scenario(jit):
        model = Stack(body)
        if prepare:
            prepare(model)
        jitted, found = jit(model), []
        for count in (*rows, rows[-1], None):
            if count is None and change:
                change(model)
            with (context or torch.enable_grad)():
                result = jitted(torch.randn(count or rows[-1], 4))
            if result[0].requires_grad:
                result[0].sum().backward()
            buffers = [x.clone() for x in model.buffers()]
            found.append(
                (result, gradients(model), buffers, model.shared.calls, [*model.shared.log])
            )
        return found

    return assert_replays_as_interpreted(scenario, **options)


def plain(self, x, state):
    hidden = self.activation(self.first(x)) * self.scale
    if self.mode == "negated":
        hidden = -hidden
    return x + self.second(hidden.t().t()) / self.shared.factor


def cached(self, x, state):
    slot = state.slots[self.index]
    slot.value = self.first(x)[:, :2]
    return x + slot.value.sum() * self.index


def counting(self, x, state):
    self.shared.calls += 1
    self.shared.log.append(f"layer {self.index}: {self.shared.table[self.index]}")
    state.total += 10
    state.seen.append({"index": self.index, "output": [self.first(x)]})
    return x * len(state.seen) + state.total


def hidden_index(self, x, state):
    def total(**numbers):
        return sum(numbers.values())

    first, second = [self.index, 2]
    return x + total(first=first, second=second) + len([self.index] * 2)


def writing(self, x, state):
    self.count += 1
    hidden = self.first(x)
    column = hidden[:, 0]
    hidden.mul_(2)
    hidden += column[:, None].clone()
    return hidden * column.sum()


def switching_modes(self, x, state):
    with torch.no_grad():
        fixed = self.first(x)
    with torch.autocast("cpu"):
        rough = self.second(x).detach()
    return x * fixed.tanh() + rough * 0


def catching(self, x, state):
    try:
        return self.missing(x)
    except AttributeError:
        return self.first(x) + getattr(self, "absent", 1)


def looping(self, x, state):
    for name, child in self.named_children():
        x = child(x) * len(name)
    return sum(part.mean() for part in x.chunk(2, -1)) + x


def with_closure(self, x, state):
    def later():
        return self.index

    state.seen.append(later())
    return functools.partial(F.linear, bias=self.first.bias)(x, self.second.weight)


def drawing(self, x, state):
    return x + F.dropout(self.first(x), 0.5)


def checkpointed(self, x, state):
    return checkpoint(lambda y: self.first(y).sin() * self.index, x, use_reentrant=False)


def reading_constants(self, x, state):
    return self.first(x) * torch.tensor([self.index, 2]).sum().item()


VARIABLE = contextvars.ContextVar("variable")


def with_context_variable(self, x, state):
    token = VARIABLE.set(self.first)
    x = VARIABLE.get()(x)
    VARIABLE.reset(token)
    return x


@pytest.mark.parametrize(
    "body",
    [
        plain, cached, counting, hidden_index, writing, switching_modes, catching, looping,
        with_closure, drawing, checkpointed, reading_constants, with_context_variable,
    ],
)  # fmt: skip
@pytest.mark.parametrize("context", [torch.enable_grad, torch.no_grad])
def test_layers_that_are_alike_are_replayed(body, context):
    replays = check(body, context=context, exact=True)
    assert replays.finished >= REPLAYED and not replays.diverged


@pytest.mark.parametrize("body", [plain, cached, writing])
def test_symbolic_sizes(body):
    assert check(body, rows=(3, 5, 6)) == (2 * REPLAYED, 0)


def test_inference_mode():
    assert check(cached, context=torch.inference_mode) == (REPLAYED, 0)


def test_autocast_casts_a_shared_weight_once():
    def tie(model):
        for layer in model.layers:
            layer.second = model.layers[0].second

    def body(self, x, state):
        return x + self.second(x).detach() * 0

    assert check(body, tie, context=functools.partial(torch.autocast, "cpu")).finished


def hooking(choose):
    def add_hook(model):
        hooks = choose(model.layers[ODD_ONE])._forward_hooks
        hooks[0] = lambda module, inputs, output: output * 2  # a handle's key would keep growing

    return add_hook


def setting(name, value):
    return lambda model: setattr(model.layers[ODD_ONE], name, value)


def tie_weights(model):
    model.layers[ODD_ONE].second.weight = model.layers[ODD_ONE].first.weight


def transpose_weight(model):
    weight = model.layers[ODD_ONE].first.weight
    weight.data = weight.data.t()


DIFFERENCES = {
    "a float": setting("scale", 3.0),
    "a string": setting("mode", "negated"),
    "a function": setting("activation", torch.sin),
    "a body": setting("body", cached),
    "a shared object": setting("shared", Holder(factor=7.0)),
    "a child's class": setting("first", nn.Sequential(nn.Linear(4, 4), nn.ReLU())),
    "no bias": lambda model: setattr(model.layers[ODD_ONE].first, "bias", None),
    "a hook": hooking(lambda layer: layer),
    "a child's hook": hooking(lambda layer: layer.first),
    "a child's forward": lambda model: setattr(model.layers[ODD_ONE].first, "forward", torch.cos),
    "a frozen weight": lambda model: model.layers[ODD_ONE].first.requires_grad_(False),
    "tied weights": tie_weights,
    "a weight's strides": transpose_weight,
}


@pytest.mark.parametrize("name", DIFFERENCES)
def test_one_layer_differs(name):
    assert check(plain, prepare=DIFFERENCES[name]).finished >= REPLAYED - 1


@pytest.mark.parametrize("name", DIFFERENCES)
def test_a_replayed_layer_is_guarded(name):
    assert check(plain, change=DIFFERENCES[name]).finished >= 2 * REPLAYED - 1  # two compilations


def branching_after_an_effect(self, x, state):
    self.shared.log.append(self.index)
    self.count += 1
    return self.first(x) if self.index != ODD_ONE else self.second(x)


def branching_on_a_length(self, x, state):
    return self.first(x) if self.shared.table[self.index].replace("f", "") else self.second(x)


def comparing_objects(self, x, state):
    return self.first(x) * (2 if self.left is self.right else 3)


def comparing_with_a_shared_object(self, x, state):
    return x * (2 if self.first is self.shared.favourite else 3)


def reading_a_tensor_attribute(self, x, state):
    y = self.first(x)
    y.factor = 2 + getattr(x, "factor", 0)
    return y * y.factor


def computing_a_constant(self, x, state):
    return x * torch.tensor(self.index // ODD_ONE).item()


def share_one_object(model):
    for layer in model.layers:
        layer.left, layer.right = Holder(), Holder()
    model.layers[ODD_ONE].right = model.layers[ODD_ONE].left


def choose_favourite(model):
    model.shared.favourite = model.layers[ODD_ONE].first


@pytest.mark.parametrize(
    ("body", "prepare"),
    [
        (branching_after_an_effect, None),
        (branching_on_a_length, None),
        (comparing_objects, share_one_object),
        (comparing_with_a_shared_object, choose_favourite),
        (computing_a_constant, None),
    ],
)
def test_a_difference_that_shows_only_on_the_way(body, prepare):
    replays = check(body, prepare)
    assert replays.finished and replays.diverged


def test_attributes_of_traced_tensors():
    assert check(reading_a_tensor_attribute).finished


@pytest.mark.parametrize("owner", ["shared", "state", "type"])
def test_shared_state_changes_between_layers(owner):
    class Changing(Stack):
        factor = 2.0

        def forward(self, x):
            state = Holder(factor=2.0)
            target = {"shared": self.shared, "state": state, "type": Changing}[owner]
            for index, layer in enumerate(self.layers):
                if index == ODD_ONE:
                    target.factor = 5.0
                x = layer(x * self.gain, state)
            target.factor = 2.0
            return x

    def body(self, x, state):
        return self.first(x) * self.shared.factor + state.factor - Changing.factor

    def scenario(jit):
        model = jit(Changing(body))
        return [model(torch.ones(3, 4)) for _ in range(2)]

    assert assert_replays_as_interpreted(scenario).finished >= ODD_ONE - 2


def test_the_grad_mode_changes_between_layers():
    class Freezing(Stack):
        def forward(self, x):
            outputs = []
            for index, layer in enumerate(self.layers):
                with torch.set_grad_enabled(index != ODD_ONE):
                    outputs.append(layer(x, None))
            return outputs

    def scenario(jit):
        model = jit(Freezing(plain))
        return [model(torch.ones(3, 4)) for _ in range(2)]

    assert assert_replays_as_interpreted(scenario) == (REPLAYED - 1, 0)


def test_one_cell_is_called_at_each_time_step():
    def scenario(jit):
        cell = Layer(0, plain, Holder(factor=2.0))

        def unroll(inputs):
            hidden = inputs[0] * 0
            for x in inputs:
                hidden = cell(hidden + x, None)
            return hidden

        function = jit(unroll)
        return [function(torch.ones(LAYERS + 1, 3, 4)) for _ in range(2)]

    assert assert_replays_as_interpreted(scenario).finished >= REPLAYED


def test_layers_inside_a_module_that_is_one_of_a_kind():
    def scenario(jit):
        model = jit(nn.Sequential(nn.Tanh(), Stack(plain)))
        return [model(torch.ones(3, 4))[0] for _ in range(2)]

    assert assert_replays_as_interpreted(scenario) == (REPLAYED - 1, 0)


def test_each_layer_warns():
    def body(self, x, state):
        warnings.warn(f"layer {self.index}", stacklevel=1)
        return self.first(x)

    def scenario(jit):
        model = jit(Stack(body))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            model(torch.ones(3, 4))
            model(torch.ones(3, 4))
        return [(str(x.message), x.lineno) for x in caught]

    assert assert_replays_as_interpreted(scenario) == (REPLAYED, 0)


def test_a_break_in_one_layer():
    def body(self, x, state):
        state.seen.append(self.first(x))
        return x * (x.sum().item() if self.index == ODD_ONE else 2)

    replays = check(body, fullgraph=False)
    assert replays.finished and replays.diverged


def test_an_error_in_one_layer_is_eagers_own():
    def body(self, x, state):
        self.shared.log.append(self.index)
        return self.first(x) * {1: 1, 2: 1, 3: 1, 4: 1, 0: 1}[self.index]

    model = Stack(body)
    with pytest.raises(KeyError, match="5"):
        thunder_like.jit(model)(torch.ones(3, 4))
    assert model.shared.log == [0, 1, 2, 3, 4, 5]


def test_a_number_that_the_first_two_layers_happen_to_share():
    def body(self, x, state):
        state.total += self.index
        return self.first(x) + state.total

    assert check(body) == (REPLAYED - 1, 1)


def test_layers_that_keep_diverging_end_the_replays():
    def body(self, x, state):
        return self.first(x) if self.index % 4 != 3 else self.second(x)

    def scenario(jit):
        model = jit(Stack(body, layers=24))
        return [model(torch.ones(3, 4))[0] for _ in range(2)]

    assert assert_replays_as_interpreted(scenario).diverged == 3


def test_more_layers_take_few_more_instructions(monkeypatch):
    step, counts = Tracer.step, []

    def counting_step(tracer):
        counts[-1] += 1
        step(tracer)

    def deep(self, x, state):
        for _ in range(20):
            x = plain(self, x, state)
        return x

    monkeypatch.setattr(Tracer, "step", counting_step)
    for layers in (4, 32):
        counts.append(0)
        model, x = Stack(deep, layers), torch.ones(3, 4)
        jitted = thunder_like.jit(model, executors=["torch"], fullgraph=True)
        for _ in range(2):
            torch.testing.assert_close(jitted(x)[0], model(x)[0])
    assert counts[1] < 2.5 * counts[0]
