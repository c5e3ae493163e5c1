"""The "did you mean" at the end of a message about an unknown name."""

import bisect
import difflib
from collections.abc import Iterable

from normserve.errors import quoted

# What the same things are called in other libraries.
_ELSEWHERE = {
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
"""How many problems of one reply get a suggestion from among a caller's own names, which may be thousands."""
_NEIGHBOURS, _COMPARED_LETTERS = 16, 48


def suggestion(word: str, known: Iterable[str]) -> str:
    """The nearest of the `known` names, as the end of a message.

    difflib is quadratic, so of many names it sees those that sort next to the word, and of long ones the ends.
    """
    word, ordered = word.lower(), sorted(known, key=str.lower)
    first = max(0, min(bisect.bisect(ordered, word, key=str.lower) - _NEIGHBOURS, len(ordered) - 2 * _NEIGHBOURS))
    names = {name[-_COMPARED_LETTERS:].lower(): name for name in ordered[first : first + 2 * _NEIGHBOURS]}
    near = (
        difflib.get_close_matches(word[-_COMPARED_LETTERS:], names, n=1, cutoff=0.85)
        or [name for name, others in _ELSEWHERE.items() if word in others and name in names]
        or difflib.get_close_matches(word[-_COMPARED_LETTERS:], names, n=1)
    )
    return f"; did you mean {quoted(names[near[0]])}?" if near else ""
