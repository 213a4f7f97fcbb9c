"""A loaded program does what the original did, or the original is refused."""

import collections
import copy
import dataclasses
import inspect
import math
import random

import pytest
import torch
from torch import nn

import thunder_like
from tests.checking import assert_same, compiled_lines, small_network
from thunder_like import ExportError, GraphBreakError


def check(loaded, f, *args, **kwargs):
    for _ in range(2):
        with torch.no_grad():
            want = f(*args, **kwargs)
        assert_same(loaded(*args, **kwargs), want)
    assert compiled_lines(loaded)


def line_of(function, text):
    lines, start = inspect.getsourcelines(function)
    return f"test_exported_programs.py:{start + next(i for i, x in enumerate(lines) if text in x)}"


def test_a_convolutional_network_is_frozen_and_independent_of_its_original(exported):
    layers = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    model = nn.Sequential(*layers, nn.Linear(144, 5)).eval().to(memory_format=torch.channels_last)
    model[1].running_mean.normal_()
    loaded, original = exported(model, torch.randn(2, 3, 8, 8)), copy.deepcopy(model)
    nn.init.zeros_(model[0].weight)
    check(loaded, original, torch.randn(2, 3, 8, 8))
    assert "batch_norm" in str(thunder_like.last_traces(loaded)[0])
    assert "batch_norm" not in str(thunder_like.last_traces(loaded)[-1])


@pytest.mark.parametrize("rank", [1, 3])
def test_signals_and_volumes_run_on_our_convolutions(rank, exported):
    down, up, pool = (
        getattr(nn, f"{name}{rank}d") for name in ("Conv", "ConvTranspose", "MaxPool")
    )
    model = nn.Sequential(down(3, 16, 3), nn.ReLU(), pool(2), nn.GroupNorm(2, 16), up(16, 2, 2, 2))
    loaded = exported(model, torch.randn(2, 3, *[8] * rank))
    check(loaded, model, torch.randn(2, 3, *[8] * rank))
    assert "aten.convolution" not in str(thunder_like.last_traces(loaded)[-1])


def test_explain_reports_on_a_loaded_program(exported):
    loaded, x = exported(thunder_like.jit(small_network()), torch.randn(2, 3)), torch.randn(2, 3)
    assert "has not been called" in str(thunder_like.explain(loaded))
    report = thunder_like.explain(loaded, x)
    assert (report.cache_hits, report.cache_misses, report.breaks) == (1, 1, [])
    assert report.work["cpu"].operators == 3 and report.compiled_time_share > 0
    assert ".size(1) == 3" in thunder_like.last_prologue_traces(loaded)[0].text
    assert repr(loaded) == "<exported Sequential.forward(input)>"


Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Scored:
    score: torch.Tensor
    label: str


def nested(batch, pair, /, scored, *, scale=1.0, **others):
    y = batch["x"][0] * scale + pair.first * scored.score + others["shift"]
    plain = None, 1, -0.0, math.inf, 2j, "text", torch.int8, y.shape
    return {"y": [y, Pair(y + 1, plain)], (1, 2): Scored(y.sum(), scored.label), 3: y.max(0)}


def test_arguments_and_results_keep_their_nesting(exported):
    def arguments():
        x, first, score, shift = torch.randn(4, 3, 2)
        args = {"x": [x], "unused": None}, Pair(first, 7)
        return args, {"scored": Scored(score, "a"), "scale": 2.0, "shift": shift}

    args, kwargs = arguments()
    loaded = exported(nested, *args, **kwargs)
    for args, kwargs in (arguments(), arguments()):
        got, want = loaded(*args, **kwargs), nested(*args, **kwargs)
        assert_same(dataclasses.asdict(got.pop((1, 2))), dataclasses.asdict(want.pop((1, 2))))
        assert_same(got, want)
        assert got["y"][1].second[-1] == torch.Size([3, 2]) and type(got["y"]) is list
        assert type(got[3]) is torch.return_types.max
    assert compiled_lines(loaded)


def test_an_argument_may_be_given_by_position_or_by_keyword(exported):
    def f(x, y, z):
        return x - y * z

    x, y, z = torch.randn(3, 4)
    loaded = exported(f, x, z=z, y=y)
    check(loaded, f, x, y, z)
    check(loaded, f, z=x, y=z, x=y)


def test_the_order_of_keys_is_checked_only_if_it_matters(exported):
    given = {"a": torch.randn(2), "b": torch.randn(2)}
    turned = dict(reversed(given.items()))
    check(exported(lambda d: d["a"] - d["b"], given), lambda d: d["a"] - d["b"], turned)
    with pytest.raises(ValueError, match=r"d has the keys \['b', 'a'\].*in that order"):
        exported(lambda d: torch.cat(list(d.values())), given)(turned)
    with pytest.raises(ValueError, match="in that order"):
        exported(lambda d: d[next(iter(d))] + 1, collections.UserDict(given))(turned)
    assert list(given) == ["a", "b"]
    with pytest.raises(ValueError, match="in that order"):
        exported(lambda **d: torch.cat(list(d.values())), **given)(**turned)


def test_one_tensor_in_two_places_is_two_arguments_unless_the_program_asks(exported):
    def asking(a, b):
        return a + 1 if a is b else a - b

    x, y = torch.randn(2, 3)
    check(exported(torch.sub, x, x), torch.sub, x, y)
    check(same := exported(asking, x, x), asking, y, y)
    with pytest.raises(ValueError, match="b must be the same tensor"):
        same(x, y)
    with pytest.raises(ValueError, match="a and b must be two tensors"):
        exported(asking, x, y)(x, x)


@pytest.mark.parametrize(
    ("args", "kwargs", "error", "message"),
    [
        ((torch.ones(3, 3), [1, 2]), {}, ValueError, r"x has the shape \[3, 3\].*size\(0\) == 2"),
        ((torch.ones(2), [1, 2]), {}, ValueError, r"x has the shape \[2\], but 2 dimensions"),
        ((torch.ones(2, 3).double(), [1, 2]), {}, TypeError, "x has the dtype.*64, but.*32"),
        ((torch.ones(2, 3, device="meta"), [1, 2]), {}, TypeError, "x is on the device meta"),
        ((torch.ones(2, 3).to_sparse(), [1, 2]), {}, TypeError, "x is a subclass, or sparse"),
        ((None, [1, 2]), {}, TypeError, "x is a NoneType, but a tensor"),
        ((torch.ones(2, 3), [1, 2.0]), {}, ValueError, r"n\[1\] is 2.0, but.*the constant 2"),
        ((torch.ones(2, 3), [1]), {}, ValueError, "n has 1 items, but 2"),
        ((torch.ones(2, 3), {}), {}, TypeError, "n is a dict, but a list"),
        ((torch.ones(2, 3),), {}, TypeError, r"n is missing.*\(x, n\)"),
        ((torch.ones(2, 3), [1, 2]), {"m": 1}, TypeError, "m is unexpected"),
        ((torch.ones(2, 3), [1, 2]), {"x": 1}, TypeError, "x is given twice"),
        ((torch.ones(2, 3), [1, 2], 3), {}, TypeError, "3 positional arguments are too many"),
    ],
)
def test_an_input_that_does_not_fit_is_named(exported, args, kwargs, error, message):
    loaded = exported(lambda x, n: x * n[0] + n[1], torch.ones(2, 3), [1, 2])
    loaded(torch.ones(2, 3), [1, 2])
    with pytest.raises(error, match=message):
        loaded(*args, **kwargs)


def test_inputs_may_have_any_strides_and_any_mode_may_be_on(exported):
    model, x = small_network(), torch.randn(3, 8).requires_grad_().t()[::2]
    loaded = exported(model, torch.randn(4, 3))
    check(loaded, model, x)
    assert torch.is_grad_enabled()
    for mode in (torch.inference_mode(), torch.autocast("cpu"), torch.device("meta")):
        with mode:
            got = loaded(x.clone())
        assert_same(got, model(x).detach())


def test_another_default_dtype_is_refused(exported):
    loaded, x = exported(lambda x: x / 2, torch.arange(3)), torch.arange(3)
    check(loaded, lambda x: x / 2, x)
    torch.set_default_dtype(torch.float64)
    try:
        with pytest.raises(TypeError, match=r"the default dtype is torch\.float64"):
            loaded(x)
    finally:
        torch.set_default_dtype(torch.float32)


def test_weights_of_any_dtype_and_layout_are_kept(exported):
    tied = torch.randn(4, 6)
    weights = [
        tied, tied.t(), tied[1:, ::2], torch.randn(1).expand(3), torch.tensor(2), torch.empty(0, 2),
        torch.rand(3) < 0.5, torch.randn(3).bfloat16(), torch.randn(3, dtype=torch.complex128),
    ]  # fmt: skip

    def f(x):
        return [x * weight for weight in weights], x + torch.tensor([1.0, 2.0])

    check(exported(f, torch.ones(1)), f, torch.randn(1))


def test_results_alias_and_inputs_are_written_as_in_eager(exported):
    def f(x, y):
        y[0] += x[0]
        z = x * 2
        return x, y, z, z[1:], z

    loaded = exported(f, *torch.randn(2, 3, 2))
    for y in (torch.randn(3, 2), torch.randn(2, 3).t()):
        x, twin = torch.randn(3, 2), y.clone()
        got = loaded(x, y)
        assert_same(got, f(x, twin))
        assert got[0] is x and got[1] is y and got[2] is got[4] and got[3]._base is got[2]
    assert compiled_lines(loaded)
    with pytest.raises(ValueError, match="x and y share memory"):
        loaded(y, y)


def test_a_buffer_that_is_written_is_the_loaded_programs_own_state(exported):
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))

    def f(x):
        return model(x), model[1].running_mean + 0, model[1].num_batches_tracked * 1

    loaded = exported(f, torch.randn(5, 3))
    assert model[1].num_batches_tracked == 0
    check(loaded, f, torch.randn(5, 3))


def test_random_numbers_are_drawn_by_each_call(exported):
    x = torch.ones(1000)
    loaded = exported(lambda x: nn.functional.dropout(x, 0.25) + torch.rand(1000) * 1e-3, x)
    torch.manual_seed(1)
    first, second = loaded(x), loaded(x)
    torch.manual_seed(1)
    assert torch.equal(first, loaded(x)) and not torch.equal(first, second)
    assert 150 < (first < 0.5).sum() < 350 and compiled_lines(loaded)


def test_a_custom_function_and_a_checkpoint_are_exported_as_their_forwards(exported):
    class Twice(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x * 2

        @staticmethod
        def backward(context, cotangent):
            return cotangent

    model = small_network()

    def f(x):
        with torch.enable_grad():
            y = Twice.apply(model(x)).detach()
        return torch.utils.checkpoint.checkpoint(torch.sin, y, use_reentrant=False)

    check(exported(f, torch.randn(2, 3)), f, torch.randn(2, 3))


def test_a_bad_index_raises_eagers_error(exported):
    table = nn.Embedding(5, 4)
    loaded = exported(lambda ids: table(ids) * 2, torch.tensor([1, 2]))
    for _ in range(2):
        with pytest.raises(IndexError, match="index out of range in self"):
            loaded(torch.tensor([1, 5]))
    check(loaded, lambda ids: table(ids) * 2, torch.tensor([4, 0]))


def test_a_jitted_function_may_call_a_loaded_program(exported):
    model, x = small_network(), torch.randn(2, 3)
    loaded = exported(model, x)
    check(thunder_like.jit(lambda x: loaded(x + 1) * 2), lambda x: model(x + 1) * 2, x)


@pytest.mark.filterwarnings("error:Dynamo")
def test_torch_compile_leaves_a_loaded_program_alone(exported):
    model, x = small_network().requires_grad_(False), torch.randn(2, 3)
    loaded = exported(model, x)
    compiled = torch.compile(lambda x: loaded(x + 1) * 2, backend="eager")
    for _ in range(2):
        assert_same(compiled(x), model(x + 1) * 2)
    assert compiled_lines(loaded)


def branches(x):
    y = x + 1
    return y if y.sum() > 0 else x


def prints(x):
    y = x + 1
    print(y)
    return y


def draws(x):
    y = x + 1
    return y * random.random()


@pytest.mark.parametrize("f", [branches, prints, draws])
def test_a_break_is_refused_with_its_line(export, tmp_path, f):
    with pytest.raises(
        GraphBreakError, match=f"test_exported_programs.py:{f.__code__.co_firstlineno + 2}"
    ):
        export(f, torch.ones(2))
    assert not list(tmp_path.iterdir())


class Counting(nn.Module):
    calls, seen = 0, []

    def forward(self, x, how, given):
        match how:
            case "calls":
                self.calls += 1
            case "seen":
                self.seen.append(x)
            case "Counting.calls":
                Counting.calls = 5
            case "its argument given":
                given.append(x)
            case "a mode of torch's":
                torch.set_grad_enabled(True)
            case "nothing":
                self.training = False
                self.training = True
        return x + 1


@pytest.mark.parametrize(
    ("what", "line"),
    [
        ("calls", "+= 1"),
        ("seen", "seen.append"),
        ("Counting.calls", "= 5"),
        ("its argument given", "given.append"),
        ("a mode of torch's", "set_grad_enabled"),
    ],
)
def test_a_side_effect_is_refused_with_its_line(export, what, line):
    model, given = Counting(), []
    with pytest.raises(ExportError, match=f"changes .*{what}.*{line_of(Counting, line)}"):
        export(model, torch.ones(2), what, given)
    assert (model.calls, model.seen, given) == (0, [], [])


def test_a_change_that_is_undone_is_no_side_effect(exported):
    check(
        exported(Counting(), torch.ones(2), "nothing", []),
        Counting(),
        torch.randn(2),
        "nothing",
        [],
    )


@torch.library.custom_op("exporting_tests::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


twice.register_fake(torch.empty_like)


@pytest.mark.parametrize(
    ("f", "argument", "message"),
    [
        (
            lambda x: twice(x),
            torch.ones(2),
            "twice.* is not one of torch's own.*test_exported_programs.py",
        ),
        (lambda x: [x, Counting], torch.ones(2), r"result\[1\] is a type, which cannot be stored"),
        (lambda x: x, {"a": object()}, r"x\['a'\] is a object"),
        (lambda x: x @ x, torch.ones(2, 3), "the call fails at test_exported_programs.py"),
        (lambda x: x.as_strided((2,), (1,), 1), torch.ones(3), "the place of x in its storage"),
    ],
)
def test_what_a_file_cannot_hold_is_refused(export, f, argument, message):
    with pytest.raises(ExportError, match=message):
        export(f, argument)


def test_a_tensor_in_place_of_the_arguments_is_refused(tmp_path):
    with pytest.raises(TypeError, match=r"`args` is a tuple of arguments, such as \(x,\)"):
        thunder_like.export(torch.relu, tmp_path / "file", torch.ones(2))
