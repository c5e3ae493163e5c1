"""How long work tells its caller where it stands."""

from collections.abc import Callable

Progress = Callable[[str, int, int | None], None]
"""Called with the name of the stage, the steps done, and the number of steps, or None where that is unknown."""


def no_progress(stage: str, done: int, total: int | None) -> None:
    """For a caller that shows none."""
