"""The manual's curl examples work as typed, and print what it shows."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from normserve.api.settings import Settings

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
_CURL = r"curl (--fail-with-body )?http://127\.0\.0\.1:8000/v1"


def curl_examples(page):
    """Each shell block that calls /v1, with the JSON block that follows it, if one does."""
    blocks = re.findall(r"```sh\n(.*?)```(?:\n\n```json\n(.*?)```)?", page.read_text(), re.DOTALL)
    return [(script, shown) for script, shown in blocks if re.search(_CURL, script)]


def try_example(script, shown, url, folder):
    script = script.replace("http://127.0.0.1:8000", url).replace(".venv/bin/python", sys.executable)
    strict = 'curl() { command curl -sS --noproxy "*" --fail-with-body "$@"; }\n'
    done = subprocess.run(["sh", "-ec", strict + script], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    if shown:
        assert json.loads(done.stdout) == json.loads(shown)


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
@pytest.mark.parametrize("page", ["README.md", "docs/api.md", "docs/graphs.md", "docs/operators.md"])
def test_the_curl_examples_work(server, tmp_path, page):
    examples = curl_examples(ROOT / page)
    assert len(examples) >= 2
    for script, shown in examples:
        try_example(script, shown, server.url, tmp_path)


def test_a_curl_command_that_saves_a_file_fails_on_an_error():
    """Otherwise curl saves the error's JSON under the result's name, and exits with 0."""
    commands = [
        line for page in PAGES for line in page.read_text().replace("\\\n", " ").splitlines() if "curl " in line
    ]
    saving = [command for command in commands if " -o " in command]
    assert (len(saving) > 3, [command for command in saving if "--fail-with-body" not in command]) == (True, [])


def test_every_link_leads_somewhere_and_the_readme_lists_every_page():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            linked = page.parent / target if target else page
            assert linked.exists(), f"{page.name} links to {target}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
    assert all(f"(docs/{page.name})" in PAGES[0].read_text() for page in PAGES[1:])


def test_every_setting_is_documented():
    documented = set(re.findall(r"^\| `--([a-z-]+)`", (ROOT / "docs/settings.md").read_text(), re.MULTILINE))
    assert documented == {name.replace("_", "-") for name in Settings.model_fields} - {"api-keys"}
