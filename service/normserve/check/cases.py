"""Makes the cases of a check: fits the operator's recipes to the options, and gives them attributes and values."""

import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import ValidationError

from normserve.check.options import ATTRIBUTES, QUANTIZATION, CaseOptions
from normserve.check.recipes import COMMON_VALUES, Recipe, Values
from normserve.check.records import RECORDS, record_for
from normserve.check.records.base import OperatorRecord, in_turn
from normserve.check.values import Sampler
from normserve.errors import Invalid, quoted
from normserve.operators.base import Operator
from normserve.operators.fields import QuantizationFields
from normserve.operators.rules import check_quantization
from normserve.suggestions import suggestion
from normserve.tensors import UNSCALED, Descriptor, DType, Quantization
from normserve.validation import validated

MAX_CASE_ELEMENTS, MAX_TOTAL_ELEMENTS = 2**20, 2**22
"""Limits on the data tensors. The default cases are far below both, but `groups` or `multiple_of` can reach them."""

_SCALES, _ZERO_POINTS = (0.047, 0.0039, 0.25, 0.02, 1.5), (117, 0, 128, 255, 3, 140, 64)
"""With `quantization=varied` the cases take these in turn. The zero points count from the type's lowest value."""
_NEAR_EPSILON_SCALE = 1e-3
"""At this quantization scale, a deviation of a few steps gives a variance near the usual epsilons."""


@dataclass(frozen=True)
class Case:
    """One call of the kernel under test."""

    name: str
    recipe: Recipe
    operator: Operator
    attributes: Mapping[str, Any]
    """The attributes that are set or varied, as JSON values."""
    slots: Sequence[str]
    """The names of the input tensors. The first is the data, which `data` describes."""
    data: Descriptor
    options: CaseOptions

    @property
    def record(self) -> OperatorRecord:
        return record_for(self.operator)

    def tensors(self) -> dict[str, np.ndarray]:
        """The kernel's input tensors. They are not stored: each call draws the same values again."""
        random = np.random.RandomState([self.options.seed, zlib.crc32(self.name.encode())])
        sampler = Sampler(random, self.recipe, self.data, self.record.activation)
        drawn = self.record.draw(sampler)
        if "residual" in self.slots:
            drawn |= sampler.input_and_residual(drawn["input"])
        parameter = Descriptor((), DType.FLOAT32) if self.data.dtype.is_integer else self.data
        described = dict.fromkeys(self.slots, parameter) | {self.slots[0]: self.data}
        return {slot: np.ascontiguousarray(tensor.from_real(drawn[slot])) for slot, tensor in described.items()}

    @property
    def elements(self) -> int:
        """About how many values its tensors have together."""
        streamed = sum(slot.streamed for slot in self.operator.slots if slot.name in self.slots)
        parameter_size = math.prod(self.record.parameter_shape(self.recipe))
        return streamed * self.data.size + (len(self.slots) - streamed) * parameter_size

    def descriptors(self, tensors: Mapping[str, np.ndarray]) -> dict[str, Descriptor]:
        described = {slot: Descriptor.of(array, self.data.layout) for slot, array in tensors.items()}
        return described | {self.slots[0]: self.data}

    def outputs(self, tensors: Mapping[str, np.ndarray]) -> dict[str, Descriptor]:
        return self.operator.infer_outputs(self.descriptors(tensors))

    @property
    def extents(self) -> dict[str, int]:
        """The sizes in which the report's summary looks for a pattern, by the plural that it calls them."""
        return self.record.extents(self.recipe) | {"element counts": self.recipe.size}


def make_cases(kind: type[Operator], options: CaseOptions) -> list[Case]:
    """The operator's cases for these options. Raises `Invalid` if there are none."""
    slots = options.tensors(kind)
    # The settings are validated on a dummy recipe first, because the shapes of the real ones depend on them.
    first = _operator(kind, _attributes(kind, options, Recipe("", 1, 1), 0))
    recipes = _fit_recipes(record_for(first), options)
    cases = []
    for index, recipe in recipes:
        attributes = _attributes(kind, options, recipe, index)
        operator = _operator(kind, attributes)
        shape = record_for(operator).shape(recipe, options.layout)
        data = Descriptor(shape, options.dtype, options.layout, _quantization(attributes.get(QUANTIZATION), options))
        cases.append(Case(recipe.title, recipe, operator, attributes, slots, data, options))
    if not cases:
        limit = _element_limit(options)
        message = f"no case fits in {limit:,} elements with these options; allow more, or a smaller multiple_of"
        raise Invalid.at("max_elements", "out_of_range", message)
    _check_rules(min(cases, key=lambda case: case.recipe.size))
    if options.case is None:
        return cases
    if chosen := [case for case in cases if case.name == options.case.lower()]:
        return chosen
    hint = suggestion(options.case, [case.name for case in cases])
    raise Invalid.at("case", "unknown_value", f"with these options there is no case {quoted(options.case)}{hint}")


def _operator(kind: type[Operator], attributes: Mapping[str, Any]) -> Operator:
    return validated(kind, {name: value for name, value in attributes.items() if name != QUANTIZATION}, ATTRIBUTES)


def _check_rules(case: Case) -> None:
    streamed = {slot.name: case.data for slot in case.operator.slots if slot.streamed and slot.name in case.slots}
    if broken := list(case.operator.check(streamed, {})):
        raise Invalid.of(broken)


def _quantization(stated: object, options: CaseOptions) -> Quantization | None:
    if stated is None:
        return None
    try:
        quantization = QuantizationFields.model_validate(stated).value
    except ValidationError:
        message = f'{QUANTIZATION} must be {{"scale": s, "zero_point": z}}, or the word varied'
        raise Invalid.at(QUANTIZATION, "invalid_value", message) from None
    if broken := list(check_quantization(QUANTIZATION, quantization, options.dtype)):
        raise Invalid.of(broken)
    return quantization


def varied_attributes(kind: type[Operator], settings: Mapping[str, Any]) -> list[str]:
    """The names of the attributes that change from case to case, given those that the user has set."""
    return RECORDS[kind.operator].varied(settings)


def _attributes(kind: type[Operator], options: CaseOptions, recipe: Recipe, index: int) -> dict[str, Any]:
    record, settings, is_near = RECORDS[kind.operator], dict(options.settings), recipe.values is Values.NEAR_EPSILON
    values = record.attributes(recipe, index, settings)
    if str(settings.get(QUANTIZATION)).lower() == "varied":
        zero_point = in_turn(_ZERO_POINTS, index) + int(max(options.dtype.lowest, -128))
        scale = _NEAR_EPSILON_SCALE if is_near else in_turn(_SCALES, index)
        settings[QUANTIZATION] = {"scale": scale, "zero_point": zero_point}
    elif options.dtype.is_integer and is_near:
        # A deviation cannot be much smaller than one step of a fixed scale, so epsilon is scaled to match it instead.
        ratio = (_quantization(settings.get(QUANTIZATION), options) or UNSCALED).scale / _NEAR_EPSILON_SCALE
        values["epsilon"] = float(f"{values['epsilon'] * ratio**record.epsilon_power:.1g}")
    return {name: value for name, value in values.items() if name not in settings} | settings


def _fit_recipes(record: OperatorRecord, options: CaseOptions) -> list[tuple[int, Recipe]]:
    """The recipes that suit the operator and the options, each with its index in the full list."""
    aligned, limit = record.aligned_extent(options.layout), _element_limit(options)
    recipes = [
        (index, each) for index, each in enumerate(record.recipes(options.settings)) if _suits(each, record, options)
    ]
    while True:
        by_name: dict[str, tuple[int, Recipe]] = {}
        for index, recipe in recipes:
            if fitted := recipe.fitted(limit, aligned, options.multiple_of):
                by_name.setdefault(fitted.title, (index, fitted))
        kept = [(index, recipe) for index, recipe in by_name.values() if _suits(recipe, record, options)]
        if sum(recipe.size for _, recipe in kept) <= MAX_TOTAL_ELEMENTS:
            return kept
        limit //= 2


def _element_limit(options: CaseOptions) -> int:
    return min(options.max_elements or MAX_CASE_ELEMENTS, MAX_CASE_ELEMENTS)


def _suits(recipe: Recipe, record: OperatorRecord, options: CaseOptions) -> bool:
    """Whether the case has a defined result, and tests something about this operator."""
    if recipe.values not in (*COMMON_VALUES, *record.extra_values) or not record.suits(recipe, options.settings):
        return False
    epsilon = options.settings.get("epsilon", 1)
    match recipe.values:
        case Values.LARGE | Values.TINY | Values.NAN:
            return not options.dtype.is_integer
        case Values.EXTREMES:
            return options.dtype.is_integer
        case Values.NEAR_EPSILON:
            return epsilon is not None
        case Values.ZEROS:  # Without an epsilon, a row of zeros gives 0 / 0, and so does a constant row.
            return epsilon != 0
        case _:
            return recipe.name != "constant" or bool(epsilon)
