"""A plan store in an S3-compatible bucket. The obstore library reads the endpoint and keys from the AWS_* variables."""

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
from normserve.runtime.store.s3_errors import status_of, translate_errors

_RESPONSE_SECONDS = 3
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
"""Maps a pattern of variable names to the pattern that their values must match, and to its description."""


def _check_aws_variables() -> None:
    """Strip whitespace from the AWS_* variables, and refuse malformed ones.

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
        _check_aws_variables()
        client = partial(
            obstore.store.S3Store,
            bucket,
            prefix="/".join(filter(None, prefix.split("/"))) or None,
            disable_bulk_delete=True,  # not every S3-compatible store implements it
            retry_config={"max_retries": 3, "retry_timeout": timedelta(seconds=2)},
        )
        options: obstore.store.ClientConfig = {
            "allow_http": True,  # plain HTTP is used only if the endpoint starts with http://
            "connect_timeout": timedelta(seconds=_RESPONSE_SECONDS),
            "timeout": timedelta(seconds=_TRANSFER_SECONDS),
        }
        try:
            self._client = client(client_options={**options, "read_timeout": timedelta(seconds=_RESPONSE_SECONDS)})
            # Uploads have no read timeout, because the store sends nothing until the upload has ended.
            self._uploader = client(client_options=options)
        except (BaseError, ValueError) as error:
            raise Invalid(f"The s3:// store cannot be set up: {str(error).splitlines()[0]}") from None

    def _put(self, name: str, pieces: Pieces, mode: Literal["create", "overwrite"]) -> str:
        contents = b"".join(pieces)  # type: ignore[arg-type]
        return self._uploader.put(file_name(name), contents, mode=mode, use_multipart=False)["e_tag"] or ""

    def create(self, name: str, pieces: Pieces) -> str | None:
        with translate_errors(), suppress(AlreadyExistsError):
            return self._put(name, pieces, "create")
        return None

    def replace(self, name: str, pieces: Pieces) -> str:
        with translate_errors():
            return self._put(name, pieces, "overwrite")

    def _get(self, name: str, options: "obstore.GetOptions") -> "obstore.GetResult | None":
        try:
            return self._client.get(file_name(name), options=options)
        except FileNotFoundError as error:
            # Only NoSuchKey means that the plan is gone. A missing bucket, or a proxy with no backend, also gives 404.
            if "NoSuchKey" in str(error):
                return None
            raise

    def read(self, name: str, allocate: Allocate = bytearray) -> tuple[Contents, str] | None:
        with translate_errors():
            if (reply := self._get(name, {})) is None:
                return None
            size, version = reply.meta["size"], reply.meta["e_tag"] or ""
            contents, filled = allocate(size), 0
            for chunk in reply.stream(_CHUNK_BYTES):  # `reply.bytes()` would hold the file twice
                memoryview(contents)[filled : filled + len(chunk)] = chunk  # a bytearray would copy the chunk first
                filled += len(chunk)
                del chunk  # free this chunk before the next one arrives
            return contents, version

    def _get_start(self, name: str, nbytes: int) -> "obstore.GetResult | None":
        try:
            return self._get(name, {"range": (0, nbytes)})
        except BaseError as error:
            if status_of(error) != HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                raise
        return self._get(name, {})  # The file is empty, since any other file has a first byte.

    def read_start(self, name: str, nbytes: int) -> FileStart | None:
        with translate_errors():
            if (reply := self._get_start(name, nbytes)) is None:
                return None
            size = reply.meta["size"]
            return FileStart(reply.bytes().to_bytes(), size)

    def version(self, name: str) -> str | None:
        with translate_errors():
            try:
                return self._client.head(file_name(name))["e_tag"] or ""
            except (BaseError, OSError) as error:
                if status_of(error) is None:
                    raise
            # A reply to HEAD has no body, so repeat the request as a GET. Its body says whether the plan is missing or
            # something else is wrong.
            reply = self._get_start(name, 1)
            return None if reply is None else reply.meta["e_tag"] or ""

    def delete(self, name: str) -> bool:
        if self.version(name) is None:  # S3 reports success for a missing key
            return False
        with translate_errors(), suppress(FileNotFoundError):
            self._client.delete(file_name(name))
        return True

    def names(self) -> list[str]:
        with translate_errors():
            return [name for each in self._client.list_with_delimiter()["objects"] if (name := plan_name(each["path"]))]
