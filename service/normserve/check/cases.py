"""The cases of an operator: each recipe fitted to the options, and given attributes and seeded values."""

import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from pydantic import ValidationError

from normserve.check.options import ATTRIBUTES, QUANTIZATION, Options
from normserve.check.recipes import Recipe, Values, camera_recipes, image_recipes, matrix_recipes
from normserve.check.values import Draw
from normserve.errors import Invalid, quoted
from normserve.operators.activation import ActivationLayer
from normserve.operators.base import Operator
from normserve.operators.batch_normalization import BatchNormalization
from normserve.operators.fields import QuantizationFields
from normserve.operators.fuse_batch_normalization import FuseBatchNormalization, WeightsFormat
from normserve.operators.group_normalization import GroupNormalization
from normserve.operators.image_normalization import ImageNormalization
from normserve.operators.instance_normalization import InstanceNormalization
from normserve.operators.l2_normalization import L2Normalization
from normserve.operators.rules import check_quantization
from normserve.operators.statistical import OverLastAxes, Statistical
from normserve.suggestions import suggestion
from normserve.tensors import UNSCALED, Descriptor, DType, Layout, Quantization, Shape, ceil_div
from normserve.validation import validated

MAX_CASE_ELEMENTS, MAX_TOTAL_ELEMENTS = 2**20, 2**22
"""Of the data. The default cases are well inside both; many groups or a large `multiple_of` would not be."""

VARIED = ("epsilon", "groups", "size", "alpha", "beta", "kappa")
"""The attributes that change from case to case unless they are set."""

# The lengths have no common factor, so that the values meet in many combinations.
_CYCLES: dict[str, Sequence[float]] = {
    "epsilon": (1e-5, 1e-6, 1e-3),
    "size": (5, 3, 7, 1, 9, 3, 11),
    "alpha": (1.0, 0.5, 2.0, 1e-4),
    "beta": (0.75, 0.5, 1.0, 0.6, 1.25),
    "kappa": (1.0, 2.0, 0.5),
}
_SIZES_WITH_EVEN = (4, 3, 2, 5, 6, 1, 8)
_EPSILONS = {Values.NEAR_EPSILON: (1e-5, 1e-6, 1e-3, 0.1), Values.TINY: (1e-12, 1e-12), Values.LARGE_MEAN: (1e-5,) * 5}
_L2_EPSILONS = {Values.NEAR_EPSILON: (0.02, 0.05, 0.5, 4.0), Values.ZEROS: (1e-6,)}
_SCALES, _ZERO_POINTS = (0.047, 0.0039, 0.25, 0.02, 1.5), (117, 0, 128, 255, 3, 140, 64)
"""Of an integer input whose quantization is varied. The zero points count from the type's lowest value."""
_FINE_SCALE = 1e-3
"""The scale at which the variance of a few steps is near the usual epsilons."""
_AXES_OF_WEIGHTS = {"OIHW": "OIHW", "OHWI": "OHWI", "HWIO": "HWIO", "HWIM": "HWGK", "IOHW": "IKHW", "HWOI": "HWOI"}


@dataclass(frozen=True)
class Case:
    name: str
    recipe: Recipe
    operator: Operator
    attributes: Mapping[str, Any]
    """Those that were set or are varied, as JSON holds them."""
    slots: Sequence[str]
    data: Descriptor
    options: Options

    def tensors(self) -> dict[str, np.ndarray]:
        """Drawn anew at each call, and always the same."""
        random = np.random.RandomState([self.options.seed, zlib.crc32(self.name.encode())])
        drawn = Draw(random, self.operator, self.recipe, self.data).tensors("residual" in self.slots)
        parameter = Descriptor((), DType.FLOAT32) if self.data.dtype.is_integer else self.data
        described = dict.fromkeys(self.slots, parameter) | {self.slots[0]: self.data}
        return {slot: np.ascontiguousarray(tensor.from_real(drawn[slot])) for slot, tensor in described.items()}

    @property
    def elements(self) -> int:
        """About how many values its tensors have together."""
        operator, shape = self.operator, self.data.shape
        vectors = math.prod(shape[operator.axis :]) if isinstance(operator, OverLastAxes) else self.recipe.channels
        streamed = sum(slot.streamed for slot in operator.slots if slot.name in self.slots)
        return streamed * self.data.size + (len(self.slots) - streamed) * vectors

    def descriptors(self, tensors: Mapping[str, np.ndarray]) -> dict[str, Descriptor]:
        described = {slot: Descriptor.of(array, self.data.layout) for slot, array in tensors.items()}
        return described | {self.slots[0]: self.data}

    def outputs(self, tensors: Mapping[str, np.ndarray]) -> dict[str, Descriptor]:
        return self.operator.infer_outputs(self.descriptors(tensors))

    @property
    def extents(self) -> dict[str, int]:
        """What a summary may say of the case's shape, by the plural that it would use."""
        recipe = self.recipe
        if self.data.rank == 2:
            return {"widths": recipe.width, "row counts": recipe.items, "element counts": recipe.size}
        is_fuse = isinstance(self.operator, FuseBatchNormalization)
        extents = {
            "output channel counts" if is_fuse else "channel counts": recipe.channels,
            "input channel counts" if is_fuse else "batch sizes": recipe.items,
            "planes (H · W)": recipe.height * recipe.width,
            "widths": recipe.width,
            "heights": recipe.height,
        }
        if isinstance(self.operator, GroupNormalization):
            extents["channels per group"] = recipe.group_size
            extents["values per group"] = recipe.group_size * recipe.height * recipe.width
        return extents | {"element counts": recipe.size}


def make_cases(kind: type[Operator], options: Options) -> list[Case]:
    """Raises Invalid if the options suit no case."""
    slots = options.tensors(kind)
    # One recipe shows what is wrong with the settings, before anything is sized by them.
    first = _operator(kind, _attributes(kind, options, Recipe("", 1, 1), 0))
    recipes = _fit_recipes(first, options)
    cases = []
    for index, recipe in recipes:
        attributes = _attributes(kind, options, recipe, index)
        operator = _operator(kind, attributes)
        shape = _shape(operator, recipe, options.layout)
        data = Descriptor(shape, options.dtype, options.layout, _quantization(attributes.get(QUANTIZATION), options))
        cases.append(Case(recipe.title, recipe, operator, attributes, slots, data, options))
    if not cases:
        limit = min(options.max_elements or MAX_CASE_ELEMENTS, MAX_CASE_ELEMENTS)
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


def _quantization(stated: object, options: Options) -> Quantization | None:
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


def is_varied(kind: type[Operator], name: str, settings: Mapping[str, Any]) -> bool:
    if kind is FuseBatchNormalization and name == "groups":
        return name not in settings and str(settings.get("weights_format")).upper() == WeightsFormat.IOHW
    return name in VARIED and name in kind.model_fields and name not in settings


def _attributes(kind: type[Operator], options: Options, recipe: Recipe, index: int) -> dict[str, Any]:
    values = {name: cycle[index % len(cycle)] for name, cycle in _CYCLES.items()} | {"groups": recipe.groups}
    if options.settings.get("even_window"):
        values["size"] = _SIZES_WITH_EVEN[index % len(_SIZES_WITH_EVEN)]
    if kind is L2Normalization:
        values["epsilon"] = _L2_EPSILONS.get(recipe.values, (1e-12,) * 5)[recipe.level]
    elif recipe.values in _EPSILONS:
        values["epsilon"] = _EPSILONS[recipe.values][recipe.level]
    settings, is_near = dict(options.settings), recipe.values is Values.NEAR_EPSILON
    if str(settings.get(QUANTIZATION)).lower() == "varied":
        zero_point = _ZERO_POINTS[index % len(_ZERO_POINTS)] + int(max(options.dtype.lowest, -128))
        scale = _FINE_SCALE if is_near else _SCALES[index % len(_SCALES)]
        settings[QUANTIZATION] = {"scale": scale, "zero_point": zero_point}
    elif options.dtype.is_integer and is_near:
        # No variance is finer than a step, so epsilon comes to the variances.
        ratio = (_quantization(settings.get(QUANTIZATION), options) or UNSCALED).scale / _FINE_SCALE
        values["epsilon"] = float(f"{values['epsilon'] * (ratio if kind is L2Normalization else ratio * ratio):.1g}")
    return {name: value for name, value in values.items() if is_varied(kind, name, settings)} | settings


def _fit_recipes(operator: Operator, options: Options) -> list[tuple[int, Recipe]]:
    """The recipes that suit the operator and the options, each with its place in the full list."""
    is_matrix = isinstance(operator, OverLastAxes | L2Normalization)
    recipes = camera_recipes if isinstance(operator, ImageNormalization) else image_recipes
    adjusted = [
        (index, *_adjust(recipe, operator, options, is_matrix))
        for index, recipe in enumerate(matrix_recipes() if is_matrix else recipes())
        if _suits(recipe, operator, options)
    ]
    limit = min(options.max_elements or MAX_CASE_ELEMENTS, MAX_CASE_ELEMENTS)
    while True:
        by_name: dict[str, tuple[int, Recipe]] = {}
        for index, recipe, locked in adjusted:
            if fitted := _shrink(recipe, limit, locked, options.multiple_of):
                by_name.setdefault(fitted.title, (index, fitted))
        kept = [(index, recipe) for index, recipe in by_name.values() if _suits(recipe, operator, options)]
        if sum(recipe.size for _, recipe in kept) <= MAX_TOTAL_ELEMENTS:
            return kept
        limit //= 2


def _shrink(recipe: Recipe, limit: int, locked: list[str], multiple: int) -> Recipe | None:
    """The first of the `locked` extents must stay a multiple, so it is shrunk in those units."""
    last, *fixed = locked
    unit = multiple // math.gcd(multiple, recipe.groups) if last == "group_size" else multiple
    if unit > 1 and last == "group_size":
        fixed.append("groups")
    extent: dict[str, Any] = {last: ceil_div(getattr(recipe, last), unit)}
    in_units = replace(recipe, **extent)
    shrunk = in_units.shrunk(limit // unit, fixed)
    return shrunk and replace(shrunk, **{last: getattr(shrunk, last) * unit})


def _adjust(recipe: Recipe, operator: Operator, options: Options, is_matrix: bool) -> tuple[Recipe, list[str]]:
    """The recipe with the groups that the operator needs; and its last axis, followed by the extents that are fixed."""
    last = "group_size" if options.layout is Layout.NHWC and not is_matrix else "width"
    locked = []
    if isinstance(operator, ImageNormalization):
        return recipe, ["width", "group_size"]
    if isinstance(operator, InstanceNormalization):
        recipe = replace(recipe, groups=1, group_size=recipe.channels)
    has_groups = isinstance(operator, GroupNormalization | FuseBatchNormalization)
    groups = getattr(operator, "groups", 1)
    if has_groups and "groups" in options.settings and groups > 1:
        # A case about channels keeps about its count of them; any other keeps the size of its groups.
        size = ceil_div(recipe.channels, groups) if recipe.name.startswith("channels") else recipe.group_size
        recipe, locked = replace(recipe, groups=groups, group_size=size), ["groups"]
    elif has_groups and "groups" in options.settings:
        recipe = replace(recipe, groups=1, group_size=recipe.channels)
    if isinstance(operator, FuseBatchNormalization):
        last = {"I": "items", "W": "width"}.get(_AXES_OF_WEIGHTS[operator.weights_format][-1], "group_size")
        if operator.weights_format is WeightsFormat.IOHW:
            if recipe.name.startswith("cube") and "groups" not in options.settings:
                recipe = replace(recipe, groups=1, group_size=recipe.channels)
            recipe = replace(recipe, items=ceil_div(recipe.items, recipe.groups))
    return recipe, [last, *locked]


def _suits(recipe: Recipe, operator: Operator, options: Options) -> bool:
    """Whether the case has a defined result, and shows something of this operator."""
    epsilon = options.settings.get("epsilon", 1) if hasattr(operator, "epsilon") else None
    if isinstance(operator, Statistical):
        # PyTorch refuses an image's statistic of one value, and without an epsilon any constant row is 0 / 0.
        is_image = not isinstance(operator, OverLastAxes | L2Normalization)
        per_group = recipe.group_size if isinstance(operator, GroupNormalization) else 1
        if recipe.height * recipe.width * per_group == 1 and (is_image or not epsilon):
            return False
    match recipe.values:
        case Values.LARGE | Values.TINY | Values.NAN if options.dtype.is_integer:
            return False
        case Values.EXTREMES:
            return options.dtype.is_integer and isinstance(operator, Statistical)
        case Values.SPIKES:
            return isinstance(operator, Statistical)
        case Values.NEAR_EPSILON:
            return epsilon is not None
        case Values.ZEROS:
            return epsilon != 0
        case Values.LARGE_MEAN:
            return isinstance(operator, Statistical | BatchNormalization) and (
                recipe.name != "constant" or bool(epsilon)
            )
        case Values.NAN:
            return isinstance(operator, BatchNormalization | ActivationLayer)
        case _:
            return True


def _shape(operator: Operator, recipe: Recipe, layout: Layout) -> Shape:
    if isinstance(operator, L2Normalization) and operator.axis in (0, -2):
        return recipe.width, recipe.items
    if isinstance(operator, OverLastAxes | L2Normalization):
        return recipe.items, recipe.width
    extents = {"H": recipe.height, "W": recipe.width, "G": recipe.groups, "K": recipe.group_size}
    if not isinstance(operator, FuseBatchNormalization):
        return tuple((extents | {"N": recipe.items, "C": recipe.channels})[axis] for axis in layout)
    inputs = recipe.items * (recipe.groups if operator.weights_format is WeightsFormat.IOHW else 1)
    return tuple(
        (extents | {"I": inputs, "O": recipe.channels})[axis] for axis in _AXES_OF_WEIGHTS[operator.weights_format]
    )
