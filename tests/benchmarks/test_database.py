"""The operator logs: what is recorded, how it is written, and what is refused."""

import math
import re

import pytest
import torch

from benchmarks.operators import database
from benchmarks.operators.database import Call, MalformedLogError, TensorSpec
from benchmarks.operators.recording import OperatorRecorder
from benchmarks.operators.runner import LOGS

CLEAN = """\
aten.embedding.default
  1x f32[10, 4], i64[3]<8
aten.gelu.default
  2x f32[4, 3]{1, 4}, approximate="tanh"
"""


def read(tmp_path, content):
    path = tmp_path / "log.txt"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return database.read(path)


def test_calls_are_counted_with_strides_only_where_they_are_unusual(tmp_path):
    weight, indices, x = torch.ones(10, 4), torch.tensor([7, 0, 2]), torch.ones(3, 4).T
    with OperatorRecorder() as recorder:
        torch.nn.functional.gelu(x, approximate="tanh")
        torch.embedding(weight, indices)
        torch.nn.functional.gelu(x, approximate="tanh")
    database.write(tmp_path / "log.txt", recorder.counts)
    assert (tmp_path / "log.txt").read_text() == CLEAN


def test_the_backward_is_recorded():
    x = torch.ones(5, requires_grad=True)
    with OperatorRecorder() as recorder:
        x.tanh().sum().backward()
    found = {(call.operator, call.text) for call in recorder.counts}
    assert ("aten.tanh_backward.default", "f32[5]{0}, f32[5]") in found


def test_a_call_that_cannot_be_written_is_made_and_reported():
    with pytest.warns(UserWarning, match="left out"), OperatorRecorder() as recorder:
        result = torch.rand(2, generator=torch.Generator())
    assert result.shape == (2,) and not recorder.counts


def test_every_kind_of_value_comes_back(tmp_path):
    args = [TensorSpec(torch.bfloat16, ()), [TensorSpec(torch.bool, (0, 2), (1, 5)), None], []]
    args += [1, 1.0, True, -2.5e-07, -math.inf, 2**63 - 1, 'a "#", \\ \n é']
    kwargs = {"dtype": torch.float16, "layout": torch.strided, "device": torch.device("cpu")}
    database.write(tmp_path / "log.txt", {Call.of("aten.f.default", args, kwargs): 3})
    ((call, count),) = database.read(tmp_path / "log.txt").items()
    assert (repr(list(call.args)), call.kwargs, count) == (repr(args), kwargs, 3)


def test_equal_numbers_of_different_types_are_different_calls(tmp_path):
    counts = read(tmp_path, "aten.f.default\n1x 1\n1x 1.0\n1x True\n2x 1\n")
    assert {call.text: count for call, count in counts.items()} == {"1": 3, "1.0": 1, "True": 1}


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        "\n" + CLEAN.replace("\n", " \t\n\n  \n"),
        CLEAN.replace("  ", "\t").rstrip(),
        CLEAN.replace(", ", ",\u00a0"),
        "# café\n".encode("cp1252") + CLEAN.replace("\n", "  # note\n").encode(),
    ],
)
def test_other_ways_to_save_a_file_read_alike(tmp_path, content):
    assert read(tmp_path, content) == read(tmp_path, CLEAN)


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("1x f32[3", "expected ',' or ']', not the end of the line"),
        ("1x f32[3],", "not the end of the line"),
        ("1x f33[3]", "not 'f33'"),
        ("1x f32[-3]", "expected a whole number"),
        ("1x f32[3, 4]{1}", "2 sizes and 1 strides"),
        ("1x f32[3]<5", "only an integer tensor"),
        ("1x alpha=1, 2", "expected name=value"),
        ("1x alpha=1, alpha=2", "given twice"),
        ('1x "open', "not '\"'"),
        ("1x 2 + 2", "not '+'"),
        ("1x print(1)", "not 'print'"),
        ("1x " + "[" * 5000, "not '['"),
        ("0x f32[3]", "a count such as"),
        ("aten.mm", "a name such as"),
    ],
    ids=lambda value: value[:20],
)
def test_a_malformed_line_is_named(tmp_path, line, message, ending):
    place = re.escape(f"{tmp_path / 'log.txt'}:6: ")
    with pytest.raises(MalformedLogError, match=f"^{place}.*{re.escape(message)}"):
        read(tmp_path, f"{CLEAN}\n{line}\n".replace("\n", ending))


def test_a_call_needs_an_operator(tmp_path):
    with pytest.raises(MalformedLogError, match=":1: a call comes before"):
        read(tmp_path, "1x f32[3]\n")


def test_the_checked_in_logs_are_as_they_would_be_written(tmp_path):
    paths = list(LOGS.rglob("*.txt"))
    assert len(paths) >= 12
    for path in paths:
        database.write(tmp_path / "again.txt", database.read(path))
        assert (tmp_path / "again.txt").read_text() == path.read_text()
