"""The fields of an operator's record. The defaults suit an operator on rank-4 feature maps."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np

from normserve.check.bound import ErrorTerms
from normserve.check.conventions import Convention
from normserve.check.mistakes import Mistake
from normserve.check.recipes import Recipe, Values, feature_map_recipes, usual_groups
from normserve.check.statistical_mistakes import Grouping
from normserve.check.values import Sampler
from normserve.errors import Invalid
from normserve.kernels import Statistic
from normserve.operators.activation_functions import Activation
from normserve.operators.base import Arrays, Operator
from normserve.tensors import Descriptor, DType, Layout, Shape

OperatorT = TypeVar("OperatorT", bound=Operator)
ChoiceT = TypeVar("ChoiceT")
Settings = Mapping[str, Any]
"""The attributes that the user fixed with `--set`."""

_EPSILONS = (1e-5, 1e-6, 1e-3)
_EPSILONS_BY_LEVEL = {
    Values.NEAR_EPSILON: (1e-5, 1e-6, 1e-3, 0.1),
    Values.TINY: (1e-12, 1e-12),
    Values.LARGE_MEAN: (1e-5,) * 5,
}


def in_turn(choices: Sequence[ChoiceT], index: int) -> ChoiceT:
    """Cycles through the choices by the case's index. Lists of coprime lengths give many different combinations."""
    return choices[index % len(choices)]


@dataclass(frozen=True)
class OperatorRecord(ABC, Generic[OperatorT]):
    """What `check` knows about an operator: its cases, its rounding errors, and the ways to get it wrong."""

    operator: OperatorT

    # The attributes that a kernel is called with.

    epsilon_power: ClassVar[int] = 2
    """Epsilon has the unit of the input to this power: 2 if it is added to a variance, 1 if it limits a length."""

    @classmethod
    def attributes(cls, recipe: Recipe, index: int, settings: Settings) -> dict[str, float]:
        """The values that the case with this index gives to the attributes that vary. Settings override them."""
        if Values.NEAR_EPSILON not in cls.extra_values:
            return {}
        by_level = _EPSILONS_BY_LEVEL.get(recipe.values)
        return {"epsilon": by_level[recipe.level] if by_level else in_turn(_EPSILONS, index)}

    @classmethod
    def varied(cls, settings: Settings) -> list[str]:
        """The names of the attributes that change from case to case."""
        return [name for name in cls.attributes(Recipe("", 1, 1), 0, settings) if name not in settings]

    @property
    def epsilon(self) -> float | None:
        return getattr(self.operator, "epsilon", None)

    @property
    def activation(self) -> Activation | None:
        return getattr(self.operator, "activation", None)

    # The shapes of the cases.

    extra_values: ClassVar[tuple[Values, ...]] = ()
    """The kinds of values that test this operator, besides the `COMMON_VALUES` that test every operator.

    An operator that lists `NEAR_EPSILON` has an epsilon, which then varies from case to case.
    """

    def recipes(self, settings: Settings) -> Iterator[Recipe]:
        """The default cases, before they are fitted to size limits. Their order decides their attributes."""
        return feature_map_recipes()

    def suits(self, recipe: Recipe, settings: Settings) -> bool:
        """Whether the operator has a defined result for the recipe's shape."""
        return True

    def aligned_extent(self, layout: Layout) -> str:
        """The name of the recipe's extent that `--multiple-of` applies to."""
        return "width" if layout is Layout.NCHW else "group_size"

    def shape(self, recipe: Recipe, layout: Layout) -> Shape:
        """The shape of the data tensor."""
        extents = {"N": recipe.items, "C": recipe.channels, "H": recipe.height, "W": recipe.width}
        return tuple(extents[axis] for axis in layout)

    def recipe_of(self, shape: Shape, layout: Layout, settings: Settings) -> Recipe:
        """The recipe whose data has this shape. Raises `Invalid` if the operator's cases cannot have it."""
        extents = self._named_extents(shape, layout)
        return self._grouped(Recipe("", extents["N"], extents["W"], extents["H"], shape=shape), extents["C"], settings)

    def _named_extents(self, shape: Shape, axes: str) -> dict[str, int]:
        if len(shape) != len(axes):
            message = f"the shape {list(shape)} must have {len(axes)} extents for this operator, in the order {axes}"
            raise Invalid.at("shape", "invalid_value", message)
        return dict(zip(axes, shape, strict=True))

    def _grouped(self, recipe: Recipe, channels: int, settings: Settings) -> Recipe:
        groups = getattr(self.operator, "groups", 1) if "groups" in settings else usual_groups(channels)
        if groups < 1 or channels % groups:
            message = f"the shape {list(recipe.shape)} has {channels} channels, which {groups} groups do not divide"
            raise Invalid.at("shape", "invalid_value", message)
        return replace(recipe, groups=groups, group_size=channels // groups)

    def width(self, recipe: Recipe, layout: Layout) -> int:
        """What `--max-width` limits: the values that share a statistic, or else the extent of the last axis."""
        aligned = self.aligned_extent(layout)
        return recipe.channels if aligned == "group_size" else int(getattr(recipe, aligned))

    is_feature_map: ClassVar[bool] = True
    """Whether the data has a channel axis, whose place the layout gives."""

    def conventions(self) -> set[Convention]:
        """The calling conventions that a kernel of this operator can have."""
        return set(Convention) - {Convention.HIGHER_RANK}

    def parameter_shape(self, recipe: Recipe) -> Shape:
        """The shape of each parameter tensor, such as gamma."""
        return (recipe.channels,)

    def extents(self, recipe: Recipe) -> dict[str, int]:
        """The sizes in which the report's summary looks for a pattern, by name, such as "row counts"."""
        return {
            "channel counts": recipe.channels,
            "batch sizes": recipe.items,
            "planes (H · W)": recipe.height * recipe.width,
            "widths": recipe.width,
            "heights": recipe.height,
        }

    # The values of the cases, and the rounding errors of a sound kernel.

    @abstractmethod
    def draw(self, sampler: Sampler) -> dict[str, np.ndarray]:
        """A case's tensors in float64, without a residual.

        Every optional parameter is drawn, so that leaving one out of a case does not change the others.
        """

    @abstractmethod
    def error_terms(self, values: Arrays, data: Descriptor, compute: DType) -> dict[str, ErrorTerms]:
        """Each output's rounding error before any activation. The values are float64, not empty, with no residual."""

    @property
    def grading_bytes(self) -> int:
        """The peak memory for grading a case, in bytes for each element of its data."""
        return 126 if self.activation else 84

    # The usual mistakes, and what is needed to look for them.

    def mistakes(self, values: Arrays, layout: Layout) -> Iterator[Mistake]:
        """The usual ways to get this operator wrong, which `check` and `compare` give as hints."""
        if self.activation:
            message = f"The result fits the operator without its activation, {self.activation}."
            yield Mistake("missing_activation", message, {"activation": None}, warn_as="a missing activation")

    def wrong_outputs(self, values: Arrays, layout: Layout, **formula: Any) -> Arrays:
        """The outputs in float64 of a kernel with a wrong formula. The keywords come from `Mistake.formula`."""
        raise NotImplementedError

    @property
    def statistic(self) -> Statistic | None:
        """The statistic that the operator computes from its input, if it computes one."""
        return None

    def grouping(self, shape: Shape, layout: Layout) -> Grouping:
        """Which elements of the data share a statistic. Only an operator with a `statistic` has this."""
        raise NotImplementedError

    def divisor_count(self, values: Arrays, layout: Layout) -> int:
        """How many different variances or lengths epsilon is combined with. Only an operator with epsilon has this."""
        return values["var"].size

    def mixes_items(self, rank: int) -> bool:
        """Whether the result for one item of the batch depends on the other items."""
        return False
