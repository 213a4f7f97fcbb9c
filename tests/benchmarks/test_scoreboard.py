"""The scoreboard's command line and its table."""

import pytest

from benchmarks.scoreboard import compare, report


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--systems", "ours,indcutor"], "'indcutor' is not one of eager, inductor"),
        (["resnet5"], "'resnet5' is not one of resnet50_train"),
        (["--rounds", "0"], "--rounds"),
    ],
)
def test_a_mistake_is_named_before_anything_runs(arguments, cause, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["compare", *arguments])
    with pytest.raises(SystemExit):
        compare.main()
    assert cause in capsys.readouterr().err.splitlines()[-1]


def test_real_models_and_small_functions_have_a_mean_each():
    def run(speedup):
        eager = {"step": 1.0, "speedup": 1.0, "first": 1.0, "peak": 1.0, "error": [0, 0]}
        ours = eager | {"step": 1 / speedup, "speedup": speedup}
        return {"eager": eager, "inductor": eager, "ours": ours}

    table = report.table({"tiny_call": run(9), "gpt2_train": run(1), "llama_train": run(4)})
    assert "| Geometric mean of the real models |  | 1.00 | 2.00 |" in table
    assert "| Geometric mean of the small functions |  | 1.00 | 9.00 |" in table
