"""The lint rule of who may include whom."""

import sys

from support import ROOT, run

TABLE = "| folder | job |\n|---|---|\n| `engine/util/` | a |\n| `engine/shard/` | b |\n| `engine/` | c |\n"


def test_each_kind_of_forbidden_include_is_named_and_nothing_else(tmp_path):
    allowed = {
        "docs/architecture.md": TABLE,
        "include/shardline/world.h": "#include <c10/core/Device.h>",
        "engine/util/text.h": "#include <c10/util/Exception.h>",
        "engine/shard/reducer.h": '#include "engine/util/text.h"\n#include "shardline/world.h"',
        "engine/core.h": '#include "engine/shard/reducer.h"',
        "examples/gpt/gpt.h": "#include <shardline/world.h>",
        "examples/gpt/main.cpp": '#include "gpt.h"',
    }
    forbidden = {
        "engine/shard/upward.cpp": '#include "../core.h"',
        "engine/unlisted/new.cpp": "",
        "engine/util/indirect_torch.cpp": '#include "shardline/world.h"',
        "examples/gpt/private.cpp": "#include <engine/util/text.h>",
        "include/shardline/leak.h": '#include "engine/core.h"',
    }
    for name, content in (allowed | forbidden).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    result = run(sys.executable, ROOT / "cmake/includes.py", tmp_path, check=False)
    assert result.returncode == 1
    assert [line.split()[0] for line in result.stderr.splitlines()] == list(forbidden)
