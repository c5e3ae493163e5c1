"""Folds a checkpoint: pair the layers, change the entries, write, and check what was written."""

import re
from collections import Counter
from dataclasses import asdict
from itertools import islice

from normserve.errors import Invalid, Problem, quoted
from normserve.models.checkpoint import file
from normserve.models.checkpoint.folder import Checkpoint, is_folder
from normserve.models.fold import int8
from normserve.models.fold.checkpoint import copies
from normserve.models.fold.checkpoint.architectures import NORM_KEYS, propose, recognize
from normserve.models.fold.checkpoint.keys import KeyNames, key, split
from normserve.models.fold.checkpoint.pairs import Entries, ResolvedPair, no_epsilon, prefixes
from normserve.models.fold.options import ONNX_OPTIONS, Options, Pair, Treatment
from normserve.models.fold.report import VERIFICATION_SKIPPED, FoldOutcome, FoldVerdict, Report, past_the_bar
from normserve.models.option_names import option
from normserve.models.refusals import CannotRewrite, unknown_name
from normserve.models.workspace import Workspace
from normserve.operators.fuse_batch_normalization import WeightsFormat

_WARNINGS = {
    Treatment.REMOVE: "Load this file only into a class without these batch norms. from_pretrained loads it into the "
    "unchanged class without an error, and the model then gives wrong answers; use {} neutral for that class.",
    Treatment.NEUTRAL: "Neutral batch norms still run, so this file saves no compute until the class skips them.",
}
_GUESSED = (
    "Pairs outside a known architecture are guesses from names and shapes. Check each against the model's code: "
    "the norm must come straight after the layer, and nothing else may read the layer's output."
)
_NONE_FOUND = (
    "No batch norm was found: no key ends in running_var, moving_variance or _variance. If the model has some under "
    "other names, fold an ONNX export."
)
_STALE = "If the second name is only another way to the same layer, delete it from the file and fold again."
_SHARD = "This looks like one shard of a checkpoint. Give its folder, so that all shards and their index are folded."
_COUNTERS = ("total_ops", "total_params")
"""The profiler thop leaves these in every module."""
_SHARD_NAME = re.compile(r"-\d{5}-of-\d{5}\.safetensors$")


def fold_checkpoint(workspace: Workspace, options: Options) -> Report:
    for name in options.input_options[:1]:
        message = f"{option(name)}: a checkpoint has no input to normalize; export the model to ONNX, and fold that"
        raise Invalid.at(name, "invalid_value", message)
    checkpoint = Checkpoint.read(workspace.source)
    for path in (*checkpoint.metadata, *(checkpoint.side_files() if is_folder(workspace.source) else ())):
        workspace.protect(path)
    keys = KeyNames.of(checkpoint.entries)
    original = {usual: checkpoint.entries[stored] for usual, stored in keys.stored.items()}
    norms = sorted(prefixes(original, "running_var"), key=_natural_order)
    for name in sorted(set(options.exclude).difference(norms)):
        raise unknown_name("exclude", name, "batch norm", norms)
    units = _units(original, keys, norms, options)

    changes, reasons = _plan(workspace, options, original, norms, units)
    stale = copies.second_names(original, {norm: units[norm] for norm in changes})
    for norm, (own, other) in stale.items():
        reasons[norm] = f"{keys.stored[own]} is also stored as {keys.stored[other]}, which would be left stale"
        del changes[norm]
    changed = {keys.for_file(name): entry for each in changes.values() for name, entry in each.items()}
    entries = {name: entry for name, entry in (checkpoint.entries | changed).items() if entry}
    folded = [units[norm] for norm in changes]
    if workspace.writes_folder:
        biases = {keys.for_file(key(each.layer, "bias")): keys.stored[key(each.layer, "weight")] for each in folded}
        homes = {bias: weights for bias, weights in biases.items() if bias not in checkpoint.entries}
        checkpoint.write_folder(workspace.staged, entries, homes, workspace.progress)
    else:
        file.write(workspace.staged, entries, checkpoint.merged_metadata, workspace.progress)
    written = Checkpoint.read(workspace.staged)

    warnings = options.unused("a checkpoint", *ONNX_OPTIONS) + _assumed_formats(original, units, options.pairs or [])
    warnings += [_WARNINGS[options.batch_norm].format(option("batch_norm"))] if folded else []
    warnings += [] if norms else [_NONE_FOUND]
    warnings += [_SHARD] if _SHARD_NAME.search(workspace.source.name) else []
    warnings += [f"{norm} was kept, since {reasons[norm]}. {_STALE}" for norm in islice(stale, 1)]
    warnings += copies.warnings(checkpoint.entries, set(changed), checkpoint.merged_metadata or {})
    warnings += int8.warnings(unit.scaled(original) for unit in folded)
    proposal = None
    if options.dry_run and options.pairs is None:
        guessed = _guesses(original, keys, [norm for norm in norms if norm not in units], options)
        warnings += [_GUESSED] if guessed else []
        proposal = [Pair(**asdict(unit)) for unit in (*units.values(), *guessed)]
    outcomes = [
        FoldOutcome(name=norm, folded=True, into=units[norm].layer)
        if norm in changes
        else FoldOutcome(name=norm, folded=False, reason=reasons[norm])
        for norm in norms
    ]
    report = Report.of(
        outcomes,
        VERIFICATION_SKIPPED if options.no_verify else _verify(workspace, options, original, written.entries, folded),
        warnings,
        added_keys=sorted(entries.keys() - checkpoint.entries.keys(), key=_natural_order),
        removed_keys=sorted(checkpoint.entries.keys() - entries.keys(), key=_natural_order),
        pairs=proposal,
        bytes_before=checkpoint.nbytes,
        bytes_after=written.nbytes,
    )
    return report.enforce(workspace)


def _plan(
    workspace: Workspace, options: Options, entries: Entries, norms: list[str], units: dict[str, ResolvedPair]
) -> tuple[dict[str, dict[str, file.CheckpointEntry | None]], dict[str, str]]:
    """The changes for each batch norm that can fold, and the reason for each other one."""
    changes, reasons = {}, {}
    strangers = {prefix: name for prefix, _, name, _ in map(split, entries) if name not in NORM_KEYS + _COUNTERS}
    for done, norm in enumerate(norms):
        workspace.progress("Folding", done, len(norms))
        try:
            if norm in options.exclude:
                raise CannotRewrite("it is excluded")
            if norm not in units:
                unknown = f"it is outside any known architecture; name its layer in {option('pairs')}"
                raise CannotRewrite(unknown if options.pairs is None else f"{option('pairs')} does not name it")
            if norm in strangers:
                raise CannotRewrite(f"it has a tensor {strangers[norm]}, which a plain batch norm lacks")
            changes[norm] = units[norm].fold(entries, options.batch_norm)
        except CannotRewrite as kept:
            reasons[norm] = str(kept)
    return changes, reasons


def _natural_order(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(9), name)


def _units(entries: Entries, keys: KeyNames, norms: list[str], options: Options) -> dict[str, ResolvedPair]:
    """The unit of each batch norm whose layer is given or known."""
    pairs = options.pairs
    if pairs is None:
        if norms and options.epsilon is None:
            raise no_epsilon()
        known = recognize({name: entry.shape for name, entry in entries.items()})
        if norms and not known and not options.dry_run:
            message = (
                f"this checkpoint's architecture is not one that we know, so nothing says which layer comes before "
                f"each of its {len(norms)} batch norms, and matching names can be wrong. Get a proposal with "
                f"{option('dry_run')}, check it against the model's code and give it as {option('pairs')}; "
                "or fold an ONNX export"
            )
            raise Invalid.at("pairs", "unknown_architecture", message)
        pairs = [Pair(layer=layer, norm=norm) for norm, layer in known.items()]
    units = [_unit(pair, entries, keys, options) for pair in pairs]
    problems = [problem for index, unit in enumerate(units) for problem in unit.check(entries, f"pairs[{index}]")]
    for name, times in Counter(name for unit in units for name in (unit.layer, unit.norm)).items():
        if times > 1:
            problems.append(Problem("bad_pair", "pairs", f"{option('pairs')} names {quoted(name, 200)} {times} times"))
    if problems:
        raise Invalid.of(problems)
    return {unit.norm: unit for unit in units}


def _unit(pair: Pair, entries: Entries, keys: KeyNames, options: Options) -> ResolvedPair:
    """A format that the pair leaves open is the one that its framework's names imply."""
    weights, variance = key(pair.layer, "weight"), key(pair.norm, "running_var")
    form = WeightsFormat.OIHW
    if weights in entries and variance in entries:
        shape = entries[weights].shape
        if "kernel" in keys.own_name(weights):
            form = WeightsFormat.HWIO if shape[-1:] == entries[variance].shape else WeightsFormat.HWIM
        elif len(shape) == 2 and keys.own_name(variance) in ("_variance", "w_2"):  # PaddlePaddle's Linear
            form = WeightsFormat.HWIO
    return ResolvedPair.of(pair, options.epsilon, form)


def _guesses(entries: Entries, keys: KeyNames, norms: list[str], options: Options) -> list[ResolvedPair]:
    def unit(layer: str, norm: str) -> ResolvedPair:
        return _unit(Pair(layer=layer, norm=norm), entries, keys, options)

    def fits(layer: str, norm: str) -> bool:
        return key(norm, "running_mean") in entries and not any(unit(layer, norm).check(entries, "pairs"))

    layers = propose({name: entry.shape for name, entry in entries.items()}, norms, fits)
    return [unit(layer, norm) for norm, layer in layers.items()]


def _assumed_formats(entries: Entries, units: dict[str, ResolvedPair], pairs: list[Pair]) -> list[str]:
    def is_doubtful(unit: ResolvedPair) -> bool:
        return entries[key(unit.layer, "weight")].shape.count(entries[key(unit.norm, "running_var")].shape[0]) > 1

    doubtful = [units[pair.norm] for pair in pairs if pair.weights_format is None and is_doubtful(units[pair.norm])]
    if not doubtful:
        return []
    form = doubtful[0].weights_format
    return [
        f"{len(doubtful)} of the pairs, such as {doubtful[0].layer}, give no weights_format and would fit several. "
        f"They were read as {form}; a transposed convolution needs {'IOHW' if form is WeightsFormat.OIHW else 'HWOI'}."
    ]


def _verify(
    workspace: Workspace, options: Options, original: Entries, stored: Entries, units: list[ResolvedPair]
) -> FoldVerdict:
    written = {usual: stored[name] for usual, name in KeyNames.of(stored).stored.items()}
    errors = []
    faults: dict[str, tuple[float, float]] = {}
    for done, unit in enumerate(units):
        workspace.progress("Verifying", done, len(units))
        bar = options.bar(any(original[name].dtype in ("F16", "BF16") for name in unit.keys(original).values()))
        if (error := unit.error(original, written)) is not None:
            errors.append(error)
            faults |= {unit.norm: (error, bar)} if error > bar else {}
    if not errors:
        return FoldVerdict("none", reason="nothing was folded")
    reason = "a checkpoint has no graph to run, so the pairing and the epsilon themselves are not checked"
    verdict = FoldVerdict("layers", max(errors), reason)
    return verdict.failed(past_the_bar(*max(faults.values())), list(faults)) if faults else verdict
