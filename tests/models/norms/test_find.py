"""Which groups of nodes are recognized as a norm, and how they are named. None of these tests runs a model."""

import numpy as np
import pytest

from normserve.models.float16.inspection import open_model
from normserve.models.workspace import open_workspace
from tests.models.float16.jobs import saved
from tests.models.norms.spellings import CHOICES, LOOK_ALIKES, NORMS, SHAPE, Spelling, along, model_of
from tests.models.onnx.models import Net


def find(model):
    with saved(model, ()) as (source, _), open_workspace(source, None) as workspace:
        return open_model(workspace)[1]


def kinds(model):
    return [norm.kind.removesuffix("_normalization") for norm in find(model).norms]


@pytest.mark.parametrize("name", NORMS)
def test_each_exporters_spelling_is_one_norm(name):
    found = find(model_of(name))
    assert [norm.kind for norm in found.norms] == [f"{NORMS[name][1]}_normalization"]
    assert (found.other_roots, found.warnings) == ({}, [])


@pytest.mark.parametrize(("choice", "option"), [(key, each) for key, options in CHOICES.items() for each in options])
def test_a_norm_has_all_of_its_nodes_and_its_epsilon(choice, option):
    n, spelling = Net(), Spelling(**{choice: option})
    [norm] = find(n.model(spelling.write(n, n.input(*SHAPE), SHAPE, epsilon=3e-4))).norms
    assert len(norm.nodes) == len(n.nodes)
    assert norm.epsilon == pytest.approx(3e-4)


@pytest.mark.parametrize(
    ("shape", "axes", "kind"),
    [
        ((2, 6, 32), (-1,), "layer"),
        ((2, 6, 5, 5), (1,), "layer"),
        ((2, 6, 5, 5), (2, 3), "instance"),
        ((2, 5, 5, 6), (1, 2), "instance"),
        ((2, 6, None), (2,), "instance"),
        ((2, 6, 5, 5), (0, 2, 3), "batch"),
    ],
)
def test_the_axes_give_the_kind(shape, axes, kind):
    n = Net()
    y = Spelling(affine=None).write(n, n.input(*shape), [extent or 9 for extent in shape], axes)
    assert kinds(n.model(y)) == [kind]


def test_a_reshape_into_groups_makes_a_group_norm():
    n = Net()
    rows = n.Reshape(n.input(2, 6, 5, 5), np.array([2, 3, -1]))
    assert kinds(n.model(n.Reshape(Spelling(affine=None).write(n, rows, (2, 3, 50)), np.array([2, 6, 5, 5])))) == [
        "group"
    ]


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_a_square_root_that_is_not_a_norm_is_explained(name):
    n, (write, reason) = Net(), LOOK_ALIKES[name]
    found = find(n.model(write(n, n.input(None, 8, name="x"))))
    assert found.norms == []
    assert [reason in each for each in found.other_roots.values()] == [True]


def test_two_norms_in_a_row_stay_two():
    n = Net()
    first = Spelling(affine=None).write(n, n.input(*SHAPE), SHAPE)
    assert kinds(n.model(Spelling(None).write(n, first, SHAPE))) == ["layer", "rms"]


def test_a_norm_behind_an_unknown_operator_is_found_without_its_rank():
    n = Net()
    x = n.Opaque(n.input(*SHAPE), domain="vendor")
    assert kinds(n.model(Spelling().write(n, x, SHAPE))) == ["layer"]


def test_a_norm_is_named_after_the_prefix_of_its_nodes_and_names_are_unique():
    n = Net()
    x = n.input(*SHAPE)
    for scope in ("/h.0/ln_1/", "/block/", "/block/", ""):
        start = len(n.nodes)
        x = Spelling().write(n, x, SHAPE)
        for node in n.nodes[start:]:
            node.name = scope and scope + node.name
    names = [norm.name for norm in find(n.model(x)).norms]
    assert names == ["h.0/ln_1", "/block/sqrt2", "/block/sqrt3", "Sqrt:sqrt4_out"]


def test_a_norm_operator_that_is_not_known_gets_a_warning():
    n = Net()
    found = find(n.model(along(n, "ReduceMean", n.FancyNorm(n.input(*SHAPE), domain="vendor"), [-1])))
    assert found.norms == []
    assert "FancyNorm" in found.warnings[0]
