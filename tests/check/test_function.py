"""How a Python function is called, and what is made of one that misbehaves."""

import ctypes
import importlib.util
import inspect
import os
import signal
import subprocess
import sys
import threading
import time
import types
from functools import partial

import numpy as np
import pytest

from normserve.check import check
from normserve.errors import Invalid
from tests.check import plain
from tests.check.plain import RMS, codes, rms

SMALL = {"max_elements": 64}


@pytest.mark.usefixtures("same_process")
class TestTheSignature:
    def test_a_named_attribute_is_varied_unless_it_is_set(self):
        seen = set()

        def kernel(input, gamma, epsilon, axis):
            seen.add((epsilon, axis))
            return rms(input, gamma, epsilon)

        assert check(RMS, kernel, **SMALL).verdict == "right"
        assert len(seen) > 2
        for setting in ({"epsilon": np.float32(0.25)}, {"set": "Epsilon = .25"}, {"set": {"epsilon": 0.25}}):
            seen.clear()
            check(RMS, kernel, **setting, **SMALL)
            assert seen == {(0.25, -1)}

    def test_what_is_not_named_is_absent_or_must_be_set(self):
        def kernel(input):
            return rms(input, 1, 1e-6)

        report = check(RMS, kernel, set="epsilon=1/1000000", **SMALL)
        assert (report.verdict, report.lines()[-2]) == ("right", "The cases had no gamma.")
        assert codes(check(RMS, kernel, epsilon=1e-5)) == ["other_epsilon"]
        with pytest.raises(Invalid, match="--set epsilon=VALUE"):
            check(RMS, kernel)

    def test_a_tensor_that_is_left_out_comes_as_none(self):
        def kernel(input, gamma, residual, epsilon):
            assert gamma is residual is None
            return rms(input, 1, epsilon)

        assert check(RMS, kernel, without="Gamma,residual", **SMALL).verdict == "right"

    def test_several_outputs_are_filled_or_returned(self):
        def kernel(input, residual, gamma, epsilon, sum):
            sum[...] = input + residual
            return rms(sum, gamma, epsilon)

        assert check(RMS, kernel, dtype=np.float16, **SMALL).verdict == "right"

    @pytest.mark.parametrize(
        ("kernel", "message"),
        [
            (lambda x, epsilon: x, "'x' means nothing for rms_normalization; did you mean 'input'"),
            (lambda input, stream: input, "it may name input, gamma"),
            (lambda input, /, epsilon: input, "positional only"),
            (lambda *args, **kwargs: None, "must have a parameter named input"),
        ],
    )
    def test_one_that_cannot_be_called_is_refused(self, kernel, message):
        with pytest.raises(Invalid, match=message):
            check(RMS, kernel)

    def test_not_implemented_skips_a_case(self):
        def kernel(input, gamma, epsilon):
            if input.shape[-1] % 2:
                raise NotImplementedError("odd widths")
            return rms(input, gamma, epsilon)

        report = check(RMS, kernel, **SMALL)
        assert report.verdict == "right"
        assert 0 < report.skipped < report.cases
        assert "First skipped case, odd-1: odd widths" in str(report)
        with pytest.raises(Invalid, match="no case ran: odd widths"):
            check(RMS, kernel, case="odd-3")

    @pytest.mark.parametrize(
        ("spoil", "words"),
        [
            (lambda y: y.astype(np.float64), "gave output as float64, where it should be float32"),
            (np.ravel, "gave output the shape [3], where it should be [1, 3]"),
            (lambda y: None, "returned None for output"),
            (lambda y: "done", "returned a str for output"),
            (lambda y: (y, y), "returned 2 values"),
            (lambda y: {"y": y}, "a dict without the key output"),
            (lambda y: y.astype(str), "gave output as str"),
        ],
    )
    def test_a_malformed_result_is_wrong(self, spoil, words):
        report = check(RMS, lambda input, gamma, epsilon: spoil(rms(input, gamma, epsilon)), case="odd-3")
        assert (report.verdict, report.hints) == ("wrong", [])
        assert words in report.summary

    def test_a_read_past_an_input_is_traced(self):
        def kernel(input, gamma, epsilon):
            return rms(input, np.lib.stride_tricks.as_strided(gamma, (gamma.size + 1,))[1:], epsilon)

        assert codes(check(RMS, kernel, **SMALL)) == ["out_of_bounds"]


def test_a_closure_that_cannot_be_pickled_runs_apart_from_the_caller():
    lock, calls = threading.Lock(), []

    def kernel(input, gamma, epsilon):
        with lock:
            calls.append(input.shape)
            return rms(input, gamma, epsilon)

    assert (check(RMS, kernel, **SMALL).verdict, calls) == ("right", [])


@pytest.mark.parametrize(
    ("misbehave", "code", "words"),
    [
        (lambda: ctypes.string_at(0), "crash", "crashed (Segmentation fault)"),
        pytest.param(lambda: os._exit(0), "crash", "ended its process with status 0", marks=pytest.mark.slow),
        pytest.param(lambda: 1 / 0, "crash", "by zero (<lambda>, line", marks=pytest.mark.slow),
        pytest.param(lambda: time.sleep(600), "hang", "gave no answer in 2 s", marks=pytest.mark.slow),
    ],
)
def test_a_crash_or_a_hang_is_a_finding(misbehave, code, words):
    def kernel(input, gamma, epsilon):
        return misbehave() if input.shape[-1] == 7 else rms(input, gamma, epsilon)

    report = check(RMS, kernel, timeout=2, max_elements=12)
    assert (report.verdict, codes(report), report.failures[0]["name"]) == ("wrong", [code], "odd-7")
    assert words in report.hints[0]["message"]
    assert (report.skipped > 0) == (code == "hang")


KILLED_AFTER_THE_GREETING = """
import signal
from normserve.check import check
from normserve.child import ChildProcess

ChildProcess.receive = lambda *_: signal.raise_signal(signal.SIGKILL)
check("rms_normalization", "hangs.py:kernel")
"""


def test_a_worker_that_is_still_starting_ends_when_its_parent_is_killed(tmp_path):
    (tmp_path / "hangs.py").write_text("import time; time.sleep(60)")
    # The worker holds the pipes open for as long as it lives.
    command = [sys.executable, "-c", KILLED_AFTER_THE_GREETING]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, timeout=30)
    assert (ended.returncode, ended.stderr) == (-signal.SIGKILL, b"")


@pytest.mark.slow
def test_a_kernel_that_crashes_on_every_tail_is_still_tried_on_whole_vectors():
    def kernel(input, gamma, epsilon):
        return os._exit(1) if input.shape[-1] % 16 else rms(input, gamma, epsilon)

    report = check(RMS, kernel, max_elements=1024)
    assert (report.failed, codes(report)) == (4, ["crash"])
    assert "only in cases with widths that are not a multiple of" in report.summary


@pytest.mark.slow
def test_a_file_in_a_package_that_reads_the_command_line(tmp_path):
    (package := tmp_path / "kernels").mkdir()
    (package / "__init__.py").touch()
    (package / "plain.py").write_text(inspect.getsource(plain))
    source = "import argparse\nfrom .plain import rms\nargparse.ArgumentParser().parse_args()\n"
    (package / "mine.py").write_text(source)
    assert check(RMS, f"{package / 'mine.py'}::rms", **SMALL).verdict == "right"


@pytest.mark.slow
def test_a_function_of_a_module_that_no_path_leads_to(monkeypatch):
    """As pytest's importlib mode makes them."""
    spec = importlib.util.spec_from_file_location("nowhere.plain", plain.__file__)
    monkeypatch.setitem(sys.modules, "nowhere", types.ModuleType("nowhere"))
    monkeypatch.setitem(sys.modules, spec.name, module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    assert check(RMS, partial(module.rms, count=None), **SMALL).verdict == "right"


@pytest.mark.slow
def test_state_between_calls_is_named():
    first_gammas = {}

    def kernel(input, gamma, epsilon):
        return rms(input, first_gammas.setdefault(gamma.size, gamma), epsilon)

    assert "keeps state between calls" in check(RMS, kernel, **SMALL).summary
