"""Tests a normalization kernel that somebody else wrote. docs/check.md is the manual."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from normserve.check.job import check
    from normserve.check.report import Report

__all__ = ["Report", "check"]


def __getattr__(name: str) -> object:
    # The public names are imported on first use, so that a kernel's process loads `worker` and nothing else of ours.
    if name in __all__:
        return getattr(import_module(f"{__name__}.job"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
