"""The scoreboard's command line."""

import pytest

from benchmarks.scoreboard import compare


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
