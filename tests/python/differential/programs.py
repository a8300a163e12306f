"""What a program may hold. A new option or event is listed here, and every pair with it is then covered."""

import dataclasses
import itertools
import random

#: The first value of each is the plainest.
OPTIONS = {
    "door": ("plain", "accelerate", "fabric", "trainer", "lightning"),
    "stage": (2, 3, 1),
    "offload": (None, "optimizer", "all"),
    "cached": (False, True),
    "overlap": ("auto", "full", "backward"),
    "precision": ("fp32", "bf16", "autocast"),
    "optimizer": ("adamw", "sgd", "by slice", "by tensor", "adamw by tensor"),
    "tied": (False, True),
    "frozen": (None, "layer", "lora"),
    "quantize": (None, "nf4"),
    "state_bits": (32, 8),
    "gradient_bits": (32, 16),
    "start": ("memory", "weights", "weights over others", "init"),
    "evaluate_first": (False, True),
    "accumulate": (1, 2),
    "clip": (None, 0.5),
    "resume_on": (2, 3, 1),
    "uneven": (False, True),
    "cards": (False, True),  # also runs on stand-in cards
}
#: These happen between two steps of a fit.
IN_A_FIT = ("edit", "replace", "thaw", "freeze", "evaluate")
#: These end the fit.
BETWEEN_FITS = ("fit again", "new optimizer")
#: After each of these and one more step, new processes go on from what it wrote.
SAVES = ("save", "save gathered", "save lightly", "export")
EVENTS = IN_A_FIT + BETWEEN_FITS + SAVES


@dataclasses.dataclass(frozen=True)
class Program:
    """One step comes before the first event, and one after each."""

    events: tuple = ()
    options: dict = dataclasses.field(default_factory=dict)

    def __getattr__(self, name):
        if name not in OPTIONS:
            raise AttributeError(name)
        return self.options.get(name, OPTIONS[name][0])

    def in_effect(self):
        """The options that make a difference here. CPU ranks ignore offload, for example."""
        needs = {
            "offload": self.cards,
            "quantize": self.frozen,
            "state_bits": self.optimizer in ("adamw", "sgd"),
            "resume_on": set(self.events) & set(SAVES),
            "uneven": self.door == "plain",  # under a framework, all ranks make the same number of passes
        }
        return {name: getattr(self, name) for name in OPTIONS if needs.get(name, True)}

    def pairs(self):
        """A pair counts as given, and again if both options are in effect. Two events count in each order."""
        given = {name: getattr(self, name) for name in OPTIONS}
        return {
            (kind, pair)
            for kind, chosen in {"given": given.items(), "in effect": self.in_effect().items()}.items()
            for pair in (*itertools.combinations(chosen, 2), *itertools.product(chosen, self.events))
        } | set(itertools.combinations(self.events, 2))

    def simpler(self):
        for index in range(len(self.events)):
            yield Program(self.events[:index] + self.events[index + 1 :], self.options)
        for name in self.options:
            yield Program(
                self.events, {other: value for other, value in self.options.items() if other != name}
            )


def drawn(seed, length=4):
    draw = random.Random(seed)
    options = {name: draw.choice(values) for name, values in OPTIONS.items()}
    events = tuple(draw.choices(EVENTS, k=length))
    return Program(events, {name: value for name, value in options.items() if value != OPTIONS[name][0]})


def covering_pairs():
    """Few programs that between them have every pair of option values and events."""
    candidates = [(program := drawn(-seed, 5), program.pairs()) for seed in range(1, 1500)]
    left = set().union(*(pairs for _, pairs in candidates))
    while left:
        program, pairs = max(candidates, key=lambda candidate: len(candidate[1] & left))
        left -= pairs
        yield program
