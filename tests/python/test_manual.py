"""What the manual's hand-written pages say about the source, the command and the tests."""

import functools
import importlib
import re
import textwrap

import pytest
import torch

import shardline
import test_differential
from differential import models
from differential.runner import Launch
from support import BUILD, ROOT, mlp, on_ranks, run

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
ERRORS = (ROOT / "docs/reference/errors.md").read_text()
LITERAL = r'"((?:[^"\\]|\\.)*)"'


def joined(file):
    """Source in which a string that spans several lines is one literal."""
    return re.sub(r"""["']\n\s*f?["']""", "", file.read_text())


@functools.cache
def all_source():
    files = [*ROOT.glob("engine/**/*.cpp"), *ROOT.glob("python/shardline/**/*.py")]
    return "\n".join(map(joined, files)).replace('\\"', '"')


def test_each_message_on_the_page_of_errors_is_in_the_source():
    lines = "".join(re.findall(r"```text\n(.*?)```", ERRORS, re.DOTALL)).splitlines()
    fixed = [part.strip() for line in lines for part in re.split("<[^>]*>", line)]
    assert len(lines) > 100 and [part for part in fixed if part not in all_source()] == []


def test_each_placement_and_rank_error_that_the_source_throws_is_on_the_page():
    throws = rf'(?:throw PlacementError|throw RankError|refuse)\([^";]*{LITERAL}'
    files = [file for file in ROOT.glob("engine/**/*.cpp") if file.parent.name != "cli"]
    texts = [text.replace('\\"', '"') for file in files for text in re.findall(throws, joined(file))]
    first_lines = [re.sub(r"^\w+Error on rank \S+", "", text.partition("\\n")[0]) for text in texts]
    longest = [max(re.split("{[^}]*}", line), key=len).strip(" .(") for line in first_lines]
    assert len(texts) > 20 and [part for part in longest if part not in ERRORS] == []


def test_each_excerpt_is_in_its_program():
    excerpts = re.findall(
        r"<!-- excerpt: (\S+) -->\n```\w+\n(.*?)```", "".join(page.read_text() for page in PAGES), re.DOTALL
    )
    assert excerpts
    for file, excerpt in excerpts:
        for part in excerpt.split("...\n"):
            assert any(textwrap.indent(part, " " * n) in (ROOT / file).read_text() for n in (0, 4, 8)), part


def test_the_files_and_tests_that_pages_name_exist():
    text = "".join(page.read_text() for page in PAGES)
    paths = re.findall(r"(?<![\w/.])(?:examples|tests|engine|kernels|include|bench|docs)/[\w/.-]*\w", text)
    assert paths and [path for path in paths if not (ROOT / path).exists()] == []
    for file, test in re.findall(r"`(test_\w+\.py)::(\w+)`", text):
        assert f"def {test}(" in (ROOT / "tests/python" / file).read_text()


@pytest.mark.parametrize("command", ["plan", "doctor", "export"])
def test_each_flag_of_the_command_is_in_its_reference(command):
    flags = re.findall(r"^  (--[\w-]+)", run(BUILD / "bin/shardline", command, "--help").stdout, re.MULTILINE)
    page = (ROOT / "docs/reference/command.md").read_text()
    assert flags and [flag for flag in flags if not re.search(rf"`{flag}[` ]", page)] == []


@pytest.fixture
def features(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "docs/tools")
    return importlib.import_module("features")


def test_the_table_of_features_counts_what_the_generated_programs_do(features):
    for index, program in enumerate(features.programs()):
        launch = Launch(test_differential.PROGRAMS[name := f"pairs{index}"], None, 0, None, (), False)
        launch.model = models.build(launch.program, on_meta=True)
        assert vars(program) == vars(launch.program)
        assert program.cards == bool(test_differential.on_its_device(name).marks)
        uses = functools.partial(features.uses, program)
        assert uses(features.COLUMNS["8-bit state"]) == (launch.bits["state_bits"] == 8)
        assert uses(features.COLUMNS["NF4"]) == bool(launch.packed())


@on_ranks(1)
def test_what_the_table_of_features_calls_refused_is(features):
    rows = features.TABLES["Optimizers"].values()
    refused = [row[1][0] for row in rows if features.is_refused(row, features.COLUMNS["8-bit state"])]
    kinds = {"by slice": torch.optim.Adamax, "by tensor": models.Normalised}
    assert refused == list(kinds)
    for kind in kinds.values():
        with pytest.raises(ValueError, match="state_bits=8 needs the fused rule"):
            shardline.ShardedEngine(model := mlp(), kind(model.parameters()), state_bits=8)
