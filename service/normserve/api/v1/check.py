"""`normserve cases` and `normserve check` over HTTP: the cases go out as a zip, and the results come back as one."""

import json
from functools import partial
from typing import Any
from urllib.parse import parse_qs

from normserve import messages
from normserve.api.http.body import read_body
from normserve.api.http.media_types import BINARY, ZIP
from normserve.api.http.replies import Reply, attachment, json_reply
from normserve.api.http.request import HttpRequest
from normserve.api.http.routing import FILE, Routes, json_content, parameter
from normserve.check.cases import varied_attributes
from normserve.check.options import Options, settable
from normserve.engine import checking
from normserve.errors import Invalid, UnsupportedMedia, quoted
from normserve.operators import OPERATORS
from normserve.operators.base import Operator
from normserve.tensors import DType, Layout

_TEXTS = {"type": "array", "items": {"type": "string"}}
_OPTIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "dtype": ("Of the data; float32 by default.", {"type": "string", "enum": list(DType)}),
    "layout": ("Of data of rank 4; NCHW by default.", {"type": "string", "enum": list(Layout)}),
    "set": ("NAME=VALUE fixes an attribute, which is otherwise varied or has its default.", _TEXTS),
    "without": ("Leaves out gamma, beta or bias.", _TEXTS),
    "with": ("Adds residual.", _TEXTS),
    "multiple_of": ("Keeps the last axis a multiple of this.", {"type": "integer", "minimum": 1}),
    "max_elements": ("Keeps each case's data to so many elements.", {"type": "integer", "minimum": 1}),
    "seed": ("Draws other values.", {"type": "integer", "minimum": 0}),
    "case": ("Takes only the case of this name.", {"type": "string"}),
}
_RAW = parameter("raw", "query", "Bare bytes in place of npy files.", {"type": "boolean"})
# What curl, browsers and Windows call a zip file.
_ZIP_TYPES = (ZIP, BINARY, "", "application/x-www-form-urlencoded", "application/x-zip-compressed")

routes = Routes()


def _read_options(kind: type[Operator], request: HttpRequest) -> tuple[Options, bool]:
    """The options, and whether the files are to be raw. An attribute may also be given by its own name."""
    given: dict[str, Any] = request.query(*_OPTIONS, *settable(kind), "raw")
    repeated = parse_qs(request.scope["query_string"].decode("latin-1"))
    given |= {name: repeated.get(name) for name in given if name in _OPTIONS and _OPTIONS[name][1] is _TEXTS}
    if attributes := [f"{name}={given.pop(name)}" for name in settable(kind) if name in given]:
        given["set"] = attributes + (given.get("set") or [])
    if (raw := given.pop("raw", "false").lower()) not in ("true", "1", "", "false", "0"):
        raise Invalid.at("raw", "unknown_value", f"raw is {quoted(raw)}; use true or false")
    return Options.parse(given), raw in ("true", "1", "")


async def cases(kind: type[Operator], request: HttpRequest) -> Reply:
    archive = await checking.zip_cases(request.engine.threads, request.context, kind, *_read_options(kind, request))
    return Reply([archive], ZIP, headers=attachment(f"{kind.operator}-cases.zip"))


async def check(kind: type[Operator], request: HttpRequest) -> Reply:
    options = _read_options(kind, request)[0]
    if request.media_type not in _ZIP_TYPES:
        raise UnsupportedMedia(f"Content-Type {quoted(request.media_type)} is not served here: send the zip as {ZIP}")
    body = await read_body(request, request.service.settings.max_body_bytes, "; send only cases.json and the results")
    return json_reply(await checking.grade_zip(request.engine.threads, request.context, kind, options, body))


def _required_settings(kind: type[Operator]) -> list[str]:
    """For the docs page: a value for each attribute that has no default and is not varied."""
    varied = varied_attributes(kind, {})
    needed = (name for name, field in kind.model_fields.items() if field.is_required() and name not in varied)
    return [f"{name}={json.dumps(kind.example[name]).strip(chr(34))}" for name in needed]


def _add_operator(kind: type[Operator]) -> None:
    base, examples = f"/v1/operators/{kind.operator}", {"set": _required_settings(kind) or None}
    options = {name: parameter(name, "query", *described, examples.get(name)) for name, described in _OPTIONS.items()}
    routes.add(
        "GET",
        f"{base}/cases",
        kind.operator,
        "Download inputs that test a kernel of your own",
        description="The inputs are chosen so that the usual mistakes show. `cases.json` in the zip lists each case's "
        "attributes and files, and where its result belongs. Run your kernel on each, and send the results to "
        f"[check](#/{kind.operator}/post_v1_operators_{kind.operator}_check).",
        parameters=[*options.values(), _RAW],
        replies={200: ("The cases.", {ZIP: {"schema": FILE}})},
    )(partial(cases, kind))
    routes.add(
        "POST",
        f"{base}/check",
        kind.operator,
        "Grade your kernel's results for those inputs",
        description="Send a zip with `cases.json` and the results; the inputs need not come back. "
        "A missing result is a skipped case. The report gives a verdict, and names the mistake if it is a usual one.",
        body={ZIP: {"schema": FILE}},
        parameters=[options["case"]],
        replies={200: ("The report, whatever the verdict.", json_content(messages.CheckReport))},
    )(partial(check, kind))


for _kind in OPERATORS.values():
    _add_operator(_kind)
