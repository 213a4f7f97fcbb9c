"""The README and docs/ say what is true. The Testing section of docs/design.md gives the rules."""

import re
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
_FENCE = re.compile(r"^( *)```([^\n]*)\n(.*?)^\1```$", re.M | re.S)


class Block(NamedTuple):
    line: int  # of its opening fence
    language: str
    source: str  # after the language: nothing, `output`, or the path of a file
    text: str


def blocks_of(page):
    text = page.read_text(encoding="utf-8")
    for fence in _FENCE.finditer(text):
        language, _, source = fence[2].partition(" ")
        body = re.sub(f"(?m)^{fence[1]}", "", fence[3])
        yield Block(text.count("\n", 0, fence.start()) + 1, language, source, body)


def script_of(page):
    """The page's examples, each on the lines that it has there, so that a traceback finds it."""
    lines = []
    for block in blocks_of(page):
        if block.language in ("python", "py") and not block.source:
            lines += [""] * (block.line - len(lines)) + block.text.splitlines()
    script = "\n".join(lines)
    if not torch.cuda.is_available():
        script = script.replace(".cuda()", ".cpu()").replace('"cuda"', '"cpu"')
    return script


def first_missing(excerpt, whole):
    """The first line of the excerpt that `whole` lacks at that point. `...` stands for any text."""

    def pattern(line):
        return ".*".join(re.escape(part) for part in line.split("..."))

    wanted, lines = ([" ".join(x.split()) for x in text.splitlines()] for text in (excerpt, whole))
    lines = [line for line in lines if line]
    places = range(len(lines))  # where the next line may stand
    for line in filter(None, wanted):
        if line == "...":
            places = range(min(places, default=len(lines)), len(lines))
            continue
        places = [n + 1 for n in places if n < len(lines) and re.fullmatch(pattern(line), lines[n])]
        if not places:
            return line
    return None


def without_numbers(text):
    """Times, vector widths and the numbering of names differ between machines."""
    return re.sub(r"[<>]?\d+(\.\d+)?", "0", text)


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@each([x for x in PAGES if script_of(x) or any(b.source == "output" for b in blocks_of(x))])
def test_the_examples_run_and_print_what_is_shown(page, tmp_path, monkeypatch, capsys):
    script = tmp_path / "example.py"
    script.write_text(script_of(page), encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    exec(compile(script.read_bytes(), script, "exec"), {"__name__": "__main__"})
    printed = capsys.readouterr().out
    for block in blocks_of(page):
        if block.source == "output":
            missing = first_missing(without_numbers(block.text), without_numbers(printed))
            assert missing is None, f"{page.name}:{block.line} is not in this output:\n{printed}"


@each([x for x in PAGES if any(b.source not in ("", "output") for b in blocks_of(x))])
def test_the_excerpts_are_in_their_files(page):
    for block in blocks_of(page):
        if block.source not in ("", "output"):
            whole = (ROOT / block.source).read_text(encoding="utf-8")
            assert first_missing(block.text, whole) is None, f"{page.name}:{block.line}"


def prose_of(page):
    return _FENCE.sub("", page.read_text(encoding="utf-8"))


@each(PAGES)
def test_the_links_lead_somewhere(page):
    assert "```" not in re.sub(r"`` .*? ``", "", prose_of(page)), "a fence is not closed"
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose_of(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", prose_of(target).lower())
            assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in titles], path


@each(PAGES)
def test_the_source_files_that_are_named_exist(page):
    folders = ("thunder_like", "tests", "benchmarks", "examples")
    files = [x.as_posix() for folder in folders for x in (ROOT / folder).rglob("*.py")]
    for name in set(re.findall(r"`([\w/]+\.py)`", prose_of(page))) - {"reproducer.py"}:
        assert any(file.endswith(f"/{name}") for file in files), name


@pytest.mark.parametrize(
    ("excerpt", "missing"),
    [
        ("b = 2\n\n  c = f(x, y)", None),
        ("a = 1\n...\nc = f(...)", None),
        ("a = 1\nc = f(x, y)", "c = f(x, y)"),
        ("b = 2\n...\na = 1", "a = 1"),
        ("c = f(x)", "c = f(x)"),
    ],
)
def test_an_excerpt_may_leave_out_only_what_it_marks(excerpt, missing):
    assert first_missing(excerpt, "a = 1\nb = 2\nc = f(x, y)\n") == missing
