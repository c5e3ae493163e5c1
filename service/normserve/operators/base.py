"""The base classes of operators. An operator is a frozen pydantic model of its attributes, and names its tensors."""

from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Self

import numpy as np
from pydantic import Field

from normserve.errors import Problem
from normserve.kernels import Conversion, Kernel
from normserve.operators import rules
from normserve.operators.activation_functions import IDENTITY, Activation
from normserve.operators.fields import Fields, Number, QuantizationFields
from normserve.tensors import BY_NUMPY, UNSCALED, Descriptor, DType, Layout, Quantization

Descriptors = Mapping[str, Descriptor]
Arrays = Mapping[str, np.ndarray]
"""Arrays by the names of their slots. An optional tensor that was not given is left out."""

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
    """The name and the role of a tensor that an operator takes, such as `input` or `gamma`."""

    name: str
    description: str
    optional: bool = False
    streamed: bool = False
    """Whether the kernel reads this tensor element by element.

    If not, the tensor is a parameter, from which the host derives the kernel's coefficients.
    """


RESIDUAL = Slot(
    "residual",
    "A tensor that is added to the input before normalizing. It has the input's shape, layout and float dtype. "
    "The rounded sum is returned as the output named sum.",
    optional=True,
    streamed=True,
)


def widen(values: Arrays) -> dict[str, np.ndarray]:
    """The arrays as float64."""
    return {slot: np.asarray(value, np.float64) for slot, value in values.items()}


def rounded_sum(data: np.ndarray, residual: np.ndarray) -> np.ndarray:
    """`data + residual` in float64, rounded to the dtype that both have."""
    total = np.asarray(np.add(data, residual, dtype=np.float64))
    return BY_NUMPY[data.dtype].round(total).astype(np.float64, copy=False) if data.dtype == residual.dtype else total


def along_channels(vector: np.ndarray, rank: int, layout: Layout) -> np.ndarray:
    """Reshapes a per-channel vector so that it broadcasts over data of this rank and layout."""
    return vector.reshape(vector.shape + (1,) * (rank - 1 - layout.channel_axis(rank)))


class Operator(Fields):
    """An operation that one kernel performs. Its first slot is the data, which is always streamed.

    Subclasses implement `lower` and the methods that start with an underscore. The methods that compute values receive
    float64 arrays, and run with NumPy's floating-point warnings off.
    """

    operator: ClassVar[str]
    """The name that routes and graphs use."""
    family: ClassVar[type[Kernel]]
    """The kernel family that the operator is usually lowered to."""
    slots: ClassVar[tuple[Slot, ...]]
    results: ClassVar[tuple[str, ...]] = ("output",)
    """The names of all the outputs that the operator can have. `sum` exists only if there is a residual."""
    derived: ClassVar[tuple[str, ...]] = ()
    """The results that depend on the parameters alone, which the host computes with `derive`."""
    takes_integers: ClassVar[bool] = False
    follows_layout: ClassVar[bool] = False
    """Whether the operator computes the same values in NCHW and NHWC.

    That is true if it uses the data's layout to find its axes, or if it works element by element.
    """
    example: ClassVar[dict[str, Any]]
    """The body of a request to the operator's run route, which the docs page shows."""

    @classmethod
    def results_for(cls, slots: Collection[str]) -> tuple[str, ...]:
        """The names of its outputs when it is given these tensors."""
        return tuple(result for result in cls.results if result != "sum" or "residual" in slots)

    def check(self, tensors: Descriptors, constants: Arrays) -> Iterator[Problem]:
        """Yields a problem for each rule that the tensors or attributes break.

        `constants` holds the tensors whose values are known. A rule that depends on an open (dynamic) extent passes.
        """
        others = {slot: tensor for slot, tensor in tensors.items() if slot != "residual"}
        for slot, tensor in others.items():
            if slot != self.slots[0].name:
                yield from rules.check_float(slot, tensor, "parameters are floats")
            elif not self.takes_integers:
                yield from rules.check_float(slot, tensor, f"{self.operator} takes floats only")
        yield from self._check(others, constants)
        if "residual" in tensors:
            yield from rules.check_residual(tensors["input"], tensors["residual"])

    def in_place(self, tensors: Descriptors) -> bool:
        """Whether each output element has its input element's position, so that outputs may overwrite inputs."""
        return self.family.in_place

    def for_channels_last(self, rank: int) -> Self | None:
        """The operator that computes the same values once NCHW data has been transposed to NHWC, if there is one."""
        return self if self.follows_layout else None

    def infer_outputs(self, tensors: Descriptors) -> dict[str, Descriptor]:
        """The outputs' descriptors. This must not raise, even for tensors that fail `check`."""
        return {self.results[0]: tensors[self.slots[0].name]}

    @abstractmethod
    def lower(self, tensors: Descriptors) -> Kernel:
        """The kernel that computes the operator. The tensors have passed `check`, and no extent is open or 0."""

    def reference(self, values: Arrays, layout: Layout) -> Arrays:
        """The outputs in float64: the definition that every back end is held to.

        It maps real values to real values: see `Descriptor.to_real` and `from_real` for quantized tensors.
        """
        with np.errstate(all="ignore"):
            if "residual" not in values:
                return self._reference(widen(values), layout)
            total = rounded_sum(values["input"], values["residual"])
            others = {slot: value for slot, value in values.items() if slot != "residual"}
            return {**self._reference(widen(others | {"input": total}), layout), "sum": total}

    def coefficients(
        self, parameters: Arrays, dtype: DType, quantization: Quantization | None = None
    ) -> np.ndarray | None:
        """The kernel's coefficients for data of `dtype`, derived in float64. They depend on no extent of the data."""
        with np.errstate(all="ignore"):
            table = self._coefficients(widen(parameters), Descriptor((), dtype, quantization=quantization))
            if table is None or table.dtype != np.float64:  # A lookup table is in its final type already.
                return table
            return table.astype(dtype.compute.numpy, order="C")

    def derive(self, parameters: Arrays) -> Arrays:
        """The `derived` results, in float64."""
        with np.errstate(all="ignore"):
            return self._derive(widen(parameters))

    def shift(self, values: Arrays, layout: Layout) -> np.ndarray | float:
        """Beta, shaped to broadcast over the first output, or 0 without beta. A larger beta widens the tolerance."""
        return 0.0

    def shifts(self, values: Arrays, layout: Layout) -> Mapping[str, np.ndarray | float]:
        """For each output, the beta that is added to it, as `shift` gives it for the first."""
        return dict.fromkeys(self.results, 0.0) | {self.results[0]: self.shift(values, layout)}

    @abstractmethod
    def _check(self, tensors: Descriptors, constants: Arrays) -> Iterator[Problem]:
        """Checks the rules that are particular to this operator. `tensors` does not include the residual."""

    @abstractmethod
    def _reference(self, values: Arrays, layout: Layout) -> Arrays: ...

    def _coefficients(self, parameters: Arrays, data: Descriptor) -> np.ndarray | None:
        return None

    def _derive(self, parameters: Arrays) -> Arrays:
        return {}

    def replaced(self, **attributes: object) -> Self:
        """A copy with these attributes changed. They are not validated."""
        return self.model_copy(update=attributes)


def _is_absent(value: object) -> bool:
    return value is None


class Converting(Operator):
    """An operator whose data may be integer, and whose output may have another dtype than its data."""

    takes_integers = True

    output_dtype: DType | None = Field(
        default=None,
        exclude_if=_is_absent,
        description="The dtype of the output. By default it is the input's, or float32 for an integer input with no "
        "output_quantization. The output must be float64 if the input is, and cannot be otherwise.",
    )
    output_quantization: QuantizationFields | None = Field(
        default=None,
        exclude_if=_is_absent,
        description="The scale and zero point of the output. It is required for an integer output, and refused for a "
        "float one.",
    )

    def result_dtype(self, dtype: DType) -> DType:
        """The output's dtype for data of `dtype`."""
        return self.output_dtype or (DType.FLOAT32 if dtype.is_integer and not self.output_quantization else dtype)

    def check(self, tensors: Descriptors, constants: Arrays) -> Iterator[Problem]:
        yield from super().check(tensors, constants)
        dtype, quantization = tensors["input"].dtype, self.output_quantization
        yield from rules.check_conversion(dtype, self.result_dtype(dtype), quantization.value if quantization else None)

    def infer_outputs(self, tensors: Descriptors) -> dict[str, Descriptor]:
        data = tensors["input"]
        dtype, stated = self.result_dtype(data.dtype), self.output_quantization
        output = replace(data, dtype=dtype, quantization=stated.value if stated and dtype.is_integer else None)
        return {"output": output, "sum": data} if "residual" in tensors else {"output": output}

    def _conversion(self, dtype: DType) -> Conversion | None:
        result = self.result_dtype(dtype)
        if quantization := self.output_quantization:
            return Conversion(result, 1 / quantization.scale, quantization.zero_point)
        return None if result is dtype else Conversion(result)

    def _affine_coefficients(
        self, centre: np.ndarray, scale: np.ndarray, shift: np.ndarray, data: Descriptor, *, amplified: bool = False
    ) -> np.ndarray:
        """The coefficients that give `(x − centre) · scale + shift`, where x is the real value of an element.

        `amplified` says that an activation follows which magnifies the rounding errors of small results.
        """
        compute = data.dtype.compute
        if compute is DType.FLOAT32 and (amplified or self.output_quantization):
            # Rewritten as (x − zero) · scale, the formula has no cancellation, so even results near 0 keep 7 digits. An
            # integer output needs this form if the shift is so large, in quantization steps, that its float32 rounding
            # error could change the rounded result.
            zero, step = centre - shift / scale, self.output_quantization.scale if self.output_quantization else 1
            moved = (np.abs(zero) < 1e30) & (amplified | (np.abs(shift) > 1e3 * step))
            centre, shift = np.where(moved, zero, centre), np.where(moved, -0.0, shift)
        if data.dtype.is_integer:
            # The kernel reads the integer q, where x = s · (q − z), so convert the centre and the scale to units of q.
            # A centre outside the integer range is clamped, and the shift makes up the difference.
            quantization = data.quantization or UNSCALED
            exact, scale = centre / quantization.scale + quantization.zero_point, scale * quantization.scale
            centre = np.clip(exact, data.dtype.lowest, data.dtype.highest)
            shift = np.where(centre == exact, shift, shift + (centre - exact) * scale)
        # The centre is rounded to the compute type, so the shift is corrected for that rounding error.
        residue = (compute.round(centre) - centre) * scale
        return np.stack([centre, scale, np.where(np.isfinite(residue) & (residue != 0), shift + residue, shift)])


class Activated(Converting):
    """An operator whose kernel can end in an activation."""

    activation: Activation | None = Field(
        None, description="An activation function that the same kernel applies to the result."
    )

    @property
    def applied(self) -> Activation:
        """The activation, or the identity if there is none."""
        return self.activation or IDENTITY

    def _activated_coefficients(
        self, centre: np.ndarray, scale: np.ndarray, shift: np.ndarray, data: Descriptor
    ) -> np.ndarray:
        return self._affine_coefficients(
            centre, *self.applied.absorb(scale, shift), data, amplified=self.applied.amplifies
        )
