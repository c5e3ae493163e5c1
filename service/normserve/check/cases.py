"""Makes the cases of a check: fits the operator's recipes to the options, and gives them attributes and values."""

import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
from pydantic import ValidationError

from normserve.check.conventions import Convention, Variant, variants
from normserve.check.options import ATTRIBUTES, QUANTIZATION, CaseOptions
from normserve.check.recipes import COMMON_VALUES, Purpose, Recipe, Values, requested_recipes
from normserve.check.records import RECORDS, record_for
from normserve.check.records.base import OperatorRecord, in_turn
from normserve.check.values import Sampler
from normserve.errors import Invalid, quoted
from normserve.interrupt_safe import cached_property
from normserve.operators.base import Operator
from normserve.operators.fields import QuantizationFields
from normserve.operators.rules import check_quantization
from normserve.pipeline.options import option
from normserve.suggestions import suggestion
from normserve.tensors import UNSCALED, Descriptor, DType, Quantization
from normserve.validation import validated

MAX_CASE_ELEMENTS, MAX_TOTAL_ELEMENTS = 2**20, 2**22
"""The most elements in one basic case, and in all together. Only a large `groups` or `multiple_of` reaches them."""
_LEAST_MODEL_ELEMENTS, _MOST_MODEL_ELEMENTS = 2**16, 2**22
"""The size range of a case with a real model's shape. If the options shrink it below this range, it is dropped."""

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
    variant: Variant | None = None
    control: "Case | None" = None
    """A case that tests a calling convention has the values of this plain case, changed as its `variant` says."""

    def tests(self, convention: Convention) -> bool:
        return self.variant is not None and convention in self.variant.conventions

    @property
    def compared_with(self) -> "list[Case]":
        """The cases whose results are needed to grade this one."""
        return [self.control] if self.control and self.tests(Convention.BATCH_INVARIANCE) else []

    @property
    def width(self) -> int:
        return self.record.width(self.recipe, self.options.layout)

    @property
    def record(self) -> OperatorRecord:
        return record_for(self.operator)

    def tensors(self) -> dict[str, np.ndarray]:
        """The kernel's input tensors. Each call gives the same values."""
        if not (self.control and self.variant):
            return self._draw()
        if self.tests(Convention.FLOAT32_PARAMETERS):
            return self.control._draw(float32_parameters=True)
        tensors, items = dict(self.control._stored), self.variant.items
        for slot in (each.name for each in self.operator.slots if each.streamed and each.name in tensors):
            part = tensors[slot] if items is None else tensors[slot][items.start : items.stop]
            tensors[slot] = part.reshape(self.data.shape)
        return tensors

    @cached_property
    def _stored(self) -> dict[str, np.ndarray]:
        """Only a control keeps its tensors, because its many variants would otherwise draw them again."""
        return self._draw()

    def _draw(self, float32_parameters: bool = False) -> dict[str, np.ndarray]:
        random = np.random.RandomState([self.options.seed, zlib.crc32(self.name.encode())])
        sampler = Sampler(random, self.recipe, self.data, self.record.activation)
        drawn = self.record.draw(sampler)
        if "residual" in self.slots:
            drawn |= sampler.input_and_residual(drawn["input"])
        parameter = Descriptor((), DType.FLOAT32) if float32_parameters or self.data.dtype.is_integer else self.data
        streamed = {slot.name for slot in self.operator.slots if slot.streamed}
        described = {slot: self.data if slot in streamed else parameter for slot in self.slots}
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
        """The sizes in which the report's summary looks for a pattern, by name, such as "row counts"."""
        return self.record.extents(self.recipe) | {"element counts": self.recipe.size}


def make_cases(kind: type[Operator], options: CaseOptions) -> list[Case]:
    """The operator's cases for these options. Raises `Invalid` if there are none."""
    slots = options.tensors(kind)
    # The settings are validated on a dummy recipe first, because the shapes of the real ones depend on them.
    first = _operator(kind, _attributes(kind, options, Recipe("", 1, 1), 0))
    recipes = [*_fit_recipes(record_for(first), options), *_requested_recipes(record_for(first), options)]
    cases = []
    for index, recipe in recipes:
        attributes = _attributes(kind, options, recipe, index)
        operator = _operator(kind, attributes)
        shape = record_for(operator).shape(recipe, options.layout)
        data = Descriptor(shape, options.dtype, options.layout, _quantization(attributes.get(QUANTIZATION), options))
        cases.append(Case(recipe.title, recipe, operator, attributes, slots, data, options))
    if not cases:
        limit = _element_limit(options)
        message = f"no case fits in {limit:,} elements with these options; raise the limits, or lower multiple_of"
        raise Invalid.at("max_elements", "out_of_range", message)
    _check_rules(smallest := min(cases, key=lambda case: case.recipe.size))
    for case in cases:
        if case.recipe.purpose is Purpose.REQUESTED:
            _check_rules(case)
    if options.conventions():
        cases += _convention_cases(cases, _asked_conventions(smallest))
    if options.case is None:
        return cases
    if chosen := case_named(cases, options.case):
        return chosen
    hint = suggestion(options.case, [case.name for case in cases])
    raise Invalid.at("case", "unknown_value", f"with these options there is no case {quoted(options.case)}{hint}")


def case_named(cases: Sequence[Case], name: str) -> list[Case]:
    """The case of this name, preceded by its control if their bits are compared. It is empty for an unknown name."""
    return [each for case in cases if case.name == name.lower() for each in (*case.compared_with, case)]


def unsuitable_conventions(case: Case) -> dict[Convention, str]:
    """The conventions that do not suit the operator or the options, each with the reason."""
    kind, dtype, suited = case.operator.operator, case.data.dtype, case.record.conventions()
    found = {each: f"it does not suit {kind} with these attributes" for each in Convention if each not in suited}
    data, output = case.data, case.outputs(case.tensors())[case.operator.results[0]]
    if (output.shape, output.dtype, output.layout) != (data.shape, dtype, data.layout):
        found[Convention.IN_PLACE] = "the output has another dtype or layout than the input"
    if dtype.itemsize != 2:
        found[Convention.FLOAT32_PARAMETERS] = "it needs the dtype float16 or bfloat16"
    if all(slot.streamed for slot in case.operator.slots if slot.name in case.slots):
        found[Convention.FLOAT32_PARAMETERS] = "the cases have no parameters"
    return found


def _asked_conventions(case: Case) -> list[Convention]:
    options = case.options
    if options.dtype.compute is DType.FLOAT32 and options.dtype.itemsize != 2:
        # The parameters of every case are float32 already, so there is nothing to add, and nothing to refuse.
        options = options.model_copy(update={"without": (*options.without, Convention.FLOAT32_PARAMETERS)})
    for convention, reason in unsuitable_conventions(case).items():
        options = options.excluding([convention], reason)
    return options.conventions()


def _convention_cases(cases: Sequence[Case], asked: Sequence[Convention]) -> list[Case]:
    noise = [case for case in cases if case.recipe.values is Values.NOISE]
    models = [case for case in noise if case.recipe.purpose is Purpose.MODEL]
    controls = [case for case in noise if case.recipe.purpose in (Purpose.CONTROL, Purpose.REQUESTED)] + models[:1]
    to_test = [(control, asked) for control in controls]
    if Convention.BATCH_INVARIANCE in asked:
        # A kernel may split a row over several blocks only if the row is very wide and the batch is small.
        to_test += [(case, [Convention.BATCH_INVARIANCE]) for case in models if case.width > models[0].width]
    made = []
    for control, conventions in to_test:
        # Rounding to a half type hides most changes in the order of a sum, so more rows are run alone to find one.
        single_items = 64 if control.recipe.purpose is Purpose.MODEL and control.data.dtype.itemsize <= 2 else 4
        for variant in variants(conventions, control.data, control.record.is_feature_map, single_items):
            data = replace(control.data, shape=variant.shape(control.data.shape))
            recipe = replace(control.recipe, items=control.recipe.items * data.size // control.data.size)
            name = f"{variant.name}-{control.name}"
            made.append(replace(control, name=name, recipe=recipe, data=data, variant=variant, control=control))
    return made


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
        # The case `bright` gets the lowest zero point, so that its squares stay large after that is subtracted.
        zero_point = (0 if recipe.is_bright else in_turn(_ZERO_POINTS, index)) + int(max(options.dtype.lowest, -128))
        scale = _NEAR_EPSILON_SCALE if is_near else in_turn(_SCALES, index)
        settings[QUANTIZATION] = {"scale": scale, "zero_point": zero_point}
    elif options.dtype.is_integer and is_near:
        # A deviation cannot be much smaller than one step of a fixed scale, so epsilon is scaled to match it instead.
        ratio = (_quantization(settings.get(QUANTIZATION), options) or UNSCALED).scale / _NEAR_EPSILON_SCALE
        values["epsilon"] = float(f"{values['epsilon'] * ratio**record.epsilon_power:.1g}")
    return {name: value for name, value in values.items() if name not in settings} | settings


def _fit_recipes(record: OperatorRecord, options: CaseOptions) -> list[tuple[int, Recipe]]:
    """The recipes that suit the operator and the options, each with its index in the full list."""
    recipes = [
        (index, each)
        for index, each in enumerate(record.recipes(options.settings))
        if _suits(each, record, options) and (each.purpose is not Purpose.CONTROL or options.conventions())
    ]
    limit = _element_limit(options)
    while True:
        by_name: dict[str, tuple[int, Recipe]] = {}
        for index, recipe in recipes:
            if fitted := _fitted(recipe, record, options, limit):
                by_name.setdefault(fitted.title, (index, fitted))
        kept = [(index, recipe) for index, recipe in by_name.values() if _suits(recipe, record, options)]
        if sum(recipe.size for _, recipe in kept if recipe.purpose is Purpose.BASIC) <= MAX_TOTAL_ELEMENTS:
            return kept
        limit //= 2


def _fitted(recipe: Recipe, record: OperatorRecord, options: CaseOptions, limit: int) -> Recipe | None:
    """The recipe within `limit` elements and the kernel's stated limits, or None if it would then test nothing."""
    is_model, aligned = recipe.purpose is Purpose.MODEL, record.aligned_extent(options.layout)
    if is_model:  # The margin is for a width that is rounded up to a multiple.
        limit = min(recipe.size * 9 // 8, options.max_elements or _MOST_MODEL_ELEMENTS, _MOST_MODEL_ELEMENTS)
    fitted = recipe.fitted(limit, aligned, options.multiple_of)
    width = partial(record.width, layout=options.layout)
    for measure, most in ((width, options.max_width), (attrgetter("items"), options.max_rows)):
        if fitted and most:
            fitted = fitted.limited(measure, most, aligned, options.multiple_of)
    return None if fitted and is_model and fitted.size < _LEAST_MODEL_ELEMENTS else fitted


def _requested_recipes(record: OperatorRecord, options: CaseOptions) -> Iterator[tuple[int, Recipe]]:
    for index, shape in enumerate(options.shape):
        recipe = record.recipe_of(shape, options.layout, options.settings)
        sizes = {"max_width": record.width(recipe, options.layout), "max_rows": recipe.items}
        for field, size in (sizes | {"max_elements": recipe.size}).items():
            if size > (getattr(options, field) or size):
                raise Invalid.at("shape", "out_of_range", f"the shape {list(shape)} is past {option(field)}")
        if not record.suits(recipe, options.settings):
            raise Invalid.at("shape", "invalid_value", f"the shape {list(shape)} has only one value for each statistic")
        yield from ((index, each) for each in requested_recipes(recipe) if _suits(each, record, options))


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
