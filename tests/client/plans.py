"""Plans that the tests of functions share, and the server's results for them."""

import numpy as np

CHANNELS = 8
_VECTOR = np.linspace(0.5, 2, CHANNELS, dtype=np.float32)
_AFFINE = {"gamma": _VECTOR, "beta": _VECTOR[::-1], "epsilon": 1e-5}

PLANAR = {
    "batch_normalization": {"mean": -_VECTOR, "var": _VECTOR, **_AFFINE, "activation": "relu"},
    "group_normalization": {"groups": 2, **_AFFINE, "activation": "swish"},
    "instance_normalization": _AFFINE,
    "local_response_normalization": {"size": 3, "alpha": 1, "beta": 0.75},
    "image_normalization": {"mean": _VECTOR, "std": _VECTOR, "rescale": 0.5, "reverse_channels": True},
    "activation": {"activation": "gelu"},
}
"""The fields of the operators that follow their input's layout."""
ALL = PLANAR | {"l2_normalization": {"axis": 1}, "layer_normalization": {"epsilon": 1e-5, "axis": -2}}


def noise(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(dtype)


def channels_last(x):
    return np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1)


def configure(client, operator, dtype=np.float32, layout="NCHW", **fields):
    shape = [-1, CHANNELS, -1, -1] if layout == "NCHW" else [-1, -1, -1, CHANNELS]
    data = {"shape": shape, "dtype": dtype, "layout": layout}
    return client.configure(operator, input=data, **ALL[operator] | fields)


def add_and_norm(client):
    rows = {"shape": [-1, CHANNELS]}
    return client.configure("rms_normalization", input=rows, residual=rows, gamma=_VECTOR, epsilon=1e-6)


def branching_graph(client):
    """Its input is read twice, and is an output too. It has an intermediate value and a constant output."""
    nodes = [
        {"name": "a", "operator": "activation", "input": "x", "activation": "abs"},
        {"name": "hidden", "operator": "layer_normalization", "input": "x", "epsilon": 1e-5},
        {"name": "b", "operator": "l2_normalization", "input": "hidden"},
    ]
    inputs, constants = {"x": {"shape": [-1, CHANNELS]}}, {"c": [1, 2]}
    return client.configure("graph", inputs=inputs, constants=constants, nodes=nodes, outputs=["a", "b", "x", "c"])


def assert_same_bits(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert actual.tobytes() == expected.tobytes()
