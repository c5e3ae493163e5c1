"""Finds the tensors that a checkpoint holds twice. A fold that changed one name alone would leave the other stale.

A module that is reachable under two names is saved under both, and loading lets the last one win.
"""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

from normserve.models.fold.checkpoint.keys import key
from normserve.models.fold.checkpoint.pairs import Entries, ResolvedPair

_EMA = re.compile(r"(?<![a-z])ema(?![a-z])|shadow_params|exponential_?moving_?average", re.IGNORECASE)


def is_ema(name: str) -> bool:
    return bool(_EMA.search(name))


def second_names(entries: Entries, units: Mapping[str, ResolvedPair]) -> dict[str, tuple[str, str]]:
    """By batch norm that must stay: one of its pair's keys, and that of a copy which would not change the same way."""
    owners = {name: unit for unit in units.values() for name in unit.keys(entries).values()}
    # Two norms whose outputs are added, as in a residual block, get the same gradient and so learn the same beta.
    # Under a true second name their other tensors are copies too.
    betas = {key(unit.norm, "bias") for unit in units.values()}
    groups = _identical({name: entry for name, entry in entries.items() if name not in betas}, owners.keys() - betas)
    first = {name: group[0] for group in groups for name in group}

    def makeup(unit: ResolvedPair) -> tuple:
        """Equal for two units that fold to the same. A tensor that is in no group counts by its bytes."""
        tensors = {slot: first.get(name) or _digest(entries, name) for slot, name in unit.keys(entries).items()}
        return tuple(tensors.items()), unit.epsilon, unit.weights_format, unit.groups

    makeups = {unit.norm: makeup(unit) for unit in {owners[name] for name in first if name in owners}}
    stale: dict[str, tuple[str, str]] = {}
    while True:
        known = len(stale)
        for group in groups:
            fates = {
                name: makeups[owners[name].norm] if name in owners and owners[name].norm not in stale else None
                for name in group
            }
            if len(examples := {fate: name for name, fate in fates.items()}) > 1:
                for name in (name for name, fate in fates.items() if fate):
                    other = next(other for fate, other in examples.items() if fate != fates[name])
                    stale.setdefault(owners[name].norm, (name, other))
        if len(stale) == known:
            return stale


def _identical(entries: Entries, changed: Iterable[str]) -> list[list[str]]:
    """Groups of keys with the same bytes. Tensors of one value, as a fresh gamma is, are alike by chance."""
    kinds = {(entries[name].dtype, entries[name].shape) for name in changed}
    by_kind = defaultdict(list)
    for name, entry in entries.items():
        if (entry.dtype, entry.shape) in kinds:
            by_kind[entry.dtype, entry.shape, is_ema(name)].append(name)
    groups = defaultdict(list)
    for kind, names in by_kind.items():
        for name in names if len(names) > 1 else ():
            values = entries[name].values()
            if (values != values.flat[0]).any():
                groups[kind, hashlib.sha256(values.tobytes()).digest()].append(name)
    return [group for group in groups.values() if len(group) > 1]


def _digest(entries: Entries, name: str) -> bytes:
    return hashlib.sha256(entries[name].load().data).digest()


def warnings(names: Iterable[str], changed: set[str], metadata: Mapping[str, str]) -> list[str]:
    """Of copies that only their names give away."""
    found = []
    if (averaged := [name for name in names if is_ema(name)]) and changed:
        if folded := changed.intersection(averaged):
            found.append(
                f"The file holds EMA copies, such as {min(folded)}. They were folded with their own statistics; "
                "do not go on training from it."
            )
        else:
            found.append(
                f"The file holds EMA copies, such as {averaged[0]}. They were not folded, and no longer match the "
                "other weights; code that loads them needs its batch norms."
            )
    # safetensors' save_model keeps one name of a shared tensor, and notes the others in the metadata.
    for other, name in metadata.items():
        if name in changed:
            found.append(
                f"The metadata gives {name} the second name {other}; any other use of it gets the folded values."
            )
    return found
