"""Wrong kernels for the mutation test of `normserve check`, each with one mistake of a kind that real kernels make.

All but `extensions` and `conventions` were written from the operators' formulas and from public bug reports, with no
knowledge of the cases that `check` draws. None imports normserve. Importing a family's module adds its kernels to
`MUTANTS`.
"""

from tests.check.mutants import (
    activation,
    as_called,
    batch,
    conventions,
    extensions,
    fuse,
    instance_and_group,
    l2,
    layer,
    local_response,
    rms,
)
from tests.check.mutants.registry import MUTANTS

__all__ = [
    "MUTANTS",
    "activation",
    "as_called",
    "batch",
    "conventions",
    "extensions",
    "fuse",
    "instance_and_group",
    "l2",
    "layer",
    "local_response",
    "rms",
]
