import html.parser
import json
import linecache
import logging
import os
import random
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from torch.nn.utils import rnn

import thunder_like
from tests.checking import saved_for_backward
from thunder_like import explain, jit
from thunder_like.capture import Change
from thunder_like.ir import Obstacle
from thunder_like.runtime.segments import MOST_COMPILATIONS
from thunder_like.tools import advice


def code_at(finding):
    return linecache.getline(*finding.location).strip()


class Page(html.parser.HTMLParser):
    def __init__(self, shown):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(shown._repr_html_())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


def branching(x):
    y = x.sin()
    if y.sum() > 0:
        y = y * 2
    return y + y.repeat(100).tolist()[0]


def test_before_any_call():
    assert str(explain(jit(branching))) == "branching has not been called yet."


def test_only_jitted_objects_are_explained():
    with pytest.raises(TypeError, match="something that `jit` returned"):
        explain(branching)


def test_breaks_name_the_line_and_a_way_out():
    jitted = jit(branching)
    jitted(torch.ones(4))
    jitted(torch.ones(4))
    report = explain(jitted)
    assert (report.cache_misses, report.cache_hits, len(report.segments)) == (1, 1, 3)
    branch, item = report.breaks
    assert code_at(branch) == "if y.sum() > 0:" and "torch.where" in branch.way_out
    assert code_at(item) == "return y + y.repeat(100).tolist()[0]" and "as a tensor" in item.way_out
    assert [segment.end for segment in report.segments] == [branch.location, item.location, None]
    assert "if y.sum() > 0:" in str(report) and branch.way_out in str(report)


def test_recompilations_give_the_old_and_new_value():
    class Scaled(torch.nn.Module):
        def forward(self, x):
            factor = 2 if self.mode == "double" else 3
            return x * factor

    jitted = jit(Scaled())
    jitted.mode = "double"
    jitted(torch.ones(4))
    jitted(torch.ones(6))
    jitted.mode = "triple"
    jitted(torch.ones(6))
    size, mode = explain(jitted).recompilations
    assert size.reason == "x.shape was [4], and is now [6]" and "mark_dynamic" in size.way_out
    assert code_at(size) == "def forward(self, x):"
    assert mode.reason == "mode was 'double', and is now 'triple'"
    assert code_at(mode) == 'factor = 2 if self.mode == "double" else 3'


def test_giving_up_is_a_native_run():
    jitted = jit(lambda x, n: x + n, executors=["torch"], dynamic=False)
    with pytest.warns(UserWarning, match="natively"):
        for n in range(MOST_COMPILATIONS + 2):
            jitted(torch.ones(2), n)
    (native,) = explain(jitted).native_runs
    assert f"compiled {MOST_COMPILATIONS} times" in native.reason
    assert "recompilations" in native.way_out and "lambda x, n" in code_at(native)


@pytest.mark.usefixtures("lenient")
def test_a_region_that_does_not_compile_is_a_fallback():
    class Unable(thunder_like.Executor):
        def can_fuse(self, line):
            return True

    def f(x):
        return x.sin().cos()

    jitted = jit(f, executors=[Unable("unable")])
    with pytest.warns(UserWarning, match="next executor"):
        jitted(torch.ones(4))
    report = explain(jitted)
    (fallback,) = report.fallbacks
    assert "unable could not compile" in fallback.reason
    assert code_at(fallback) == "return x.sin().cos()"
    assert report.shares == {"torch": 1.0}


def test_work_is_divided_among_the_executors():
    jitted = jit(lambda x: x.view(-1).sin().sort().values.cos())
    jitted(torch.ones(10, 10))
    report = explain(jitted)
    assert (report.work["cpu"].operators, report.work["cpu"].bytes) == (2, 1600)
    assert (report.work["torch"].operators, report.work["torch"].bytes) == (1, 1600)
    assert report.shares == {"cpu": 0.5, "torch": 0.5}
    assert {"capture", "passes", "executors"} <= set(report.seconds)


def test_saved_bytes_are_those_that_autograd_holds():
    layers = torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 2)
    jitted, x = jit(torch.nn.Sequential(*layers), fullgraph=True), torch.randn(16, 8)
    held, result = saved_for_backward(jitted, x)
    for given in (x, *jitted.parameters()):
        held.pop(given.data_ptr(), None)
    before = explain(jitted)
    assert before.saved_bytes == sum(held.values()) > 0
    result.sum().backward()
    assert explain(jitted).work["cpu"].operators > before.work["cpu"].operators


def test_with_arguments_it_times_a_call_that_does_not_compile():
    jitted = jit(branching)
    report = explain(jitted, torch.ones(4))
    assert (report.cache_misses, report.cache_hits) == (1, 1)
    assert 0 < report.compiled_time_share < 1
    assert explain(jitted).compiled_time_share is None
    torch.testing.assert_close(jitted(torch.ones(4)), branching(torch.ones(4)))


def test_json_holds_the_findings_and_the_totals():
    jitted = jit(branching)
    jitted(torch.ones(4, requires_grad=True))
    report = explain(jitted)
    data = json.loads(report.to_json())
    assert data == report.to_dict()
    assert data["breaks"][0]["location"] == {"file": __file__, "line": report.breaks[0].location[1]}
    assert data["saved_bytes"] == report.saved_bytes
    assert data["work"]["cpu"]["operators"] == report.work["cpu"].operators


def test_names_stay_text():
    key = "<b onclick='f()'><img src=x>\x1b[2J"

    def f(table):
        return table[key] * len("<script>")

    f.__qualname__ = "<u>f</u>\x1b[2J"
    jitted = jit(f)
    jitted({key: torch.ones(2)})
    jitted({key: torch.ones(3)})
    page = Page(explain(jitted))
    assert page.tags == {"div", "p", "br", "b", "table", "tr", "th", "td"}
    assert "<u>f</u>" in page.text and "<img src=x>" in page.text
    assert "\x1b" not in str(explain(jitted))
    for listing in (*thunder_like.last_traces(jitted), *thunder_like.last_prologue_traces(jitted)):
        page = Page(listing)
        assert page.tags == {"pre", "span"} and page.text == str(listing)


def test_regions_show_their_loops_and_code():
    jitted = jit(lambda x: (x.exp() + 1).sum(1))
    jitted(torch.ones(4, 64))
    region = thunder_like.regions(thunder_like.last_traces(jitted)[-1])["cpu_fusion0"]
    assert region.executor == "cpu" and region.operators[0] == "aten.exp"
    assert "exp(" in region.loop_ir and "fadd" in region.code
    with pytest.raises(TypeError, match="last_traces"):
        thunder_like.regions(jitted)


def test_the_logger_tells_of_breaks_and_recompilations(caplog):
    jitted = jit(branching, executors=["torch"])
    with caplog.at_level(logging.INFO, "thunder_like"):
        jitted(torch.ones(4))
        jitted(torch.ones(5))
    assert "bool() needs a tensor's values" in caplog.text
    assert "x.shape was [4], and is now [5]" in caplog.text
    assert "def forward" not in caplog.text


def test_the_logging_switch():
    program = "import torch, thunder_like; thunder_like.jit(lambda x: x.sin())(torch.ones(2))"
    environment = os.environ | {"THUNDER_LIKE_LOG": "debug"}
    done = subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, text=True, check=True
    )
    assert "[thunder_like] compiled a segment" in done.stderr
    assert "cpu_fusion0" in done.stderr and "def prologue" in done.stderr


def test_each_change_of_a_tensor_is_named():
    jitted = thunder_like.jit(torch.sin)
    jitted(torch.ones(2, 3)), jitted(torch.ones(3, 2, dtype=torch.float64))
    (recompilation,) = thunder_like.explain(jitted).recompilations
    assert "shape was [2, 3]" in recompilation.reason and "stride" not in recompilation.reason
    assert "dtype was torch.float32" in recompilation.reason
    assert "Each type" in recompilation.way_out


def test_shares_count_what_runs_natively():
    def waiting(x):
        x = x.sin()
        time.sleep(0.2)
        return x

    jitted = jit(waiting, executors=["torch"])
    jitted(torch.ones(4))
    report = explain(jitted)
    assert report.shares["native"] > 0.5 and sum(report.shares.values()) == pytest.approx(1)
    assert "100%" not in str(report) and "Native code took" in str(report)


def test_a_backward_is_not_counted_as_native():
    jitted = jit(lambda x: x.sin().sum().backward(), executors=["torch"])
    jitted(torch.ones(4, requires_grad=True))
    assert explain(jitted).shares == {"torch": 1.0}


class Autoencoder(torch.nn.Module):
    def encode(self, x):
        return x.sin()

    def decode(self, x):
        return x.cos()

    def forward(self, x):
        return self.decode(self.encode(x))


def test_other_methods_of_a_module_are_said_to_run_natively():
    model = jit(Autoencoder())
    model.encode(torch.ones(2))
    text = str(explain(model))
    assert "has not been called" not in text and "run natively: encode, decode." in text
    with pytest.raises(TypeError, match=r"`jit\(module.encode\)` would"):
        explain(model.encode)
    model.encode = jit(model.encode, fullgraph=True)
    model.encode(torch.ones(2))
    assert explain(model).native_methods == ["decode"] and explain(model.encode).work


def test_a_function_inside_another_trace_says_so():
    inner = jit(branching)
    jit(lambda x: inner(x), executors=["torch"])(torch.ones(2))
    assert str(explain(inner)).startswith("branching is part of another jitted object's trace")


def reasons(function, *calls, **options):
    jitted = jit(function, executors=["torch"], **options)
    for args, kwargs in calls:
        jitted(*args, **kwargs)
    return {finding.reason: finding.way_out for finding in explain(jitted).recompilations}


def test_values_after_a_break_have_the_programs_names():
    def inner(x):
        for _ in range(4):
            x = x + x.max().item() * bool(x.min())
        return x

    def outer(x):
        return inner(x[1:]).sum() * x

    found = reasons(outer, ([torch.ones(4)], {}), ([torch.ones(4, 1)], {}))
    assert "x.max().item() was 1.0, and is now 2.0" in found
    assert {"x.shape was [3], and is now [3, 1]", "x.shape was [4], and is now [4, 1]"} < {*found}
    assert any(reason.startswith("`the position in range(4) < 3` no longer") for reason in found)


def test_arguments_have_the_programs_names():
    def scaled(x, mask=None, scale=1):
        return x * scale

    x = torch.ones(2)
    calls = ([x], {"mask": x}), ([x], {"scale": 2}), ([x, x], {"scale": 2})
    assert list(reasons(scaled, *calls)) == [
        "the keyword arguments gained 'scale' and lost 'mask'",
        "the number of positional arguments was 1, and is now 2",
    ]


def test_a_recompilation_is_compared_with_the_closest_earlier_one():
    jitted, x = jit(lambda x: x.sin(), executors=["torch"]), torch.ones(2)
    jitted(x)
    with torch.no_grad():
        jitted(x)
    jitted(x.double())
    assert "dtype was torch.float32" in explain(jitted).recompilations[-1].reason


@pytest.mark.parametrize(
    ("function", "sizes", "dynamic", "expected"),
    [
        (lambda x: x.sin(), (2, 3), None, "mark_dynamic"),
        (lambda x: x.sin(), (2, 3), False, "dynamic=False"),
        (lambda x: x.sin(), (2, 1), True, "0 and 1"),
        (lambda x: x * 2 if len(x) > 2 else x, (2, 3), True, "side of the condition"),
        (lambda x: x * {2: 1, 3: 4}[len(x)], (2, 3), True, "as a constant"),
    ],
)
def test_advice_on_a_size_fits_what_became_of_it(function, sizes, dynamic, expected):
    calls = [([torch.ones(size)], {}) for size in sizes]
    ((reason, way_out),) = reasons(function, *calls, dynamic=dynamic).items()
    assert "x.s" in reason and expected in way_out


def test_advice_on_a_break_fits_its_line(capsys):
    def program(x):
        while x.norm() > 1:  # only the test is native
            x = x / 2
        try:
            assert x.isfinite().all()  # outside the jitted call
        except AssertionError:
            return None
        if x.sum() > 0:  # torch.where
            print(f"{x.sum():.2f}", x.max().item())  # show them after
        x = x * random.random()  # before the call
        x = x[x > 0].unique(dim=0)  # size fixed
        x = hidden(x)  # Remove that
        return np.fft.fft(x.numpy())  # torch function

    hidden = torch.compiler.disable(lambda x: x + 1)
    jitted = jit(program, executors=["torch"])
    jitted(torch.ones(4))
    breaks = explain(jitted).breaks
    assert len({finding.location for finding in breaks}) == 8
    for finding in breaks:
        assert code_at(finding).partition("# ")[2] in finding.way_out, finding


def test_torchs_own_reading_of_values_is_not_taken_for_an_error():
    def program(x, lengths):
        return rnn.pad_packed_sequence(rnn.pack_padded_sequence(x * 2, lengths))[0] + 1

    jitted = jit(program, executors=["torch"])
    jitted(torch.ones(4, 2, 3), torch.tensor([4, 2]))
    assert [finding.reason for finding in explain(jitted).breaks] == [
        "_pack_padded_sequence needs a tensor's values",
        "_pad_packed_sequence needs a tensor's values",
    ]


def test_nobody_is_told_to_edit_an_installed_package():
    jitted = jit(
        torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(2, 1, 2), 1, None, False)
    )
    jitted(torch.randn(3, 1, 2), torch.zeros(3, 3))  # it asks whether the mask is causal
    assert "belongs to torch" in explain(jitted).breaks[0].way_out


def test_every_kind_has_advice():
    assert set(advice._OBSTACLES) == set(Obstacle) and set(advice._CHANGES) == set(Change)
