"""The user's program, for the lanes in which a second process would take too long to start."""

from tests.platforms import training


def test_a_small_model_trains_as_in_eager():
    training.main()
