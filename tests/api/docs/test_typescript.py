"""The types that openapi-typescript generates with its defaults fit real requests and replies, with no cast."""

import json
import re
import shutil
import subprocess

import pytest

from tests.test_manual import PAGES, ROOT

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("npm"), reason="npm is not installed")]

JSON = "application/json"
CLIENT = """
import createClient from "openapi-fetch";
import type { components, operations, paths } from "./normserve.js";
const client = createClient<paths>();
"""


def run(folder, *command):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def project(tmp_path_factory, server):
    ignored = shutil.ignore_patterns("node_modules", "dist")
    folder = shutil.copytree(ROOT / "examples/typescript", tmp_path_factory.mktemp("ts") / "example", ignore=ignored)
    (folder / "openapi.json").write_bytes(server.http.get("/openapi.json").content)
    run(folder, "npm", "install", "--ignore-scripts", "--no-audit", "--no-fund")
    run(folder, "node_modules/.bin/openapi-typescript", "openapi.json", "-o", "normserve.d.ts")
    return folder


def type_check(project, lines):
    (source := project / "checked.ts").write_text(CLIENT + "\n".join(lines))
    try:
        run(project, "node_modules/.bin/tsc", "--noEmit", "--skipLibCheck")
    finally:
        source.unlink()


def test_the_example_compiles_and_runs(project, server):
    server.http.delete("/v1/plans/bn1")
    run(project, "node_modules/.bin/tsc")
    once, planned = run(project, "node", "dist/example.js", server.url).splitlines()
    server.http.delete("/v1/plans/bn1")
    assert (json.loads(once.split()[1]), planned) == ([[[0, 0, 1], [0, 0, 1]]], "bn1 1 x 2 x 3")


def test_the_requests_and_replies_of_the_manual_and_of_the_docs_page_fit(project):
    lines = []
    for page in set(PAGES) - {ROOT / "docs/acl.md"}:  # That page uses aliases, and the types list only our own names.
        for path, body in re.findall(r"8000(/v1/(?:operators|graphs)/\S+)[^'\n]* -d '([^']+)'", page.read_text()):
            lines.append(f'await client.POST("{path.partition("?")[0]}", {{body: {body}}});')
    assert len(lines) > 6
    for methods in json.loads((project / "openapi.json").read_text())["paths"].values():
        for about in methods.values():
            parts = {'["requestBody"]': about.get("requestBody", {})}
            parts |= {f'["responses"]["{status}"]': reply for status, reply in about["responses"].items()}
            for where, part in parts.items():
                for media_type, content in part.get("content", {}).items():
                    if "example" in content:
                        kind = f'operations["{about["operationId"]}"]{where}["content"]["{media_type}"]'
                        lines.append(f"({json.dumps(content['example'])}) satisfies {kind};")
    assert len(lines) > 200
    type_check(project, lines)


def test_files_and_reports_need_no_cast_and_mistakes_do_not_compile(project):
    source = """
    const npy = await client.POST("/v1/plans/{id}/run", {
      params: {path: {id: "bn1"}}, headers: {"Content-Type": "application/x-npy"},
      body: new Blob([]), bodySerializer: body => body, parseAs: "arrayBuffer",
    });
    npy.data?.byteLength;

    const form = {body: {model: "model.onnx", dry_run: true}, bodySerializer: () => new FormData()};
    const {data: report} = await client.POST("/v1/models/repair", form);
    if (report) [report.summary.length, report.passed.valueOf(), report.norms.map(norm => norm.peak?.toFixed())];

    const route = "/v1/operators/rms_normalization/run";
    const {data} = await client.POST(route, {body: {input: [[1]], epsilon: 0}});
    // @ts-expect-error
    data?.output;
    // @ts-expect-error
    await client.POST(route, {body: {input: [[1]]}});
    // @ts-expect-error
    await client.POST(route, {body: {input: [[1]], epsilon: 0, activation: "rellu"}});
    """
    type_check(project, [source])
