"""The inspect and repair jobs. Their work is imported when it runs, in a child process, since it needs ONNX."""

from normserve.errors import Invalid, UnsupportedMedia, quoted
from normserve.models.float16.options import InspectOptions, RepairOptions
from normserve.models.float16.report import InspectReport, RepairReport
from normserve.models.float16.wording import describe_inspection, describe_repair
from normserve.models.formats import Format
from normserve.models.job import ModelJob
from normserve.models.workspace import Workspace


def _inspect(workspace: Workspace, options: InspectOptions) -> InspectReport:
    _require_onnx(workspace)
    from normserve.models.float16.inspection import inspect_model

    return inspect_model(workspace, options)


def _repair(workspace: Workspace, options: RepairOptions) -> RepairReport:
    _require_onnx(workspace)
    from normserve.models.float16.repair import repair_model

    return repair_model(workspace, options)


def _require_onnx(workspace: Workspace) -> None:
    if workspace.source.is_dir():
        folder = quoted(workspace.source, 200)
        raise Invalid.at("model", "bad_path", f"{folder} is a folder; name an ONNX file, or export the model to ONNX")
    if workspace.format is not Format.ONNX:
        raise UnsupportedMedia("a checkpoint has no graph, and so no norms to find; export the model to ONNX")


INSPECT = ModelJob("inspect", InspectOptions, InspectReport, _inspect, describe_inspection)
REPAIR = ModelJob("repair", RepairOptions, RepairReport, _repair, describe_repair)
