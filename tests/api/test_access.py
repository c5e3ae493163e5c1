"""Who may call the server: API keys, and the checks of the Origin and Host headers."""

from contextlib import suppress

import pytest

from normserve.api.http.access import Access
from normserve.api.settings import Settings
from normserve.cli.serve import load_settings
from normserve.errors import Forbidden, Invalid, Unauthorized
from tests.api.traffic import HALVE, MIB, RUN, head, read_reply, serving
from tests.apps import App
from tests.servers import Server

KEYS = ["first-secret", "second-sécret"]
GOOD = {"authorization": f"Bearer {KEYS[0]}"}
PAGE = "https://app.example"


@pytest.fixture(scope="module")
def server():
    flags = ["--allowed-origins", PAGE.upper() + "/", "--allowed-hosts", "proxy.example", "--log-level", "debug"]
    with serving(*flags, env={"NORMSERVE_API_KEYS": ", ".join(KEYS)}) as running:
        yield running


@pytest.fixture
def http(server):
    return server.http


@pytest.mark.parametrize("given", [f"Bearer {KEYS[0]}", f"bearer  {KEYS[1]}"])
def test_each_key_opens_the_server(http, given):
    assert http.get("/v1/plans", headers={"authorization": given.encode()}).status_code == 200


@pytest.mark.parametrize(
    "given", ["", "Bearer", "Bearer first", f"Bearer {KEYS[0]}x", f"Basic {KEYS[0]}", KEYS[0], "Bearer \xff"]
)
def test_a_wrong_or_malformed_key_gets_401(http, given):
    reply = http.get("/v1/plans", headers={"authorization": given.encode("latin-1")})
    assert (reply.status_code, reply.headers["www-authenticate"]) == (401, "Bearer")
    assert "first" not in reply.text


def test_every_route_but_the_probes_needs_a_key(http):
    schema, unguarded = http.get("/openapi.json").json(), set()
    for path, methods in schema["paths"].items():
        for method in methods:
            if http.request(method, path.replace("{", "").replace("}", "")).status_code != 401:
                unguarded.add(path)
    assert unguarded == {"/healthz", "/readyz", "/metrics", "/v2/health/live", "/v2/health/ready"}
    assert http.get("/docs").status_code == 200
    assert any(scheme["scheme"] == "bearer" for scheme in schema["components"]["securitySchemes"].values())


@pytest.mark.parametrize(
    "path", ["/%761/plans", "//v1/plans", "/docs/../v1/plans", "http://localhost/v1/plans", "/v2/health/live/../../"]
)
def test_no_spelling_of_a_path_gets_past_the_key(server, path):
    with server.connect() as connection:
        connection.sendall(head(0, {}, path, "GET"))
        assert read_reply(connection).status_code in (401, 404)


def test_a_body_is_not_read_before_its_key_is_checked(server):
    with server.connect() as connection:
        connection.sendall(head(100 * MIB))
        assert read_reply(connection).status_code == 401


def test_no_key_reaches_the_log_or_a_reply(server, http):
    replies = [http.get(path, headers=GOOD).text for path in ("/v1/info", "/metrics", "/openapi.json")]
    http.get("/v1/plans", params={"key": KEYS[0]}, headers={"authorization": "Bearer wrong-secret"})
    with server.connect() as connection:
        connection.sendall(head("x", GOOD, f"/v1/plans?key={KEYS[0]}"))
        replies.append(read_reply(connection).text)
    http.get("/healthz")
    assert not any("-secret" in text for text in [*replies, server.log])


@pytest.mark.parametrize("origin", ["https://evil.example", "null", PAGE + ".evil.example", "http://localhost:1"])
def test_a_foreign_page_gets_403_even_with_a_key(http, origin):
    reply = http.post(RUN, content='{"input": [[1, 2, 3, 4]]}', headers=GOOD | {"origin": origin})
    assert reply.status_code == 403
    assert "access-control-allow-origin" not in reply.headers


def test_the_servers_own_page_may_call(server, http):
    assert http.get("/v1/plans", headers=GOOD | {"origin": server.url}).status_code == 200


def test_an_allowed_page_may_call_and_read_refusals(http):
    asking = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    replies = [
        http.options(RUN, headers={"origin": PAGE} | asking),
        http.post(RUN, json={"input": [[1, 2, 3, 4]]}, headers=GOOD | {"origin": PAGE}),
        http.post(RUN, headers={"origin": PAGE}),
    ]
    assert [reply.status_code for reply in replies] == [200, 200, 401]
    assert {reply.headers["access-control-allow-origin"] for reply in replies} == {PAGE}


@pytest.mark.parametrize(
    ("host", "status"),
    [
        *((host, 200) for host in ("LOCALHOST:8000", "127.0.0.1", "[::1]:8000", "Proxy.example:443")),
        *((host, 403) for host in ("evil.example", "127.0.0.1.evil.example", "localhost.evil.example:80")),
        *((host, 403) for host in ("[::1].evil.example", "[::1]evil:80", "[::1", "localhost:80.evil.example")),
    ],
)
def test_on_loopback_a_foreign_host_gets_403(http, host, status):
    assert http.get("/v1/plans", headers=GOOD | {"host": host}).status_code == status


PRIVATE_HOSTS = [
    *("", "localhost:8000", "127.0.0.1:8000", "10.1.2.3:8000", "[fd00::1]:8000", "normserve", "Norm_1:8000"),
    *("app.localhost", "normserve.prod.svc:8000", "normserve.prod.svc.cluster.local", "a.b.svc.cluster.local.:80"),
]
PUBLIC_HOSTS = [
    *("evil.example", "evil.example.:8000", "127.0.0.1.evil.example", "10.1.2.3.example", "localhost.evil.example"),
    *("a.svc.evil.example", "a.cluster.local.example", "evil.notsvc", "mycluster.local", "normserve.prod"),
    *("[::1].evil.example", "[fd00::1]:80.evil.example"),
]


def accepted(hosts, **settings):
    """Those of `hosts` that a server with these settings serves, if the request has a valid key."""
    access, served = Access(Settings(**settings)), []
    for host in hosts:
        with suppress(Forbidden):
            access.check("/v1/plans", GOOD | {"host": host})
            served.append(host)
    return served


@pytest.mark.parametrize("address", ["0.0.0.0", "::", "192.0.2.7"])
def test_beyond_loopback_with_no_key_only_private_names_are_served(address):
    assert accepted(PRIVATE_HOSTS + PUBLIC_HOSTS, host=address) == PRIVATE_HOSTS


def test_beyond_loopback_with_a_key_every_name_is_served():
    assert accepted(PUBLIC_HOSTS, host="0.0.0.0", api_keys=KEYS) == PUBLIC_HOSTS


@pytest.mark.parametrize("keys", [{}, {"api_keys": KEYS}])
def test_on_loopback_private_names_of_other_machines_are_refused(keys):
    assert accepted(PRIVATE_HOSTS, **keys) == ["", "localhost:8000", "127.0.0.1:8000", "app.localhost"]


def test_the_name_that_the_server_listens_on_is_served():
    assert accepted(["norm.example:8000", "evil.example"], host="Norm.example") == ["norm.example:8000"]


@pytest.mark.parametrize("address", ["127.0.0.1", "0.0.0.0"])
@pytest.mark.parametrize(
    ("allowed", "count"),
    [("Norm.example", 2), ("norm.example.", 2), ("https://norm.example/", 2), ("*.example", 3), ("a.test, *", 5)],
)
def test_allowed_hosts_adds_names(address, allowed, count):
    hosts = ["norm.example", "norm.example.:443", "a.norm.example", "notexample.test", "norm.example.test"]
    assert accepted(hosts, host=address, allowed_hosts=allowed) == hosts[:count]


@pytest.mark.parametrize("allowed", ["a.example b.example", "norm.*", "*example", "norm.example/v1"])
def test_an_allowed_host_that_could_match_nothing_is_refused_at_start(allowed):
    with pytest.raises(Invalid, match=r"--allowed-hosts .*such as norm\.example"):
        load_settings({"allowed_hosts": allowed})


def test_a_page_that_points_its_name_at_the_images_server_can_neither_read_nor_delete():
    page = {"host": "evil.example:8000", "origin": "http://evil.example:8000"}
    with App(host="0.0.0.0") as app:  # the app opens no socket
        app.http.post("/v1/operators/batch_normalization/configure", json=HALVE).raise_for_status()
        replies = [app.http.get(path, headers=page) for path in ("/v1/plans/halve", "/metrics")]
        replies.append(app.http.delete("/v1/plans/halve", headers=page))
        assert [(reply.status_code, "--allowed-hosts" in reply.text) for reply in replies] == [(403, True)] * 3
        for path in ("/v1/plans/halve", "/healthz", "/readyz", "/metrics"):
            assert app.http.get(path, headers={"host": "10.1.2.3:8000"}).status_code == 200  # as a kubelet calls


def test_an_allowed_host_does_not_let_in_a_foreign_page():
    access = Access(Settings(host="0.0.0.0", allowed_hosts="*"))
    access.check("/v1/plans", {"host": "norm.example", "origin": "https://norm.example"})
    with pytest.raises(Forbidden):
        access.check("/v1/plans", {"host": "norm.example", "origin": PAGE})


def test_keys_come_from_a_file_as_editors_save_it(tmp_path):
    (file := tmp_path / "keys").write_bytes(b"\xef\xbb\xbfone\r\ntwo\r\n\r\n")
    access = Access(Settings(api_keys_file=file))
    for key in ("one", "two"):
        access.check("/v1/plans", {"authorization": f"Bearer {key}"})
    for headers in ({}, {"authorization": "Bearer three"}, {"authorization": "Bearer "}):
        with pytest.raises(Unauthorized):
            access.check("/v1/plans", headers)


@pytest.mark.slow
def test_listening_beyond_loopback_with_no_key_is_warned_of(server):
    # 127.1 is a loopback address that the server does not recognize as one, so no port is opened to other machines.
    with Server("--host", "127.1") as unguarded:
        assert "no API key is set" in unguarded.log
    assert "no API key is set" not in server.log
