"""Rewrites the generated parts of the manual. With --check, it names the stale pages and changes nothing.

A page marks a part with `<!-- generated: NAME -->` and `<!-- end -->`. After `<!-- program: PATH -->`, the
code block is that file.
"""

import argparse
import re

import cpp_api
import features
import python_api
from markup import ROOT

_GENERATORS = {"python": python_api.render, "cpp": cpp_api.render, "features": features.render}
_GENERATED = re.compile(r"^(<!-- generated: (\w+) -->\n).*?^(<!-- end -->)", re.DOTALL | re.MULTILINE)
_PROGRAM = re.compile(r"^(<!-- program: (\S+) -->\n```\w+\n).*?^(```)$", re.DOTALL | re.MULTILINE)


def refreshed(page: str) -> str:
    page = _GENERATED.sub(lambda part: f"{part[1]}\n{_GENERATORS[part[2]]()}\n\n{part[3]}", page)
    return _PROGRAM.sub(lambda part: part[1] + (ROOT / part[2]).read_text() + part[3], page)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    check = parser.parse_args().check
    pages = {file: file.read_text() for file in sorted((ROOT / "docs").rglob("*.md"))}
    stale = {file: text for file, page in pages.items() if (text := refreshed(page)) != page}
    if check and stale:
        names = ", ".join(str(file.relative_to(ROOT)) for file in stale)
        raise SystemExit(f"The sources of these pages have changed: {names}. Run: make docs-refresh")
    for file, text in stale.items():
        file.write_text(text)


if __name__ == "__main__":
    main()
