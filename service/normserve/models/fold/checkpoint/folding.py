"""Folds a checkpoint: pair the layers, change the entries, write, and check what was written."""

import re
from collections import Counter
from dataclasses import asdict

from normserve.errors import Invalid, Problem, quoted
from normserve.models.checkpoint import file
from normserve.models.fold.checkpoint.architectures import propose, recognize
from normserve.models.fold.checkpoint.pairs import Entries, Unit, key, no_epsilon, prefixes
from normserve.models.fold.options import Options, Pair, Treatment
from normserve.models.fold.report import NOT_ASKED, Outcome, Report, Verdict
from normserve.models.refusals import CannotRewrite, unknown_name
from normserve.models.workspace import Workspace

_WARNINGS = {
    Treatment.REMOVE: "Load this file only into a class without these batch norms. from_pretrained loads it into the "
    "unchanged class without an error, and the model then gives wrong answers; use batch_norm neutral for that class.",
    Treatment.NEUTRAL: "Neutral batch norms still run, so this file saves no compute until the class skips them.",
}
_GUESSED = (
    "Pairs outside a known architecture are guesses from names and shapes. Check each against the model's code: "
    "the norm must come straight after the layer, and nothing else may read the layer's output."
)


def fold_checkpoint(workspace: Workspace, options: Options) -> Report:
    original, metadata = file.read(workspace.source)
    norms = sorted(prefixes(original, "running_var"), key=_natural_order)
    for name in sorted(set(options.exclude).difference(norms)):
        raise unknown_name("exclude", name, "batch norm", norms)
    units = _units(original, norms, options)

    entries, outcomes, folded = dict(original), [], []
    for done, norm in enumerate(norms):
        workspace.progress("Folding", done, len(norms))
        try:
            if norm in options.exclude:
                raise CannotRewrite("it is excluded")
            if norm not in units:
                unknown = "it is outside any known architecture; name its layer in pairs"
                raise CannotRewrite(unknown if options.pairs is None else "pairs does not name it")
            for name, entry in units[norm].fold(original, options.batch_norm).items():
                if entry:
                    entries[name] = entry
                else:
                    del entries[name]
            folded.append(units[norm])
            outcomes.append(Outcome(name=norm, folded=True, into=units[norm].layer))
        except CannotRewrite as kept:
            outcomes.append(Outcome(name=norm, folded=False, reason=str(kept)))
    file.write(workspace.staged, entries, metadata, workspace.progress)

    warnings = options.unused("a checkpoint", "input_shape") + _assumed_formats(original, options.pairs or [])
    warnings += [_WARNINGS[options.batch_norm]] if folded else []
    proposal = None
    if options.dry_run and options.pairs is None:
        guesses = propose({name: entry.shape for name, entry in original.items()}, [n for n in norms if n not in units])
        warnings += [_GUESSED] if guesses else []
        guessed = (Unit.of(Pair(layer=layer, norm=norm), options.epsilon) for norm, layer in guesses.items())
        proposal = [Pair(**asdict(unit)) for unit in (*units.values(), *guessed)]
    return Report.of(
        outcomes,
        NOT_ASKED if options.no_verify else _verify(workspace, options, original, folded),
        warnings,
        added_keys=sorted(entries.keys() - original.keys(), key=_natural_order),
        removed_keys=sorted(original.keys() - entries.keys(), key=_natural_order),
        pairs=proposal,
    )


def _natural_order(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(9), name)


def _units(entries: Entries, norms: list[str], options: Options) -> dict[str, Unit]:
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
                "--dry-run, check it against the model's code and give it as --pairs; or fold an ONNX export"
            )
            raise Invalid.at("pairs", "unknown_architecture", message)
        pairs = [Pair(layer=layer, norm=norm) for norm, layer in known.items()]
    units = [Unit.of(pair, options.epsilon) for pair in pairs]
    problems = [problem for index, unit in enumerate(units) for problem in unit.check(entries, f"pairs[{index}]")]
    for name, times in Counter(name for unit in units for name in (unit.layer, unit.norm)).items():
        if times > 1:
            problems.append(Problem("bad_pair", "pairs", f"pairs names {quoted(name, 200)} {times} times"))
    if problems:
        raise Invalid.of(problems)
    return {unit.norm: unit for unit in units}


def _assumed_formats(entries: Entries, pairs: list[Pair]) -> list[str]:
    shapes = {pair.layer: entries[key(pair.layer, "weight")].shape for pair in pairs if pair.weights_format is None}
    doubtful = [layer for layer, shape in shapes.items() if shape[0] in shape[1:]]
    if not doubtful:
        return []
    return [
        f"{len(doubtful)} of the pairs, such as {doubtful[0]}, give no weights_format and would fit several. "
        "They were read as OIHW; a transposed convolution needs IOHW."
    ]


def _verify(workspace: Workspace, options: Options, original: Entries, units: list[Unit]) -> Verdict:
    written, _ = file.read(workspace.staged)
    errors = []
    for done, unit in enumerate(units):
        workspace.progress("Verifying", done, len(units))
        errors.append(unit.error(original, written))
    worst = max((error for error in errors if error is not None), default=None)
    if worst is None:
        return Verdict("none", reason="nothing was folded")
    half = any(original[name].dtype in ("F16", "BF16") for unit in units for name in unit.keys(original).values())
    reason = "a checkpoint has no graph to run, so the pairing and the epsilon themselves are not checked"
    return Verdict("layers", worst, reason).enforce(options, half)
