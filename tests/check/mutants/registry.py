"""The lists of wrong and sound kernels, with what `check` should say of each."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Kernel:
    function: Callable
    operator: str
    options: dict  # For `normserve.check.check`: dtype, and layout and set where they apply.
    verdict: str
    hint: str | None = None  # The main hint, which must come first in the report. None if no code names the mistake.
    also: tuple[str, ...] = ()  # Further codes that would be true of the kernel. Any other hint is false.
    source: str | None = None  # A public report of this kind of mistake.

    @property
    def name(self):
        return self.function.__name__


MUTANTS: list[Kernel] = []


def register(kernels, operator, dtype, options, **expected):
    """Returns a decorator that adds a function to `kernels` and leaves the function as it is."""

    def add(function):
        kernels.append(Kernel(function, operator, {"dtype": dtype, **options}, **expected))
        return function

    return add


def mutant(operator, dtype, hint, *, verdict="wrong", also=(), source=None, **options):
    return register(MUTANTS, operator, dtype, options, verdict=verdict, hint=hint, also=also, source=source)
