"""`normserve cases` and `normserve check` over HTTP: the cases go out as a zip, and the results come back as one."""

import json
from collections.abc import Container
from functools import partial
from typing import Any, TypeVar
from urllib.parse import parse_qs

from normserve import messages
from normserve.api.http.body import read_body
from normserve.api.http.media_types import BINARY, JSON, ZIP
from normserve.api.http.replies import Reply, attachment, json_reply
from normserve.api.http.request import HttpRequest
from normserve.api.http.routing import FILE, Routes, json_content, parameter
from normserve.api.v1.models.reply import PAGE_FORMATS, PAGE_FORMATS_MEANING, page_reply, preferred_format
from normserve.check.cases import varied_attributes
from normserve.check.options import CaseOptions, CheckOptions, ExportOptions, settable
from normserve.check.page import VERDICTS, check_page
from normserve.check.report import Report
from normserve.engine import checking
from normserve.errors import UnsupportedMedia, quoted
from normserve.operators import OPERATORS
from normserve.operators.base import Operator
from normserve.pipeline.options import DeclaredOption

OptionsT = TypeVar("OptionsT", bound=CaseOptions)

# The media types under which curl, browsers and Windows send a zip file.
_ZIP_TYPES = (ZIP, BINARY, "", "application/x-www-form-urlencoded", "application/x-zip-compressed")

routes = Routes()


def _read_options(model: type[OptionsT], kind: type[Operator], request: HttpRequest) -> OptionsT:
    """Reads the options from the query. An attribute may also be given by its own name."""
    declared = model.declared(remote=True)
    given: dict[str, Any] = request.query(*declared, *settable(kind))
    repeated = parse_qs(request.scope["query_string"].decode("latin-1"))
    for name in given.keys() & declared.keys():
        if declared[name].declaration.repeatable:
            given[name] = repeated.get(name)
        elif declared[name].value_type is bool:
            given[name] = given[name] or True  # ?raw means ?raw=true.
    if attributes := [f"{name}={given.pop(name)}" for name in settable(kind) if name in given]:
        given["set"] = attributes + (given.get("set") or [])
    return model.parse(given)


def _query_schema(option: DeclaredOption) -> dict[str, Any]:
    if option.declaration.repeatable:
        return {"type": "array", "items": {"type": "string"}}
    if option.value_type is int:
        return {"type": "integer", "minimum": next(each.ge for each in option.field.metadata if hasattr(each, "ge"))}
    if option.choices:
        return {"type": "string", "enum": option.choices, "default": option.field.default.value}
    return {"type": "boolean" if option.value_type is bool else "string"}


async def cases(kind: type[Operator], request: HttpRequest) -> Reply:
    options = _read_options(ExportOptions, kind, request)
    archive = await checking.zip_cases(request.engine.threads, request.context, kind, options)
    return Reply([archive], ZIP, headers=attachment(f"{kind.operator}-cases.zip"))


async def check(kind: type[Operator], request: HttpRequest) -> Reply:
    options = _read_options(CheckOptions, kind, request)
    if request.media_type not in _ZIP_TYPES:
        raise UnsupportedMedia(f"Content-Type {quoted(request.media_type)} is not served here: send the zip as {ZIP}")
    body = await read_body(request, request.service.settings.max_body_bytes, "; send only cases.json and the results")
    report = await checking.grade_zip(request.engine.threads, request.context, kind, options, body)
    wanted, threads = preferred_format(request, [JSON, *PAGE_FORMATS]), request.engine.threads.light
    if wanted not in PAGE_FORMATS:
        return json_reply(report)
    page = await threads.run(partial(check_page, kind.operator, Report(report)))
    return page_reply(wanted, page, json.dumps(report, indent=2).encode(), None, {}, threads)


def _required_settings(kind: type[Operator]) -> list[str]:
    """Example settings for the docs page: one for each required attribute that the test cases do not vary."""
    varied = varied_attributes(kind, {})
    needed = (name for name, field in kind.model_fields.items() if field.is_required() and name not in varied)
    return [f"{name}={json.dumps(kind.example[name]).strip(chr(34))}" for name in needed]


def _add_operator(kind: type[Operator]) -> None:
    base, examples = f"/v1/operators/{kind.operator}", {"set": _required_settings(kind) or None}

    def parameters(model: type[CaseOptions], omitted: Container[str] = ()) -> list[dict[str, Any]]:
        return [
            parameter(name, "query", option.declaration.help, _query_schema(option), examples.get(name))
            for name, option in model.declared(remote=True).items()
            if name not in omitted
        ]

    routes.add(
        "GET",
        f"{base}/cases",
        kind.operator,
        "Download inputs that test a kernel of your own",
        description="The inputs are chosen so that the usual mistakes show. `cases.json` in the zip lists each case's "
        "attributes and files, and where its result belongs. Run your kernel on each, and send the results to "
        f"[check](#/{kind.operator}/post_v1_operators_{kind.operator}_check).",
        parameters=parameters(ExportOptions),
        replies={200: ("The cases.", {ZIP: {"schema": FILE}})},
    )(partial(cases, kind))
    routes.add(
        "POST",
        f"{base}/check",
        kind.operator,
        "Grade your kernel's results for those inputs",
        description="Send a zip with `cases.json` and the results; the inputs need not come back. "
        "If a result is missing, the verdict is `incomplete`, unless `allow_missing` is set. "
        "The report gives a verdict, and names the mistake if it is a usual one.\n\n"
        + "\n".join(f"- `{verdict}`: {meaning}" for verdict, (_, meaning) in VERDICTS.items()),
        body={ZIP: {"schema": FILE}},
        # The options that generated the cases are left out, because cases.json records them.
        parameters=parameters(CheckOptions, omitted=CaseOptions.declared().keys() - {"case"}),
        replies={
            200: (
                f"The report, whatever the verdict. {PAGE_FORMATS_MEANING}",
                json_content(messages.CheckReport) | PAGE_FORMATS,
            )
        },
    )(partial(check, kind))


for _kind in OPERATORS.values():
    _add_operator(_kind)
