"""Runs clang-tidy on every C++ source of a build: tidy.py BUILD JOBS [FOLDER...]

Nearly all of its time goes into parsing LibTorch's headers. So the sources of each folder are
checked as one file, which parses them once.
"""

import json
import re
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def check(folder: str, entries: list[dict[str, str]], build: Path) -> bool:
    merged = build / "tidy" / f"{folder.replace('/', '_')}.cpp"
    merged.parent.mkdir(exist_ok=True)
    files = dict.fromkeys(entry["file"] for entry in entries)  # some are in several targets
    merged.write_text("".join(f'#include "{file}"\n' for file in files))
    commands = " ".join(entry["command"] for entry in entries).replace('\\"', '"')
    flags = dict.fromkeys(
        kind + value for kind, value in re.findall(r" (-I|-D|-isystem|-idirafter) ?(\S+)", commands)
    )
    tidy = [
        "clang-tidy",
        "--quiet",
        f"--config-file={ROOT / '.clang-tidy'}",
        str(merged),
        "--",
        "-std=c++20",
        *flags,
    ]
    result = subprocess.run(tidy, capture_output=True, text=True, check=False)
    print(
        f"clang-tidy {folder}: {result.stdout + result.stderr if result.returncode else 'clean'}", flush=True
    )
    return result.returncode == 0


def main() -> None:
    build, jobs, chosen = Path(sys.argv[1]).resolve(), int(sys.argv[2]), sys.argv[3:]
    folders = defaultdict(list)
    for entry in json.loads((build / "compile_commands.json").read_text()):
        compiled = Path(entry["file"])
        is_unity = compiled.name.startswith("unity_")
        for source in (
            map(Path, re.findall(r'#include "(.+)"', compiled.read_text())) if is_unity else [compiled]
        ):
            if source.suffix == ".cpp" and not source.is_relative_to(build):
                folders[str(source.parent.relative_to(ROOT))].append(entry | {"file": str(source)})
    with ThreadPoolExecutor(jobs) as pool:
        clean = list(
            pool.map(
                lambda folder: check(folder, folders[folder], build), chosen or sorted(folders, reverse=True)
            )
        )
    sys.exit(not all(clean))


if __name__ == "__main__":
    main()
