import pytest

from normserve.api.http.access import Access
from normserve.api.settings import Settings
from normserve.errors import Forbidden
from tests.api.traffic import MIB, RUN, head, read_reply, serving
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
def test_anything_else_gets_401(http, given):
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
    ],
)
def test_on_loopback_a_foreign_host_gets_403(http, host, status):
    assert http.get("/v1/plans", headers=GOOD | {"host": host}).status_code == status


def test_beyond_loopback_any_host_is_served_but_no_foreign_page():
    access = Access(Settings(host="0.0.0.0"))
    access.check("/v1/plans", {"host": "norm.example", "origin": "https://norm.example"})
    with pytest.raises(Forbidden):
        access.check("/v1/plans", {"host": "norm.example", "origin": PAGE})


def test_keys_come_from_a_file_as_editors_save_it(tmp_path):
    (file := tmp_path / "keys").write_bytes(b"\xef\xbb\xbfone\r\ntwo\r\n\r\n")
    access = Access(Settings(api_keys_file=file))
    for key in ("one", "two"):
        access.check("/v1/plans", {"authorization": f"Bearer {key}"})


@pytest.mark.slow
def test_listening_beyond_loopback_with_no_key_is_warned_of(server):
    # Not known for loopback, which it is: this test opens no port to others.
    with Server("--host", "127.1") as unguarded:
        assert "no API key is set" in unguarded.log
    assert "no API key is set" not in server.log
