"""Finds the "did you mean" that ends a message about an unknown name."""

import bisect
import difflib
from collections.abc import Iterable

from normserve.errors import quoted

_NAMES_IN_OTHER_LIBRARIES = {
    "kappa": ("k", "bias"),
    "gamma": ("weight", "scale"),
    "beta": ("bias", "offset"),
    "epsilon": ("eps",),
    "mean": ("running_mean", "moving_mean"),
    "var": ("variance", "running_var", "moving_variance"),
    "input": ("x",),
    "dtype": ("datatype",),
    "function": ("name", "type"),
}
MAX_SUGGESTIONS = 5
"""The most problems in one reply that get a suggestion. Searching is slow if a request defines thousands of names."""
_NEIGHBOURS, _COMPARED_LETTERS, _LONGEST_NAME = 16, 48, 200


def suggestion(word: str, known: Iterable[str], search_all: bool = False) -> str:
    """Returns "; did you mean 'name'?" with the known name that is nearest to `word`, or "" if none is near.

    difflib takes quadratic time. To bound the cost of a request, only the names that sort next to `word` are compared,
    and only their last letters. `search_all` compares every name instead, which suits the long names in a model file.
    """
    word, candidates = word.lower(), sorted(known, key=str.lower)
    if not search_all:
        position = bisect.bisect(candidates, word, key=str.lower)
        first = max(0, min(position - _NEIGHBOURS, len(candidates) - 2 * _NEIGHBOURS))
        candidates = candidates[first : first + 2 * _NEIGHBOURS]
    letters = _LONGEST_NAME if search_all else _COMPARED_LETTERS
    names = {name[-letters:].lower(): name for name in candidates}
    near = (
        difflib.get_close_matches(word[-letters:], names, n=1, cutoff=0.85)
        or [name for name, others in _NAMES_IN_OTHER_LIBRARIES.items() if word in others and name in names]
        or difflib.get_close_matches(word[-letters:], names, n=1)
    )
    return f"; did you mean {quoted(names[near[0]], _LONGEST_NAME)}?" if near else ""
