"""Runs a program. Throughout, its weights must be one process's, and its bytes those of the plan."""

import copy
import dataclasses
import itertools
import tempfile
import warnings
from pathlib import Path

import pytest
import torch
import transformers

import shardline
from support import ON_GPU, nf4, on_ranks

from . import models
from .doors import DOORS, OneProcess
from .programs import BETWEEN_FITS, SAVES

BUCKET_BYTES = 1 << 16 if ON_GPU else 1 << 14
# What is shared between ranks is mapped in pages.
PAGE_BYTES = 2 << 20 if ON_GPU else 1 << 12
# The libraries' own warnings are no concern here. Of the engine's, only these are due.
EXPECTED_WARNINGS = ("offload", "keeps its own", "nothing to pack")


@dataclasses.dataclass
class Progress:
    """What a user's script would have to know in order to resume."""

    step: int = 0
    groups: list = None
    frozen: set = None
    export: Path = None


class Launch:
    """The part of a program that one set of processes runs: `events`, after it has resumed from `saved`."""

    def __init__(self, program, folder, number, saved, events, is_reference):
        self.program, self.folder, self.number = program, folder, number
        self.saved, self.events, self.is_reference = saved, events, is_reference
        self.prefix = "reference" if is_reference else "run"
        self.observations = itertools.count()
        self.bits = {
            "state_bits": program.in_effect().get("state_bits", 32),
            "gradient_bits": program.gradient_bits,
        }

    def path(self, what, number):
        return self.folder / f"{self.prefix}-{what}-{number}"

    def run(self):
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        with warnings.catch_warnings(record=True) as caught:
            self.open()
            events = [*self.events, None]
            while events:
                count = next((at + 1 for at, each in enumerate(events) if each in BETWEEN_FITS), len(events))
                self.due, events = events[:count], events[count:]
                last = self.due[-1]
                self.door.fit(count, self.after_step)
                assert not self.due, "the framework took too few steps"
                if last is not None:
                    self.evaluate()
                    self.progress.groups = None if last == "new optimizer" else self.progress.groups
                    self.door.again(last == "new optimizer")
            getattr(self.door, "close", list)()
        for each in caught:
            is_ours = "shardline" in each.filename or "/engine/" in str(each.message)
            assert not is_ours or any(word in str(each.message) for word in EXPECTED_WARNINGS), each.message

    def open(self):
        program, folder, resumes = self.program, self.folder, self.saved is not None
        start = "memory" if self.is_reference else program.start
        self.initial = models.build(program).state_dict()
        self.model = models.build(program, start == "weights over others", start in ("weights", "init"))
        self.progress, packed = Progress(), self.packed()
        if resumes:
            self.progress = torch.load(self.path("progress", self.number - 1), weights_only=False)
            for name, parameter in self.model.named_parameters():
                parameter.requires_grad_(name not in self.progress.frozen)
        elif self.is_reference:
            models.base_model(program, 0).save_pretrained(folder / "base")
            self.model.save_pretrained(folder / "adapter", save_embedding_layers=False)
        for parameter in packed.values() if self.is_reference else ():
            parameter.data = nf4(parameter)

        options = {
            name: getattr(program, name) for name in ("stage", "offload", "overlap", "quantize", "uneven")
        }
        options |= self.bits | {
            "bucket_bytes": BUCKET_BYTES,
            "cache_bytes": 4 * BUCKET_BYTES * program.cached,
            "timeout": 60,
        }
        options |= {"rule": "by tensor"} if program.optimizer == "adamw by tensor" else {}
        if self.saved == "export":
            self.progress.export, self.progress.groups = self.path("saved", self.number - 1), None
        if self.progress.export:
            options["weights"] = self.progress.export
        elif start == "init":
            options["init"] = models.copying(self.initial)
        elif start != "memory":
            options["weights"] = [folder / "base", folder / "adapter"][: 1 + (program.frozen == "lora")]

        kind = OneProcess if self.is_reference else DOORS[program.door]
        gathers = "save gathered" in self.events
        self.door = kind(
            program, self.model, self.make_optimizer, options, self.path("out", self.number), gathers
        )
        self.door.step = self.progress.step
        if resumes and (self.is_reference or self.saved != "export"):
            self.door.resume(self.path("saved", self.number - 1), self.saved)
        # Trainer and Lightning resume only when they begin to fit.
        if program.evaluate_first and not resumes:
            self.evaluate()

    def packed(self):
        """Only the feed-forward layers are large enough."""
        return {
            name: each
            for name, each in self.model.named_parameters()
            if self.program.quantize and ".mlp." in name and not each.requires_grad
        }

    def make_optimizer(self):
        named = dict(self.model.named_parameters())
        if self.progress.groups is None:
            self.progress.groups = [[name for name, each in named.items() if each.requires_grad]]
        return models.optimizer_for(
            self.program, [[named[name] for name in each] for each in self.progress.groups]
        )

    def after_step(self):
        self.door.step += 1
        self.observe(f"step {self.door.step}", self.model.state_dict())
        event = self.due.pop(0)
        if event in SAVES:
            self.save(event)
        elif event is not None and event not in BETWEEN_FITS:
            getattr(self, event)()
            self.observe(event, self.model.state_dict(), wrote=event in ("edit", "replace"))

    def parameters(self, word):
        """An adapter is all that a framework saves of its model, and PEFT sets its trainability again."""
        return {
            name: each
            for name, each in self.model.named_parameters()
            if word in name and (self.program.frozen != "lora" or (word == "1.self_attn" and "lora" in name))
        }

    @torch.no_grad()
    def edit(self):
        for parameter in self.parameters("1.self_attn").values():
            parameter.mul_(0.8)

    def replace(self):
        for parameter in self.model.parameters():
            parameter.data = parameter.data.clone()

    def thaw(self):
        known = set(itertools.chain(*self.progress.groups))
        thawed = {name: each.requires_grad_() for name, each in self.parameters("layers").items()}
        if new := [name for name in thawed if name not in known]:
            self.progress.groups.append(new)
            self.door.optimizer.add_param_group({"params": [thawed[name] for name in new]})

    def freeze(self):
        """The next wrapping would round a weight that can be packed."""
        for parameter in self.parameters("1.self_attn.v" if self.program.quantize else "1.mlp").values():
            parameter.requires_grad_(False)

    def evaluate(self):
        self.observe("evaluation", {"loss": torch.tensor(self.door.evaluate())})

    def save(self, how):
        path = self.path("saved", self.number)
        self.door.engine.export(path) if how == "export" and not self.is_reference else self.door.save(
            path, how
        )
        frozen = {name for name, each in self.model.named_parameters() if not each.requires_grad}
        progress = dataclasses.replace(self.progress, step=self.door.step, frozen=frozen)
        shardline.init().run_once(lambda: torch.save(progress, self.path("progress", self.number)))
        self.observe(how, self.model.state_dict())

    def observe(self, when, tensors, wrote=False):
        values = {name: each.float().cpu() for name, each in copy.deepcopy(tensors).items()}
        del tensors  # which would keep the copied weights unpacked
        file = self.folder / f"expected-{self.number}-{next(self.observations)}"
        if self.is_reference:
            return torch.save(values, file)
        expected = torch.load(file)
        assert values.keys() == expected.keys()
        for name, value in values.items():
            gap, size = (value - expected[name]).abs(), expected[name].abs().mean()
            # A step moves a weight by 0.005 or more. In 16 bits, single elements stray as far, and plain
            # PyTorch strays by a fiftieth of the way travelled if a batch is merely taken in two halves.
            travelled = (expected[name] - self.initial.get(name, expected[name])).abs().mean()
            noise = 5e-4 + size / 128 + travelled / 50
            noise = noise if self.program.precision != "fp32" else 0
            # A first moment in eight bits is off by up to an eighth, and a gradient in 16 by a 256th.
            share = (self.bits["state_bits"] == 8) / 20 + (self.bits["gradient_bits"] == 16) / 100
            noise += share * (size / 50 if name == "loss" else travelled)
            close = gap.max() < 2e-5 or gap.mean() < noise
            assert close, (
                f"After {when}, {name} is off by {gap.max():.2g}, and by {gap.mean():.2g} on average"
            )
        # A rank keeps what it has written until the next step.
        if self.door.engine is not None and not wrote:
            self.compare_memory(when)

    def compare_memory(self, when):
        program, parameters = self.program, dict(self.model.named_parameters())
        count = sum(each.numel() for each in parameters.values())
        trained = sum(parameters[name].numel() for name in itertools.chain(*self.progress.groups))
        planned = shardline.estimate(
            count,
            self.door.size,
            program.stage,
            "bf16" if program.precision == "bf16" else "fp32",
            BUCKET_BYTES,
            trained / count,
            program.offload,
            **self.bits,
        )
        assert len(self.door.engine.quantized) >= len(self.packed()), f"After {when}, a weight is not packed"
        held = self.door.engine.memory()
        pages = PAGE_BYTES * (4 * count // BUCKET_BYTES + 3) * (program.stage == 3)
        # Whole tensors divide less evenly than slices, and have a master weight of their own.
        whole = 3 * 4 * max(each.numel() for each in parameters.values()) * ("by tensor" in program.optimizer)
        # Each offloaded shard takes whole pages of host memory.
        offloaded = (4 << 12) * (4 * trained // BUCKET_BYTES + len(self.progress.groups))
        allowances = {
            "parameters": pages,
            "gradients": 0,
            "optimizer": whole,
            "host": pages + whole + offloaded,
        }
        for kind, allowance in allowances.items():
            have, plan = getattr(held, kind), getattr(planned, kind)
            assert have <= 1.1 * plan + allowance + 4096, f"After {when}, {kind} is {have} and not {plan}"


def check(program):
    ends = [at + 1 for at, event in enumerate(program.events) if event in SAVES]
    parts = [program.events[begin:end] for begin, end in itertools.pairwise([0, *ends, len(program.events)])]
    with tempfile.TemporaryDirectory() as folder:

        def launch(number, is_reference):
            saved = parts[number - 1][-1] if number else None
            Launch(program, Path(folder), number, saved, parts[number], is_reference).run()

        on_ranks(1, devices="cpu")(lambda: [launch(number, True) for number in range(len(parts))])()
        for number in range(len(parts)):
            on_ranks(program.resume_on if number % 2 else 2)(launch)(number, False)


def check_or_shrink(program):
    def fails(candidate):
        try:
            check(candidate)
        except AssertionError:
            return True
        return False

    if not fails(program):
        return
    while simpler := next(filter(fails, program.simpler()), None):
        program = simpler
    pytest.fail(
        f"This fails, with its traceback above:\n\nfrom differential import *\ncheck({program})", False
    )
