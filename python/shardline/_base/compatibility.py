"""Compares the installed torch with the one that the package was compiled against."""

import re
import runpy
from pathlib import Path


def explain_mismatch(torch_version: str, cuda_version: str | None) -> str | None:
    """What is wrong and how to mend it, or None if this torch will do."""
    built = runpy.run_path(str(Path(__file__).parents[1] / "_build.py"))
    wanted, cuda = built["TORCH_VERSION"], built["CUDA_MAJOR"]
    release = re.match(r"\d+\.\d+\.\d+", torch_version)
    if release and release[0] == wanted and cuda in ("", (cuda_version or "").split(".")[0]):
        return None
    return (
        f"shardline was built against torch {wanted}{f' for CUDA {cuda}' if cuda else ''}, "
        f"but torch {torch_version} is installed. In shardline's source folder, build it for yours:\n"
        "  pip install --no-deps --no-cache-dir --force-reinstall .\n"
        f"Or change torch: pip install torch=={wanted}"
    )
