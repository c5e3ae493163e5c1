"""The options of inspect and repair."""

from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from normserve.errors import Invalid, quoted
from normserve.models.job import JobOptions, RewriteOptions
from normserve.pipeline.options import Option, option
from normserve.tensors import Choice

_MAX_TARGETS = 8


def _target_name(text: str) -> str:
    """A target's name as reports give it. A provider's full name, such as CUDAExecutionProvider, will do too."""
    name = text.strip().lower().removesuffix("executionprovider")
    if not (name.isascii() and name.isalnum() and len(name) <= 40):
        raise ValueError(f"{quoted(text)} is not one target's name, such as webgpu or qnn; repeat the option for each")
    return name


def _pairs(texts: Any) -> Any:
    if not isinstance(texts, list):
        return texts
    parts = [str(text).partition("=") for text in texts]
    if not all(key.strip() and equals for key, equals, _ in parts):
        raise ValueError("give it as KEY=VALUE")
    return {key.strip(): value.strip() for key, _, value in parts}


class OutputType(Choice):
    FLOAT16 = "float16"


class InspectOptions(JobOptions):
    target: Annotated[
        list[Annotated[str, AfterValidator(_target_name)]],
        Field(max_length=_MAX_TARGETS),
        AfterValidator(lambda names: list(dict.fromkeys(names))),
        Option(
            "Measure on this execution provider of ONNX Runtime, such as webgpu, qnn, coreml or cuda, instead of "
            "simulating the worst case.",
            "NAME",
            repeatable=True,
        ),
    ] = []
    target_option: Annotated[
        dict[str, str],
        BeforeValidator(_pairs),
        Option("An option for the execution provider of each target.", "KEY=VALUE", repeatable=True, local=True),
    ] = {}
    max_float16_error: Annotated[
        float,
        Field(ge=0, allow_inf_nan=False),
        Option("Fail if a row of the outputs has a larger relative error than this in float16.", "E"),
    ] = 0.05

    @model_validator(mode="after")
    def _check_target_option(self) -> Self:
        if self.target_option and not self.target:
            raise Invalid.at("target", "missing_field", f"{option('target_option')} needs a {option('target')}")
        return self

    def targets(self) -> list[str]:
        return self.target


class RepairOptions(RewriteOptions, InspectOptions):
    all: Annotated[bool, Option("Rewrite every norm, including those that are safe on the samples.")] = False
    exclude: Annotated[list[str], Option("The name of a norm to leave as it is.", "NAME", repeatable=True)] = []
    dtype: Annotated[OutputType | None, Option("Convert the repaired model to this type, and check that file.")] = None
    keep_io_types: Annotated[bool, Option("In a converted model, keep the types of the inputs and outputs.")] = False

    @model_validator(mode="after")
    def _check_keep_io_types(self) -> Self:
        if self.keep_io_types and not self.dtype:
            raise Invalid.at("dtype", "missing_field", f"{option('keep_io_types')} needs {option('dtype')} float16")
        return self
