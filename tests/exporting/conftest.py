import itertools

import pytest

import thunder_like
from thunder_like.exporting import kernels


@pytest.fixture
def export(tmp_path, monkeypatch):
    """Returns the file's path. It adds no kernels, since that starts a process."""
    monkeypatch.setattr(kernels, "add_to", lambda path: None)
    numbers = itertools.count()

    def write(f, *args, dynamic=None, **kwargs):
        path = tmp_path / f"{next(numbers)}.zip"
        thunder_like.export(f, path, args, kwargs, dynamic=dynamic)
        return path

    return write


@pytest.fixture
def exported(export):
    return lambda *args, **kwargs: thunder_like.load(export(*args, **kwargs))
