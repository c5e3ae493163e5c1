"""Jobs that between them reach every variant of the OpenCL kernels on one float type, at awkward shapes."""

from dataclasses import dataclass, field

import numpy as np

from normserve.operators import OPERATORS
from normserve.operators.accuracy import grade
from normserve.operators.activation_functions import Name
from normserve.tensors import Descriptor, DType, Layout, raw_bytes

GUARD = 48


@dataclass(frozen=True)
class Job:
    operator: str
    shape: tuple
    layout: str = "NCHW"
    attributes: dict = field(default_factory=dict)
    parameters: dict = field(default_factory=dict)
    """Shapes, by slot."""

    def __str__(self):
        words = [self.operator.split("_")[0], "x".join(map(str, self.shape)), self.layout, *self.attributes.values()]
        return "-".join(map(str, words))

    def draw(self, dtype):
        operator, random = OPERATORS[self.operator](**self.attributes), np.random.default_rng(0)
        values = {operator.slots[0].name: dtype.round(random.normal(1, 2, self.shape))}
        values |= {slot: random.uniform(0.5, 2, shape).astype(np.float32) for slot, shape in self.parameters.items()}
        return operator, values

    def lower(self, dtype):
        return lower(*self.draw(dtype), Layout(self.layout))


def batch(shape, layout="NCHW"):
    vectors = dict.fromkeys(["mean", "var", "gamma", "beta"], shape[Layout(layout).channel_axis(len(shape))])
    return Job("batch_normalization", shape, layout, {"epsilon": 1e-5, "activation": "relu"}, vectors)


def fuse(shape, groups):
    attributes = {"epsilon": 1e-5, "weights_format": "IOHW", "groups": groups}
    return Job("fuse_batch_normalization", shape, "NCHW", attributes, dict.fromkeys(["mean", "var"], shape[1] * groups))


def lrn(shape, layout="NCHW", size=5, type="cross_map", **more):
    attributes = {"size": size, "type": type, "alpha": 0.5, "beta": 0.6, **more}
    return Job("local_response_normalization", shape, layout, attributes)


def layer(shape, operator="layer_normalization", gamma=True):
    return Job(operator, shape, "NCHW", {"epsilon": 1e-5}, {"gamma": shape[-1]} if gamma else {})


def group(shape, layout, groups):
    vectors = dict.fromkeys(["gamma", "beta"], shape[Layout(layout).channel_axis(len(shape))])
    return Job("group_normalization", shape, layout, {"epsilon": 1e-5, "groups": groups}, vectors)


def l2(shape, axis):
    return Job("l2_normalization", shape, "NCHW", {"axis": axis})


JOBS = [
    *(batch(shape) for shape in [(3, 5, 7, 7), (3, 1, 5), (301, 7, 3), (1, 3)]),
    *(batch(shape, "NHWC") for shape in [(3, 67, 24), (3, 1001, 3), (3, 1001)]),
    *(fuse(shape, 3) for shape in [(6, 5, 3, 3), (6, 8, 1, 1), (9, 5, 1, 2)]),
    *(
        lrn(shape)
        for shape in [(2, 19, 5, 5), (2, 19, 6), (2, 3, 12), (2, 19, 24), (2, 9, 15), (3, 7, 13), (2, 6, 11), (5, 7, 3)]
    ),
    lrn((2, 19, 14), size=9),
    *(lrn(shape, "NHWC") for shape in [(2, 31, 24), (3, 51, 19), (7, 1), (3, 5, 3)]),
    lrn((2, 5, 19), "NHWC", 8, even_window="high"),
    lrn((2, 19, 8), "NCHW", 2, even_window="low"),
    *(lrn(shape, type="in_map_2d") for shape in [(1, 3, 11, 13), (1, 3, 11, 24), (1, 2, 3, 6), (1, 2, 9, 1)]),
    lrn((2, 2, 7, 9), size=9, type="in_map_2d"),
    lrn((1, 3, 5, 19), size=4, type="in_map_2d", even_window="high"),
    lrn((1, 3, 6, 23), size=2, type="in_map_2d", even_window="low"),
    lrn((2, 5, 7, 6), "NHWC", 8, "in_map_2d", even_window="low"),
    *(lrn(shape, "NHWC", 3, "in_map_2d") for shape in [(2, 11, 9, 88), (2, 11, 51, 3)]),
    lrn((2, 29, 8), size=11),
    lrn((3, 29), size=255),
    lrn((1, 2, 15, 24), size=12, type="in_map_2d", even_window="low"),
    *(layer(shape) for shape in [(37, 8), (5, 776), (3, 2056), (67, 49), (3, 1), (2, 5000), (1, 12008), (5, 13)]),
    layer((9, 1029)),
    layer((9, 72), gamma=False),
    layer((9, 72), "rms_normalization"),
    layer((1, 1001), "rms_normalization"),
    *(group(shape, "NCHW", 3) for shape in [(2, 6, 5, 8), (2, 6, 7, 7), (2, 3, 7, 6)]),
    *(group(shape, "NHWC", 8) for shape in [(3, 37, 8), (2, 37, 40), (1, 300, 64)]),
    *(group(shape, "NHWC", 3) for shape in [(2, 37, 3), (2, 37, 6), (1, 700, 3)]),
    *(l2(shape, 1) for shape in [(5, 72), (2, 3, 1001), (2, 67, 40), (1, 300, 17)]),
]
LONG_JOBS = [
    *(layer(shape) for shape in [(2, 90008), (8, 81929), (3, 40001), (3, 30000)]),
    *(group(shape, "NHWC", shape[-1]) for shape in [(1, 2100, 16), (1, 9000, 8), (1, 9000, 3)]),
    l2((1, 4500, 17), 1),
]
"""Too slow to simulate. With small work-groups, the other jobs are cut into tiles as these are."""
PARAMETERS = {
    Name.BOUNDED_RELU: {"upper": 2},
    Name.LU_BOUNDED_RELU: {"lower": -1, "upper": 2},
    Name.LEAKY_RELU: {"slope": 0.1},
    Name.LINEAR: {"slope": 2, "offset": 1},
}
ACTIVATIONS = [
    Job("activation", (3, 37), attributes={"activation": {"function": name.value, **PARAMETERS.get(name, {})}})
    for name in Name
]


def lower(operator, values, layout):
    return operator.lower({slot: Descriptor.of(value, layout) for slot, value in values.items()})


def upload(device, array):
    buffer = device.allocate(array.nbytes)
    buffer.write(raw_bytes(array))
    return buffer


def compute(device, operator, values, layout=Layout.NCHW, *, in_place=False, guard=GUARD):
    """The first output. `guard` bytes after it must stay as they were."""
    (_, data), *parameters = values.items()
    table = operator.coefficients(dict(parameters), DType.of(data))
    host = np.full(data.nbytes + guard, 0xFF, np.uint8)
    target = upload(device, host)
    host[: data.nbytes] = raw_bytes(data)
    source = upload(device, host)
    if in_place:
        target = source
    coefficients = None if table is None else upload(device, table)
    device.compile(lower(operator, values, layout))([source, *filter(None, [coefficients])], [target])
    target.read(host)
    for buffer in filter(None, (source, target, coefficients)):
        buffer.release()
    assert (host[data.nbytes :] == 0xFF).all()
    return host[: data.nbytes].view(data.dtype).reshape(data.shape)


def verify(device, operator, values, layout=Layout.NCHW, guard=GUARD):
    reference = operator.reference(values, layout)[operator.results[0]]
    for in_place in {False, operator.family.in_place}:
        result = compute(device, operator, values, layout, in_place=in_place, guard=guard)
        verdict = grade(result, reference, operator.shift(values, layout))
        assert verdict.passed, f"{verdict.wrong.sum()} wrong, first at {np.argwhere(verdict.wrong)[0]}"
