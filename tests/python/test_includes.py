"""The lint rule of who may include whom."""

import sys

from support import ROOT, run

TABLE = "| folder | job |\n|---|---|\n| `engine/util/` | a |\n| `engine/shard/` | b |\n| `engine/` | c |\n"
TABLE += "\n| package | job |\n|---|---|\n| `_low/` | a |\n| `_high/` | b |\n"


def test_each_kind_of_forbidden_include_is_named_and_nothing_else(tmp_path):
    allowed = {
        "docs/architecture.md": TABLE,
        "include/shardline/world.h": "#include <c10/core/Device.h>",
        "engine/util/text.h": "#include <c10/util/Exception.h>",
        "engine/shard/reducer.h": '#include "engine/util/text.h"\n#include "shardline/world.h"',
        "engine/core.h": '#include "engine/shard/reducer.h"',
        "examples/gpt/gpt.h": "#include <shardline/world.h>",
        "examples/gpt/main.cpp": '#include "gpt.h"',
        "python/shardline/_low/base.py": "import torch\nfrom .. import _core",
        "python/shardline/_low/version.py": "torch.__version__, self._modules",
        "python/shardline/_core.pyi": "",
        "python/shardline/_high/top.py": "from .._low import base",
        "python/shardline/_high/second.py": "from . import first",
        "python/shardline/public.py": "from ._high.top import name",
    }
    forbidden = {
        "engine/shard/upward.cpp": '#include "../core.h"',
        "engine/unlisted/new.cpp": "",
        "engine/util/indirect_torch.cpp": '#include "shardline/world.h"',
        "examples/gpt/private.cpp": "#include <engine/util/text.h>",
        "include/shardline/leak.h": '#include "engine/core.h"',
        "python/shardline/_low/absolute.py": "import shardline.public",
        "python/shardline/_low/private.py": "from torch.utils import data, _pytree",
        "python/shardline/_low/upward.py": "def late():\n    from .._high.top import name",
        "python/shardline/_unlisted/new.py": "",
        "python/shardline/_high/first.py": "if TYPE_CHECKING:\n    from .second import Kind",
    }
    for name, content in (allowed | forbidden).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    result = run(sys.executable, ROOT / "cmake/includes.py", tmp_path, check=False)
    assert result.returncode == 1
    assert [line.split()[0] for line in result.stderr.splitlines()] == list(forbidden)
