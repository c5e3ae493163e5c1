"""The stores that keep plan files: a folder, an S3 bucket, or memory. `base.py` has the interface that they share."""

import re
from pathlib import Path

from normserve.errors import Invalid
from normserve.runtime.shared_counters import SharedFlag
from normserve.runtime.store.base import Store
from normserve.runtime.store.folder import FolderStore

# This also matches a URL with only one slash, so that such a typo does not create a folder called "s3:".
_URL = re.compile(r"([a-z][a-z0-9+.-]+):/(.*)", re.IGNORECASE | re.DOTALL)
_BUCKET = re.compile(r"/([\w.-]+)(/[^?#]*)?", re.ASCII)


def open_store(location: str, *, read_only: bool = False, folder_seen: SharedFlag | None = None) -> Store:
    """Open the store that `--store` names. Error messages do not repeat a URL, because it may hold a password.

    `folder_seen` applies only to a folder; see `FolderStore`.
    """
    location = location.strip()
    if not (url := _URL.fullmatch(location)):
        return FolderStore(Path(location).expanduser(), read_only=read_only, seen=folder_seen)
    if url[1].lower() != "s3":
        raise Invalid(f"--store takes a folder's path or s3://bucket/prefix; it supports no {url[1]}:// URL")
    if not (where := _BUCKET.fullmatch(url[2])):
        raise Invalid("--store must be s3://bucket/prefix; the endpoint and the keys go in AWS_* variables")
    try:
        from normserve.runtime.store.s3 import S3Store
    except ImportError:
        raise Invalid("An s3:// store needs the extra s3: pip install 'normserve[s3]'") from None
    return S3Store(where[1], where[2] or "")
