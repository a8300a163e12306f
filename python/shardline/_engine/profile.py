"""The result of `engine.profile()`."""

from os import PathLike

from .. import _core


class Profile:
    """Ready once its `with` block has ended. Its calls are local: any rank may make them alone."""

    def __init__(self) -> None:
        self._finished: _core.Profile | None = None

    @property
    def _recording(self) -> _core.Profile:
        if self._finished is None:
            raise _core.Error("The profile has not ended. Read it after the `with engine.profile()` block.")
        return self._finished

    def summary(self) -> _core.Summary:
        """Means per step. Print it for a table with advice."""
        return self._recording.summary()

    def write_trace(self, file: str | PathLike[str]) -> None:
        """A Chrome trace, which Perfetto opens."""
        self._recording.write_trace(file)

    def write_html(self, file: str | PathLike[str]) -> None:
        """One page that needs no other file."""
        self._recording.write_html(file)
