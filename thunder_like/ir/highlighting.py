"""Colours generated Python for notebooks."""

import html
import keyword
import re

# Mid tones, which can be read on light and on dark backgrounds.
_STYLES = {
    "type": "color:#1a9a8a",
    "comment": "color:#848b94",
    "string": "color:#3f9b4b",
    "keyword": "color:#a85fd0",
    "region": "color:#e0702a;font-weight:bold",
    "call": "color:#3b86dd",
    "number": "color:#b88a14",
}
_TOKENS = re.compile(
    "|".join(
        [
            r"(?P<comment>#.*)",
            r"""(?P<string>"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*')""",
            rf"(?P<keyword>\b(?:{'|'.join(keyword.kwlist)})\b)",
            r"(?P<region>\b\w+_(?:fusion|sequence)\d+\b)",
            r"(?P<call>\b[A-Za-z_][\w.]*(?=\())",
            r"(?P<number>\b\d+\.?\d*(?:e[-+]?\d+)?)",
        ]
    )
)
_TYPES = re.compile(r'(?P<type>(?<=: )"[^"]*")')


def highlighted(source: str) -> str:
    """HTML whose text is exactly `source`."""
    return f'<pre style="overflow-x:auto;white-space:pre">{_spans(source, _TOKENS)}</pre>'


def _spans(text: str, pattern: re.Pattern[str]) -> str:
    parts, position = [], 0
    for match in pattern.finditer(text):
        kind = str(match.lastgroup)
        inner = _spans(match[0], _TYPES) if kind == "comment" else html.escape(match[0])
        parts += [html.escape(text[position : match.start()])]
        parts += [f'<span style="{_STYLES[kind]}">{inner}</span>']
        position = match.end()
    return "".join(parts) + html.escape(text[position:])
