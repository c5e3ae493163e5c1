import pytest


@pytest.mark.parametrize(
    ("method", "path", "allowed"),
    [
        ("PUT", "/v1/plans/any", "DELETE, GET, HEAD"),
        ("GET", "/v1/plans/any/run", "POST"),
        ("POST", "/v2/health/live", "GET, HEAD"),
        ("DELETE", "/docs", "GET, HEAD"),
        ("GET", "/v2/systemsharedmemory/unregister", "POST"),
    ],
)
def test_allow_lists_every_method_of_a_path(http, method, path, allowed):
    reply = http.request(method, path)
    assert (reply.status_code, reply.headers["allow"]) == (405, allowed)


@pytest.mark.parametrize("path", ["/v2", "/v1/operators", "/v2/health/live"])
def test_a_path_may_end_in_a_slash(http, path):
    assert http.get(path + "/").raise_for_status().json() == http.get(path).json()


def test_with_a_slash_the_docs_page_still_finds_its_files(http):
    assert '<base href="../">' in http.get("/docs/").raise_for_status().text
    assert "<base" not in http.get("/docs").text
