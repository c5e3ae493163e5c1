"""A seeded grid of norms and of rows. Each model holds every spelling at one width, since loading a model is slow."""

import warnings

import numpy as np
import pytest

from tests.models.float16.strict import Arithmetic
from tests.models.norms.spellings import CHOICES, Spelling, along
from tests.models.onnx.models import Net, onnx

WIDTHS = (64, 200, 768, 1000, 2048, 3584, 5120, 8192)
EPSILONS = (1e-12, 1e-8, 1e-6, 1e-5, 1e-3)
TINY = ("noise of 0.0001", "tiny and positive")


def kinds_of_row(width, seed):
    """Rows by name, in numbers that float16 holds exactly."""
    random = np.random.default_rng(seed)

    def noise(scale, mean=0, outlier=None):
        row = random.standard_normal(width) * scale + mean
        if outlier is not None:
            row[random.integers(width)] = outlier
        return np.clip(row, -65_504, 65_504).astype(np.float16).astype(np.float32)

    return {
        "zeros": noise(0),
        **{f"noise of {scale:g}": noise(scale) for scale in (1e-4, 1e-3, 0.03, 1, 3, 30, 700, 15_000)},
        "one value of 30,000": noise(1, outlier=30_000),
        "one value of -65,504": noise(100, outlier=-65_504),
        "one value of 300": noise(0.5, outlier=300),
        "one small value alone": noise(0, outlier=0.02),
        "one large value alone": noise(0, outlier=2047),
        "all of one size": np.sign(noise(1)) * 60_000,
        "constant": noise(0, 500),
        "positive": np.abs(noise(5000)),
        "tiny and positive": np.abs(noise(1.7e-4)),
        "a mean of 30": noise(1, 30),
        "a mean of -20,000": noise(200, -20_000),
        "a mean of 100 and one zero": noise(2, 100, outlier=0),
    }


def _spelled(spelling):
    return lambda n, x, shape, epsilon: spelling.write(n, x, shape, epsilon=epsilon)


def _operator(op_type, parameters):
    def write(n, x, shape, epsilon):
        gamma, beta = 1 + n.normal(shape[-1]) / 8, n.normal(shape[-1]) / 8
        return n.node(op_type, x, *[gamma, beta][:parameters], epsilon=epsilon)

    return write


def _instance_norm(n, x, shape, epsilon):
    return n.InstanceNormalization(x, 1 + n.normal(shape[1]) / 8, n.normal(shape[1]) / 8, epsilon=epsilon)


def _torch_normalize(n, x, shape, epsilon):
    return n.Div(x, n.Clip(along(n, "ReduceL2", x, [-1]), n.floats(epsilon)))


SPELLINGS = {
    "PyTorch's layer norm": _spelled(Spelling()),
    "Llama's RMS norm": _spelled(Spelling(None, divide="one over")),
    "an RMS norm that divides": _spelled(Spelling(None)),
    "PyTorch's normalize": _torch_normalize,
    "LayerNormalization": _operator("LayerNormalization", 2),
    "RMSNormalization": _operator("RMSNormalization", 1),
    "SimplifiedLayerNormalization": _operator("SimplifiedLayerNormalization", 1),
    "InstanceNormalization": _instance_norm,
    "LpNormalization": lambda n, x, shape, epsilon: n.LpNormalization(x),
}
CENTRED = ("PyTorch's layer norm", "LayerNormalization", "InstanceNormalization")


def grid_model(width, seed, dtype=np.float32, drawn=3):
    """The model, the name of each of its norms, and their rows. `drawn` more spellings are drawn at random."""
    random, rows = np.random.default_rng([width, seed]), kinds_of_row(width, seed)
    spellings = dict(SPELLINGS)
    for _ in range(drawn):
        choices = {name: options[random.integers(len(options))] for name, options in CHOICES.items()}
        # A variance in one pass is wrong in float32 too on some of the rows, and a cast would run in float32.
        spelling = Spelling(**choices | {"centre": choices["centre"] and "two passes", "casts": False})
        spellings[str(spelling)] = _spelled(spelling)
    n, shape, names, outputs = Net(23, dtype, ir_version=10), (1, len(rows), width), [], []
    for name, write in spellings.items():
        epsilon = float(random.choice(EPSILONS if dtype == np.float32 else EPSILONS[2:]))
        centred = name in CENTRED or "two passes" in name
        outputs.append(write(n, n.input(*shape, name=n.name("centred" if centred else "x")), shape, epsilon))
        names.append(f"{name}, epsilon {epsilon:g}")
    model = n.model(outputs)
    for output in model.graph.output:
        output.CopyFrom(n.info(output.name, shape))
    return model, names, rows


def feed_of(model, rows):
    return {info.name: np.array([list(rows)]) for info in model.graph.input}


def exact_outputs(model, feed):
    """The outputs in float32. That loses rows far from 0 too, so a norm that subtracts the mean gets them centred."""
    centred = {name: x - x.mean(-1, float, keepdims=True) for name, x in feed.items() if name.startswith("centred")}
    return Arithmetic(model, False)(**feed | centred)


def in_float16(model):
    """The model as onnxconverter-common converts it, which clamps constants to between 1e-7 and 10,000."""
    converter = pytest.importorskip("onnxconverter_common.float16")
    if model.graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.FLOAT16:
        return model
    with warnings.catch_warnings(action="ignore"):
        return converter.convert_float_to_float16(model, op_block_list=[])


def faults(before, after):
    """The rows that are off by more than 0.02 after a repair, or by more than 0.01 although they were not before."""
    return {key: error for key, error in after.items() if error > (0.01 if before[key] <= 0.01 else 0.02)}


def row_errors(actual, expected):
    """The relative error of each row of one norm. A row counts as having a root mean square of at least 1e-3."""
    with np.errstate(invalid="ignore"):
        wrong, right = (np.sqrt(np.mean(np.square(each, dtype=float), -1)) for each in (actual - expected, expected))
    return np.nan_to_num(wrong / np.maximum(right, 1e-3), nan=np.inf).ravel()
