"""How the strategies of Lightning and of Fabric take their options, and join the other ranks."""

from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any

from ..._world import World, init
from ..frameworks import TIMEOUT, meet, require_ddp_options, take_engine_options
from ..life_cycle import LifeCycle


class Ranks:
    """A part of a DDPStrategy."""

    _ddp_kwargs: dict[str, Any]
    _world: World | None = None

    def __init__(self, **options: Any) -> None:
        # torch.distributed must outwait us, since its error would name no rank.
        timeout = TIMEOUT + timedelta(seconds=self._options["timeout"])
        super().__init__(timeout=timeout, **options)  # type: ignore[call-arg]
        require_ddp_options(self._ddp_kwargs)

    def _take_options(self, given: dict[str, Any], belong_elsewhere: Mapping[str, str]) -> None:
        """Leaves DDPStrategy's own in `given`."""
        self._options: dict[str, Any] = take_engine_options(given, belong_elsewhere)
        self._life_cycle = LifeCycle(self._options)

    def _join(self: Any, start_torch_distributed: Callable[[], None]) -> None:
        started, expected = self.cluster_environment.world_size(), self.num_nodes * self.num_processes
        if started != expected:
            raise ValueError(
                f"devices={self.num_processes} and num_nodes={self.num_nodes} divide the data among "
                f"{expected} ranks, but {type(self.cluster_environment).__name__} has {started}. Start one "
                f"task for each device: under SLURM, pass --ntasks-per-node={self.num_processes}."
            )
        start_torch_distributed()
        self._world = init(devices=self.root_device)

    def _meet(self, place: str) -> None:
        meet(self._world, self._options["timeout"], place)
