"""The path that every command on files follows: options → isolated work → verdict → publish.

- `options` declares an option once, for the command line, the HTTP route and the client.
- `normserve.child` isolates the work that may crash or hang.
- `ExitCode` is the verdict.
- `publish` checks where the results go before the work starts, and writes them after it.

`models/job.py` takes fold, inspect and repair along this path, and `check/job.py` takes check and cases.
"""

from collections.abc import Callable
from enum import IntEnum


class ExitCode(IntEnum):
    PASSED = 0
    FAILED = 1
    COULD_NOT_RUN = 2
    """The command was given a bad option or file, or it ran out of memory or disk space."""
    INCOMPLETE = 3
    """Nothing wrong was found, but too little was checked to say that it passed."""


Progress = Callable[[str, int, int | None], None]
"""Called with the name of the stage, the steps done, and the number of steps, or None where that is unknown."""


def no_progress(stage: str, done: int, total: int | None) -> None:
    """The `Progress` of a caller that shows none."""
