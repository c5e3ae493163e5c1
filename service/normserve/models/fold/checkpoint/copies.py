"""Finds tensors that a checkpoint stores under two keys.

PyTorch saves a module that is reachable under two names under both of them, and on loading the last one wins. If a fold
changed only one of the copies, the other could overwrite it with the old values.
"""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

from normserve.models.fold.checkpoint.keys import key
from normserve.models.fold.checkpoint.pairs import Entries, ResolvedPair

_EMA = re.compile(r"(?<![a-z])ema(?![a-z])|shadow_params|exponential_?moving_?average", re.IGNORECASE)


def is_ema(name: str) -> bool:
    """Whether a key belongs to an exponential moving average (EMA) of the weights, which training keeps beside them."""
    return bool(_EMA.search(name))


def norms_with_copies(entries: Entries, pairs: Mapping[str, ResolvedPair]) -> dict[str, tuple[str, str]]:
    """Finds the batch norms that must be kept because folding them would leave a stale copy of some tensor.

    Maps each such batch norm to the key of that tensor and the key of its copy. Keeping one batch norm can leave
    another one's copy unfolded, so the search repeats until it finds no more.
    """
    owners = {name: pair for pair in pairs.values() for name in pair.keys(entries).values()}
    # Equal betas prove nothing: two norms whose outputs are added, as in a residual block, get the same gradient and
    # so learn the same beta. If a module really is saved twice, its other tensors are copies too.
    betas = {key(pair.norm, "bias") for pair in pairs.values()}
    groups = _groups_of_copies(
        {name: entry for name, entry in entries.items() if name not in betas}, owners.keys() - betas
    )
    first = {name: group[0] for group in groups for name in group}

    def signature(pair: ResolvedPair) -> tuple:
        """A value that is equal for two pairs if they have the same tensors and settings, and so fold alike."""
        tensors = {slot: first.get(name) or _digest(entries, name) for slot, name in pair.keys(entries).items()}
        return tuple(tensors.items()), pair.epsilon, pair.weights_format, pair.groups

    signatures = {pair.norm: signature(pair) for pair in {owners[name] for name in first if name in owners}}
    stale: dict[str, tuple[str, str]] = {}
    while True:
        known = len(stale)
        for group in groups:
            results = {
                name: signatures[owners[name].norm] if name in owners and owners[name].norm not in stale else None
                for name in group
            }
            if len(examples := {result: name for name, result in results.items()}) > 1:
                for name in (name for name, result in results.items() if result):
                    other = next(other for result, other in examples.items() if result != results[name])
                    stale.setdefault(owners[name].norm, (name, other))
        if len(stale) == known:
            return stale


def _groups_of_copies(entries: Entries, changed: Iterable[str]) -> list[list[str]]:
    """Groups the keys whose tensors have identical bytes, among those with the dtype and shape of a changed tensor.

    A tensor that holds one value throughout, such as an untrained gamma, is left out because it is equal to others by
    chance.
    """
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
    """Warns of copies that only their names reveal: EMA weights, and aliases that the file's metadata lists."""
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
    # safetensors' save_model stores a shared tensor under one name, and lists its other names in the metadata.
    for other, name in metadata.items():
        if name in changed:
            found.append(
                f"The metadata gives {name} the second name {other}; any other use of it gets the folded values."
            )
    return found
