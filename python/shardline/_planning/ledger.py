"""The life of every storage in a dry run."""

import dataclasses
import math
import weakref

import torch
from torch import Tensor

_GRANULE = 512  # to which torch's CUDA allocator rounds


@dataclasses.dataclass
class Life:
    """Times count the storages made so far."""

    size: int
    shape: torch.Size
    owner: str
    born: int
    died: float = math.inf
    known: bool = False  #: It has its real values.
    ours: bool = True  #: It was made in this run, and so may be written.


class Ledger:
    def __init__(self) -> None:
        self.owner = ""  #: To whom new storages are put down.
        self.peak = 0
        self.real_bytes = 0  #: Of the living storages that were computed.
        self.living: dict[int, Life] = {}
        self._lives: list[Life] = []
        self._now = self._peak_time = 0
        self._visitors: set[tuple[int, int, int]] = set()

    def find(self, tensor: Tensor) -> Life | None:
        return self.living.get(id(tensor.untyped_storage()))

    def note(self, tensor: Tensor, known: bool = False, counted: bool = True, ours: bool = True) -> Life:
        """The arguments matter only for a storage that is new."""
        storage = tensor.untyped_storage()
        if (life := self.living.get(id(storage))) is None:
            life = self.living[id(storage)] = self._born(storage.nbytes() * counted, tensor.shape)
            life.known, life.ours = known, ours
            self.real_bytes += life.size * known
            weakref.finalize(storage, self._freed, id(storage), known)
        return life

    def count_visitor(self, tensor: Tensor) -> None:
        """A tensor from outside may be a whole data set, so only a part that meets the model counts."""
        part = (id(tensor.untyped_storage()), int(tensor.storage_offset()), tensor.numel())
        if not self.note(tensor).ours and part not in self._visitors:
            self._visitors.add(part)
            self._born(min(tensor.nbytes, tensor.untyped_storage().nbytes()), tensor.shape)

    def at_peak(self) -> list[Life]:
        return [
            life for life in self._lives[: self._peak_time + 1] if life.died > self._peak_time and life.size
        ]

    def _born(self, size: int, shape: torch.Size) -> Life:
        self._lives.append(life := Life(-(-size // _GRANULE) * _GRANULE, shape, self.owner, len(self._lives)))
        self._now += life.size
        if self._now > self.peak:
            self.peak, self._peak_time = self._now, life.born
        return life

    def _freed(self, key: int, was_real: bool) -> None:
        life = self.living.pop(key)
        life.died = len(self._lives)
        self._now -= life.size
        self.real_bytes -= life.size * was_real
