"""Chooses between our own worker threads and PyTorch's for a launch on the CPU.

PyTorch's OpenMP threads spin for milliseconds after each of its operators, and hold their processors meanwhile. Our
workers would then hardly run at all. So a launch uses PyTorch's threads for PyTorch's tensors, and for other arrays
whenever those threads are spinning anyway. Results do not depend on the choice.
"""

import sys
from collections.abc import Callable, Mapping
from typing import Any

from normserve.backends.cpu.openmp import Team, team_of
from normserve.client import _arrays

ChooseTeam = Callable[[], int]
"""Returns the `team` that `HostLaunch.at` takes."""


def _pytorchs_team() -> tuple[Team | None, int]:
    """PyTorch's team, if PyTorch has been imported and uses OpenMP, and the team's size for the calling thread."""
    torch = sys.modules.get("torch")
    if not hasattr(torch, "get_num_threads"):  # Another thread may be in the middle of importing it.
        return None, 0
    return team_of(torch._C.__file__), torch.get_num_threads()  # type: ignore[union-attr]


def team_chooser(inputs: Mapping[str, Any], threads: int) -> ChooseTeam:
    """For launches on inputs of these kinds that can use `threads` threads."""

    def for_tensors() -> int:
        team, size = _pytorchs_team()
        return team.address if team and size > 1 else 0

    def for_other_arrays() -> int:
        team, size = _pytorchs_team()
        return team.address if team and 2 * size > threads and team.is_spinning() else 0

    if threads == 1:
        return int
    return for_tensors if any(map(_arrays.is_torch, inputs.values())) else for_other_arrays
