"""Runs the fold of a checkpoint: pairs the layers, computes the new tensors, writes them, and verifies the file."""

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
from normserve.models.fold.options import ONNX_OPTIONS, FoldOptions, Pair, Treatment
from normserve.models.fold.report import VERIFICATION_SKIPPED, FoldOutcome, FoldReport, FoldVerdict, past_the_tolerance
from normserve.models.refusals import CannotRewrite, unknown_name
from normserve.models.workspace import Workspace
from normserve.operators.fuse_batch_normalization import WeightsFormat
from normserve.pipeline.options import option

_TREATMENT_WARNINGS = {
    Treatment.REMOVE: "Load this file only into a class without these batch norms. from_pretrained loads it into the "
    "unchanged class without an error, and the model then gives wrong answers; use {} neutral for that class.",
    Treatment.NEUTRAL: "Neutral batch norms still run, so this file saves no compute until the class skips them.",
}
_GUESSED_PAIRS_WARNING = (
    "Pairs outside a known architecture are guesses from names and shapes. Check each against the model's code: "
    "the norm must come straight after the layer, and nothing else may read the layer's output."
)
_NO_NORM_WARNING = (
    "No batch norm was found: no key ends in running_var, moving_variance or _variance. If the model has some under "
    "other names, fold an ONNX export."
)
_COPY_ADVICE = "If both keys belong to the same layer, delete the second one from the file and fold again."
_SINGLE_SHARD_WARNING = (
    "This looks like one shard of a checkpoint. Give its folder, so that all shards and their index are folded."
)
_PROFILER_KEYS = ("total_ops", "total_params")
"""The FLOP profiler thop leaves these buffers in every module. They do not affect what a batch norm computes."""
_SHARD_NAME = re.compile(r"-\d{5}-of-\d{5}\.safetensors$")


def fold_checkpoint(workspace: Workspace, options: FoldOptions) -> FoldReport:
    for name in options.input_options[:1]:
        message = f"{option(name)}: a checkpoint has no input to normalize; export the model to ONNX, and fold that"
        raise Invalid.at(name, "invalid_value", message)
    checkpoint = Checkpoint.read(workspace.source)
    for path in (*checkpoint.metadata, *(checkpoint.side_files() if is_folder(workspace.source) else ())):
        workspace.protect(path)
    keys = KeyNames.of(checkpoint.entries)
    original = {canonical: checkpoint.entries[stored] for canonical, stored in keys.stored.items()}
    norms = sorted(prefixes(original, "running_var"), key=_natural_order)
    for name in sorted(set(options.exclude).difference(norms)):
        raise unknown_name("exclude", name, "batch norm", norms)
    resolved_pairs = _known_pairs(original, keys, norms, options)

    changes, reasons = _compute_changes(workspace, options, original, norms, resolved_pairs)
    stale = copies.norms_with_copies(original, {norm: resolved_pairs[norm] for norm in changes})
    for norm, (own, other) in stale.items():
        reasons[norm] = f"{keys.stored[own]} is also stored as {keys.stored[other]}, which would keep the old values"
        del changes[norm]
    changed = {keys.for_file(name): entry for each in changes.values() for name, entry in each.items()}
    entries = {name: entry for name, entry in (checkpoint.entries | changed).items() if entry}
    folded = [resolved_pairs[norm] for norm in changes]
    if workspace.writes_folder:
        biases = {keys.for_file(key(each.layer, "bias")): keys.stored[key(each.layer, "weight")] for each in folded}
        stored_beside = {bias: weights for bias, weights in biases.items() if bias not in checkpoint.entries}
        checkpoint.write_folder(workspace.staged, entries, stored_beside, workspace.progress)
    else:
        file.write(workspace.staged, entries, checkpoint.merged_metadata, workspace.progress)
    written = Checkpoint.read(workspace.staged)

    warnings = options.unused("a checkpoint", *ONNX_OPTIONS)
    warnings += _format_warnings(original, resolved_pairs, options.pairs or [])
    warnings += [_TREATMENT_WARNINGS[options.batch_norm].format(option("batch_norm"))] if folded else []
    warnings += [] if norms else [_NO_NORM_WARNING]
    warnings += [_SINGLE_SHARD_WARNING] if _SHARD_NAME.search(workspace.source.name) else []
    warnings += [f"{norm} was kept, since {reasons[norm]}. {_COPY_ADVICE}" for norm in islice(stale, 1)]
    warnings += copies.warnings(checkpoint.entries, set(changed), checkpoint.merged_metadata or {})
    warnings += int8.warnings(pair.scaled(original) for pair in folded)
    proposal = None
    if options.dry_run and options.pairs is None:
        guessed = _guessed_pairs(original, keys, [norm for norm in norms if norm not in resolved_pairs], options)
        warnings += [_GUESSED_PAIRS_WARNING] if guessed else []
        proposal = [Pair(**asdict(pair)) for pair in (*resolved_pairs.values(), *guessed)]
    outcomes = [
        FoldOutcome(name=norm, folded=True, into=resolved_pairs[norm].layer)
        if norm in changes
        else FoldOutcome(name=norm, folded=False, reason=reasons[norm])
        for norm in norms
    ]
    return FoldReport.of(
        outcomes,
        VERIFICATION_SKIPPED if options.no_verify else _verify(workspace, options, original, written.entries, folded),
        warnings,
        added_keys=sorted(entries.keys() - checkpoint.entries.keys(), key=_natural_order),
        removed_keys=sorted(checkpoint.entries.keys() - entries.keys(), key=_natural_order),
        pairs=proposal,
        bytes_before=checkpoint.nbytes,
        bytes_after=written.nbytes,
    )


def _compute_changes(
    workspace: Workspace,
    options: FoldOptions,
    entries: Entries,
    norms: list[str],
    resolved_pairs: dict[str, ResolvedPair],
) -> tuple[dict[str, dict[str, file.CheckpointEntry | None]], dict[str, str]]:
    """Returns the changed tensors for each batch norm that can be folded, and the reason for each one that cannot."""
    changes, reasons = {}, {}
    unexpected = {prefix: name for prefix, _, name, _ in map(split, entries) if name not in NORM_KEYS + _PROFILER_KEYS}
    for done, norm in enumerate(norms):
        workspace.progress("Folding", done, len(norms))
        try:
            if norm in options.exclude:
                raise CannotRewrite("it is excluded")
            if norm not in resolved_pairs:
                unknown = f"it is outside any known architecture; name its layer in {option('pairs')}"
                raise CannotRewrite(unknown if options.pairs is None else f"{option('pairs')} does not name it")
            if norm in unexpected:
                raise CannotRewrite(f"it has a tensor {unexpected[norm]}, which a plain batch norm lacks")
            changes[norm] = resolved_pairs[norm].fold(entries, options.batch_norm)
        except CannotRewrite as kept:
            reasons[norm] = str(kept)
    return changes, reasons


def _natural_order(name: str) -> str:
    """A sort key that puts layer2 before layer10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(9), name)


def _known_pairs(entries: Entries, keys: KeyNames, norms: list[str], options: FoldOptions) -> dict[str, ResolvedPair]:
    """The validated pairs by batch norm name: those that the user gave, or else those of a recognized architecture."""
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
    resolved_pairs = [_resolve(pair, entries, keys, options) for pair in pairs]
    problems = [
        problem for index, pair in enumerate(resolved_pairs) for problem in pair.check(entries, f"pairs[{index}]")
    ]
    for name, times in Counter(name for pair in resolved_pairs for name in (pair.layer, pair.norm)).items():
        if times > 1:
            problems.append(Problem("bad_pair", "pairs", f"{option('pairs')} names {quoted(name, 200)} {times} times"))
    if problems:
        raise Invalid.of(problems)
    return {pair.norm: pair for pair in resolved_pairs}


def _resolve(pair: Pair, entries: Entries, keys: KeyNames, options: FoldOptions) -> ResolvedPair:
    """Fills in a pair's defaults. If it gives no weights format, the framework's tensor names determine it."""
    weights, variance = key(pair.layer, "weight"), key(pair.norm, "running_var")
    form = WeightsFormat.OIHW
    if weights in entries and variance in entries:
        shape = entries[weights].shape
        if "kernel" in keys.own_name(weights):
            form = WeightsFormat.HWIO if shape[-1:] == entries[variance].shape else WeightsFormat.HWIM
        elif len(shape) == 2 and keys.own_name(variance) in ("_variance", "w_2"):  # PaddlePaddle's Linear
            form = WeightsFormat.HWIO
    return ResolvedPair.of(pair, options.epsilon, form)


def _guessed_pairs(entries: Entries, keys: KeyNames, norms: list[str], options: FoldOptions) -> list[ResolvedPair]:
    """The pairs that a dry run proposes for batch norms outside any known architecture."""

    def resolve(layer: str, norm: str) -> ResolvedPair:
        return _resolve(Pair(layer=layer, norm=norm), entries, keys, options)

    def fits(layer: str, norm: str) -> bool:
        return key(norm, "running_mean") in entries and not any(resolve(layer, norm).check(entries, "pairs"))

    layers = propose({name: entry.shape for name, entry in entries.items()}, norms, fits)
    return [resolve(layer, norm) for norm, layer in layers.items()]


def _format_warnings(entries: Entries, resolved_pairs: dict[str, ResolvedPair], pairs: list[Pair]) -> list[str]:
    """Warns of pairs that give no weights format, although the shape of their weights would fit more than one."""

    def fits_several_formats(pair: ResolvedPair) -> bool:
        return entries[key(pair.layer, "weight")].shape.count(entries[key(pair.norm, "running_var")].shape[0]) > 1

    ambiguous = [
        resolved_pairs[pair.norm]
        for pair in pairs
        if pair.weights_format is None and fits_several_formats(resolved_pairs[pair.norm])
    ]
    if not ambiguous:
        return []
    form = ambiguous[0].weights_format
    return [
        f"{len(ambiguous)} of the pairs, such as {ambiguous[0].layer}, give no weights_format and would fit several. "
        f"They were read as {form}; a transposed convolution needs {'IOHW' if form is WeightsFormat.OIHW else 'HWOI'}."
    ]


def _verify(
    workspace: Workspace, options: FoldOptions, original: Entries, stored: Entries, resolved_pairs: list[ResolvedPair]
) -> FoldVerdict:
    """Compares each folded pair, as read back from the new file in `stored`, with the original pair."""
    written = {canonical: stored[name] for canonical, name in KeyNames.of(stored).stored.items()}
    errors = []
    faults: dict[str, tuple[float, float]] = {}
    for done, pair in enumerate(resolved_pairs):
        workspace.progress("Verifying", done, len(resolved_pairs))
        tolerance = options.tolerance(
            any(original[name].dtype in ("F16", "BF16") for name in pair.keys(original).values())
        )
        if (error := pair.error(original, written)) is not None:
            errors.append(error)
            faults |= {pair.norm: (error, tolerance)} if error > tolerance else {}
    if not errors:
        return FoldVerdict("none", reason="nothing was folded")
    reason = "a checkpoint has no graph to run, so the pairing and the epsilon themselves are not checked"
    verdict = FoldVerdict("layers", max(errors), reason)
    return verdict.failed(past_the_tolerance(*max(faults.values())), list(faults)) if faults else verdict
