"""The job behind `POST /v1/models/configure`, `Client.configure_model` and `{"model": ...}` in a plan file."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field, SkipValidation

from normserve import messages
from normserve.codecs.signatures import SIGNATURE_BYTES, kind_of
from normserve.errors import Invalid, UnsupportedMedia
from normserve.models.fold.preprocessor_config import BadConfig, read_preprocessing
from normserve.models.formats import Format
from normserve.models.job import JobOptions, JobReport, ModelJob
from normserve.models.workspace import Workspace
from normserve.pipeline import ExitCode
from normserve.pipeline.document import Document
from normserve.pipeline.options import Option, read_document
from normserve.pipeline.publish import file_errors
from normserve.runtime.registry import check_name

_MAX_ID_LENGTH = 128
_MAX_PREFIX_LENGTH = 100
_PREPROCESSOR = "preprocessor"


class ConfigureOptions(JobOptions):
    prefix: Annotated[
        str,
        Field(max_length=_MAX_PREFIX_LENGTH),
        Option("Each plan's id is this, a dot, and the norm's name. By default it is the name alone."),
    ] = ""
    replace: Annotated[bool, Option("Replace different plans that have these ids.")] = False
    device: Annotated[str, Option("auto, a back end, or one device such as opencl:0.")] = "auto"


@dataclass(frozen=True)
class NormRequest:
    """The configure request for one norm."""

    norm: str
    """The name that `inspect` gives the norm."""
    fields: dict[str, Any]
    """The request as a plan file holds it, with arrays as the tensors' data."""
    model_tensors: dict[str, str] = field(default_factory=dict)
    """For each input and output of the plan, the name of that tensor in the model."""


class ModelNorms(JobReport):
    """What the job found. Unlike the other jobs' reports, this is not sent to the caller."""

    requests: SkipValidation[list[Any]]
    """A `NormRequest` for each norm that has passed its check."""
    skipped: list[messages.SkippedNorm] = []
    data_files: list[Path] = []
    """The files that hold the model's external data."""

    def exit_code(self, options: Any) -> ExitCode:
        return ExitCode.PASSED


def read_model(source: Path, options: ConfigureOptions) -> ModelNorms:
    """Does the job on a file of the user's own, which may have external data."""
    with file_errors("model"):
        # A config needs no child process, which would take longer to start than all the rest.
        return _read_config(source, options) if is_json(source) else CONFIGURE.run(source, None, options)


def is_json(source: Path) -> bool:
    if not source.is_file():
        return False
    with source.open("rb") as file:
        return kind_of(file.read(SIGNATURE_BYTES)) in ("json", "utf-16")


def _work(workspace: Workspace, options: ConfigureOptions) -> ModelNorms:
    if is_json(workspace.source):
        return _read_config(workspace.source, options)
    _check_prefix(options.prefix)
    if workspace.format is not Format.ONNX:
        raise UnsupportedMedia(
            "a checkpoint has no graph, and so no norms to find; export the model to ONNX, "
            'or configure one norm with its tensors given as {"file": …, "key": …}'
        )
    from normserve.models.plans.check import checked_norms  # It needs ONNX, which only this child process loads.

    requests, skipped, data_files = checked_norms(workspace, options.sample)
    named = [NormRequest(name, fields, tensors) for name, fields, tensors in requests]
    return ModelNorms(requests=_with_options(named, options), skipped=skipped, data_files=data_files)


def _read_config(source: Path, options: ConfigureOptions) -> ModelNorms:
    _check_prefix(options.prefix)
    try:
        found = read_preprocessing(read_document(source))
    except BadConfig as error:
        raise Invalid.at("model", "invalid_value", f"the preprocessor config cannot be used: {error}") from None
    # A single number applies to every channel, of which an image has three unless a list says otherwise.
    mean, std = (np.repeat(each, found.channels or 3) if each.size == 1 else each for each in (found.mean, found.std))
    if mean.size != std.size:
        message = f"the preprocessor config has a mean of {mean.size} channels, but a std of {std.size}"
        raise Invalid.at("model", "invalid_value", message)
    fields = {
        "operator": "image_normalization",
        "input": {"shape": [-1, -1, -1, mean.size], "dtype": "uint8", "layout": "NHWC"},
        "mean": mean.tolist(),
        "std": std.tolist(),
        "rescale": found.rescale,
        "reverse_channels": found.wants_bgr,
        "output_layout": "NCHW",
    }
    return ModelNorms(requests=_with_options([NormRequest(_PREPROCESSOR, fields)], options))


def _check_prefix(prefix: str) -> None:
    if prefix and any(check_name(f"{prefix}.")):
        message = "prefix must start with a letter or digit, have only those and ._-, and not start with sha256-"
        raise Invalid.at("prefix", "bad_name", message)


def _with_options(requests: list[NormRequest], options: ConfigureOptions) -> list[NormRequest]:
    for request, name in zip(requests, plan_ids(options.prefix, (each.norm for each in requests)), strict=True):
        request.fields.update(name=name, device=options.device, replace=options.replace)
    return requests


def plan_ids(prefix: str, norms: Iterable[str]) -> Iterator[str]:
    """The id of each norm's plan. An id that would be too long, or equal to an earlier id, ends in a hash."""
    prefix += "." if prefix[-1:].isalnum() else ""
    taken = set()
    for norm in norms:
        name = prefix + re.sub(r"[^A-Za-z0-9._-]+", ".", norm).strip(".")
        if any(check_name(name[:_MAX_ID_LENGTH])):
            name = f"norm.{name}"
        if len(name) > _MAX_ID_LENGTH or name in taken or name.endswith("."):
            ending = hashlib.sha256(norm.encode(errors="replace")).hexdigest()[:12]
            name = f"{name[: _MAX_ID_LENGTH - len(ending) - 1].rstrip('.')}.{ending}"
        taken.add(name)
        yield name


def _describe(norms: ModelNorms, _: str) -> Document:
    return Document([], [], summary=f"{len(norms.requests)} norms have a plan, and {len(norms.skipped)} have none.")


CONFIGURE = ModelJob("configure", ConfigureOptions, ModelNorms, _work, _describe, local_command="serve --plans")
