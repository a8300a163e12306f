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
def _suite() -> dict[str, Any]:
    return runpy.run_path(str(ROOT / "tests/python/differential/programs.py"))


@functools.cache
def programs() -> list[tuple[Any, bool]]:
    """Each one, and whether it runs on stand-in cards. test_manual.py checks that against the suite."""
    drawn = enumerate(_suite()["covering_pairs"]())
    return [(program, bool(program.offload) and index % 2 == 0) for index, program in drawn]


def is_refused(row: Feature, column: Feature) -> bool:
    return row[0] == "optimizer" and row[1][0] not in ("adamw", "sgd") and column[0] == "state_bits"


def uses(program: Any, on_cards: bool, feature: Feature) -> bool:
    """An option that a program draws counts only where it has an effect."""
    option, values = feature
    if option == "events":
        return any(event in values for event in program.events)
    has_effect = {
        "offload": on_cards,
        "quantize": program.frozen is not None,
        "state_bits": program.optimizer in ("adamw", "sgd"),
        "resume_on": any(event in _suite()["SAVES"] for event in program.events),
    }
    return has_effect.get(option, True) and getattr(program, option) in values


def _cell(row: Feature, column: Feature) -> str:
    if row == column:
        return ""
    if is_refused(row, column):
        return "**refused**"
    if row[0] == column[0]:
        return "either"
    devices = {
        cards for program, cards in programs() if uses(program, cards, row) and uses(program, cards, column)
    }
    return "yes †" if True in devices else "yes" if devices else "untested"


def render() -> str:
    parts = []
    for title, rows in TABLES.items():
        cells = [[name, *(_cell(row, each) for each in COLUMNS.values())] for name, row in rows.items()]
        parts += [f"## {title}", table(["", *COLUMNS], cells)]
    return paragraphs(parts)
