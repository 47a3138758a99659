"""A family's public functions, imported on first use so that `tllm --help` stays quick."""

from collections.abc import Callable, Collection
from importlib import import_module
from typing import Any


def from_job(package: str, names: Collection[str]) -> Callable[[str], Any]:
    """A module `__getattr__` that finds the names in the package's `job` module."""

    def find(name: str) -> Any:
        if name not in names:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(f"{package}.job"), name)

    return find
