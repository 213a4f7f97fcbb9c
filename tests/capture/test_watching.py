"""Skipping the checks of an unchanged model must not let any change pass unseen."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import thunder_like
from tests.capture.scenarios import Holder
from thunder_like.capture.guards import stamps, watching


@pytest.fixture(autouse=True, params=["words", "versions"])
def _route(request, monkeypatch):
    if request.param == "versions":
        monkeypatch.setattr(stamps, "_can_read_words", lambda: False)


class Layer(nn.Module):
    def __init__(self, settings):
        super().__init__()
        self.linear, self.activation = nn.Linear(4, 4), nn.Tanh()
        self.scale, self.shape, self.options, self.settings = 0.5, (-1, 4), {"shift": 1}, settings
        self.offsets, self.plain = [0.25], torch.ones(4)
        self.register_buffer("gain", torch.ones(4))

    def forward(self, x):
        x = self.activation(self.linear(x)) * self.scale + self.options["shift"] + self.offsets[0]
        x = x.reshape(self.shape).reshape(-1, 4) * self.settings.factor
        return x * self.gain * self.plain if self.training else x


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.settings = Holder(factor=0.9)
        self.layers = nn.ModuleList(Layer(self.settings) for _ in range(20))

    def forward(self, x, notes=None):
        for layer in self.layers:
            if notes is not None:
                notes["shift"] = 3
            x = layer(x)
        return x


class Doubled(nn.Module):
    def forward(self, x):
        return 2 * x


def checked_until_watched(model, jitted, *arguments):
    """Compare with eager, until a call has no need of the watched checks."""
    for x in torch.randn(30, 3, 4):
        torch.testing.assert_close(jitted(x, *arguments), model(x, *arguments))
        (segment,) = jitted._jit_compiler.latest
        if (watch := segment.guards.function.__globals__["_watch"])._kept:
            break
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(watch, "_check", None)
        torch.testing.assert_close(jitted(x, *arguments), model(x, *arguments))


def watched():
    model = Stack()
    jitted = thunder_like.jit(model, fullgraph=True, executors=["torch"])
    checked_until_watched(model, jitted)
    return model, jitted


CHANGES = {
    "a number": lambda layer: setattr(layer, "scale", 0.75),
    "a tuple": lambda layer: setattr(layer, "shape", (4, -1)),
    "the mode": lambda layer: layer.gain.fill_(2) is None or layer.eval(),
    "an item": lambda layer: layer.options.update(shift=2),
    "an item of a list": lambda layer: layer.offsets.insert(0, 4.0),
    "a shared object": lambda layer: setattr(layer.settings, "factor", 0.3),
    "sharing": lambda layer: setattr(layer, "settings", Holder(factor=0.1)),
    "a parameter": lambda layer: setattr(layer.linear, "weight", nn.Parameter(torch.eye(4))),
    "an absent parameter": lambda layer: setattr(layer.linear, "bias", None),
    "a buffer": lambda layer: setattr(layer, "gain", torch.randn(4)),
    "a plain tensor": lambda layer: setattr(layer, "plain", torch.randn(4)),
    "a tensor's shape": lambda layer: setattr(layer.gain, "data", torch.randn(1, 1)),
    "a module": lambda layer: setattr(layer, "activation", nn.ReLU()),
    "a module of the same class": lambda layer: setattr(layer, "linear", nn.Linear(4, 4)),
    "a class": lambda layer: setattr(layer.activation, "__class__", Doubled),
    "a method": lambda layer: setattr(layer.activation, "forward", torch.sin),
    "all attributes": lambda layer: setattr(layer, "__dict__", {**vars(layer), "scale": 3.0}),
    "a hook": lambda layer: layer.linear.register_forward_hook(lambda module, x, y: y + 1),
    "a parametrization": lambda layer: parametrize.register_parametrization(
        layer.linear, "weight", Doubled()
    ),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_every_change_is_seen(change):
    model, jitted = watched()
    change(model.layers[-1])
    for x in torch.randn(2, 3, 4):
        torch.testing.assert_close(jitted(x), model(x))


def test_the_reason_names_what_changed():
    model, jitted = watched()
    model.layers[17].options["shift"] = "two"
    with pytest.raises(TypeError):
        jitted(torch.randn(3, 4))
    model.layers[17].options["shift"] = 2
    checked_until_watched(model, jitted)
    assert "shift was 1, and is now 2" in str(thunder_like.explain(jitted))


def test_a_dictionary_that_is_written_must_not_become_a_watched_one():
    model = Stack()
    jitted = thunder_like.jit(model, fullgraph=True, executors=["torch"])
    checked_until_watched(model, jitted, {"shift": 1})
    twin, x = copy.deepcopy(model), torch.randn(3, 4)
    torch.testing.assert_close(
        jitted(x, model.layers[-1].options), twin(x, twin.layers[-1].options)
    )


def test_a_model_that_keeps_changing_is_seldom_stamped(monkeypatch):
    (model, jitted), stamp_of, made = watched(), stamps.stamp_of, []
    monkeypatch.setattr(watching, "stamp_of", lambda *parts: made.append(1) or stamp_of(*parts))
    for count in range(100):
        model.layers[-1].count, x = count, torch.randn(3, 4)
        torch.testing.assert_close(jitted(x), model(x))
    assert 1 <= len(made) <= 4 and thunder_like.cache_misses(jitted) == 1


def test_nothing_outlives_its_use():
    model, jitted = watched()
    compiler = jitted._jit_compiler
    gc.collect()
    gc.disable()
    try:
        buffer, removed = weakref.ref(model.layers[-1].gain), weakref.ref(model.layers[-2].linear)
        model.layers[-1].gain, model.layers[-2].linear = torch.ones(4), nn.Linear(4, 4)
        assert buffer() is None
        checked_until_watched(model, jitted)
        assert removed() is None
        last = weakref.ref(model.layers[-1])
        del model, jitted
        assert last() is None and compiler.entry.segments
    finally:
        gc.enable()


@pytest.mark.parametrize("kind", [nn.Linear, lambda *sizes: nn.Sequential(nn.Linear(*sizes))])
def test_a_segment_that_no_longer_runs_lets_go_of_replaced_modules(kind):
    model, jitted = watched()
    weights = [weakref.ref(layer.linear.weight) for layer in model.layers]
    for layer in model.layers:
        layer.linear = kind(4, 4)
    with torch.no_grad():
        checked_until_watched(model, jitted)
    assert not any(weight() is not None for weight in weights)


def test_the_modules_may_be_a_small_part_of_what_is_checked():
    class Adding(Stack):
        def forward(self, x, numbers):
            return super().forward(x) + sum([len(row) + sum(row) for row in numbers])

    model, numbers = Adding(), [[1] * 100 for _ in range(70)]
    jitted = thunder_like.jit(model.forward, fullgraph=True, executors=["torch"])
    checked_until_watched(model, jitted, numbers)


def test_a_change_after_a_break_is_seen():
    class Breaking(Stack):
        def forward(self, x):
            x = super().forward(x)
            print(end="")
            return super().forward(x)

    model = Breaking()
    jitted = thunder_like.jit(model, executors=["torch"])
    for count, x in enumerate(torch.randn(8, 3, 4)):
        if count == 6:
            model.layers[-1].options["shift"] = 5
        torch.testing.assert_close(jitted(x), model(x))
    assert "tanh" in str(thunder_like.last_traces(jitted)[0])
