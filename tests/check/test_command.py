"""`normserve check` and `normserve cases`: what they print, and their exit codes."""

import json
import re

import pytest
from typer.testing import CliRunner

from normserve.cli.commands import app
from tests.check import plain

KERNELS = """
import numpy as np

def one_pass(input, epsilon):
    print("debugging")
    mean = input.mean(-1, keepdims=True)
    return (input - mean) / np.sqrt(np.maximum((input * input).mean(-1, keepdims=True) - mean * mean, 0) + epsilon)

number = 3
"""


def normserve(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "kernels.py").write_text(KERNELS)
    (tmp_path / "broken.py").write_text("import no_such_module\n")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_a_wrong_kernel_and_the_way_to_run_it_again():
    command = "check", plain.RMS, f"{plain.__file__}:padded", "--dtype", "bfloat16", "--max-elements", 64
    done = normserve(*command)
    assert done.exit_code == 1
    assert re.match(r"wrong: \d+ of \d+ cases failed\npadded_count: .* rounded up to 8\.\n", done.stdout)
    again = normserve(*command, *re.search(r"again with (--case) (\S+)\.", done.stdout).groups())
    assert again.stdout.startswith("wrong: 1 of 1 cases failed")


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "status"), [((), 0), (("--strict",), 1)])
def test_a_fragile_kernel_fails_only_if_strict(folder, flags, status):
    done = normserve("check", "layer_normalization", "kernels:one_pass", "--junit", "junit.xml", *flags)
    assert (done.exit_code, done.stdout.split(":")[0]) == (status, "fragile")
    assert "one_pass_variance" in done.stdout
    assert ("<failure" in (folder / "junit.xml").read_text()) == bool(status)


@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        ("broken.py:rms", "No module named 'no_such_module' (broken.py, line 1)"),
        ("kernels.py", "no folder of cases, and no FILE.py:NAME"),
        (".", "there is no cases.json"),
        pytest.param("absent.py:rms", "there is no file absent.py", marks=pytest.mark.slow),
        pytest.param("kernels.py:rms", "has no attribute 'rms'", marks=pytest.mark.slow),
        pytest.param("kernels.py:number", "not a function", marks=pytest.mark.slow),
    ],
)
def test_a_kernel_that_cannot_run_gets_one_line_and_status_2(folder, kernel, words):
    done = normserve("check", plain.RMS, kernel)
    assert (done.exit_code, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert words in done.stderr


def test_cases_then_check(folder):
    flags = "--dtype", "U8", "--set", "quantization.scale=0.5", "--without", "gamma", "--max-elements", 16
    assert normserve("cases", plain.RMS, "-o", "cases", *flags).exit_code == 0

    def kernel(input, quantization, epsilon):
        return plain.rms(input.astype("float32") * quantization["scale"], 1, epsilon)

    plain.write_results(folder / "cases", json.loads((folder / "cases/cases.json").read_text()), kernel)
    done = normserve("check", plain.RMS, "cases")
    assert (done.exit_code, done.stdout.split(":")[0]) == (0, "right")
