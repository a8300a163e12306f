"""The build backend: scikit-build-core's, aimed at the torch of the environment that pip installs into.

pip hides that environment from a build, and would fetch the latest torch for it. What is compiled against
one torch does not load under another.
"""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from scikit_build_core import build as _build
from scikit_build_core.build import *  # noqa: F403  (the hooks that need no torch)

Settings = dict[str, Any] | None

_TORCH_DIR = "cmake.define.SHARDLINE_TORCH_DIR"
_ASK = "import importlib.util as u; s = u.find_spec('torch'); print(s and s.origin or '')"


def _users_python() -> str:
    """pip builds with it. uv builds in a new environment, and the user's comes next on PATH."""
    if not Path(_build.__file__).is_relative_to(sys.prefix):
        return sys.executable
    others = [folder for folder in os.get_exec_path() if not Path(folder).is_relative_to(sys.prefix)]
    return shutil.which("python3", path=os.pathsep.join(others)) or sys.executable


def _installed_torch() -> Path | None:
    if (spec := importlib.util.find_spec("torch")) and spec.origin:
        return Path(spec.origin).parent
    # pip hides the packages through PYTHONPATH and PYTHONNOUSERSITE, which -E ignores.
    asked = subprocess.run([_users_python(), "-E", "-c", _ASK], capture_output=True, text=True, check=True)
    origin = asked.stdout.splitlines()[-1]
    return Path(origin).parent if origin else None


def _with_torch(settings: Settings) -> dict[str, Any]:
    torch = _installed_torch()
    return ({_TORCH_DIR: str(torch)} if torch else {}) | (settings or {})


def _missing_torch(settings: Settings) -> list[str]:
    """Where there is none, pip installs the latest, both for the build and for the user."""
    return [] if _TORCH_DIR in _with_torch(settings) else ["torch>=2.11"]


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:  # type: ignore[no-redef]
    return _build.get_requires_for_build_wheel(config_settings) + _missing_torch(config_settings)


def get_requires_for_build_editable(config_settings: Settings = None) -> list[str]:  # type: ignore[no-redef]
    return _build.get_requires_for_build_editable(config_settings) + _missing_torch(config_settings)


def build_wheel(  # type: ignore[no-redef]
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    return _build.build_wheel(wheel_directory, _with_torch(config_settings), metadata_directory)


def build_editable(  # type: ignore[no-redef]
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    return _build.build_editable(wheel_directory, _with_torch(config_settings), metadata_directory)
