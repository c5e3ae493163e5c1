"""Checks each file in deploy/ with the real program that reads it."""

import json
import os
import re
import subprocess
from contextlib import ExitStack

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from normserve.api.settings import Settings
from tests.deploy.programs import DEPLOY, ROOT, daemon, free_port, output_of, program
from tests.servers import Server, wait_for

KUSTOMIZATIONS = ["kubernetes", "kubernetes-gpu", "kubernetes-s3"]
ALERTS = DEPLOY / "prometheus/alerts.yaml"
KSERVE_PLANS, INFERENCE_SERVICE = yaml.safe_load_all((DEPLOY / "kserve/inference-service.yaml").read_text())
INPUT = [[[1, 2, 3], [4, 6, 8]]]


def rendered(name):
    return {each["kind"]: each for each in yaml.safe_load_all(output_of("kubectl", "kustomize", DEPLOY / name))}


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    """For a real API server, in a namespace that holds pods to the restricted standard."""
    folder = tmp_path_factory.mktemp("cluster")
    for name in ("kubectl", "kube-apiserver", "etcd"):
        program(name)
    subprocess.run([program("openssl"), "genrsa", "-out", folder / "key"], check=True, capture_output=True)
    (folder / "tokens").write_text("token,tester,1,system:masters\n")
    (folder / "config").touch()
    etcd_port, port, peer = free_port(), free_port(), f"http://127.0.0.1:{free_port()}"
    etcd = f"http://127.0.0.1:{etcd_port}"
    etcd_flags = {
        "data-dir": folder / "etcd",
        "listen-client-urls": etcd,
        "advertise-client-urls": etcd,
        "listen-peer-urls": peer,
        "initial-advertise-peer-urls": peer,
        "initial-cluster": f"default={peer}",
    }
    server_flags = {
        "etcd-servers": etcd,
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "endpoint-reconciler-type": "none",
        "secure-port": port,
        "cert-dir": folder,
        "token-auth-file": folder / "tokens",
        "service-account-issuer": "tests",
        "service-account-key-file": folder / "key",
        "service-account-signing-key-file": folder / "key",
        "service-cluster-ip-range": "10.0.0.0/24",
        "disable-admission-plugins": "ServiceAccount",  # no controller runs to make one
    }
    client_flags = {
        "kubeconfig": folder / "config",
        "cache-dir": folder / "cache",
        "server": f"https://127.0.0.1:{port}",
        "certificate-authority": folder / "apiserver.crt",
        "token": "token",
        "namespace": "strict",
    }

    def words(flags):
        return [f"--{name}={value}" for name, value in flags.items()]

    def run(*arguments, **options):
        return output_of("kubectl", *words(client_flags), *arguments, **options)

    with ExitStack() as stack:
        stack.enter_context(daemon(etcd_port, "etcd", *words(etcd_flags)))
        stack.enter_context(daemon(port, "kube-apiserver", *words(server_flags)))
        probe = ["kubectl", *words(client_flags), "get", "--raw=/readyz"]
        wait_for(lambda: subprocess.run(probe, capture_output=True).returncode == 0, 120, "the API server's start")
        run("create", "namespace", "strict")
        run(
            "label", "namespace", "strict", *(f"pod-security.kubernetes.io/{m}=restricted" for m in ("enforce", "warn"))
        )
        yield run


def admit_pod(kubectl, spec):
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}, "spec": spec}
    return kubectl("create", "--dry-run=server", "--filename=-", input=json.dumps(pod))


@pytest.mark.slow
@pytest.mark.parametrize("name", KUSTOMIZATIONS)
def test_kubernetes_accepts_it_with_no_warning(kubectl, name):
    objects = rendered(name)
    applied = kubectl("apply", "--dry-run=server", "--validate=strict", "--kustomize", DEPLOY / name)
    assert applied.count("created (server dry run)") == len(objects)
    assert "created" in admit_pod(kubectl, objects["Deployment"]["spec"]["template"]["spec"])


def test_the_api_server_warns_of_a_pod_that_is_not_restricted(kubectl):
    deployment = rendered("kubernetes")["Deployment"]
    del deployment["spec"]["template"]["spec"]["securityContext"]["seccompProfile"]
    with pytest.raises(AssertionError, match="would violate PodSecurity"):
        kubectl("apply", "--dry-run=server", "--filename=-", input=json.dumps(deployment))


def test_the_overlays_change_what_they_should():
    base, gpu, s3 = (rendered(name)["Deployment"]["spec"]["template"]["spec"] for name in KUSTOMIZATIONS)
    assert [pod["containers"][0]["image"] for pod in (base, gpu)] == ["normserve:cpu", "normserve:latest"]
    assert gpu["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == 1
    assert ["persistentVolumeClaim" in str(pod) for pod in (base, gpu, s3)] == [True, True, False]


def test_the_pods_settings_and_probes_work(tmp_path):
    objects = rendered("kubernetes")
    pod = objects["Deployment"]["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    contents = {"keys": {"keys": "secret\n"}, "plans": objects["ConfigMap"]["data"]}
    for mount in container["volumeMounts"]:
        (folder := tmp_path / mount["mountPath"][1:]).mkdir(parents=True)
        for file, text in contents.get(mount["name"], {}).items():
            (folder / file).write_text(text)
    variables = {each["name"]: re.sub("^/", f"{tmp_path}/", each["value"]) for each in container["env"]}
    assert float(variables["NORMSERVE_DRAIN_SECONDS"]) < pod["terminationGracePeriodSeconds"]
    with Server(env=variables) as server:
        for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
            assert server.http.get(container[probe]["httpGet"]["path"]).status_code == 200
        for key, status in (("wrong", 401), ("secret", 200)):
            headers = {"authorization": f"Bearer {key}"}
            assert (
                server.http.post("/v1/plans/example/run", json={"input": INPUT}, headers=headers).status_code == status
            )


def test_every_variable_is_a_setting():
    files = [ROOT / "Dockerfile", ROOT / "docs/deploy.md", *DEPLOY.rglob("*.yaml")]
    used = {name.lower() for file in files for name in re.findall(r"NORMSERVE_([A-Z_]+)", file.read_text())}
    assert used
    assert used <= set(Settings.model_fields)


@pytest.mark.slow
def test_kserves_own_models_know_every_field():
    python = os.environ.get("KSERVE_PYTHON") or pytest.skip("KSERVE_PYTHON names no interpreter that has kserve")
    # A model refuses a field that it lacks. Kubernetes's own types within are for the API server to judge.
    script = """
import json, sys, kserve

def build(kind, value):
    if not kind.startswith("V1beta1"):
        return value
    model = getattr(kserve, kind)
    names = {key: name for name, key in model.attribute_map.items()}
    return model(**{names[key]: build(model.openapi_types[names[key]], each) for key, each in value.items()})

service = build("V1beta1InferenceService", json.load(sys.stdin))
print(service.api_version == kserve.constants.KSERVE_V1BETA1, type(service.spec.predictor).__name__)
"""
    verdict = subprocess.check_output([python, "-c", script], input=json.dumps(INFERENCE_SERVICE), text=True)
    assert verdict.split() == ["True", "V1beta1PredictorSpec"]


def test_the_inference_services_pod_is_restricted(kubectl):
    predictor = INFERENCE_SERVICE["spec"]["predictor"]
    assert "created" in admit_pod(kubectl, {key: predictor[key] for key in ("containers", "volumes")})


def test_the_inference_service_answers_at_the_path_that_kserve_advertises(tmp_path):
    (container,) = INFERENCE_SERVICE["spec"]["predictor"]["containers"]
    for file, text in KSERVE_PLANS["data"].items():
        (tmp_path / file).write_text(text)
    with Server("--plans", tmp_path, env={each["name"]: each["value"] for each in container["env"]}) as server:
        server.http.headers["host"] = "batch-norm.default.example.com"  # as KServe's ingress passes it on
        for probe in ("livenessProbe", "readinessProbe"):
            assert server.http.get(container[probe]["httpGet"]["path"]).status_code == 200
        request = {"inputs": [{"name": "input", "shape": [1, 2, 3], "datatype": "FP32", "data": INPUT}]}
        reply = server.http.post(f"/v2/models/{INFERENCE_SERVICE['metadata']['name']}/infer", json=request)
        assert reply.json()["outputs"][0]["data"] == pytest.approx([0, 0, 1, 0, 0, 1], abs=1e-4)


def test_hadolint_passes():
    assert output_of("hadolint", "--failure-threshold=style", ROOT / "Dockerfile") == ""


def test_compose_reads_its_file():
    config = json.loads(output_of("docker-compose", "--file", DEPLOY / "compose.yaml", "config", "--format=json"))
    assert config["services"]["normserve"]["build"]["context"] == str(ROOT)


def test_each_alert_fires_when_it_should():
    cases = ROOT / "tests/deploy/alert-cases.yaml"
    output_of("promtool", "check", "rules", ALERTS)
    assert "SUCCESS" in output_of("promtool", "test", "rules", cases)
    assert set(re.findall(r"alert: (\w+)", ALERTS.read_text())) == set(
        re.findall(r"alertname: (\w+)", cases.read_text())
    )


@pytest.fixture
def metrics(http):
    http.post("/v1/operators/activation/run", json={"input": [1], "activation": "relu"}).raise_for_status()
    return http.get("/metrics").text


def test_promtool_accepts_the_metrics(metrics):
    assert output_of("promtool", "check", "metrics", input=metrics) == ""


def test_the_alerts_use_metrics_and_labels_that_exist(metrics):
    samples = [sample for family in text_string_to_metric_families(metrics) for sample in family.samples]
    labels = {sample.name: set(sample.labels) for sample in samples}
    used = re.findall(r"(normserve_\w+)(\{.*?\})?", ALERTS.read_text())
    assert used
    for name, selector in used:
        assert set(re.findall(r'(\w+)[=!]~?"', selector)) <= labels[name]
    assert any(sample.labels.get("stage") == "queue" for sample in samples)


def test_uploads_and_the_drivers_caches_are_on_different_volumes():
    image = dict(re.findall(r"(\w+)=(/\w+)", (ROOT / "Dockerfile").read_text()))
    pod = yaml.safe_load((ROOT / "deploy/kubernetes/deployment.yaml").read_text())["spec"]["template"]["spec"]
    volumes = {volume["name"]: volume for volume in pod["volumes"]}
    mounted = {mount["mountPath"]: volumes[mount["name"]] for mount in pod["containers"][0]["volumeMounts"]}
    assert image["HOME"] == image["XDG_CACHE_HOME"]
    assert mounted[image["XDG_CACHE_HOME"]]["emptyDir"]["medium"] == "Memory"
    assert mounted[image["TMPDIR"]]["emptyDir"] == {}
