"""Checks who includes and imports whom: includes.py [ROOT]

The order of the folders is that of the two tables in docs/architecture.md.
"""

import ast
import graphlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path

PACKAGE = "python/shardline"
PUBLIC = "include/shardline/"
WITHOUT_TORCH = ("kernels/", "engine/util/", "engine/plan/", "engine/host/")
TORCH = re.compile(r"(ATen|c10|torch)/")
TORCH_INTERNALS = "_base/torch_internals.py"
PRIVATE_IN_TORCH = re.compile(
    r"\b(torch|dist|nn)(\.\w+)*(\.| import (\w+, )*)_[a-zA-Z]\w*"
    r"|(?<!self)\._(modules|parameters|buffers|\w+_hooks)\b"
)
TORCH_EXCEPTION = "c10/util/Exception.h"


def folder_order(root: Path, heading: str) -> list[str]:
    table = (root / "docs/architecture.md").read_text().partition(f"| {heading} |")[2].partition("\n\n")[0]
    cells = re.findall(r"^\|([^|]*)\|", table, re.MULTILINE)
    return [folder for cell in cells for folder in re.findall(r"`([^`]+/)`", cell)]


def includes(root: Path, file: str) -> Iterator[str]:
    """The project's own files by their path from `root`, and other headers as they are written."""
    for name in re.findall(r'^\s*#\s*include\s*[<"]([^>"]+)', (root / file).read_text(), re.MULTILINE):
        places = ((root / file).parent / name, root / name, root / "include" / name)
        found = next((path.resolve() for path in places if path.is_file()), None)
        yield found.relative_to(root).as_posix() if found else name


def torch_headers(root: Path, file: str, seen: set[str]) -> Iterator[str]:
    """Those that `file` includes itself, or through the project's headers."""
    for name in includes(root, file):
        if TORCH.match(name) and name != TORCH_EXCEPTION:
            yield name
        elif name not in seen and (root / name).is_file():
            seen.add(name)
            yield from torch_headers(root, name, seen)


def problems_in(root: Path, file: str, order: list[str]) -> Iterator[str]:
    def row(path: str) -> int | None:
        parts = path.split("/")
        folder = "/".join(parts[: 2 if parts[0] == "engine" and len(parts) > 2 else 1]) + "/"
        return order.index(folder) if folder in order else None

    private = [
        name for name in includes(root, file) if (root / name).is_file() and not name.startswith(PUBLIC)
    ]
    if file.startswith((PUBLIC, "examples/")):
        own = "/".join(file.split("/")[:2]) + "/"
        yield from (f"includes {name}, which is not public" for name in private if not name.startswith(own))
    elif (own_row := row(file)) is None:
        yield "is in a folder that the table in docs/architecture.md lacks"
    else:
        for name in private:
            if (other := row(name)) is None or other > own_row:
                yield f"includes {name}, which is not above it in docs/architecture.md"
    if file.startswith(WITHOUT_TORCH) and (header := next(torch_headers(root, file, set()), None)):
        yield f"must build without torch, but reaches {header}"


def imports(package: Path, file: Path) -> Iterator[str]:
    """The package's own files, also where a function or a type checker alone imports them."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom):
            start = file.parents[node.level - 1] if node.level else package.parent
            names = [start.joinpath(*(node.module or "").split("."), each.name) for each in node.names]
        elif isinstance(node, ast.Import):
            names = [package.parent.joinpath(*each.name.split(".")) for each in node.names]
        else:
            continue
        for name in names:
            forms = (".py", ".pyi", "/__init__.py")
            places = (Path(f"{module}{form}") for module in (name, name.parent) for form in forms)
            found = next((path for path in places if path.is_file()), None)
            if found and found.suffix == ".py" and found.is_relative_to(package):
                yield found.relative_to(package).as_posix()


def python_problems(package: Path, order: list[str]) -> Iterator[str]:
    def row(file: str) -> int:
        folder = file.partition("/")[0] + "/"
        return order.index(folder) if folder in order else len(order)

    graph = {
        file.relative_to(package).as_posix(): sorted(set(imports(package, file)))
        for file in sorted(package.rglob("*.py"))
    }
    for file, names in graph.items():
        if "/" in file and row(file) == len(order):
            yield f"{file} is in a folder that the table in docs/architecture.md lacks"
        if file != TORCH_INTERNALS and (private := PRIVATE_IN_TORCH.search((package / file).read_text())):
            yield f"{file} uses {private[0]}, which is private in torch and belongs in {TORCH_INTERNALS}"
        for name in names:
            if row(name) > row(file):
                yield f"{file} imports {name}, which is not above it in docs/architecture.md"
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        yield f"{' imports '.join(reversed(error.args[1]))}, which is a circle"


def main() -> None:
    root = Path(sys.argv[1]).resolve() if sys.argv[1:] else Path(__file__).resolve().parents[1]
    order = folder_order(root, "folder")
    files = sorted(
        path.relative_to(root).as_posix()
        for top in ("engine", "examples", "include", "kernels", "python")
        for path in (root / top).rglob("*")
        if path.suffix in (".h", ".cpp", ".cu")
    )
    problems = [f"{file} {problem}" for file in files for problem in problems_in(root, file, order)]
    problems += [
        f"{PACKAGE}/{each}" for each in python_problems(root / PACKAGE, folder_order(root, "package"))
    ]
    sys.exit("\n".join(problems) or 0)


if __name__ == "__main__":
    main()
