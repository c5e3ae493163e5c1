"""The report of a check as a web page. It has the terminal's lines, and every failing case."""

import json
from typing import Any

from normserve.check.report import Report, exit_code
from normserve.pipeline.document import Document, Row, Table, Tone
from normserve.pipeline.page import render_page

VERDICTS: dict[str, tuple[Tone, str]] = {
    "right": ("good", "The kernel's results differ from the exact ones by no more than rounding explains."),
    "fragile": (
        "warning",
        "The kernel is right on ordinary values, but fails on hard ones, such as a large mean, very large or tiny "
        "magnitudes, or a NaN.",
    ),
    "wrong": ("bad", "The kernel fails on ordinary values."),
    "incomplete": ("unknown", "Some cases have no result, so the kernel has not passed."),
}
"""How the page marks each verdict, and what the verdict means."""


def check_page(operator: str, report: Report) -> bytes:
    tone, meaning = VERDICTS[report.verdict]
    failures = Table("Failing cases", ("Case", "Shape", "Attributes", "What is wrong"), [*map(_row, report.failures)])
    # The lines say what was not tested, except for a wrong kernel, whose failures matter more.
    untested = report.not_tested.items() if report.verdict == "wrong" else ()
    details = [Table("Not tested", ("What", "How to test it"), [*map(Row, untested)])]
    document = Document([failures], report.lines(), details=details, summary=meaning, verdict=(report.verdict, tone))
    return render_page(f"normserve check {operator}", exit_code(report.verdict, strict=False), document)


def _row(failure: dict[str, Any]) -> Row:
    shapes = ", ".join(map(str, failure["shapes"].values()))
    attributes = ", ".join(f"{name}={json.dumps(value)}" for name, value in failure["attributes"].items())
    return Row((failure["name"], shapes, attributes, failure["message"]), "warning" if failure["hard"] else "bad")
