"""The base class of every enumeration that a request spells as text."""

from enum import StrEnum
from typing import Self


class Choice(StrEnum):
    """An enumeration that ignores letter case."""

    @classmethod
    def _missing_(cls, value: object) -> Self | None:
        return {member.lower(): member for member in cls}.get(value.lower()) if isinstance(value, str) else None
