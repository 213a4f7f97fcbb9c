"""Replaying the logs."""

import csv
import functools

import pytest
import torch

import thunder_like
from benchmarks.operators.runner import Row, main, ranking
from benchmarks.tables import write_csv
from tests.benchmarks.torchbench.faulty import skewing

VISION = """\
aten.empty.memory_format
  1x [3]
aten.max_pool2d_with_indices_backward.default
  1x f32[1, 2, 3, 3], f32[1, 2, 6, 6], [2, 2], [2, 2], [0, 0], [1, 1], False, i64[1, 2, 3, 3]<36
aten.ones_like.default
  1x f32[3]
aten.tanh.default
  2x f32[4, 8]{1, 4}
  1x f32[2]
aten.view.default
  9x f32[4, 8], [32]
"""
TEXT = """\
aten.bernoulli_.float
  1x f32[64], 0.5
aten.embedding.default
  1x f32[10, 4], i64[6]<10
aten.log.default
  1x f32[40]
aten.tanh.default
  3x f32[4, 8]{1, 4}
"""


@pytest.fixture
def run(tmp_path):
    for suite, content in {"vision": VISION, "text": TEXT}.items():
        (tmp_path / suite).mkdir()
        (tmp_path / suite / f"{suite}_model.txt").write_text(content)
    return lambda *flags: main(["--logs", str(tmp_path), "--output", str(tmp_path), *flags])


def rows(folder):
    with (folder / "operators.csv").open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(
    ("flags", "listed"),
    [
        ([], ["5x aten.tanh.default(f32[4, 8]{1, 4})", "1x aten.tanh.default(f32[2])"]),
        (["--samples", "1"], ["5x aten.tanh.default(f32[4, 8]{1, 4})"]),
        (["--suite", "text"], ["3x aten.tanh.default(f32[4, 8]{1, 4})"]),
        (["--model", "^te", "--dtype", "bfloat16"], ["3x aten.tanh.default(bf16[4, 8]{1, 4})"]),
    ],
)
def test_selection_leaves_out_views_and_constructors(run, capsys, flags, listed):
    assert run("--list", "--operator", "tanh|view|ones|empty", *flags) == 0
    assert capsys.readouterr().out.splitlines() == listed


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_checking_times_nothing(run, tmp_path, dtype):
    assert run("--check-only", "--dtype", dtype) == 0
    assert [(row["status"], row["eager_us"]) for row in rows(tmp_path)] == [("pass", "")] * 6


def test_a_wrong_operator_fails(run, tmp_path, monkeypatch):
    faulty = functools.partial(thunder_like.jit, executors=[skewing])
    monkeypatch.setattr(thunder_like, "jit", faulty)
    assert run("--check-only", "--suite", "text") == 1
    (failed,) = [row for row in rows(tmp_path) if row["status"] == "fail"]
    assert failed["operator"] == "aten.tanh.default" and "1.0e-02" in failed["detail"]


def test_what_eager_cannot_replay_is_skipped(run, tmp_path):
    content = "aten.absent.default\n1x f32[2]\naten.mm.default\n1x f32[2, 3], f32[2, 3]\n"
    (tmp_path / "odd.txt").write_text(content)
    assert run("--check-only", "--model", "odd") == 0
    assert [row["status"] for row in rows(tmp_path)] == ["skipped"] * 2
    assert rows(tmp_path)[1]["detail"].startswith(f"{tmp_path / 'odd.txt'}:4: ")


def test_a_malformed_log_stops_the_run(run, tmp_path, capsys):
    (tmp_path / "broken.txt").write_text("aten.mm.default\n  1x f32[\n")
    with pytest.raises(SystemExit, match="2"):
        run("--list")
    assert capsys.readouterr().err.startswith(f"{tmp_path / 'broken.txt'}:2: ")


@pytest.mark.parametrize(
    "rival", ["--no-torch-compile", pytest.param("--torch-compile", marks=pytest.mark.slow)]
)
def test_time_lost_is_to_the_faster_rival_times_the_count(run, tmp_path, rival):
    assert run("--operator", "tanh", "--samples", "1", "--milliseconds", "1", rival) == 0
    (row,) = rows(tmp_path)
    assert bool(row["torch_compile_us"]) == (rival == "--torch-compile")
    best = min(float(row["eager_us"]), float(row["torch_compile_us"] or "inf"))
    lost = 5 * max(0, float(row["thunder_like_us"]) - best)
    assert float(row["lost_us"]) == pytest.approx(lost, rel=1e-2, abs=1e-2)


def test_ranking_adds_up_each_operator():
    table = ranking(
        [
            Row("rare", "", 1, "pass", 1000, 4000, None, 3000),
            Row("common", "", 10, "pass", 100, 300, None, 2000),
            Row("common", "", 20, "pass", 100, 200, None, 2000),
            Row("wrong", "", 99, "fail"),
        ]
    )
    assert [line.split() for line in table.splitlines()[1:]] == [
        ["common", "30", "4.00", "3.00", "7.00", "-"],
        ["rare", "1", "3.00", "1.00", "4.00", "-"],
    ]


def test_names_stay_text_in_a_spreadsheet(tmp_path):
    written = [Row("=1+1", "-1, 2", 1, lost_us=-torch.pi, detail="@a\nb")]
    write_csv(tmp_path / "operators.csv", Row, written)
    (row,) = rows(tmp_path)
    assert (row["operator"], row["arguments"], row["detail"]) == ("'=1+1", "'-1, 2", "'@a\nb")
    assert row["lost_us"] == "-3.1416"
