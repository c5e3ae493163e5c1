import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

from normserve.backends.base import CompileError, DeviceFault
from normserve.backends.compiled import CompiledCode


def test_a_structure_is_built_once_and_holds_up_no_other():
    code, building, finish = CompiledCode(), threading.Event(), threading.Event()
    slow = Mock(side_effect=lambda: building.set() or finish.wait(20))
    with ThreadPoolExecutor(2) as threads:
        results = [threads.submit(code.get, "slow", slow) for _ in range(2)]
        building.wait(20)
        assert (code.find("slow"), code.get("quick", lambda: 7), code.find("quick")) == (None, 7, 7)
        finish.set()
    assert ([result.result() for result in results], slow.call_count) == ([True, True], 1)


@pytest.mark.parametrize(("error", "builds"), [(CompileError, 1), (DeviceFault, 2)])
def test_only_a_compile_error_is_remembered(error, builds):
    code, build = CompiledCode(), Mock(side_effect=error("line 3"))
    for _ in range(2):
        with pytest.raises(error, match="line 3"):
            code.get("broken", build)
    assert build.call_count == builds
