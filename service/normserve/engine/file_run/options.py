"""The options of `normserve run`. They have their own module so that other commands need not import the engine."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from normserve.check.options import parse_settings
from normserve.pipeline.options import CommandOptions, Option
from normserve.tensors import Layout


class FileRunOptions(CommandOptions):
    settings: Annotated[
        dict[str, Any],
        BeforeValidator(parse_settings),
        Field(alias="set"),
        Option("Set an attribute, as in epsilon=1e-5 or activation=relu.", "NAME=VALUE", repeatable=True),
    ] = {}
    layout: Annotated[Layout | None, Option("Where the data has its channels. The default is NCHW.")] = None
    norm: Annotated[str | None, Option("For an ONNX model: the norm to run, as inspect names it.", "NAME")] = None
    device: Annotated[
        str | None, Option("A back end, or one device such as opencl:0. The default is the CPU.", "DEVICE")
    ] = None
    verify: Annotated[bool, Option("Check the result against the operator's definition in float64.")] = False
