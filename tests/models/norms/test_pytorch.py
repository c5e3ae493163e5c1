"""Finds and repairs the norms in models that PyTorch's two exporters have written."""

import io
import warnings

import numpy as np
import onnx
import pytest

from tests.models.float16.jobs import repair, rows
from tests.models.onnx.models import session

pytestmark = pytest.mark.slow


def norms(torch):
    def by_moments(x):
        var, mean = torch.var_mean(x, (2, 3), correction=0, keepdim=True)
        return (x - mean) / (var + 1e-5).sqrt()

    def as_adain(x):
        flat = x.view(x.shape[0], 6, -1)
        std = (flat.var(dim=2) + 1e-5).sqrt().view(x.shape[0], 6, 1, 1)
        return (x - flat.mean(dim=2).view(x.shape[0], 6, 1, 1)) / std

    return [
        ("layer", torch.nn.LayerNorm(32)),
        ("layer", torch.nn.LayerNorm((5, 32))),
        ("layer", lambda x: (x - x.mean(-1, keepdim=True)) / (x.std(-1, keepdim=True) + 1e-6)),
        ("layer", lambda x: (x - x.mean()) / (x.var() + 1e-7).sqrt()),
        ("rms", lambda x: x * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-6)),
        ("group", torch.nn.GroupNorm(3, 6)),
        ("instance", torch.nn.InstanceNorm2d(6)),
        ("instance", by_moments),
        ("instance", as_adain),
        ("l2", lambda x: torch.nn.functional.normalize(x, dim=1)),
        ("l2", lambda x: x / (x.square().sum(-1) + 1e-6).sqrt().unsqueeze(-1)),
    ]


@pytest.mark.parametrize("dynamo", [False, True])
def test_every_norm_is_found_and_repaired(dynamo):
    torch = pytest.importorskip("torch")
    if dynamo:
        pytest.importorskip("onnxscript")
    kinds, layers = zip(*norms(torch), strict=True)

    class All(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.owned = torch.nn.ModuleList(layer for layer in layers if isinstance(layer, torch.nn.Module))

        def forward(self, x):
            return tuple(layer(x * (1 + index / 8)) for index, layer in enumerate(layers))

    module, x = All().eval(), rows((2, 6, 5, 32), 700)
    with warnings.catch_warnings(action="ignore"):
        options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}, "opset_version": 18 if dynamo else 14}
        program = torch.onnx.export(
            module, (torch.from_numpy(x),), file := None if dynamo else io.BytesIO(), dynamo=dynamo, **options
        )
    new, report = repair(program.model_proto if dynamo else onnx.load_from_string(file.getvalue()), x)

    assert [norm.kind.removesuffix("_normalization") for norm in report.norms] == list(kinds)
    assert (report.other_roots, report.passed) == ([], True)
    assert report.float16_error_after < 5e-3 < 0.5 < report.float16_error
    unseen = rows((3, 6, 5, 32), 3, seed=1)
    for actual, expected in zip(session(new).run(None, {"x": unseen}), module(torch.from_numpy(unseen)), strict=True):
        np.testing.assert_allclose(actual, expected.detach(), atol=1e-4)
