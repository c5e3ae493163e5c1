"""Validate, configure, run and compare under /v1, with valid requests."""

import json
import re

import numpy as np
import pytest
import safetensors.numpy

from tests.api.bodies import BN, NPY, SAFETENSORS, X, Y, batch_norm, configure, npy, outputs, problems
from tests.cases import CASES, SAMPLE, VERDICTS
from tests.marks import each_case

FUSE = "/v1/operators/fuse_batch_normalization"
FUSION = {"mean": [1, 0], "var": [4, 1], "gamma": [4, 3], "bias": [3, 0], "epsilon": 0, "weights_format": "OIHW"}
SMALL = [case for case in CASES if case.size <= 4000]


@each_case(case for index, case in enumerate(SMALL) if index % 23 == 0 or not case.size or case.id in SAMPLE)
def test_a_case_is_right_in_one_call_and_through_a_plan(http, case):
    values, route = case.values(), f"/v1/operators/{case.operator}"
    request = case.request(values)
    case.check(values, outputs(http.post(f"{route}/run", content=json.dumps(request))))

    path = configure(http, case.request(values, data=False), route)
    reply = http.post(
        path, content=json.dumps({slot: request[slot] for slot in values}), headers={"accept": SAFETENSORS}
    )
    case.check(values, outputs(reply))


@pytest.mark.parametrize("row", VERDICTS, ids=lambda row: row.id)
def test_configure_refuses_exactly_what_validate_does(http, row):
    verdict = http.post(f"/v1/operators/{row.operator}/validate", json=row.request)
    assert problems(verdict, 200) == row.problems
    assert verdict.json()["valid"] == (not row.problems) == bool(verdict.json()["outputs"])
    configured = http.post(f"/v1/operators/{row.operator}/configure", json=row.request)
    if row.problems:
        assert problems(configured) == row.problems
    else:
        assert configured.json()["outputs"] == verdict.json()["outputs"]


def test_a_plan_has_its_defaults_filled_in_and_configuring_twice_is_harmless(http):
    body = {"input": {"shape": [-1, 7, 4]}, "size": 3, "alpha": 1, "beta": 0.625}
    route = "/v1/operators/local_response_normalization/configure"
    first = http.post(route, json=body)
    plan = first.json()
    assert first.status_code == 201
    assert plan["id"] == "sha256-" + plan["digest"][:32]
    defaults = {"kappa": 1, "type": "cross_map", "is_scaled": True, "even_window": None}
    assert plan["attributes"] == {"size": 3, "alpha": 1, "beta": 0.625, **defaults}
    assert plan["inputs"] == {"input": {"shape": [-1, 7, 4], "dtype": "float32", "layout": "NCHW"}}
    assert http.get(first.headers["location"]).json() == plan

    spelled_out = body | defaults | {"size": 3.0, "type": "Cross_Map", "device": "AUTO", "output": {"dtype": "FP32"}}
    again = http.post(route, json=spelled_out)
    assert (again.status_code, again.json()) == (200, plan)


@pytest.mark.parametrize(
    "change",
    [{"device": "cpu"}, {"mean": [2, 7]}, {"epsilon": 1e-9}, {"activation": "relu"}, {"mean": {"shape": [2]}}],
    ids=str,
)
def test_the_digest_follows_the_meaning_and_not_the_name(http, change):
    def digest(**changes):
        return http.post(f"{BN}/configure", json=batch_norm(**changes)).json()["digest"]

    assert digest() == digest(name="any-name") != digest(**change)


def test_a_named_plan_is_replaced_only_on_request(http):
    path = configure(http, batch_norm(name="Swapped"))
    other = batch_norm(name="Swapped", beta=[1, 1])
    assert problems(http.post(f"{BN}/configure", json=other), 409) == {("name_taken", "name")}
    assert http.post(f"{BN}/configure", json=other | {"name": "swapped"}).status_code == 201
    assert (outputs(http.post(path, json={"input": X.tolist()}))["output"] == Y).all()
    assert http.post(f"{BN}/configure", json=other | {"replace": True}).status_code == 200
    assert (outputs(http.post(path, json={"input": X.tolist()}))["output"] == Y + 1).all()

    assert http.delete("/v1/plans/Swapped").status_code == 204
    for reply in (http.delete("/v1/plans/Swapped"), http.get("/v1/plans/Swapped"), http.post(path, json={})):
        problems(reply, 404)


def test_plans_are_paged(http):
    names = [f"zz-page-{index}" for index in range(5)]
    for name in names:
        configure(http, batch_norm(name=name))
    seen, after = [], "zz-page"
    while after:
        page = http.get("/v1/plans", params={"limit": 2, "after": after}).json()
        seen.append([plan["id"] for plan in page["items"]])
        after = page["next"]
    assert seen == [names[:2], names[2:4], names[4:]]


@pytest.mark.parametrize(
    ("content", "sent", "replied"),
    [
        (npy(X), NPY, NPY),
        (npy(np.asfortranarray(X)), NPY, NPY),
        (npy(X.astype(">f4")), "Application/X-NPY", NPY),
        (safetensors.numpy.save({"input": X}), SAFETENSORS, SAFETENSORS),
        (json.dumps({"input": X.tolist()}), "application/x-www-form-urlencoded", "application/json"),
        (json.dumps({"input": X.tolist()}, indent=1).replace("\n", "\r\n").encode("utf-8-sig"), "", "application/json"),
    ],
    ids=["npy", "fortran", "big-endian", "safetensors", "curl", "notepad"],
)
def test_a_reply_has_the_format_of_its_request(http, content, sent, replied):
    reply = http.post(configure(http, batch_norm()), content=content, headers={"content-type": sent})
    assert (outputs(reply)["output"] == Y).all()
    assert reply.headers["content-type"] == replied
    assert reply.headers["normserve-device"] == "cpu:0"
    assert reply.headers["normserve-plan-digest"][:32] in reply.url.path
    assert int(reply.headers["content-length"]) == len(reply.content)
    stages = re.findall(r"(\w+);dur=\d+\.\d+", reply.headers["server-timing"])
    assert stages == ["queue", "upload", "kernel", "download"]


@pytest.mark.parametrize(
    ("accept", "replied"),
    [("*/*", NPY), ("application/json, */*", "application/json"), (f"{NPY};q=0.5, {SAFETENSORS}", SAFETENSORS)],
)
def test_accept_names_another_format(http, accept, replied):
    reply = http.post(configure(http, batch_norm()), content=npy(X), headers={"content-type": NPY, "accept": accept})
    assert reply.headers["content-type"] == replied
    assert (outputs(reply)["output"] == Y).all()


def test_files_give_their_own_shape_and_dtype(http):
    request = {"input": {"layout": "nhwc"}, "var": [1, 4], "epsilon": 0}
    files = {"input": npy(X.transpose(0, 2, 1).astype(np.float16)), "mean": npy(np.array([2.0, 6.0]))}
    result = outputs(http.post(f"{BN}/run", data={"request": json.dumps(request)}, files=files))["output"]
    assert result.dtype == np.float16
    assert (result == Y.transpose(0, 2, 1)).all()


def test_statistics_may_change_from_run_to_run(http):
    path = configure(http, batch_norm(mean={"shape": [-1]}))
    for mean, expected in (([2, 6], Y), ([3, 8], Y - 1)):
        assert (outputs(http.post(path, json={"input": X.tolist(), "mean": mean}))["output"] == expected).all()
    assert problems(http.post(path, json={"input": X.tolist(), "mean": [1, 2, 3]})) == {("channel_mismatch", "mean")}


@pytest.mark.parametrize("open_tensors", [{}, {"gamma": [4, 3]}])
def test_bound_weights_are_not_scaled_again_by_a_second_run(http, open_tensors):
    body = FUSION | {slot: {"shape": [2]} for slot in open_tensors}
    files = {"weights": npy(np.ones((2, 3), np.float32))}
    plan = http.post(f"{FUSE}/configure", data={"request": json.dumps(body)}, files=files).json()
    for _ in range(2):
        fused = outputs(http.post(f"/v1/plans/{plan['id']}/run", json=open_tensors or None))
        assert (fused["fused_weights"].tolist(), fused["fused_bias"].tolist()) == ([[2] * 3, [3] * 3], [4, 0])


def test_parameters_of_float64_data_are_float64(http):
    body = {"input": {"dtype": "f64", "data": [[0.1]]}, "mean": [0.1], "var": [1e-20], "epsilon": 0}
    assert outputs(http.post(f"{BN}/run", json=body))["output"].tolist() == [[0]]


def test_a_stated_output_shape_is_checked_once_the_extent_is_known(http):
    path = configure(http, batch_norm(output={"shape": [2, 2, 3]}))
    assert problems(http.post(path, json={"input": X.tolist()})) == {("shape_mismatch", "output")}
    assert http.post(path, json={"input": X.tolist() * 2}).status_code == 200


def verified_unit_vector(http, scale):
    """LRN as an L2 norm of [3, 4] times `scale`, whose exact result is [0.6, 0.8]."""
    as_l2 = {"size": 3, "alpha": 1, "beta": 0.5, "kappa": 0, "is_scaled": False, "input": [[[3 * scale], [4 * scale]]]}
    return http.post("/v1/operators/local_response_normalization/run?verify=true", json=as_l2)


@pytest.mark.parametrize(("beta", "verdict"), [(1, "true"), (1e4, "false")])
def test_verify_tells_whether_the_result_keeps_the_bound(http, beta, verdict):
    """A huge beta magnifies the rounding of the base, which is past what LRN's kernels promise."""
    body = {"size": 1, "alpha": 1e-4, "beta": beta, "input": [[1]]}
    reply = http.post("/v1/operators/local_response_normalization/run?verify=true", json=body)
    error = np.abs(outputs(reply)["output"].astype(float) - 1.0001**-beta).max()
    assert float(reply.headers["normserve-max-error"]) == pytest.approx(error, rel=0.01)
    assert reply.headers["normserve-within-tolerance"] == verdict


def test_verify_counts_nan_for_a_number_as_an_infinite_error(http):
    reply = verified_unit_vector(http, 1e30)
    assert np.isnan(outputs(reply)["output"].astype(float)).all()
    assert (reply.headers["normserve-max-error"], reply.headers["normserve-within-tolerance"]) == ("Infinity", "false")


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("shape", [(2,), (2, 2), (2, 2, 2), (2, 2, 2, 2, 2)], ids=str)
def test_an_input_of_another_rank_is_refused(http, layout, shape):
    path = configure(http, batch_norm(input={"shape": [-1, 2, 2, 2], "layout": layout}))
    assert problems(http.post(path, json={"input": np.ones(shape).tolist()})) == {("shape_mismatch", "input")}


def test_verify_sees_the_input_and_not_what_overwrote_it(http):
    x = np.random.default_rng(0).normal(size=(20_000, 2, 3)).astype(np.float32)
    reply = http.post(configure(http, batch_norm()) + "?verify=1", content=npy(x), headers={"content-type": NPY})
    assert reply.headers["normserve-within-tolerance"] == "true"


def test_compare_grades_a_file_and_names_the_mistake(http):
    request = json.dumps(batch_norm(activation="relu"))
    files = {"input": npy(X), "output": npy(Y)}
    graded = http.post(f"{BN}/compare", data={"request": request}, files=files).json()
    assert not graded["passed"]
    assert graded["outputs"]["output"]["mismatches"] == 2
    assert graded["outputs"]["output"]["worst"][0] == {"index": [0, 0, 0], "expected": 0, "actual": -1}
    assert [hint["code"] for hint in graded["hints"]] == ["missing_activation"]

    flat = batch_norm(input=X.tolist(), output=(Y.ravel() + 0.01).tolist(), tolerance=0.02)
    assert http.post(f"{BN}/compare", json=flat).json()["passed"]


def test_the_service_describes_itself(http):
    operators = {item["name"]: item for item in http.get("/v1/operators").json()["items"]}
    assert operators["fuse_batch_normalization"]["outputs"] == ["fused_weights", "fused_bias"]
    devices = http.get("/v1/devices").json()
    assert [(item["id"], item["backend"], item["state"]) for item in devices["items"]] == [("cpu:0", "cpu", "ready")]
    assert "--backends" in devices["absent"]["opencl"]
    assert http.get("/v1/info").json()["limits"]["max_body_bytes"] == 256 * 2**20
    assert http.get("/", follow_redirects=True).url.path == "/docs"
