"""Reads and writes a checkpoint as transformers and timm save it: one safetensors file, or shards with an index."""

import json
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from normserve.errors import Invalid, Malformed, quoted
from normserve.models.checkpoint import file
from normserve.models.checkpoint.file import CheckpointEntry
from normserve.pipeline import Progress

SUFFIX = ".safetensors"
INDEX_SUFFIX = f"{SUFFIX}.index.json"
_SIDE_FILE_SUFFIXES = (".json", ".txt", ".md", ".py", ".yaml", ".yml", ".model", ".jinja")
"""The suffixes of the configs and vocabularies that are copied to a new folder.

Weights in other formats are not copied, because they would still hold the unfolded values.
"""


def is_folder(source: Path) -> bool:
    """Whether `source` names a checkpoint's folder. The path of a shard index counts as its folder."""
    return source.is_dir() or source.name.endswith(INDEX_SUFFIX)


@dataclass(frozen=True)
class Checkpoint:
    """The tensors of a checkpoint, and the files that hold them."""

    entries: dict[str, CheckpointEntry]
    shards: dict[str, Path]
    """Maps each key to the file that holds it."""
    metadata: dict[Path, dict[str, str] | None]
    """Maps each safetensors file to its metadata. Every file is listed, even if it has none."""
    index: Path | None = None

    @classmethod
    def read(cls, source: Path) -> "Checkpoint":
        path = weights_in(source) if source.is_dir() else source
        index = path if path.name.endswith(INDEX_SUFFIX) else None
        listed = weight_map(index) if index else {}
        checkpoint = cls({}, {}, {}, index)
        for shard in [path.with_name(name) for name in sorted(set(listed.values()))] if index else [path]:
            if not shard.is_file():
                raise Invalid.at("model", "bad_path", f"the shard {quoted(shard, 200)} is missing")
            entries, checkpoint.metadata[shard] = file.read(shard)
            for key in entries.keys() & checkpoint.entries.keys():
                raise Malformed(f"two shards hold the tensor {quoted(key, 200)}")
            checkpoint.entries.update(entries)
            checkpoint.shards.update(dict.fromkeys(entries, shard))
        for key in listed.keys() - checkpoint.entries.keys():
            raise Malformed(f"the index lists {quoted(key, 200)}, which no shard holds")
        return checkpoint

    @property
    def nbytes(self) -> int:
        return sum(path.stat().st_size for path in self.metadata)

    @property
    def merged_metadata(self) -> dict[str, str] | None:
        given = [each for each in self.metadata.values() if each is not None]
        return {key: value for each in given for key, value in each.items()} if given else None

    def side_files(self) -> list[Path]:
        """The configs and vocabularies in the checkpoint's folder."""
        folder = next(iter(self.metadata)).parent
        return [path for path in folder.iterdir() if path.suffix in _SIDE_FILE_SUFFIXES and path.is_file()]

    def write_folder(
        self, folder: Path, entries: Mapping[str, CheckpointEntry], stored_beside: Mapping[str, str], progress: Progress
    ) -> None:
        """Writes `entries` to a new folder, split into the same shards as this checkpoint, and copies the side files.

        `stored_beside` maps each new key to an existing key, whose shard it joins.
        """
        folder.mkdir()
        shards = {key: self.shards[stored_beside.get(key, key)] for key in entries}
        for path, metadata in self.metadata.items():
            if own := {key: entry for key, entry in entries.items() if shards[key] == path}:
                file.write(folder / path.name, own, metadata, progress)
        for path in self.side_files():
            if not path.name.endswith(".index.json"):
                shutil.copyfile(path, folder / path.name)
        if self.index:
            index = _read_index(self.index)
            index["weight_map"] = {key: shards[key].name for key in sorted(entries)}
            if isinstance(index.get("metadata"), dict):
                # Drop the parameter count. It cannot be recomputed, because a checkpoint does not say which tensors are
                # parameters and which are buffers.
                index["metadata"].pop("total_parameters", None)
                index["metadata"]["total_size"] = sum(entry.nbytes for entry in entries.values())
            (folder / self.index.name).write_text(json.dumps(index, indent=2) + "\n")


def weights_in(folder: Path) -> Path:
    """The safetensors file or the shard index that holds a folder's weights."""
    standard = [path for name in (SUFFIX, INDEX_SUFFIX) if (path := folder / f"model{name}").exists()]
    found = standard[:1] or sorted(folder.glob(f"*{INDEX_SUFFIX}")) or sorted(folder.glob(f"*{SUFFIX}"))
    if len(found) == 1:
        return found[0]
    others = found or [
        path for pattern in ("*.onnx", "onnx/*.onnx", "*.pb", "*.bin") for path in sorted(folder.glob(pattern))
    ]
    holds = "several safetensors files and no one index" if found else "no safetensors checkpoint"
    example = f", such as {quoted(others[0], 200)}" if others else ""
    raise Invalid.at(
        "model", "bad_path", f"{quoted(folder, 200)} is a folder with {holds}; name the model's file{example}"
    )


def _read_index(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError, RecursionError):
        raise Malformed(f"the index {quoted(path, 200)} is not a JSON object") from None


def weight_map(path: Path) -> dict[str, str]:
    names = _read_index(path).get("weight_map")
    if not (isinstance(names, dict) and names and all(isinstance(name, str) for name in names.values())):
        raise Malformed(f"the index {quoted(path, 200)} has no weight_map from keys to files")
    for name in set(names.values()):
        if Path(name).name != name or not name.endswith(SUFFIX) or "\0" in name:
            raise Malformed(f"the index names {quoted(name, 200)}, which is not a safetensors file in its folder")
    return names
