"""Cases and results as files, in a folder or a zip, for a kernel that runs on a board or in another language.

Grading draws the inputs anew from the options in cases.json, so only that file and the results have to come back.
"""

import io
import json
import math
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np

from normserve.check.cases import Case, case_named, make_cases
from normserve.check.conventions import MEMORY_CONVENTIONS
from normserve.check.options import CaseOptions
from normserve.check.outcome import CaseOutcome
from normserve.codecs import npy
from normserve.errors import Invalid, Malformed, TooLarge, quoted
from normserve.operators.base import Operator
from normserve.pipeline import Progress
from normserve.tensors import Descriptor, DType, raw_bytes

MANIFEST = "cases.json"
MAX_MANIFEST_BYTES = 2**20
MAX_ZIP_ENTRIES = 5000
"""This is a few times the number of files and folders that the cases and their results need."""
_MAX_NPY_HEADER = 4096

Read = Callable[[str, int], bytes | None]
"""`read(path, limit)` returns at most `limit + 1` bytes of a file, or None if there is no such file."""


def cases_for_files(kind: type[Operator], options: CaseOptions) -> list[Case]:
    reason = "a file cannot say where an array lies in memory; check a Python function instead, which may call C"
    asked = [each for each in options.conventions() if each in MEMORY_CONVENTIONS]
    return make_cases(kind, options.for_cases().excluding(asked, reason))


def _path(case: Case, slot: str, raw: bool) -> str:
    return f"{case.name}/{slot}.{'bin' if raw else 'npy'}"


def _encode(array: np.ndarray, raw: bool) -> bytes:
    if raw:
        return array.tobytes()
    file = io.BytesIO()
    np.save(file, array.view(np.uint16) if DType.of(array) is DType.BFLOAT16 else array)
    return file.getvalue()


def _checksum(tensors: Mapping[str, np.ndarray]) -> int:
    return zlib.crc32(b"".join(raw_bytes(array).data for array in tensors.values()))


def case_files(cases: Sequence[Case], raw: bool) -> Iterator[tuple[str, bytes]]:
    """Each input's path and bytes, and last the manifest."""
    entries = []
    for case in cases:
        tensors = case.tensors()
        outputs = case.outputs(tensors)
        yield from ((_path(case, slot, raw), _encode(array, raw)) for slot, array in tensors.items())
        described = case.descriptors(tensors) | outputs
        entries.append(
            {
                "name": case.name,
                "attributes": case.attributes,
                "tensors": {slot: _path(case, slot, raw) for slot in tensors},
                "outputs": {slot: _path(case, slot, raw) for slot in outputs},
                "shapes": {slot: each.shape for slot, each in described.items()},
                "dtypes": {slot: each.dtype for slot, each in described.items()},
                "checksum": _checksum(tensors),
            }
        )
    options = cases[0].options.model_dump(mode="json")
    head = json.dumps({"operator": cases[0].operator.operator, "raw": raw, "options": options})
    # Each case is on one line, so that a shell script can read the file.
    yield MANIFEST, (head[:-1] + ', "cases": [\n' + ",\n".join(map(json.dumps, entries)) + "\n]}\n").encode()


def failure_files(outcomes: Sequence[CaseOutcome]) -> Iterator[tuple[str, bytes]]:
    """The files of a folder of these cases that also has the kernel's results and the expected ones."""
    for outcome in outcomes:
        for slot, result in outcome.results.items():
            yield _path(outcome.case, slot, False), _encode(result, raw=False)
        if outcome.failed and outcome.results:
            for slot, expected in outcome.regrade().references.items():
                yield _path(outcome.case, f"expected_{slot}", False), _encode(expected, raw=False)
    yield from case_files([each.case for each in outcomes], raw=False)


def write_zip(cases: Sequence[Case], raw: bool, checkpoint: Callable[[], None]) -> io.BytesIO:
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:  # noise does not compress
        for path, contents in case_files(cases, raw):
            checkpoint()
            entry = zipfile.ZipInfo(path)  # with no time in it, equal options give equal bytes
            entry.external_attr = 0o644 << 16
            archive.writestr(entry, contents)
    return file


def in_any_case(folder: Path, path: str) -> list[Path]:
    """The files at `path` in any letter case, since a board's FAT card may change it. Lower case comes last."""
    pattern = "".join(f"[{letter}{letter.upper()}]" if letter.isalpha() else letter for letter in path)
    return sorted(each for each in folder.glob(pattern) if each.is_file())


def tensor_files(folder: Path) -> Iterator[Path]:
    """Every file in a folder of cases that may be an input or a result."""
    return (path for path in folder.glob("*/*") if path.suffix.lower() in (".npy", ".bin"))


def folder_reader(folder: Path) -> Read:
    def read(path: str, most: int) -> bytes | None:
        if not (found := in_any_case(folder, path)):
            return None
        with found[-1].open("rb") as file:
            return file.read(most + 1)

    return read


def zip_reader(body: bytes) -> Read:
    """Reads no entry but those asked for, and no more of them than is asked, so a zip bomb costs nothing."""

    def malformed(why: object) -> Malformed:
        return Malformed.at("body", "malformed_zip", f"the body is not a readable zip file: {quoted(why, 200)}")

    # zipfile builds an object for every entry of the directory before anything can be counted.
    if body.count(b"PK\1\2") > MAX_ZIP_ENTRIES:
        raise TooLarge(f"the zip has more than {MAX_ZIP_ENTRIES:,} entries; send only {MANIFEST} and the results")
    try:
        archive = zipfile.ZipFile(io.BytesIO(body))
    except (zipfile.BadZipFile, ValueError, OSError, NotImplementedError) as error:
        raise malformed(error) from None
    entries = {PurePosixPath(each.filename.replace("\\", "/").lower()): each for each in archive.infolist()}
    # A zip of the folder itself has the folder's name before every path.
    root = min((path.parent for path in entries if path.name == MANIFEST), key=lambda path: len(path.parts), default="")

    def read(path: str, most: int) -> bytes | None:
        if (entry := entries.get(PurePosixPath(root, path))) is None:
            return None
        # Only zlib can be told to stop at a length.
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise malformed(f"{path} is compressed by another method than deflate")
        if entry.file_size > most:
            raise TooLarge(f"{path} unpacks to {entry.file_size:,} bytes, but can need at most {most:,}")
        try:
            with archive.open(entry) as file:
                return file.read(most + 1)
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OSError) as error:
            raise malformed(error) from None

    return read


@dataclass(frozen=True)
class Manifest:
    cases: list[Case]
    checksums: Mapping[str, object]
    """The checksum of each case's inputs. It differs if the cases came from a release that draws other values."""
    raw: bool


def read_manifest(kind: type[Operator], read: Read, given: CaseOptions) -> Manifest:
    """`given` may choose one case. Any other option that it repeats must agree with the manifest."""
    if (text := read(MANIFEST, MAX_MANIFEST_BYTES)) is None:
        message = f"there is no {MANIFEST}; `normserve cases` writes it, and it must stay beside the results"
        raise Invalid.at(MANIFEST, "missing_data", message)
    try:
        manifest = json.loads(text)
        operator, options, raw = manifest["operator"], dict(manifest["options"]), bool(manifest["raw"])
        checksums = {entry["name"]: entry["checksum"] for entry in manifest["cases"]}
        attributes = {entry["name"]: entry["attributes"] for entry in manifest["cases"]}
    except (ValueError, KeyError, TypeError, RecursionError):
        raise Invalid.at(MANIFEST, "invalid_value", f"{MANIFEST} is not as `normserve cases` wrote it") from None
    if operator != kind.operator:
        raise Invalid.at("operator", "invalid_value", f"the cases are for {quoted(operator)}, not {kind.operator}")
    recorded = CaseOptions.parse(options)
    for name in given.model_fields_set - {"case"}:
        ours, theirs = getattr(given, name), getattr(recorded, name)
        if name == "without":  # `cases` has added the conventions that it could not write.
            ours, theirs = ({*names} - {*MEMORY_CONVENTIONS} for names in (ours, theirs))
        if ours != theirs:
            flag = CaseOptions.model_fields[name].alias or name
            message = f"{flag} differs from what {MANIFEST} records; leave it out, or write the cases again"
            raise Invalid.at(flag, "invalid_value", message)
    cases = [case for case in make_cases(kind, recorded) if case.name in checksums]
    if not cases or len(cases) < len(checksums) or any(case.attributes != attributes[case.name] for case in cases):
        raise _outdated()
    if given.case is not None and not (cases := case_named(cases, given.case)):
        raise Invalid.at("case", "unknown_value", f"{MANIFEST} has no case {quoted(given.case)}")
    return Manifest(cases, checksums, raw)


def _outdated() -> Invalid:
    message = f"{MANIFEST} was edited, or written by a release with other cases; run `normserve cases` again"
    return Invalid.at(MANIFEST, "invalid_value", message)


def grading_order(cases: Sequence[Case]) -> list[Case]:
    """The largest cases come first, so that their temporary arrays are freed before the others' arrays pile up."""
    return sorted(cases, key=lambda case: -case.elements)


def grade_files(manifest: Manifest, read: Read, progress: Progress) -> list[CaseOutcome]:
    outcomes, raw = {case.name: CaseOutcome(case) for case in manifest.cases}, manifest.raw
    for done, case in enumerate(grading_order(manifest.cases)):
        progress("Checking", done, len(outcomes))
        outcome = outcomes[case.name]
        tensors = case.tensors()
        if _checksum(tensors) != manifest.checksums.get(case.name):
            raise _outdated()
        outputs = case.outputs(tensors)
        paths = {slot: _path(case, slot, raw) for slot in outputs}
        # The limit allows for float64, so that a result of the wrong dtype is reported as that, and not as too long.
        files = {slot: read(paths[slot], 8 * math.prod(each.shape) + _MAX_NPY_HEADER) for slot, each in outputs.items()}
        if missing := [paths[slot] for slot, contents in files.items() if contents is None]:
            outcome.skipped, outcome.missing = f"there is no result {missing[0]}", True
            continue
        try:
            results = {slot: _decode(files[slot] or b"", paths[slot], outputs[slot], raw) for slot in outputs}
        except ValueError as error:
            outcome.malformed = str(error)
        else:
            outcome.grade(tensors, results)
    return list(outcomes.values())


def _decode(contents: bytes, path: str, wanted: Descriptor, raw: bool) -> np.ndarray:
    if raw:
        if len(contents) != wanted.nbytes:
            size = f"{len(contents):,}" if len(contents) <= 8 * wanted.nbytes else "too many"
            raise ValueError(f"wrote {size} bytes to {path}; {wanted.dtype} {list(wanted.shape)} has {wanted.nbytes:,}")
        return np.frombuffer(contents, wanted.dtype.numpy).reshape(wanted.shape)
    try:
        return npy.view_any_dtype(np.frombuffer(contents, np.uint8), path)
    except Malformed:
        raise ValueError(
            f"wrote {path}, which is not a whole npy file of {wanted.dtype} {list(wanted.shape)}"
        ) from None
