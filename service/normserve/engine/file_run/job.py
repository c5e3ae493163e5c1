"""The work of `normserve run`: one operator or plan on tensors from files, with its result written to a file."""

import asyncio
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from normserve.check import options as check_options
from normserve.codecs import json, npy, safetensors
from normserve.codecs.tensor_files import errors_at
from normserve.engine.context import Context
from normserve.engine.file_run.options import FileRunOptions
from normserve.engine.lifecycle import Engine, RunOptions, RunOutcome
from normserve.engine.plan_file import PlanFile
from normserve.engine.requests.schema import kind_of_request, parse_selector
from normserve.engine.settings import EngineSettings
from normserve.errors import Invalid, NormserveError, quoted
from normserve.models.checkpoint.local_tensors import LocalTensors
from normserve.models.plans.job import ConfigureOptions, ModelNorms, is_json, read_model
from normserve.models.refusals import listed, unknown_name
from normserve.operators import OPERATORS
from normserve.pipeline.options import option, read_document
from normserve.pipeline.publish import Destinations, file_errors, publish
from normserve.runtime.host import memory_limit
from normserve.tensors import Descriptor

_FORMATS = (".npy", ".safetensors", ".json")
_FILE_AND_KEY = re.compile(r"(.*?\.(?:safetensors|npz|npy|json)):(.*)", re.IGNORECASE)


def run_files(
    source: str, tensors: Sequence[str], output: Path, options: FileRunOptions
) -> tuple[RunOutcome, Mapping[str, Descriptor]]:
    """Returns the outcome and its outputs' descriptors. It writes `output` unless the result fails `verify`."""
    if output.suffix.lower() not in _FORMATS:
        raise Invalid.at("output", "bad_path", f"-o must end in .npy, .safetensors or .json, not {quoted(output, 200)}")
    destinations = Destinations()
    destinations.add_file("output", output, may_be_stream=True)
    with LocalTensors(EngineSettings().tensor_limits()) as local:
        fields, inputs = _read_source(source, options.norm, local)
        fields = _with_settings(fields, options)
        arrays = _read_tensors(tensors, fields, local)
    destinations.protect([*inputs, *local.paths])
    outcome, descriptors = asyncio.run(_run(fields, arrays, output, options.verify))
    if outcome.within_tolerance is not False:
        publish({output: _encode(outcome, descriptors, output.suffix.lower())})
    return outcome, descriptors


def _read_source(source: str, norm: str | None, local: LocalTensors) -> tuple[dict[str, Any], list[Path]]:
    """Returns the request that the command's first argument describes, and the files that were read to build it."""
    path = Path(source)
    if source.lower() in OPERATORS or not (path.suffix or os.path.exists(path)):
        fields, files = {"operator": check_options.operator_named(source).operator}, []
    elif path.suffix.lower() == ".json" or is_json(path):
        with file_errors("plan"):
            text = read_document(path)
        try:
            file = PlanFile(path, text, EngineSettings().tensor_limits())
            if file.model:
                return _one_norm(file.norms(""), norm, [path, *file.model_files()])
            fields, files = file.request(local), [path]
            kind_of_request(fields)
        except NormserveError as error:
            raise type(error)(f"{source}: {error.detail}") from None
    elif path.suffix.lower() in (".npy", ".npz", ".safetensors"):
        message = f"{quoted(source, 200)} holds tensors; name an operator or a plan file before it"
        raise Invalid.at("operator", "missing_field", message)
    else:
        return _one_norm(read_model(path, ConfigureOptions()), norm, [path])
    if norm is not None:
        raise Invalid.at("norm", "unknown_field", f"{option('norm')} is only for an ONNX model")
    return fields, files


def _one_norm(norms: ModelNorms, name: str | None, files: list[Path]) -> tuple[dict[str, Any], list[Path]]:
    """The request of the norm that has this name or this id. A model with one norm needs no name."""
    names = [each.norm for each in norms.requests] + [each["norm"] for each in norms.skipped]
    if name is None and len(names) != 1:
        choice = f"choose one with {option('norm')}: {listed([quoted(each, 200) for each in names], 4)}"
        raise Invalid.at("norm", "missing_field", f"the model has {len(names)} norms" + f"; {choice}" * bool(names))
    name = names[0] if name is None else name
    for request in norms.requests:
        # One norm's id may be another norm's name, as with "a/b" and "a.b". The name wins.
        if name == (request.norm if name in names else request.fields["name"]):
            return request.fields, [*files, *norms.data_files]
    for skipped in norms.skipped:
        if name == skipped["norm"]:
            raise Invalid.at("norm", "unsupported", f"the norm {quoted(name, 200)} has no plan: {skipped['reason']}")
    raise unknown_name("norm", name, "norm", names)


def _with_settings(fields: dict[str, Any], options: FileRunOptions) -> dict[str, Any]:
    fields = {name: value for name, value in fields.items() if name != "name"}
    if options.layout and "nodes" in fields:
        raise Invalid.at(
            "layout", "unknown_field", f"{option('layout')} is not for a graph, whose file gives its layouts"
        )
    for name, value in options.settings.items():
        refines = isinstance(value, dict) and isinstance(fields.get(name), dict) and "function" not in value
        fields[name] = fields[name] | value if refines else value
    if options.layout and isinstance(data := fields.get("input", {}), dict):
        fields["input"] = data | {"layout": options.layout.value}
    return fields | ({"device": options.device} if options.device else {})


def _read_tensors(words: Sequence[str], fields: Mapping[str, Any], local: LocalTensors) -> dict[str, np.ndarray]:
    arrays = {}
    for word in words:
        name, file, key = split_tensor(word)
        name = name or _data_name(fields)
        if name in arrays:
            message = (
                f"{name} is given twice; only the input may go without a name, so name the others, as in gamma={word}"
            )
            raise Invalid.at(name, "doubled_data", message)
        if (kind := kind_of_request(fields)) and name in kind.model_fields:
            raise Invalid.at(name, "wrong_type", f"{name} is an attribute, not a tensor; write --set {word}")
        with errors_at(name):
            arrays[name] = local.read(file, key)
    return arrays


def split_tensor(word: str) -> tuple[str | None, str, str | None]:
    """The name, the file and the key in `[NAME=]FILE[:KEY]`.

    Paths and keys may themselves contain `=` and `:`, as Windows paths do, so the text can be ambiguous. The
    interpretation whose file exists is preferred.
    """
    name, equals, rest = word.partition("=")
    forms: list[tuple[str | None, str]] = [(name, rest), (None, word)] if equals and name else [(None, word)]
    for given, text in forms:
        for file, key in _files_and_keys(text):
            if os.path.exists(os.path.expanduser(file)):
                return given, file, key
    given, text = forms[0]
    match = _FILE_AND_KEY.fullmatch(text)
    return (given, match[1], match[2]) if match else (given, text, None)


def _files_and_keys(text: str) -> Iterator[tuple[str, str | None]]:
    yield text, None
    for colon in reversed(list(re.finditer(":", text))):
        if not re.fullmatch(r"[A-Za-z]:[\\/]", text[: colon.end() + 1]):  # a drive letter
            yield text[: colon.start()], text[colon.end() :]


def _data_name(fields: Mapping[str, Any]) -> str:
    """The name of the tensor that a file without `NAME=` supplies.

    That is an operator's first tensor, or the only input of a graph that has no data. Among several such inputs, it is
    the one called `input`.
    """
    if kind := kind_of_request(fields):
        return kind.slots[0].name
    inputs = fields["inputs"] if isinstance(fields.get("inputs"), dict) else {}
    names = [name for name, tensor in inputs.items() if isinstance(tensor, dict) and tensor.get("data") is None]
    if len(names) != 1 and "input" not in names:
        message = f"the graph has {len(names)} open inputs, so give each as NAME=FILE: {listed(names, 8) or 'none'}"
        raise Invalid.at("inputs", "missing_field", message)
    return names[0] if len(names) == 1 else "input"


async def _run(
    fields: dict[str, Any], arrays: Mapping[str, np.ndarray], output: Path, verify: bool
) -> tuple[RunOutcome, Mapping[str, Descriptor]]:
    # Opening a GPU takes longer than one run on the CPU, so only a back end that is named is opened.
    device = parse_selector(fields.get("device"))
    backend, memory = "cpu" if device == "auto" else device.partition(":")[0], int(min(memory_limit(), 2**60))
    settings = EngineSettings.model_validate({"backends": backend, "memory_budget": memory, "max_queue_bytes": memory})
    with closing(Engine(settings)) as engine:
        context, options = Context(engine.memory, math.inf), RunOptions(verify=verify)
        with context.reservation:
            plan, inputs = engine.planner.plan_one_run(context, kind_of_request(fields), fields, arrays)
            job = await engine.schedule(context, plan, inputs, options)
            descriptors = job.schedule.outputs
            if output.suffix.lower() == ".npy" and [each.dtype.npy is None for each in descriptors.values()] != [False]:
                what = "bfloat16" if len(descriptors) == 1 else f"the outputs {listed(list(descriptors), 8)}"
                raise Invalid.at("output", "bad_path", f"an npy file cannot hold {what}; end -o in .safetensors")
            await engine.pool.settled(device)
            return await engine.run(context, job, options), descriptors


def _encode(outcome: RunOutcome, descriptors: Mapping[str, Descriptor], suffix: str) -> bytes:
    outputs = outcome.outputs
    if suffix == ".json":
        tensors = {
            name: {**descriptors[name].to_json(), "data": json.write_elements(outputs[name])} for name in outputs
        }
        return orjson.dumps({"outputs": tensors, "device": outcome.device}, option=orjson.OPT_APPEND_NEWLINE)
    pieces: list[Any] = npy.write(*outputs.values()) if suffix == ".npy" else safetensors.write(outputs)
    return b"".join(pieces)
