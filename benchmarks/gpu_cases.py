"""The work that the OpenCL and GLES benchmarks time."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from normserve.operators import OPERATORS
from normserve.operators.accuracy import grade
from normserve.operators.base import Operator
from normserve.tensors import Descriptor, DType, Layout, Quantization

F32, F16, BF16, U8, I8 = DType.FLOAT32, DType.FLOAT16, DType.BFLOAT16, DType.UINT8, DType.INT8
NCHW, NHWC = Layout.NCHW, Layout.NHWC
STEP = 1 / 32
"""The scale of every int8 tensor."""


@dataclass(frozen=True)
class Case:
    label: str
    operator: Operator
    logical: tuple
    """The shape with channels first."""
    dtype: DType = F32
    layout: Layout = NCHW
    residual: bool = False

    @property
    def data(self):
        first, channels, *rest = self.logical
        shape = self.logical if self.layout is NCHW else (first, *rest, channels)
        return Descriptor(shape, self.dtype, self.layout, Quantization(STEP, 0) if self.dtype is I8 else None)

    @property
    def parameters(self):
        random = np.random.default_rng(1)
        slots = [slot.name for slot in self.operator.slots if not slot.streamed]
        return {slot: random.uniform(0.5, 2, self.logical[1]).astype(np.float32) for slot in slots}

    @property
    def streamed(self):
        """The input and any residual, which differ by where they start in the noise."""
        tensor, slots = self.data, ["input", "residual"][: 1 + self.residual]
        return {slot: np.resize(_noise(self.dtype)[start:], tensor.shape) for start, slot in enumerate(slots)}

    @property
    def tensors(self):
        streamed = dict.fromkeys(["input", "residual"][: 1 + self.residual], self.data)
        return streamed | {slot: Descriptor.of(value) for slot, value in self.parameters.items()}

    @property
    def cells(self):
        """Its work, shape and type, for a table."""
        layout = f" {self.layout}" if len(self.logical) > 2 else ""
        return self.label, "×".join(map(str, self.logical)), f"{self.dtype}{layout}"

    @property
    def copy_bytes(self):
        """A copy of this size moves as many bytes as the kernel must."""
        outputs = self.operator.infer_outputs(self.tensors).values()
        return ((1 + self.residual) * self.data.nbytes + sum(tensor.nbytes for tensor in outputs)) // 2

    def configure(self, client, device="auto"):
        inputs = dict.fromkeys(["input", "residual"][: 1 + self.residual], self.data.to_json())
        attributes = self.operator.model_dump(exclude_unset=True)
        return client.configure(self.operator.operator, **inputs, **self.parameters, **attributes, device=device)

    def with_batch(self, batch):
        return replace(self, logical=(batch, *self.logical[1:]))

    def check(self, streamed, results):
        """Items of a batch are independent, so three of them stand for the rest."""
        items = [0, self.logical[0] // 2, -1]
        values = {slot: self.data.to_real(array[items]) for slot, array in streamed.items()} | self.parameters
        references, shifts = self.operator.reference(values, self.layout), self.operator.shifts(values, self.layout)
        for name, tensor in self.operator.infer_outputs(self.tensors).items():
            if not grade(results[name][items], references[name], shifts[name], None, tensor.quantization).passed:
                raise SystemExit(f"wrong {name}: {' '.join(self.cells)}")


@cache
def _noise(dtype):
    """Of a length that no extent divides, so that no two items of a batch are alike."""
    values = np.random.default_rng(0).standard_normal(2**22 + 15, np.float32)
    return Descriptor((), dtype, quantization=Quantization(STEP, 128 * (dtype is U8))).from_real(values)


def cases(label, operator, shapes, dtypes=(F32, F16), layouts=(NCHW,), residual=False):
    return [
        Case(label, operator, shape, dtype, layout, residual)
        for shape in shapes
        for layout in layouts
        for dtype in dtypes
    ]


def lrn(type, beta, shapes):
    operator = OPERATORS["local_response_normalization"](size=5, alpha=1e-2, beta=beta, type=type)
    return cases(f"{type}, beta {beta}", operator, shapes, layouts=Layout)


def image(dtype):
    operator = OPERATORS["image_normalization"](rescale=1 / 255, output_layout=NCHW, output_dtype=dtype)
    return Case(f"image to {dtype} NCHW", operator, (128, 3, 224, 224), U8, NHWC)


def to_int8(label, name, **attributes):
    operator = OPERATORS[name](output_dtype=I8, output_quantization={"scale": STEP, "zero_point": 0}, **attributes)
    return cases(label, operator, [TOKENS], [I8])


BATCH_NORM = OPERATORS["batch_normalization"](epsilon=1e-5, activation="relu")
LAYER, RMS, INSTANCE = (OPERATORS[f"{name}_normalization"](epsilon=1e-5) for name in ("layer", "rms", "instance"))
GROUP = OPERATORS["group_normalization"](epsilon=1e-5, groups=32)
RESNET, ALEXNET, TOKENS = (128, 256, 56, 56), (256, 96, 55, 55), (65536, 4096)

SECTIONS = {
    "batch": cases(
        "batch norm + ReLU", BATCH_NORM, [RESNET, ALEXNET, (1024, 2048, 7, 7), (512, 3, 224, 224)], layouts=Layout
    ),
    "lrn": [
        *lrn("cross_map", 0.75, [RESNET, ALEXNET]),
        *lrn("cross_map", 0.6, [RESNET]),
        *lrn("in_map_1d", 0.75, [RESNET, ALEXNET]),
        *lrn("in_map_2d", 0.75, [RESNET, ALEXNET]),
    ],
    "statistics": [
        *cases("layer", LAYER, [(65536, 768), (2**20, 64), (16384, 4096), (64, 2**20)]),
        *cases("RMS", RMS, [(65536, 768), (16384, 4096)]),
        *cases("L2", OPERATORS["l2_normalization"](axis=1), [(65536, 768), RESNET]),
        *cases("instance", INSTANCE, [RESNET, ALEXNET], layouts=Layout),
        *cases("group, 32", GROUP, [(64, 320, 64, 64)], layouts=Layout),
    ],
    "images": [image(F32), image(F16)],
    "residuals": [
        *cases("add and RMS", RMS, [TOKENS], [F32, BF16], residual=True),
        *cases("add and layer", LAYER, [TOKENS], [F32, BF16], residual=True),
    ],
    "int8": [*to_int8("GELU", "activation", activation="gelu"), *to_int8("layer", "layer_normalization", epsilon=1e-5)],
}
