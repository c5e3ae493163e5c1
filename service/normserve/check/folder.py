"""Decides which files in a folder of cases may be replaced, so that writing cases never destroys a user's files."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

from normserve.check.cases import Case
from normserve.check.files import MANIFEST, MAX_MANIFEST_BYTES, folder_reader, in_any_case
from normserve.errors import Invalid, quoted
from normserve.pipeline.options import option
from normserve.pipeline.publish import FolderContents


class CasesFolder:
    """A folder into which cases will be written.

    Only the files that an earlier manifest in the folder lists are ours to replace. Those of them that are results
    were made by the user's kernel, perhaps on a board, so they are removed only with `force`. They cannot stay, since
    they would be graded against the new inputs.
    """

    def __init__(self, field: str, path: Path, force: bool) -> None:
        self._field, self.path = field, path
        if path.exists() and not path.is_dir():
            raise Invalid.at(field, "bad_path", f"{quoted(path, 200)} is a file; {option(field)} must name a folder")
        inputs, results = self._earlier_files()
        if results and not force:
            raise self._refusal(
                f"{quoted(path, 200)} holds results, such as {quoted(min(results), 200)}; choose another folder, or "
                f"set {option('force')} to delete them"
            )
        self.replaced = inputs | results

    def contents(self, cases: Sequence[Case], files: Iterable[tuple[str, bytes]]) -> FolderContents:
        """What to publish. Refuses a folder in which a file of the user's has a name that these cases need."""
        for case in cases:
            if os.path.lexists(folder := self.path / case.name) and (folder.is_symlink() or not folder.is_dir()):
                raise self._refuse_foreign(folder)
            for path in self._files_of(case.name, [*case.slots, *_result_names(case.operator.results)]):
                if path not in self.replaced:
                    raise self._refuse_foreign(path)
        return FolderContents(files, self.replaced)

    def _earlier_files(self) -> tuple[set[Path], set[Path]]:
        """The inputs, with the manifest, and the results that an earlier run's manifest accounts for."""
        inputs, results = set(in_any_case(self.path, MANIFEST)), set[Path]()
        if (text := folder_reader(self.path)(MANIFEST, MAX_MANIFEST_BYTES)) is None:
            return inputs, results
        try:
            if not (entries := json.loads(text)["cases"]) or not all("checksum" in entry for entry in entries):
                raise ValueError
            for entry in entries:
                inputs.update(self._files_of(entry["name"], entry["tensors"]))
                results.update(self._files_of(entry["name"], _result_names(entry["outputs"])))
        except (ValueError, KeyError, TypeError, RecursionError):
            raise self._refuse_foreign(self.path / MANIFEST) from None
        return inputs, results

    def _files_of(self, case: str, tensors: Iterable[str]) -> Iterator[Path]:
        """The existing files of these tensors of a case, as npy or as raw bytes."""
        names = {f"{tensor}{suffix}" for tensor in tensors for suffix in (".npy", ".bin")}
        for folder in self._case_folders.get(case, ()):
            yield from (path for path in folder.iterdir() if path.name.lower() in names)

    @cached_property
    def _case_folders(self) -> dict[str, list[Path]]:
        """The subfolders by their names in lower case, since a board's FAT card may change the case of a name."""
        folders: dict[str, list[Path]] = {}
        for path in self.path.glob("*/"):
            if not path.is_symlink():
                folders.setdefault(path.name.lower(), []).append(path)
        return folders

    def _refuse_foreign(self, path: Path) -> Invalid:
        return self._refusal(f"{quoted(path, 200)} was not written by normserve; choose another folder")

    def _refusal(self, message: str) -> Invalid:
        return Invalid.at(self._field, "would_overwrite", message)


def _result_names(outputs: Iterable[str]) -> list[str]:
    return [f"{prefix}{output}" for output in outputs for prefix in ("", "expected_")]
