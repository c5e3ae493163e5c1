"""The files of `--plans`. The supervisor of several workers reads them too, and so this imports no engine."""

from pathlib import Path

from normserve.errors import Invalid

DeclaredFiles = dict[Path, bytes]


def read_declared(folder: Path | None) -> DeclaredFiles:
    """Each NAME.json in the folder, with its contents."""
    try:
        # A ConfigMap's folder also holds hidden entries of Kubernetes's own.
        visible = sorted(file for file in folder.iterdir() if not file.name.startswith(".")) if folder else []
        return {file: file.read_bytes() for file in visible if file.suffix.lower() == ".json"}
    except OSError as error:
        raise Invalid(f"{error.filename or folder}: {error.strerror}") from None
