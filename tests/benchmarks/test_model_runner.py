"""The model runner, on a TorchBench checkout of four tiny models."""

import csv
import importlib.util
import math
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

pytest.importorskip("yaml")

from benchmarks.models import accuracy, options, summary
from benchmarks.models.jobs import Row
from benchmarks.models.runner import main
from benchmarks.operators import database

CHECKOUT = ["--torchbench", str(Path(__file__).with_name("torchbench")), "--suite", "torchbench"]
PLAIN = [*CHECKOUT, "--filter", "plain"]
BOTH = ["--training", "--inference"]


@pytest.fixture
def run(tmp_path):
    def run(*flags, status=0):
        assert main(["--output", str(tmp_path), "--threads", "1", *flags]) == status
        (path,) = tmp_path.glob("*.csv")
        with path.open(newline="") as file:
            return list(csv.DictReader(file))

    return run


def settings(tmp_path, text):
    (tmp_path / "settings.yaml").write_text(text)
    return ["--settings", str(tmp_path / "settings.yaml")]


@pytest.mark.parametrize(
    "flags", [[], ["--dynamic-batch"], ["--precision", "bfloat16"], ["--precision", "autocast"]]
)
def test_accuracy(run, tmp_path, capsys, flags):
    rows = run("--accuracy", *PLAIN, *BOTH, *flags)
    assert [row["mode"] for row in rows] == ["inference", "training"]
    for row in rows:
        assert (row["status"], row["segments"], row["batch_size"]) == ("pass", "1", "6")
        assert row["reference"] == "float64"
        assert (float(row["error"]) > 1e-3) == ("--precision" in flags)
    assert "[2/2] torchbench/plain training thunder_like: pass" in capsys.readouterr().out
    assert len(ElementTree.parse(tmp_path / "accuracy.svg").findall("{*}rect")) == 2


def test_a_model_that_cannot_run_in_float64_is_compared_with_float32(run, tmp_path):
    text = "torchbench: {defaults: {arguments: {only_float32: true}, tolerance: {float32: 1e-4}}}"
    (row,) = run("--accuracy", *PLAIN, *settings(tmp_path, text))
    assert (row["reference"], row["eager_error"]) == ("float32", "0")


def test_a_wrong_executor_fails_unless_it_gets_the_tolerance_that_it_needs(run, tmp_path):
    flags = ["--accuracy", *PLAIN, "--executors", "faulty:skewing"]
    (row,) = run(*flags, status=1)
    assert (row["status"], row["detail"], row["draws"]) == ("fail", "output", "4")
    assert 1e-3 < float(row["tolerance_needed"]) < 2e-2
    loose = "torchbench: {models: {plain: {tolerance: {float32: 2e-2}}}}"
    run(*flags, *settings(tmp_path, loose))


@pytest.mark.slow
def test_minify_writes_a_script_that_fails(run):
    executor = "tests.benchmarks.torchbench.faulty:skewing"
    (row,) = run("--accuracy", *PLAIN, "--training", "--executors", executor, "--minify", status=1)
    script = Path(row["reproducer"])
    assert "tanh" in script.read_text() and "addmm" not in script.read_text()
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert done.returncode == 1 and "WrongResult" in done.stderr


def test_a_crash_an_exception_and_a_skip_are_rows(run, tmp_path):
    skip = "torchbench: {models: {hanging: {skip: {inference: =never ends}}}}"
    rows = run("--accuracy", *CHECKOUT, "--backend", "eager", *settings(tmp_path, skip), status=1)
    assert [row["status"] for row in rows] == ["crash", "skipped", "pass", "error"]
    assert rows[0]["detail"].startswith("Killed") and rows[1]["detail"] == "'=never ends"
    assert rows[3]["detail"] == "FileNotFoundError: its data set is not installed"
    assert "Traceback" in (tmp_path / "torchbench/raising_inference_float32_eager.log").read_text()


def test_a_name_with_slashes_stays_in_the_output_folder(tmp_path):
    text = "timm: {models: {../../a: null}}"
    _, (job,) = options.parse(["--accuracy", "--suite", "timm", *settings(tmp_path, text)])
    assert job.file_stem == ".._.._a_inference_float32"


def test_a_hang_is_a_row(run):
    (row,) = run("--accuracy", *CHECKOUT, "--filter", "hanging", "--time-limit", "1", status=1)
    assert row["status"] == "timeout"


def test_performance(run, tmp_path):
    flags = ["--backend", "eager", "thunder_like", "--batch-size", "5", "--repeats", "2"]
    eager, ours = run("--performance", *PLAIN, "--training", *flags)
    assert (eager["segments"], ours["segments"], ours["batch_size"]) == ("0", "1", "5")
    ratio = float(ours["eager_step_ms"]) / float(ours["step_ms"])
    assert float(ours["speedup"]) == pytest.approx(ratio, rel=1e-3)
    assert float(ours["peak_megabytes"]) > 0 and ours["compile_seconds"]
    assert len(ElementTree.parse(tmp_path / "performance.svg").findall("{*}rect")) == 2


@pytest.mark.parametrize(
    "kind", ["--accuracy", pytest.param("--performance", marks=pytest.mark.slow)]
)
def test_ddp_is_initialised_in_the_children_only(run, kind):
    (row,) = run(kind, *PLAIN, "--training", "--multiprocess", "--repeats", "2")
    assert int(row["segments"]) > 0 and not torch.distributed.is_initialized()


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["onnxruntime", "torch_compile"])
def test_rivals(run, backend):
    if backend == "onnxruntime" and not importlib.util.find_spec("onnxscript"):
        pytest.skip("the benchmarks extra is not installed")
    (row,) = run("--accuracy", *PLAIN, "--backend", backend, "--dynamic-batch")
    assert row["segments"] == "1"


@pytest.mark.slow
def test_a_model_of_each_library(run):
    names = ["torchvision/squeezenet", "timm/deit", "huggingface/(llama|t5|vit)"]
    assert len(run("--accuracy", "--small", *BOTH, "--filter", *names)) == 10


def test_operator_inputs_are_logged(run, tmp_path):
    wide = "torchbench: {defaults: {arguments: {width: 20}}}"
    run("--log-operator-inputs", str(tmp_path), *PLAIN, "--training", *settings(tmp_path, wide))
    calls = database.read(tmp_path / "torchbench/plain_training_float32.txt")
    found = {call.operator: call.text for call in calls}
    assert found["aten.tanh_backward.default"] == "f32[6, 20], f32[6, 20]"


def selected(*flags):
    return [job.model for job in options.parse(["--list", *CHECKOUT, *flags])[1]]


def test_filter_exclude_and_shard():
    assert selected("--filter", "ing$", "--exclude", "/h", "/r") == ["crashing"]
    assert selected("--shard", "1/3") == ["crashing", "raising"]
    assert selected("--shard", "2/3") + selected("--shard", "3/3") == ["hanging", "plain"]


def test_settings_are_layered(tmp_path):
    text = """
defaults: {batch_size: 9, size: 9, arguments: {a: 1, b: 1}, small: {batch_size: 2}}
torchbench:
  defaults: {arguments: {b: 2}}
  models: {plain: {batch_size: 7, size: 5, small: {arguments: {c: 3}}}}
"""
    found = []
    for flags in ([], ["--small"]):
        (job,) = options.parse(["--list", *PLAIN, *settings(tmp_path, text), *flags])[1]
        found.append((job.settings.batch_size, job.settings.size, job.settings.arguments))
    assert found == [(7, 5, {"a": 1, "b": 2}), (2, 5, {"a": 1, "b": 2, "c": 3})]


@pytest.mark.parametrize(
    ("flags", "text", "message"),
    [
        (["--shard", "0/2"], "", "I from 1 to N"),
        (["--filter", "("], "", "not a regular expression"),
        (["--filter", "absent"], "", "no model is selected"),
        (["--torchbench", "absent"], "", "is not TorchBench"),
        (["--backend", "onnxruntime", "--training"], "", "only inference"),
        (["--multiprocess"], "", "only --training"),
        (["--minify"], "", "needs --accuracy"),
        (["--executors", "cpu", "absent"], "", "--executors: "),
        (["--output", f"{__file__}/results"], "", "is a file, not a folder"),
        ([], "timm:\n  models:\n    a: {size: 2}\n    a:", "line 4: a is given twice"),
        ([], "timm: {models: {a: {batchsize: 2}}}", "timm.models.a has no key 'batchsize'"),
        ([], "defaults: {batch_size: 0}", "defaults.batch_size is a positive integer"),
        ([], "defaults: {tolerance: {float32: .nan}}", "float32 is a number"),
        ([], "timm: {models: [a]}", "timm.models is a mapping"),
        ([], "timm:\n  models: {", "line 2"),
    ],
)
def test_mistakes_are_named(tmp_path, capsys, flags, text, message):
    with pytest.raises(SystemExit, match="2"):
        selected(*flags, *settings(tmp_path, text))
    assert message in capsys.readouterr().err


def test_the_tolerance_needed_is_what_eager_does_not_account_for():
    exact = {"output": torch.ones(4, dtype=torch.float64)}
    verdict = accuracy.judge(*({"output": torch.full((4,), x)} for x in (1.5, 1.125)), exact)
    assert verdict == (0.125, 0.5, 0.125, "output", True)


@pytest.mark.parametrize(
    "wrong", [None, torch.ones(2, 1), torch.ones(2).half(), torch.tensor([1, math.nan])]
)
def test_no_tolerance_excuses_a_result_of_another_kind(wrong):
    right = {"weight.grad": torch.ones(2)}
    got = {} if wrong is None else {"weight.grad": wrong}
    assert accuracy.judge(got, right, right).tolerance_needed == math.inf


def test_the_summary_has_geometric_means_of_what_passed():
    def row(name, status, speedup=None):
        return Row("timm", name, "training", "float32", "thunder_like", status, speedup=speedup)

    rows = [row("a<b", "pass", 2.0), row("c", "pass", 8.0), row("d", "crash"), row("e", "skipped")]
    line = " ".join(summary.summarize(rows).splitlines()[1].split())
    assert line == "training thunder_like timm 2/3 4.00 - - 1 crash, 1 skipped"
    bars = ElementTree.fromstring(summary.chart(rows)).findall("{*}rect")
    assert [float(bar.get("width")) for bar in bars] == [100, 400, 0, 0]
