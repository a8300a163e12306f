"""Generated programs through each front door. PROGRAMS=500 draws that many more, and SEED=n other ones."""

import os

import pytest

from differential import Program, check, check_or_shrink, covering_pairs, doors, drawn

FIRST = int(os.environ.get("SEED", 0))
PROGRAMS = {f"pairs{index}": program for index, program in enumerate(covering_pairs())}
PROGRAMS |= {f"seed{seed}": drawn(seed) for seed in range(FIRST, FIRST + int(os.environ.get("PROGRAMS", 0)))}


def on_its_device(name):
    return pytest.param(name, marks=[pytest.mark.cards, pytest.mark.both] if PROGRAMS[name].cards else [])


@pytest.mark.parametrize("name", list(map(on_its_device, PROGRAMS)))
def test_a_program_matches_one_process(name):
    check_or_shrink(PROGRAMS[name])


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_lost_resume_is_found(monkeypatch, capfd, precision):
    monkeypatch.setattr(doors.Plain, "resume", lambda *_: None)
    with pytest.raises(AssertionError):
        check(Program(("save",), {"precision": precision}))
    assert "After step 2, model." in capfd.readouterr().err


def test_a_failure_is_shrunk_to_a_small_program(monkeypatch):
    monkeypatch.setattr(doors.Plain, "again", lambda *_: None)
    with pytest.raises(
        pytest.fail.Exception, match=r"check\(Program\(events=\('new optimizer',\), options=\{\}\)\)"
    ):
        check_or_shrink(Program(("edit", "new optimizer"), {"tied": True}))
