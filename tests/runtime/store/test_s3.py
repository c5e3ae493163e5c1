import ssl
import subprocess
import sys

import pytest

from normserve.errors import Invalid, StoreFull, Unavailable
from normserve.runtime.store import open_store
from tests.deploy.programs import free_port
from tests.runtime.store.places import fake_endpoint, s3_variables, use_endpoint


@pytest.fixture(autouse=True)
def _nobody_listens(monkeypatch, tmp_path):
    use_endpoint(monkeypatch, f"http://127.0.0.1:{free_port()}")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("gs://bucket/plans", "no gs:// URL"),
        ("file:///plans", "a folder's path"),
        ("s3://", "s3://bucket/prefix"),
        ("s3:/bucket", "s3://bucket/prefix"),
        ("s3://bucket/plans?region=x", r"AWS_\* variables"),
        ("s3://user:hunter2@bucket", r"AWS_\* variables"),
    ],
)
def test_a_wrong_url_is_refused_in_one_line(tmp_path, location, message):
    with pytest.raises(Invalid, match=message) as caught:
        open_store(location)
    assert "\n" not in caught.value.detail
    assert "hunter2" not in caught.value.detail
    assert not any(tmp_path.iterdir())


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore.store", None)
    monkeypatch.delitem(sys.modules, "normserve.runtime.store.s3", raising=False)
    with pytest.raises(Invalid, match=r"pip install 'normserve\[s3\]'"):
        open_store("s3://bucket")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("AWS_ENDPOINT_URL", "127.0.0.1:9"),
        ("AWS_ENDPOINT_URL", "http://"),
        ("AWS_REGION", "us east"),
        ("AWS_SKIP_SIGNATURE", "?"),
    ],
)
def test_a_wrong_variable_is_refused_at_once(monkeypatch, name, value):
    pytest.importorskip("obstore")
    monkeypatch.setenv(name, value)
    with pytest.raises(Invalid):
        open_store("s3://bucket")


def test_variables_may_end_in_a_line_break_or_be_empty(bucket, moto, monkeypatch):
    for name, value in s3_variables(moto[0]).items():
        monkeypatch.setenv(name, value + "\r\n")
    monkeypatch.setenv("AWS_SKIP_SIGNATURE", "")
    assert open_store(bucket.location).create("a", [b"x"])


def test_a_prefix_is_a_store_of_its_own_however_it_is_typed(bucket):
    open_store(bucket.location).create("a", [b"x"])
    assert open_store(f" {bucket.location.replace('s3', 'S3', 1)}//\n").names() == ["a"]
    top = bucket.location.removesuffix("/some/plans")
    assert [open_store(top + prefix).names() for prefix in ("", "/", "/some", "/some/plan")] == [[]] * 4


def test_a_missing_bucket_is_an_outage_and_not_a_deletion(bucket):
    store = open_store("s3://no-such-bucket")
    for use in (store.names, lambda: store.version("a"), lambda: store.create("a", [b"x"])):
        with pytest.raises(Unavailable, match="NoSuchBucket"):
            use()


def test_a_refused_connection_is_an_outage():
    pytest.importorskip("obstore")
    with pytest.raises(Unavailable, match="cannot be reached"):
        open_store("s3://bucket").create("a", [b"x"])


@pytest.mark.parametrize(
    ("status", "code", "kind", "message"),
    [
        (507, "XMinioStorageFull", StoreFull, "full"),
        (507, None, StoreFull, "full"),
        (403, "QuotaExceeded", StoreFull, "full"),
        (403, "InvalidAccessKeyId", Unavailable, "InvalidAccessKeyId"),
        (403, None, Unavailable, "credentials"),
        (503, "SlowDown", Unavailable, "SlowDown"),
    ],
)
def test_refusals_are_translated(monkeypatch, status, code, kind, message):
    pytest.importorskip("obstore")
    with fake_endpoint(status, f"<Error><Code>{code}</Code></Error>".encode() if code else b"") as endpoint:
        use_endpoint(monkeypatch, endpoint)
        with pytest.raises(kind, match=message) as caught:
            open_store("s3://bucket").create("a", [b"x"])
    assert "127.0.0.1" not in caught.value.detail


def test_a_proxys_404_is_not_a_deletion(monkeypatch):
    pytest.importorskip("obstore")
    with fake_endpoint(404, b"no route") as endpoint:
        use_endpoint(monkeypatch, endpoint)
        with pytest.raises(Unavailable):
            open_store("s3://bucket").version("a")


def error_body(code, more=""):
    return f"<Error><Code>{code}</Code><Message>…</Message>{more}</Error>".encode()


@pytest.mark.parametrize(
    ("status", "body", "message"),
    [
        (301, error_body("PermanentRedirect"), "another region; set AWS_REGION"),
        (400, error_body("AuthorizationHeaderMalformed", "<Region>eu-west-1</Region>"), "AWS_REGION to eu-west-1"),
        (400, error_body("IllegalLocationConstraintException"), "another region"),
        (400, error_body("ExpiredToken"), "ExpiredToken: .* token has expired"),
        (400, error_body("InvalidToken"), "AWS_SESSION_TOKEN is not valid"),
        (403, error_body("SignatureDoesNotMatch"), "AWS_SECRET_ACCESS_KEY"),
        (403, error_body("RequestTimeTooSkewed"), "clock"),
        (403, error_body("AccessDenied"), "AccessDenied: .*ListBucket"),
        (400, error_body("SomethingNew"), "answers SomethingNew$"),
        (400, b"<h1>Bad Request</h1>", "answers 400 Bad Request, with no S3 error code"),
    ],
)
def test_every_operation_names_the_cause_even_though_a_head_reply_has_no_body(monkeypatch, status, body, message):
    pytest.importorskip("obstore")
    with fake_endpoint(status, body) as endpoint:
        use_endpoint(monkeypatch, endpoint)
        store = open_store("s3://bucket")
        reads = [lambda: store.version("a"), lambda: store.read("a"), lambda: store.read_start("a", 1), store.names]
        for use in (*reads, lambda: store.delete("a"), lambda: store.create("a", [b"x"])):
            with pytest.raises(Unavailable, match=message) as caught:
                use()
            assert "127.0.0.1" not in caught.value.detail


def test_a_refused_connection_is_named():
    pytest.importorskip("obstore")
    with pytest.raises(Unavailable, match="refuses connections"):
        open_store("s3://bucket").version("a")


@pytest.mark.slow
def test_faults_of_tls_are_named(monkeypatch):
    pytest.importorskip("obstore")
    make = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=s3 -keyout key.pem -out certificate.pem"
    subprocess.run(make.split(), check=True, capture_output=True)
    self_signed = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    self_signed.load_cert_chain("certificate.pem", "key.pem")
    for tls, message in ((self_signed, "certificate that this server does not trust"), (None, "does not speak TLS")):
        with fake_endpoint(200, tls=tls) as endpoint:
            use_endpoint(monkeypatch, endpoint.replace("http:", "https:"))
            with pytest.raises(Unavailable, match=message):
                open_store("s3://bucket").version("a")
