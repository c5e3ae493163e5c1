"""How flags and variables become the server's settings."""

import socket
import sys
from importlib.metadata import version

import pytest
from typer.testing import CliRunner

from normserve.api.process import listen
from normserve.cli import main
from normserve.cli.commands import app
from normserve.cli.serve import load_settings
from normserve.errors import Invalid, Unavailable
from tests.apps import App


def test_a_flag_comes_before_its_variable_and_both_are_read_as_people_write_them(monkeypatch):
    monkeypatch.setenv("NORMSERVE_MAX_BODY_BYTES", "1MiB")
    monkeypatch.setenv("NORMSERVE_BACKENDS", "CPU, OpenCL")
    monkeypatch.setenv("NORMSERVE_MAX_RANK", "3")
    monkeypatch.setenv("NORMSERVE_PORT", "tcp://10.0.0.1:8000")
    settings = load_settings({"max_rank": "4"})
    assert (settings.max_body_bytes, settings.backends) == (2**20, ["cpu", "opencl"])
    assert (settings.max_rank, settings.port) == (4, 8000)


@pytest.mark.parametrize("keys", [",", " "])
def test_a_list_of_no_keys_does_not_leave_the_server_open(monkeypatch, keys):
    monkeypatch.setenv("NORMSERVE_API_KEYS", keys)
    with pytest.raises(Invalid, match="holds no key"):
        load_settings({})


def test_a_bad_value_is_named_as_flag_and_variable():
    with pytest.raises(Invalid, match=r"--max-nodes \(NORMSERVE_MAX_NODES\)"):
        load_settings({"max_nodes": "many"})


def test_on_windows_serve_says_what_to_use(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["normserve", "serve"])
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(SystemExit, match="Docker or in WSL"):
        main()


def test_a_mistyped_host_is_one_line():
    with pytest.raises(Unavailable, match=r"127\.0\.\.1:0: it is not a valid host name"):
        listen(load_settings({"host": "127.0..1", "port": "0"}))


def test_version():
    assert CliRunner().invoke(app, ["--version"]).output == f"normserve {version('normserve')}\n"


@pytest.mark.parametrize("host", ["::", "[::]"])
def test_the_ipv6_wildcard_asks_for_both_families(monkeypatch, host):
    """The socket is never bound, since it would be open to other machines."""

    def create_server(address, **options):
        assert (address[0], options["dualstack_ipv6"]) == ("::", True)
        raise OSError(0, "as expected")

    monkeypatch.setattr(socket, "create_server", create_server)
    monkeypatch.setattr(socket, "has_dualstack_ipv6", lambda: True)
    with App(host=host) as running, pytest.raises(Unavailable, match="as expected"):
        listen(running.service.settings)


@pytest.mark.parametrize(
    ("threads", "limit", "budget", "workers"),
    [(16, 128, None, 16), (16, 4, None, 4), (16, 1, None, 1), (16, 4, "256MiB", 9), (1, 128, None, 1)],
)
def test_auto_workers_fit_the_limits_on_processors_and_memory(monkeypatch, threads, limit, budget, workers):
    for module in ("api", "engine"):
        monkeypatch.setattr(f"normserve.{module}.settings.memory_limit", lambda: limit * 2**30)
    settings = load_settings({"workers": " Auto", "threads": threads, "memory_budget": budget})
    assert settings.workers == workers
    assert workers * 384 * 2**20 + 1.25 * settings.memory_budget <= limit * 2**30


@pytest.mark.parametrize(("word", "said"), [("many", "a whole number, or auto"), ("0", "greater than or equal to 1")])
def test_a_wrong_count_of_workers(word, said):
    with pytest.raises(Invalid, match=f"--workers .*{said}"):
        load_settings({"workers": word})
