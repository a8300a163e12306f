"""The `shardline` command: starts the package's own program on this environment's torch."""

import importlib.util
import os
import runpy
import sys
from pathlib import Path


def _folder_of(package: str) -> Path:
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        sys.exit(f"shardline: {package} is not installed. Run: pip install {package}")
    return Path(spec.origin).parent


def main() -> None:
    # Neither package is imported: that takes seconds, and the program loads torch again anyway.
    package, torch = _folder_of("shardline"), _folder_of("torch")
    installed = runpy.run_path(str(torch / "version.py"))
    explain = runpy.run_path(str(package / "_base/compatibility.py"))["explain_mismatch"]
    if problem := explain(installed["__version__"], installed["cuda"]):
        sys.exit(f"shardline: {problem}")
    folders = [torch / "lib", *sorted(torch.parent.glob("nvidia/*/lib"))]
    search = [*map(str, folders), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
    environment = {
        **os.environ,
        "LD_LIBRARY_PATH": os.pathsep.join(search),
        "SHARDLINE_PYTHON": sys.executable,
    }
    os.execve(package / "shardline", ["shardline", *sys.argv[1:]], environment)
