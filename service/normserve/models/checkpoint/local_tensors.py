"""Reads single tensors from files on this machine. No request from the network may reach this module."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

from normserve.codecs.limits import TensorLimits
from normserve.codecs.tensor_files import TensorFile, choose_key
from normserve.errors import Invalid, quoted
from normserve.models.checkpoint.folder import INDEX_SUFFIX, weight_map, weights_in


class LocalTensors(ExitStack):
    """A reader of tensors from local files. Use it in a `with` block, which closes the files when it ends."""

    def __init__(self, limits: TensorLimits) -> None:
        super().__init__()
        self._limits = limits
        self._files: dict[Path, TensorFile] = {}
        self.paths: set[Path] = set()
        """Every file that was read, and the other shards of their checkpoints."""

    def read(self, file: str | os.PathLike[str], key: str | None, folder: Path = Path()) -> np.ndarray:
        """Reads the tensor `key` from `file`, which is relative to `folder`.

        `file` may also be a sharded checkpoint's index, or a checkpoint's folder.
        """
        path = folder / os.path.expanduser(file)
        with _reporting_errors(path):
            path = weights_in(path) if path.is_dir() else path
            self.paths.add(path)
            if path.name.endswith(INDEX_SUFFIX):
                shards = weight_map(path)
                self.paths.update(map(path.with_name, set(shards.values())))
                key = choose_key(key, shards, quoted(path, 200))
                path = path.with_name(shards[key])
            if path not in self._files:
                if path.exists() and not path.is_file():
                    raise Invalid.at("file", "bad_path", f"{quoted(path, 200)} is a pipe or a device; name a file")
                self._files[path] = TensorFile(self.enter_context(path.open("rb")), str(path), self._limits)
            return self._files[path].read(key)


@contextmanager
def _reporting_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:  # A path with a null character gives ValueError.
        name, reason = getattr(error, "filename", None) or path, getattr(error, "strerror", None) or error
        raise Invalid.at("file", "file_error", f"{quoted(name, 200)}: {reason}") from None
