import ast
from collections import Counter
from pathlib import Path

import normserve


def test_no_class_name_has_two_meanings():
    modules = (ast.parse(path.read_bytes()) for path in Path(normserve.__file__).parent.rglob("*.py"))
    counts = Counter(node.name for module in modules for node in module.body if isinstance(node, ast.ClassDef))
    assert len(counts) > 100
    assert [name for name, count in counts.items() if count > 1] == []
