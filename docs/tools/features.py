"""Which features work together, from the programs that tests/python/test_differential.py runs."""

import functools
import runpy
from typing import Any

from markup import ROOT, paragraphs, table

#: A feature is an option of those programs with one of some values, or an event in them.
Feature = tuple[str, tuple[object, ...]]

COLUMNS: dict[str, Feature] = {
    "stage 1": ("stage", (1,)),
    "stage 2": ("stage", (2,)),
    "stage 3": ("stage", (3,)),
    "offload": ("offload", ("optimizer", "all")),
    "bf16": ("precision", ("bf16",)),
    "LoRA": ("frozen", ("lora",)),
    "NF4": ("quantize", ("nf4",)),
    "8-bit state": ("state_bits", (8,)),
    "16-bit gradients": ("gradient_bits", (16,)),
}
TABLES: dict[str, dict[str, Feature]] = {
    "Frameworks": {
        "your own loop": ("door", ("plain",)),
        "Trainer": ("door", ("trainer",)),
        "Accelerate": ("door", ("accelerate",)),
        "Lightning": ("door", ("lightning",)),
        "Fabric": ("door", ("fabric",)),
    },
    "Ways to save memory": {name: each for name, each in COLUMNS.items() if each[0] != "stage"},
    "Optimizers": {
        "AdamW": ("optimizer", ("adamw",)),
        "SGD": ("optimizer", ("sgd",)),
        "Adamax, by slice": ("optimizer", ("by slice",)),
        "your own class, by tensor": ("optimizer", ("by tensor",)),
    },
    "Models and loops": {
        "`weights=`": ("start", ("weights", "weights over others")),
        "`init=`": ("start", ("init",)),
        "tied weights": ("tied", (True,)),
        "autocast": ("precision", ("autocast",)),
        "accumulation": ("accumulate", (2,)),
        "`uneven=True`": ("uneven", (True,)),
        "clipping": ("clip", (0.5,)),
        '`overlap="full"`': ("overlap", ("full",)),
    },
    "During a run": {
        "edit weights": ("events", ("edit", "replace")),
        "thaw a layer": ("events", ("thaw",)),
        "freeze a layer": ("events", ("freeze",)),
        "evaluate": ("events", ("evaluate",)),
        "start a new optimizer": ("events", ("new optimizer",)),
        "save and resume": ("events", ("save", "save gathered", "save lightly")),
        "resume on other ranks": ("resume_on", (1, 3)),
        "export": ("events", ("export",)),
    },
}


@functools.cache
def programs() -> list[Any]:
    return list(runpy.run_path(str(ROOT / "tests/python/differential/programs.py"))["covering_pairs"]())


def is_refused(row: Feature, column: Feature) -> bool:
    return row[0] == "optimizer" and row[1][0] not in ("adamw", "sgd") and column[0] == "state_bits"


def uses(program: Any, feature: Feature) -> bool:
    option, values = feature
    if option == "events":
        return any(event in values for event in program.events)
    return program.in_effect().get(option) in values


def _cell(row: Feature, column: Feature) -> str:
    if row == column:
        return ""
    if is_refused(row, column):
        return "**refused**"
    if row[0] == column[0]:
        return "either"
    on_cards = [program.cards for program in programs() if uses(program, row) and uses(program, column)]
    if not on_cards:
        raise ValueError(f"No generated program has both {row} and {column} in effect.")
    return "yes †" if any(on_cards) else "yes"


def render() -> str:
    parts = []
    for title, rows in TABLES.items():
        cells = [[name, *(_cell(row, each) for each in COLUMNS.values())] for name, row in rows.items()]
        parts += [f"## {title}", table(["", *COLUMNS], cells)]
    return paragraphs(parts)
