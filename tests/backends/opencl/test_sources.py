import re
from pathlib import Path

import pytest

from normserve.backends import opencl


@pytest.mark.parametrize("path", sorted(Path(opencl.__file__).parent.glob("*.cl")), ids=lambda path: path.name)
def test_no_kernel_casts_a_pointer(path):
    """A compiler may reorder or drop accesses to one place through pointers of two types."""
    assert not re.findall(r"\([\w\s]+\*\s*(?:restrict\s*)?\)", path.read_text("utf-8"))
