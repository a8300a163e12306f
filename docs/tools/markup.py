"""Markdown for the generated pages, which all lie in docs/reference/."""

import html
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

ROOT = Path(__file__).parents[2]


def _link(path: re.Match[str]) -> str:
    title = (ROOT / "docs" / path[1]).read_text().partition("\n")[0].removeprefix("# ")
    return f"[{title}](../{path[1]}{path[2] or ''})"


def prose(comment: str) -> str:
    """A docstring or a comment. Markup in it stays text, and a path under docs/ becomes a link."""
    parts = re.split(r"(`[^`]*`)", comment)
    for at in range(0, len(parts), 2):
        text = re.sub(r"([*\[\]])", r"\\\1", html.escape(parts[at], quote=False))
        parts[at] = re.sub(r"docs/([\w/-]+\.md)(#[\w-]+)?", _link, text)
    return "".join(parts)


def table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(" ".join(cell.split()).replace("|", "\\|") for cell in cells) + " |"

    return "\n".join([line(heads), "|" + "---|" * len(heads), *map(line, rows)])


def code(language: str, text: str) -> str:
    return f"```{language}\n{text}\n```"


def call(start: str, parameters: Sequence[str], end: str) -> str:
    """A signature on one line if that is short, and otherwise with one parameter on each."""
    if len(line := f"{start}({', '.join(parameters)}){end}") <= 88:
        return line
    return f"{start}(\n    " + ",\n    ".join(parameters) + f"\n){end}"


def paragraphs(parts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, parts))
