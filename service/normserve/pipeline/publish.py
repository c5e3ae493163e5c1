"""Writes a command's results, so that each appears whole or not at all, and no other file of the user's changes."""

import errno
import os
import re
import shutil
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from normserve.errors import Invalid, StoreFull, quoted
from normserve.memory_errors import is_out_of_memory
from normserve.pipeline.options import option
from normserve.pipeline.scratch import scratch_folder

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_NO_ROOM_MESSAGES = re.compile(r"\d+ requested and \d+ written|No usable temporary directory")
"""NumPy's `tofile` and Python's `tempfile` report a full disk in these words, without its error number."""
_MAX_LINKS = 40


@dataclass(frozen=True)
class FolderContents:
    """Files to write into a folder, which may hold other files too."""

    files: Iterable[tuple[str, bytes]]
    """Each file's path relative to the folder, and its bytes."""
    obsolete: Collection[Path]
    """The files of an earlier run, which are removed once the new ones are safely on disk."""


Contents = bytes | Path | FolderContents
"""What to publish. A path is a finished file or folder in a scratch folder beside its destination, and is moved."""


class Destinations:
    """The paths that a command will write. They are listed before the work starts, so that a bad one costs no time."""

    def __init__(self) -> None:
        self._options: dict[Path, str] = {}
        """The option that named each path."""

    def add(self, field: str, path: Path) -> None:
        """Lists a path that the option `field` names, and refuses one that another result has taken."""
        for taken in self._options:
            if os.path.realpath(taken) == os.path.realpath(path):
                message = f"{option(field)} would replace {quoted(taken, 200)}, which is another result of this command"
                raise Invalid.at(field, "bad_path", message)
        self._options[path] = field

    def add_file(self, field: str, path: Path, *, make_folder: bool = False, may_be_stream: bool = False) -> None:
        """Like `add`, and refuses a path where no file can be written.

        With `make_folder`, the file's folder need not exist yet. With `may_be_stream`, the path may be a pipe or a
        device, such as /dev/stdout.
        """
        if path.exists():
            usable = path.is_file() or (may_be_stream and not path.is_dir())
        else:
            usable = (_nearest_existing(path) if make_folder else path.parent).is_dir()
        if not usable:
            message = f"cannot write {quoted(path, 200)}: it must name a regular file in a folder that exists"
            raise Invalid.at(field, "bad_path", message)
        self.add(field, path)

    def protect(self, inputs: Iterable[Path]) -> None:
        """Refuses to go on if a destination is one of these files, which the command reads, under any name."""
        written = {_identity(path): path for path in self._options if path.exists()}
        for each in inputs:
            if written and os.path.exists(each) and (path := written.get(_identity(each))):
                message = f"{quoted(path, 200)} is part of the input, which is never changed; choose another name"
                raise Invalid.at(self._options[path], "output_is_input", message)


def publish(results: Mapping[Path, Contents]) -> None:
    """Writes each result to its path, in the order given. Nothing is replaced until all of them are on disk.

    Bytes for a symbolic link replace the file that it leads to. Bytes for a pipe, a device or an open descriptor, such
    as /dev/stdout, are written into it.
    """
    with ExitStack() as stack:
        moves: list[tuple[Path, Path]] = []
        streams: dict[Path, bytes] = {}
        obsolete: list[Path] = []
        for path, contents in results.items():
            if isinstance(contents, Path):
                for file in contents.iterdir() if contents.is_dir() else [contents]:
                    _flush_to_disk(file)
                moves.append((contents, path))
            elif isinstance(contents, FolderContents):
                moves += _staged(stack, _nearest_existing(path), ((path / name, data) for name, data in contents.files))
                obsolete += contents.obsolete
            elif os.path.lexists(path) and (not path.is_file() or _descriptor(path) is not None):
                streams[path] = contents
            else:
                target = path.resolve() if path.is_symlink() else path
                moves += _staged(stack, _nearest_existing(target.parent), [(target, contents)])
        _refuse_collisions([path for _, path in moves])

        for path, contents in streams.items():
            descriptor = _descriptor(path)  # Opening it by name would empty a log that the shell has opened with >>.
            with open(path if descriptor is None else descriptor, "wb", closefd=descriptor is None) as stream:
                stream.write(contents)
        steps = deque([*(partial(_remove, path) for path in obsolete), *(partial(_move, *move) for move in moves)])
        try:
            _run_steps(steps)
        except KeyboardInterrupt:  # Stopping now could leave the earlier model beside the new model's weights.
            _run_steps(steps)
            raise


@contextmanager
def file_errors(field: str) -> Iterator[None]:
    """Turns an OSError into one of our errors: StoreFull for a full disk, and otherwise Invalid, at `field`."""
    try:
        yield
    except OSError as error:
        if is_out_of_memory(error):
            raise
        if is_disk_full(error):
            raise disk_full() from error
        where = f"{quoted(error.filename, 200)}: " if error.filename else ""
        raise Invalid.at(field, "file_error", f"{where}{error.strerror or error}") from error


def is_disk_full(error: OSError) -> bool:
    return error.errno in _NO_ROOM or bool(_NO_ROOM_MESSAGES.search(str(error)))


def disk_full() -> StoreFull:
    return StoreFull("the disk has no room for the result or for temporary files; free some space and try again")


def _descriptor(path: Path) -> int | None:
    """The descriptor of this process that the path stands for, as /dev/stdout stands for 1, or else None."""
    for _ in range(_MAX_LINKS):
        if path.name.isdecimal() and os.path.realpath(path.parent) == os.path.realpath("/dev/fd"):
            return int(path.name)
        if not path.is_symlink():
            break
        path = path.parent / path.readlink()
    return None


def _refuse_collisions(paths: list[Path]) -> None:
    """Refuses two results that have the same path, or a result whose path another needs as a folder."""
    places = [path.parent.resolve() / path.name for path in paths]
    taken = {folder for place in places for folder in place.parents}
    for path, place in zip(paths, places, strict=True):
        if place in taken:
            message = f"two results of this command need the path {quoted(path, 200)}; choose another name"
            raise Invalid.at("output", "bad_path", message)
        taken.add(place)


def _run_steps(steps: deque[partial[None]]) -> None:
    """Runs each step and then drops it. An interrupt may come between the two, so a step must be safe to repeat."""
    while steps:
        steps[0]()
        steps.popleft()


def _remove(path: Path) -> None:
    path.unlink(missing_ok=True)
    with suppress(OSError):  # The folder stays if it holds anything else.
        path.parent.rmdir()


def _move(staged: Path, path: Path) -> None:
    if not staged.exists():
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.exists() and not path.is_symlink():
        with suppress(OSError):  # A private file or folder stays private, on a file system that has permissions.
            shutil.copymode(path, staged)
    staged.replace(path)


def _staged(stack: ExitStack, beside: Path, files: Iterable[tuple[Path, bytes]]) -> Iterator[tuple[Path, Path]]:
    """Writes the files into a scratch folder, and gives each one's path there with its destination."""
    folder = stack.enter_context(scratch_folder(beside))
    for number, (path, contents) in enumerate(files):
        (staged := folder / str(number)).write_bytes(contents)
        if path.exists():
            _flush_to_disk(staged)
        yield staged, path


def _flush_to_disk(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def _nearest_existing(path: Path) -> Path:
    return next((each for each in (path, *path.parents) if each.exists()), path)


def _identity(path: Path) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_dev, status.st_ino
