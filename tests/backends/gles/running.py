"""Runs an operator on a device, and holds it to its definition."""

import numpy as np

from normserve.operators.accuracy import grade
from normserve.tensors import Descriptor, DType, Layout, raw_bytes


def upload(device, array):
    buffer = device.allocate(array.nbytes)
    buffer.write(raw_bytes(array))
    return buffer


def run(device, kernel, data, table, in_place=False):
    result = np.full_like(data, 77)
    source = upload(device, data)
    target = source if in_place else upload(device, result)
    device.compile(kernel)([source] if table is None else [source, upload(device, table)], [target])
    target.read(raw_bytes(result))
    return result


def lower(operator, values, layout=Layout.NCHW):
    """The kernel, the data and the table."""
    tensors = {slot: Descriptor.of(value, layout) for slot, value in values.items()}
    assert not list(operator.check(tensors, {}))
    parameters = dict(values)
    data = parameters.pop(operator.slots[0].name)
    return operator.lower(tensors), data, operator.coefficients(parameters, DType.of(data))


def assert_right(device, operator, values, layout=Layout.NCHW):
    kernel, data, table = lower(operator, values, layout)
    reference = operator.reference(values, layout)[operator.results[0]]
    for in_place in {False, kernel.in_place}:
        result = run(device, kernel, data, table, in_place)
        wrong = grade(result, reference, operator.shift(values, layout)).wrong
        assert not wrong.any(), f"{kernel}: {data[wrong][:5]} gave {result[wrong][:5]}, not {reference[wrong][:5]}"
