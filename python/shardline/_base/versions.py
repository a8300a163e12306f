"""The versions that we have tested, and the self-test that runs on any other."""

import contextlib
import importlib
import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from importlib import metadata

TESTED = {
    "torch": ("2.11.0", "2.16.0"),
    "accelerate": ("1.16.0",),
    "lightning": ("2.6.6",),
    "pytorch-lightning": ("2.6.6",),
    "transformers": ("5.27.1",),
}


@contextlib.contextmanager
def assuming(package: str, fact: str) -> Iterator[None]:
    """Turns any failure into an ImportError that names the versions to use."""
    try:
        yield
    except Exception as error:
        raise ImportError(
            f"shardline assumes that {fact}, which is not so in this {package} ({error!r}). It is tested "
            f"with {' and '.join(TESTED[package])}. Run: pip install {package}=={TESTED[package][-1]}"
        ) from error


def self_test(package: str, facts: Mapping[str, Callable[[], object]]) -> None:
    """Called as a module is imported. Each function returns whether its fact holds."""
    with contextlib.suppress(metadata.PackageNotFoundError):
        if metadata.version(package).partition("+")[0] in TESTED[package]:
            return
    for fact, holds in facts.items():
        with assuming(package, fact):
            if not holds():
                raise AssertionError("the self-test failed")


def uses(module: str, *names: str) -> dict[str, Callable[[], object]]:
    """The facts that a framework's module still reads or calls the attributes that we read or replace."""

    def is_used(name: str) -> Callable[[], object]:
        return lambda: re.search(rf"[.\"]{name}\b", inspect.getsource(importlib.import_module(module)))

    return {f"{module} uses {name}": is_used(name) for name in names}
