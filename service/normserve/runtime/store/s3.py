"""Plans in a bucket of an S3-compatible store. obstore reads the endpoint and the keys from the AWS_* variables."""

import os
import re
from contextlib import suppress
from datetime import timedelta
from functools import partial
from http import HTTPStatus
from typing import Literal

import obstore.store
from obstore.exceptions import AlreadyExistsError, BaseError

from normserve.errors import Invalid
from normserve.runtime.store.base import Allocate, Contents, FileStart, Pieces, Store, file_name, plan_name
from normserve.runtime.store.s3_errors import status_of, translated

_SILENT_SECONDS = 3
_TRANSFER_SECONDS = 25
_CHUNK_BYTES = 2**18
_VARIABLE_FORMS = {
    r"AWS_ENDPOINT(_URL(_S3|_STS)?)?": (
        r"https?://([\w.-]+|\[[0-9a-f:]+\])(:\d{1,5})?(/[\w./~%-]*)?",
        "a URL such as https://s3.example:9000",
    ),
    r"AWS_(DEFAULT_)?REGION": (r"[\w.-]+", "a region such as us-east-1"),
    r"AWS_(ACCESS_KEY_ID|SESSION_TOKEN)": (r"[ -~]+", "one line of ASCII"),
}


def _tidy_variables() -> None:
    """Strip and check the AWS_* variables.

    obstore panics at its first request if one is malformed, and a Kubernetes Secret often ends in a line break.
    """
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        if not (value := os.environ.pop(name).strip()):
            continue
        os.environ[name] = value
        for names, (form, wanted) in _VARIABLE_FORMS.items():
            if re.fullmatch(names, name) and not re.fullmatch(form, value, re.ASCII | re.IGNORECASE):
                raise Invalid(f"{name} must be {wanted}")


class S3Store(Store):
    def __init__(self, bucket: str, prefix: str) -> None:
        _tidy_variables()
        client = partial(
            obstore.store.S3Store,
            bucket,
            prefix="/".join(filter(None, prefix.split("/"))) or None,
            disable_bulk_delete=True,  # not every S3-compatible store implements it
            retry_config={"max_retries": 3, "retry_timeout": timedelta(seconds=2)},
        )
        options: obstore.store.ClientConfig = {
            "allow_http": True,  # only an endpoint that says http:// uses it
            "connect_timeout": timedelta(seconds=_SILENT_SECONDS),
            "timeout": timedelta(seconds=_TRANSFER_SECONDS),
        }
        try:
            self._client = client(client_options={**options, "read_timeout": timedelta(seconds=_SILENT_SECONDS)})
            # Uploads have no read timeout, because the store sends nothing until the upload has ended.
            self._uploader = client(client_options=options)
        except (BaseError, ValueError) as error:
            raise Invalid(f"The s3:// store cannot be set up: {str(error).splitlines()[0]}") from None

    def _put(self, name: str, pieces: Pieces, mode: Literal["create", "overwrite"]) -> str:
        contents = b"".join(pieces)  # type: ignore[arg-type]
        return self._uploader.put(file_name(name), contents, mode=mode, use_multipart=False)["e_tag"] or ""

    def create(self, name: str, pieces: Pieces) -> str | None:
        with translated(), suppress(AlreadyExistsError):
            return self._put(name, pieces, "create")
        return None

    def replace(self, name: str, pieces: Pieces) -> str:
        with translated():
            return self._put(name, pieces, "overwrite")

    def _get(self, name: str, options: "obstore.GetOptions") -> "obstore.GetResult | None":
        try:
            return self._client.get(file_name(name), options=options)
        except FileNotFoundError as error:
            # A missing bucket, or a proxy with nothing behind it, is also 404, but does not mean that the plan is gone.
            if "NoSuchKey" in str(error):
                return None
            raise

    def read(self, name: str, allocate: Allocate = bytearray) -> tuple[Contents, str] | None:
        with translated():
            if (reply := self._get(name, {})) is None:
                return None
            size, version = reply.meta["size"], reply.meta["e_tag"] or ""
            contents, filled = allocate(size), 0
            for chunk in reply.stream(_CHUNK_BYTES):  # `reply.bytes()` would hold the file twice
                memoryview(contents)[filled : filled + len(chunk)] = chunk  # a bytearray would copy the chunk first
                filled += len(chunk)
                del chunk  # before the next arrives
            return contents, version

    def _get_start(self, name: str, nbytes: int) -> "obstore.GetResult | None":
        try:
            return self._get(name, {"range": (0, nbytes)})
        except BaseError as error:
            if status_of(error) != HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                raise
        return self._get(name, {})  # the file is empty

    def read_start(self, name: str, nbytes: int) -> FileStart | None:
        with translated():
            if (reply := self._get_start(name, nbytes)) is None:
                return None
            size = reply.meta["size"]
            return FileStart(reply.bytes().to_bytes(), size)

    def version(self, name: str) -> str | None:
        with translated():
            try:
                return self._client.head(file_name(name))["e_tag"] or ""
            except (BaseError, OSError) as error:
                if status_of(error) is None:
                    raise
            # The reply to HEAD has no body. That to GET says whether the plan is missing, or what else is wrong.
            reply = self._get_start(name, 1)
            return None if reply is None else reply.meta["e_tag"] or ""

    def delete(self, name: str) -> bool:
        if self.version(name) is None:  # S3 reports success for a missing key
            return False
        with translated(), suppress(FileNotFoundError):
            self._client.delete(file_name(name))
        return True

    def names(self) -> list[str]:
        with translated():
            return [name for each in self._client.list_with_delimiter()["objects"] if (name := plan_name(each["path"]))]
