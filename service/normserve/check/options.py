"""The options of check and cases."""

import contextlib
import json
import math
import re
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
from pydantic import BeforeValidator, Field
from pydantic_core import to_jsonable_python

from normserve.check.conventions import EVERY_CONVENTION, Convention
from normserve.errors import Invalid, quoted
from normserve.operators import OPERATORS
from normserve.operators.base import Operator
from normserve.pipeline.options import CommandOptions, Option
from normserve.suggestions import suggestion
from normserve.tensors import DType, Layout, Shape
from normserve.validation import Wording

RESIDUAL = "residual"
"""The one optional tensor that is absent unless it is asked for."""
QUANTIZATION = "quantization"
"""The name under which an integer input's scale and zero point are set and passed, as if they were an attribute."""
DEFAULT_TIMEOUT = 30.0
"""Seconds for one call of a kernel, which may have to compile it first."""
MAX_SHAPES, MAX_SHAPE_RANK, MAX_SHAPE_ELEMENTS = 16, 8, 2**26
"""Limits on `--shape`. The last is for all shapes together: grading takes about 100 bytes for each element."""
_CASES, _RESULTS = "Which cases to make", "Where to write the results"
ATTRIBUTES = Wording(
    "attribute",
    bad_value_code="invalid_value",
    templates={
        "missing": "{field} has no default; set it, as with --set {field}=VALUE",
        "model_type": "{field} has fields; set each, as with --set {field}.NAME=VALUE",
    },
)


def settable(kind: type[Operator]) -> list[str]:
    return [*kind.model_fields, *[QUANTIZATION] * kind.takes_integers]


def parse_settings(given: object) -> object:
    """Attributes by name, from a mapping or from `NAME=VALUE` texts. A value is JSON, a fraction or a bare word."""
    if not isinstance(given, str | list | tuple):
        return to_jsonable_python(given, fallback=_from_numpy)
    settings: dict[str, Any] = {}
    for text in [given] if isinstance(given, str) else given:
        name, equals, value = (part.strip() for part in str(text).partition("="))
        if not equals:
            raise ValueError(f"{quoted(text)} is not of the form NAME=VALUE")
        *owners, name = name.lower().split(".", 1)
        target = settings
        for owner in owners:  # activation.upper=6 refines activation=bounded_relu
            held = settings.get(owner, {})
            target = settings[owner] = held if isinstance(held, dict) else {"function": held}
        target[name] = _value(value)
    return settings


def _from_numpy(value: object) -> object:
    return value.item() if isinstance(value, np.generic) else _dtype(value)


def _value(text: str) -> object:
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text.lower() if text.isalpha() else text)
    with contextlib.suppress(ValueError, ZeroDivisionError):
        numerator, slash, denominator = text.partition("/")
        return float(numerator) / (float(denominator) if slash else 1)  # .5, 1. and 1/255 are not JSON
    return text


def _names(given: object) -> object:
    texts = [given] if isinstance(given, str) else given
    if not isinstance(texts, list | tuple):
        return given
    return [name.strip().lower().replace("_", "-") for text in texts for name in str(text).split(",")]


def _shapes(given: object) -> list[Shape]:
    """One shape or several. Each is a sequence of numbers, or a text such as `512,4096` or `512x4096`."""
    is_several = isinstance(given, list | tuple) and all(isinstance(each, str | list | tuple) for each in given)
    shapes = []
    for each in given if is_several and isinstance(given, list | tuple) else [given]:
        text = ",".join(map(str, each)) if isinstance(each, list | tuple) else str(each)
        extents = re.split(r"\s*[,x×]\s*|\s+", text.lower().strip("[]() ,"))
        if len(extents) > MAX_SHAPE_RANK or not all(re.fullmatch(r"[1-9][0-9]{0,17}", extent) for extent in extents):
            raise ValueError(f"{quoted(text)} is not a shape; give 1 to {MAX_SHAPE_RANK} positive numbers, as 512,4096")
        shapes.append(tuple(map(int, extents)))
    shapes = list(dict.fromkeys(shapes))
    if len(shapes) > MAX_SHAPES or sum(map(math.prod, shapes)) > MAX_SHAPE_ELEMENTS:
        raise ValueError(f"there may be {MAX_SHAPES} shapes at most, with {MAX_SHAPE_ELEMENTS:,} elements together")
    return shapes


def _dtype(given: object) -> object:
    """The name of a dtype, which may be given as text, as `torch.bfloat16`, as `numpy.float16` or as a NumPy dtype."""
    return getattr(given, "__name__", str(given)).removeprefix("torch.")


class CaseOptions(CommandOptions):
    """The options that, together with the operator, decide every case. cases.json records them."""

    dtype: Annotated[DType, BeforeValidator(_dtype), Option("The dtype of the data.", "NAME", _CASES)] = DType.FLOAT32
    layout: Annotated[Layout, Option("The layout of data of rank 4.", group=_CASES)] = Layout.NCHW
    settings: Annotated[
        dict[str, Any],
        BeforeValidator(parse_settings),
        Field(alias="set"),
        Option(
            "Fix an attribute, as NAME=VALUE. Otherwise it is varied, or keeps its default.",
            "NAME=VALUE",
            _CASES,
            repeatable=True,
        ),
    ] = {}
    without: Annotated[
        tuple[str, ...],
        BeforeValidator(_names),
        Option("Leave out an optional tensor (gamma, beta or bias), or a convention.", "NAME", _CASES, repeatable=True),
    ] = ()
    with_: Annotated[
        tuple[str, ...],
        BeforeValidator(_names),
        Field(alias="with"),
        Option(
            f"Also test a calling convention: {', '.join(Convention)}. Give {EVERY_CONVENTION} for all that suit the "
            "kernel, or residual to add a residual tensor to each case.",
            "NAME",
            _CASES,
            repeatable=True,
        ),
    ] = ()
    shape: Annotated[
        tuple[Shape, ...],
        BeforeValidator(_shapes),
        Option("Add cases whose data has this shape, such as 512,4096.", "N,N", _CASES, repeatable=True),
    ] = ()
    max_width: Annotated[
        int | None, Field(ge=1), Option("Keep each row to this number of values at most.", "N", _CASES)
    ] = None
    max_rows: Annotated[
        int | None, Field(ge=1), Option("Keep each case to this number of rows, or batch items, at most.", "N", _CASES)
    ] = None
    multiple_of: Annotated[
        int, Field(ge=1, le=2**16), Option("Keep the size of the last axis a multiple of this number.", "N", _CASES)
    ] = 1
    max_elements: Annotated[
        int | None, Field(ge=1), Option("Keep each case's data to this number of elements at most.", "N", _CASES)
    ] = None
    seed: Annotated[int, Field(ge=0, lt=2**32), Option("The seed from which the values are drawn.", "N", _CASES)] = 0
    case: Annotated[str | None, Option("Take only the case that has this name.", "NAME", _CASES)] = None

    def for_cases(self) -> "CaseOptions":
        """These options without those that a subclass adds."""
        return CaseOptions.model_construct(
            **{name: getattr(self, name) for name in self.model_fields_set & CaseOptions.model_fields.keys()}
        )

    def tensors(self, kind: type[Operator]) -> list[str]:
        """The slots that each case fills."""
        optional = [slot.name for slot in kind.slots if slot.optional]
        for field, names in (("without", self.without), ("with", self.with_)):
            for name in names:
                if name not in optional and name not in (*Convention, EVERY_CONVENTION):
                    has = f"its optional tensors are {', '.join(optional)}" if optional else "it has none"
                    hint = suggestion(name, [*optional, *Convention, EVERY_CONVENTION])
                    message = f"{field}: {quoted(name)} is no convention, and no optional tensor of {kind.operator}"
                    message += hint or f"; {has}, and the conventions are {', '.join(Convention)}"
                    raise Invalid.at(field, "unknown_value", message)
        absent = {*self.without, *({RESIDUAL} - set(self.with_))}
        return [slot.name for slot in kind.slots if slot.name not in absent]

    def conventions(self) -> list[Convention]:
        """The calling conventions that are asked for, whether or not they suit the operator."""
        asked, refused = ({*Convention} if EVERY_CONVENTION in each else {*each} for each in (self.with_, self.without))
        return [each for each in Convention if each in asked - refused]

    def excluding(self, conventions: Collection[Convention], reason: str) -> Self:
        """These options without conventions that cannot be tested. Raises `Invalid` if one was asked for by name."""
        if named := [each for each in self.conventions() if each in conventions and each in self.with_]:
            raise Invalid.at("with", "invalid_value", f"{named[0]} cannot be tested, because {reason}")
        return self.model_copy(update={"without": (*self.without, *map(str, conventions))})


class CheckOptions(CaseOptions):
    """The options of `normserve check`, which are also the keywords of `normserve.check.check`."""

    arrays: Annotated[
        str, Option("The kind of array that the function takes.", "numpy|torch|torch:cuda", local=True)
    ] = "numpy"
    timeout: Annotated[float, Option("The time limit for one call of the function.", "SECONDS", local=True)] = (
        DEFAULT_TIMEOUT
    )
    strict: Annotated[bool, Option("Exit with 1 for a fragile kernel too.", local=True)] = False
    allow_missing: Annotated[
        bool, Option("If some cases have no result, or could not run, give the verdict of the others.")
    ] = False
    report: Annotated[
        Path | None,
        Option("Write the report: as a page if FILE ends in .html, or as JSON.", "FILE", _RESULTS, local=True),
    ] = None
    junit: Annotated[Path | None, Option("Write the report as JUnit XML.", "FILE", _RESULTS, local=True)] = None
    save: Annotated[
        Path | None, Option("Write the failing cases to this folder, with their results.", "DIR", _RESULTS, local=True)
    ] = None
    force: Annotated[
        bool, Option("Replace the cases and results that the --save folder holds.", group=_RESULTS, local=True)
    ] = False


class ExportOptions(CaseOptions):
    """The options of `normserve cases`."""

    raw: Annotated[bool, Option("Write bare little-endian bytes in place of npy files.")] = False
    force: Annotated[bool, Option("Write the cases even if that deletes results in the folder.", local=True)] = False


def operator_named(name: str) -> type[Operator]:
    if kind := OPERATORS.get(name.lower()):
        return kind
    spelled_out = name.lower().removesuffix("norm").removesuffix("_") + "_normalization"
    hint = suggestion(spelled_out if spelled_out in OPERATORS else name, OPERATORS)
    message = f"{quoted(name)} is no operator{hint or '; the operators are ' + ', '.join(OPERATORS)}"
    raise Invalid.at("operator", "unknown_value", message)
