"""Chooses between our own worker threads and PyTorch's for a launch on the CPU.

PyTorch's OpenMP threads spin for milliseconds after each of its operators, and hold their processors meanwhile. Our
workers would then hardly run at all. So a launch uses PyTorch's threads while they are spinning. Otherwise our own are
better, because a launch need not wait for one that is asleep or has lost its processor. Results do not depend on the
choice.

This applies to a call on NumPy arrays too. backends/cpu/openmp.py finds out whether the threads are spinning.
"""

import sys
from collections.abc import Callable, Mapping
from typing import Any

from normserve.client import _arrays

ChooseTeam = Callable[[], int]
"""Returns the `team` that `HostLaunch.at` takes."""


def team_chooser(inputs: Mapping[str, Any], threads: int) -> ChooseTeam:
    """For launches on inputs of these kinds that can use `threads` threads."""
    if threads == 1:
        return int
    from normserve.backends.cpu.openmp import team_of  # A client without the CPU back end does not load it.

    has_tensors = any(map(_arrays.is_torch, inputs.values()))
    # For other arrays, a team that is much smaller than ours would be slower than competing with it.
    least_size = 2 if has_tensors else threads // 2 + 1

    def choose() -> int:
        torch: Any = sys.modules.get("torch")
        # Another thread may be in the middle of importing it.
        if torch is None or not hasattr(torch, "get_num_threads") or torch.get_num_threads() < least_size:
            return 0
        if (team := team_of(torch._C.__file__)) is None:
            return 0
        is_spinning = team.is_spinning()
        # Where we cannot tell, a tensor has probably just come from one of PyTorch's operators.
        return team.address if is_spinning or (is_spinning is None and has_tensors) else 0

    return choose
