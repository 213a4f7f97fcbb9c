"""The file itself: what it holds, how it is written, and what is refused."""

import gc
import json
import os
import tracemalloc
import zipfile

import pytest
import torch

import thunder_like
from tests.checking import small_network
from tests.exporting.test_exported_programs import check
from thunder_like import ExportError
from thunder_like.exporting import archive, tensors
from thunder_like.launch import cache


@pytest.fixture
def path(export):
    return export(small_network(), torch.randn(2, 3), dynamic=True)


def rewrite(path, name, change):
    """Change a member, and give the file a right checksum."""
    with zipfile.ZipFile(path) as old:
        members = {member: old.read(member) for member in old.namelist()}
    members[name] = change(members[name])
    path.write_bytes(b"")
    with archive.appending(path) as new:
        for member, data in members.items():
            new.writestr(member, data)


def replacing(old, new):
    def change(data):
        assert old.encode() in data
        return data.replace(old.encode(), new.encode())

    return change


def test_other_tools_read_it_and_it_has_no_paths(export):
    safetensors = pytest.importorskip("safetensors.torch")
    model, x = small_network(), torch.randn(2, 3)
    with zipfile.ZipFile(path := export(model, x)) as members:
        assert members.testzip() is None
        assert json.loads(members.read("manifest.json"))["version"] == 1
        weights = safetensors.load(members.read("weights.safetensors"))
    torch.testing.assert_close(weights, dict(model.state_dict()))
    assert os.path.dirname(torch.__file__).encode() not in path.read_bytes()
    assert path.read_bytes() == export(model, x).read_bytes()


def test_a_failed_export_leaves_the_old_file(export, path, monkeypatch):
    def fail(file, weights):
        file.write(b"half")
        raise OSError("no space left")

    before = path.read_bytes()
    monkeypatch.setattr(tensors, "write", fail)
    with pytest.raises(OSError, match="no space left"):
        thunder_like.export(torch.relu, path, (torch.ones(2),))
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


def test_a_loaded_program_does_not_need_its_file(export):
    model = small_network()
    loaded = thunder_like.load(path := export(model, torch.randn(2, 3)))
    path.write_bytes(bytes(path.stat().st_size))
    check(loaded, model, torch.randn(2, 3))


def test_a_path_that_is_no_file_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="missing"):
        thunder_like.load(tmp_path / "missing")
    with pytest.raises(ExportError, match="is a folder"):
        thunder_like.load(tmp_path)
    with pytest.raises(IsADirectoryError, match="is a folder"):
        thunder_like.export(torch.relu, tmp_path, (torch.ones(2),))
    with pytest.raises(FileNotFoundError, match="missing is not a folder"):
        thunder_like.export(torch.relu, tmp_path / "missing" / "file", (torch.ones(2),))


def test_a_truncated_file_is_refused(path):
    data = path.read_bytes()
    for length in (*range(50, len(data), 97), len(data) - 1):
        path.write_bytes(data[:length])
        with pytest.raises(ExportError, match="truncated"):
            thunder_like.load(path)


def test_a_change_to_any_byte_is_refused(path):
    data = path.read_bytes()
    for place in (*range(0, len(data), 13), *range(len(data) - 400, len(data))):
        path.write_bytes(data[:place] + bytes([data[place] ^ 0x41]) + data[place + 1 :])
        with pytest.raises(ExportError, match=r"altered|damaged|not a file that"):
            thunder_like.load(path)


def test_a_newer_file_is_refused_as_that_whatever_else_it_holds(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "file", "w", zipfile.ZIP_DEFLATED) as members:
        members.writestr("manifest.json", json.dumps({"format": archive.FORMAT, "version": 2}))
    with pytest.raises(ExportError, match=r"version 2 is newer than 1.*Upgrade"):
        thunder_like.load(path)


def zipped(members, method=zipfile.ZIP_DEFLATED):
    def write(path):
        with zipfile.ZipFile(path, "w", method) as file:
            for name, make in members.items():
                file.writestr(name, make())

    return write


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path: path.write_bytes(b""), "is empty"),
        (lambda path: path.write_text("hello"), "not a readable zip archive"),
        (lambda path: torch.save(torch.ones(2), path), "has no manifest.json"),
        (zipped({"manifest.json": lambda: "{}"}), "of another format"),
        (zipped({"manifest.json": lambda: "[" * 500_000}), "nested too deeply"),
        (zipped({"manifest.json": lambda: bytes(64 << 20)}), "of over 1048576 bytes"),
        (zipped({"manifest.json": lambda: bytes(1 << 20)}, zipfile.ZIP_BZIP2), "compressed"),
        (zipped({f"{n:0>999}": bytes for n in range(3000)}), "not a readable zip archive"),
    ],
)
def test_a_foreign_file_is_refused_in_little_memory(tmp_path, write, cause):
    write(path := tmp_path / "file")
    tracemalloc.start()
    try:
        with pytest.raises(ExportError, match=f"not a file that .* wrote: .*{cause}"):
            thunder_like.load(path)
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("member", "change", "cause"),
    [
        ("weights.safetensors", lambda data: b"\xff" * 8 + data[8:], "header .* claims"),
        ("weights.safetensors", replacing("[4,3]", "[9,9]"), "does not fit its place"),
        ("manifest.json", replacing("aten.tanh.default", "aten.novel.default"), "aten.novel"),
        ("manifest.json", replacing('"signature"', '"other"'), "malformed.*signature"),
        ("manifest.json", replacing("s1 == 3", "exit(s1) == 3"), "not an expression in sizes"),
        ("manifest.json", replacing("s1 == 3", "-" * 9000 + "s1 == 3"), "malformed"),
        ("traces/0.json", lambda data: b"[" * 100_000, "nested too deeply"),
        ("traces/0.json", replacing("aten.tanh.default", "os.getcwd"), "not an operator"),
    ],
)
def test_malformed_contents_are_refused_despite_a_right_checksum(path, member, change, cause):
    rewrite(path, member, change)
    with pytest.raises(ExportError, match=cause):
        thunder_like.load(path)(torch.randn(2, 3))


def test_names_and_strings_stay_text(export):
    text = "'\"\nraise SystemExit  # {x}"
    weights = {text: torch.randn(2)}

    def f(given):
        return {text: given[text] + weights[text], "s0": text}

    path = export(f, {text: torch.ones(2)})
    rewrite(path, "traces/0.json", replacing('"t0"', json.dumps(text)))
    rewrite(path, "traces/0.json", replacing('"test_files.py"', json.dumps(text)))
    check(thunder_like.load(path), f, {text: torch.randn(2)})


def test_an_overlay_serves_the_cache_only_while_it_lives(tmp_path, monkeypatch):
    monkeypatch.setenv("THUNDER_LIKE_CACHE_DIR", str(tmp_path))
    overlay = cache.Overlay({"a": b"1", "b": b"2"})
    with cache.recording() as entries:
        cache.write("c", b"3")
        assert (cache.read("a"), cache.read("d")) == (b"1", None)
    assert entries == {"a": b"1", "c": b"3"}
    del overlay
    gc.collect()
    assert (cache.read("a"), cache.read("c")) == (None, b"3")
