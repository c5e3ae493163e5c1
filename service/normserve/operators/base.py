"""What an operator is: a frozen model of its attributes, with its tensors declared as named slots."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Self

import numpy as np
from pydantic import Field

from normserve.errors import Problem
from normserve.kernels import Kernel
from normserve.operators.activation_functions import IDENTITY, Activation
from normserve.operators.fields import Fields, Number
from normserve.operators.mistakes import Mistake
from normserve.tensors import Descriptor, DType, Layout

Descriptors = Mapping[str, Descriptor]
Arrays = Mapping[str, np.ndarray]
"""Values by slot. An optional slot that was not given is left out."""

Epsilon = Annotated[
    Number,
    Field(
        description="Use the value that the network was trained with: 1e-5 in PyTorch and ONNX, 1e-3 in Keras. "
        "There is no default, because the wrong one gives wrong numbers and no error.",
        json_schema_extra={"minimum": 0},
    ),
]


@dataclass(frozen=True)
class Slot:
    """A tensor that an operator takes."""

    name: str
    description: str
    optional: bool = False
    streamed: bool = False
    """Whether the kernel reads it element by element. Otherwise it is a parameter, and goes into the coefficients."""


def widen(values: Arrays) -> dict[str, np.ndarray]:
    return {slot: np.asarray(value, np.float64) for slot, value in values.items()}


def along_channels(vector: np.ndarray, rank: int, layout: Layout) -> np.ndarray:
    return vector.reshape(vector.shape + (1,) * (rank - 1 - layout.channel_axis(rank)))


class Operator(Fields):
    """One kernel turns the streamed slots into the results. The first slot is the data, and is always streamed.

    Subclasses write the methods that start with an underscore, which get float64 values and may ignore IEEE warnings.
    """

    operator: ClassVar[str]
    family: ClassVar[type[Kernel]]
    slots: ClassVar[tuple[Slot, ...]]
    results: ClassVar[tuple[str, ...]] = ("output",)
    derived: ClassVar[tuple[str, ...]] = ()
    """The results that depend on the parameters alone, which the host computes with `derive`."""
    example: ClassVar[dict[str, Any]]
    """A one-call run, for the docs page."""

    @abstractmethod
    def check(self, tensors: Descriptors, constants: Arrays) -> Iterator[Problem]:
        """Every broken rule. `constants` has the values that are known; a rule that needs an open extent passes."""

    def infer_outputs(self, tensors: Descriptors) -> dict[str, Descriptor]:
        """The outputs' descriptors. Must not fail where a rule is broken."""
        return {self.results[0]: tensors[self.slots[0].name]}

    @abstractmethod
    def lower(self, tensors: Descriptors) -> Kernel:
        """The kernel for tensors that pass `check`, with no extent open or 0."""

    def reference(self, values: Arrays, layout: Layout) -> Arrays:
        """The outputs in float64: the definition that every back end is held to."""
        with np.errstate(all="ignore"):
            return self._reference(widen(values), layout)

    def coefficients(self, parameters: Arrays, dtype: DType) -> np.ndarray | None:
        """The kernel's coefficients for data of `dtype`, derived in float64. They depend on no extent of the data."""
        with np.errstate(all="ignore"):
            table = self._coefficients(widen(parameters), dtype)
            return None if table is None else table.astype(dtype.compute.numpy, order="C")

    def derive(self, parameters: Arrays) -> Arrays:
        """The `derived` results, in float64."""
        with np.errstate(all="ignore"):
            return self._derive(widen(parameters))

    def shift(self, values: Arrays, layout: Layout) -> np.ndarray | float:
        """The beta tensor, ready to broadcast over the first output: the error bound grows with it."""
        return 0.0

    def shifts(self, values: Arrays, layout: Layout) -> Mapping[str, np.ndarray | float]:
        """The same for each output."""
        return {self.results[0]: self.shift(values, layout)}

    def mistakes(self, values: Arrays, layout: Layout) -> Iterator[Mistake]:
        """The usual ways to get this operator wrong, which `check` and `compare` give as hints."""
        return iter(())

    def variant(self, values: Arrays, layout: Layout, **formula: Any) -> Arrays:
        """The outputs for float64 values, by a formula with the changes that some of the `mistakes` make."""
        raise NotImplementedError

    @abstractmethod
    def _reference(self, values: Arrays, layout: Layout) -> Arrays: ...

    def _coefficients(self, parameters: Arrays, dtype: DType) -> np.ndarray | None:
        return None

    def _derive(self, parameters: Arrays) -> Arrays:
        return {}

    def replaced(self, **attributes: object) -> Self:
        return self.model_copy(update=attributes)


class Activated(Operator):
    """An operator whose kernel can end in an activation."""

    activation: Activation | None = Field(None, description="Applied to the result, in the same pass over memory.")

    @property
    def applied(self) -> Activation:
        return self.activation or IDENTITY

    def mistakes(self, values: Arrays, layout: Layout) -> Iterator[Mistake]:
        if self.activation:
            message = f"The result fits the operator without its activation, {self.activation}."
            yield Mistake("missing_activation", message, {"activation": None}, usual="a missing activation")

    def _affine_rows(self, centre: np.ndarray, scale: np.ndarray, shift: np.ndarray, dtype: DType) -> np.ndarray:
        scale, shift = self.applied.absorb(scale, shift)
        if self.applied.amplifies and dtype.compute is DType.FLOAT32:
            # Centred on its own zero, the line cancels no digits, so even its smallest values are right to 7 places.
            zero = centre - shift / scale
            usable = np.abs(zero) < 1e30
            centre, shift = np.where(usable, zero, centre), np.where(usable, -0.0, shift)
        # What rounding takes from the centre goes into the shift.
        residue = (dtype.compute.round(centre) - centre) * scale
        return np.stack([centre, scale, np.where(np.isfinite(residue) & (residue != 0), shift + residue, shift)])
